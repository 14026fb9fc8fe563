"""Paths as users type them, and files that appear whole or not at all."""

import errno
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..errors import UserError

LONGEST_NAME_BYTES = 255
LONGEST_PATH_BYTES = 3900  # Linux allows 4,096, and a run's files need the rest


def typed_path(text: str | Path) -> Path:
    expanded = os.path.expanduser(text)  # noqa: PTH111 (Path's own raises for `~runs`, where a shell leaves it alone)
    try:
        stored = os.fsencode(expanded)
    except UnicodeEncodeError:  # an ASCII locale, where names on disk are UTF-8 all the same
        stored = expanded.encode(errors="surrogatepass")
    if len(stored) > LONGEST_PATH_BYTES or max(map(len, stored.split(b"/"))) > LONGEST_NAME_BYTES:
        raise UserError(
            f"the path {expanded[:40]}... is too long: keep each name in it within {LONGEST_NAME_BYTES} bytes, and "
            f"all of it within {LONGEST_PATH_BYTES:,}"
        )
    if b"\0" in stored:
        raise UserError(f"the path {expanded!r} has a null character: take that out")
    return Path(os.fsdecode(stored))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    with explained_write_errors(path), removed_afterwards(beside(path, "partial")) as partial:
        with synced(partial) as file:
            yield file
        partial.replace(path)


def replace_together(folder: Path, contents: Mapping[str, bytes], obsolete: Iterable[str] = ()) -> None:
    """Write all of these files and remove the obsolete ones, or else leave the folder as it was.

    Even a kill leaves no old file beside a new one, and none without the first of `contents`, which may list them.
    """
    with ExitStack() as leftovers, ExitStack() as undo:
        for name, content in contents.items():
            partial = leftovers.enter_context(removed_afterwards(beside(folder / name, "partial")))
            with explained_write_errors(folder / name), synced(partial) as file:
                file.write(content)
        with explained_write_errors(folder):
            earlier = [folder / name for name in dict.fromkeys([*contents, *obsolete]) if (folder / name).exists()]
            for path in reversed(earlier):
                undo.callback(move_back, beside(path, "earlier"), path)
                path.replace(beside(path, "earlier"))
            for name in contents:
                undo.callback((folder / name).unlink, missing_ok=True)
                beside(folder / name, "partial").replace(folder / name)
            undo.pop_all()
            for path in earlier:
                beside(path, "earlier").unlink()


def move_back(aside: Path, path: Path) -> None:
    if not path.exists():
        aside.replace(path)


def beside(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name}.{purpose}")


@contextmanager
def synced(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def removed_afterwards(path: Path) -> Iterator[Path]:
    try:
        yield path
    finally:
        with suppress(OSError):
            path.unlink()


@contextmanager
def explained_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = "Make room there and run the command again." if is_full else "Choose a place that you can write to."
        raise UserError(f"cannot write {path}: {error.strerror}. {fix}") from None


def require_writable(folder: Path) -> None:
    """For a command that takes --out, before the work whose results go there."""
    try:
        with tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if path.exists())):
            pass
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}. Give --out a folder that you can.") from None


def cache_folder() -> Path:
    return typed_path(os.environ.get("ONWARD_DATA", "~/.cache/onward"))
