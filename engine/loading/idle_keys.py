"""The keys that cannot act in a recipe, each with the reason and the remedy."""

from collections.abc import Iterator
from fnmatch import filter as matching

from .. import ranks
from ..kernels.augment import View
from ..methods import METHODS, Baseline, Method, Objective
from ..methods.incremental.buffered import Buffered
from ..methods.incremental.ewc import EWC
from ..methods.incremental.il import ILBaseline
from ..methods.incremental.lwf import LwF
from ..methods.incremental.podnet import PODNet
from ..methods.incremental.references import FineTuning, Joint
from ..methods.incremental.ucir import UCIR
from ..methods.pretrained.base import Pretrained
from ..methods.pretrained.inflora import InfLoRA
from ..methods.pretrained.prompting import Prompting
from ..methods.pretrained.slca import SLCA
from ..methods.representation.objective import ObjectiveOptions
from ..methods.representation.swav import SwAV
from ..models.foreign import TimmOptions
from ..recipe import Optimization, Recipe
from .differences import flatten
from .marks import later_keys

# Patterns of keys, whether they are idle, and then why and what to do.
Rules = Iterator[tuple[str, bool, str]]

SELF_SUPERVISED = tuple(METHODS[name] for name in ("simclr", "barlow", "simsiam", "byol", "vicreg", "moco", "swav"))
STRENGTHS = "brightness", "contrast", "saturation", "hue"
ONE_TASK = "it acts only after the first task, and there is no other. Raise scenario.tasks, or lower scenario.base"
NO_MEMORY = "it needs exemplars, and none are kept. Set memory.per_class or memory.total"


def idle_keys(recipe: Recipe, method: type[Method]) -> dict[str, str]:
    keys = [key for key, _ in flatten(recipe.model_dump(mode="json"))]
    idle: dict[str, str] = {}
    for patterns, is_idle, why in rules(recipe, method):
        for pattern in patterns.split() if is_idle else ():
            idle = dict.fromkeys(matching(keys, pattern), f"{why}, or leave the key out.") | idle
    return idle


def rules(recipe: Recipe, method: type[Method]) -> Rules:
    """The first that applies to a key explains it."""
    if is_onwards(method):  # a user's own method may read any key
        if issubclass(method, Pretrained):
            yield from pretrained_rules(recipe, method)
        yield from method_rules(recipe, method)
        yield from unused_view_rules(recipe, method)
    yield from recipe_rules(recipe)
    yield from backbone_rules(recipe)
    sections = {f"method.{key}": value for key, value in recipe.method if is_onwards(method)}
    for name, section in {
        "train": recipe.train,
        "evaluation.linear_probe": recipe.evaluation.linear_probe,
        **sections,
    }.items():
        if isinstance(section, Optimization):
            yield from within(name, optimization_rules(section))
    for name, view in recipe.views.items():
        # `second` takes from `first` what it does not set itself.
        heir = recipe.views.get("second", view) if name == "first" else view
        for (keys, is_idle, why), (_, heir_is_idle, _) in zip(view_rules(view), view_rules(heir), strict=True):
            idle = (key for key in keys.split() if heir_is_idle or getattr(heir, key) != getattr(view, key))
            yield " ".join(f"views.{name}.{key}" for key in idle), is_idle, why


def is_onwards(method: type[Method]) -> bool:
    return method is not Method and method.__module__.startswith("onward.")


def within(section: str, inner: Rules) -> Rules:
    for keys, is_idle, why in inner:
        yield " ".join(f"{section}.{key}" for key in keys.split()), is_idle, why


def keeps_exemplars(recipe: Recipe) -> bool:
    return bool(recipe.memory.per_class or recipe.memory.total)


