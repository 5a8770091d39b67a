"""Editing a checkpoint's optimizers and schedulers, so that a fork goes on with those that it has just built."""

import logging
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from harness.errors import PipelineError
from harness.pipeline.settings import hashed
from harness.training import optimizers
from harness.training.checkpoints import limits
from harness.training.lightning.trainer import StageTrainer
from harness.training.state import Horizon, Schedule

_NEED_STATE = ("amsgrad", "centered")
"""With these, an optimizer of torch's keeps one more moment from its first step on."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Earlier:
    """A scheduler of the first run: its state, and how it was built, which the first release did not store."""

    state: dict[str, Any]
    built: Schedule | None

    def is_like(self, scheduler: Any, now: Schedule) -> bool:
        """Whether `scheduler` can take up this state."""
        if self.built is None:
            return {key for key in scheduler.state_dict() if key[0] != "_"} <= self.state.keys()
        return (self.built["kind"], self.built["interval"]) == (now["kind"], now["interval"])

    def differences(self, now: Schedule) -> set[str]:
        """The entries of its state that were built otherwise."""
        old, new = self.built["settings"] if self.built else now["settings"], now["settings"]
        return {re.split(r"[.\[]", path)[1] for path in old.keys() | new.keys() if old.get(path) != new.get(path)}

    def with_settings(self, scheduler: Any, now: Schedule) -> dict[str, Any]:
        """What it has seen, such as a plateau's best value, with the settings that were built otherwise."""
        keys = {"base_lrs", *self.differences(now)}
        return self.state | {key: value for key, value in scheduler.state_dict().items() if key in keys}


def apply(state: dict[str, Any], trainer: StageTrainer, before: Horizon | None, *, changes_model: bool) -> None:
    """Change `state` in place. `before` describes the first run as it began."""
    known: Mapping[str, Any] = before or {}
    now, saved = limits.describe(trainer), state["lr_schedulers"]
    earlier = list(map(_Earlier, saved, known.get("schedules") or [None] * len(saved)))
    configs = trainer.lr_scheduler_configs
    state["lr_schedulers"] = [*saved, *({} for _ in configs[len(saved) :])]
    for number, (optimizer, kept) in enumerate(zip(trainer.optimizers, state["optimizer_states"], strict=False)):
        first = known["optimizers"][number] if known.get("optimizers", [])[number:] else None
        if first and first["class"] != type(optimizer).__name__:
            return  # restoring it is refused
        built = [dict(group) for group in optimizer.param_groups]
        origins = _regroup(state, trainer, number, known.get("groups"))
        groups = kept.get("param_groups", [])
        changed = _change_groups(groups, built, first, origins or range(len(built)))

        ours = [index for index, each in enumerate(now["schedules"]) if each["optimizer"] == number]
        if "schedules" in known:
            theirs = [each for each in earlier if each.built and each.built["optimizer"] == number]
        else:
            theirs = [earlier[index] for index in ours if index < len(earlier)] if configs else earlier
        pairs = list(zip(ours, theirs, strict=False))
        alike = {index: old for index, old in pairs if old.is_like(configs[index].scheduler, now["schedules"][index])}
        is_replaced = not len(alike) == len(ours) == len(theirs)
        # No state shows what a function follows, and nothing says how the first release had built a scheduler.
        is_opaque = any(old.built is None or _has_function(configs[index].scheduler) for index, old in pairs)
        is_rebuilt = any(old.differences(now["schedules"][index]) for index, old in alike.items())
        if not (changed or origins or is_replaced or is_rebuilt or (changes_model and is_opaque)):
            for index, old in pairs:
                state["lr_schedulers"][index] = old.state
            continue

        if is_replaced:  # what the old one has made of the rate goes with it
            for group, values in zip(groups, built, strict=False):
                group.update({key: values[key] for key in ("lr", "initial_lr") if key in values})
        for index in ours:
            config, like = configs[index], alike.get(index)
            scheduler: Any = config.scheduler
            # The groups that a hook has added are unknown to a scheduler that has just been built.
            if _follows_the_count(scheduler, trainer.lightning_module) and (len(groups) == len(built) or not like):
                count = _count(like.state) if like else _count_by_now(config, state, trainer.lightning_module, theirs)
                state["lr_schedulers"][index] = _replayed(scheduler, count)
                for group, values, moved in zip(groups, built, optimizer.param_groups, strict=False):
                    group.update({key: moved[key] for key in moved if key == "lr" or moved[key] is not values[key]})
            elif like:
                state["lr_schedulers"][index] = like.with_settings(scheduler, now["schedules"][index])
            else:
                state["lr_schedulers"][index] = scheduler.state_dict()
        news = [*sorted(changed), *["parameter groups"] * bool(origins), *["schedule"] * (is_replaced or is_rebuilt)]
        if news and groups:
            log.info("This run has its own %s; the learning rate is now %g.", ", ".join(news), groups[0]["lr"])


