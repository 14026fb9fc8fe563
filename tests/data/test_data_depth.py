"""Images with 16 bits a channel, of which few may hold data."""

import struct
import zlib

import numpy as np
import pytest
from data_helpers import images_of, write_folder, write_parquet
from PIL import Image

from onward.data import convert, open_dataset
from onward.errors import UserError

RAMP = np.arange(256, dtype=np.uint16).reshape(16, 16)
# The 8-bit values of each image. Stretching an image by itself would make the dim ones as bright as the others.
SHOWN = {
    "train": [RAMP, RAMP // 2, RAMP.T, RAMP.T // 3],
    "val": [RAMP[::-1] // 2, RAMP[::-1] // 4],
}


def colour_png(values):
    """Pillow cannot write 16-bit colour."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in np.stack([values] * 3, axis=2))
    header = struct.pack(">2I5B", *values.shape[::-1], 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT" + zlib.compress(rows)) + chunk(b"IEND")


def write_deep(root, kind, bits):
    arrays = {}
    for split, shown in SHOWN.items():
        rows = [(2 * n // len(shown), values << (bits - 8)) for n, values in enumerate(shown)]
        arrays[f"y_{split}"], arrays[f"x_{split}"] = map(np.stack, zip(*rows, strict=True))
        if kind == "parquet":
            write_parquet(root / f"{split}.parquet", rows, names=None)
        for n, (label, values) in enumerate(rows if kind in ("png", "tif", "colour") else ()):
            (folder := root / split / str(label)).mkdir(parents=True, exist_ok=True)
            if kind == "colour":
                (folder / f"{n}.png").write_bytes(colour_png(values))
            else:
                Image.fromarray(values).save(folder / f"{n}.{kind}")
    if kind == "npz":
        np.savez(root / "set.npz", **arrays)
    return root


def assert_shown(dataset, scale=lambda values: values):
    for split, shown in zip(dataset.splits.values(), SHOWN.values(), strict=True):
        np.testing.assert_array_equal(np.stack(images_of(split))[..., 1], scale(np.stack(shown)))


@pytest.mark.parametrize("kind", ["png", "tif", "colour", "parquet", "npz"])
@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_all_images_share_one_recorded_scale(tmp_path, kind, bits):
    dataset = open_dataset(write_deep(tmp_path, kind, bits))
    assert dataset.provenance["bit_depth"] == bits
    assert_shown(dataset)


def test_shards_keep_the_scale(tmp_path):
    shards = convert(write_deep(tmp_path / "images", "tif", 12), tmp_path / "shards")
    assert shards.provenance["bit_depth"] == 12
    assert_shown(shards)


def test_a_key_sets_the_scale_and_changes_the_fingerprint(tmp_path):
    root = write_deep(tmp_path, "png", 12)
    assert_shown(open_dataset(root, bit_depth=13), lambda values: values // 2)
    assert_shown(open_dataset(root, bit_depth=11), lambda values: np.minimum(2 * values, 255))
    assert len({open_dataset(root, bit_depth=bits).provenance["fingerprint"] for bits in (None, 12, 13)}) == 2


def test_one_hot_pixel_does_not_turn_the_rest_black(tmp_path):
    root = write_deep(tmp_path, "png", 10)
    Image.fromarray(np.where(RAMP == 0, 65535, RAMP).astype(np.uint16)).save(root / "train/0/hot.png")
    with pytest.raises(UserError, match=r"use 10 bits.*train/0/hot\.png.*data\.bit_depth"):
        open_dataset(root)


def test_keys_that_cannot_act_on_a_source_are_refused(tmp_path, clean_shards):
    for root, option in [
        (write_folder(tmp_path), "bit_depth"),
        ("digits", "class_level"),
        (clean_shards, "bit_depth"),
        (clean_shards, "class_level"),
    ]:
        with pytest.raises(UserError, match=f"data.{option}"):
            open_dataset(root, **{option: 12})
