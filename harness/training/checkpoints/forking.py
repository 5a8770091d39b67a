"""A new run from a checkpoint of another: what it keeps of that run, and where its own settings win."""

import logging
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from harness.pipeline import Stage
from harness.pipeline.settings import same_setting
from harness.training.checkpoints import limits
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
        """A `ModelCheckpoint` that remembered the other run's files would call them its best, or prune them."""
        for key in saver_states(self._state):
            del self._state["callbacks"][key]

    def apply_settings(self, trainer: StageTrainer, before: Horizon | None) -> None:
        """Have the optimizers and schedulers go on with the settings that they have just been built with."""
        now, state = limits.describe(trainer), self._state
        sizes = before["schedulers"] if before else {}
        resized = {path for path, size in now["schedulers"].items() if sizes.get(path, size) != size}
        firsts = before.get("optimizers") if before else None
        for number, (optimizer, saved) in enumerate(zip(trainer.optimizers, state["optimizer_states"], strict=False)):
            groups = saved.get("param_groups", [])
            first = firsts[number] if firsts else limits.group_settings(groups)
            built = [dict(group) for group in optimizer.param_groups]
            changed = [_changed(first, group, index) for index, group in enumerate(built)]
            for index, (group, keys, values) in enumerate(zip(groups, changed, built, strict=False)):
                _change_group(group, keys, values, float(first.get(limits.setting_name("lr", index), 0)))
            for index, config in enumerate(trainer.lr_scheduler_configs):
                scheduler: Any = config.scheduler
                if scheduler.optimizer is not optimizer:
                    continue
                follows_model = self.changes_model and any(isinstance(each, LambdaLR) for each in _parts(scheduler))
                if not (any(changed) or resized or follows_model):
                    continue
                if len(groups) == len(built) and _follows_the_count(scheduler, trainer.lightning_module):
                    state["lr_schedulers"][index] = _replayed(scheduler, state["lr_schedulers"][index])
                    for group, values, moved in zip(groups, built, optimizer.param_groups, strict=True):
                        group.update({key: moved[key] for key in moved if key == "lr" or moved[key] is not values[key]})
                else:
                    _change_scheduler(state["lr_schedulers"][index], scheduler, resized)
            if names := sorted(set().union(*changed)):
                log.info("This run has its own %s; the learning rate is now %g.", ", ".join(names), groups[0]["lr"])


def _warn_of_other_order(stage: Stage, name: str, seed: int, changed: list[str]) -> None:
    causes = [f"its stage was named {name!r}"] * (name != stage.name) + [f"its seed was {seed}"] * (seed != stage.seed)
    causes += [f"its {key} was another" for key in changed if key.startswith("data.") and "worker" not in key]
    if causes:
        log.warning(
            "This run keeps the other's place in the epoch, but may not have its order of samples, since %s. So "
            "within this one epoch, some samples may come twice and others not at all.",
            " and ".join(causes),
        )


def _changed(first: Mapping[str, str], group: Mapping[str, Any], index: int) -> set[str]:
    """The settings of a parameter group that were others when the first run began."""
    built = limits.group_settings([*[{}] * index, group])
    names = {key: limits.setting_name(key, index) for key in group}
    return {key for key, name in names.items() if first.get(name) != built.get(name)}


def _change_group(saved: dict[str, Any], keys: set[str], built: Mapping[str, Any], first_rate: float) -> None:
    """What a scheduler has made of the learning rate so far, such as a tenth of it, is kept as a factor."""
    saved.update({key: built[key] for key in keys - {"lr"}})
    if "lr" in keys:
        new = built.get("initial_lr", built["lr"])
        saved["lr"] = new * (saved["lr"] / first_rate) if first_rate else new
        saved.update({"initial_lr": new} if "initial_lr" in saved else {})


def _parts(scheduler: Any) -> list[Any]:
    """A scheduler, and all that it is composed of."""
    inner = scheduler.state_dict().keys() & {"_schedulers"}
    return [scheduler, *(part for name in inner for each in getattr(scheduler, name) for part in _parts(each))]


def _follows_the_count(scheduler: Any, module: LightningModule) -> bool:
    """Whether its state follows from nothing but the number of times that `step()` was called."""
    is_torchs = isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)
    return is_torchs and not is_overridden("lr_scheduler_step", module)


def _replayed(scheduler: LRScheduler, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The state that a new scheduler has after as many steps as the saved one has made."""
    with warnings.catch_warnings(action="ignore"):  # of steps without a step of the optimizer
        for _ in range(_count(saved) - _count(scheduler.state_dict())):
            scheduler.step()
    return scheduler.state_dict()


def _count(state: Mapping[str, Any]) -> int:
    return int(state["last_epoch"]) if "last_epoch" in state else _count(state["_schedulers"][0])


def _change_scheduler(saved: dict[str, Any], scheduler: Any, resized: set[str]) -> None:
    """Keep what it has seen, such as a plateau's best value, and take the settings that were built otherwise."""
    keys = {re.split(r"[.\[]", path)[1] for path in resized if path.startswith(f"{type(scheduler).__name__}.")}
    saved.update({key: value for key, value in scheduler.state_dict().items() if key in {*keys, "base_lrs"}})
