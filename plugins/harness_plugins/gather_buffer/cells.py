"""Which slot holds what. Ranks that share a slab keep equal copies of this."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from harness_plugins.gather_buffer.blocks import Blocks
from harness_plugins.gather_buffer.settings import Settings

LABELS = np.dtype([("step", "i8"), ("place", "i8"), ("position", "i8"), ("timestep", "f8"), ("buffer", "i8")])
"""What is known of a stored block. In this order, the fields sort blocks by age, the same way on every layout."""
RECORD = np.dtype([*LABELS.descr, ("cell", "i8"), ("slot", "i8"), ("victim", "i8")])
"""`victim` is the index of the block that this one replaces if it arrives at a full cell."""
Records = NDArray[np.void]
NO_SLOT = -1


def by_age(records: Records) -> NDArray[np.intp]:
    return np.lexsort([records[name] for name in reversed(LABELS.names or ())])


class Slots:
    """Hands out free slots to one of `size` writers of a slab, which need not talk until they `settle`."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._free: list[int] = []
        self._end = 0
        self._taken = 0

    def take(self, count: int) -> list[int]:
        """Every `size`-th of the free slots, and after those of the ones never used."""
        start = self._rank + self._taken * self._size
        self._taken += count
        stop = start + count * self._size
        reused, fresh = self._free[start : stop : self._size], self._end - len(self._free)
        return [*reused, *range(fresh + start + len(reused) * self._size, fresh + stop, self._size)]

    def settle(self, taken: Sequence[int], released: Sequence[int]) -> None:
        """Note the slots that all writers have taken, and those, old or new, that are not needed any more."""
        end = max(self._end, max(taken, default=-1) + 1)
        unused = {*self._free, *range(self._end, end)}.difference(taken)
        self._free, self._end, self._taken = sorted(unused.union(released)), end, 0


class Cells:
    """The index in which `Contents` files its blocks, and from which `Store` picks its draws.

    A cell is one timestep bucket of one buffer, at one position if the store is keyed by position. It lists its
    slots, oldest first. Cells are numbered by buffer, then position, then bucket.
    """

    def __init__(self, settings: Settings, blocks: Blocks) -> None:
        self.capacity = settings.cell_capacity(blocks.positions)
        self._buckets = settings.buckets
        self._timesteps = blocks.timesteps
        self._by_position = settings.by_position
        self._per_buffer = settings.buckets * (blocks.positions if settings.by_position else 1)
        self._cells = [array("i") for _ in range(self._per_buffer * len(blocks.names))]

    def slots(self, buffer: int) -> NDArray[np.int32]:
        return np.concatenate(self._cells[buffer * self._per_buffer : (buffer + 1) * self._per_buffer])

    def numbers(
        self, buffers: NDArray[np.int64] | int, positions: NDArray[np.int64], timesteps: NDArray[np.float64]
    ) -> NDArray[np.int64]:
        """The number of the cell for each block. The last bucket includes its upper end."""
        buckets = np.minimum(timesteps * self._buckets / self._timesteps, self._buckets - 1).astype(np.int64)
        within = buckets + positions * self._buckets if self._by_position else buckets
        return within + buffers * self._per_buffer

    def insert(self, records: Records) -> list[int]:
        """File `records` in their cells, and return the slots of the blocks that they evicted."""
        freed = []
        columns = records["cell"].tolist(), records["slot"].tolist(), records["victim"].tolist()
        for number, slot, victim in zip(*columns, strict=True):
            cell = self._cells[number]
            if len(cell) == self.capacity:
                freed.append(cell.pop(victim))
            cell.append(slot)
        return freed

    def aim(self, records: Records, nearest: Callable[[int, Sequence[int]], int]) -> list[int]:
        """For each record, its nearest block for a victim, given that those before it are inserted first."""
        cells = {number: self._cells[number].tolist() for number in records["cell"].tolist()}
        victims = []
        for number, slot in records[["cell", "slot"]].tolist():
            cell, victim = cells[number], 0
            if len(cell) == self.capacity:
                victim = nearest(slot, cell)
                del cell[victim]
            cell.append(slot)
            victims.append(victim)
        return victims

    def pick(
        self, buffer: int, positions: NDArray[np.int64], timesteps: NDArray[np.float64], chances: Sequence[float]
    ) -> list[int]:
        """A slot from each of these cells, given `chances` that are uniform in [0, 1); `NO_SLOT` from an empty one."""
        cells = [self._cells[number] for number in self.numbers(buffer, positions, timesteps).tolist()]
        return [cell[int(u * len(cell))] if cell else NO_SLOT for cell, u in zip(cells, chances, strict=True)]

    def pick_anywhere(self, buffer: int, positions: NDArray[np.int64], chances: Sequence[float]) -> list[int]:
        """Like `pick`, over all buckets, with each block as likely as any other."""
        firsts = self.numbers(buffer, positions, np.zeros(len(positions))).tolist()
        counts = {
            first: [0, *accumulate(map(len, self._cells[first : first + self._buckets]))] for first in set(firsts)
        }
        slots = []
        for first, chance in zip(firsts, chances, strict=True):
            before = counts[first]
            index = int(chance * before[-1])
            bucket = bisect_right(before, index) - 1
            slots.append(self._cells[first + bucket][index - before[bucket]] if before[-1] else NO_SLOT)
        return slots
