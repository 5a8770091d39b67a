"""A pipeline once it is merged, resolved and checked. Everything here pickles, to be handed to the ranks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from harness.errors import PipelineError, Problem
from harness.pipeline.arguments.target import Target

Action = Literal["fit", "validate", "test", "predict"]


@dataclass(frozen=True)
class CheckpointSettings:
    every_n_steps: PositiveInt | None = 1000
    """Optimizer steps between checkpoints; null saves only at the end and on a signal."""
    keep: PositiveInt = 3
    """How many checkpoints stay on disk."""
    save_frozen: bool = False
    """Also save frozen submodules that training has left unchanged."""
    allow_pickle: bool = False
    """Load state that holds arbitrary Python objects, which can run code."""
    fast_forward: bool = False
    """Resume a stream that has no `state_dict` by reading its epoch again, up to where it stood."""
    keep_every: PositiveInt | None = None
    """Optimizer steps between milestones, which are saved in any case and never removed."""
    every_n_minutes: PositiveFloat | None = None
    """Also save once this long has passed since the last checkpoint."""


@dataclass(frozen=True)
class GuardSettings:
    timeout: PositiveFloat = 600
    """Seconds that a rank may keep the others waiting."""
    setup_timeout: PositiveFloat = 3600
    """The same during start-up, `prepare_data`, `setup`, loading and saving."""
    non_finite: Literal["stop", "skip", "ignore"] = "stop"
    """What a loss or a gradient that is NaN or infinite does to its optimizer step."""
    replicas: Literal["stop", "warn", "ignore"] = "stop"
    """What happens if weights that should be equal on several ranks differ."""


@dataclass(frozen=True)
class Weights:
    """One source in `weights_from`: `train`, `train:best`, `runs/old:ema`, `model.safetensors`."""

    submodule: str
    """The dotted name of the submodule to load into; empty for the whole model."""
    source: str | Path
    """The name of an earlier stage, or an absolute path, which need not exist yet."""
    pick: str = "last"
    """`last`, `best`, or the name of a callback that keeps weights of its own, such as `ema`."""
    url: str | None = None
    """Where the weights are downloaded from. `source` is then the place of the download within the run folder."""

    @property
    def key(self) -> str:
        """The dotted key that sets it."""
        return f"weights_from.{self.submodule}".rstrip(".")


@dataclass(frozen=True)
class Stage:
    """One action on one model, with the top level of the pipeline merged in."""

    name: str
    action: Action
    seed: int
    plugins: Mapping[str, Target | object]
    """The active plugins in call order: targets, or the instances that were passed to `harness.run`."""
    model: Target
    data: Target | None
    trainer: Mapping[str, Any]
    """Trainer arguments, without `accelerator`, `devices` and `num_nodes`. Values may hold targets.

    `strategy`, if it is there, holds arguments for `DDPStrategy`.
    """
    checkpoint: CheckpointSettings = CheckpointSettings()
    weights_from: tuple[Weights, ...] = ()
    ckpt_path: Path | None = None
    optimizer: Target | None = None
    """LightningCLI's `optimizer` and `lr_scheduler`, as partial targets."""
    lr_scheduler: Target | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Every value above by dotted key (`model.lr`), as JSON values, to tell what changed between two runs.

    An argument that equals its default is left out, and a value from the environment is replaced by its hash.
    """
    origins: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """The `file:line` or the override that set each dotted key."""
    scratch: bool = False
    """Whether it only tries something out, as `harness verify` and `fast_dev_run` do, in a folder that is not kept."""


@dataclass(frozen=True)
class Pipeline:
    """What `load` returns: the stages, and the settings that belong to the whole run."""

    name: str
    output_dir: Path
    import_paths: tuple[Path, ...]
    """The folders that must be on `sys.path` before this object is unpickled or its targets are built."""
    accelerator: str
    devices: int | tuple[int, ...] | Literal["auto"]
    """Ranks on each node: a count, GPU indices, or one for each GPU."""
    num_nodes: int
    guard: GuardSettings
    stages: tuple[Stage, ...]
    text: str
    """The resolved pipeline as YAML that loads again from any folder, with `${oc.env:...}` left unexpanded."""
    origins: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """As `Stage.origins`, for the keys of the whole file."""
    uses_now: bool = False
    """Whether some value depends on `${now:...}`."""
    given: frozenset[str] = field(default=frozenset(), compare=False)
    """The top-level keys that were not left to their defaults."""

    def locate(self, error: PipelineError, stage: Stage | None = None) -> PipelineError:
        """`error` with each problem pointing to the file and line that set its key (or the nearest key above it)."""
        origins = {**self.origins, **stage.origins} if stage else self.origins
        return PipelineError(located(problem, origins) for problem in error.problems)

    @contextmanager
    def locating(self, stage: Stage | None = None) -> Iterator[None]:
        """Apply `locate` to a `PipelineError` that leaves the block."""
        try:
            yield
        except PipelineError as error:
            raise self.locate(error, stage).with_traceback(error.__traceback__) from None


def located(problem: Problem, origins: Mapping[str, str]) -> Problem:
    if problem.where or not problem.key:
        return problem
    key = problem.key
    while key and key not in origins:
        key = key.rpartition(".")[0]
    return replace(problem, where=origins.get(key))
