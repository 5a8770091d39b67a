"""torch's `DataLoader` from the inside."""

import copy
from typing import Any

from torch.utils.data import DataLoader, Dataset, dataloader

LOADER_FILE = dataloader.__file__
"""Where a rank stands while it waits for a batch."""
WORKER_FUNCTION = "_worker_loop"
"""The function at the root of a worker's stack."""
_OF_TORCH = {*vars(DataLoader(Dataset())), "_iterator"}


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