def recipe_rules(recipe: Recipe) -> Rules:
    scenario, train, framework = recipe.scenario, recipe.train, recipe.framework
    yield (
        "scenario.base scenario.increment scenario.order",
        isinstance(recipe.data.root, list),
        "each data set in the list data.root is one whole task. Give a single data.root",
    )
    yield (
        "scenario.base scenario.increment",
        scenario.kind == "data" and scenario.tasks is not None,
        "with scenario.kind=data, scenario.tasks alone says how many tasks there are. Set scenario.tasks=null",
    )
    yield (
        "train.lr",
        scenario.tasks == 1 and train.first_lr not in (None, train.lr),
        "the only task trains at train.first_lr. Set that, or train.first_lr=null",
    )
    for key in "weight_decay", "milestones":
        yield (
            f"train.{key}",
            scenario.tasks == 1 and getattr(train, f"first_{key}") not in (None, getattr(train, key)),
            f"the only task trains with train.first_{key}. Set that, or train.first_{key}=null",
        )
    yield (
        "views.test.mixup views.test.cutmix views.probe.mixup views.probe.cutmix",
        True,
        "only a method's training mixes images. Set it in the view that is trained on",
    )
    yield "evaluation.transfer_sizes", not recipe.evaluation.transfer, "no data set is probed. Set evaluation.transfer"
    yield "train.first_milestones", train.schedule != "step", "the schedule is a cosine. Set train.schedule=step"
    yield "train.keep_momentum framework.attention_*", scenario.tasks == 1, ONE_TASK
    yield (
        "train.keep_momentum",
        train.optimizer in ("sgd", "lars") and not train.momentum,
        "there is no momentum to keep. Set train.momentum above 0",
    )
    yield (
        "framework.view framework.projector_width",
        framework is not None and framework.alpha == 1,
        "at framework.alpha=1 there is no SimSiam branch. Lower framework.alpha",
    )


def backbone_rules(recipe: Recipe) -> Rules:
    model = recipe.model
    own_classes = [kind for kind in type(model).__mro__ if not kind.__module__.startswith("onward.")]
    for key in "stem", "omit_relu", "zero_init_residual":
        yield (
            f"model.{key}",
            model.is_foreign and not any(key in vars(kind).get("__annotations__", ()) for kind in own_classes),
            f"it shapes Onward's ResNets, and the backbone is {model.backbone}. Choose one such as resnet18",
        )
    yield (
        "model.zero_init_residual",
        model.weights is not None,
        "model.weights replaces the initial weights. Remove that",
    )
    yield (
        "model.arguments.pretrained_cfg_overlay.file model.arguments.pretrained_cfg_overlay.url "
        "model.arguments.pretrained_cfg_overlay.hf_hub_*",
        isinstance(model, TimmOptions) and not model.pretrained,
        "timm loads those weights only if asked to. Set model.pretrained=true",
    )


def optimization_rules(phase: Optimization) -> Rules:
    is_adam, is_step = phase.optimizer in ("adam", "adamw"), phase.schedule == "step"
    steps = phase.milestones or getattr(phase, "first_milestones", None)
    yield "momentum", is_adam, f"{phase.optimizer} has `betas` in its place. Set those"
    yield "betas eps", not is_adam, f"the optimizer is {phase.optimizer}. Set `optimizer` to adam or adamw"
    yield "lars_vectors", phase.optimizer != "lars", f"the optimizer is {phase.optimizer}. Set `optimizer` to lars"
    yield "final_lr", is_step, "it ends a cosine, and the schedule is `step`. Set `schedule` to cosine"
    yield "step_factor", not is_step, "the schedule is a cosine. Set `schedule` to step, with `milestones`"
    yield "step_factor", not steps, "the rate never steps. Set `milestones`"
    yield "milestones first_milestones", phase.step_factor == 1, "the rate is multiplied by 1. Lower `step_factor`"
    yield "warmup_lr", not phase.warmup_epochs, "there is no warm-up. Set `warmup_epochs`"
    yield (
        "schedule_by",
        is_step and not steps and not phase.warmup_epochs,
        "the rate is constant. Set `milestones` or `warmup_epochs`",
    )


