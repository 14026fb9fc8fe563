"""What the objectives share: two views, a backbone, a projector, and a strategy. Loss = objective + lambda D."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Annotated, ClassVar, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from ...errors import UserError
from ...models.backbones import build_backbone
from ...models.mlp import MLP, PROJECTORS, Layout
from ...models.protocol import ModuleLike
from ...ranks import whole_batch
from ...recipe import Later, MethodOptions, Recipe, Section
from ..base import Method, Wrapper
from ..phase import Losses, Phase
from ..task import Plan, Task


class Projector(Section):
    """Null keys take the objective's published value, with widths in proportion to `model.width`."""

    kind: Literal["none", "mlp_p", "simclr", "trex", "barlow", "byol", "simsiam", "moco", "swav"] | None = None
    """Whose architecture."""
    depth: NonNegativeInt | None = None
    """Hidden layers."""
    hidden: PositiveInt | None = None
    """Their width."""
    output: PositiveInt | None = None
    """The output's width."""
    reset: Annotated[bool | None, Later] = None
    """Draw new weights for each task. By default, only the cross-entropy objectives do."""


class Lambdas(Section):
    lwf: NonNegativeFloat = 1.0
    """Weight of LwF's distillation."""
    pfr: NonNegativeFloat = 25.0
    """Weight of PFR's."""
    cassle: NonNegativeFloat = 1.0
    """Weight of CaSSLe's."""


class ObjectiveOptions(MethodOptions):
    view: str = "first"
    """The entry of `views` for the first view, and for the second too unless there is an entry `second`."""
    strategy: Annotated[Literal["finetune", "lwf", "pfr", "cassle"], Later] = "finetune"
    """What is done against forgetting."""
    lambdas: Annotated[Lambdas, Later] = Lambdas()
    projector: Projector = Projector()


def by_view(z: Tensor, views: int = 2) -> Tensor:
    """Stacked views as (views, global batch, d)."""
    return whole_batch(z.unflatten(0, (views, -1)).transpose(0, 1)).transpose(0, 1)


def whole_views(z: Tensor) -> tuple[Tensor, Tensor]:
    """Each of two stacked views, over the global batch."""
    first, second = by_view(z).unbind()
    return first, second


class Objective(Method):
    """A representation objective on two views. Subclasses define `objective` and `default_projector`."""

    Options: ClassVar[type[MethodOptions]] = ObjectiveOptions
    options: ObjectiveOptions
    default_projector: ClassVar[str]
    """A value of `method.projector.kind`."""
    resets_projector: ClassVar[bool] = False
    own_strategies: ClassVar[Mapping[str, type[Wrapper]]] = MappingProxyType({})
    """Its own forms of strategies, by their names."""

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.backbone = build_backbone(recipe)
        self.projector = self.make_projector()

    def objective(self, images: Tensor, z: Tensor, labels: Tensor) -> Losses:
        """Named scalars, from both views' images (2n, 3, size, size), their projections (2n, d) and labels (n,)."""
        raise NotImplementedError

    def heads(self) -> list[nn.Module]:
        """What the objective trains beyond the projector."""
        return []

    def projector_layout(self) -> Layout | None:
        layout = PROJECTORS.get(self.options.projector.kind or self.default_projector)
        return layout and layout.scaled(self.recipe.model.width)

    def make_projector(self) -> MLP:
        layout = self.projector_layout()
        chosen = self.options.projector.model_dump(include={"depth", "hidden", "output"}, exclude_none=True)
        if chosen and layout is None:
            raise UserError(
                f"method.projector.{min(chosen)} resizes a projector: choose one with method.projector.kind"
            )
        return MLP(self.backbone.feature_width, layout and replace(layout, **chosen))

    def phases(self, task: Task) -> Iterator[Phase]:
        self.begin(task)
        yield self.main_phase(task)

    def begin(self, task: Task) -> None:
        reset = self.options.projector.reset
        if task.index > 0 and (self.resets_projector if reset is None else reset):
            self.reset_projector()

    def reset_projector(self) -> None:
        self.projector.load_state_dict(self.make_projector().state_dict())

    def main_phase(self, task: Task) -> Phase:
        """Backbone, projector and `heads`, trained by `loss` on the task's images."""
        modules: list[ModuleLike] = [self.backbone, self.projector, *self.heads()]
        first = self.recipe.views[self.options.view]
        return Phase(
            name="train",
            samples=task.samples,
            views=[first, self.recipe.views.get("second", first)],
            loss=self.loss,
            parameters=[parameter for module in modules for parameter in module.parameters()],
            training=modules,
            optimization=self.recipe.train.of_task(task.index),
        )

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The features h (2n, feature_width) and their projections z (2n, d)."""
        h = self.backbone(images, views=2).features
        return h, self.projector(h, views=2)

    def loss(self, images: Tensor, labels: Tensor) -> Losses:
        return self.objective(images, self.unless_shared(self.encode, images)[1], labels)


class Distillable(Objective):
    """An objective whose loss can compare the present with the past, as CaSSLe needs."""

    has_class_rows = False

    def distill(self, p: Tensor, z_bar: Tensor) -> Tensor:
        """A scalar, from the predictions p of the teacher's projections and those themselves, both (2n, d)."""
        raise NotImplementedError
