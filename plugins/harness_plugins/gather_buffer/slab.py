"""Numbered slots of one block each, in one piece of host memory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness import Group
from harness_plugins.gather_buffer.blocks import Blocks
from harness_plugins.gather_buffer.memory import reserve
from harness_plugins.gather_buffer.settings import Storage

LARGE = 1 << 16
"""From this many elements on, blocks are handled one by one: a call costs less than a temporary copy."""
BATCH = 1 << 17
"""Elements whose float32 copies stay in the cache."""
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MIN_RUN = 128


class Slab(ABC):
    """The memory in which `Contents` keeps its blocks, one in each numbered slot.

    Blocks come out flat, as rows (n, numel) on the CPU. Making a slab with `sharers` is a collective.
    """

    def __init__(self, blocks: Blocks, slots: int, sharers: Group | None) -> None:
        self.slots = slots
        self.slot_bytes = self.bytes_for(blocks)
        self.dtype = blocks.dtype
        self.numel = blocks.numel
        self._memory = reserve(slots * self.slot_bytes, sharers)

    @staticmethod
    @abstractmethod
    def bytes_for(blocks: Blocks) -> int:
        """The size of a slot."""

    @abstractmethod
    def write(self, slots: Sequence[int], blocks: Tensor) -> list[int]:
        """Fill `slots` from (n, ...) on the CPU. Returns the indices of non-finite blocks, whose slots hold garbage."""

    @abstractmethod
    def read(self, slots: Sequence[int], out: Tensor | None = None) -> Tensor:
        """A copy of the blocks in `slots`, in their own dtype."""

    @abstractmethod
    def block(self, slot: int) -> Tensor:
        """The block in `slot`, without a copy where that is possible."""

    @abstractmethod
    def raw(self, slot: int) -> list[memoryview]:
        """The slot's own bytes, to save them or to load into."""


class NativeSlab(Slab):
    """Keeps blocks in their own dtype.

    It copies with NumPy, which is faster than `index_select` and `index_copy_`. NumPy has no bfloat16, so it is
    given the blocks' bits as integers.
    """

    def __init__(self, blocks: Blocks, slots: int, sharers: Group | None) -> None:
        super().__init__(blocks, slots, sharers)
        size = blocks.dtype.itemsize
        self._integer, self._unsigned = _INTEGERS[size], np.dtype(f"u{size}")
        self._values = self._memory.view(blocks.dtype).view(slots, blocks.numel)
        self._bits = self._values.view(self._integer).numpy()
        self._infinity = int(torch.tensor(math.inf, dtype=blocks.dtype).view(self._integer))
        self._minus_infinity = self._infinity + (1 << (8 * size - 1))

    @staticmethod
    def bytes_for(blocks: Blocks) -> int:
        return blocks.numel * blocks.dtype.itemsize

    def write(self, slots: Sequence[int], blocks: Tensor) -> list[int]:
        rows = blocks.view(self._integer).numpy().reshape(len(slots), self.numel)
        if self.numel < LARGE and self._finite(rows):
            self._bits[slots] = rows
            return []
        spoiled = []
        for index, slot in enumerate(slots):
            if self._finite(rows[index]):
                self._bits[slot] = rows[index]
            else:
                spoiled.append(index)
        return spoiled

    def read(self, slots: Sequence[int], out: Tensor | None = None) -> Tensor:
        if out is None:
            return torch.from_numpy(self._bits.take(slots, axis=0)).view(self.dtype)
        return torch.index_select(self._values, 0, as_index(slots), out=out)

    def block(self, slot: int) -> Tensor:
        return self._values[slot]

    def raw(self, slot: int) -> list[memoryview]:
        return [self._bits[slot].data]

    def _finite(self, bits: NDArray[Any]) -> bool:
        """Infinities and NaNs have the greatest bit patterns of their sign. This is far quicker than `isfinite`."""
        return int(bits.max()) < self._infinity and int(bits.view(self._unsigned).max()) < self._minus_infinity


class Int8Slab(Slab):
    """A block has a float32 scale for each run of its last axes that holds at least 128 elements."""

    def __init__(self, blocks: Blocks, slots: int, sharers: Group | None) -> None:
        super().__init__(blocks, slots, sharers)
        self._runs = _run_count(blocks.shape)
        scales, values = self._memory.tensor_split([slots * self._runs * 4])
        self._scales = scales.view(torch.float32).view(slots, self._runs, 1)
        self._values = values.view(torch.int8).view(slots, self._runs, -1)

    @staticmethod
    def bytes_for(blocks: Blocks) -> int:
        return blocks.numel + 4 * _run_count(blocks.shape)

    def write(self, slots: Sequence[int], blocks: Tensor) -> list[int]:
        spoiled, count = [], max(1, BATCH // self.numel)
        for start in range(0, len(slots), count):
            batch = slots[start : start + count]
            runs = (
                blocks[start : start + count].detach().to(torch.float32, copy=True).reshape(len(batch), self._runs, -1)
            )
            scales = torch.maximum(runs.amax(2, keepdim=True), -runs.amin(2, keepdim=True)) / 127
            runs.div_(scales.clamp_min(torch.finfo(torch.float32).tiny)).round_()
            self._scales.numpy()[batch] = scales.numpy()
            self._values.numpy()[batch] = runs.to(torch.int8).numpy()
            finite = scales.isfinite().all((1, 2)).tolist()
            spoiled += [index for index, good in enumerate(finite, start) if not good]
        return spoiled

    def read(self, slots: Sequence[int], out: Tensor | None = None) -> Tensor:
        index = as_index(slots)
        out = torch.empty(len(slots), self.numel, dtype=self.dtype) if out is None else out
        torch.mul(self._values.index_select(0, index), self._scales[index], out=out.unflatten(1, (self._runs, -1)))
        return out

    def block(self, slot: int) -> Tensor:
        return self.read([slot])[0]

    def raw(self, slot: int) -> list[memoryview]:
        return [self._scales[slot].numpy().data, self._values[slot].numpy().data]


def slab_type(storage: Storage) -> type[Slab]:
    return Int8Slab if storage == "int8" else NativeSlab


def as_index(numbers: Sequence[int]) -> Tensor:
    """`numbers` as an index tensor. Going through NumPy is quicker than `torch.tensor`."""
    return torch.from_numpy(np.array(numbers, np.int64))


def _run_count(shape: Sequence[int]) -> int:
    """How many scales an int8 block has: the most that leave each at least `_MIN_RUN` elements of whole axes."""
    return next((math.prod(shape[:cut]) for cut in range(len(shape), 0, -1) if math.prod(shape[cut:]) >= _MIN_RUN), 1)
