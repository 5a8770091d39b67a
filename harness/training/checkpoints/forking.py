"""A new run from a checkpoint of another: what it keeps of that run, and where its own settings win."""

import logging
from pathlib import Path
from typing import Any

from harness.pipeline import Stage
from harness.pipeline.settings import same_setting
from harness.training.checkpoints import retuning
from harness.training.checkpoints.relocation import saver_states
from harness.training.checkpoints.sources import STAGE_RECORD
from harness.training.files import read_json
from harness.training.lightning.trainer import StageTrainer
from harness.training.state import Horizon

_OF_THE_MODEL = ("model.", "optimizer.", "lr_scheduler.", "trainer.max_")
"""The settings that a schedule, or a hook at the start of training, may follow."""

log = logging.getLogger(__name__)


class Fork:
    """Edits the `state` that was read from the checkpoint at `path`, before Lightning restores each part of it."""

    def __init__(self, path: Path, state: dict[str, Any], stage: Stage) -> None:
        self._state = state
        source = path.parent.parent
        before = (read_json(source / STAGE_RECORD) or {}).get("settings") or {}
        keys = before.keys() | stage.settings.keys() if before and stage.settings else set()
        changed = sorted(key for key in keys if not same_setting(before.get(key), stage.settings.get(key)))
        self.changes_model = any(key.startswith(_OF_THE_MODEL) for key in changed)
        if before:
            _warn_of_other_order(stage, source.name.partition(".old-")[0], before["seed"], changed)

    def forget_files(self) -> None:
        """Drop each `ModelCheckpoint`'s state, or it would call the other run's files its best, or prune them."""
        for key in saver_states(self._state):
            del self._state["callbacks"][key]

    def apply_settings(self, trainer: StageTrainer, before: Horizon | None) -> None:
        """Have the optimizers and schedulers go on with the settings that they have just been built with."""
        retuning.apply(self._state, trainer, before, changes_model=self.changes_model)


def _warn_of_other_order(stage: Stage, name: str, seed: int, changed: list[str]) -> None:
    causes = [f"its stage was named {name!r}"] * (name != stage.name) + [f"its seed was {seed}"] * (seed != stage.seed)
    causes += [f"its {key} was another" for key in changed if key.startswith("data.") and "worker" not in key]
    if causes:
        log.warning(
            "This run keeps the other's place in the epoch, but may not have its order of samples, since %s. So "
            "within this one epoch, some samples may come twice and others not at all.",
            " and ".join(causes),
        )
