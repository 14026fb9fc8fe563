"""The keys of a recipe, their types and their defaults. A method's own keys stand beside the method."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    model_validator,
)

from .errors import suggestion
from .kernels.augment import View

STANDARD_VIEWS = "weak", "strong", "first", "second", "small", "test", "probe"

Share = Annotated[float, Field(gt=0, le=1)]
Text = Annotated[str, Field(min_length=1)]
ImageSize = Annotated[int, Field(ge=8, le=1024)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]

Decay = Annotated[float, Field(ge=0, lt=1)]

Candidate = Literal[
    "fused_norm", "gathered_pooling", "merged_launches", "views_ahead", "overlapped_collectives", "interleaved_runs"
]

HALVES = tuple(0.5 * i for i in range(1, 21))


class Later:
    """Marks a key that acts only after the first task is trained: `flat: Annotated[float, Later] = 1.0`.

    Runs of a sweep or a study that differ only in such keys train their first task once.
    """


@dataclass(frozen=True)
class Search:
    """The values that `onward tune` tries for a key by default: `flat: Annotated[float, Search((1, 2, 4))] = 1.0`."""

    values: Sequence[float]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Data(Section):
    root: Text | Annotated[list[Text], Field(min_length=1)] = "digits"
    """A folder of shards, a data set's folder or file, or a name such as `digits`, `cifar100` or `hf:OWNER/NAME`.
    A list makes each data set one task, in place of `scenario.base`, `increment` and `order`."""
    classes: PositiveInt | str | None = None
    """A named class list, a file of class names, a count, or null for all."""
    image_size: ImageSize = 32
    """The width and height of the images that the network sees, in pixels."""
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    """Subtracted from each channel, on a scale of 0 to 1. Pretrained weights bring their own, as for `std`."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    """Each channel is then divided by this."""
    class_level: PositiveInt | None = None
    """Which level of nested folders names the classes, counted from 1 below the split. Null requires it to be clear."""
    bit_depth: Annotated[int, Field(ge=8, le=16)] | None = None
    """How many bits of 16-bit images hold data. Null goes by the largest value among the training images."""
    test_split: Text | None = None
    """Which of the source's labelled splits is scored, such as `test`. Null is a published data set's test split, and
    otherwise `val` before `test`."""
    validation: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Hold out this share of each class's training images, and score on them in place of the test split."""
    allow_test_copies: bool = False
    """Accept a given split in which over 5% of the test images are copies of training images."""
    budget_gb: NonNegativeFloat | None = None
    """A task whose decoded images take more gigabytes than this is streamed from disk, and not kept on the device. Null
    goes by the device's free memory."""

    @property
    def roots(self) -> list[str]:
        return self.root if isinstance(self.root, list) else [self.root]


