"""Whether a run that continues with another `max_steps` or `max_epochs` ends as one run to that limit would."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor

from harness.errors import PipelineError
from harness.pipeline.settings import hashed
from harness.training import tensors
from harness.training.lightning.trainer import StageTrainer
from harness.training.state import Horizon, Schedule

_LEARNING_RATES = ("base_lrs", "_last_lr")
"""A search for the learning rate changes these, and they say nothing of a schedule's length."""

log = logging.getLogger(__name__)


def of(trainer: StageTrainer) -> dict[str, int | None]:
    return {"max_steps": trainer.max_steps, "max_epochs": trainer.max_epochs}


def raised(old: dict[str, int | None], new: dict[str, int | None]) -> str | None:
    """The name of a limit that is higher now."""
    return next((name for name in new if _number(new[name]) > _number(old[name])), None)


def describe(trainer: StageTrainer) -> Horizon:
    """The limits, and the optimizers' and schedulers' settings. Call it when those have just been built."""
    sizes: dict[str, str] = {}
    for config in trainer.lr_scheduler_configs:
        _collect(config.scheduler.state_dict(), type(config.scheduler).__name__, sizes)
    return Horizon(
        limits=of(trainer),
        schedulers=sizes,
        optimizers=list(map(_settings, trainer.optimizers)),
        groups=[list(map(hashed, groups)) for groups in group_names(trainer)],
        schedules=[_schedule(config, trainer.optimizers) for config in trainer.lr_scheduler_configs],
        readers=[],
    )


def group_names(trainer: StageTrainer) -> list[list[list[str | None]]]:
    """The names of the parameters in each group of each optimizer. One outside of the module has none."""
    names: dict[Tensor, str] = {each: name for name, each in tensors.parameters(trainer.lightning_module).items()}
    return [[list(map(names.get, group["params"])) for group in each.param_groups] for each in trainer.optimizers]


def _schedule(config: LRSchedulerConfig, optimizers: Sequence[object]) -> Schedule:
    scheduler, settings = config.scheduler, dict[str, str]()
    _collect(scheduler.state_dict(), "", settings, with_text=True)
    return Schedule(
        kind=type(scheduler).__name__,
        optimizer=next((number for number, each in enumerate(optimizers) if each is scheduler.optimizer), -1),
        interval=f"{config.frequency} {config.interval}",
        settings=settings,
    )


def _settings(optimizer: Any) -> dict[str, str]:
    return {"class": type(optimizer).__name__} | group_settings(optimizer.param_groups)


def group_settings(groups: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    found: dict[str, str] = {}
    for number, group in enumerate(groups):
        plain = {key: each for key, value in group.items() if key != "params" and (each := _plain(value)) is not None}
        if "initial_lr" in plain:  # a scheduler has already made its first step
            plain["lr"] = plain.pop("initial_lr")
        found |= {setting_name(key, number): repr(value) for key, value in plain.items()}
    return found


def _plain(value: Any) -> Any:
    """A number or several, however the optimizer holds them. `None` for anything else."""
    if isinstance(value, list | tuple):
        parts = tuple(map(_plain, value))
        return None if None in parts else parts
    if isinstance(value, Tensor):
        return value.item() if value.dim() == 0 else None
    return value if isinstance(value, int | float) else None


def setting_name(key: str, group: int) -> str:
    return f"{key} of group {group}" if group else key


def _collect(value: Any, path: str, found: dict[str, str], *, with_text: bool = False) -> None:
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        for key in value.keys() - set(_LEARNING_RATES):
            _collect(value[key], f"{path}.{key}", found, with_text=with_text)
    elif isinstance(value, list | tuple):
        for number, each in enumerate(value):
            _collect(each, f"{path}[{number}]", found, with_text=with_text)
    elif isinstance(value, int | float | dict) or (with_text and isinstance(value, str)):
        # The keys of `MultiStepLR`'s milestones are its steps.
        found[path] = repr(list(value) if isinstance(value, dict) else value)


def check(before: Horizon, now: Horizon) -> None:
    """Refuse a higher limit that a restored scheduler would not know of, and warn of what else has followed the old."""
    old, new = before["limits"], now["limits"]
    changed = [name for name in new if old[name] != new[name]]
    for first, built in zip(before.get("optimizers", ()), now["optimizers"], strict=False):
        if key := next((key for key in first if built.get(key, first[key]) != first[key]), None):
            log.warning(
                "The optimizer's %s was %s when this run began and is %s now, but it continues with the checkpoint's "
                "settings. To use the new ones, fork it: name this checkpoint as the `ckpt_path` of a new run.",
                *(key, first[key], built[key]),
            )
    sizes = before["schedulers"].items()
    resized = sorted((path, size) for path, size in sizes if now["schedulers"].get(path, size) != size)
    if resized:
        path, size = min(resized, key=lambda each: each[0].count("."))
        difference = f"{path} was {size} and would now be {now['schedulers'][path]}"
        if higher := raised(old, new):
            raise PipelineError(
                f"the scheduler was sized for {higher}={old[higher]} ({difference}), so this run cannot end as one "
                "that had the new limit from its start. Go back to that limit, or fork it: name this checkpoint as the "
                "`ckpt_path` of a new run",
                key=f"trainer.{higher}",
            )
        log.warning("The scheduler continues with its old length: %s.", difference)
    elif changed and before["readers"]:
        log.warning(
            "%s was %s, which %s has read. If a schedule follows from it, the steps so far differ from those of one "
            "run to the new limit.",
            *(changed[0], old[changed[0]], before["readers"][0]),
        )


def _number(limit: int | None) -> float:
    return math.inf if limit in (None, -1) else limit
