"""Lightning's Trainer with the loops of this package, running each call as one stage."""

import logging
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities.exceptions import _TunerExitException
from lightning_utilities import apply_to_collection
from torchmetrics import Metric

from harness.distributed.guard.stacks import is_users
from harness.distributed.world import World
from harness.pipeline.stages import Action
from harness.training.context import Context
from harness.training.data.loader import Loader
from harness.training.data.stage_data import StageData
from harness.training.data.workers import shielding_workers
from harness.training.lightning import adoption, metrics
from harness.training.lightning.connectors import CheckpointConnector, DataConnector, SignalConnector
from harness.training.lightning.evaluation import EvaluationLoop, PredictionLoop
from harness.training.lightning.fitting import EpochLoop, FitLoop
from harness.training.lightning.history import HistoryKeeper
from harness.training.lightning.results import Results
from harness.training.lightning.strategy import SingleStrategy, StageStrategy
from harness.training.reporting import bottlenecks
from harness.training.reporting.timing import Timing
from harness.training.runtime import Runtime, Saves
from harness.training.seeding import keeping_generators
from harness.training.stopping import StopRequest

T = TypeVar("T")
SearchEnded = _TunerExitException
"""How a search by the `Tuner` leaves the call that it runs in."""

log = logging.getLogger(__name__)


@runtime_checkable
class Starter(Protocol):
    """Whoever gives a Trainer its stages: `harness run`, or the user's script."""

    callbacks: Sequence[Callback]
    """The plugins' and the core's, which know about dummy batches."""
    supervised: bool
    """Whether the process is a rank of `harness run`, and so is ours."""

    def stage(self, trainer: "StageTrainer", ckpt_path: Any) -> AbstractContextManager[Runtime]:
        """The stage for the call that is beginning, on this rank."""

    def last_checkpoint(self) -> Path | None:
        """What `ckpt_path="last"` means where no `ModelCheckpoint` has saved one."""


