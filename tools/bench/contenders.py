"""The ways to train a phase that the benchmark compares. Each has a process to itself."""

from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ... import ranks
from ...methods.phase import Losses, Phase
from ...models.resnet import ResNet
from ...training.forward import weighed
from ...training.optimizer import make_optimizer, set_learning_rate
from ...training.step import in_phase
from ...workflows.experiment import Experiment
from .report import Figures
from .stock_loaders import StockLoader
from .stock_model import make_stock, using_stock_losses
from .workload import timed_task

LEARNING_RATE = 1e-4  # low enough for an untrained teacher: arithmetic on NaNs has a speed of its own


class Contender:
    setup: Figures
    wave = 1  # steps are timed in multiples of this

    def step(self) -> None:
        raise NotImplementedError

    def working(self) -> AbstractContextManager:
        """Steps are taken inside this block."""
        return nullcontext()


class Onward(Contender):
    """The training loop's own steps, with its work between epochs, at a constant rate and with no checkpoints."""

    def __init__(self, experiment: Experiment, phase: Phase) -> None:
        self.held = ExitStack()
        _, feed = self.held.enter_context(experiment.task(timed_task(experiment.tasks)))
        self.setup = {**experiment.hardware.describe(), "images": type(feed.images).__name__.lower()}
        endless = {"epochs": 10**9, "lr": LEARNING_RATE, "schedule": "step", "milestones": (), "warmup_epochs": 0}
        phase = replace(phase, optimization=phase.optimization.model_copy(update=endless))
        self.steps = self.held.enter_context(closing(experiment.trainer.steps(phase, feed)))

    def step(self) -> None:
        next(self.steps)


def backbone_alone(experiment: Experiment, phase: Phase) -> Phase:
    """The same views through the plain backbone: no gates, heads or teacher, and a loss that costs nothing."""
    backbone = ResNet(experiment.recipe.model.model_copy(update={"gates": "none"}))
    experiment.hardware.place(backbone)
    experiment.method.add_module("plain_backbone", backbone)
    views = len(phase.views)

    def loss(images: Tensor, _: Tensor) -> Losses:
        return {"features": backbone(images, views=views).features.square().mean()}

    return Phase("backbone", phase.samples, phase.views, loss, [*backbone.parameters()], [backbone], phase.optimization)


class StockObjective(nn.Module):
    def __init__(self, phase: Phase) -> None:
        super().__init__()
        self.trained = nn.ParameterList(phase.trained)  # for DDP
        self.loss, self.weights = phase.loss, dict(phase.loss_weights)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return weighed(self.loss, self.weights, images, labels)[0]  # type: ignore[arg-type]


class Stock(Contender):
    """`usual`, `tuned` or `compiled`. It changes the experiment's method, and the losses of the whole process."""

    def __init__(self, experiment: Experiment, phase: Phase, name: str, compile_mode: str | None = None) -> None:
        hardware, method, tuned = experiment.hardware, experiment.method, name != "usual"
        self.device, self.after_step = hardware.device, phase.after_step
        on_gpu = self.device.type == "cuda"
        precision = hardware.precision if tuned or on_gpu else "fp32"
        self.autocast = torch.autocast(self.device.type, hardware.dtype) if precision != "fp32" else nullcontext()
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=precision == "fp16")
        torch.backends.cudnn.benchmark = tuned

        self.held = ExitStack()
        self.held.enter_context(in_phase(method, phase))
        make_stock(method)
        method.to(memory_format=torch.channels_last if tuned else torch.contiguous_format)
        self.held.enter_context(using_stock_losses())
        self.optimizer = make_optimizer(phase)
        set_learning_rate(self.optimizer, LEARNING_RATE)
        if not tuned:  # back to PyTorch's default implementation, which leaves skipped steps to the scaler
            vars(self.optimizer).pop("_step_supports_amp_scaling", None)
            for group in self.optimizer.param_groups:
                group.update(fused=None, lr=float(group["lr"]))

        source = experiment.tasks.stages[timed_task(experiment.tasks)].source
        self.loader = StockLoader(source, phase, experiment.recipe.data, self.device, tuned)
        self.wave = self.loader.worker_count  # a DataLoader's workers all deliver at about the same moment
        self.setup = {"precision": precision, "loader": self.loader.description, "workers": self.wave}
        self.objective: nn.Module = StockObjective(phase)
        if name == "compiled":
            mode = compile_mode or ("reduce-overhead" if on_gpu and ranks.count() == 1 else "default")
            backend = hardware.compiler or "inductor"
            # One graph for the whole loss: CUDA graphs cannot keep the outputs of several calls of a compiled backbone.
            options = {"mode": mode} if backend == "inductor" else {}
            self.objective.compile(backend=backend, fullgraph=ranks.count() == 1, dynamic=False, **options)
            self.setup |= {"compiler": backend, **options}
        if ranks.count() > 1:
            self.objective = DistributedDataParallel(self.objective)
        self.loader.start()
        with self.working():
            self.batch = next(self.loader)

    def step(self) -> None:
        self.batch = next(self.loader)
        self.step_without_loading()

    def step_without_loading(self) -> None:
        torch.compiler.cudagraph_mark_step_begin()
        with self.autocast:
            loss = self.objective(*self.batch)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if self.after_step:
            self.after_step()

    def working(self) -> AbstractContextManager:
        return self.loader.working()
