"""`onward predict`: a run's classes for new images, as a CSV file."""

import codecs
import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..data.decoding import BadImage, SourceSplit
from ..data.opening import unreadable_as_user_error
from ..data.sources.files import Files
from ..data.sources.walking import images_below
from ..data.text import bullets, local_path
from ..errors import UserError
from ..runtime.busy_cores import sharing_busy_cores
from ..runtime.files import replacing, require_writable
from ..runtime.progress import log, show_messages
from .scoring import Scoring, best_first

FIRST_COLUMNS = "path", "class", "score"


def predict(
    run: str | Path,
    images: Sequence[str | Path],
    out: str | Path,
    top: int = 5,
    task: int | None = None,
    code_digest: str | None = None,
    bit_depth: int | None = None,
) -> Path:
    """Write a row for each of these image files, and for each image below these folders, with its `top` classes.

    An image that cannot be read gets a row without a class, and is named in an error once the file is written.
    """
    show_messages()
    out = local_path(out)
    if top < 1:
        raise UserError(f"--top must be at least 1, not {top}")
    require_replaceable(out)
    with unreadable_as_user_error():
        paths = [*dict.fromkeys(image_paths(images))]
    scoring, bad = Scoring(run, task, code_digest), []
    split = SourceSplit(np.arange(len(paths)), np.zeros(len(paths), np.int64), Files(Path(), paths))
    top = min(top, len(scoring.class_names))
    with sharing_busy_cores(), replacing(out) as file:
        rows = csv.writer(codecs.getwriter("utf-8")(file, "surrogateescape"), lineterminator="\n")
        rows.writerow([*FIRST_COLUMNS, *(f"{name}_{n}" for n in range(2, top + 1) for name in FIRST_COLUMNS[1:])])
        for path, scores in zip(paths, scoring.scores(scoring.decoded(split, bit_depth)), strict=True):
            if isinstance(scores, BadImage):
                bad.append(scores)
                rows.writerow([path, *[""] * 2 * top])
            else:
                ranked = ((scoring.class_names[label], f"{scores[label]:.6g}") for label in best_first(scores)[:top])
                rows.writerow([path, *(cell for pair in ranked for cell in pair)])
    log.info("Wrote the classes of %s image(s) to %s", f"{len(paths) - len(bad):,}", out)
    if bad:
        raise UserError(
            f"{len(bad)} of the images cannot be read, so their rows in {out} have no class. Repair or remove them:"
            f"{bullets(bad)}"
        )
    return out


def image_paths(images: Sequence[str | Path]) -> Iterator[str]:
    for place in map(local_path, images):
        if not place.exists():
            raise UserError(f"there is no file or folder {place}")
        if not (found := images_below(place, ignored=[]) if place.is_dir() else [str(place)]):
            raise UserError(f"there are no images in {place}: give image files, or a folder that holds some")
        yield from found


def require_replaceable(out: Path) -> None:
    if out.is_dir():
        raise UserError(f"{out} is a folder: give --out a file, such as {out / 'predictions.csv'}")
    if out.exists() and not (out.is_file() and is_empty_or_ours(out)):
        raise UserError(f"{out} was not written by `onward predict`: move it, or choose another --out")
    require_writable(out.parent)


def is_empty_or_ours(path: Path) -> bool:
    heading = ",".join(FIRST_COLUMNS).encode()
    with unreadable_as_user_error(), path.open("rb") as file:
        return file.read(len(heading)) in (b"", heading)