def view_rules(view: View) -> Rules:
    yield "padding", view.crop != "pad", f"the view's crop is `{view.crop}`. Set its `crop` to pad"
    yield "min_area max_area", view.crop != "resized", f"the view's crop is `{view.crop}`. Set its `crop` to resized"
    yield "center_fraction", view.crop == "resized", "the view's crop is `resized`. Set its `crop` to center or pad"
    yield " ".join(STRENGTHS), not view.jitter, "the view never jitters. Set its `jitter` to a probability above 0"
    yield (
        "jitter",
        not any(getattr(view, strength) for strength in STRENGTHS),
        "the view's jitter has no strength. Set its `brightness`, `contrast`, `saturation` or `hue`",
    )
    yield "blur_sigma blur_window", not view.blur, "the view never blurs. Set its `blur` to a probability above 0"
    yield "policy_fill", view.policy == "none", "the view has no policy. Set its `policy`"
    yield (
        "rand_operations rand_magnitude",
        view.policy != "rand",
        "they are RandAugment's. Set the view's `policy` to rand",
    )


def unused_view_rules(recipe: Recipe, method: type[Method]) -> Rules:
    trained = {view for key, view in recipe.method if key == "view" or key.endswith("_view")}
    if recipe.framework and recipe.framework.alpha < 1:
        trained.add(recipe.framework.view)
    if issubclass(method, Objective) and "second" in recipe.views:
        trained.add("second")
    if getattr(recipe.method, "small_crops", None):
        trained.add("small")
    used = {*trained, "test", *(["first"] if "second" in trained else [])}  # `second` takes from `first`
    for name in recipe.views.keys() - used:
        if name == "probe":
            why = "only the linear probe uses this view. Set 'evaluation.linear_probe={}'"
            yield "views.probe.*", recipe.evaluation.linear_probe is None, why
        else:
            names = " and ".join(f"views.{view}" for view in sorted(trained))
            yield f"views.{name}.*", True, f"{recipe.method.name} trains only on {names}. Set it there"


def pretrained_rules(recipe: Recipe, method: type[Pretrained]) -> Rules:
    options, name = recipe.method, recipe.method.name
    keys = {*Optimization.model_fields, "groups", "first_*", "keep_momentum"}
    if ranks.count() > 1:  # among which every run's batch size must divide
        keys.remove("batch_size")
    training = " ".join(f"train.{key}" for key in keys)
    yield "memory.*", True, f"{name} keeps no exemplars. Choose a method that does"
    yield "model.frozen", method is not SLCA, f"{name} decides by itself what it trains. Choose a method such as slca"
    yield (
        f"{training} method.view" + f" views.{options.view}.*" * (options.view not in ("test", "probe")),
        not method.trains(options, 0),
        f"{name} trains nothing here. Choose a method that does",
    )
    yield (
        "train.keep_momentum" + " train.lr" * (recipe.train.first_lr is not None),
        not method.trains(options, 1),
        f"{name} trains only the first task. Use train.first_lr for its rate",
    )
    yield (
        "evaluation.online_every",
        not issubclass(method, Prompting | InfLoRA),
        f"{name} makes its classifier only when a task ends. Choose a method such as l2p",
    )
    yield "method.alpha method.energy method.align_*", recipe.scenario.tasks == 1, ONE_TASK
    if isinstance(options, SLCA.Options):
        yield "method.backbone_rate", recipe.model.frozen, "the backbone is frozen. Set model.frozen=false"
        yield (
            "method.align_lr method.align_draws method.align_temperature",
            not options.align_epochs,
            "the head is not aligned. Set method.align_epochs",
        )


