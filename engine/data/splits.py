"""Which images a source means for training, and which for testing.

Folders, tables, Parquet and archives all ask here, so that a mark means the same wherever it stands.
"""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import Path

from ..errors import NoSuchSplit, UserError
from .text import TEST_WORDS, TRAIN_WORDS, bullets, heading, is_split_name, split_word

logger = logging.getLogger("onward")

TRAIN = "train"
SYNONYMS = {"valid": "val", "validation": "val", "testing": "test"}
SPLIT_HEADINGS = ("split", "set", "subset", "partition")
FEW_SPLITS = 4


def split_of(name: str) -> str | None:
    """`TRAIN`, the word of a held-out split, or None if the name has no such word."""
    word = split_word(name)
    return TRAIN if word in TRAIN_WORDS else word


def choose_test(names: Collection[str], wanted: str | None) -> str | None:
    """Which of a source's labelled held-out splits to test on."""
    ranked = sorted(names, key=lambda name: (TEST_WORDS.index(split_word(name) or "test"), len(name), name))
    if wanted is None:
        if len(ranked) > 1:
            logger.warning(f"Testing on the split '{ranked[0]}', and leaving out: {', '.join(ranked[1:])}.")
        return ranked[0] if ranked else None
    if not (meant := meant_by(wanted, ranked)):
        remedy = f"Choose one of: {', '.join(ranked)}" if ranked else "It has none, so remove the option"
        raise NoSuchSplit(
            f"The data has no labelled split '{wanted}' for `data.test_split` or `--test-split`. {remedy}."
        )
    return meant[0]


def meant_by(wanted: str, names: Sequence[str]) -> list[str]:
    """The splits with this very name, and then those that it stands for, as `val` does for `ValidationSet`."""
    exact = [name for name in names if name.lower() == wanted.lower()]
    return exact or [name for name in names if plain(split_word(name) or name) == plain(wanted.lower())]


def plain(word: str) -> str:
    return SYNONYMS.get(word, word)


def pattern(name: str) -> str:
    """What `seg_train` and `seg_test`, or `train_01` and `test_72`, have in common."""
    return re.sub(r"\d+", "", name.lower().replace(split_word(name) or "", "*", 1))


def paired(names: Iterable[str]) -> set[str]:
    """The names that have a counterpart on the other side of the split."""
    marked = {name: split_of(name) == TRAIN for name in names if split_word(name)}
    seen = {(pattern(name), is_train) for name, is_train in marked.items()}
    return {name for name, is_train in marked.items() if (pattern(name), not is_train) in seen}


def divides_a_class(splits: Sequence[str | None], labels: Sequence[Hashable]) -> bool:
    """Marks that only ever take whole classes are the names of classes, such as `valid` or `test tube`."""
    sides = {(label, split in TEST_WORDS) for label, split in zip(labels, splits, strict=True)}
    return any(is_test and (label, False) in sides for label, is_test in sides)


def splits_in_folders(paths: Sequence[str], labels: Sequence[Hashable]) -> list[str] | None:
    """Each image's split, if the folders that it lies in tell it."""
    folders = [path.rpartition("/")[0] for path in paths]
    parts = {folder: folder.split("/") for folder in set(folders)}
    shared = len(os.path.commonprefix(list(parts.values())))  # noqa: RUF071 (of lists, so by whole names)
    marks = {}
    for folder, names in parts.items():
        found = [split for name in reversed(names[shared:]) if (split := split_of(name))]
        marks[folder] = min(found, key=lambda split: split == TRAIN, default=None)
    return whole_marking([marks[folder] for folder in folders], paths, labels)


def splits_in_paths(paths: Sequence[str], labels: Sequence[Hashable]) -> list[str] | None:
    """Each image's split, if its folders or a name such as `test_017.png` tell it."""
    if splits := splits_in_folders(paths, labels):
        return splits
    without_digits = str.maketrans("", "", "0123456789")
    names = [path.rpartition("/")[2].translate(without_digits) for path in paths]
    marks = {name: split_of(name) for name in paired(set(names))}
    return whole_marking([marks.get(name) for name in names], paths, labels)


def whole_marking(splits: list[str | None], paths: Sequence[str], labels: Sequence[Hashable]) -> list[str] | None:
    if set(splits) <= {TRAIN, None} or not divides_a_class(splits, labels):
        return None
    if None in splits:
        tested = next(path for path, split in zip(paths, splits, strict=True) if split in TEST_WORDS)
        raise UserError(
            f"{tested} is marked as a test image by its path, but {paths[splits.index(None)]} of the same images has "
            "no such mark. Put each image under train/ or test/, or list them in a manifest with a `split` column."
        )
    return [split for split in splits if split]


