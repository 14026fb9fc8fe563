"""Every recipe key with its default and meaning, as Markdown."""

import json
from collections.abc import Collection, Iterator
from typing import get_args, get_origin

from pydantic import BaseModel

from ...methods import METHODS
from ...methods.representation.objective import ObjectiveOptions
from ...models.foreign import TimmOptions
from ...recipe import MethodOptions, Model, Optimization, Recipe, Train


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
    return "\n\n".join(
        ["# Recipe keys", "Written by `onward keys`. A view's keys are in [views.md](views.md).", *sections]
    )
