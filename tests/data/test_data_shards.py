import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numba
import numpy as np
import psutil
import pytest
import torch
from data_helpers import (
    assert_standard,
    contents,
    images_of,
    photo,
    picture,
    samples,
    save,
    write_folder,
    write_parquet,
)
from filelock import FileLock

from onward.data import Encoding, convert, open_dataset, parallel
from onward.data.shards import publishing
from onward.errors import UserError


@pytest.fixture
def shards(clean_shards, tmp_path):
    return shutil.copytree(clean_shards, tmp_path / "shards")


@pytest.fixture
def workers(monkeypatch):
    """Two workers, however small the job and the machine."""
    monkeypatch.setattr(parallel, "PROBE_SECONDS", 1e-9)
    monkeypatch.setattr(parallel, "CHUNK_SECONDS", 1e-9)
    monkeypatch.setattr(parallel, "cores", lambda: 2)


def test_small_images_come_back_exactly(shards):
    dataset = open_dataset(str(shards), None)
    assert_standard(dataset)
    assert json.loads(json.dumps(dataset.provenance))["format_version"] == 1


def test_shards_of_format_1_stay_readable(tmp_path):
    # Written by the first release from the standard data set. Never write this archive again.
    shutil.unpack_archive(Path(__file__).with_name("shards-v1.zip"), tmp_path)
    dataset = open_dataset(tmp_path)
    assert_standard(dataset)
    assert dataset.provenance["fingerprint_v1"] == "71cf41b5d2062844043d92de994e9e51"


