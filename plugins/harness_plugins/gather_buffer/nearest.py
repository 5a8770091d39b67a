"""Finds the stored block that is closest to another."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from harness_plugins.gather_buffer.products import dot_products
from harness_plugins.gather_buffer.slab import BATCH, LARGE, Slab

_SUMMING_ERROR = 1e-4
"""Generous for a float32 sum of millions of products, relative to the sum of their sizes."""
_TOGETHER = 16
"""How many blocks are multiplied in one call. It is a limit because those of an int8 store are copies."""


class Search:
    """Finds the block that a new one evicts under `replacement: nearest`. `Contents` calls it when it commits.

    Distances in bfloat16 are too coarse to rank large blocks, and in float32 they are slow. So one quick pass
    bounds each distance by |a|^2 + |b|^2 - 2ab, from remembered norms and a product that may be as coarse as the
    blocks' own dtype, and only the blocks whose bounds overlap the best one's are measured exactly. All distances are
    squared.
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
        products = []
        for start in range(0, len(others), _TOGETHER):
            products += dot_products(block, [self._slab.block(other) for other in others[start : start + _TOGETHER]])
        bounds = [self._bounds(slot, other, product) for other, product in zip(others, products, strict=True)]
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

    def _bounds(self, slot: int, other: int, product: float) -> tuple[float, float]:
        squares = self._square(slot) + self._square(other)
        limits = torch.finfo(self._slab.dtype)
        error = 2 * (limits.eps * abs(product) + limits.tiny) + _SUMMING_ERROR * squares
        if not math.isfinite(error):
            return -math.inf, math.inf
        return squares - 2 * product - error, squares - 2 * product + error

    def _square(self, slot: int) -> float:
        if slot not in self._squares:
            chunks = self._slab.block(slot).split(BATCH)
            self._squares[slot] = sum(float(self._widened(chunk).square_().sum()) for chunk in chunks)
        return self._squares[slot]

    def _large_distance(self, block: Tensor, slot: int) -> float:
        pairs = zip(self._slab.block(slot).split(BATCH), block.split(BATCH), strict=True)
        return sum(float(self._widened(other).sub_(own).square_().sum()) for other, own in pairs)

    def _small_distances(self, block: Tensor, slots: Sequence[int]) -> Tensor:
        block, step = block.to(self._exact), BATCH // self._slab.numel
        batches = (self._slab.read(slots[start : start + step]) for start in range(0, len(slots), step))
        return torch.cat([batch.to(self._exact).sub_(block).square_().sum(1) for batch in batches])

    def _widened(self, chunk: Tensor) -> Tensor:
        return chunk.to(self._exact, copy=True)