class Scenario(Section):
    kind: Literal["classes", "data", "domains"] = "classes"
    """With `classes`, each task brings new classes. With `data`, each brings an equal random share of the images of all
    classes; there are `tasks` of them, or else as many as `base` and `increment` would make. With `domains`, each
    entry of the list `data.root` is a task over the first one's classes, matched by name."""
    base: PositiveInt | None = None
    """Classes in the first task. Null means `increment`."""
    increment: PositiveInt = 10
    """Classes in each later task. The last takes what is left."""
    order: Seed | list[Annotated[int, Field(ge=0, strict=True)]] | list[str] | str = "natural"
    """A named order, `natural`, a list of labels or of class names, a seed for a shuffle, or `seed` to shuffle by the
    run's seed. Quote names that are numbers."""
    tasks: PositiveInt | None = None
    """Stop after this many tasks."""
    skip: NonNegativeInt = 0
    """Leave this many first tasks out of training, but not out of evaluation."""
    fraction: Share = 1.0
    """The share of each class's training images that is used."""
    label_noise: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of training images that get another label of their task."""
    test_per_class: PositiveInt | None = None
    """Test on at most this many images of each class."""


class Memory(Section):
    per_class: NonNegativeInt | None = None
    """Exemplars kept of each class. Setting it clears an inherited `total`."""
    total: PositiveInt | None = None
    """Exemplars kept in all, shared evenly by the classes seen. Setting it clears an inherited `per_class`."""
    selection: Literal["herding", "random", "distinct_herding"] = "herding"
    """How a class's exemplars are chosen. In PyCIL's `distinct_herding`, a chosen image leaves the candidates."""
    round_down: bool = False
    """Leave unused what remains when `total` is divided by the classes. Otherwise the first classes get one more."""

    @model_validator(mode="after")
    def one_budget(self) -> Self:
        if self.per_class is not None and self.total is not None:
            raise ValueError("set memory.per_class or memory.total, not both")
        return self


class Model(Section):
    backbone: Text = "resnet18"
    """`resnet18`, `resnet34`, `resnet50`, the three-stage `resnet32`, `timm:NAME`, or your own as `file.py:Class`.
    `stem`, `omit_relu` and `zero_init_residual` are only for the ResNets."""
    width: Annotated[int, Field(ge=4)] = 64
    """Scales every layer of the ResNets and of projectors; 64 is the standard network."""
    stem: Literal["cifar", "cifar_padded", "imagenet", "podnet"] = "cifar"
    """The first convolution: 3x3 (`cifar`), 3x3 with padding 2 (`cifar_padded`), 7x7 of stride 2 with max-pooling
    (`imagenet`), or 3x3 of stride 1 with max-pooling (`podnet`)."""
    omit_relu: Literal["none", "last", "stages"] = "none"
    """Leave out the ReLU after the last block (UCIR), or after each stage (PODNet)."""
    zero_init_residual: bool = False
    """Start the scale of each residual branch's last BatchNorm at 0."""
    gates: Literal["none", "se", "two_stream"] = "none"
    """Channel gates: ordinary squeeze-and-excitation, or Murata's, which read an ungated second stream."""
    head_init: Literal["torch", "pycil"] = "torch"
    """A linear classifier starts as PyTorch's, or as PyCIL's: weights sqrt(3) times as large, and biases of 0."""
    weights: Text | None = None
    """Start the backbone from a finished run's folder, or from a `.safetensors`, `.pt` or `.pth` file."""
    frozen: bool = False
    """Train nothing of the backbone, and keep it in evaluation mode."""

    @property
    def is_foreign(self) -> bool:
        """Whether the backbone is timm's or the user's."""
        return ":" in self.backbone


class Optimization(Section):
    """How one phase is optimised."""

    epochs: PositiveInt = 160
    """Epochs per task."""
    batch_size: Annotated[int, Field(ge=2)] = 128
    """Images per step, summed over all GPUs or processes."""
    last_batch: Literal["fill", "drop"] = "fill"
    """What happens to an epoch's short last batch: `fill` completes it with the epoch's first images, and `drop` leaves
    it out unless it is the only one."""
    micro_batches: PositiveInt = 1
    """Gradient accumulation: each batch passes the network in this many parts, and one update follows. BatchNorm and
    losses over pairs of images then see one part at a time."""
    optimizer: Literal["sgd", "lars", "adam", "adamw"] = "sgd"
    """LARS scales each layer's step, and decays no biases or BatchNorm parameters. AdamW decouples the decay."""
    lars_vectors: bool = False
    """Let LARS scale and decay biases and BatchNorm's parameters too."""
    lr: PositiveFloat = 0.1
    """The peak learning rate."""
    momentum: Decay = 0.9
    """The momentum of SGD and LARS."""
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """The decay rates of Adam's and AdamW's two moving averages."""
    eps: PositiveFloat = 1e-8
    """Added to the denominator of Adam and AdamW."""
    clip_norm: PositiveFloat | None = None
    """Scale the whole gradient down to this Euclidean norm where it is longer."""
    weight_decay: NonNegativeFloat = 0.0
    """The weight decay of every trained parameter."""
    schedule: Literal["cosine", "step", "quarter_cosine"] = "cosine"
    """How the rate changes. `step` with no milestones is constant. `quarter_cosine` is CODA-Prompt's: it starts an
    epoch late, and follows the cosine only until just before its zero."""
    schedule_by: Literal["epoch", "step"] = "epoch"
    """Whether the warm-up and the schedule move once an epoch or at every step."""
    final_lr: NonNegativeFloat = 0.0
    """The learning rate at which the cosine ends."""
    milestones: tuple[Share, ...] = ()
    """The shares of the task after which `step` multiplies the rate by `step_factor`."""
    step_factor: Share = 0.1
    """Multiplies the learning rate at each of the `milestones`."""
    warmup_epochs: NonNegativeInt = 0
    """Epochs of linear warm-up. One that would last the whole task is cut to half of it."""
    warmup_lr: NonNegativeFloat = 0.0
    """The learning rate at which the warm-up starts."""

    @model_validator(mode="after")
    def milestones_count(self) -> Self:
        if self.milestones and self.schedule != "step":
            raise ValueError("milestones are for schedule=step: set that, or milestones=[]")
        return self

    def steps_per_epoch(self, samples: int) -> int:
        full, rest = divmod(samples, self.batch_size)
        return max(1, full + (rest > 0 and self.last_batch == "fill"))


