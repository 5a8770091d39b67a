"""Reading what a run has trained."""

from pathlib import Path
from typing import Any

from harness.training.checkpoints import weights


def load_weights(source: str | Path, pick: str = "last") -> dict[str, Any]:
    """The whole state dict of a run folder, a stage's folder or a checkpoint, less what it leaves out as frozen."""
    return weights.Reader(allow_pickle=False).read(weights.locate(source, Path.cwd()), pick).tensors
