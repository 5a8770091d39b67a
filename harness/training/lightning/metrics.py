"""torchmetrics objects that count each sample once."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.metric import CompositionalMetric
from torchmetrics.utilities.data import dim_zero_cat

from harness.distributed.group import Group

States = dict[str, dict[str, Any]]


def find(trainer: Trainer) -> dict[str, Metric]:
    """The metrics in the module and in its callbacks' attributes, by their names in checkpoints."""
    roots: dict[str, nn.Module] = {"": trainer.lightning_module}
    # Of several callbacks of one class, the last has the plain name, as it has in older checkpoints.
    for callback in reversed(trainer.callbacks):  # type: ignore[attr-defined]
        for name, value in vars(callback).items():
            if isinstance(value, nn.Module):
                prefix = f"{type(callback).__name__}.{name}"
                while prefix in roots:
                    prefix += "'"
                roots[prefix] = value
    named = chain.from_iterable(root.named_modules(prefix=prefix) for prefix, root in roots.items())
    return {name: module for name, module in named if isinstance(module, Metric)}


def sync_over(metrics: dict[str, Metric], replicas: Group) -> None:
    for name, metric in metrics.items():
        if metric.process_group is None and metric.dist_sync_fn is None and not isinstance(metric, CompositionalMetric):
            metric._sync_dist = _Sync(metric, name, replicas)  # type: ignore[method-assign]


def release(metrics: dict[str, Metric]) -> None:
    """Undo `sync_over`."""
    for metric in metrics.values():
        if isinstance(vars(metric).get("_sync_dist"), _Sync):
            del metric._sync_dist


def snapshot(metrics: dict[str, Metric]) -> States:
    return {
        name: {
            key: state.clone() if isinstance(state, Tensor) else list(state)
            for key, state in metric.metric_state.items()
        }
        | {"_update_count": metric.update_count}
        for name, metric in metrics.items()
    }


def restore(metrics: dict[str, Metric], states: States) -> None:
    for name in states.keys() & metrics.keys():
        for key, state in move_data_to_device(states[name], metrics[name].device).items():
            setattr(metrics[name], key, state)
        metrics[name]._computed = None


@contextmanager
def discarding(metrics: dict[str, Metric]) -> Iterator[None]:
    before = snapshot(metrics)
    yield
    restore(metrics, before)
    for metric in metrics.values():
        metric._update_count = max(metric._update_count, 1)  # or it warns when it computes with the others' samples


class _Sync:
    """Merges the states of the replicas in one named collective.

    torchmetrics gathers over the world, which counts sequence peers twice, and item by item, which needs equally long
    lists on all ranks.
    """

    def __init__(self, metric: Metric, name: str, group: Group) -> None:
        self._metric, self._name, self._group = metric, name, group

    def __call__(self, *_: Any, **__: Any) -> None:
        metric = self._metric
        mine = move_data_to_device(metric.metric_state, "cpu")
        states = self._group.all_gather_object(mine, label=f"the metric {self._name}")
        for key, reduction in metric._reductions.items():
            parts = move_data_to_device([state[key] for state in states], metric.device)
            if isinstance(parts[0], list):
                parts = list(chain.from_iterable(parts))
            elif reduction is not dim_zero_cat:
                parts = torch.stack(parts)
            setattr(metric, key, reduction(parts) if callable(reduction) and len(parts) else parts)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Sync":
        return _Sync(copy.deepcopy(self._metric, memo), self._name, self._group)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(self._metric)._sync_dist, self._metric)
