"""torch's `DataLoader` from the inside."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, IterDataPipe, dataloader, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader  # type: ignore[import-untyped]

LOADER_FILE = dataloader.__file__
"""Where a rank stands while it waits for a batch."""
WORKER_FUNCTION = "_worker_loop"
"""The function at the root of a worker's stack."""
_OF_TORCH = {*vars(DataLoader(Dataset())), "_iterator"}
_SETTINGS = ("dataset", "batch_size", "drop_last", "collate_fn", "generator", "pin_memory", "timeout", "num_workers")
_WORKER_SETTINGS = ("prefetch_factor", "persistent_workers", "worker_init_fn", "multiprocessing_context")


def copy_with(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A loader of the same class with workers of its own, even with `changes` that a built loader refuses."""
    copied = copy.copy(loader)
    vars(copied).update(changes, _iterator=None)
    return copied


def changed_settings(loader: DataLoader[Any], before: dict[str, Any]) -> dict[str, Any]:
    """The attributes that are other objects than in `before`, an earlier copy of `vars(loader)`."""
    now = {name: value for name, value in vars(loader).items() if name != "_iterator"}
    return {name: value for name, value in now.items() if name not in before or before[name] is not value}


def pass_on(source: DataLoader[Any], target: DataLoader[Any]) -> None:
    """Give `target` the attributes that a subclass of `DataLoader` keeps in `source`."""
    vars(target).update({name: value for name, value in vars(source).items() if name not in _OF_TORCH})


def stop_workers(loader: object) -> None:
    """End the persistent workers of a loader, which would otherwise live until it is collected."""
    if isinstance(loader, DataLoader) and hasattr(loader._iterator, "_shutdown_workers"):
        loader._iterator._shutdown_workers()  # type: ignore[union-attr]
        loader._iterator = None


def iterates_as_usual(loader: object) -> bool:
    """Whether it is torch's or torchdata's loader, or a subclass that iterates as they do."""
    return getattr(type(loader), "__iter__", None) in (DataLoader.__iter__, StatefulDataLoader.__iter__)


def streams_as_usual(loader: object) -> bool:
    """Whether it `iterates_as_usual` over an `IterableDataset`.

    DataPipes do not count: torch recognises one by its class, so it cannot be wrapped.
    """
    dataset = getattr(loader, "dataset", None)
    return iterates_as_usual(loader) and isinstance(dataset, IterableDataset) and not isinstance(dataset, IterDataPipe)


def with_state(loader: DataLoader[Any]) -> DataLoader[Any]:
    """torchdata's loader with the settings of `loader`, which must stream as usual."""
    names = (*_SETTINGS, *(_WORKER_SETTINGS if loader.num_workers else ()))  # a hook may have taken the workers away
    settings = {name: getattr(loader, name) for name in names}
    # torchdata 0.11 calls this function, which newer versions of torch warn of or lack.
    with warnings.catch_warnings(action="ignore"), mock.patch.object(torch, "set_vital", create=True):
        stateful: DataLoader[Any] = StatefulDataLoader(**settings)
    return stateful


def iterate_with(loader: DataLoader[Any], **changes: Any) -> Iterator[Any]:
    """Start a pass with `changes` that only its iterator and its workers keep."""
    before = {name: getattr(loader, name) for name in changes}
    vars(loader).update(changes)
    try:
        return iter(loader)
    finally:
        vars(loader).update(before)


def samples_of(batches: Any) -> object:
    """The iterator of the dataset, within that of a loader that streams without workers."""
    return batches._dataset_fetcher.dataset_iter


def show_in_worker(dataset: Dataset[Any]) -> None:
    """Have `get_worker_info().dataset` give this one."""
    object.__setattr__(get_worker_info(), "dataset", dataset)