class ParameterGroup(Section):
    parameters: Text
    """A pattern of parameter names, as in the saved model: `backbone.*`, `*.bias`."""
    lr_factor: PositiveFloat = 1.0
    """Multiplies their learning rate."""
    weight_decay: NonNegativeFloat | None = None
    """Their weight decay. Null means the phase's."""


class Train(Optimization):
    groups: tuple[ParameterGroup, ...] = ()
    """Parameters with their own rate or decay, such as `[{parameters: 'backbone.*', lr_factor: 0.1}]`. Each entry has
    `parameters`, `lr_factor` and `weight_decay`. A parameter takes the first entry whose pattern matches its name."""
    first_lr: PositiveFloat | None = None
    """The first task's peak rate. Null means `lr`."""
    first_task_length: PositiveInt | PositiveFloat = 1
    """The first task lasts this many times `epochs`, rounded to whole epochs."""
    first_weight_decay: NonNegativeFloat | None = None
    """The first task's weight decay. Null means `weight_decay`."""
    first_milestones: tuple[Share, ...] | None = None
    """The first task's milestones. Null means `milestones`."""
    keep_momentum: bool = False
    """Carry the optimiser's state, such as SGD's momentum, from one task into the next."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The precision of the backbone's arithmetic. Weights, statistics and losses stay in fp32. `auto` picks what the
    hardware supports natively."""
    compile: bool | Literal["auto", "aot_eager"] = "auto"
    """`torch.compile` the loss. `auto` does on a GPU only; `aot_eager` traces without generating code."""
    cuda_graph: bool = True
    """Replay the whole step as one CUDA graph. Applies on one GPU, and with `overlapped_collectives` on several."""
    candidates: Literal["auto"] | tuple[Candidate, ...] = "auto"
    """Faster paths for the step. `auto` takes those that have passed a trial on this GPU, and `[]` none."""
    batch_norm: Literal["global", "per_rank"] = "global"
    """Whether BatchNorm takes its statistics over the whole batch, or over each process's part. `per_rank` needs less
    communication, but the result then depends on the world size."""
    checkpoint_minutes: NonNegativeFloat = 10.0
    """Minutes between checkpoints. One is also written when a phase ends, and on a signal to stop."""

    def of_task(self, index: int) -> Self:
        """For the first task, the keys that begin with `first_` are folded into the others."""
        if index > 0:
            return self
        first = {
            "epochs": max(1, round(self.epochs * self.first_task_length)),
            "lr": self.first_lr,
            "weight_decay": self.first_weight_decay,
            "milestones": self.first_milestones if self.schedule == "step" else None,
        }
        folded = {key: field.default for key, field in Train.model_fields.items() if key.startswith("first_")}
        return self.model_copy(update=folded | {key: value for key, value in first.items() if value is not None})


class MethodOptions(Section):
    starts_pretrained: ClassVar[bool] = False  # the default of a timm backbone's `model.pretrained`

    name: str
    """Which method, or your own as `file.py:Class`. Changing it drops the inherited keys of this section."""
    view: str = "weak"
    """The entry of `views` that the method trains on."""

    @property
    def is_shipped(self) -> bool:
        return ":" not in self.name


class Framework(Section):
    alpha: Annotated[Share, Search((0.3, 0.5, 0.7))] = 0.7
    """The weight of the classification loss, with 1 - alpha for SimSiam's. At 1 there is no SimSiam branch."""
    attention_source: Annotated[NonNegativeFloat, Later, Search(HALVES)] = 1.0
    """Loss weight of the attention term that keeps the gates' inputs close to the teacher's."""
    attention_new: Annotated[NonNegativeFloat, Later, Search(HALVES)] = 1.0
    """Loss weight of the attention term that compares the student's and the teacher's gates on the student's inputs."""
    attention_old: Annotated[NonNegativeFloat, Later, Search(HALVES)] = 1.0
    """Loss weight of the attention term that compares the student's and the teacher's gates on the teacher's inputs."""
    view: str = "strong"
    """The entry of `views` that SimSiam trains on."""
    projector_width: PositiveInt | None = None
    """Width of SimSiam's projector; its predictor's is a quarter. Null is 32 x `model.width`, so 2048."""


class ProbeOptimization(Optimization):
    epochs: PositiveInt = 100
    batch_size: Annotated[int, Field(ge=2)] = 256
    lr: PositiveFloat = 1.0
    schedule: Literal["cosine", "step", "quarter_cosine"] = "step"
    milestones: tuple[Share, ...] = (0.6, 0.8)


