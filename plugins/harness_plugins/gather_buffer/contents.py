"""What a store holds, and the two phases in which it changes.

A new block is written at once to a free slot, where no draw can find it. `commit` then only edits the cells' lists. So
each block is copied once, and ranks that share the slab never write a slot that another one reads.

While a checkpoint is being written, the slots of evicted blocks are freed one commit late. That gives its thread a
step's time to write them, for one step's entries in memory.
"""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from harness import Group
from harness_plugins.gather_buffer.blocks import Blocks
from harness_plugins.gather_buffer.cells import RECORD, Cells, Records, Slots, by_age
from harness_plugins.gather_buffer.chance import uniform
from harness_plugins.gather_buffer.entries import Entries
from harness_plugins.gather_buffer.nearest import Search
from harness_plugins.gather_buffer.settings import Settings
from harness_plugins.gather_buffer.slab import slab_type
from harness_plugins.gather_buffer.snapshot import Snapshot
from harness_plugins.gather_buffer.staging import Staging

log = logging.getLogger(__name__)

_SPARE_SLOTS, _SPARE_BYTES = 1 << 20, 1 << 36
"""Address space, not memory, for blocks that wait for the optimizer: up to these, and as much as the store itself."""


class Contents:
    """The blocks behind a `Store`, with the index that finds them. `Store` adds and draws; `checkpoint` saves and
    loads.

    Making one is a collective over `sharers`, the ranks that hold it together; `None` stands for this rank alone.
    """

    def __init__(
        self, settings: Settings, blocks: Blocks, held: Collection[int], seed: int, sharers: Group | None
    ) -> None:
        self.settings = settings
        self.blocks = blocks
        self.held = frozenset(held)
        """The positions that are stored here, if the store is keyed by position."""
        self.sharers = sharers
        self.rank, self.size = (0, 1) if sharers is None else (sharers.rank or 0, sharers.size)
        self.cells = Cells(settings, blocks)
        self.capacity = settings.buckets * self.cells.capacity * (len(self.held) if settings.by_position else 1)
        """How many entries fit."""
        self.non_finite = 0
        full = self.capacity * len(blocks.names)
        kind = slab_type(settings.storage)
        spare = max(full, min(_SPARE_SLOTS, _SPARE_BYTES // kind.bytes_for(blocks)))
        self.slab = kind(blocks, full + spare, sharers)
        self.records: Records = np.zeros(full + spare, RECORD)
        """By slot."""
        self.staging = Staging()
        self._download: tuple[Entries, int, Callable[[], dict[str, Tensor]]] | None = None
        self.seed = seed
        self._search = Search(self.slab)
        self._slots = Slots(self.rank, self.size)
        self._waiting: list[Records] = []
        self._spoiled: list[int] = []
        self.snapshot: Snapshot | None = None
        """This rank's part of the checkpoint that is being written."""
        self._held_back: list[int] = []

    def take(self, count: int) -> list[int]:
        """Free slots, which the caller fills and hands to `queue`."""
        slots = self._slots.take(count)
        if slots and slots[-1] >= self.slab.slots:
            raise RuntimeError(
                "more entries wait for an optimizer step than the gather buffer has room for; "
                "add to it in `training_step` only, or call `Store.advance` where there is no Trainer"
            )
        return slots

    def queue(self, records: Records) -> None:
        self._waiting.append(records)

    def add(self, entries: Entries, step: int) -> None:
        """Copy `entries` into free slots; from a CUDA device, start to, and finish at the next `add` or `commit`."""
        self._finish_download()
        if len(entries) == 0:
            return
        if all(part.is_cuda for part in entries.blocks.values()):
            self._download = replace(entries, blocks={}), step, self.staging.download(entries.blocks)
        else:
            self._write(entries, step, entries.blocks)

    def _finish_download(self) -> None:
        if self._download is not None:
            (entries, step, wait), self._download = self._download, None
            self._write(entries, step, wait())

    def _write(self, entries: Entries, step: int, blocks: Mapping[str, Tensor]) -> None:
        """An entry that is not finite in one buffer goes into none."""
        places, positions, timesteps = entries.places.numpy(), entries.positions.numpy(), entries.timesteps.numpy()
        count, names = len(places), self.blocks.names
        buffers = np.arange(len(names))[:, None]
        records = np.zeros((len(names), count), RECORD)
        records["step"], records["place"], records["position"] = step, places, positions
        records["timestep"], records["buffer"] = timesteps, buffers
        records["cell"] = self.cells.numbers(buffers, positions, timesteps)
        if self.settings.replacement == "random":
            records["victim"] = uniform((self.seed, "replace", step), places, positions)[0] * self.cells.capacity
        spoiled: set[int] = set()
        for buffer, name in enumerate(names):
            records["slot"][buffer] = slots = self.take(count)
            spoiled.update(self.slab.write(slots, blocks[name].cpu()))
        if spoiled:
            self._spoiled += records["slot"][:, list(spoiled)].flatten().tolist()
            records = np.delete(records, list(spoiled), axis=1)
        self.queue(records.ravel())

    def commit(self) -> None:
        """Make the waiting records drawable. A collective over the sharers."""
        self._finish_download()
        waiting, spoiled, self._waiting, self._spoiled = self._waiting, self._spoiled, [], []
        is_saving = self._secure_held_back()
        if self.sharers is not None:
            # Once this returns, every sharer has finished its writes, and its reads of the slots about to be freed.
            parts = self.sharers.all_gather_object((waiting, spoiled, is_saving))
            all_waiting, all_spoiled, all_saving = zip(*parts, strict=True)
            waiting, spoiled, is_saving = list(chain(*all_waiting)), list(chain(*all_spoiled)), any(all_saving)
        if not waiting:
            return
        records = waiting[0] if len(waiting) == 1 else np.concatenate(waiting)
        records = records.take(by_age(records))
        if self.settings.replacement == "nearest":
            records["victim"] = self._nearest_victims(records)
        evicted = self.cells.insert(records)
        self.records.put(records["slot"], records)
        self._search.forget(evicted)
        if is_saving:
            freed, self._held_back = self._held_back, evicted
        else:
            freed, self._held_back = self._held_back + evicted, []
        if self.snapshot is not None:
            self.snapshot.hurry(evicted)
        self._slots.settle(records["slot"].tolist() + spoiled, freed + spoiled)
        if spoiled:
            self._count_non_finite(len(spoiled) // len(self.blocks.names))

    def _secure_held_back(self) -> bool:
        """See that this rank's checkpoint is done with the slots held back. Returns whether it still needs others."""
        if self.snapshot is not None:
            self.snapshot.secure(self._held_back)
            if self.snapshot.is_over:
                self.snapshot = None
        return self.snapshot is not None

    def _nearest_victims(self, records: Records) -> NDArray[np.int64]:
        """The sharers divide the cells among them, always alike, so that each remembers the norms that it needs."""
        own, victims = records["cell"] % self.size == self.rank, np.zeros(len(records), np.int64)
        victims[own] = self.cells.aim(records[own], self._search.nearest)
        if self.sharers is not None:
            victims[:] = np.sum(self.sharers.all_gather_object(victims), axis=0)
        return victims

    def _count_non_finite(self, count: int) -> None:
        before, self.non_finite = self.non_finite, self.non_finite + count
        # Warn at the first entry and then at each power of ten, so that a diverging run does not flood its log.
        if before == 0 or len(str(before)) < len(str(self.non_finite)):
            log.warning(
                "the gather buffer has left out %d non-finite entries so far; the model may be diverging",
                self.non_finite,
            )
