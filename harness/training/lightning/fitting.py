"""Lightning's training loops, made to stop and resume only between steps.

A checkpoint is taken as the next step or the next epoch is about to begin, when all that belongs to the last one is
done: its validation, its schedulers and its logging. A signal adds a third moment, just before a step's validation. So
a resume has only these states to restore, and none of Lightning's guesses at what was left undone apply.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ProgressBar, StochasticWeightAveraging
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.seed import isolate_rng

from harness.errors import PipelineError
from harness.training import optimizers
from harness.training.data.loader import EpochStart, Loader
from harness.training.data.stream import Moment, StreamLoader
from harness.training.lightning import metrics
from harness.training.lightning.evaluation import limits, loaders_of, mode_of
from harness.training.lightning.history import HistoryKeeper
from harness.training.lightning.quiet import quietly
from harness.training.lightning.results import Results
from harness.training.non_finite import BadWeights
from harness.training.runtime import Saves
from harness.training.state import DataPosition, History, LoopState, RankState

if TYPE_CHECKING:
    from harness.training.lightning.trainer import StageTrainer


def _epoch_validates(trainer: "StageTrainer") -> bool:
    every = trainer.check_val_every_n_epoch
    return trainer.enable_validation and (every is None or (trainer.current_epoch + 1) % every == 0)


class _Fetcher(_PrefetchDataFetcher):
    """Reports each batch as it is fetched, since Lightning has no hook before `on_before_batch_transfer`."""

    def __init__(self, fetched: Callable[[Any], Any]) -> None:
        super().__init__()
        self._fetched = fetched

    def __next__(self) -> Any:
        batch, *numbers = super().__next__()
        return self._fetched(batch), *numbers


class EpochLoop(_TrainingEpochLoop):
    """The batches of one epoch. After each optimizer step the ranks agree on whether to stop."""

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

    def take_batch(self, batch: Any = None) -> Any:
        """Called as soon as a batch is fetched, before any hook sees it. Returns what the hooks are to see."""
        trainer = self.trainer
        trainer.stage_data.take(trainer.fit_loop.loaders, "training", self.total_batch_idx + 1)
        self._batch_scope.callback(trainer.stage_data.release)
        self._batch_scope.callback(trainer.strategy.after_batch)
        if trainer.stage_data.dummy:
            self._batch_scope.enter_context(metrics.discarding(trainer.torchmetrics))
        return trainer.stage_data.without_needless_dummies(batch, trainer.fit_loop.loaders)

    def reset(self) -> None:
        """Leave the counters alone: `on_run_start` resets them, once it is known that the epoch starts anew."""

    def on_run_start(self, data_fetcher: Any) -> None:
        trainer, fit = self.trainer, self.trainer.fit_loop
        saved, fit.resumed = fit.resumed, {}
        loaders, mode = fit.loaders, mode_of(fit._combined_loader)
        trainer.find_metrics()
        start = EpochStart(trainer.current_epoch, trainer.accumulate_grad_batches)
        used_up = bool(saved.get("validates")) and self.batch_progress.is_last_batch
        with fit.history.ordering(again=bool(saved.get("position", {}).get("consumed"))):
            goes_on = trainer.stage_data.begin_training(loaders, start, mode, saved, used_up=used_up)
        if goes_on and any(isinstance(loader, StreamLoader) for loader in loaders):
            with fit.history.taking_up_streams():
                trainer.stage_data.restore_streams(loaders, start, mode, saved)
        fit.history.saved = None
        if not goes_on:
            super().reset()
        elif "tallies" in (own := saved.get("own", {})):
            self._results.restore(own["tallies"])
            metrics.restore(trainer.torchmetrics, own["metrics"])
            self._results.restore_entries(own.get("entries", []), trainer.torchmetrics)
        self.stepped = False
        data_fetcher.combined_loader.limits = limits(trainer, RunningStage.TRAINING, loaders)
        with trainer.stage_data.watch.stepping:  # where there is no length, this fetches the first batch
            iter(data_fetcher)
        fit.follow_length(data_fetcher.length)
        data_fetcher.fetched += self.batch_progress.current.ready
        data_fetcher._start_profiler, data_fetcher._stop_profiler = self._on_before_fetch, self._on_after_fetch
        if saved.get("validates"):
            self.stepped = True
            trainer._logger_connector._first_loop_iter = False  # as after a batch, or it would take the epoch for over
            trainer.world.guard.step = self.global_step
            self._end_batch(data_fetcher, validates=_epoch_validates(trainer))

    def advance(self, data_fetcher: Any) -> None:
        trainer = self.trainer
        if self.stepped:
            trainer.checkpointer.between_steps(trainer)
        trainer.world.guard.step = step = self.global_step
        # Hooks around the optimizer step may make calls that the other batches of the step do not.
        ends_step = (self.batch_progress.current.ready + 1) % trainer.accumulate_grad_batches == 0
        trainer.world.guard.begin("training", part=ends_step)
        with trainer.stage_data.watch.stepping, self._batch_scope:
            if not isinstance(data_fetcher, _Fetcher):  # the step takes a `dataloader_iter`, and fetches by itself
                self.take_batch()
            super().advance(data_fetcher)
            counts = ends_step or self.batch_progress.is_last_batch
            trainer.timing.count(trainer.lightning_module, trainer.stage_data.global_samples if counts else 0)
        self.stepped = self.global_step != step or not trainer.optimizers
        if self.stepped:
            self._agree(after_step=True)
            trainer.strategy.runtime.replicas.after_step(trainer.lightning_module, self.global_step)

    def on_advance_end(self, data_fetcher: Any) -> None:
        due = super()._should_check_val_fx(data_fetcher)
        if self.trainer._val_check_time_interval is not None:  # each rank has its own clock
            self.trainer.world.guard.begin("training", part="the time to validate")
            due = self.trainer.strategy.broadcast(due)
        self._end_batch(data_fetcher, validates=due)

    def _end_batch(self, data_fetcher: Any, *, validates: bool) -> None:
        self.validates = validates
        if validates:
            self.trainer.checkpointer.before_validation(self.trainer)
        super().on_advance_end(data_fetcher)
        if validates:
            self.validates = False
            self.trainer.checkpointer.after_validation(self.trainer)
            if self.stepped:
                self._agree()

    def _agree(self, *, after_step: bool = False) -> None:
        """On a signal, `should_stop`, values that are not finite, and timing. Between hosts, so no device waits."""
        trainer, non_finite = self.trainer, self.trainer.strategy.runtime.non_finite
        trainer.world.guard.begin("training", part="the end of the step")
        mine = [trainer.stop.requested, trainer.should_stop, non_finite.suspects(), *trainer.timing.offer()]
        watch = trainer.stage_data.watch
        with watch.stepping, watch.among_ranks:
            shared = torch.tensor(mine, dtype=torch.int64, device="cpu")
            trainer.world.control.all_reduce(shared, "max", label="the end of the step")
        largest = shared.tolist()
        trainer.stopping, trainer.should_stop, suspects = map(bool, largest[:3])
        if after_step and trainer.checkpointer is trainer.strategy.runtime.saves:  # not in a search for a learning rate
            trainer.timing.take(trainer, self.global_step, largest[3:], last=trainer.stopping)
        if suspects:
            non_finite.judge()

    def _get_monitor_value(self, key: str) -> Any:
        """A plateau scheduler gets rank 0's value on all ranks, whether or not it was synced."""
        value = super()._get_monitor_value(key)
        if self.trainer.world.size == 1:
            return value
        return self.trainer.world.control.broadcast_object(move_data_to_device(value, "cpu"), src=0)

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return self.validates

    def _broadcast_sigterm_tensor(self) -> None:
        """Skip Lightning's broadcast before each batch, which waits for the device. `_agree` does its job."""


