import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

from onward.data import hold

CPU = torch.device("cpu")
CLASSES = ("ant", "bee", "cat")


def picture(seed, size=None):
    """Noise of a size that depends on the seed, so that no two pictures can be confused."""
    rng = np.random.default_rng(seed)
    return rng.integers(0, 256, (*(size or rng.integers(5, 20, 2)), 3), dtype=np.uint8)


def photo(seed, height, width):
    return np.array(Image.fromarray(picture(seed, (4, 4))).resize((width, height)))


def png(array):
    file = io.BytesIO()
    Image.fromarray(array).save(file, "PNG")
    return file.getvalue()


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(png(array))


def samples(split, per_class=None):
    """The (label, number, picture) of each sample of the standard data set, in class order."""
    count, first_seed = {"train": (4, 0), "val": (2, 500)}[split]
    return [
        (label, number, picture(first_seed + 100 * label + number))
        for label in range(len(CLASSES))
        for number in range(per_class or count)
    ]


def write_folder(root, train="train", val="val", name="{}.png", classes=CLASSES, per_class=None):
    for split, folder in (("train", train), ("val", val)):
        if folder is not None:
            for label, number, array in samples(split, per_class):
                save(root / folder / classes[label] / name.format(number), array)
    return root


def write_parquet(path, rows, names=CLASSES, label_column="label"):
    path.parent.mkdir(parents=True, exist_ok=True)
    images = [{"bytes": image if isinstance(image, bytes | None) else png(image), "path": None} for *_, image in rows]
    table = pa.table({"image": images, label_column: [row[0] for row in rows]})
    if names:
        features = {"image": {"_type": "Image"}, label_column: {"names": list(names), "_type": "ClassLabel"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, path, row_group_size=5)


def unpack(pool, rows):
    pixels, offsets, sizes = (tensor.cpu().numpy() for tensor in pool)
    return [
        pixels[offsets[row] :][: 3 * sizes[row].prod()].reshape(*sizes[row], 3).copy() for row in rows.cpu().numpy()
    ]


def images_of(split):
    everything = np.arange(len(split))
    with hold(split, everything, CPU) as images:
        return unpack(*next(images.batches(everything[None])))


def assert_same_images(found, expected):
    assert len(found) == len(expected)
    for image, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(image, other)


def assert_standard(dataset, classes=CLASSES):
    assert dataset.class_names == list(classes)
    for split, name in ((dataset.train, "train"), (dataset.test, "val")):
        assert split.labels.dtype == np.int64
        assert split.labels.tolist() == [label for label, _, _ in samples(name)]
        assert_same_images(images_of(split), [array for _, _, array in samples(name)])


def contents(folder, pattern="*"):
    return {path.name: path.read_bytes() for path in folder.glob(pattern)}