class StageTrainer(Trainer):
    """The part of `harness.Trainer` that works with Lightning's private names."""

    fit_loop: FitLoop
    strategy: StageStrategy
    callbacks: list[Callback]
    datamodule: LightningDataModule | None
    overfit_batches: int | float
    reload_dataloaders_every_n_epochs: int
    _checkpoint_connector: CheckpointConnector
    _val_check_time_interval: float | None

    def __init__(self, starter: Starter, **arguments: Any) -> None:
        self.limit_readers: dict[str, None] = {}
        """The user's lines that have asked how long training will be, perhaps to size a schedule."""
        adoption.refuse_sharding_strategy(arguments.get("strategy"))
        if starter.callbacks:
            users = arguments.get("callbacks") or []
            arguments["callbacks"] = [*starter.callbacks, *([users] if isinstance(users, Callback) else users)]
        super().__init__(**arguments)
        adoption.adopt(self._accelerator_connector)
        self.starter = starter
        self.checkpointer = Saves()
        self.stopping = False
        """Whether all ranks know of a signal."""
        self.torchmetrics: dict[str, Metric] = {}
        self._data_connector = DataConnector(self)
        self._checkpoint_connector = CheckpointConnector(self)
        self._signal_connector = SignalConnector(self)
        self._install_loops()

    def _install_loops(self) -> None:
        # FSDP2 needs version counters, and Lightning avoids inference mode for gloo, which all our jobs use.
        inference_mode = self.test_loop.inference_mode and isinstance(self.strategy, SingleStrategy)

        def evaluation(function: TrainerFn, stage: RunningStage) -> EvaluationLoop:
            alone = function != TrainerFn.FITTING
            loop = EvaluationLoop(self, function, stage, verbose=alone, inference_mode=alone and inference_mode)
            loop._results = Results(False, self.strategy)
            return loop

        stock = self.fit_loop
        self.fit_loop = FitLoop(self, stock.min_epochs, stock.max_epochs)
        self.fit_loop.epoch_loop = epoch_loop = EpochLoop(self, stock.min_steps, stock.max_steps)
        epoch_loop._results = Results(True, self.strategy)
        epoch_loop.val_loop = evaluation(TrainerFn.FITTING, RunningStage.VALIDATING)
        self.validate_loop = evaluation(TrainerFn.VALIDATING, RunningStage.VALIDATING)
        self.test_loop = evaluation(TrainerFn.TESTING, RunningStage.TESTING)
        self.predict_loop = PredictionLoop(self, inference_mode=inference_mode)

    def _run(self, model: LightningModule, ckpt_path: Any = None, **options: Any) -> Any:  # type: ignore[override]
        """Lightning calls this on every rank for each `fit`, `validate`, `test` and `predict`."""
        if model._compiler_ctx is not None and "log" not in vars(model):  # dynamo fails inside of `self.log`
            model.log = torch.compiler.disable(model.log)  # type: ignore[method-assign]
        with self.starter.stage(self, ckpt_path) as runtime, shielding_workers():
            self.strategy.begin_stage(runtime)
            self.stopping, self.limit_readers = False, {}
            self.fit_loop.history = HistoryKeeper(self)
            try:
                return super()._run(model, ckpt_path, **options)
            finally:
                self._give_back()
                self.strategy.end_stage()

    def _run_stage(self) -> Any:
        """Lightning calls this once all is set up and restored. It runs the loops, which seed every batch."""
        self.strategy.finish_setup()
        self.stage_data.note_generators()
        self.fit_loop.begins_stage = self.state.fn == TrainerFn.FITTING
        if self.starter.supervised and self.strategy.root_device.type == "cuda":  # the peak may be an earlier stage's
            torch.cuda.reset_peak_memory_stats(self.strategy.root_device)
        with keeping_generators(self.strategy.root_device):
            results = super()._run_stage()
        self.timing.finish(self)
        if self.timing.records and self.is_global_zero and not self.starter.supervised:  # a script has no summary
            for line in bottlenecks.advice(self.context.folder):
                log.info("%s", line)
        return results

    def _give_back(self) -> None:
        """Leave the user's loaders and metrics as they were, for the script and for any other Trainer."""
        metrics.release(self.torchmetrics)
        self.torchmetrics = {}
        epoch_loop = self.fit_loop.epoch_loop
        for loop in (epoch_loop, epoch_loop.val_loop, self.validate_loop, self.test_loop):
            if isinstance(loop._results, Results):
                loop._results.forget()
        for each in (self.fit_loop, epoch_loop.val_loop, self.validate_loop, self.test_loop, self.predict_loop):
            if (combined := each._combined_loader) is not None:
                combined.flattened = [
                    loader.close() if isinstance(loader, Loader) else loader for loader in combined.flattened
                ]

    @property
    def context(self) -> Context:
        return self.strategy.runtime.context

    @property
    def world(self) -> World:
        return self.strategy.runtime.world

    @property
    def stage_data(self) -> StageData:
        return self.strategy.runtime.data

    @property
    def timing(self) -> Timing:
        return self.strategy.runtime.timing

    @property
    def stop(self) -> StopRequest:
        return self.strategy.runtime.stop

    @property
    def action(self) -> Action:
        """Of the call that runs, or else of the last one."""
        assert self.state.fn is not None
        return self.state.fn.value

    @property
    def is_trial(self) -> bool:
        """Whether this call trains only to try something out: a `fast_dev_run`, or a search by the `Tuner`."""
        finders = [each for each in self.callbacks if isinstance(each, BatchSizeFinder | LearningRateFinder)]
        return bool(self.fast_dev_run) or any(finder._early_exit for finder in finders)  # type: ignore[attr-defined]

    @property
    def shards_loaders(self) -> bool:
        return self._accelerator_connector.use_distributed_sampler

    @property
    def cluster_environment(self) -> Any:
        return self._accelerator_connector.cluster_environment

    @property
    def max_steps(self) -> int:
        return self._noting_reader(super().max_steps)

    @property
    def max_epochs(self) -> int | None:
        return self._noting_reader(super().max_epochs)

    @property
    def estimated_stepping_batches(self) -> int | float:
        return self._noting_reader(super().estimated_stepping_batches)

    def _noting_reader(self, limit: T) -> T:
        frame = sys._getframe(2)
        file = frame.f_code.co_filename
        if is_users(file) and not frame.f_globals.get("__name__", "").startswith("harness_plugins."):
            self.limit_readers[f"{Path(file).name}:{frame.f_lineno}"] = None
        return limit

    @property
    def logged_step(self) -> int:
        """The step under which loggers get the current values."""
        return self.fit_loop.epoch_loop._batches_that_stepped

    @property
    def train_dataloader(self) -> Any:
        return _views(super().train_dataloader)

    @property
    def val_dataloaders(self) -> Any:
        return _views(super().val_dataloaders)

    @property
    def test_dataloaders(self) -> Any:
        return _views(super().test_dataloaders)

    @property
    def predict_dataloaders(self) -> Any:
        return _views(super().predict_dataloaders)

    @property
    def checkpoint_connector(self) -> CheckpointConnector:
        return self._checkpoint_connector

    def find_metrics(self) -> None:
        self.torchmetrics = metrics.find(self)
        metrics.sync_over(self.torchmetrics, self.context.groups["dp"])

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        strategy = self.strategy
        with self.world.guard.patiently("saving"):
            checks = strategy.running and self.state.fn == TrainerFn.FITTING
            strategy.withheld_checkpoint = checks and not strategy.runtime.allows_saving(
                self.lightning_module, self.global_step
            )
            if not strategy.withheld_checkpoint:
                super().save_checkpoint(*args, **kwargs)


def _views(loaders: Any) -> Any:
    if isinstance(loaders, Loader):
        return loaders.view()
    return apply_to_collection(loaders, Loader, lambda loader: loader.view())
