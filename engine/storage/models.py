"""The model that a run saves after each task, and the one way to load it.

`NN.safetensors` has its weights. `NN.pt` says how to build the method, and holds whatever else its predictions need.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from .. import ranks
from ..errors import UserError, described
from ..loading.building import build_method
from ..methods.base import Method, grows, saved_name
from ..methods.task import Plan
from ..models.heads import ClassRows
from ..models.watching import Operands
from ..models.weights import tensor_hash
from ..recipe import Recipe
from ..runtime.files import replacing
from ..runtime.seeding import seeded
from .checkpoint import read_if_whole, write_whole
from .run_folder import RunFolder, for_saved_models
from .state import MethodState, Snapshot

FORMAT = {"onward_model_format": "2"}  # format 1 has no metadata, and no second file


class TrainedModel(nn.Module):
    """From normalised images (n, 3, size, size) to the scores (n, classes) that gave the run's accuracy.

    A method with no classifier gives its features (n, width) instead.
    """

    def __init__(self, method: Method, class_names: Sequence[str]) -> None:
        super().__init__()
        self.method, self.class_names, self.classes = method, [*class_names], len(class_names)
        self.classifier_name = next(iter(method.classifiers())) if method.classifies else None

    def features(self, images: Tensor) -> Tensor:
        return self.method.evaluated_features(images)

    def forward(self, images: Tensor) -> Tensor:
        features = self.features(images)
        if self.classifier_name is None:
            return features
        return self.method.classifiers()[self.classifier_name](features)[:, : self.classes]


def load(run: str | Path, task: int | None = None, code_digest: str | None = None) -> TrainedModel:
    """A run's model after `task`, counted from 1, or after the last: on the CPU, and in evaluation mode.

    It needs none of the run's data. Code that was edited since is refused, unless `code_digest` is the run's own.
    """
    folder = RunFolder(run)
    summary, index = folder.summary(), folder.chosen_task(task) - 1
    method = load_method(folder, index, for_saved_models(folder.recipe(), code_digest))
    return TrainedModel(method, summary["class_names"][: summary["tasks"][index]["classes"]]).eval()


def is_kept(method: Method, path: str) -> bool:
    """Whether it lies outside the modules that only training needs."""
    owners = path.split(".")[:-1]
    modules = (method.get_submodule(".".join(owners[:depth])) for depth in range(1, len(owners) + 1))
    return not any(getattr(module, "only_for_training", False) for module in modules)


def saved_names(method: Method) -> dict[str, str]:
    """By their path in the method, the names of the tensors that a saved model holds."""
    paths = [path for path, value in method.state_dict().items() if isinstance(value, Tensor) and is_kept(method, path)]
    taken = {*paths}
    return {path: path if saved_name(path) in taken else saved_name(path) for path in paths}


def whole_weights(method: Method) -> dict[str, Tensor]:
    state = method.state_dict()
    return {name: state[path] for path, name in saved_names(method).items()}


def write_weights(path: Path, weights: dict[str, Tensor]) -> None:
    plain = {name: w.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, w in weights.items()}
    with replacing(path) as file:
        file.write(safetensors.torch.save(plain, FORMAT))


@torch.no_grad()
def used_tensors(method: Method, device: torch.device) -> set[Tensor]:
    size = method.recipe.data.image_size
    images = torch.zeros(2, 3, size, size, device=device).to(memory_format=torch.channels_last)
    with ranks.alone(), seeded(0), Operands() as operands:
        TrainedModel(method, ()).eval()(images)
    return operands.tensors


def save_model(folder: RunFolder, index: int, state: MethodState, trained: Collection[nn.Parameter]) -> None:
    """A parameter that the task has not trained is left to the earlier file that has its values, if one does."""
    method, path, registered = state.method, folder.model_path(index), state.registered()
    names = saved_names(method)
    used = used_tensors(method, state.device) if method.recipe.has_foreign_code else set()

    def keeps(path: str, tensor: Tensor | None) -> bool:
        return is_kept(method, path) if tensor is None else path in names or tensor in used

    snapshot = state.snapshot(keeps)
    earlier = (
        (read_if_whole(layout) or {}) if (layout := folder.model_path(index - 1).with_suffix(".pt")).exists() else {}
    )
    weights, homes = {}, {}
    by_content: dict[str, tuple[int, str]] = {}
    for place in [place for place in names if place in snapshot.tensors]:
        tensor, home = snapshot.tensors.pop(place), (index, names[place])
        if isinstance(registered[place], nn.Parameter):
            content = f"{tuple(tensor.shape)} {tensor.dtype} {tensor_hash(tensor)}"
            if registered[place] not in trained:
                home = earlier.get("by_content", {}).get(content, home)
            by_content.setdefault(content, home)
        homes[place] = home
        if home[0] == index:
            weights[names[place]] = tensor
    grown = [(classes.start, classes.stop) for classes in state.grown]
    rest = {"format": 2, "grown": grown, "snapshot": vars(snapshot), "homes": homes, "by_content": by_content}
    write_whole(path.with_suffix(".pt"), rest)
    write_weights(path, weights)


def load_method(
    folder: RunFolder, index: int, recipe: Recipe, features_only: bool = False, device: torch.device | str = "cpu"
) -> Method:
    """As it was after the task with this index, but for what only training needs."""
    path = folder.model_path(index)
    weights, metadata = read_model_file(path)
    if not metadata:
        return released_method(folder, path, recipe, weights, features_only)
    layout = read_if_whole(path.with_suffix(".pt"))
    if layout is None:
        raise UserError(f"{path.with_suffix('.pt')} is damaged, and the saved model needs it")
    files = {
        task: read_model_file(folder.model_path(task))[0] for task in {t for t, _ in layout["homes"].values()} - {index}
    }
    state, snapshot = (
        MethodState(build_method(recipe, Plan(**layout["snapshot"]["plan"])).to(device)),
        Snapshot(**layout["snapshot"]),
    )
    try:
        for start, stop in layout["grown"]:
            state.grow(range(start, stop))
        snapshot.tensors |= {place: files.get(task, weights)[name] for place, (task, name) in layout["homes"].items()}
        outside_wrapper = {place for place in state.registered() if saved_name(place) == place}
        require_fit(state, snapshot, path, [place for place in saved_names(state.method) if place in outside_wrapper])
        state.restore(snapshot)
    except (LookupError, AttributeError, RuntimeError) as error:
        raise misfit(path, described(error)) from None
    return state.method.eval()


def released_method(
    folder: RunFolder, path: Path, recipe: Recipe, weights: dict[str, Tensor], features_only: bool
) -> Method:
    """From format 1, which has no attributes, and rows for just the classes that the run was to reach."""
    summary = folder.summary()
    state = MethodState(build_method(recipe, Plan(len(summary["class_names"]), len(summary["tasks"]))))
    method, names = state.method, saved_names(state.method)
    snapshot = Snapshot({place: weights[name] for place, name in names.items() if name in weights})
    require_fit(state, snapshot, path, [place for place in names if place.startswith("backbone.")])
    state.restore(snapshot)
    if not features_only:
        used = used_tensors(method, state.device)
        for place, tensor in state.registered().items():
            is_constant = place.startswith("backbone.") or type(state.owner_of(place)[0]) is ClassRows
            if tensor in used and place not in snapshot.tensors and not is_constant:
                raise UserError(f"the classifier reads `{place}`, which {path} does not hold: train the run again")
    return method.eval()


def require_fit(state: MethodState, snapshot: Snapshot, path: Path, needed: Sequence[str]) -> None:
    present = state.registered()
    for place in needed:
        if place not in snapshot.tensors and snapshot.kinds.get(place) != "absent":
            raise misfit(path, f"it lacks `{place}`")
    for place, tensor in () if grows(state.method) else snapshot.tensors.items():
        if place not in snapshot.resized and (place not in present or present[place].shape != tensor.shape):
            raise misfit(path, f"at `{place}`")


def misfit(path: Path, where: str) -> UserError:
    return UserError(f"{path} does not fit its recipe ({where}): restore the recipe and code that trained it")


def read_model_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str] | None]:
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read the saved model {path}: {error}") from None
