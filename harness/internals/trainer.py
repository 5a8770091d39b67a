"""A Trainer with the loops of this package."""

from collections.abc import Iterable
from typing import Any, Protocol

from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.data_connector import _DataConnector
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng
from lightning_utilities import apply_to_collection
from torchmetrics import Metric

from harness.internals import metrics
from harness.internals.evaluation import EvaluationLoop, PredictionLoop
from harness.internals.fitting import EpochLoop, FitLoop
from harness.internals.results import Results
from harness.internals.strategy import MeshStrategy
from harness.training.feeding.loader import Loader
from harness.training.stopping import StopRequest


class Keeper(Protocol):
    """Loads and saves a stage's state at the moments that the Trainer names."""

    def prepare_model(self, trainer: "StageTrainer") -> dict[str, Any] | None:
        """After `configure_model`: give the model its weights and shard it. Returns a checkpoint to resume from."""

    def resume(self, trainer: "StageTrainer") -> None:
        """Once Lightning has restored its part."""

    def between_steps(self, trainer: "StageTrainer") -> None: ...

    def before_validation(self, trainer: "StageTrainer") -> None: ...

    def after_validation(self, trainer: "StageTrainer") -> None: ...

    def after_last_step(self, trainer: "StageTrainer") -> None: ...


class StageTrainer(Trainer):
    fit_loop: FitLoop
    callbacks: list[Callback]
    datamodule: LightningDataModule | None
    _val_check_time_interval: float | None

    def __init__(
        self, strategy: MeshStrategy, stop: StopRequest, keeper: Keeper, aware: Iterable[Callback], **arguments: Any
    ) -> None:
        super().__init__(strategy=strategy, **arguments)
        self.context, self.world, self.feeds = strategy.context, strategy.world, strategy.feeds
        self.stop, self.keeper = stop, keeper
        self.stopping = False
        """Whether all ranks know of a signal."""
        self.aware_callbacks = list(aware)
        """Those that know about filler batches."""
        self.metrics: dict[str, Metric] = {}
        self._data_connector = _Data(self)
        self._checkpoint_connector = _Restorer(self)
        self._signal_connector = _NoSignals(self)
        stock = self.fit_loop
        self.fit_loop = FitLoop(self, stock.min_epochs, stock.max_epochs)
        self.fit_loop.epoch_loop = epoch_loop = EpochLoop(self, stock.min_steps, stock.max_steps)
        epoch_loop._results = Results(True, self.context, self.world.control, self.feeds)
        # No inference mode: FSDP2 needs version counters, and Lightning avoids it for gloo, which GPU runs use too.
        epoch_loop.val_loop = self._evaluation(stock.epoch_loop.val_loop)
        self.validate_loop, self.test_loop = self._evaluation(self.validate_loop), self._evaluation(self.test_loop)
        self.predict_loop = PredictionLoop(self, inference_mode=False)

    def _evaluation(self, stock: Any) -> EvaluationLoop:
        loop = EvaluationLoop(self, stock._trainer_fn, stock._stage, stock.verbose, inference_mode=False)
        loop._results = Results(False, self.context, self.world.control, self.feeds)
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

    def between_steps(self) -> None:
        self.keeper.between_steps(self)

    def after_last_step(self) -> None:
        self.keeper.after_last_step(self)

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
        """As Lightning's, whose barrier the guard cannot see."""
        trainer = self.trainer
        owners = [(trainer.datamodule, call._call_lightning_datamodule_hook)]
        for owner, call_hook in (*owners, (trainer.lightning_module, call._call_lightning_module_hook)):
            if owner is not None and is_overridden("prepare_data", owner):
                if trainer.local_rank == 0 if owner.prepare_data_per_node else trainer.is_global_zero:
                    with isolate_rng(include_cuda=False):  # `setup` must draw alike on all ranks
                        call_hook(trainer, "prepare_data")
                trainer.world.control.barrier()

    def _prepare_dataloader(self, dataloader: object, shuffle: bool, mode: RunningStage) -> object:
        return self.trainer.feeds.wrap(dataloader, mode.dataloader_prefix or "")


class _Restorer(_CheckpointConnector):
    trainer: StageTrainer

    def _restore_modules_and_callbacks(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        self._loaded_checkpoint = self.trainer.keeper.prepare_model(self.trainer) or {}
        self.restore_model()
        self.restore_datamodule()
        self.restore_callbacks()

    def restore_training_state(self) -> None:
        super().restore_training_state()
        self.trainer.keeper.resume(self.trainer)


class _NoSignals(_SignalConnector):
    def register_signal_handlers(self) -> None:
        """The rank has its own; Lightning's communicate from inside the handler."""
