"""Checks a caller's blocks, and spreads what it says about them to one value for each."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from harness_plugins.gather_buffer.blocks import Blocks

Label = Tensor | Sequence[float] | float
ALL = slice(None)
"""The index that marks every block."""


def buffer_number(blocks: Blocks, name: str) -> int:
    if name not in blocks.names:
        raise ValueError(f"the gather buffer has no buffer {name!r}; use one of {blocks.names}")
    return blocks.names.index(name)


def leading_axes(blocks: Blocks, name: str, tensor: Tensor) -> tuple[int, ...]:
    """The axes of `tensor` that count its blocks."""
    shape = tuple(tensor.shape)
    cut = len(shape) - len(blocks.shape)
    if cut < 0 or shape[cut:] != blocks.shape:
        raise ValueError(
            f"the buffer {name!r} holds blocks of the shape {blocks.shape}, but got a tensor of the shape {shape}; "
            "its last axes must be one block, so bring all samples to one size"
        )
    return shape[:cut]


def common_axes(blocks: Blocks, tensors: Mapping[str, Tensor]) -> tuple[int, ...]:
    """The axes that count the entries in `tensors`, which are by buffer."""
    axes = {}
    for name, tensor in tensors.items():
        buffer_number(blocks, name)
        axes[name] = leading_axes(blocks, name, tensor)
    if len(axes) < len(blocks.names) or len(set(axes.values())) > 1:
        raise ValueError(f"an entry has one block for each of {blocks.names}, but the blocks come as {axes}")
    return axes[blocks.names[0]]


def spread(name: str, label: Label, axes: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
    """`label` for each block, flat. One axis stands for the samples, the first; in `positions`, for the last."""
    if 0 in axes:  # as a list, an empty tensor loses its shape
        return np.empty(0, dtype)
    values = np.array(label.tolist() if isinstance(label, Tensor) else label, dtype)
    if values.shape == axes:
        return values.ravel()
    result = np.empty(axes, dtype)
    # NumPy broadcasts along the last axis, so values that run along the first are written to the transpose.
    target = result.T if values.ndim == 1 and name != "positions" else result
    try:
        target[...] = values
    except ValueError:
        raise ValueError(
            f"`{name}` has the shape {values.shape}, but the blocks come as {axes}; give one value, "
            f"one for each {'position' if name == 'positions' else 'sample'} or one for each block"
        ) from None
    return result.ravel()


def marked(name: str, label: Label, axes: tuple[int, ...]) -> NDArray[np.intp] | slice:
    """An index of the blocks for which `label` is true."""
    if label is True:
        return ALL
    (index,) = spread(name, label, axes, np.bool_).nonzero()
    return ALL if len(index) == math.prod(axes) else index


def check_timesteps(timesteps: NDArray[np.float64], blocks: Blocks) -> None:
    if len(timesteps) == 0:
        return
    low, high = timesteps.item(timesteps.argmin()), timesteps.item(timesteps.argmax())  # quicker than `min` and `max`
    if not 0 <= low <= high <= blocks.timesteps:
        raise ValueError(
            f"the gather buffer takes timesteps from 0 to {blocks.timesteps:g}, but got some from {low:g} "
            f"to {high:g}; set `timesteps` in its `Blocks` to the end of your range"
        )


def check_positions(positions: NDArray[np.int64], held: frozenset[int]) -> None:
    if outside := set(positions.tolist()) - held:
        raise ValueError(
            f"this rank opened the gather buffer for the positions {sorted(held)}, but used {sorted(outside)}; "
            "count positions over the whole sample, and set `positions` in its `Blocks` and `held` to match"
        )
