"""Lightning's evaluation and prediction loops, with dummy batches run and discarded."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.loops import _EvaluationLoop, _PredictionLoop
from lightning.pytorch.trainer.connectors.data_connector import _parse_num_batches
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities import CombinedLoader

from harness.training.context import topology
from harness.training.data.loader import EpochStart, Loader
from harness.training.data.sharded import ShardedLoader
from harness.training.lightning import metrics
from harness.training.lightning.results import Results
from harness.training.reporting import names

if TYPE_CHECKING:
    from harness.training.lightning.trainer import StageTrainer


def loaders_of(combined: CombinedLoader | None) -> list[Loader]:
    assert combined is not None
    return combined.flattened


def mode_of(combined: CombinedLoader | None) -> str:
    assert combined is not None
    return combined._mode


def limits(trainer: "StageTrainer", stage: RunningStage, loaders: Sequence[Loader]) -> list[int | float]:
    """The batches to run of each loader. Lightning asks once, but a length can change from epoch to epoch."""
    limit = getattr(trainer, f"limit_{stage.dataloader_prefix}_batches")
    lengths = [sized_len(loader) for loader in loaders]
    return [_parse_num_batches(stage, float("inf") if length is None else length, limit) for length in lengths]


@contextmanager
def _discarded(trainer: "StageTrainer", discards: bool) -> Iterator[None]:
    """Hide a batch from the user's callbacks and metrics. Plugins' callbacks see it, and can ask whether it counts."""
    if not discards:
        yield
        return
    callbacks = trainer.callbacks
    with metrics.discarding(trainer.torchmetrics):
        trainer.callbacks = [callback for callback in callbacks if callback in trainer.starter.callbacks]
        try:
            yield
        finally:
            trainer.callbacks = callbacks


@contextmanager
def _lists_kept(module: object, keeps: bool) -> Iterator[None]:
    """Take back what a batch appends to the module's lists. In prediction, Lightning repeats no sample either."""
    lengths = [(each, len(each)) for each in vars(module).values() if type(each) is list] if keeps else []
    yield
    for each, length in lengths:
        del each[length:]


class _Timed:
    """Times a stage that only evaluates or predicts, in which a batch counts as a step."""

    trainer: "StageTrainer"

    def _start_timing(self, batches: Sequence[int | float]) -> None:
        if self.trainer.state.fn != TrainerFn.FITTING:
            total = sum(batches)
            self.trainer.timing.start(0, lambda: None if total == math.inf else int(total))
            self.trainer.stage_data.watch.stepping.start()

    def _time_batch(self) -> None:
        """Record a batch's time without stopping the clock, since no method of ours surrounds the next fetch."""
        trainer = self.trainer
        if trainer.state.fn != TrainerFn.FITTING:
            trainer.stage_data.watch.stepping.lap()
            trainer.timing.after_evaluating(trainer, trainer.stage_data.global_samples)


class EvaluationLoop(_Timed, _EvaluationLoop):
    """Validation and test, in which every replica runs as many batches, and only real samples count."""

    trainer: "StageTrainer"
    _results: Results

    @staticmethod
    def _print_results(results: Any, stage: str) -> None:
        _EvaluationLoop._print_results(names.as_text(results), stage)

    def reset(self) -> None:
        trainer, loaders = self.trainer, loaders_of(self._combined_loader)
        self._name = "test" if trainer.testing else "validation"
        trainer.world.guard.begin(f"starting {self._name}")
        trainer.find_metrics()
        batches = trainer.fit_loop.epoch_loop.batch_progress
        mid_epoch = self._trainer_fn == TrainerFn.FITTING and not batches.is_last_batch
        start = EpochStart(trainer.current_epoch, turn=batches.current.ready if mid_epoch else 0)
        trainer.stage_data.begin(loaders, start, mode_of(self._combined_loader))
        self._max_batches = limits(
            trainer, RunningStage.TESTING if trainer.testing else RunningStage.VALIDATING, loaders
        )
        self._start_timing(self._max_batches)
        super().reset()
        trainer.stage_data.reseed(self._name, trainer.global_step)

    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        trainer, loaders = self.trainer, loaders_of(self._combined_loader)
        trainer.world.guard.begin(self._name)
        current = loaders[dataloader_idx : dataloader_idx + 1] if self._is_sequential else loaders
        trainer.stage_data.take(current, self._name, trainer.fit_loop.total_batch_idx, dataloader_idx, batch_idx)
        batch = trainer.stage_data.without_needless_dummies(batch, current)
        with _discarded(trainer, trainer.stage_data.dummy):
            super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)
        self._time_batch()
        trainer.stage_data.release()

    def _store_dataloader_outputs(self) -> None:
        self.trainer.world.guard.begin(f"ending {self._name}")
        self._results.merge()
        super()._store_dataloader_outputs()

    def _on_evaluation_epoch_end(self) -> None:
        super()._on_evaluation_epoch_end()
        if self._trainer_fn == TrainerFn.FITTING and self.trainer.world.size > 1:
            self._results.agree()


class PredictionLoop(_Timed, _PredictionLoop):
    """Prediction, in which callbacks see each sample once, whatever the layout."""

    trainer: "StageTrainer"

    def reset(self) -> None:
        trainer, loaders = self.trainer, loaders_of(self._combined_loader)
        trainer.world.guard.begin("starting prediction")
        trainer.find_metrics()
        trainer.stage_data.begin(loaders, EpochStart(trainer.current_epoch), "sequential")
        self.max_batches = limits(trainer, RunningStage.PREDICTING, loaders)
        self._start_timing(self.max_batches)
        super().reset()
        trainer.stage_data.reseed("prediction")

    def _predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        trainer = self.trainer
        trainer.world.guard.begin("prediction")
        trainer.world.guard.step = batch_idx
        trainer.stage_data.take(
            [loaders_of(self._combined_loader)[dataloader_idx]], "prediction", dataloader_idx, batch_idx
        )
        # Sequence and tensor peers predict the same samples, so the first one speaks for them.
        discards = trainer.stage_data.dummy or bool(topology(trainer.context).batch_peers.rank)
        with _discarded(trainer, discards), _lists_kept(trainer.lightning_module, trainer.stage_data.dummy):
            super()._predict_step(batch, batch_idx, dataloader_idx, dataloader_iter)
        if trainer.stage_data.dummy and self._return_predictions:
            self._predictions[dataloader_idx].pop()
        self._time_batch()
        trainer.stage_data.release()

    def _store_data_for_prediction_writer(self, batch_idx: int, dataloader_idx: int) -> bool:
        has_indices = isinstance(loaders_of(self._combined_loader)[dataloader_idx], ShardedLoader)
        self.current_batch_indices = list(self.trainer.context.batch.indices) if has_indices else []
        writers = [callback for callback in self.trainer.callbacks if isinstance(callback, BasePredictionWriter)]
        on_epoch = any(writer.interval.on_epoch for writer in writers)
        if on_epoch and has_indices:
            self.epoch_batch_indices[dataloader_idx].append(self.current_batch_indices)
        return on_epoch

    def on_run_end(self) -> Any:
        self.trainer.world.guard.begin("saving predictions", patient=True)
        return super().on_run_end()