class Evaluation(Section):
    """What is measured on features, beyond what always is."""

    online_every: PositiveInt | None = None
    """Every so many epochs, test the classifier as it stands, or run the fixed k-NN probe if there is none."""
    linear_probe: Annotated[ProbeOptimization | None, Later] = None
    """Train a linear classifier on the last backbone, with the view `probe`; `{}` takes the paper's settings."""
    label_shares: Annotated[Annotated[list[Share], Field(min_length=1, max_length=20)] | None, Later] = None
    """Also probe the last backbone with only these shares of each class's labels, such as `[0.01, 0.1]`."""
    transfer_sizes: Annotated[list[ImageSize] | None, Later] = None
    """The image size for each entry of `transfer`, or one for all. Null is `data.image_size`."""
    transfer: Annotated[list[Text], Later] = Field(default_factory=list)
    """Other data sets on which to probe the last backbone."""

    @model_validator(mode="after")
    def sizes_fit(self) -> Self:
        if (
            self.transfer
            and self.transfer_sizes is not None
            and len(self.transfer_sizes) not in (1, len(self.transfer))
        ):
            raise ValueError(
                f"transfer_sizes must give one size, or one for each of the {len(self.transfer)} data sets"
            )
        return self


class Recipe(Section):
    out: Text | None = None
    """The run folder. Null is `runs/<recipe name>-<digest of the keys>`."""
    seed: Seed = 0
    """Fixes initial weights, sample order and augmentation."""
    continue_from: Text | None = None
    """A finished run whose model, exemplars and state this one takes over, to train only the tasks that follow."""
    trackers: list[Literal["tensorboard", "wandb", "mlflow"]] = Field(default_factory=list)
    """Also log each epoch's losses and each task's results to any of `tensorboard`, `wandb` and `mlflow`."""
    code_digest: Text | None = None
    """A hash of your own method and backbone, and of your files that they import, so that edited code makes another
    run. Null computes it."""
    data: Data = Data()
    scenario: Scenario = Scenario()
    memory: Memory = Memory()
    model: SerializeAsAny[Model] = Model()
    views: dict[str, View] = Field(default_factory=dict)
    """Augmentations by name. `test` is used for evaluation, herding and imprinting. `second` holds only what
    differs from `first`, and `small` is for multi-crop."""
    method: SerializeAsAny[MethodOptions]
    framework: Framework | None = None
    """Murata et al.'s framework around the method, or null."""
    train: Train = Train()
    evaluation: Evaluation = Evaluation()

    @property
    def has_foreign_code(self) -> bool:
        return self.model.is_foreign or not self.method.is_shipped

    @property
    def test_view(self) -> View:
        return self.views.get("test", View())

    @model_validator(mode="after")
    def pretrained_by_default(self) -> Self:
        """Another `model.backbone` drops the inherited `pretrained`, which must not leave such a method on noise."""
        model = self.model
        is_open = model.backbone.startswith("timm:") and "pretrained" not in model.model_fields_set
        if self.method.starts_pretrained and is_open and not (model.weights or getattr(model, "loads_weights", False)):
            return self.model_copy(update={"model": model.model_copy(update={"pretrained": True})})
        return self

    @model_validator(mode="after")
    def parts_fit(self) -> Self:
        wanted = {f"method.{key}": name for key, name in self.method if key == "view" or key.endswith("_view")}
        if isinstance(self.data.root, list) and self.scenario.kind == "data":
            raise ValueError("a list in data.root makes each data set a task, so scenario.kind=data cannot apply")
        if self.scenario.kind == "domains" and len({*self.data.roots}) < max(2, len(self.data.roots)):
            raise ValueError(
                "scenario.kind=domains needs a list of different data sets, such as data.root=[real,sketch]"
            )
        if self.model.is_foreign and (self.model.gates != "none" or self.framework):
            raise ValueError(
                f"gates, and so the framework, exist only in Onward's ResNets: with {self.model.backbone}, set "
                "model.gates=none framework=null"
            )
        if self.framework:
            wanted["framework.view"] = self.framework.view
            if self.model.gates == "none":
                raise ValueError("the framework needs gates: set model.gates=two_stream, or framework=null")
        for key, name in wanted.items():
            if name not in self.views:
                raise ValueError(f"{key}: `views` has no '{name}'. {suggestion(name, self.views)}")
        for name in self.views.keys() - {*STANDARD_VIEWS, *wanted.values()}:
            raise ValueError(f"views.{name}: nothing uses this view. {suggestion(name, STANDARD_VIEWS)}")
        return self
