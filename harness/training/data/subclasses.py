"""Subclasses of `DataLoader` that iterate in a way of their own."""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from harness.compat.loaders import copy_with
from harness.training.seeding import keeping_generators

_TRIED_BATCHES = 3


def overrides_iteration(loader: object) -> bool:
    """Whether it is a map-style `DataLoader` whose class has an `__iter__` or a `__len__` of its own."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    return type(loader).__iter__ is not DataLoader.__iter__ or type(loader).__len__ is not DataLoader.__len__


def follows_its_sampler(loader: DataLoader[Any]) -> bool:
    """Whether it yields one batch for each of its batch sampler's, which sharding by index and resuming rest on.

    Most subclasses do: they move batches to a device, or fetch ahead. Where the indices are plain numbers, a few
    batches are loaded to find out. Otherwise `ShardedLoader` notices as it runs.
    """
    batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    keeps_an_iterator = any(isinstance(value, Iterator) for name, value in vars(loader).items() if name[0] != "_")
    if keeps_an_iterator or sized_len(loader) != sized_len(batches):
        return False
    if type(batches) is not BatchSampler or not type(batches.sampler).__module__.startswith("torch."):
        return True

    asked = []
    indices = list(range(min(batches.batch_size, sized_len(loader.dataset) or 1)))

    class Asking(list[list[int]]):
        def __iter__(self) -> Iterator[list[int]]:
            for batch in super().__iter__():
                asked.append(batch)
                yield batch

    changes: dict[str, Any] = {"batch_sampler": Asking([indices] * _TRIED_BATCHES), "generator": torch.Generator()}
    changes["dataset"] = copy.copy(loader.dataset)  # `__iter__` may move it on to the next epoch
    trial = copy_with(loader, **changes, persistent_workers=False, num_workers=min(loader.num_workers, 1))
    with keeping_generators(torch.device("cpu")):
        yielded = sum(1 for _ in islice(trial, _TRIED_BATCHES + 1))
    return yielded == len(asked) == _TRIED_BATCHES