def _regroup(
    state: dict[str, Any], trainer: StageTrainer, number: int, firsts: list[list[str]] | None
) -> list[int | None] | None:
    """Give the saved optimizer the fork's parameter groups, if they are not those that the first run began with.

    Each parameter keeps its moments, and a group continues the one that held the first of its parameters. Returns the
    numbers of those.
    """
    names, saved = limits.group_names(trainer)[number], state["optimizer_states"][number]
    if not firsts or not firsts[number:] or firsts[number] == list(map(hashed, names)):
        return None
    shape = state[optimizers.KEY]["shapes"][number]
    if any(None in group for group in (*names, *shape["groups"])) or not {"state", "param_groups"} <= saved.keys():
        raise PipelineError(
            "the optimizer has other parameters or groups than the checkpoint's, and their state cannot be matched by "
            "name; keep them as they were, or start from the weights alone with `weights_from`",
            key="ckpt_path",
        )
    places = {
        name: (index, key)
        for index, (inside, group) in enumerate(zip(shape["groups"], saved["param_groups"], strict=True))
        for name, key in zip(inside, group["params"], strict=True)
    }
    origins = [next((places[name][0] for name in inside if name in places), None) for inside in names]
    fresh = trainer.optimizers[number].state_dict()["param_groups"]
    keys = {
        name: key
        for inside, new in zip(names, fresh, strict=True)
        for name, key in zip(inside, new["params"], strict=True)
    }
    moments = {name: saved["state"][key] for name, (_, key) in places.items() if key in saved["state"]}
    saved["state"] = {keys[name]: each for name, each in moments.items() if name in keys}
    saved["param_groups"] = [
        new | ({} if origin is None else _without_parameters(saved["param_groups"][origin]))
        for new, origin in zip(fresh, origins, strict=True)
    ]
    shape["groups"] = names
    return origins


def _without_parameters(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _change_groups(
    groups: list[dict[str, Any]],
    built: list[dict[str, Any]],
    first: Mapping[str, str] | None,
    origins: Sequence[int | None],
) -> set[str]:
    """Put in the settings that were others when the first run began, and return their names."""
    if first is None:  # the saved groups have to stand for that, but a whole number there may be a counter
        first = limits.group_settings([{k: v for k, v in each.items() if type(v) is not int} for each in groups])
    changed: set[str] = set()
    for group, values, origin in zip(groups, built, origins, strict=False):
        if origin is None:
            continue
        old = {key: first.get(limits.setting_name(key, origin)) for key in values}
        new = limits.group_settings([values])
        keys = {key for key in new if old[key] != new[key] and (old[key] or isinstance(values[key], float | tuple))}
        if added := next((key for key in _NEED_STATE if key in keys and values[key]), None):
            raise PipelineError(
                f"the checkpoint's optimizer had no `{added}`, so it lacks the state for that; leave it off, or start "
                "from the weights alone with `weights_from`",
                key="ckpt_path",
            )
        group.update({key: values[key] for key in keys - {"lr"}})
        if "lr" in keys:  # what a scheduler has made of the rate so far, such as a tenth of it, is kept as a factor
            rate, first_rate = values.get("initial_lr", values["lr"]), float(old["lr"] or 0)
            group["lr"] = rate * (group["lr"] / first_rate) if first_rate else rate
            group.update({"initial_lr": rate} if "initial_lr" in group else {})
        changed |= keys
    return changed


def _has_function(scheduler: Any) -> bool:
    parts = scheduler.state_dict().keys() & {"_schedulers"}
    return isinstance(scheduler, LambdaLR) or any(_has_function(x) for name in parts for x in getattr(scheduler, name))


def _follows_the_count(scheduler: Any, module: LightningModule) -> bool:
    """Whether its state follows from nothing but the number of times that `step()` was called."""
    is_torchs = isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)
    return is_torchs and not is_overridden("lr_scheduler_step", module)


def _replayed(scheduler: LRScheduler, count: int) -> dict[str, Any]:
    """The state that a new scheduler has after `count` steps."""
    with warnings.catch_warnings(action="ignore"):  # of steps without a step of the optimizer
        for _ in range(count - _count(scheduler.state_dict())):
            scheduler.step()
    return scheduler.state_dict()


def _count(state: Mapping[str, Any]) -> int:
    return int(state["last_epoch"]) if "last_epoch" in state else _count(state["_schedulers"][0])


def _count_by_now(
    config: LRSchedulerConfig, state: Mapping[str, Any], module: LightningModule, earlier: Sequence[_Earlier]
) -> int:
    """How often a scheduler that the first run did not have would have been stepped."""
    if not module.automatic_optimization:
        if counted := [each.state for each in earlier if each.state.keys() & {"last_epoch", "_schedulers"}]:
            return _count(counted[0])
        log.warning("The module steps its new scheduler itself, so that starts from its beginning.")
        return 0
    if config.interval == "step":
        return int(state["global_step"]) // config.frequency
    loop = state["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"]["total"], loop["epoch_loop.batch_progress"]
    has_ended = batches["is_last_batch"] and batches["current"]["processed"]
    return int(epochs["started" if has_ended else "processed"]) // config.frequency