class FitLoop(_FitLoop):
    """The epochs of a stage. It knows where training stands, for the checkpointer to save and to restore."""

    trainer: "StageTrainer"
    epoch_loop: EpochLoop
    epoch_progress: Any
    resumed: LoopState
    """What the checkpoint says about the epoch, until the epoch has taken it up."""

    def __init__(self, trainer: "StageTrainer", min_epochs: int | None, max_epochs: int | None) -> None:
        super().__init__(trainer, min_epochs, max_epochs)
        self.resumed = {}
        self.begins_stage = False
        """Holds for the next `run` alone. A callback that trains on trial calls `run` too, and must not be saved."""
        self.history = HistoryKeeper(trainer)
        self.saved_optimizers: dict[str, Any] | None = None
        self._keeps_loaders = False
        self._before_ending: LoopState | None = None
        self._length = self.max_batches

    @property
    def loaders(self) -> list[Loader]:
        return [] if self._combined_loader is None else loaders_of(self._combined_loader)

    @property
    def _saves(self) -> bool:
        return type(self.trainer.checkpointer) is not Saves

    @property
    def _mid_epoch(self) -> bool:
        return bool(self.epoch_progress.current.started > self.epoch_progress.current.processed)

    @property
    def done(self) -> bool:
        # Lightning says why, into the middle of a stage's progress bar.
        with quietly() if self.trainer.starter.supervised else nullcontext():
            return not self.resumed.get("validates") and super().done

    def validates_within_next_step(self) -> bool:
        """Whether `val_check_interval` puts a validation between two accumulated batches of the coming step."""
        trainer, batches = self.trainer, self.epoch_loop.batch_progress
        if not isinstance(trainer.val_check_batch, int) or not _epoch_validates(trainer):
            return False
        in_epoch = batches.current.ready if self._mid_epoch else 0
        done = batches.total.ready if trainer.check_val_every_n_epoch is None else in_epoch
        return any((done + ahead) % trainer.val_check_batch == 0 for ahead in range(1, trainer.accumulate_grad_batches))

    def loop_state(self) -> LoopState:
        if self._before_ending is not None:
            return self._before_ending
        batches = self.epoch_loop.batch_progress.current.completed if self._mid_epoch else 0
        results = self.epoch_loop._results
        running = RankState(metrics=metrics.snapshot(self.trainer.torchmetrics))  # some are never reset
        if self._mid_epoch:
            running |= RankState(tallies=results.tallies(), entries=results.entries())
        history = self.history.state()  # before a stream looks at its next batch
        streams = self.trainer.stage_data.bookmarks(self.loaders, self._moment())
        own = RankState(history=history, streams=streams) | move_data_to_device(running, "cpu")
        return LoopState(
            loop=self.state_dict(),
            position=self.trainer.stage_data.position(batches),
            logged=move_data_to_device(dict(self.trainer.callback_metrics), "cpu"),
            validates=self.epoch_loop.validates,
            own=own,
        )

    def _moment(self) -> Moment:
        loop, fetcher = self.epoch_loop, self._data_fetcher
        batches = loop.batch_progress
        if not self._mid_epoch or batches.is_last_batch or batches.current.ready == self.max_batches:
            return "after the epoch"
        if not isinstance(fetcher, _Fetcher):
            return "within the epoch"
        if fetcher.batches:
            return "fetched ahead"
        return "within the epoch" if loop.validates or loop.done else "about to fetch"

    def total_steps(self) -> int | None:
        """The step at which the limits will end training, if that can be told."""
        trainer, batches = self.trainer, self.epoch_loop.batch_progress
        ends = [self.max_steps] if self.max_steps >= 0 else []
        if self.max_epochs not in (None, -1) and self.max_batches != math.inf:
            assert self.max_epochs is not None
            left = [self.max_batches - batches.current.ready] * self._mid_epoch
            epochs = max(self.max_epochs - self.epoch_progress.current.processed - len(left), 0)
            accumulation = trainer.accumulate_grad_batches
            steps: float = math.ceil(sum(left) / accumulation) + epochs * math.ceil(self.max_batches / accumulation)
            if not trainer.lightning_module.automatic_optimization:  # it may step several times a batch, or seldom
                steps *= trainer.global_step / max(batches.total.ready, 1)
            ends.append(trainer.global_step + round(steps))
        return min(ends, default=None)

    def setup_data(self) -> None:
        before = self._data_fetcher
        if self._combined_loader is None or (self._should_reload_train_dl and not self._keeps_loaders):
            with self.history.building_loaders():
                super().setup_data()
        if self._data_fetcher is not before:
            self._length = self.max_batches
        if self._combined_loader is not None and type(self._data_fetcher) is _PrefetchDataFetcher:
            self._data_fetcher = _Fetcher(self.epoch_loop.take_batch)
            self._data_fetcher.setup(self._combined_loader)

    def _load_combined_loader_states(self) -> None:
        """Lightning's condition for this is a flag that `_settle` has cleared, so that decides instead."""
        states, self._combined_loader_states_to_load = self._combined_loader_states_to_load, []
        if self._combined_loader is not None:
            self._combined_loader._load_state_dicts(states)

    def run(self) -> None:
        trainer = self.trainer
        if self.is_resuming:
            self._settle()
        if self.history.saved is not None:
            self._rebuild_loaders(self.history.saved)
        self.setup_data()
        self._load_combined_loader_states()  # `estimated_stepping_batches` may have built the loaders long before
        if self.max_batches == 0 and (trainer.starter.supervised or trainer.world.size > 1):
            raise PipelineError(
                "the training loader gives the replicas no batch; check the data, lower the batch size, "
                "or use neither `drop_last` nor `remainder: drop`",
                key="data",
            )
        runtime, outer, is_stage = trainer.strategy.runtime, trainer.checkpointer, self.begins_stage
        trainer.checkpointer, self.begins_stage = runtime.saves if is_stage else Saves(), False
        scaled = getattr(trainer.precision_plugin, "scaler", None) is not None
        try:
            with (
                runtime.non_finite.watching(trainer.lightning_module, active=is_stage, scaled=scaled),
                trainer.strategy.watch_gradient(),
            ):
                super().run()
            if is_stage:
                self.history.restore()  # if nothing was left to train
        except BadWeights:
            trainer.checkpointer.close()  # the last good checkpoint may still be on its way to the disk
            raise
        finally:
            trainer.checkpointer = outer
            self.resumed, self._before_ending, self._keeps_loaders = {}, None, False

    def _rebuild_loaders(self, saved: History) -> None:
        """Build them as they were built then: in the same epoch, from the same attributes and with the same draws."""
        trainer, epochs = self.trainer, self.epoch_progress.current
        now, epochs.completed = epochs.completed, saved["built_in"]
        if trainer.num_sanity_val_steps and trainer.enable_validation:  # the sanity check built these first
            with isolate_rng():
                trainer.validating = True
                self.epoch_loop.val_loop.setup_data()
                trainer.training = True
        self.history.before_rebuilding_loaders(saved)
        if saved["built_in"]:
            self._combined_loader = None
            trainer.stage_data.reseed("epoch", saved["built_in"])
        self.setup_data()
        epochs.completed, self._keeps_loaders = now, True

    def on_run_start(self) -> None:
        trainer = self.trainer
        trainer.stop.deferred = True
        super().on_run_start()
        self._keeps_loaders = False
        if self._saves:
            self.history.start()
        start, mode = EpochStart(trainer.current_epoch), mode_of(self._combined_loader)
        within_epoch = bool(self.resumed.get("position", {}).get("consumed"))
        if self.history.saved is not None:
            trainer.stage_data.catch_up(self.loaders, start, mode)
            self.history.restore(streams=() if within_epoch else None)
            self.history.warn_of_losses()
        if self.resumed and not within_epoch:
            trainer.stage_data.restore_streams(self.loaders, start, mode, self.resumed)
        if not self._mid_epoch:
            metrics.restore(trainer.torchmetrics, self.resumed.get("own", {}).get("metrics", {}))
        if self.saved_optimizers is not None:
            optimizers.restore_gradients(trainer.lightning_module, self.saved_optimizers)
            self.saved_optimizers = None
        trainer.timing.start(trainer.global_step, self.total_steps)

    def on_advance_start(self) -> None:
        trainer = self.trainer
        if self.epoch_loop.batch_progress.total.ready and not self.resumed:
            trainer.checkpointer.between_steps(trainer)
        trainer.world.guard.begin("starting an epoch")
        trainer.stage_data.reseed("epoch", trainer.current_epoch)
        if not (self._mid_epoch and self.resumed):
            super().on_advance_start()
            return
        # Like Lightning, a resumed epoch does not start twice, but these cannot go on without being told.
        for callback in trainer.callbacks:
            if isinstance(callback, ProgressBar | GradientAccumulationScheduler | StochasticWeightAveraging):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)

    def on_advance_end(self) -> None:
        # Lightning ends an epoch that `max_steps` cuts short; with a higher limit it should go on instead.
        batches = self.epoch_loop.batch_progress
        used_up = batches.is_last_batch or batches.current.ready == self.max_batches
        self._before_ending = None
        if self.epoch_loop.done and not used_up:
            self._note_ending()
        self.trainer.world.guard.begin("ending an epoch")
        self.epoch_loop._results.merge()
        self._agree_on_logged()
        super().on_advance_end()

    def _note_ending(self) -> None:
        if self._saves and self._before_ending is None:
            self._before_ending = self.loop_state()
            self.trainer.checkpointer.before_ending(self.trainer)

    def _agree_on_logged(self) -> None:
        """Hooks decide by the last step's values too, so all ranks get rank 0's."""
        if self.trainer.world.size > 1:
            logged, device = self.trainer._logger_connector._callback_metrics, self.trainer.world.device
            first = self.trainer.world.control.broadcast_object(move_data_to_device(dict(logged), "cpu"), src=0)
            logged.update(move_data_to_device(first, device))

    def on_run_end(self) -> None:
        self.trainer.world.guard.begin("ending training", patient=True)
        self._note_ending()
        super().on_run_end()
        self.trainer.checkpointer.after_last_step(self.trainer)

    def follow_length(self, length: int | None) -> None:
        """Take up a new length of the loaders. Otherwise `max_batches` is left to callbacks, which may change it."""
        if length and length != self._length:
            self.max_batches = self._length = length
            if isinstance(self.trainer.val_check_interval, float):
                self.trainer.val_check_batch = max(int(length * self.trainer.val_check_interval), 1)

    def _interpret_ordinary_checkpoint(self) -> None:
        """A `ModelCheckpoint` saves from within a hook, so it misses what the loops do right after that hook."""
        loop, epochs, batches = self.epoch_loop, self.epoch_progress, self.epoch_loop.batch_progress
        validated = loop.val_loop.batch_progress.total
        if self._mid_epoch and validated.ready > validated.completed:  # an exception has cut the validation short
            self.resumed["validates"] = True
            validated.reset_on_restart()
        elif self._mid_epoch:
            automatic = self.trainer.lightning_module.automatic_optimization
            steps = loop.global_step if automatic else batches.total.processed
            loop._batches_that_stepped += loop._batches_that_stepped < steps
        saved_at_its_end = epochs.total.processed > epochs.total.completed
        if saved_at_its_end and self.max_steps != -1 and batches.current.processed and not batches.is_last_batch:
            # `max_steps` has cut the epoch short. With a higher limit it goes on, as it does under Lightning.
            epochs.total.processed, epochs.current.processed = epochs.total.completed, epochs.current.completed

    def _settle(self) -> None:
        """Bring the loaded progress to one of the states above. An ordinary checkpoint is from just before one."""
        epochs, batches = self.epoch_progress, self.epoch_loop.batch_progress
        if "position" not in self.resumed:
            self._interpret_ordinary_checkpoint()
        if not self.restarting:
            self._combined_loader_states_to_load = []
        if batches.is_last_batch and batches.current.processed and not self.resumed.get("validates"):
            epochs.total.processed, epochs.current.processed = epochs.total.started, epochs.current.started
        for tracker in (batches.total, batches.current):
            tracker.ready = tracker.started = tracker.completed = tracker.processed
        for tracker in (epochs.total, epochs.current):
            tracker.ready, tracker.completed = tracker.started, tracker.processed
        if "position" not in self.resumed:
            mid_epoch = self._mid_epoch and batches.current.ready
            consumed = [(self.trainer.context.groups["dp"].size, batches.current.ready)] if mid_epoch else []
            self.resumed["position"] = DataPosition(consumed=consumed)
        logged = move_data_to_device(self.resumed.get("logged", {}), self.trainer.world.device)
        self.trainer.callback_metrics.update(logged)
        for loop in (self, self.epoch_loop, self.epoch_loop.val_loop):
            loop.on_iteration_done()
