"""Published data sets as they unpack, and as they download by name. The files follow each set's own description."""

import gzip
import hashlib
import json
import shutil
import struct
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub.constants
import numpy as np
import pytest
import torchvision
from data_helpers import assert_same_images, images_of, picture, write_parquet
from painted import LABELS, NAMES, TEST, TRAIN, VAL, assert_made_split, assert_read, listed, paint, painted, write
from scipy.io import savemat

from onward.data import convert, open_dataset
from onward.errors import UserError

ALL = TRAIN, VAL, TEST
UNSORTED = ["zebra", "yak", "ox"]


def cub(root):
    names = [f"00{label + 1}.{name}" for label, name in enumerate(UNSORTED)]
    rows = paint(root / "images", lambda label, n, **_: f"{names[label]}/Bird_{n}.jpg")
    write(root / "images.txt", *listed(rows, "{n} {path}"))
    write(root / "image_class_labels.txt", *(f"{row['n']} {row['label'] + 1}" for row in rows))
    write(root / "train_test_split.txt", *(f"{row['n']} {int(row['split'] == TRAIN)}" for row in rows[::-1]))
    write(root / "classes.txt", *(f"{label + 1} {name}" for label, name in enumerate(names)))
    write(root / "bounding_boxes.txt", *listed(rows, "{n} 1.0 1.0 3.0 3.0"))
    write(root / "parts/parts.txt", "1 back")
    return {"names": names}


def food(root):
    rows = paint(root / "images", "{name}/{n}.jpg")
    for split in TRAIN, TEST:
        images = listed(rows, "{name}/{n}", split)
        write(root / f"meta/{split}.txt", *images)
        write(root / f"meta/{split}.json", json.dumps({c: [i for i in images if c in i] for c in NAMES[::-1]}))
    write(root / "meta/classes.txt", *NAMES)
    return {}


def pets(root):
    breeds = ["Russian_Blue", "american_bulldog", "Birman"]
    rows = paint(root / "images", lambda label, n, **_: f"{breeds[label]}_{n}.jpg")
    paint(root / "annotations/trimaps", "{name}_{n}.png")
    lines = {split: [f"{r['path'][:-4]} {r['label'] + 1} 1 1" for r in rows if r["split"] == split] for split in ALL}
    write(root / "annotations/trainval.txt", *lines[TRAIN])
    write(root / "annotations/test.txt", *lines[TEST])
    write(root / "annotations/list.txt", "#Image CLASS-ID SPECIES BREED ID", *lines[TRAIN], *lines[TEST])
    return {"names": ["Russian Blue", "American Bulldog", "Birman"]}


def flowers(root):
    rows = paint(root, "jpg/image_{n:05}.jpg", ALL)
    savemat(root / "imagelabels.mat", {"labels": np.array([row["label"] + 1 for row in rows], np.uint8)})
    keys = {"trnid": TRAIN, "valid": VAL, "tstid": TEST}
    savemat(root / "setid.mat", {key: list(map(int, listed(rows, "{n}", split))) for key, split in keys.items()})
    return {"names": ["pink primrose", "hard-leaved pocket orchid", "canterbury bells"]}


def cars(root, images="cars_{split}", devkit="devkit"):
    (root / devkit).mkdir(parents=True)
    fields = [(name, "O") for name in ("bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2", "class", "fname")]
    for split, file in (TRAIN, f"{devkit}/cars_train_annos.mat"), (TEST, "cars_test_annos_withlabels.mat"):
        rows = paint(root / images.format(split=split), "{n:05}.jpg", [split])
        savemat(root / file, {"annotations": np.array([(1, 1, 3, 3, r["label"] + 1, r["path"]) for r in rows], fields)})
    savemat(root / devkit / "cars_meta.mat", {"class_names": np.array(UNSORTED, object)})
    return {"names": UNSORTED}


def cars_from_kaggle(root):
    return cars(root, "cars_{split}/cars_{split}", "car_devkit/devkit")


def aircraft(root):
    variants = ["Cessna 172", "707-320", "F/A-18"]
    rows = [row | {"variant": variants[row["label"]]} for row in paint(root, "data/images/{n:07}.jpg", ALL)]
    write(root / "data/variants.txt", *variants)
    for name, splits in {TRAIN: [TRAIN], VAL: [VAL], "trainval": [TRAIN, VAL], TEST: [TEST]}.items():
        write(root / f"data/images_variant_{name}.txt", *listed(rows, "{n:07} {variant}", *splits))
        write(root / f"data/images_family_{name}.txt", *listed(rows, "{n:07} Boeing", *splits))
    return {"names": variants, "train": (TRAIN, VAL)}


def textures(root):
    rows = paint(root / "images", "{name}/{name}_{n:04}.jpg", ALL)
    for split, other in zip(ALL, ALL[::-1], strict=True):
        write(root / f"labels/{split}1.txt", *listed(rows, "{path}", split))
        write(root / f"labels/{split}2.txt", *listed(rows, "{path}", other))
    return {}


