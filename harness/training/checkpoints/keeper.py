"""When a stage saves, and what it starts from."""

import logging
import time
import uuid
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NoReturn

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.migration import migrate_checkpoint

from harness.distributed.world import World
from harness.internals.strategy import MeshStrategy
from harness.internals.trainer import StageTrainer
from harness.pipeline import PipelineError
from harness.training import loggers, tensors
from harness.training.checkpoints import folder, frozen, reading, weights
from harness.training.checkpoints.writing import Writer
from harness.training.context import Context
from harness.training.stopping import Stopped

_HYPERPARAMETERS = ("hyper_parameters", "hparams_name", "hparams_type")
_STOP_SETTINGS = ("trainer.callbacks", "trainer.max_time", "trainer.min_")
_RESTORED = ("state_dict", "loops", "callbacks", "optimizer_states", "lr_schedulers")

log = logging.getLogger(__name__)


def _is_brief(validation_seconds: float, saving_seconds: float) -> bool:
    """Whether a signal may simply wait for such a validation, rather than have a copy made before each."""
    return validation_seconds < max(5.0, saving_seconds)


class Checkpoints:
    """Loads what a stage starts from, and decides when it saves. The Trainer's loops call it."""

    def __init__(self, context: Context, world: World, strategy: MeshStrategy) -> None:
        self._context, self._world, self._strategy = context, world, strategy
        self._stage, self._settings = context.stage, context.stage.checkpoint
        fits = self._stage.action == "fit"
        self._path = self._newest_whole() if fits else None
        self.manifest = folder.Manifest.read(self._path) if self._path else None
        """Of the checkpoint that the stage resumes from."""
        self.metrics_file = loggers.MetricsFile(context.folder, self.manifest.metrics_bytes if self.manifest else 0)
        """Cut back to what was logged before that checkpoint."""
        self._writer = Writer(context.folder, world, self._settings) if fits else None
        self._saved_step = self.manifest.step if self.manifest else 0
        self._resumed: dict[str, Any] = {}
        self._frozen: frozen.Frozen | None = None
        self._trainable: dict[str, bool] = {}
        self._weights = weights.Reader(self._settings.allow_pickle, world.control)
        self._validation_is_brief = self._in_reserve = False
        self._validation_began = self._seconds_to_save = 0.0

    def prepare_model(self, trainer: StageTrainer) -> dict[str, Any] | None:
        self._world.guard.begin("loading", patient=True)
        module, stage = trainer.lightning_module, self._stage
        if self._path:
            return self._restore(module, self._path)
        if stage.ckpt_path:
            return self._take_over(module, stage.ckpt_path)
        self._apply_weights(module)
        self._shard(module, frozen.samples(module) if stage.action == "fit" else {})
        return None

    def resume(self, trainer: StageTrainer) -> None:
        if self._path is None or self.manifest is None:
            self._saved_step = trainer.global_step
            return
        own = folder.own_state(self._path, self._world.rank)
        if self._resumed["replicas"] == self._replicas() and own.exists():
            self._resumed["own"] = reading.load_file(own, self._settings.allow_pickle)
        trainer.fit_loop.resumed = self._resumed
        if row := self._resumed.get("open_row"):
            self.metrics_file.log_metrics(row, row["step"])
        for name, parameter in tensors.parameters(trainer.lightning_module).items():
            parameter.requires_grad_(self._resumed["thawed_or_frozen"].get(name, parameter.requires_grad))
        trainer.should_stop = self._resumed["stopped_by"] == self._stop_settings()
        for name, load in self._context.hook.each("harness_load_state").items():
            if (saved := self._path / folder.PLUGINS / name).is_dir():
                load(folder=saved, groups=self._context.groups)

    def between_steps(self, trainer: StageTrainer) -> None:
        assert self._writer is not None
        self._drop_reserve()
        self._writer.check()
        every, step = self._settings.every_n_steps, trainer.global_step
        if trainer.stopping:
            self._save_and_stop(trainer)
        if every and step // every > self._saved_step // every:
            self._save(trainer)
        if trainer.fit_loop.validates_within_next_step():
            self._hold_in_reserve(trainer)

    def before_validation(self, trainer: StageTrainer) -> None:
        """Get ready for a signal, which cannot wait for a long validation.

        Nor can a validation be saved half-way, since it may have swapped weights or changed any other state. So the
        state from before it is held in reserve, and a resume runs the validation from its start.
        """
        if trainer.fit_loop.epoch_loop.stepped:  # otherwise `between_steps` has done so, with no gradients pending
            if trainer.stopping and not self._validation_is_brief:
                self._save_and_stop(trainer)
            self._hold_in_reserve(trainer)
        self._validation_began = time.monotonic()

    def after_validation(self, trainer: StageTrainer) -> None:
        brief = _is_brief(time.monotonic() - self._validation_began, self._seconds_to_save)
        self._validation_is_brief = self._strategy.reduce_boolean_decision(brief)
        self._drop_reserve()

    def after_last_step(self, trainer: StageTrainer) -> None:
        self._save(trainer, wait=True)

    def _save_and_stop(self, trainer: StageTrainer) -> NoReturn:
        self._save(trainer, wait=True)
        log.info("Saved step %d.", trainer.global_step)
        raise Stopped

    def _hold_in_reserve(self, trainer: StageTrainer) -> None:
        if not self._validation_is_brief:
            loggers.flush(trainer)  # if the reserve is needed, the ranks are killed
            self._save(trainer, only_if=lambda: trainer.stop.requested or self._world.guard.signalled)
            self._in_reserve = True

    def _drop_reserve(self) -> None:
        assert self._writer is not None
        if self._in_reserve:
            self._in_reserve = False
            with self._world.guard.patiently("saving"):
                self._writer.wait()

    def _save(self, trainer: StageTrainer, *, wait: bool = False, only_if: Callable[[], bool] | None = None) -> None:
        assert self._writer is not None
        assert self._frozen is not None
        with self._world.guard.patiently("saving"):
            began = time.monotonic()
            standing = dict(trainer.fit_loop.standing())
            state = trainer.dump_checkpoint()
            # Hyperparameters can be any objects, and the pipeline makes them again.
            state = {key: value for key, value in state.items() if not key.endswith(_HYPERPARAMETERS)}
            state["loops"]["fit_loop"], own = standing.pop("loop"), standing.pop("own")
            unchanged = self._frozen.unchanged(self._world.control)
            left_out = {
                key: values for key, values in unchanged.items() if state["state_dict"].pop(key, None) is not None
            }
            state["harness"] = standing | {
                "frozen": left_out,
                "weights_from": [(each.submodule, str(each.source), each.pick) for each in self._stage.weights_from],
                "replicas": self._replicas(),
                "stopped_by": self._stop_settings() if trainer.should_stop else None,
                "thawed_or_frozen": {
                    name: parameter.requires_grad
                    for name, parameter in tensors.parameters(trainer.lightning_module).items()
                    if parameter.requires_grad != self._trainable.get(name, parameter.requires_grad)
                },
            }
            # A validation that is still to come adds its values to the last line of metrics.jsonl.
            validates = bool(standing["validates"])
            written, state["harness"]["open_row"] = self.metrics_file.mark(row_stays_open=validates)
            step, logged_step = trainer.global_step, trainer.logged_step + validates
            manifest = folder.Manifest(
                folder.FORMAT, uuid.uuid4().hex, step, self._world.size, logged_step, written, {}
            )
            module, optimizers = trainer.lightning_module, trainer.optimizers
            self._writer.save(manifest, state, own, module, optimizers, self._save_plugins, only_if)
            self._seconds_to_save = time.monotonic() - began
            if only_if is None:
                self._saved_step = step
            if wait:
                self._writer.wait()

    def _save_plugins(self, parent: Path) -> None:
        for name, save in self._context.hook.each("harness_save_state").items():
            (parent / name).mkdir(parents=True, exist_ok=True)
            save(folder=parent / name, groups=self._context.groups)

    def _apply_weights(self, module: LightningModule, only: Collection[str] | None = None) -> None:
        self._weights.apply(module, self._stage.weights_from, self._context.folder.parent, only)

    def _shard(self, module: LightningModule, reproducible: frozen.Samples) -> None:
        """`reproducible` names the frozen parameters that a resume would get back without a checkpoint's help."""

        def watch() -> None:
            self._trainable = {name: each.requires_grad for name, each in tensors.parameters(module).items()}
            self._frozen = frozen.Frozen(module, {} if self._settings.save_frozen else reproducible)

        self._strategy.shard()
        self._strategy.on_device = watch

    def _restore(self, module: LightningModule, path: Path) -> dict[str, Any]:
        log.info("Resuming from step %d.", self._saved_step)
        if 0 <= (limit := self._stage.trainer.get("max_steps") or -1) < self._saved_step:
            log.warning("That is beyond max_steps=%d. For a shorter run, give output_dir=NEW_FOLDER or --fresh.", limit)
        state = reading.read_state(path, self._settings.allow_pickle)
        self._resumed = state.pop("harness")
        if left_out := self._resumed["frozen"]:
            self._apply_weights(module, only=left_out)
            weights.check_fit(module.state_dict(), weights.Loaded({}, left_out), path, strict=False)
        self._shard(module, left_out)
        state = reading.fill(path, state, tensors.parameters(module))
        state["state_dict"].update({key: value for key, value in module.state_dict().items() if key in left_out})
        return state

    def _take_over(self, module: LightningModule, path: Path) -> dict[str, Any] | None:
        fits, allow_pickle = self._stage.action == "fit", self._settings.allow_pickle
        if path.is_dir() and not fits:
            path = weights.locate(path, self._context.folder.parent)
            weights.load_into(module, self._weights.read(path, "last"), path)
            self._shard(module, {})
            return None
        state = reading.load_file(path, allow_pickle, needed=_RESTORED) if path.is_file() else None
        if not isinstance(state, dict) or ("optimizer_states" if fits else "loops") not in state:
            raise PipelineError(
                f"{path} is no Lightning checkpoint with training state; use `weights_from` to start from weights, "
                "or `output_dir` to continue a run of harness",
                key="ckpt_path",
            )
        log.info("Taking over from %s at step %d.", path, state["global_step"])
        self._shard(module, {})
        migrated: dict[str, Any] = tensors.shard_by_name(migrate_checkpoint(state)[0], module)
        return migrated

    def _replicas(self) -> list[list[int]]:
        return [list(ranks) for ranks in self._strategy.layout["dp"]]

    def _stop_settings(self) -> dict[str, Any]:
        """A stage that stopped early stays stopped for as long as these are the same."""
        return {key: value for key, value in self._stage.settings.items() if key.startswith(_STOP_SETTINGS)}

    def _newest_whole(self) -> Path | None:
        control = self._world.control
        found = control.broadcast_object(folder.listed(self._context.folder), src=0)
        damaged: dict[Path, str] = {}
        for path in reversed(found):
            problems = control.all_gather_object(folder.damage(path, self._world.rank, self._world.size))
            if not any(problems):
                for each, problem in damaged.items() if self._world.rank == 0 else ():
                    aside = folder.set_aside(each, "damaged")
                    log.warning("%s is damaged: %s. It is now %s; using %s.", each.name, problem, aside.name, path.name)
                return path
            damaged[path] = next(filter(None, problems))
        if damaged:
            causes = "; ".join(f"{path.name}: {problem}" for path, problem in damaged.items())
            raise PipelineError(
                f"every checkpoint in {found[0].parent} is damaged ({causes}); restore one, or start anew with --fresh"
            )
        return None
