"""A run folder must not become a part of its own data."""

import re
from pathlib import Path

from ..data.opening import is_built_in, names_shards
from ..errors import UserError
from ..recipe import Recipe
from ..runtime.files import typed_path
from .provenance import Data


def refuse_out_inside_data(recipe: Recipe, data: Data) -> None:
    """The next listing would take the folder for a class or a split, or its Parquet files for images."""
    out = typed_path(str(recipe.out)).resolve()
    kinds = dict(zip(recipe.data.roots, (part.get("kind") for part in data.get("each", [data])), strict=False))
    for root in (*recipe.data.roots, *recipe.evaluation.transfer):
        top = typed_path(root).resolve()
        if is_built_in(root) or not out.is_relative_to(top) or names_shards(root):
            continue
        if is_searched(top, out, kinds.get(root)):
            raise UserError(f"out={recipe.out} is inside {root}, and would be read as data: choose an `out` outside it")


def is_searched(top: Path, out: Path, kind: str | None) -> bool:
    if kind == "image folder" and out != top and (top / "train").is_dir():  # only its splits are read
        return bool(re.search("train|test|val|dev", out.relative_to(top).parts[0].lower()))
    return kind not in ("cifar10", "cifar100", "svhn")
