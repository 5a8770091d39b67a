"""Dot products of large blocks, summed in at least float32 at close to the speed at which memory can be read."""

import torch
from torch import Tensor

_ROW = 4096
"""So many products are added up at a time, which keeps the rounding error of their sum small."""


def dot_product(first: Tensor, second: Tensor) -> float:
    """For flat blocks on the CPU, of at least `_ROW` elements."""
    # With AVX-512, `torch.dot` hands bfloat16 to oneDNN, which takes 25 times as long as torch's own kernel. The
    # switch that turns oneDNN off would change what the process's other threads compute, and a cast costs more than the
    # product. But the gradient of a group norm's weight, for a mean of 0 and a deviation of 1, is each row's product.
    rows, rest = divmod(len(first), _ROW)
    left, right = (each[: rows * _ROW].view(1, rows, _ROW) for each in (first, second))
    exact = torch.promote_types(first.dtype, torch.float32)
    weight = torch.ones(rows, dtype=exact, device="cpu")
    mean, inverse_deviation = weight.new_zeros(1, 1), weight.new_ones(1, 1)
    _, products, _ = torch.ops.aten.native_group_norm_backward(
        left, right, mean, inverse_deviation, weight, 1, rows, _ROW, 1, [False, True, False]
    )
    total = float(products.sum())
    if rest:
        total += float((first[-rest:].to(exact) * second[-rest:]).sum())
    return total