def places(root):
    categories = ["/z/zen_garden", "/a/arena/hockey", "/a/arena/rodeo"]
    write(root / "categories_places365.txt", *(f"{name} {label}" for label, name in enumerate(categories)))
    rows = paint(root / "data_256", lambda label, n, **_: f"{categories[label][1:]}/{n:08}.jpg", [TRAIN])
    write(root / "places365_train_standard.txt", *listed(rows, "/{path} {label}"))
    rows = paint(root / "val_256", "Places365_val_{n:08}.jpg", [VAL])
    write(root / "places365_val.txt", *listed(rows, "{path} {label}"))
    write(root / "places365_test.txt", "Places365_test_00000001.jpg")
    return {"names": ["zen_garden", "arena/hockey", "arena/rodeo"], "test": (VAL,)}


def core50(root):
    def path(split, label, n, **_):
        session, thing = {TRAIN: (1, 2, 11), TEST: (3, 7, 10)}[split][n % 3], (1, 2, 10)[label]
        return f"s{session}/o{thing}/C_{session:02}_{thing:02}_{n:03}.png"

    paint(root, path)
    (root / "s10/o1").mkdir(exist_ok=True)
    return {"names": ["o1", "o2", "o10"]}


def caltech(root):
    paint(root, "101_ObjectCategories/{name}/image_{n:04}.jpg", [TRAIN])
    paint(root, "101_ObjectCategories/BACKGROUND_Google/image_{n:04}.jpg", [TRAIN])
    write(root / "Annotations/ant/annotation_0001.mat")


@pytest.mark.parametrize(
    "unpack", [cub, food, pets, flowers, cars, cars_from_kaggle, aircraft, textures, places, core50]
)
def test_a_published_set_has_its_own_classes_and_split(tmp_path, monkeypatch, unpack):
    expected = unpack(tmp_path / "my test download/renamed")
    monkeypatch.chdir(tmp_path)
    for root in tmp_path / "my test download/renamed", "my test download":
        assert_read(open_dataset(root), **expected)
    monkeypatch.chdir("my test download/renamed")
    assert_read(convert(".", tmp_path / "shards"), **expected)


@pytest.mark.parametrize("unpack", [flowers, aircraft, textures])
def test_a_published_validation_split_is_scored_when_asked_for(tmp_path, unpack):
    names = unpack(tmp_path).get("names", NAMES)
    assert_read(open_dataset(tmp_path, test_split="validation"), names, test=(VAL,))


def test_caltech_is_read_without_its_clutter(tmp_path):
    caltech(tmp_path)
    for root in tmp_path, tmp_path / "101_ObjectCategories":
        assert_made_split(open_dataset(root))


def test_food_with_only_its_text_lists(tmp_path):
    food(tmp_path)
    for file in tmp_path.glob("meta/*.json"):
        file.unlink()
    assert_read(open_dataset(tmp_path))


@pytest.mark.parametrize(
    ("unpack", "lost"),
    [(cub, "train_test_split.txt"), (flowers, "setid.mat"), (cars, "cars_test_annos_withlabels.mat")],
)
def test_an_incomplete_download_names_what_it_lacks(tmp_path, unpack, lost):
    unpack(tmp_path)
    (tmp_path / lost).unlink()
    with pytest.raises(UserError, match=f"incomplete or damaged.*{lost}"):
        open_dataset(tmp_path)


def test_a_published_set_beside_other_folders_is_not_a_class(tmp_path):
    cub(tmp_path / "CUB_200_2011")
    paint(tmp_path / "segmentations", "{n}.png")
    with pytest.raises(UserError, match=r"CUB_200_2011 \(CUB-200-2011\)"):
        open_dataset(tmp_path)


