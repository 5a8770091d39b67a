"""Lightning's training loops, made to stop and resume only between steps.

A checkpoint is taken as the next step or the next epoch is about to begin, when all that belongs to the last one is
done: its validation, its schedulers and its logging. A signal adds a third moment, just before a step's validation. So
a resume has only these states to restore, and none of Lightning's guesses at what was left undone apply.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ProgressBar, StochasticWeightAveraging
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.loops.fetchers import _DataFetcher, _PrefetchDataFetcher
from lightning.pytorch.loops.loop import _Loop
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import move_data_to_device

from harness.internals import metrics
from harness.internals.evaluation import limits, loaders_of
from harness.internals.results import Results
from harness.pipeline import PipelineError
from harness.training.feeding.loader import Position
from harness.training.progress import quietly

if TYPE_CHECKING:
    from harness.internals.trainer import StageTrainer


class _Fetcher(_PrefetchDataFetcher):
    def __init__(self, fetched: Callable[[], None]) -> None:
        super().__init__()
        self._fetched = fetched

    def __next__(self) -> Any:
        batch = super().__next__()
        self._fetched()
        return batch


class EpochLoop(_TrainingEpochLoop):
    trainer: "StageTrainer"
    batch_progress: Any
    _results: Results
    stepped = False
    """Whether the last batch ended with an optimizer step, so that no gradients are pending."""
    validates = False
    """Whether the last batch is followed by a validation that has not finished."""

    def __init__(self, trainer: "StageTrainer", min_steps: int | None, max_steps: int) -> None:
        super().__init__(trainer, min_steps, max_steps)
        self._batch_scope = ExitStack()

    def take_batch(self) -> None:
        """Called as soon as a batch is fetched, before any hook sees it."""
        trainer = self.trainer
        trainer.feeds.take(loaders_of(trainer.fit_loop._combined_loader), "training", self.total_batch_idx + 1)
        self._batch_scope.callback(trainer.feeds.release)
        if trainer.feeds.filler:
            self._batch_scope.enter_context(metrics.discarding(trainer.metrics))

    def reset(self) -> None:
        """Done in `on_run_start`, once it is known whether the epoch goes on."""

    def on_run_start(self, data_fetcher: _DataFetcher) -> None:
        trainer, fit = self.trainer, self.trainer.fit_loop
        saved, fit.resumed = fit.resumed, {}
        loaders = loaders_of(fit._combined_loader)
        trainer.find_metrics()
        cycles = len(loaders) > 1 and data_fetcher.combined_loader._mode == "max_size_cycle"
        start = Position(trainer.current_epoch, trainer.accumulate_grad_batches, cycles=cycles)
        used_up = bool(saved.get("validates")) and self.batch_progress.is_last_batch
        if not trainer.feeds.begin_training(loaders, start, saved.get("position"), used_up=used_up):
            super().reset()
        elif own := saved.get("own"):
            self._results.restore(own["tallies"])
            metrics.restore(trainer.metrics, own["metrics"])
        self.stepped = False
        data_fetcher.combined_loader.limits = limits(trainer, RunningStage.TRAINING, loaders)
        iter(data_fetcher)
        fit.follow_length(data_fetcher.length)
        data_fetcher.fetched += self.batch_progress.current.ready
        data_fetcher._start_profiler, data_fetcher._stop_profiler = self._on_before_fetch, self._on_after_fetch
        if saved.get("validates"):
            self.stepped = True
            trainer.world.guard.step = self.global_step
            self._end_batch(data_fetcher, validates=self._should_check_val_epoch())

    def advance(self, data_fetcher: _DataFetcher) -> None:
        trainer = self.trainer
        if self.stepped:
            trainer.between_steps()
        trainer.world.guard.step = step = self.global_step
        # Hooks around the optimizer step may make calls that the other batches of the step do not.
        ends_step = (self.batch_progress.current.ready + 1) % trainer.accumulate_grad_batches == 0
        trainer.world.guard.begin("training", part=ends_step)
        with self._batch_scope:
            super().advance(data_fetcher)
        self.stepped = self.global_step != step or not trainer.optimizers
        if self.stepped:
            self._agree()

    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        due = super()._should_check_val_fx(data_fetcher)
        if self.trainer._val_check_time_interval is not None:  # each rank has its own clock
            self.trainer.world.guard.begin("training", part="the time to validate")
            due = self.trainer.strategy.broadcast(due)
        self._end_batch(data_fetcher, validates=due)

    def _end_batch(self, data_fetcher: _DataFetcher, *, validates: bool) -> None:
        self.validates = validates
        if validates:
            self.trainer.keeper.before_validation(self.trainer)
        super().on_advance_end(data_fetcher)
        if validates:
            self.validates = False
            self.trainer.keeper.after_validation(self.trainer)
            if self.stepped:
                self._agree()

    def _agree(self) -> None:
        """On a signal that any rank got, and on `should_stop`. Between hosts, so no device is waited for."""
        trainer = self.trainer
        trainer.world.guard.begin("training", part="the end of the step")
        flags = torch.tensor([trainer.stop.requested, trainer.should_stop], dtype=torch.uint8, device="cpu")
        trainer.world.control.all_reduce(flags, "max", label="the end of the step")
        trainer.stopping, trainer.should_stop = map(bool, flags.tolist())

    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        return self.validates

    def _broadcast_sigterm_tensor(self) -> None:
        """Replaced by `_agree`."""


class FitLoop(_FitLoop):
    trainer: "StageTrainer"
    epoch_loop: EpochLoop
    epoch_progress: Any
    resumed: dict[str, Any]
    """What the checkpoint says about the epoch, until the epoch has taken it up."""

    def __init__(self, trainer: "StageTrainer", min_epochs: int | None, max_epochs: int | None) -> None:
        super().__init__(trainer, min_epochs, max_epochs)
        self.resumed = {}
        self._cut_short: dict[str, Any] | None = None

    @property
    def _mid_epoch(self) -> bool:
        return bool(self.epoch_progress.current.started > self.epoch_progress.current.processed)

    @property
    def done(self) -> bool:
        with quietly():  # Lightning says why, into the middle of the progress bar
            return not self.resumed.get("validates") and super().done

    def validates_within_next_step(self) -> bool:
        """Whether `val_check_interval` puts a validation between two accumulated batches of the coming step."""
        trainer, batches = self.trainer, self.epoch_loop.batch_progress
        if not isinstance(trainer.val_check_batch, int) or not self.epoch_loop._should_check_val_epoch():
            return False
        in_epoch = batches.current.ready if self._mid_epoch else 0
        done = batches.total.ready if trainer.check_val_every_n_epoch is None else in_epoch
        return any((done + ahead) % trainer.val_check_batch == 0 for ahead in range(1, trainer.accumulate_grad_batches))

    def standing(self) -> dict[str, Any]:
        """Where training stands: the `loop` and `position` that all ranks share, and this rank's `own` part."""
        if self._cut_short is not None:
            return self._cut_short
        batches = self.epoch_loop.batch_progress.current.completed if self._mid_epoch else 0
        own = {"tallies": self.epoch_loop._results.tallies(), "metrics": metrics.snapshot(self.trainer.metrics)}
        return {
            "loop": self.state_dict(),
            "validates": self.epoch_loop.validates,
            "position": self.trainer.feeds.position(batches),
            "logged": move_data_to_device(dict(self.trainer._logger_connector._callback_metrics), "cpu"),
            "own": move_data_to_device(own, "cpu") if self._mid_epoch else None,
        }

    def setup_data(self) -> None:
        super().setup_data()
        if self._combined_loader is not None and not isinstance(self._data_fetcher, _Fetcher):
            self._data_fetcher = _Fetcher(self.epoch_loop.take_batch)
            self._data_fetcher.setup(self._combined_loader)

    def run(self) -> None:
        if self.is_resuming:
            self._settle()
        self.setup_data()
        if self.max_batches == 0:
            raise PipelineError(
                "the training loader gives the replicas no batch; check the data, lower the batch size, "
                "or use neither `drop_last` nor `remainder: drop`",
                key="data",
            )
        super().run()

    def on_run_start(self) -> None:
        self.trainer.stop.deferred = True
        super().on_run_start()

    def on_advance_start(self) -> None:
        trainer = self.trainer
        if self.epoch_loop.batch_progress.total.ready and not self.resumed:
            trainer.between_steps()
        trainer.world.guard.begin("starting an epoch")
        trainer.feeds.reseed("epoch", trainer.current_epoch)
        if not self._mid_epoch:
            super().on_advance_start()
            return
        # Like Lightning, a resumed epoch does not start twice, but these cannot go on without being told.
        for callback in trainer.callbacks:
            if isinstance(callback, ProgressBar | GradientAccumulationScheduler | StochasticWeightAveraging):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)

    def on_advance_end(self) -> None:
        # Lightning ends an epoch that `max_steps` cuts short; with a higher limit it should go on instead.
        cut_short = self.epoch_loop.done and not self.epoch_loop._num_ready_batches_reached()
        self._cut_short = self.standing() if cut_short else None
        self.trainer.world.guard.begin("ending an epoch")
        self.epoch_loop._results.merge()
        super().on_advance_end()

    def on_run_end(self) -> None:
        self.trainer.world.guard.begin("ending training", patient=True)
        super().on_run_end()
        self.trainer.after_last_step()

    def follow_length(self, length: int | None) -> None:
        if length and length != self.max_batches:
            self.max_batches = length
            if isinstance(self.trainer.val_check_interval, float):
                self.trainer.val_check_batch = max(int(length * self.trainer.val_check_interval), 1)

    def _settle(self) -> None:
        """Bring the loaded progress to one of the states above. An ordinary checkpoint is from just before one."""
        epochs, batches = self.epoch_progress, self.epoch_loop.batch_progress
        self.epoch_loop._batches_that_stepped += batches.total.processed - batches.total.completed
        if batches.is_last_batch and batches.current.processed and not self.resumed.get("validates"):
            epochs.total.processed, epochs.current.processed = epochs.total.started, epochs.current.started
        for tracker in (batches.total, batches.current):
            tracker.ready = tracker.started = tracker.completed = tracker.processed
        for tracker in (epochs.total, epochs.current):
            tracker.ready, tracker.completed = tracker.started, tracker.processed
        if "position" not in self.resumed:
            mid_epoch = self._mid_epoch and batches.current.ready
            consumed = [(self.trainer.context.groups["dp"].size, batches.current.ready)] if mid_epoch else []
            self.resumed["position"] = {"consumed": consumed}
        logged = move_data_to_device(self.resumed.get("logged", {}), self.trainer.world.device)
        self.trainer._logger_connector._callback_metrics.update(logged)
        loop: _Loop
        for loop in (self, self.epoch_loop, self.epoch_loop.val_loop):
            loop.on_iteration_done()
