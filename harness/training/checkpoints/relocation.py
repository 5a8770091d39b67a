"""The paths in a checkpoint's state, once its run is somewhere else.

Lightning's `ModelCheckpoint` stores absolute paths, and forgets its best files if its folder is not spelled as before.
Left as they are, those paths would lead to whichever run has taken the old place.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from harness.training.checkpoints import folder
from harness.training.moves import Move, map_paths


def follow(state: dict[str, Any], checkpoint: Path, savers: Iterable[Any] = ()) -> dict[str, Any]:
    """Change `state`, as read from `checkpoint`, so that its paths lead to where the files are now. Returns it.

    `savers` are the Trainer's checkpoint callbacks, if they are about to be given their state.
    """
    move = move_of(checkpoint, state)
    folders = {saver.state_key: getattr(saver, "dirpath", None) for saver in savers}
    for key, saved in saver_states(state).items():
        moved = map_paths(saved, move.within)
        if moved.get("dirpath") == saved.get("dirpath") != folders.get(key):  # it is outside of the run folder
            moved = map_paths(moved, move.beside)
        # A link gives a folder two names, and Lightning compares the text.
        old, new = moved.get("dirpath"), folders.get(key)
        if old and new and os.path.realpath(old) == os.path.realpath(new):
            moved = map_paths(moved, Move.of(old, Path(new)).within) | {"dirpath": new}
        state["callbacks"][key] = moved
    ours = state["harness"]
    ours["weights_from"] = map_paths(ours["weights_from"], move.find)
    ours["stopped_by"] = map_paths(ours["stopped_by"], move.within)
    return state


def saver_states(state: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The state of each `ModelCheckpoint` in a checkpoint, by its key."""
    callbacks = state.get("callbacks") or {}
    return {key: each for key, each in callbacks.items() if isinstance(each, dict) and "best_model_path" in each}


def move_of(checkpoint: Path, state: Mapping[str, Any]) -> Move:
    """How the folders of a checkpoint's stage and run have moved since it was written."""
    if checkpoint.parent.name != folder.CHECKPOINTS:  # it was copied out of its run, so it has none now
        return Move()
    stage = checkpoint.parent.parent
    earlier = [Path(each) for each in folder.Manifest.read(checkpoint).stage_folder] or _guess(stage, state)
    return Move((*((old, stage) for old in earlier), *((old.parent, stage.parent) for old in reversed(earlier))))


def _guess(stage: Path, state: Mapping[str, Any]) -> list[Path]:
    """Where a stage of the first release was, which did not store that. A `ModelCheckpoint`'s path shows it."""
    name = stage.name.partition(".")[0]  # one that was set aside has a suffix
    for saved in saver_states(state).values():
        best = Path(saved["best_model_path"])
        for old in best.parents:
            if old.name == name and (stage / best.relative_to(old)).is_file():
                return [old]
    return []
