"""The user's own files that a file imports, directly or through others."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path

LIBRARY_FOLDERS = [
    Path(folder) for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
]


def is_library(module: str, file: str | Path) -> bool:
    path = Path(file)
    if module.partition(".")[0] == "onward" or any(path.is_relative_to(folder) for folder in LIBRARY_FOLDERS):
        return True
    return any(part.name in installed_in(part.parent) for part in (path, *path.parents))


@cache
def installed_in(folder: Path) -> set[str]:
    """What pip has put there, as `pip install --target` does in any folder."""
    records = (record.read_text(errors="replace") for record in folder.glob("*.dist-info/RECORD"))
    return {line.partition(",")[0].partition("/")[0] for record in records for line in record.splitlines()}


def neighbours(file: Path, module: str = "") -> dict[str, Path]:
    """By module name. `module` is the file's own name, if it is part of a package.

    They are read from the import statements, so those inside a function count before it has run.
    """
    root = file.parents[module.count(".") + (bool(module) and file.name == "__init__.py")]
    found: dict[str, Path] = {}
    pending = [] if is_library(module, file) else [(module, file)]
    while pending:
        for name in imported_names(*pending.pop()):
            path = file_of(name, root)
            if path and path != file and name not in found:
                found[name] = path
                pending.append((name, path))
    return dict(sorted(found.items()))


def imported_names(module: str, file: Path) -> Iterator[str]:
    """Every name that may be a module: `from a.b import c` gives a, a.b and a.b.c."""
    package = module.split(".") if file.name == "__init__.py" else module.split(".")[:-1]
    for node in ast.walk(syntax_of(file)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start: list[str] = []
            if isinstance(node, ast.ImportFrom):
                start = package[: len(package) + 1 - node.level] if node.level else []
                start += node.module.split(".") if node.module else []
            for alias in node.names:
                parts = [*start, *alias.name.split(".")]
                yield from (".".join(parts[: length + 1]) for length in range(len(parts)))


def syntax_of(file: Path) -> ast.AST:
    try:
        return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # Python reports it, if the file is ever imported
        return ast.Constant(file.read_bytes())


def file_of(name: str, root: Path) -> Path | None:
    if name.partition(".")[0] in sys.stdlib_module_names:
        return None
    stem = root.joinpath(*name.split("."))
    paths = stem / "__init__.py", stem.with_suffix(".py")
    return next((path for path in paths if path.is_file() and not is_library(name, path)), None)
