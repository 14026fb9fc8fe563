"""What a run was made from, and whether two runs had the same data. Reports use this without torch."""

from typing import Any, NotRequired, Required

from typing_extensions import TypedDict

# A recipe.yaml that was cut short may still be valid, with defaults for the rest. A whole one ends with this list.
LAST_RECIPE_KEY = "evaluation.transfer"


class Data(TypedDict, total=False):
    """A source adds keys of its own, such as how its test split was made."""

    fingerprint: Required[str]  # of all images and labels
    fingerprint_v1: str  # of a sample of them. Runs of Onward 0.1.0 have only that, under the name `fingerprint`
    transfer: dict[str, str]  # the fingerprint of each of `evaluation.transfer`
    weights: str | None  # the digest of the weights that the run started from
    scored_on: str  # "test", or "validation" for images that were held out of training
    test_split: dict[str, Any]  # its `name`, or that Onward has `made` it
    parent: str  # of the experiment that those weights came from, whatever its seed
    kind: str
    encoding: dict[str, int] | None  # how shards have resized and compressed the images
    bit_depth: int  # of 16-bit images, if there are any
    source: dict[str, Any]  # what shards were made from
    images: dict[str, int]
    each: list["Data"]  # in a sequence of data sets


class Provenance(TypedDict):
    data: Data
    hardware: dict[str, Any]
    versions: NotRequired[dict[str, str]]


def data_differences(stored: Data, present: Data) -> list[str]:
    """What is not the same, as words that follow "other". What only one of them records is not compared."""
    ours, theirs = stored["fingerprint"], present["fingerprint"]
    if (fingerprint_v1(stored) is None) != (fingerprint_v1(present) is None):
        ours, theirs = fingerprint_v1(stored) or ours, fingerprint_v1(present) or theirs
    differences = ["data"] if ours != theirs else []
    for root, fingerprint in stored.get("transfer", {}).items():
        if present.get("transfer", {}).get(root, fingerprint) != fingerprint:
            differences.append(f"data in the transfer set {root}")
    if stored.get("weights") and present.get("weights") and stored["weights"] != present["weights"]:
        differences.append("starting weights")
    return differences


def fingerprint_v1(data: Data) -> str | None:
    """What Onward 0.1.0 would have called this data, or None in a record that it wrote itself."""
    parts = [part.get("fingerprint_v1", "") for part in data.get("each", [data])]
    return "+".join(parts) if all(parts) else None


def images_of(data: Data) -> Data:
    """Only what identifies the images that a run trains and is tested on."""
    images = Data(fingerprint=data["fingerprint"])
    if older := fingerprint_v1(data):
        images["fingerprint_v1"] = older
    return images


def common_to_all(data: Data, key: str) -> Any:
    """What every data set of a run records under this key, or None if they differ."""
    first, *others = (part.get(key) for part in data.get("each", [data]))
    return first if all(other == first for other in others) else None