class Server(BaseHTTPRequestHandler):
    """Gives the bytes that `self.server.files` has for the end of a path."""

    def do_HEAD(self):
        path = unquote(urlsplit(self.path).path)
        body = next((body for end, body in self.server.files.items() if path.endswith(end)), None)
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as running:
        running.files, running.url = {}, f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.mark.parametrize(
    ("name", "kind", "top", "unpack"),
    [
        ("food101", "Food101", "food-101", food),
        ("dtd", "DTD", "dtd", textures),
        ("aircraft", "FGVCAircraft", "fgvc-aircraft-2013b", aircraft),
    ],
)
def test_a_name_downloads_once_through_torchvision(tmp_path, monkeypatch, server, name, kind, top, unpack):
    expected = unpack(tmp_path / top)
    with tarfile.open(tmp_path / "set.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / top, top)
    server.files["set.tar.gz"] = packed = (tmp_path / "set.tar.gz").read_bytes()
    reader = getattr(torchvision.datasets, kind)
    monkeypatch.setattr(reader, "_URL", f"{server.url}/set.tar.gz")
    monkeypatch.setattr(reader, "_MD5", hashlib.md5(packed).hexdigest(), raising=False)
    assert_read(open_dataset(name), **expected)
    server.files.clear()
    assert_read(open_dataset(name), **expected)


@pytest.mark.parametrize(
    ("name", "kind", "top", "unpack"),
    [
        ("oxford_pets", "OxfordIIITPet", "oxford-iiit-pet", pets),
        ("flowers102", "Flowers102", "flowers-102", flowers),
        ("places365", "Places365", "places365", places),
        ("imagenette", "Imagenette", "imagenette2", None),
        ("country211", "Country211", "country211", None),
    ],
)
def test_a_name_finds_what_torchvision_has_downloaded(tmp_path, monkeypatch, name, kind, top, unpack):
    root, reader = tmp_path / "downloads" / top, getattr(torchvision.datasets, kind)
    if unpack:
        expected = unpack(root)
    else:
        names = sorted(torchvision.datasets.Imagenette._WNID_TO_CLASS)[:3]
        paint(root, lambda split, label, n, **_: f"{split}/{names[label]}/{n}.JPEG", [TRAIN, VAL])
        expected = {"names": names, "test": (VAL,)}
    if name == "places365":
        (root / "data_256").rename(root / "data_256_standard")
    monkeypatch.setattr(reader, "_check_integrity", lambda *_: True, raising=False)
    assert_read(open_dataset(name), **expected)


@pytest.mark.parametrize(("name", "top"), [("caltech101", "caltech101"), ("eurosat", "eurosat/2750")])
def test_a_named_set_with_no_split_gets_one(tmp_path, name, top):
    root = tmp_path / "downloads" / top
    caltech(root) if name == "caltech101" else paint(root, "{name}/{name}_{n}.jpg", [TRAIN])
    assert_made_split(open_dataset(name))


def test_mnist_downloads(monkeypatch, server):
    images = {
        "train": [picture(n, (5, 5))[..., 0] for n in range(10)],
        "t10k": [np.eye(5, dtype=np.uint8) * n for n in range(10)],
    }
    for split, arrays in images.items():
        server.files[f"{split}-images-idx3-ubyte.gz"] = gzip.compress(
            struct.pack(">4i", 0x803, 10, 5, 5) + np.stack(arrays).tobytes()
        )
        server.files[f"{split}-labels-idx1-ubyte.gz"] = gzip.compress(
            struct.pack(">2i", 0x801, 10) + bytes(range(10))[::-1]
        )
    monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [f"{server.url}/"])
    monkeypatch.setattr(torchvision.datasets.MNIST, "resources", [(file, None) for file in server.files])
    dataset = open_dataset("mnist")
    assert dataset.class_names == list("0123456789")
    assert_same_images([image[..., 0] for image in images_of(dataset.train)], images["train"][::-1])


def test_a_folder_of_the_same_name_is_read_and_nothing_downloaded(tmp_path, monkeypatch):
    paint(tmp_path / "dtd", "{split}/{name}/{n}.png")
    monkeypatch.chdir(tmp_path)
    assert_read(open_dataset("dtd"))
    assert not (tmp_path / "downloads").exists()


@pytest.fixture
def hub(tmp_path, monkeypatch, server):
    """Puts a folder on a stand-in for the Hub as `me/pets`."""
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)

    def upload(folder):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        tree = [
            {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
            for name, body in files.items()
        ]
        about = {"id": "me/pets", "sha": "a" * 40, "siblings": [{"rfilename": name} for name in files]}
        server.files |= {f"me/pets/resolve/{'a' * 40}/{name}": body for name, body in files.items()}
        server.files["me/pets/revision/main"] = json.dumps(about).encode()
        server.files[f"me/pets/tree/{'a' * 40}"] = json.dumps(tree).encode()
        shutil.rmtree(folder)

    return upload


def test_parquet_downloads_from_the_hub(tmp_path, hub):
    for size in "small", "large":
        for split in TRAIN, TEST:
            rows = [(label, painted(label, split)) for label in LABELS]
            write_parquet(tmp_path / f"repository/{size}/{split}-00000-of-00001.parquet", rows)
    hub(tmp_path / "repository")
    assert_read(open_dataset("hf:me/pets/small"))
    assert not list(tmp_path.glob("cache/**/large"))
    for name, message in (
        ("me/pets", "several data sets"),
        ("me/pets/tiny", "no folder 'tiny'"),
        ("me/pest", "Check the name"),
    ):
        with pytest.raises(UserError, match=message):
            open_dataset(f"hf:{name}")


def test_images_with_metadata_download_from_the_hub(tmp_path, hub):
    rows = paint(tmp_path / "repository/data", "{split}/{n}.png")
    for split in TRAIN, TEST:
        write(
            tmp_path / f"repository/data/{split}/metadata.csv",
            "file_name,label",
            *listed(rows, "{n}.png,{name}", split),
        )
    write(tmp_path / "repository/README.md", "# Pets")
    hub(tmp_path / "repository")
    assert_read(open_dataset("hf:me/pets"))
