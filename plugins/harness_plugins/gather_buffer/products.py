"""Dot products of one block with many, at close to the speed at which memory can be read."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_PAIRS = 1 << 15
"""So many pairs of elements are widened at a time, which keeps them in the cache."""
_HALF, _UPPER_HALF = np.uint32(16), np.uint32(0xFFFF0000)


def dot_products(block: Tensor, others: Sequence[Tensor]) -> list[float]:
    """For flat blocks on the CPU. Each is summed in at least float32, and may then be rounded to the blocks' dtype."""
    # Beyond AVX2, torch hands bfloat16 to oneDNN, whose dot product takes 30 times as long as torch's own. The switch
    # that turns oneDNN off is not used, because it would change what the process's other threads compute.
    if block.dtype == torch.bfloat16 and torch.backends.cpu.get_cpu_capability() != "AVX2":
        return _in_float32(block, others)
    return [float(torch.dot(block, other)) for other in others]


def _in_float32(block: Tensor, others: Sequence[Tensor]) -> list[float]:
    """A bfloat16 is the upper half of a float32, so a mask and a shift widen a pair of them faster than a cast does."""
    totals = [float(block[-1]) * float(other[-1]) if len(block) % 2 else 0.0 for other in others]
    own, theirs = _pairs(block), [_pairs(other) for other in others]
    # Unlike NumPy's memory, torch's is aligned to cache lines, which saves a fifth of the time.
    scratch = torch.empty(3, _PAIRS, dtype=torch.float32, device="cpu").numpy()
    with np.errstate(all="ignore"):  # the caller sees an overflow in the result
        for start in range(0, len(own), _PAIRS):
            part = slice(start, start + _PAIRS)
            upper, lower, widened = scratch[:, : len(own[part])]
            bits = widened.view(np.uint32)
            np.bitwise_and(own[part], _UPPER_HALF, out=upper.view(np.uint32))
            np.left_shift(own[part], _HALF, out=lower.view(np.uint32))
            for index, other in enumerate(theirs):
                pairs = other[part]
                np.bitwise_and(pairs, _UPPER_HALF, out=bits)
                totals[index] += float(widened.dot(upper))
                np.left_shift(pairs, _HALF, out=bits)
                totals[index] += float(widened.dot(lower))
    return totals


def _pairs(block: Tensor) -> NDArray[np.uint32]:
    """The bits of each two elements, without the last of an odd number."""
    return block.view(torch.int16).numpy()[: len(block) // 2 * 2].view(np.uint32)
