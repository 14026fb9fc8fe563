import os
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from data_helpers import assert_same_images, contents, images_of, photo, picture, save
from PIL import Image

from onward.data import Encoding, convert, open_dataset
from onward.data.pixels import to_rgb
from onward.tools.cli import main

RGB = picture(0, (6, 9))
GRAY = RGB[..., 0]
GRAY_AS_RGB = np.repeat(GRAY[..., None], 3, axis=2)


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return Image.fromarray(np.rot90(RGB)), {"exif": exif}


def palette():
    image = Image.fromarray(np.arange(54, dtype=np.uint8).reshape(6, 9))
    image.putpalette(RGB.tobytes())
    return image


@pytest.mark.parametrize(
    ("suffix", "image", "options", "expected"),
    [
        ("png", Image.fromarray(GRAY), {}, GRAY_AS_RGB),
        ("png", Image.fromarray(GRAY.astype(np.uint16) * 257), {}, GRAY_AS_RGB),
        ("tif", Image.fromarray((GRAY.astype(np.uint16) * 256).astype(">u2")), {}, GRAY_AS_RGB),
        ("png", palette(), {}, RGB),
        ("png", Image.fromarray(RGB).convert("RGBA"), {}, RGB),
        ("png", Image.new("RGBA", (9, 6), (0, 0, 0, 0)), {}, np.full_like(RGB, 255)),
        ("tif", Image.fromarray(RGB).convert("CMYK"), {}, RGB),
        ("png", *rotated(), RGB),
        ("tif", *rotated(), RGB),
    ],
    ids=["gray", "16-bit", "big-endian", "palette", "opaque", "transparent", "cmyk", "rotated", "rotated tiff"],
)
def test_odd_images_give_the_same_shards_as_plain_ones(folder, tmp_path, suffix, image, options, expected):
    image.save(odd := folder / f"train/ant/9.{suffix}", **options)
    convert(folder, tmp_path / "odd")
    save(odd, expected)
    convert(folder, tmp_path / "plain")
    assert contents(tmp_path / "odd", "*.beton") == contents(tmp_path / "plain", "*.beton")


def test_real_odd_images(shared, tmp_path):
    files = sorted(path for path in (shared / "data/odd-images").iterdir() if not path.name.startswith("LICENSE"))
    for split in ("train", "val"):
        shutil.copytree(shared / "data/odd-images", tmp_path / "images" / split / "odd")
    lossless = {"max_side": 1024, "lossless_side": 1024}
    found = images_of(
        convert(tmp_path / "images", tmp_path / "shards", encoding=Encoding(**lossless), allow_test_copies=True).train
    )
    assert_same_images(found, images_of(open_dataset(tmp_path / "images", allow_test_copies=True).train))
    images = {path.name: image.astype(float) for path, image in zip(files, found, strict=True)}
    for name in images:
        if name.startswith("hopper") and "gray" not in name:
            assert np.abs(images[name] - images["hopper.bmp"]).mean() < 10, name
    assert np.abs(images["pil_sample_cmyk.jpg"] - images["pil_sample_rgb.jpg"]).mean() < 30
    assert 80 < images["basn0g16.png"].mean() < 180


def test_pixels_with_no_standard_range_are_not_guessed():
    with pytest.raises(ValueError, match="no standard range"):
        to_rgb(lambda: Image.fromarray(np.ones((4, 4), np.float32)))


@pytest.fixture
def spoiled(folder):
    """The folder with bad images added, and what is to be said of each."""
    Image.fromarray(photo(0, 200, 200)).save(cut := folder / "train/ant/cut.jpg")
    cut.write_bytes(cut.read_bytes()[:-500])
    (folder / "train/bee/empty.png").touch()
    (folder / "train/bee/link.png").symlink_to("nowhere.png")
    os.mkfifo(folder / "train/cat/pipe.png")
    Image.new("1", (9000, 9000)).save(folder / "val/ant/huge.png")
    (folder / "val/cat/page.jpg").write_text("<html>404</html>")
    return {
        "train/ant/cut.jpg": "truncated",
        "train/bee/empty.png": "not an image",
        "train/bee/link.png": "broken link",
        "train/cat/pipe.png": "not a regular file",
        "val/ant/huge.png": "80,000,000 pixels",
        "val/cat/page.jpg": "not an image",
    }


def test_every_bad_image_is_named_with_status_2(folder, spoiled, tmp_path, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["convert", str(folder), str(tmp_path / "out/shards")])
    assert stopped.value.code == 2
    lines = capsys.readouterr().err.splitlines()
    for name, reason in spoiled.items():
        assert any(name in line and reason in line for line in lines)
    assert not list((tmp_path / "out").iterdir())


def test_skipped_images_are_recorded(folder, spoiled, tmp_path, clean_shards, capsys):
    arguments = ["convert", str(folder), str(out := tmp_path / "shards")]
    main([*arguments, "--skip-bad"])
    assert "Left out 6" in capsys.readouterr().out
    skipped = {
        row["name"]: row["skipped"] for row in pq.read_table(out / "index.parquet").to_pylist() if row["skipped"]
    }
    assert skipped.keys() == spoiled.keys()
    assert all(reason in skipped[name] for name, reason in spoiled.items())
    assert contents(out, "*.beton") == contents(clean_shards, "*.beton")
    with pytest.raises(SystemExit):
        main(arguments)


def test_skipping_cannot_empty_a_class(folder, tmp_path, capsys):
    for path in (folder / "val/bee").iterdir():
        path.write_bytes(b"")
    with pytest.raises(SystemExit):
        main(["convert", str(folder), str(tmp_path / "shards"), "--skip-bad"])
    assert "'bee' has no test images" in capsys.readouterr().err


def test_large_images_are_capped_and_compressed_as_asked(folder, tmp_path):
    large = {"7": photo(1, 300, 500), "8": photo(2, 150, 120), "9": photo(3, 2, 900)}
    for name, array in large.items():
        save(folder / f"train/cat/{name}.png", array)
    errors = []
    for quality in (95, 20):
        main(
            ["convert", str(folder), str(out := tmp_path / str(quality)), "--max-side=250", f"--jpeg-quality={quality}"]
        )
        dataset = open_dataset(out)
        assert dataset.provenance["encoding"] == {"max_side": 250, "jpeg_quality": quality, "lossless_side": 128}
        found = images_of(dataset.train)[-3:]
        assert [image.shape[:2] for image in found] == [(150, 250), (150, 120), (1, 250)]
        errors.append(np.abs(found[1].astype(int) - large["8"]).mean())
    assert 0 < errors[0] < 2 < errors[1]


@pytest.mark.parametrize("option", ["--max-side=0", "--jpeg-quality=101", "--lossless-side=-1"])
def test_an_impossible_option_is_named(folder, tmp_path, capsys, option):
    with pytest.raises(SystemExit):
        main(["convert", str(folder), str(tmp_path / "shards"), option])
    assert f"{option.split('=')[0]} must be" in capsys.readouterr().err
