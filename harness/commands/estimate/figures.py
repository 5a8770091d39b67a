"""What a dry run is asked, and what it finds."""

from dataclasses import dataclass, field

from harness.layout import Layout
from harness.pipeline import GuardSettings, Stage


@dataclass(frozen=True)
class Request:
    stage: Stage
    layout: Layout
    guard: GuardSettings
    on_gpu: bool
    steps: int
    """The optimizer steps to run. With 0, only what needs no batch is worked out."""


@dataclass
class Figures:
    """Of one stage. The mappings go by kind, and whatever could not be worked out is `None`."""

    parameters: int | None = None
    trainable: int | None = None
    device: dict[str, int] | None = None
    """This rank's bytes at the moment at which it holds the most."""
    state: dict[str, int] | None = None
    """The part of that which does not depend on a batch: weights, gradients and the optimizer's state."""
    host: dict[str, int] | None = None
    flops: dict[str, int] | None = None
    sent: dict[str, int] | None = None
    checkpoint: dict[str, int] | None = None
    """Over all ranks."""
    notes: list[str] = field(default_factory=list)
    problem: str | None = None
    """Why figures are missing, or cover only a part of the stage."""
    crash: str | None = None
    """The traceback, if the problem is an exception as opposed to a step that needs values."""
