"""`onward export`: a folder with a run's model, and all that is needed to use it."""

import io
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ..data.pixels import FULL_DEPTH
from ..errors import UserError
from ..methods.base import grows
from ..models.weights import backbone_weights
from ..recipe import Model, Recipe
from ..runtime.files import replace_together, require_writable, typed_path
from ..runtime.progress import log, show_messages
from ..storage.models import load
from ..storage.provenance import Data, common_to_all
from ..storage.run_folder import RunFolder
from .portable import as_onnx, traced

FORMAT = 1
CARD, BACKBONE, PROGRAM, ONNX = "model.json", "backbone.safetensors", "model.pt2", "model.onnx"


def export(
    run: str | Path, out: str | Path | None = None, task: int | None = None, code_digest: str | None = None
) -> Path:
    """Write the model after `task`, counted from 1, or the last. Needs none of the run's data.

    Code that was edited since the run is refused, unless `code_digest` is the one in the run's recipe.
    """
    show_messages()
    folder = RunFolder(run)
    task, out = folder.chosen_task(task), typed_path(out) if out else folder.path / "export"
    earlier_files = files_of_earlier_export(out)
    require_writable(out)
    trained, predictor = folder.recipe(), load(run, task, code_digest)
    method, recipe = predictor.method, predictor.method.recipe
    card = {
        "onward_export_format": FORMAT,
        "task": task,
        "output": "scores" if method.classifies else "features",
        "classifier": predictor.classifier_name,
        "class_names": predictor.class_names,
        "preprocessing": preprocessing(recipe, folder.summary()["provenance"]["data"]),
        "backbone": {
            "loads_into": None if grows(method) else stock_architecture(recipe.model),
            "features": method.backbone.feature_width,
        },
        "recipe": trained.model_dump(mode="json"),
    }
    files = {BACKBONE: safetensors.torch.save(backbone_weights(method.backbone))}
    program, serialised = traced(predictor, recipe.data.image_size), io.BytesIO()
    torch.export.save(program, serialised)
    files[PROGRAM] = serialised.getvalue()
    if find_spec("onnxscript"):
        files[ONNX] = as_onnx(program, str(card["output"]))
    else:
        log.warning("For %s too, install Onward with its [onnx] extra.", ONNX)

    replace_together(out, {CARD: json.dumps(card | {"files": [*files]}, indent=2).encode(), **files}, earlier_files)
    log.info("Wrote %s and %s to %s", ", ".join(files), CARD, out)
    return out


def files_of_earlier_export(out: Path) -> set[str]:
    """Which may be replaced. Nothing else is."""
    try:
        card = json.loads((out / CARD).read_bytes())
        ours = {CARD, *card["files"]} if card["onward_export_format"] == FORMAT else set()
    except (OSError, ValueError, LookupError, TypeError):
        ours = set()
    if out.is_file():
        raise UserError(f"{out} is a file: give a folder to --out")
    if foreign := [name for name in (CARD, BACKBONE, PROGRAM, ONNX) if name not in ours and (out / name).exists()]:
        raise UserError(f"{out / foreign[0]} was not written by `onward export`: move it, or choose another --out")
    return ours & {BACKBONE, PROGRAM, ONNX}


def preprocessing(recipe: Recipe, trained_on: Data) -> dict[str, Any]:
    view, data = recipe.test_view, recipe.data
    if view.crop != "center" or any((view.flip, view.jitter, view.grayscale, view.blur, view.solarize)):
        raise UserError("this run's views.test augments its images, and an export can describe only a central crop")
    return {
        "bit_depth": common_to_all(trained_on, "bit_depth") or FULL_DEPTH,
        "shards": common_to_all(trained_on, "encoding"),
        "resize": round(data.image_size / view.center_fraction),
        "interpolation": view.interpolation,
        "crop": data.image_size,
        "mean": data.mean,
        "std": data.std,
    }


def stock_architecture(model: Model) -> str | None:
    """What computes the same features from these weights, once its classifier is taken off."""
    if model.is_foreign:
        return model.backbone
    as_published = (model.width, model.stem, model.omit_relu, model.gates) == (64, "imagenet", "none", "none")
    return f"torchvision:{model.backbone}" if as_published and model.backbone != "resnet32" else None
