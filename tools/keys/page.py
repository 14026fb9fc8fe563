"""Every recipe key with its default and meaning, as Markdown."""

import json
from collections.abc import Collection, Iterator
from typing import get_args, get_origin

from pydantic import BaseModel

from ...methods import METHODS
from ...methods.representation.objective import ObjectiveOptions
from ...models.foreign import TimmOptions
from ...recipe import MethodOptions, Model, Optimization, Recipe, Train

INTRODUCTION = """\
This page lists every key of a [recipe](recipes.md), and `onward keys` prints it. A key with dots, such as `train.lr`,
is written that way in an override. In a file it may also be nested: `train: {lr: 0.1}`.

A default applies only where no recipe sets the key, and the shipped recipes set many. `onward check RECIPE` shows the
values that a recipe ends up with. The keys of each entry of `views` are in [views.md](views.md)."""


def rows(section: type[BaseModel], prefix: str, omit: Collection[str] = ()) -> Iterator[str]:
    for name, field in section.model_fields.items():
        kinds = field.annotation, *get_args(field.annotation)
        inner = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)
        meaning = " ".join((field.description or "").split())
        if name in omit:
            continue
        if inner and issubclass(inner, Optimization) and inner is not Train:
            yield f"| `{prefix}{name}.*` | | {meaning} The keys of `train`, from `epochs` to `warmup_lr`. |"
        elif inner and get_origin(field.annotation) is not tuple:
            yield from rows(inner, f"{prefix}{name}.")
        else:
            if choices := [f"`{kind}`" for kind in kinds if isinstance(kind, str)]:
                meaning += f" One of {', '.join(choices)}."
            default = "" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"
            yield f"| `{prefix}{name}` | {default} | {meaning} |"


def page() -> str:
    tables = {
        "Every recipe": [*rows(Recipe, "")],
        "`model.backbone: timm:NAME`": [*rows(TimmOptions, "model.", omit=Model.model_fields)],
        "Every representation objective": [*rows(ObjectiveOptions, "method.", omit=["name"])],
    }
    for name, method in METHODS.items():
        common = ObjectiveOptions if issubclass(method.Options, ObjectiveOptions) else MethodOptions
        tables[f"`method.name: {name}`"] = [*rows(method.Options, "method.", omit=common.model_fields)]
    header = "| Key | Default | Meaning |\n|---|---|---|\n"
    sections = [f"## {title}\n\n{header}" + "\n".join(lines) for title, lines in tables.items() if lines]
    return "\n\n".join(["# Recipe keys", INTRODUCTION, *sections])