def test_plain_ffcv_opens_them(tmp_path):
    items = [(photo(n, 160, 160), n % 2) for n in range(4)]
    dataset = convert(items, tmp_path / "shards", test=items, allow_test_copies=True)
    script = """
import sys, ffcv, numpy
images, labels = next(iter(ffcv.Loader(sys.argv[1] + "/shards/train.beton", batch_size=4, num_workers=1)))
numpy.savez(sys.argv[1] + "/batch.npz", images=images, labels=labels)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    batch = np.load(tmp_path / "batch.npz")
    assert batch["labels"].ravel().tolist() == [0, 0, 1, 1]
    np.testing.assert_array_equal(batch["images"], images_of(dataset.train))


def test_images_that_fill_several_pages(tmp_path):
    items = [(picture(n, (400, 399 - n)), 0) for n in range(10)]
    found = images_of(
        convert(items, tmp_path / "shards", test=[(picture(99), 0)], encoding=Encoding(lossless_side=400)).train
    )
    assert [image.tobytes() for image in found] == [array.tobytes() for array, _ in items]


def test_ffcv_leaves_thread_counts_alone(shards):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    numba.set_num_threads(numba.config.NUMBA_NUM_THREADS)
    try:
        images_of(open_dataset(shards).test)
        assert (torch.get_num_threads(), numba.get_num_threads()) == (3, numba.config.NUMBA_NUM_THREADS)
    finally:
        torch.set_num_threads(before)


@pytest.mark.usefixtures("workers")
def test_workers_give_the_same_bytes_and_leave_the_global_seed_alone(folder, tmp_path, clean_shards):
    state = torch.get_rng_state()
    convert(folder, tmp_path / "shards")
    assert contents(tmp_path / "shards", "*.beton") == contents(clean_shards, "*.beton")
    assert_standard(open_dataset(folder))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_slow_first_item_does_not_make_the_chunks_small(monkeypatch):
    now, chunks = [0.0], []

    def work(item):
        now[0] += 0.001 if item else 10  # the first loads Pillow's plug-ins
        return item

    def loader(items, batch_size, **_):
        chunks.append(batch_size)
        return [items]

    monkeypatch.setattr(parallel, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(parallel, "DataLoader", loader)
    monkeypatch.setattr(parallel, "cores", lambda: 2)
    assert list(parallel.map_on_cores(work, range(1000), "test")) == list(range(1000))
    assert chunks == [pytest.approx(parallel.CHUNK_SECONDS / 0.001, abs=1)]


def test_converting_again_changes_nothing(folder):
    out = folder / "train/shards"  # even here it is not taken for a class
    convert(folder, out)
    before = {path: path.stat().st_mtime_ns for path in out.iterdir()}
    convert(folder, out)
    assert {path: path.stat().st_mtime_ns for path in out.iterdir()} == before


def test_a_copy_of_the_source_is_not_something_else(folder, shards, clean_shards):
    convert(folder, shards)
    assert contents(shards, "*.beton") == contents(clean_shards, "*.beton")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"classes": 2}, "other classes"), ({"encoding": Encoding(jpeg_quality=50)}, "encoding"), ({}, "other images")],
)
def test_other_shards_are_replaced_only_when_asked(folder, shards, options, message):
    save(folder / "train/ant/9.png", picture(9))
    before = contents(shards)
    with pytest.raises(UserError, match=f"{message}.*--overwrite"):
        convert(folder, shards, **options)
    assert contents(shards) == before
    assert np.sum(convert(folder, shards, overwrite=True, **options).train.labels == 0) == 5


def test_an_edit_that_the_first_fingerprint_missed_is_still_found(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("onward.data.sources.files.SAMPLED_FILES", 1)
    save(folder / "train/cat/9.png", picture(1, (9, 9)))
    source = convert(folder, tmp_path / "shards").provenance["source"]
    save(folder / "train/cat/9.png", picture(2, (9, 9)))
    assert open_dataset(folder).provenance["fingerprint_v1"] == source["fingerprint_v1"]
    with pytest.raises(UserError, match="other images"):
        convert(folder, tmp_path / "shards")


def test_nothing_but_shards_is_ever_replaced(folder, shards, tmp_path):
    (shards / "notes.txt").write_text("mine")
    (tmp_path / "ffcv").mkdir()
    (tmp_path / "ffcv/train.beton").write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    for out in (folder, shards, shards / "notes.txt", tmp_path / "ffcv"):
        with pytest.raises(UserError, match="Give a new"):
            convert(folder, out, overwrite=True)
    assert sorted(tmp_path.rglob("*")) == before


def test_two_conversions_do_not_share_a_destination(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(publishing, "LOCK_SECONDS", 0)
    with publishing.staging(tmp_path / "shards") as staged:
        with pytest.raises(UserError, match="Another conversion"):
            convert(folder, tmp_path / "shards")
        assert staged.exists()


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda out: os.truncate(out / "train.beton", 3000), r"train\.beton is damaged: it has 3,000 bytes"),
        (lambda out: (out / "test.beton").unlink(), r"test\.beton is damaged: it is missing"),
        (lambda out: flip(out / "train.beton", 0), "FFCV cannot read it"),
        (lambda out: flip(out / "train.beton", 14), "FFCV cannot read it"),
        (lambda out: flip(out / "train.beton", 2110), "do not match the index"),
        (lambda out: flip(out / "train.beton", -1), "do not match the index"),
        (lambda out: flip(out / "test.beton", 2**21 + 5), "(?s)fail their checksum.*val/ant/0.png"),
        (lambda out: flip(out / "index.parquet", 50), r"index\.parquet is damaged"),
        (lambda out: os.truncate(out / "shards.json", 50), r"shards\.json is damaged"),
        (lambda out: edit(out / "shards.json", '"bee"', '"wasp"'), r"shards\.json is damaged"),
        (lambda out: (out / "shards.json").unlink(), "incomplete copy"),
    ],
)
def test_damage_is_found_and_can_be_repaired(folder, shards, clean_shards, damage, message):
    damage(shards)
    with pytest.raises(UserError, match=message):
        open_dataset(shards).verify()
    convert(folder, shards, overwrite=True)
    assert contents(shards, "*.beton") == contents(clean_shards, "*.beton")


def test_a_later_format_is_refused_but_added_values_are_not(shards):
    edit(shards / "shards.json", '"format_version": 1', '"format_version": 1, "later": true')
    assert len(open_dataset(shards).train) == 12
    edit(shards / "shards.json", '"format_version": 1', '"format_version": 2')
    with pytest.raises(UserError, match="Upgrade Onward"):
        open_dataset(shards)


def test_a_write_that_runs_out_of_room_keeps_the_old_shards(folder, shards, tmp_path):
    before = contents(shards)
    script = """
