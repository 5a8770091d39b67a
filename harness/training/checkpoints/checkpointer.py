"""When a stage saves a checkpoint, and what goes into it."""

import copy
import logging
import time
import uuid
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from lightning.pytorch.callbacks import Checkpoint

from harness.distributed.world import World
from harness.pipeline import Stage
from harness.training import optimizers, tensors
from harness.training.checkpoints import folder, frozen, limits, own
from harness.training.checkpoints.writing import Writer
from harness.training.context import Context
from harness.training.fingerprints import fingerprints
from harness.training.lightning.trainer import StageTrainer
from harness.training.reporting import loggers
from harness.training.runtime import Saves
from harness.training.state import Ending, Horizon, LoopState, RankState, Samples, SavedState
from harness.training.stopping import Stopped, StopRequest

_HYPERPARAMETERS = ("hyper_parameters", "hparams_name", "hparams_type")
_STOP_SETTINGS = ("trainer.callbacks", "trainer.max_time", "trainer.min_")

log = logging.getLogger(__name__)


def replicas_of(trainer: StageTrainer) -> list[list[int]]:
    return [list(ranks) for ranks in trainer.strategy.runtime.layout["dp"]]


def stop_settings(stage: Stage) -> dict[str, Any]:
    """The settings that decide on stopping early. A stopped stage stays so for as long as these are the same."""
    return {key: value for key, value in stage.settings.items() if key.startswith(_STOP_SETTINGS)}


def _is_reserve_needless(longest_validation: float, saving: float, between_validations: float) -> bool:
    """Whether a signal should rather wait for the next validation than have a copy made before it. All in seconds.

    A validation that has always been brief may yet be long once, as with a preview every tenth time. So the copy is
    left out only if it would also slow the run down noticeably.
    """
    return longest_validation < max(5.0, saving) and saving > 0.01 * between_validations


def _lightnings_state(trainer: StageTrainer) -> dict[str, Any]:
    state = trainer.checkpoint_connector.dump_checkpoint(weights_only=False)
    # Hyperparameters can be any objects, and the pipeline makes them again.
    state = {key: value for key, value in state.items() if not key.endswith(_HYPERPARAMETERS)}
    state["state_dict"] = tensors.plain_keys(state["state_dict"])
    module, waiting = trainer.lightning_module, trainer.strategy.waiting_optimizers
    return state | {optimizers.KEY: optimizers.save(module, trainer.optimizers, waiting)}


def _is_small(state: Any) -> bool:
    """Whether a callback's state is counters and scores, as opposed to weights."""
    sizes: list[int] = []
    tensors.replace(state, lambda _, tensor: sizes.append(tensor.numel()))
    return all(size == 1 for size in sizes)


