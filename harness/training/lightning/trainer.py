"""A Trainer with the loops of this package."""

from collections.abc import Iterable
from typing import Any, Protocol

from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.data_connector import _DataConnector
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng
from lightning_utilities import apply_to_collection
from torchmetrics import Metric

from harness.training.data.loader import Loader
from harness.training.lightning import metrics
from harness.training.lightning.evaluation import EvaluationLoop, PredictionLoop
from harness.training.lightning.fitting import EpochLoop, FitLoop
from harness.training.lightning.results import Results
from harness.training.lightning.strategy import MeshStrategy
from harness.training.stopping import StopRequest


class Saves(Protocol):
    """What the training loops tell the checkpointer, which lies in a package above this one."""

    def between_steps(self, trainer: "StageTrainer") -> None: ...

    def before_validation(self, trainer: "StageTrainer") -> None: ...

    def after_validation(self, trainer: "StageTrainer") -> None: ...

    def after_last_step(self, trainer: "StageTrainer") -> None: ...


class StageTrainer(Trainer):
    """Lightning's Trainer with the loops of this package. `run_stage` builds one for each stage on each rank."""

    fit_loop: FitLoop
    strategy: MeshStrategy
    callbacks: list[Callback]
    datamodule: LightningDataModule | None
    _val_check_time_interval: float | None

    def __init__(
        self,
        strategy: MeshStrategy,
        stop: StopRequest,
        checkpointer: Saves,
        aware: Iterable[Callback],
        **arguments: Any,
    ) -> None:
        super().__init__(strategy=strategy, **arguments)
        self.context, self.world, self.stage_data = strategy.context, strategy.world, strategy.stage_data
        self.stop, self.checkpointer = stop, checkpointer
        self.stopping = False
        """Whether all ranks know of a signal."""
        self.aware_callbacks = list(aware)
        """Those that know about dummy batches."""
        self.metrics: dict[str, Metric] = {}
        self._data_connector = _Data(self)
        self._checkpoint_connector = _Checkpoints(self)
        self._signal_connector = _NoSignals(self)
        stock = self.fit_loop
        self.fit_loop = FitLoop(self, stock.min_epochs, stock.max_epochs)
        self.fit_loop.epoch_loop = epoch_loop = EpochLoop(self, stock.min_steps, stock.max_steps)
        epoch_loop._results = Results(True, self.context, self.world.control, self.stage_data)
        # No inference mode: FSDP2 needs version counters, and Lightning avoids it for gloo, which GPU runs use too.
        epoch_loop.val_loop = self._evaluation(TrainerFn.FITTING, RunningStage.VALIDATING, verbose=False)
        self.validate_loop = self._evaluation(TrainerFn.VALIDATING, RunningStage.VALIDATING, verbose=True)
        self.test_loop = self._evaluation(TrainerFn.TESTING, RunningStage.TESTING, verbose=True)
        self.predict_loop = PredictionLoop(self, inference_mode=False)

    def _evaluation(self, function: TrainerFn, stage: RunningStage, *, verbose: bool) -> EvaluationLoop:
        loop = EvaluationLoop(self, function, stage, verbose, inference_mode=False)
        loop._results = Results(False, self.context, self.world.control, self.stage_data)
        return loop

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

    def find_metrics(self) -> None:
        self.metrics = metrics.find(self)
        metrics.sync_over(self.metrics, self.context.groups["dp"])

    def load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the module, the data module and the callbacks. Lightning restores the rest after `on_fit_start`."""
        connector = self._checkpoint_connector
        connector._loaded_checkpoint = checkpoint
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()

    def dump_checkpoint(self) -> dict[str, Any]:
        """Lightning's checkpoint, with tensors as they are: on their device, sharded and not copied."""
        return self._checkpoint_connector.dump_checkpoint(weights_only=False)

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self.world.guard.patiently("saving"):
            super().save_checkpoint(*args, **kwargs)


def _views(loaders: Any) -> Any:
    return apply_to_collection(loaders, Loader, lambda loader: loader.view())


class _Data(_DataConnector):
    trainer: StageTrainer

    def prepare_data(self) -> None:
        """Call `prepare_data` on the ranks that Lightning would, but make the others wait where the guard sees it."""
        trainer = self.trainer
        for owner in (trainer.datamodule, trainer.lightning_module):
            if owner is not None and is_overridden("prepare_data", owner):
                rank = trainer.local_rank if owner.prepare_data_per_node else trainer.global_rank
                if rank == 0:
                    with isolate_rng(include_cuda=False):  # `setup` must draw alike on all ranks
                        owner.prepare_data()
                trainer.world.control.barrier()

    def _prepare_dataloader(self, dataloader: object, shuffle: bool, mode: RunningStage) -> object:
        return self.trainer.stage_data.wrap(dataloader, mode.dataloader_prefix or "")


class _Checkpoints(_CheckpointConnector):
    trainer: StageTrainer

    def restore_training_state(self) -> None:
        super().restore_training_state()
        self.trainer.strategy.finish_setup()


class _NoSignals(_SignalConnector):
    def register_signal_handlers(self) -> None:
        """Register none. Lightning's communicate from inside the handler, and the rank has a `StopRequest`."""