import resource, sys
from onward.tools.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, 3 << 20))  # in the middle of the only page
main(sys.argv[1:])
"""
    command = [sys.executable, "-c", script, "convert", folder, shards, "--overwrite", "--classes=2"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "Cannot write the shards" in result.stderr
    assert "Traceback" not in result.stderr
    assert contents(shards) == before
    assert sorted(tmp_path.iterdir()) == [folder, shards]


def test_a_kill_leaves_no_shards_and_no_workers(folder, tmp_path):
    script = """
import pathlib, sys, time, numpy
from onward.data import convert, parallel
parallel.cores = lambda: 2
root = pathlib.Path(sys.argv[1])
class Slow:
    def __len__(self):
        return 40
    def __getitem__(self, index):
        if list(root.glob(".*/new/train.beton")):
            if index > 20:
                (root / "writing").touch()
            time.sleep(0.05 if index <= 20 else 600)
        return numpy.full((8, 8, 3), index, "uint8"), 0
convert(Slow(), root / "shards")
"""
    process = psutil.Popen([sys.executable, "-c", script, tmp_path])
    while not (tmp_path / "writing").exists():
        assert process.poll() is None
        time.sleep(0.05)
    children = process.children()
    process.kill()
    process.wait()
    assert len(children) >= 2
    assert not (tmp_path / "shards").exists()
    with FileLock(tmp_path / ".shards.converting/lock", timeout=60):  # each worker holds it until it ends
        pass
    convert(folder, tmp_path / "shards")
    assert not list(tmp_path.glob(".*"))


@pytest.mark.usefixtures("workers")
def test_a_worker_that_dies_is_an_error_and_not_a_hang(tmp_path):
    parent = os.getpid()

    class Crashing(list):
        def __getitem__(self, index):
            if os.getpid() != parent and list(tmp_path.glob(".*/new/train.beton")):
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__getitem__(index)

    with pytest.raises(RuntimeError, match="worker"):
        convert(Crashing((array, label) for label, _, array in samples("train")), tmp_path / "shards")
    assert not list(tmp_path.iterdir())


def test_ctrl_c_gives_one_message_and_leaves_nothing(folder, tmp_path):
    script = """
import os, pathlib, signal, sys, time
from onward.data import parallel
from onward.data.shards import writing
from onward.tools.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits an ignored one
parallel.cores, parallel.PROBE_SECONDS, parallel.CHUNK_SECONDS = lambda: 2, 1e-9, 1e-9
parent, encode = os.getpid(), writing.encode
def slow(*arguments):
    if os.getpid() != parent:
        pathlib.Path("writing").touch()
        time.sleep(600)
    return encode(*arguments)
writing.encode = slow
main(sys.argv[1:])
"""
    command = [sys.executable, "-c", script, "convert", folder, "out/shards"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        while not (tmp_path / "writing").exists():
            assert process.poll() is None
            time.sleep(0.05)
        time.sleep(0.5)  # until the other worker has started too
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        said = process.communicate()[1]
    assert process.returncode == 130
    assert "interrupted" in said
    assert "Traceback" not in said
    assert not list((tmp_path / "out").iterdir())


def test_accents_in_an_ascii_locale(tmp_path, clean_shards):
    names = ["abeille mâle", "bourdon", "crème"]
    root = write_folder(tmp_path / "données", classes=names, name="é{}.png")
    rows = [f"{path.relative_to(root)},{path.parent.name}" for path in root.glob("*/*/*.png")]
    (root / "liste é.csv").write_text("\n".join(["path,label", *rows]), encoding="utf-8")
    for split in "train", "val":
        write_parquet(tmp_path / f"colonnes é/{split}.parquet", samples(split), names)
    sources = ["données", "données/liste é.csv", "colonnes é"]
    script = """
import sys
from onward.tools.cli import main
assert sys.getfilesystemencoding() == "ascii"
for number, source in enumerate(sys.argv[2:]):
    main(["convert", source, f"{sys.argv[1]}/{number}"])
"""
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-c", script, "prêt", *sources], cwd=tmp_path, env=environment, check=True)
    for number in range(len(sources)):
        assert open_dataset(tmp_path / f"prêt/{number}").class_names == names
        assert contents(tmp_path / f"prêt/{number}", "*.beton") == contents(clean_shards, "*.beton")
