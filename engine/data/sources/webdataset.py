"""WebDataset: `.tar` files in which `name.jpg` has its label in `name.cls` or `name.json`. Images are read in place."""

import io
import json
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from ...errors import UserError
from ..dataset import Listing, Reading
from ..decoding import Scan, Source, SourceSplit, scan_file
from ..parallel import map_on_cores
from ..splits import TRAIN, group_by_split, require_whole_series, splits_in_columns, splits_in_paths
from ..text import read_lines, tidy
from .labelled import distinct_names, list_labelled
from .walking import files_ending, has_image_suffix

LABEL_SUFFIXES = (".cls", ".class", ".label", ".json")
LABEL_KEYS = ("label", "cls", "class", "category", "target")
PROBED_MEMBERS = 8


class Member(NamedTuple):
    archive: Path
    name: str
    offset: int
    length: int


class Members(Source):
    def __init__(self, base: Path, members: list[Member]) -> None:
        super().__init__(len(members))
        self.base, self.members = base, members

    def name(self, key: int) -> str:
        return tidy(f"{self.members[key].archive.relative_to(self.base)} {self.members[key].name}")

    def contents(self, key: int) -> bytes:
        archive, _, offset, length = self.members[key]
        with archive.open("rb") as file:
            file.seek(offset)
            return file.read(length)

    def open(self, key: int) -> Image.Image:
        return Image.open(io.BytesIO(self.contents(key)))

    def scan(self, keys: list[int]) -> Iterable[Scan]:
        return map_on_cores(lambda key: scan_file(self.contents(key)), keys, "hashing")


def find_tars(root: Path) -> list[Path]:
    """Not the archive that an image folder was unpacked from."""
    files = files_ending(root, (".tar",), depth=2) if root.is_dir() else [root] if root.suffix == ".tar" else []
    return files if any(map(has_labelled_images, files[:1] + files[-1:])) else []


def has_labelled_images(file: Path) -> bool:
    try:
        with tarfile.open(file, "r:") as archive:
            names = [member.name for member in islice(filter(tarfile.TarInfo.isfile, archive), PROBED_MEMBERS)]
    except tarfile.TarError:
        return False
    labelled = {sample_of(name) for name in names if name.endswith(LABEL_SUFFIXES)}
    return any(sample_of(name) in labelled for name in names if has_image_suffix(name))


def sample_of(name: str) -> str:
    """The members of a sample share their name up to its first dot."""
    folder, _, file = name.rpartition("/")
    return f"{folder}/{file.partition('.')[0]}"


def list_tars(root: Path, files: list[Path], reading: Reading) -> Listing[SourceSplit]:
    base = root if root.is_dir() else root.parent
    groups = group_by_split(base, files, "tar") if root.is_dir() else {TRAIN: files}
    members, facts, splits = list[Member](), list[dict[str, str]](), list[str]()
    for split, group in groups.items():
        if root.is_dir():
            require_whole_series(group)
            require_stated_count(group)
        for member, fields in (sample for file in group for sample in read_samples(file)):
            members.append(member)
            facts.append(fields)
            splits.append(split)
    found = (next((fields[key] for key in LABEL_KEYS if key in fields), None) for fields in facts)
    labels = [None if label == "-1" else label for label in found]
    if len(groups) == 1:
        keys = {key for fields in facts for key in fields} - set(LABEL_KEYS)
        columns = {key: [fields.get(key) for fields in facts] for key in sorted(keys)}
        names = [member.name for member in members]
        splits = splits_in_columns(root, columns, labels) or splits_in_paths(names, labels) or splits
    class_names = None
    if (listed := base / "classnames.txt").is_file():
        class_names = distinct_names(line for line in read_lines(listed) if line.strip())
        name_of = {key: name for label, name in enumerate(class_names) for key in (name, str(label))}
        if unknown := set(filter(None, labels)) - name_of.keys():
            raise UserError(f"{listed} has no line for the label {min(unknown)}. Add it, or remove the file.")
        labels = [label and name_of[label] for label in labels]
    return list_labelled(Members(base, members), labels, splits, reading, {"kind": "webdataset"}, class_names)


def require_stated_count(group: list[Path]) -> None:
    stated = group[0].with_name("nshards.txt")
    if stated.is_file() and (count := "".join(read_lines(stated)).strip()) != str(len(group)):
        raise UserError(f"{stated} counts {count} tar files, but there are {len(group)}. Download them again.")


def read_samples(file: Path) -> Iterator[tuple[Member, dict[str, str]]]:
    """Each image, with the plain values that its other members hold."""
    images, facts = dict[str, Member](), defaultdict[str, dict[str, str]](dict)
    try:
        with tarfile.open(file, "r:") as archive:
            for member in archive:
                sample = sample_of(member.name)
                if not member.isfile() or sample.endswith("/"):  # hidden files have no name before the dot
                    continue
                if has_image_suffix(member.name):
                    if sample in images:
                        raise ValueError(f"{images[sample].name} and {member.name} are two images of one sample")
                    images[sample] = Member(file, member.name, member.offset_data, member.size)
                elif member.name.endswith(LABEL_SUFFIXES) and (opened := archive.extractfile(member)):
                    text = opened.read().decode("utf-8-sig")
                    value = json.loads(text) if member.name.endswith(".json") else text
                    fields = value if isinstance(value, dict) else {"label": value}
                    facts[sample] |= {key: tidy(str(v)) for key, v in fields.items() if isinstance(v, str | int)}
            # tarfile takes a file that is cut between two members for whole.
            if file.stat().st_size < archive.offset + tarfile.BLOCKSIZE:
                raise ValueError("it is cut short")
    except (tarfile.TarError, ValueError) as error:
        raise UserError(f"{file} cannot be read as a WebDataset ({error}). Download or write it again.") from None
    return ((member, facts[sample]) for sample, member in images.items())
