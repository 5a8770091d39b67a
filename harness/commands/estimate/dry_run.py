"""Running a stage as rank 0 would, with the real Trainer, strategy and plugins, but without values or peers."""

import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from lightning.pytorch.callbacks import BatchSizeFinder, Checkpoint, EarlyStopping, LearningRateFinder, ProgressBar
from lightning.pytorch.loggers.logger import DummyLogger
from torch.utils.data import DataLoader

from harness.commands.estimate import gpu
from harness.commands.estimate.figures import Figures, Request
from harness.commands.estimate.hollow import Hollow
from harness.commands.estimate.memory import Kind
from harness.commands.estimate.meter import Meter
from harness.commands.estimate.phases import Phases
from harness.commands.estimate.traffic import FakeWorld
from harness.commands.estimate.values import NeedsValues
from harness.compat.fake import cheapen_unused_memory
from harness.compat.loaders import copy_with
from harness.distributed.guard.stacks import is_users
from harness.errors import PipelineError
from harness.hookspecs import DryRun
from harness.layout import Layout
from harness.manager import Hooks, build_plugins, lay_out
from harness.pipeline import Stage
from harness.trainer.supervised import build_model, build_trainer
from harness.training.checkpoints.restorer import Restorer
from harness.training.context import Context, on_ranks
from harness.training.data.loader import Loader
from harness.training.data.sharded import BatchSharding
from harness.training.data.stage_data import StageData
from harness.training.prepare import prepare_model
from harness.training.reporting.predictions import SavePredictions
from harness.training.runtime import Runtime
from harness.training.stopping import StopRequest

_DROPPED_SETTINGS = ("min_epochs", "min_steps", "max_time", "fast_dev_run", "detect_anomaly", "enable_checkpointing")
_DROPPED_CALLBACKS = (Checkpoint, EarlyStopping, ProgressBar, SavePredictions, BatchSizeFinder, LearningRateFinder)
"""These write files, or act on values."""
_FRAMES = 12


def dry_run(request: Request, folder: Path, finish: Callable[[Figures], NoReturn]) -> NoReturn:
    """Run the stage and pass its figures to `finish`, or raise a `PipelineError`.

    This changes torch for good, so give it a process of its own.
    """
    _set_up_torch(request)
    hollow, meter = Hollow(), None
    hollow.readers.intercept()
    hollow.ledger.follow_resizing()
    try:
        with hollow:
            meter, run = _build(request, folder, hollow, finish)
            run()
        raise PipelineError("the stage ran no batch; check that its loader has some", key="data")
    except PipelineError:
        raise
    except (NeedsValues, Exception) as error:  # noqa: BLE001 - the other stages' figures are still of use
        so_far = meter.so_far if meter else None
        problem = _explain(error, "validation, which the figures leave out," if so_far else "the step")
        crash = None if isinstance(error, NeedsValues) else "".join(traceback.format_exception(error, limit=-_FRAMES))
        finish(replace(so_far or Figures(), problem=problem, crash=crash))


def _set_up_torch(request: Request) -> None:
    cheapen_unused_memory()
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")
    # Deterministic mode would write to every new tensor, and the fused kernels of the CPU hide their matrix products.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    torch.backends.mha.set_fastpath_enabled(False)
    if request.on_gpu:
        gpu.imitate_kernels()


def _build(
    request: Request, folder: Path, hollow: Hollow, finish: Callable[[Figures], NoReturn]
) -> tuple[Meter, Callable[[], object]]:
    """Build the stage as `run_stage` does, with nothing to load or save. Returns its meter and its call."""
    stage = _shortened(request.stage, Phases(hollow))
    world = FakeWorld(request.layout, replace(request.guard, replicas="ignore"))
    plugins = build_plugins(stage.plugins)
    hooks, layout = Hooks(plugins), Layout(world.places)
    lay_out(layout, hooks)
    context = on_ranks(stage, folder, world, layout, plugins, hooks)
    module = build_model(stage)
    hollow.ledger.kind = Kind.DATA
    hollow.dry_run = parts = DryRun(module, stage.data.build() if stage.data else None)
    hooks.harness_estimate(dry_run=parts)
    hollow.ledger.kind = Kind.BUILT
    meter, restorer = Meter(request, hollow, parts, finish), Restorer(context, world, has_folder=False)

    def prepare(trainer: Any) -> Iterator[None]:
        meter.before_preparing()
        return prepare_model(trainer, restorer, None)

    data = _WithoutWorkers(context, world, BatchSharding(stage.trainer.get("use_distributed_sampler", True)), meter)
    trainer = build_trainer(Runtime(context, world, layout, data, StopRequest(world.guard), prepare), restorer)
    trainer.callbacks = [meter, *(each for each in trainer.callbacks if not isinstance(each, _DROPPED_CALLBACKS))]
    move = trainer.strategy.batch_to_device
    vars(trainer.strategy)["batch_to_device"] = lambda batch, *args, **kwargs: move(
        meter.to_device(batch), *args, **kwargs
    )
    vars(trainer)["save_checkpoint"] = lambda *args, **kwargs: None
    return meter, lambda: getattr(trainer, stage.action)(parts.module, datamodule=parts.data)


def _shortened(stage: Stage, phases: Phases) -> Stage:
    """The stage without loggers, files or long evaluations.

    The limits of training stay, since schedules and buffers are sized by them. The meter stops it early.
    """
    trainer = {name: value for name, value in stage.trainer.items() if name not in _DROPPED_SETTINGS}
    trainer |= {"logger": DummyLogger(), "profiler": phases, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    trainer |= {"check_val_every_n_epoch": 1, "val_check_interval": 1.0}
    for name in ("limit_val_batches", "limit_test_batches", "limit_predict_batches"):
        trainer[name] = 0 if trainer.get(name) == 0 else 1
    return replace(stage, trainer=trainer, weights_from=(), ckpt_path=None)


class _WithoutWorkers(StageData):
    """Loads batches in this process, since a worker would have to send hollow tensors in full."""

    def __init__(self, context: Context, world: FakeWorld, sharding: BatchSharding, meter: Meter) -> None:
        super().__init__(context, world, sharding)
        self._meter = meter

    def wrap(self, loader: Any, loop: str, *, by_index: bool = True) -> Loader:
        if isinstance(loader, DataLoader):
            self._meter.prefetched = max(self._meter.prefetched, loader.num_workers * (loader.prefetch_factor or 0))
            loader = copy_with(loader, num_workers=0, persistent_workers=False, pin_memory=False, timeout=0)
        return super().wrap(loader, loop, by_index=by_index)


def _explain(error: BaseException, what: str) -> str:
    if isinstance(error, NeedsValues):
        return (
            f"{what} needs real values, which an estimate does not have: {error}. Use tensor operations of a fixed "
            "shape there, such as `torch.where`, or measure a short real run"
        )
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((each for each in reversed(frames) if is_users(each.filename)), frames[-1])
    return (
        f"{what} could not be run: {frame.filename}:{frame.lineno} raised {type(error).__name__}: {error}. An estimate "
        "runs on the CPU, and reads the first batches of the data; if `harness run` gets further, measure with that"
    )