def splits_in_columns(
    file: Path, columns: Mapping[str, Sequence[object]], labels: Sequence[Hashable]
) -> list[str] | None:
    """Each row's split, if a column's values are names of splits, whatever its heading."""
    found = {}
    for name, cells in columns.items():
        texts = {cell: "" if cell is None else str(cell).strip() for cell in set(cells)}
        pairs = paired(texts.values()) if len(texts) <= len(TEST_WORDS) else set()
        is_named = heading(name) in SPLIT_HEADINGS
        marks = {
            cell: split_of(text) for cell, text in texts.items() if is_named or text in pairs or is_split_name(text)
        }
        splits = [marks.get(cell) for cell in cells]
        sides = {split == TRAIN for split in marks.values() if split}
        is_mostly_marks = 2 * splits.count(None) <= sum(bool(texts[cell]) for cell in cells) or len(texts) == 2
        is_split = (len(sides) == 2 or is_mostly_marks) and divides_a_class(splits, labels)
        # Under a heading such as `subset`, even 0 and 1 may be splits, unless they only group the classes.
        is_code = is_named and 1 < len(texts) <= FEW_SPLITS and len({*zip(labels, cells, strict=True)}) > len({*labels})
        if is_split or is_code or (is_named and sides) or (heading(name) == "split" and len(texts) > 1):
            if None in splits:
                raise UserError(
                    f"The column `{name}` of {file} gives each row's split, but has the value "
                    f"'{texts[cells[splits.index(None)]]}'. Write train, val or test in each row, or remove the column."
                )
            found[name] = [split for split in splits if split]
    named = [splits for name, splits in found.items() if heading(name) == "split"]
    if not named and len({tuple(splits) for splits in found.values()}) > 1:
        raise UserError(f"Several columns of {file} give splits. Call the one that counts `split`:{bullets(found)}")
    return next(iter(named or found.values()), None)


def refuse_split_flags(file: Path, columns: Mapping[str, Sequence[object]]) -> None:
    """A yes-or-no column such as `is_valid` may give the split, or may mean something else."""
    for name, cells in columns.items():
        if split_word(name) and 1 < len(set(cells)) <= 3:
            raise UserError(
                f"The column '{name}' of {file} seems to give each row's split. Call it `split`, with the values "
                "train and test, or remove it."
            )


def group_by_split(base: Path, files: list[Path], kind: str) -> dict[str, list[Path]]:
    """A file's split is in its name or else its folder's. Files that name no split at all are one training split."""
    groups = defaultdict(list)
    for file in files:
        groups[next(filter(None, map(split_of, reversed(file.relative_to(base).parts))), "")].append(file)
    if len(groups) == 1 and "" in groups:
        groups[TRAIN] = groups.pop("")
    if others := groups.pop("", None):
        logger.warning(f"Leaving out {kind} files that name no split:{bullets(others)}")
    if TRAIN not in groups:
        raise UserError(f"{base} has no training split: no {kind} file or folder has 'train' in its name.")
    if len(folders := sorted({file.parent for file in groups[TRAIN]})) > 1:
        raise UserError(f"{base} holds several data sets. Give the folder of one:{bullets(folders)}")
    return groups


def require_whole_series(files: list[Path]) -> None:
    """A missing file would shrink a split unnoticed, and an older export beside the new one would double it."""
    if any(counted := [re.match(r"(.*?)(\d+)[-_]of[-_](\d+)", file.name) for file in files]):
        series = {match and (match[1], int(match[3])) for match in counted}
        numbers = sorted(int(match[2]) for match in counted if match)
        total = max(int(match[3]) for match in counted if match)
        is_whole = len(series) == 1 and len(numbers) == total and counts_up(numbers)
    else:
        numbered = defaultdict(list)
        for file in files:
            if match := re.fullmatch(r"(\D*|.*[^\W\d_][-_])(\d+)", file.stem):
                numbered[match[1], file.parent].append(match[2])
        # `train2019` and `train2021` are not parts of a series, nor is a lone `train_224`, but a lone `0002` is.
        parts = [one for one in numbered.values() if min(one)[0] == "0" or (one[1:] and min(map(len, one)) < 4)]
        is_whole = all(counts_up(sorted(map(int, digits))) for digits in parts)
    if not is_whole:
        raise UserError(
            f"The numbered files in {files[0].parent} are not one whole series. Add those that are missing, and move "
            f"those of other exports away:{bullets(file.name for file in files)}"
        )


def counts_up(numbers: list[int]) -> bool:
    return numbers[0] <= 1 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
