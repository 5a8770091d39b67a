"""Running one stage on this rank."""

import random
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from harness.distributed.world import World
from harness.errors import PipelineError
from harness.layout import Layout
from harness.manager import Hooks, build_plugins, lay_out
from harness.pipeline import Stage, Target
from harness.pipeline.arguments.target import build
from harness.training.checkpoints.checkpointer import Checkpointer
from harness.training.checkpoints.restorer import Restorer
from harness.training.context import Context
from harness.training.data.sharded import BatchSharding
from harness.training.data.stage_data import StageData
from harness.training.lightning.quiet import quietly
from harness.training.lightning.strategy import BFloat16Mixed, MeshStrategy
from harness.training.lightning.trainer import StageTrainer
from harness.training.prepare import prepare_model
from harness.training.reporting import experiments, loggers
from harness.training.reporting.predictions import SavePredictions
from harness.training.reporting.progress import StageProgress
from harness.training.stopping import Stopped, StopRequest

_NOISE = (
    r".*`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"Checkpoint directory .* exists and is not empty",
    r"predict returned None",
    r"The `srun` command is available",
)


def build_model(stage: Stage) -> LightningModule:
    """Seeded as LightningCLI seeds it, and alike in every stage, so that frozen random weights come out the same."""
    random.seed(stage.seed)
    np.random.seed(stage.seed & 0xFFFF_FFFF)
    torch.manual_seed(stage.seed)
    model = stage.model.build()
    if not isinstance(model, LightningModule):
        raise PipelineError(f"built a {type(model).__name__}; name a LightningModule", key="model")
    for step in ("training_step", "validation_step", "test_step", "predict_step"):
        if is_param_in_hook_signature(getattr(model, step), "dataloader_iter", explicit=True):
            raise PipelineError(f"{step} takes `dataloader_iter`, which hides what is consumed; take a batch", "model")
    if stage.optimizer:
        model.configure_optimizers = _Optimizers(model, stage.optimizer, stage.lr_scheduler).configure_optimizers  # type: ignore[method-assign]
    return model


def run_stage(stage: Stage, folder: Path, world: World, stop: StopRequest, stands_for: Layout | None = None) -> None:
    """With `stands_for`, this one process takes the batches of all that layout's replicas, alone in each group."""
    plugins = build_plugins(stage.plugins)
    hooks = Hooks(plugins)
    layout = Layout(world.places)
    if stands_for is None:
        lay_out(layout, hooks)
    else:
        for name in [name for name in stands_for if name not in layout]:
            layout.add(name, [[0]])
    context = Context(stage, folder, world.groups(layout), plugins, hooks)
    reloads = bool(stage.trainer.get("reload_dataloaders_every_n_epochs"))
    replicas = len(stands_for["dp"][0]) if stands_for else 1
    sharding = BatchSharding(stage.trainer.get("use_distributed_sampler", True), not reloads, replicas)
    strategy = MeshStrategy(context, world, layout, StageData(context, world, sharding))
    restorer = Restorer(context, world)
    checkpointer = Checkpointer(context, world, restorer.metrics_file)
    strategy.prepare = partial(prepare_model, restorer=restorer, checkpointer=checkpointer)
    earlier_run = experiments.current_run()
    model = build_model(stage)
    data = stage.data.build() if stage.data else None
    with warnings.catch_warnings():
        for pattern in _NOISE:
            warnings.filterwarnings("ignore", pattern)
        trainer = _build_trainer(strategy, restorer, checkpointer, stop)
        options = {"return_predictions": False} if stage.action == "predict" else {}
        getattr(trainer, stage.action)(model, datamodule=data, **options)
    stop.deferred = False
    world.guard.begin("closing the loggers", patient=True)
    experiments.finish_stage(trainer.loggers, earlier_run)


def _build_trainer(
    strategy: MeshStrategy, restorer: Restorer, checkpointer: Checkpointer, stop: StopRequest
) -> StageTrainer:
    context, world = strategy.context, strategy.world
    resumed_at = restorer.manifest.logged_step if restorer.manifest else None
    settings = dict(context.stage.trainer)
    users_loggers = loggers.users_loggers(settings.pop("logger", None), context.folder, resumed_at)
    metrics_file = restorer.metrics_file
    arguments = build(settings)
    users = _listed(arguments.pop("callbacks", None))
    aware: list[Callback] = [_Sentinel(world, context.folder)]
    for offered in context.hook.reviewed("harness_callbacks", _checked_callbacks):
        aware += offered
    if arguments.get("enable_progress_bar") is not False and not any(isinstance(each, ProgressBar) for each in users):
        aware.append(StageProgress(context.stage.name))
    if context.stage.action == "predict":
        users.append(SavePredictions(context, world.control))
    if arguments.get("precision") in ("bf16-mixed", "bf16"):
        del arguments["precision"]
        arguments["plugins"] = [*_listed(arguments.get("plugins")), BFloat16Mixed(world.device.type)]
    defaults = {
        "default_root_dir": context.folder,
        "enable_checkpointing": any(isinstance(each, Checkpoint) for each in (*aware, *users)),
        "enable_model_summary": False,
    }
    with quietly():
        trainer = StageTrainer(
            strategy,
            stop,
            checkpointer,
            aware,
            accelerator=world.device.type,
            devices=1,
            num_nodes=len(strategy.layout["node"]),
            logger=[*users_loggers, metrics_file],
            callbacks=[*aware, *users],
            **defaults | arguments,
        )
    metrics_file.evaluation_step = lambda: trainer.logged_step if trainer.evaluating else None
    return trainer


def _checked_callbacks(plugin: str, answer: object) -> list[Callback]:
    callbacks = _listed(answer)
    if not all(isinstance(callback, Callback) for callback in callbacks):
        raise PipelineError("harness_callbacks must return a list of Callback instances")
    return callbacks


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Sequence) else [value]


class _Sentinel(Callback):
    """First of all callbacks, so that an exception is reported before a hook that handles it can wait for peers."""

    def __init__(self, world: World, folder: Path) -> None:
        self._guard, self._folder = world.guard, folder

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        loggers.remember_runs(trainer.loggers, self._folder)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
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
