"""Which storages are alive, how large they are, and whether they hold values."""

import weakref
from collections import Counter
from collections.abc import Callable
from enum import StrEnum
from typing import Any

from torch import Tensor, UntypedStorage

from harness.training.tensors import local


class Kind(StrEnum):
    """What a storage is for. The first three are on the host, and the others on the device."""

    BUILT = "model as it is built"
    DATA = "data"
    OFFLOADED = "offloaded"
    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"
    OTHER = "other state"
    EXCHANGE = "DDP and FSDP2 buffers"
    ACTIVATIONS = "activations"
    BATCH = "batch"


ON_HOST = (Kind.BUILT, Kind.DATA, Kind.OFFLOADED)


class Allocation(weakref.ref[UntypedStorage]):
    """The record of one storage, which outlives it."""

    __slots__ = ("is_emptied", "key", "kind", "known", "size", "written")
    key: int
    size: int
    kind: Kind
    """At first that of the phase which made it. It is corrected once the storage turns out to be a gradient, say."""
    known: bool
    """Whether the storage holds the values that a real run would have."""
    written: bool
    """Whether an operator has changed it since this flag was last cleared."""
    is_emptied: bool
    """Whether FSDP2 has freed it, where it could not really be resized."""


class Ledger:
    """Records every allocation and release in order, so that the peak can be found once all kinds are known."""

    def __init__(self) -> None:
        self.kind = Kind.BUILT
        """Of the storages that are made now."""
        self._alive: dict[int, Allocation] = {}
        self._events: list[tuple[Allocation, int]] = []

    @property
    def now(self) -> int:
        """A moment to give to `peak`."""
        return len(self._events)

    def is_known(self, tensor: Tensor) -> bool:
        """Whether `tensor` holds real values.

        A storage without a record does: it was filled outside of torch's operators, from a list, an array or a file.
        """
        allocation = self._alive.get(id(tensor.untyped_storage()))
        return allocation is None or allocation.known

    def note(self, tensor: Tensor) -> Allocation:
        """The record of the storage of a plain `tensor`, which is made or brought up to date."""
        return self._note(tensor.untyped_storage())

    def claim(self, tensor: Tensor, kind: Kind) -> Allocation:
        """Correct the kind of a plain or a sharded tensor."""
        allocation = self.note(local(tensor.detach()))
        allocation.kind = kind
        return allocation

    def peak(self, since: int, counts: Callable[[Kind], bool]) -> dict[str, int]:
        """The bytes of each kind that `counts`, at the moment from `since` on at which their sum was highest."""
        total, highest, moment = 0, -1, len(self._events)
        for number, (allocation, change) in enumerate(self._events, 1):
            total += change if counts(allocation.kind) else 0
            if number >= since and total > highest:
                highest, moment = total, number
        sizes = Counter[Kind]()
        for allocation, change in self._events[:moment]:
            sizes[allocation.kind] += change
        return {kind.value: size for kind, size in sizes.items() if size and counts(kind)}

    def follow_resizing(self) -> None:
        """Record `UntypedStorage.resize_` too, which is no operator. FSDP2 frees gathered weights with it."""
        resize, size_of = UntypedStorage.resize_, UntypedStorage.size

        def resize_(storage: UntypedStorage, size: int) -> Any:
            if storage.resizable():
                resize(storage, size)
            else:  # it is larger than this machine's memory, and keeps its address space
                self._note(storage).is_emptied = not size
            self._note(storage).kind = Kind.EXCHANGE
            return storage

        def size(storage: UntypedStorage) -> Any:
            return size_of(storage) if storage.resizable() else self._note(storage).size

        UntypedStorage.resize_, UntypedStorage.size = resize_, size  # type: ignore[assignment, method-assign]

    def _note(self, storage: UntypedStorage) -> Allocation:
        allocation = self._alive.get(id(storage))
        if allocation is None:
            allocation = self._alive[id(storage)] = Allocation(storage, self._release)
            allocation.key, allocation.size, allocation.kind = id(storage), 0, self.kind
            allocation.known, allocation.written, allocation.is_emptied = True, False, False
        if change := (0 if allocation.is_emptied else storage.nbytes()) - allocation.size:
            allocation.size += change
            self._events.append((allocation, change))
        return allocation

    def _release(self, allocation: Any) -> None:
        del self._alive[allocation.key]
        self._events.append((allocation, -allocation.size))
