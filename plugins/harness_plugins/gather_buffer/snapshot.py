"""Writing a store's blocks as they were at one step, while training goes on and without a copy of them."""

import os
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from harness_plugins.gather_buffer.slab import Slab

_RUN_BYTES = 1 << 22
"""How much one system call writes. Evicted blocks wait for the call that is under way, so it should be brief."""
_RUN_SLOTS = 512
"""The system takes 1,024 pieces a call, and an int8 slot has two."""


class Snapshot:
    """Slots that are to become the rows of a file. They must stay as they are until they have been written.

    The checkpoint's thread calls `write` or `drop`. Meanwhile `Contents` goes on evicting blocks: it has their slots
    written out of turn with `hurry`, and calls `secure` before it fills them again.
    """

    def __init__(self, slab: Slab, slots: NDArray[np.int32], path: Path) -> None:
        path.write_bytes(b"")
        self.is_over = False
        """Whether no slot is going to be read any more."""
        self._slab, self._slots, self._path = slab, slots.tolist(), path
        self._unwritten = {slot: row for row, slot in enumerate(self._slots)}
        self._urgent: deque[int] = deque()
        self._is_writing = False
        self._error: OSError | None = None
        self._progress = threading.Condition()

    def hurry(self, slots: Sequence[int]) -> None:
        self._urgent.extend(slots)

    def secure(self, slots: Sequence[int]) -> None:
        """Return once `slots`, which were given to `hurry`, may be overwritten."""
        with self._progress:
            if self._is_writing:
                self._progress.wait_for(lambda: self.is_over or self._unwritten.keys().isdisjoint(slots))
            elif not self.is_over:
                # There is nobody to wait for: a checkpoint that is held in reserve may never be written.
                try:
                    self._write_urgent()
                except OSError as error:  # `write` raises it, where the checkpoint's other failures are explained
                    self._error, self.is_over = error, True

    def write(self) -> None:
        with self._progress:
            self._is_writing = True
        try:
            if self._error is not None:
                raise self._error
            length = min(max(_RUN_BYTES // self._slab.slot_bytes, 1), _RUN_SLOTS)
            with self._path.open("r+b", buffering=0) as file:
                for start in range(0, len(self._slots), length):
                    self._write_urgent()
                    self._write_slots(file.fileno(), self._slots[start : start + length])
        finally:
            self.drop()

    def drop(self) -> None:
        with self._progress:
            self.is_over = True
            self._progress.notify_all()

    def _write_urgent(self) -> None:
        if self._urgent:
            with self._path.open("r+b", buffering=0) as file:
                while self._urgent:
                    self._write_slots(file.fileno(), [self._urgent.popleft()])

    def _write_slots(self, descriptor: int, slots: Sequence[int]) -> None:
        """Write those of `slots` that are still to be written. The others may hold newer blocks by now."""
        rows = [self._unwritten[slot] for slot in slots if slot in self._unwritten]
        if not rows:
            return
        for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1):
            pieces = [piece.cast("B") for row in run.tolist() for piece in self._slab.raw(self._slots[row])]
            _write_at(descriptor, pieces, int(run[0]) * self._slab.slot_bytes)
        with self._progress:
            for row in rows:
                del self._unwritten[self._slots[row]]
            self._progress.notify_all()


def _write_at(descriptor: int, pieces: Sequence[memoryview], offset: int) -> None:
    """One call for all pieces, since after each call a thread has to win the interpreter's lock back from training."""
    left = deque(pieces)
    while left:
        written = os.pwritev(descriptor, left, offset)
        offset += written
        while left and written >= len(left[0]):
            written -= len(left.popleft())
        if written:
            left[0] = left[0][written:]
