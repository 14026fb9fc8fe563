"""What the pretrained methods share: a frozen backbone, no exemplars, and cross-entropy among the task's classes."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import UserError
from ...models.backbones import build_backbone
from ...models.heads import among, learning_only
from ...models.vit import blocks_of, is_vit, vit_features
from ...recipe import MethodOptions, Recipe
from ..base import Method
from ..phase import Group, Losses, Phase
from ..task import Plan, Task


class PretrainedOptions(MethodOptions):
    starts_pretrained: ClassVar[bool] = True


class Pretrained(Method):
    """Its features are those of its `passes` through the backbone, side by side."""

    Options: ClassVar[type[MethodOptions]] = PretrainedOptions
    classifies = True
    backbone_learns: ClassVar[bool] = False
    """If not, the features of each of `passes` are cached on disk."""

    head: nn.Module
    new: Tensor  # a mask over the classes: those of the task

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.backbone = build_backbone(recipe)
        self.width, self.is_vit = self.backbone.feature_width, is_vit(self.backbone)
        if not self.backbone_learns:
            self.requires_grad_(False)
        self.register_buffer("new", torch.zeros(plan.classes, dtype=torch.bool), persistent=False)

    @classmethod
    def trains(cls, options: Any, task: int) -> bool:
        """Whether the task with this index has a phase."""
        return True

    def require_vit(self, blocks: int = 1, keys: str = "", otherwise: str = "choose simplecil, fecam or slca") -> None:
        """`keys` are those that ask for so many blocks."""
        name, backbone = self.options.name, self.recipe.model.backbone
        if not self.is_vit:
            raise UserError(
                f"{name} reaches into the blocks of timm's plain Vision Transformer, and {backbone} is another "
                f"network: set model.backbone to one such as timm:vit_small_patch16_224, or {otherwise}"
            )
        if blocks > (depth := len(blocks_of(self.backbone))):
            raise UserError(f"{name} is to act in {blocks} blocks, and {backbone} has {depth}: lower {keys}")

    def passes(self) -> Sequence[nn.ModuleList | None]:
        """Each is a set of adapters, or None for the backbone alone."""
        return [None]

    def encode(self, images: Tensor, adapters: nn.ModuleList | None = None) -> Tensor:
        if not self.is_vit:
            return self.backbone(images).features
        return vit_features(self.backbone, images, adapters=[] if adapters is None else [*adapters])

    def evaluated_features(self, images: Tensor) -> Tensor:
        return torch.cat([self.encode(images, adapters) for adapters in self.passes()], 1)

    def features_by_class(self, task: Task) -> list[Tensor]:
        """Of the task's images on the test view, from which all prototypes and statistics are taken."""
        features, labels = task.features(task.samples, self.recipe.test_view), task.labels[task.samples]
        return [features[torch.from_numpy(labels == label)] for label in task.classes]

    def loss(self, images: Tensor, labels: Tensor) -> Losses:
        raise NotImplementedError

    def among_new(self, outputs: Tensor, labels: Tensor) -> Losses:
        return {"classification": F.cross_entropy(among(outputs, self.new), labels)}

    def learn(
        self,
        task: Task,
        parameters: Sequence[nn.Parameter] = (),
        training: Sequence[Any] = (),
        groups: Sequence[Group] = (),
        **loss_weights: float,
    ) -> Iterator[Phase]:
        """Train these parameters, and the head's rows for the task's classes, by `loss`."""
        self.new.zero_()[task.classes.start : task.classes.stop] = True
        with learning_only(self.head, task.classes):
            yield Phase(
                name="train",
                samples=task.samples,
                views=[self.recipe.views[self.options.view]],
                loss=self.loss,
                parameters=[*parameters, *self.head.parameters()],
                training=training,
                optimization=self.recipe.train.of_task(task.index),
                loss_weights=loss_weights,
                groups=groups,
            )


def mean_of(rows: Tensor) -> Tensor:
    """Label noise can leave a class with no rows."""
    return rows.sum(0) / max(len(rows), 1)


def covariance_of(rows: Tensor) -> Tensor:
    """Unbiased, in fp64, and zero for a single row."""
    centred = rows.double() - mean_of(rows.double())
    return centred.T @ centred / max(len(rows) - 1, 1)


def fixed(values: Tensor) -> nn.Parameter:
    """Unlike a buffer, a parameter is saved once for all the tasks that leave it alone."""
    return nn.Parameter(values, requires_grad=False)
