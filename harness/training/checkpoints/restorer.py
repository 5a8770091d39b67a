"""What a stage starts from: its own newest checkpoint, `ckpt_path`, `weights_from`, or the constructor's weights."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.migration import migrate_checkpoint

from harness.distributed.world import World
from harness.errors import PipelineError
from harness.pipeline.settings import same_setting
from harness.training import empty, tensors
from harness.training.checkpoints import evaluating, folder, frozen, limits, own, reading, relocation, weights
from harness.training.checkpoints.checkpointer import replicas_of, stop_settings
from harness.training.checkpoints.forking import Fork
from harness.training.context import Context
from harness.training.files import set_aside
from harness.training.lightning.history import without_own_generators
from harness.training.lightning.trainer import StageTrainer
from harness.training.reporting.loggers import MetricsFile
from harness.training.state import Horizon, LoopState, RankState, Samples, SavedState

_RESTORED = ("state_dict", "loops", "callbacks", "optimizer_states", "lr_schedulers")

log = logging.getLogger(__name__)


class Restorer:
    """Finds a stage's starting point, and loads it in the steps that `prepare_model` asks for. Collective."""

    def __init__(self, context: Context, world: World, *, has_folder: bool = True) -> None:
        """A script without an `output_dir` has no folder for its stages, and so nothing to resume."""
        self._context, self._world, self._stage = context, world, context.stage
        self._allow_pickle = context.stage.checkpoint.allow_pickle
        self._weights = weights.Reader(self._allow_pickle, world.control)
        self._path = self._newest_whole() if has_folder and self._stage.action == "fit" else None
        self.manifest = folder.Manifest.read(self._path) if self._path else None
        """Of the checkpoint that the stage resumes from."""
        self.step = self.manifest.step if self.manifest else 0
        """The step that the stage starts at. For `ckpt_path` it is known once the weights are loaded."""
        logged = self.manifest.metrics_bytes if self.manifest else 0
        self.metrics_file = MetricsFile(context.folder, logged) if has_folder else None
        """Cut back to what was logged before that checkpoint."""
        self.needs_samples = has_folder or self._stage.ckpt_path is not None
        """Whether it may meet a checkpoint that leaves out frozen parameters."""
        self._saved: SavedState | None = None
        self._own = RankState()
        self._fork: Fork | None = None

    @property
    def horizon(self) -> Horizon | None:
        """What the run that is resumed was sized for. It is known once the weights are loaded."""
        return self._saved.get("horizon") if self._saved and not self._fork else None

    def load_weights(self, trainer: StageTrainer, samples: Samples, frozen_names: Collection[str]) -> Samples:
        """Give the module its weights, and the callbacks and the data module their state.

        `samples` are of the module as it was built. Returns those of the frozen parameters that a resume would get
        back without a checkpoint's help.
        """
        module = trainer.lightning_module
        if self._path:
            return self._resume(trainer, self._path, samples)
        if (step := trainer.checkpoint_connector.load_requested()) is not None:
            self.step = step
            return {}
        if self._stage.ckpt_path and self._stage.ckpt_path.is_dir() and self._stage.action == "fit":
            return self._start_fork(trainer, self._stage.ckpt_path, samples)
        if self._stage.ckpt_path:
            self._take_over(trainer, self._stage.ckpt_path, samples)
            return {}
        sources = self._stage.weights_from
        if self._stage.action != "fit" and sources and not sources[0].submodule:
            path = weights.locate(sources[0].source, self._context.folder.parent)
            evaluating.load(trainer, self._weights, path, sources[0].pick, samples)
            self._weights.apply(module, sources[1:], self._context.folder.parent, samples)
            return {}
        samples = self.load_weights_from(module, samples)
        return {name: values for name, values in samples.items() if name in frozen_names}

    def load_weights_from(
        self, module: LightningModule, samples: Samples, only: Collection[str] | None = None
    ) -> Samples:
        """Apply the stage's `weights_from`, and return `samples` as they are afterwards."""
        return self._weights.apply(module, self._stage.weights_from, self._context.folder.parent, samples, only)

    def after_building_optimizers(self, trainer: StageTrainer) -> None:
        if self._fork and self._saved:
            self._fork.apply_settings(trainer, self._saved.get("horizon"))

    def restore_training_state(self, trainer: StageTrainer) -> None:
        """Restore what Lightning does not know of: the place in the epoch, and the rank's and plugins' state."""
        if self._path is None or self._saved is None:
            return
        saved = self._saved
        state = LoopState(position=saved["position"], logged=saved["logged"], validates=saved.get("validates", False))
        trainer.fit_loop.resumed = state | {"own": self._own}
        trainer.fit_loop.history.saved = self._own.get("history")
        row = saved.get("open_row")
        if row and self.metrics_file:
            self.metrics_file.log_metrics(row, row["step"])
        for name, parameter in tensors.parameters(trainer.lightning_module).items():
            parameter.requires_grad_(saved["thawed_or_frozen"].get(name, parameter.requires_grad))
        trainer.should_stop = not self._fork and same_setting(saved["stopped_by"], stop_settings(self._stage))
        for name, load in self._context.hook.each("harness_load_state").items():
            if (plugin_folder := self._path / folder.PLUGINS / name).is_dir():
                load(folder=plugin_folder, groups=self._context.groups)

    def _resume(self, trainer: StageTrainer, path: Path, samples: Samples) -> Samples:
        log.info("Resuming from step %d.", self.step)
        limit = self._stage.trainer.get("max_steps") or -1
        if 0 <= limit < self.step:
            log.warning("That is beyond max_steps=%d. For a shorter run, give output_dir=NEW_FOLDER or --fresh.", limit)
        state = reading.read_state(path, self._allow_pickle)
        left_out: Samples = state["harness"]["frozen"]
        if left_out:
            as_loaded = self.load_weights_from(trainer.lightning_module, samples, only=left_out)
            weights.check_left_out(left_out, as_loaded, path)
        self._load(trainer, path, self._with_tensors(trainer, path, state))
        return left_out

    def _start_fork(self, trainer: StageTrainer, source: Path, samples: Samples) -> Samples:
        """Start from another run's checkpoint, with all that a resume would restore."""
        control, module = self._world.control, trainer.lightning_module
        self._path = path = control.broadcast_object(weights.locate(source, self._context.folder.parent), src=0)
        if problem := next(filter(None, self._problems(path)), None):
            raise PipelineError(f"{path} is damaged: {problem}; name another checkpoint", key="ckpt_path")
        self.step = folder.Manifest.read(path).step
        log.info("Forking from %s at step %d.", path, self.step)
        if 0 <= (self._stage.trainer.get("max_steps") or -1) <= self.step:
            log.warning(
                "That is not below `max_steps`, which counts from the other run's start, so nothing is trained."
            )
        state = reading.read_state(path, self._allow_pickle)
        left_out: Samples = state["harness"]["frozen"]
        as_built = {key: each for key, each in left_out.items() if key in samples and frozen.alike(samples[key], each)}
        # The first release kept a few values of each, and those of a briefly trained network pass for the built ones.
        loaded = tuple(f"{submodule}.".lstrip(".") for submodule, _, _ in state["harness"]["weights_from"])
        as_built = {key: each for key, each in as_built.items() if frozen.is_exact(each) or not key.startswith(loaded)}
        if elsewhere := left_out.keys() - as_built.keys():  # this run's own checkpoints are going to hold them
            weights.load_into(module, self._weights.read(path, "last", only=elsewhere), path, samples, partly=True)
        state = self._with_tensors(trainer, path, state)
        self._fork = Fork(path, state, self._stage)
        try:
            self._load(trainer, path, state)
        except RuntimeError as error:  # only now is it known what the module's own loading hooks make fit
            if not str(error).startswith("Error(s) in loading state_dict"):
                raise
            fault = str(error).splitlines()[1].strip()
            raise PipelineError(
                f"{path} does not fit the model ({fault:.300}); a fork needs the same layers, but `weights_from` can "
                "take the weights of some submodules",
                key="ckpt_path",
            ) from None
        return as_built

    def _with_tensors(self, trainer: StageTrainer, path: Path, state: dict[str, Any]) -> dict[str, Any]:
        """Lightning's part of `state`, with its tensors read, and with the frozen ones that the module has by now."""
        module = trainer.lightning_module
        self._saved = state.pop("harness")
        state = reading.fill(path, state, tensors.parameters(module), empty.targets(module))
        built = tensors.plain_keys(module.state_dict())
        state["state_dict"].update({key: value for key, value in built.items() if key in self._saved["frozen"]})
        return state

    def _load(self, trainer: StageTrainer, path: Path, state: dict[str, Any]) -> None:
        module, saved = trainer.lightning_module, self._saved
        assert saved is not None
        self._own = self._read_own(trainer, path, saved)
        own.put_back(state, self._own.pop("differing", []))
        if (ending := saved.get("ending")) and self._has_a_higher_limit(trainer, saved):
            state["callbacks"].update(ending["callbacks"])
            if ending["changed"]:
                log.warning(
                    "A hook changed %s as training ended, so this run will differ from one that had the higher limit "
                    "from its start.",
                    ending["changed"],
                )
        state["state_dict"] = tensors.fit_keys(state["state_dict"], module)
        if self._fork:
            self._fork.forget_files()
        if self._fork and self._fork.changes_model and "history" in self._own:
            # What the hooks at the start of training work out may follow from the new settings, so it stands.
            self._own["history"]["opening"] = ([], self._own["history"]["opening"][1])
        relocation.follow(state | {"harness": saved}, path, trainer.checkpoint_callbacks)
        with trainer.fit_loop.history.attributes.loading():
            trainer.checkpoint_connector.load(state, path)

    def _has_a_higher_limit(self, trainer: StageTrainer, saved: SavedState) -> bool:
        return limits.raised(saved["horizon"]["limits"], limits.of(trainer)) is not None

    def _read_own(self, trainer: StageTrainer, path: Path, saved: SavedState) -> RankState:
        """This rank's own state. On another layout no rank has one, and all take the attributes of rank 0."""
        same_layout = saved["replicas"] == replicas_of(trainer)
        file = folder.own_state(path, self._world.rank if same_layout else 0)
        found: RankState = reading.load_file(file, self._allow_pickle) if file.exists() else {}
        if same_layout:
            return found
        if saved.get("split_optimizers") and self._others_differ(path):
            log.warning("Each rank kept a part of the optimizer's state. On another layout, all get rank 0's.")
        shared = RankState(history=without_own_generators(found["history"])) if "history" in found else RankState()
        dp, earlier = self._context.groups["dp"], saved["replicas"][0]
        if any(found.get("streams", ())) and len(earlier) == dp.size:  # a stream's place belongs to the replica
            file = folder.own_state(path, earlier[dp.rank or 0])
            shared["streams"] = reading.load_file(file, self._allow_pickle)["streams"]
        return shared

    def _others_differ(self, path: Path) -> bool:
        """Whether rank 1 saved optimizer state of its own. It has none if the optimizer gathers it on rank 0."""
        second = reading.load_file(folder.own_state(path, 1), self._allow_pickle)
        return any(keys[0] == own.OPTIMIZERS for keys, _ in second["differing"])

    def _take_over(self, trainer: StageTrainer, path: Path, samples: Samples) -> None:
        module, fits = trainer.lightning_module, self._stage.action == "fit"
        if path.is_dir():
            path = weights.locate(path, self._context.folder.parent)
            evaluating.load(trainer, self._weights, path, "last", samples)
            return
        state: Any = reading.load_file(path, self._allow_pickle, needed=_RESTORED) if path.is_file() else None
        if not isinstance(state, dict) or ("optimizer_states" if fits else "loops") not in state:
            raise PipelineError(
                f"{path} is no Lightning checkpoint with training state; use `weights_from` to start from weights",
                key="ckpt_path",
            )
        self.step = state["global_step"]
        log.info("Taking over from %s at step %d.", path, self.step)
        migrated, _ = migrate_checkpoint(state)
        trainer.checkpoint_connector.load(tensors.shard_by_name(migrated, module), path)

    def _problems(self, path: Path) -> list[str | None]:
        """What each rank finds wrong with its share of a checkpoint's files."""
        return self._world.control.all_gather_object(folder.damage(path, self._world.rank, self._world.size))

    def _newest_whole(self) -> Path | None:
        found = self._world.control.broadcast_object(folder.listed(self._context.folder), src=0)
        damaged: dict[Path, str] = {}
        for path in reversed(found):
            problems = self._problems(path)
            if not any(problems):
                if self._world.rank == 0:
                    _set_damaged_aside(damaged, path)
                return path
            damaged[path] = next(filter(None, problems))
        if damaged:
            causes = "; ".join(f"{path.name}: {problem}" for path, problem in damaged.items())
            raise PipelineError(
                f"every checkpoint in {found[0].parent} is damaged ({causes}); restore one, or start anew with --fresh"
            )
        return None


def _set_damaged_aside(damaged: dict[Path, str], instead: Path) -> None:
    for path, problem in damaged.items():
        aside = set_aside(path, "damaged")
        log.warning("%s is damaged: %s. It is now %s; using %s.", path.name, problem, aside.name, instead.name)