class Checkpointer(Saves):
    """Saves at an interval, on a signal and at the end. The training loops call it wherever a save is possible."""

    def __init__(self, context: Context, world: World, stop: StopRequest, metrics_file: loggers.MetricsFile) -> None:
        self._writer = Writer(context, world, stop)
        self._stop = stop
        self._context, self._world, self._metrics_file = context, world, metrics_file
        self._settings = context.stage.checkpoint
        self._saved_step = 0
        self._ending: Ending | None = None
        self._waits_for_validation = self._in_reserve = False
        self._validation_began = self._longest_validation = self._seconds_to_save = 0.0
        self._last_validation_ended = self._saved_at = time.monotonic()

    def start(self, trainer: StageTrainer, reproducible: Samples, step: int) -> None:
        """Note the module as training finds it. Checkpoints leave out what is `reproducible` and stays unchanged."""
        module = trainer.lightning_module
        self._trainable = {name: each.requires_grad for name, each in tensors.parameters(module).items()}
        self._frozen = frozen.Frozen(module, {} if self._settings.save_frozen else reproducible)
        self._saved_step, self._saved_at = step, time.monotonic()

    def note_horizon(self, trainer: StageTrainer, earlier: Horizon | None) -> None:
        """Called once the schedulers are built. `earlier` is that of the checkpoint that the stage resumes from."""
        self._horizon = limits.describe(trainer)
        if earlier is not None:
            limits.check(earlier, self._horizon)
            # The optimizers and schedulers that are restored are the earlier ones.
            self._horizon = {**self._horizon, **earlier, "limits": self._horizon["limits"]}

    def between_steps(self, trainer: StageTrainer) -> None:
        self._drop_reserve()
        self._writer.check()
        if trainer.stopping:
            self._save_and_stop(trainer)
        if self._is_due(trainer.global_step):
            self._save(trainer)
        if trainer.fit_loop.validates_within_next_step():
            self._hold_in_reserve(trainer)

    def before_validation(self, trainer: StageTrainer) -> None:
        """Get ready for a signal, which cannot wait for a long validation.

        Nor can a validation be saved half-way, since it may have swapped weights or changed any other state. So the
        state from before it is held in reserve, and a resume runs the validation from its start.
        """
        if trainer.fit_loop.epoch_loop.stepped:  # otherwise `between_steps` has done so, with no gradients pending
            if trainer.stopping and not self._waits_for_validation:
                self._save_and_stop(trainer)
            self._hold_in_reserve(trainer)
        self._validation_began = time.monotonic()

    def after_validation(self, trainer: StageTrainer) -> None:
        now = time.monotonic()
        self._longest_validation = max(self._longest_validation, now - self._validation_began)
        period, self._last_validation_ended = now - self._last_validation_ended, now
        needless = _is_reserve_needless(self._longest_validation, self._seconds_to_save, period)
        self._waits_for_validation = trainer.strategy.reduce_boolean_decision(needless)
        self._drop_reserve()

    def before_ending(self, trainer: StageTrainer) -> None:
        """Remember what the last hooks may change. But a `ModelCheckpoint` has to know of the files that they write."""
        states = {each.state_key: each.state_dict() for each in trainer.callbacks if not isinstance(each, Checkpoint)}
        small = {key: copy.deepcopy(state) for key, state in states.items() if state and _is_small(state)}
        self._ending = Ending(callbacks=small, changed=None)
        self._weights_before_ending = fingerprints(tensors.parameters(trainer.lightning_module))
        self._stopped_early = trainer.should_stop

    def after_last_step(self, trainer: StageTrainer) -> None:
        if self._ending is not None:
            before, now = self._weights_before_ending, fingerprints(tensors.parameters(trainer.lightning_module))
            changed = next((name for name in now if now[name] != before.get(name)), None)
            self._ending["changed"] = next(filter(None, self._world.control.all_gather_object(changed)), None)
        self._save(trainer, wait=True, last=True)

    def close(self) -> None:
        self._writer.close()

    def _has_passed(self, every: int | None, step: int) -> bool:
        """Whether `step` is past a multiple of `every` since the last save. Several optimizers can step over one."""
        return every is not None and step // every > self._saved_step // every

    def _is_due(self, step: int) -> bool:
        if self._has_passed(self._settings.every_n_steps, step) or self._has_passed(self._settings.keep_every, step):
            return True
        if self._settings.every_n_minutes is None or step == self._saved_step:
            return False
        is_late = torch.tensor(time.monotonic() - self._saved_at >= 60 * self._settings.every_n_minutes, device="cpu")
        self._world.control.broadcast(is_late, src=0)  # all go by one clock
        return bool(is_late)

    def _save_and_stop(self, trainer: StageTrainer) -> NoReturn:
        if self._save(trainer, wait=True):
            log.info("Saved step %d.", trainer.global_step)
        raise Stopped

    def _hold_in_reserve(self, trainer: StageTrainer) -> None:
        if not self._waits_for_validation:
            loggers.flush(trainer)  # if the reserve is needed, the ranks are killed
            self._save(trainer, only_if=lambda: self._stop.requested or bool(self._world.guard.signalled))
            self._in_reserve = True

    def _drop_reserve(self) -> None:
        if self._in_reserve:
            self._in_reserve = False
            with self._world.guard.patiently("saving"):
                self._writer.wait()

    def _save(
        self,
        trainer: StageTrainer,
        *,
        wait: bool = False,
        last: bool = False,
        only_if: Callable[[], bool] | None = None,
    ) -> bool:
        """Returns whether the weights were fit to be saved."""
        module, step = trainer.lightning_module, trainer.global_step
        with self._world.guard.patiently("saving"):
            began, is_milestone = time.monotonic(), self._has_passed(self._settings.keep_every, step)
            if only_if is None:
                self._saved_step, self._saved_at = step, began
            if not trainer.strategy.runtime.allows_saving(module, step):
                self._writer.wait()
                return False
            loop = trainer.fit_loop.loop_state()
            state = _lightnings_state(trainer)
            state["loops"]["fit_loop"] = loop["loop"]
            unchanged = self._frozen.unchanged(self._world.control)
            left_out = {key: values for key, values in unchanged.items() if key in state["state_dict"]}
            for key in left_out:
                del state["state_dict"][key]
            # A validation that is still to come adds its values to the last line of metrics.jsonl.
            written, open_row = self._metrics_file.mark(row_stays_open=loop["validates"])
            differing, split = own.differing(state, module, self._world.control)
            state["harness"] = saved = self._saved_state(trainer, loop, left_out, open_row)
            saved["split_optimizers"] = split
            if last:
                saved["ending"] = self._ending
                saved["stopped_by"] = saved["stopped_by"] if self._stopped_early else None
            logged_step = trainer.logged_step + loop["validates"]
            manifest = folder.Manifest(
                folder.FORMAT,
                uuid.uuid4().hex,
                step,
                self._world.size,
                logged_step,
                written,
                {},
                milestone=is_milestone,
            )
            mine: RankState = {**loop["own"], "differing": differing}
            self._writer.save(manifest, state, mine, module, trainer.optimizers, only_if)
            self._seconds_to_save = time.monotonic() - began
            if wait:
                self._writer.wait()
        return True

    def _saved_state(
        self, trainer: StageTrainer, loop: LoopState, left_out: Samples, open_row: dict[str, Any] | None
    ) -> SavedState:
        stage = self._context.stage
        trainable = {name: each.requires_grad for name, each in tensors.parameters(trainer.lightning_module).items()}
        return SavedState(
            position=loop["position"],
            logged=loop["logged"],
            validates=loop["validates"],
            open_row=open_row,
            frozen=left_out,
            weights_from=[(each.submodule, str(each.source), each.pick) for each in stage.weights_from],
            replicas=replicas_of(trainer),
            stopped_by=stop_settings(stage) if trainer.should_stop else None,
            thawed_or_frozen={name: now for name, now in trainable.items() if now != self._trainable.get(name, now)},
            horizon={**self._horizon, "readers": list(trainer.limit_readers)},
        )
