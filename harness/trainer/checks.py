"""What a Trainer refuses, or warns of, before a stage begins."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from harness.errors import PipelineError
from harness.layout import Layout, tensor_parallel
from harness.manager import Hooks
from harness.pipeline import GuardSettings, Pipeline, Stage
from harness.pipeline.arguments.target import class_of
from harness.training.lightning.mesh_strategy import MeshStrategy
from harness.training.lightning.trainer import StageTrainer

_RECORDED = ("max_steps", "max_epochs", "min_steps", "min_epochs", "accumulate_grad_batches", "precision")


def listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Sequence) else [value]


def plugins_callbacks(hooks: Hooks) -> list[Callback]:
    def checked(plugin: str, answer: object) -> list[Callback]:
        if not all(isinstance(callback, Callback) for callback in listed(answer)):
            raise PipelineError("harness_callbacks must return a list of Callback instances")
        return listed(answer)

    return [callback for offered in hooks.reviewed("harness_callbacks", checked) for callback in offered]


def trainer_arguments(trainer: StageTrainer) -> dict[str, Any]:
    """The Trainer's arguments that a stage records: those that plugins plan by, and the rules of early stopping."""
    stoppers = [[each.monitor, each.patience, abs(each.min_delta)] for each in trainer.early_stopping_callbacks]
    return {name: getattr(trainer, name) for name in _RECORDED} | {"callbacks": stoppers}


def guard_settings(pipeline: Pipeline, strategy: MeshStrategy) -> GuardSettings:
    """The pipeline's `guard`, with the timeout of the user's `DDPStrategy` if the pipeline sets none."""
    if strategy.timeout in (None, default_pg_timeout) or "guard.timeout" in pipeline.origins:
        return pipeline.guard
    return replace(pipeline.guard, timeout=strategy.timeout.total_seconds())


def check_call(trainer: StageTrainer, stage: Stage, layout: Layout, hooks: Hooks, *, saves: bool) -> None:
    strategy = trainer.strategy
    if len(layout["dp"][0]) > 1 or (saves and stage.action == "fit"):
        refuse_dataloader_iter(trainer.lightning_module)
    check_sharding(layout, trainer.precision, trainer.callbacks)
    mirrors = hooks.implementers("harness_fetch_run")
    if mirrors and not saves and not trainer.is_trial:
        raise PipelineError("has no effect without a run folder; add `output_dir`", key=f"plugins.{mirrors[0]}")
    transforms = hooks.implementers("harness_transform_model")
    if isinstance(strategy, MeshStrategy) and strategy.spawns and transforms:
        raise PipelineError(
            f"the plugin {transforms[0]!r} changes the model, but only in the ranks, so their weights would not fit "
            'the script\'s; use strategy="ddp"',
            key="strategy",
        )


def refuse_dataloader_iter(model: LightningModule) -> None:
    for step in ("training_step", "validation_step", "test_step", "predict_step"):
        if is_param_in_hook_signature(getattr(model, step), "dataloader_iter", explicit=True):
            raise PipelineError(f"{step} takes `dataloader_iter`, which hides what is consumed; take a batch", "model")


def check_sharding(layout: Layout, precision: object, callbacks: Iterable[object]) -> None:
    if len(layout["fsdp"][0]) == len(tensor_parallel(layout)[0]) == 1:
        return
    kind, remedy = ("FSDP2", "`fsdp: 1`") if len(layout["fsdp"][0]) > 1 else ("tensor parallelism", "`tp: 1`")
    if str(precision) in ("16", "16-mixed"):
        raise PipelineError(f"16-mixed does not work with {kind}; use bf16-mixed, or {remedy}", key="trainer.precision")
    for callback in callbacks:
        cls = class_of(callback)
        if isinstance(cls, type) and issubclass(cls, StochasticWeightAveraging | WeightAveraging):
            message = f"{cls.__name__} cannot average sharded weights; use the `ema` plugin, or {remedy}"
            raise PipelineError(message, key="trainer.callbacks")
