"""Running one stage of a pipeline on a rank of `harness run`."""

import random
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.utilities.compile import from_compiled

from harness.distributed.world import World
from harness.errors import PipelineError
from harness.layout import Layout
from harness.manager import Hooks, build_plugins, lay_out
from harness.pipeline import Stage, Target
from harness.pipeline.arguments.target import build
from harness.trainer.checks import listed, plugins_callbacks, refuse_dataloader_iter
from harness.trainer.trainer import Trainer
from harness.training.checkpoints.checkpointer import Checkpointer
from harness.training.checkpoints.restorer import Restorer
from harness.training.context import on_ranks
from harness.training.data.sharded import BatchSharding
from harness.training.data.stage_data import StageData
from harness.training.lightning.mesh_strategy import SupervisedStrategy
from harness.training.lightning.quiet import quietly
from harness.training.prepare import prepare_model
from harness.training.reporting import experiments, loggers
from harness.training.reporting.predictions import SavePredictions
from harness.training.reporting.progress import StageProgress
from harness.training.runtime import Runtime
from harness.training.stopping import Stopped, StopRequest
from harness.training.tensors import COMPILED

_NOISE = (
    r".*`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"Checkpoint directory .* exists and is not empty",
    r"predict returned None",
    r"The `srun` command is available",
)


def build_model(stage: Stage) -> LightningModule:
    """Build the stage's module, and give it the pipeline's `optimizer`.

    It is seeded as LightningCLI seeds it, and alike in every stage, so that frozen random weights come out the same.
    """
    random.seed(stage.seed)
    np.random.seed(stage.seed & 0xFFFF_FFFF)
    torch.manual_seed(stage.seed)
    model = stage.model.build()
    if not isinstance(model, LightningModule) and isinstance(getattr(model, COMPILED, None), LightningModule):
        model = from_compiled(model)
    if not isinstance(model, LightningModule):
        raise PipelineError(f"built a {type(model).__name__}; name a LightningModule", key="model")
    refuse_dataloader_iter(model)
    if stage.optimizer:
        model.configure_optimizers = _Optimizers(model, stage.optimizer, stage.lr_scheduler).configure_optimizers  # type: ignore[method-assign]
    return model


def run_stage(stage: Stage, folder: Path, world: World, stop: StopRequest, stands_for: Layout | None = None) -> None:
    """Build a stage's plugins, model, data and Trainer, and run its action.

    With `stands_for`, this one process takes the batches of all that layout's replicas, as the reference of `harness
    verify` does.
    """
    plugins = build_plugins(stage.plugins)
    hooks = Hooks(plugins)
    layout = Layout(world.places)
    if stands_for is None:
        lay_out(layout, hooks)
    else:
        for name in [name for name in stands_for if name not in layout]:
            layout.add(name, [[0]])
    context = on_ranks(stage, folder, world, layout, plugins, hooks)
    restorer = Restorer(context, world)
    assert restorer.metrics_file is not None
    checkpointer = Checkpointer(context, world, stop, restorer.metrics_file)
    prepare = partial(prepare_model, restorer=restorer, checkpointer=checkpointer)
    earlier_run = experiments.current_run()
    model = build_model(stage)
    data = stage.data.build() if stage.data else None
    sharding = BatchSharding(
        shards=stage.trainer.get("use_distributed_sampler", True),
        replays=not stage.trainer.get("reload_dataloaders_every_n_epochs"),
        stands_for=len(stands_for["dp"][0]) if stands_for else 1,
        joins=not model.automatic_optimization,
    )
    runtime = Runtime(context, world, layout, StageData(context, world, sharding), stop, prepare, checkpointer)
    with warnings.catch_warnings():
        for pattern in _NOISE:
            warnings.filterwarnings("ignore", pattern)
        trainer = build_trainer(runtime, restorer)
        options = {"return_predictions": False} if stage.action == "predict" else {}
        with restorer.metrics_file.attached(trainer):
            getattr(trainer, stage.action)(model, datamodule=data, **options)
    stop.deferred = False
    world.guard.begin("closing the loggers", patient=True)
    experiments.finish_stage(trainer.loggers, earlier_run)


def build_trainer(runtime: Runtime, restorer: Restorer) -> Trainer:
    context, world = runtime.context, runtime.world
    resumed_at = restorer.manifest.logged_step if restorer.manifest else None
    settings = dict(context.stage.trainer)
    users_loggers = loggers.users_loggers(settings.pop("logger", None), context.folder, resumed_at)
    arguments = build(settings)
    users = listed(arguments.pop("callbacks", None))
    aware = [_Sentinel(world, context.folder), *plugins_callbacks(context.hook)]
    if arguments.get("enable_progress_bar") is not False and not any(isinstance(each, ProgressBar) for each in users):
        aware.append(StageProgress(context.stage.name))
    if context.stage.action == "predict":
        users.append(SavePredictions(context, world.control))
    defaults = {
        "default_root_dir": context.folder,
        "enable_checkpointing": any(isinstance(each, Checkpoint) for each in (*aware, *users)),
        "enable_model_summary": False,
    }
    with quietly():
        return Trainer(
            pipeline=_GivenStage(runtime, aware),  # type: ignore[arg-type]
            strategy=SupervisedStrategy(world, **arguments.pop("strategy", {})),
            accelerator=world.device.type,
            devices=1,
            num_nodes=len(runtime.layout["node"]),
            logger=users_loggers or False,
            callbacks=users,
            **defaults | arguments,
        )


@dataclass(frozen=True)
class _GivenStage:
    """The `Starter` of a Trainer that makes one call, for a stage that is ready."""

    runtime: Runtime
    callbacks: Sequence[Callback]
    supervised: bool = True

    def stage(self, trainer: Any, ckpt_path: Any) -> AbstractContextManager[Runtime]:
        return nullcontext(self.runtime)

    def last_checkpoint(self) -> None:
        """There is none to offer, since a pipeline names what each stage starts from."""


class _Sentinel(Callback):
    """Reports an exception to the guard. It is the first callback, since a later one may wait for peers."""

    def __init__(self, world: World, folder: Path) -> None:
        self._guard, self._folder = world.guard, folder

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        loggers.remember_runs(trainer.loggers, self._folder)

    def on_exception(self, trainer: Any, pl_module: LightningModule, exception: BaseException) -> None:
        if not isinstance(exception, Stopped | PipelineError):  # a mistake is reported once it has its file and line
            self._guard.report(exception)


@dataclass
class _Optimizers:
    """LightningCLI's `optimizer` and `lr_scheduler`, in the place of `configure_optimizers`."""

    model: LightningModule
    optimizer: Target
    scheduler: Target | None

    def configure_optimizers(self) -> Any:
        optimizer = self.optimizer.build()(self.model.parameters())
        if self.scheduler is None:
            return optimizer
        scheduler = self.scheduler.build()(optimizer)
        monitor = {"monitor": scheduler.monitor} if hasattr(scheduler, "monitor") else {}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **monitor}}
