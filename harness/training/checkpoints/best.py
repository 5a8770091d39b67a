"""Finding the file that `:best` stands for."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from harness.errors import PipelineError
from harness.training.checkpoints.relocation import saver_states
from harness.training.checkpoints.sources import KEY


class NoSuchPick(PipelineError):
    """A source has no `best` weights, or none of a callback that was named."""


def best_file(path: Path, state: Mapping[str, Any], read: Callable[[Path], Mapping[str, Any]]) -> Path:
    """The best `.ckpt` according to `state`, which is that of the file or checkpoint at `path`."""
    for key, saved in saver_states(state).items():
        if not (saved.get("monitor") and saved["best_model_path"]):
            continue
        best = Path(saved["best_model_path"])
        # A `.ckpt` cannot say where its run was, but it lies in the same folder as the best one.
        if path.is_file() and path.with_name(best.name).is_file():
            best = path.with_name(best.name)
        if not best.is_file():
            raise NoSuchPick(f"the best checkpoint, {best}, is gone; use the last weights instead", KEY)
        home = path.parent if path.is_file() else path.parent.parent
        # In a folder that runs share, another may have written a file of the same name.
        if not best.is_relative_to(home) and _differs(saved, saver_states(read(best)).get(key)):
            raise NoSuchPick(
                f"{best} was the best checkpoint of {path}, but has been overwritten; use the last weights instead", KEY
            )
        return best
    raise NoSuchPick(f"{path} names no best weights; train with a ModelCheckpoint that has a `monitor`", KEY)


def _differs(expected: Mapping[str, Any], found: Mapping[str, Any] | None) -> bool:
    """Whether a file's best score is not the `expected` one. A file that has only weights holds no score."""
    if found is None or found.get("best_model_score") is None or expected.get("best_model_score") is None:
        return False
    return float(found["best_model_score"]) != float(expected["best_model_score"])
