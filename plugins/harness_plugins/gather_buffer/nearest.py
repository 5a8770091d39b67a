"""Finds the stored block that is closest to another."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from harness_plugins.gather_buffer.products import dot_product
from harness_plugins.gather_buffer.slab import BATCH, LARGE, Slab

_SUMMING_ERROR = 1e-4
"""Generous for a float32 sum of millions of products, relative to the sum of their sizes."""


class Search:
    """Finds the block that a new one evicts under `replacement: nearest`. `Contents` calls it when it commits.

    Distances in bfloat16 are too coarse to rank large blocks, and in float32 they are slow. So one quick pass
    bounds each distance by |a|^2 + |b|^2 - 2ab, from remembered norms and a product that needs no copy, and
    only the blocks whose bounds overlap the best one's are measured exactly. All distances are squared.
    """

    def __init__(self, slab: Slab) -> None:
        self._slab = slab
        self._exact = torch.promote_types(slab.dtype, torch.float32)
        self._squares: dict[int, float] = {}

    def nearest(self, slot: int, others: Sequence[int]) -> int:
        """The index in `others` of the block that is closest to the one in `slot`; the first of equals."""
        block = self._slab.block(slot)
        if self._slab.numel < LARGE:
            return int(self._small_distances(block, others).argmin())
        bounds = [self._bounds(block, slot, other) for other in others]
        best = min(upper for _, upper in bounds)
        candidates = [index for index, (lower, _) in enumerate(bounds) if lower <= best]
        if len(candidates) == 1:
            return candidates[0]
        return min(candidates, key=lambda index: self._large_distance(block, others[index]))

    def forget(self, slots: Iterable[int]) -> None:
        """These slots are about to be written again."""
        if self._squares:
            for slot in slots:
                self._squares.pop(slot, None)

    def _bounds(self, block: Tensor, slot: int, other: int) -> tuple[float, float]:
        squares = self._square(slot) + self._square(other)
        product = dot_product(block, self._slab.block(other))
        error = _SUMMING_ERROR * squares + 2 * torch.finfo(self._exact).tiny
        if not math.isfinite(error + product):
            return -math.inf, math.inf
        return squares - 2 * product - error, squares - 2 * product + error

    def _square(self, slot: int) -> float:
        if slot not in self._squares:
            block = self._slab.block(slot)
            self._squares[slot] = dot_product(block, block)
        return self._squares[slot]

    def _large_distance(self, block: Tensor, slot: int) -> float:
        pairs = zip(self._slab.block(slot).split(BATCH), block.split(BATCH), strict=True)
        return sum(float(other.to(self._exact, copy=True).sub_(own).square_().sum()) for other, own in pairs)

    def _small_distances(self, block: Tensor, slots: Sequence[int]) -> Tensor:
        block, step = block.to(self._exact), BATCH // self._slab.numel
        batches = (self._slab.read(slots[start : start + step]) for start in range(0, len(slots), step))
        return torch.cat([batch.to(self._exact).sub_(block).square_().sum(1) for batch in batches])