def method_rules(recipe: Recipe, method: type[Method]) -> Rules:
    options, name = recipe.method, recipe.method.name
    forgets, one_task = not keeps_exemplars(recipe), recipe.scenario.tasks == 1
    yield (
        "memory.*",
        issubclass(method, Objective | FineTuning),
        f"{name} keeps no exemplars. Choose a method that does",
    )
    yield "memory.*", issubclass(method, Joint), f"{name} keeps every image. Set method.name=replay"
    yield (
        "scenario.label_noise",
        method in SELF_SUPERVISED,
        f"{name} trains without labels, and is tested on the true ones. Choose a supervised method",
    )
    yield (
        "method.flat method.spatial framework.attention_*",
        recipe.model.frozen,
        "it holds the backbone close to the teacher's, and a frozen one never moves. Set model.frozen=false",
    )
    yield (
        "memory.selection memory.round_down",
        issubclass(method, Buffered),
        f"{name} fills its buffer at random, whatever the classes. Choose a method that keeps exemplars",
    )
    yield "memory.selection", forgets, NO_MEMORY
    yield "memory.round_down", recipe.memory.total is None, "there is no total to divide. Set memory.total"
    yield (
        "model.head_init",
        getattr(method, "make_head", None) is not Baseline.make_head,
        f"{name} makes its own head. Choose a method such as replay",
    )
    if issubclass(method, Baseline):
        yield " ".join(matching(later_keys(recipe), "method.*")), one_task, ONE_TASK
    yield (
        "model.width",
        isinstance(recipe.model, TimmOptions) and not issubclass(method, Objective),
        f"{name} has no layer that scales with it, and timm sizes its own networks. Use model.arguments",
    )
    if isinstance(options, ILBaseline.Options | LwF.Options):
        yield "method.temperature", not options.distillation, "nothing is distilled. Set method.distillation above 0"
    if isinstance(options, UCIR.Options):
        yield "method.ranking method.margin method.negatives", forgets, NO_MEMORY
        yield (
            "method.margin method.negatives",
            not options.ranking,
            "there is no ranking loss. Set method.ranking above 0",
        )
    if isinstance(options, PODNet.Options):
        yield (
            "method.margin",
            options.loss == "released",
            "it cancels out in the released loss. Set method.loss=printed",
        )
        yield "method.balance_*", forgets, NO_MEMORY
        yield "method.balance_lr", not options.balance_epochs, "there is no fine-tuning. Set method.balance_epochs"
    yield (
        "method.small_size",
        not getattr(options, "small_crops", None),
        "there are no small views. Set method.small_crops",
    )
    if isinstance(options, SwAV.Options):
        longest = max(recipe.train.of_task(task).epochs for task in range(1 if one_task else 2))
        yield "method.queue", options.queue_from_epoch >= longest, "no task reaches method.queue_from_epoch. Lower that"
    yield (
        "method.boosting_beta_fall",
        recipe.scenario.tasks == 2,
        "it acts from the third task on. Raise scenario.tasks",
    )
    if isinstance(options, EWC.Options):
        yield "method.fisher_limit", not options.strength, "there is no penalty. Set method.strength above 0"
    if isinstance(options, ObjectiveOptions) and issubclass(method, Objective):
        yield "method.strategy method.lambdas.* method.projector.reset", one_task, ONE_TASK
        for other in sorted(type(options.lambdas).model_fields.keys() - {options.strategy}):
            yield f"method.lambdas.{other}", True, f"the strategy is {options.strategy}. Set method.strategy={other}"
        has_projector = (options.projector.kind or method.default_projector) != "none"
        yield "method.projector.reset", not has_projector, "there is no projector. Set method.projector.kind"
        yield (
            "model.width",
            isinstance(recipe.model, TimmOptions) and not has_projector and options.strategy != "cassle",
            "there is no projector to scale, and timm sizes its own networks. Use model.arguments",
        )
        yield (
            "method.projector.hidden",
            options.projector.depth == 0,
            "the projector has no hidden layer. Raise method.projector.depth",
        )
