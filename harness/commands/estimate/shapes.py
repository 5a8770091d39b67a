"""What an operator would return, from torch's fake tensors.

A fake tensor takes a millisecond for some operators, and a model repeats a few thousand calls hundreds of times. So
each distinct call is worked out once.
"""

import math
import mmap
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.commands.estimate.flops import count_flops
from harness.compat import fake

_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


class _Shape(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    offset: int
    shares: int | None
    """The number of an earlier tensor of the call, input or result, whose storage it uses."""


@dataclass(frozen=True)
class Outcome:
    """The results of a call, without their values."""

    leaves: list[Any]
    structure: Any
    """How the leaves are nested; `None` for a single one."""
    resized: list[tuple[int, tuple[int, ...]]]
    """The inputs that an `out=` gives another shape, by their numbers."""
    new_bytes: int
    work: tuple[str, int]

    def build(self, inputs: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        """The results, with storages that nothing has written to, and the tensors among them."""
        for number, size in self.resized:
            inputs[number].resize_(size)
        tensors, leaves = list(inputs), []
        for leaf in self.leaves:
            if isinstance(leaf, _Shape):
                tensors.append(
                    self._new(leaf, len(tensors)) if leaf.shares is None else _view(tensors[leaf.shares], leaf)
                )
            leaves.append(tensors[-1] if isinstance(leaf, _Shape) else leaf)
        return leaves[0] if self.structure is None else fake.unflatten(leaves, self.structure), tensors[len(inputs) :]

    def _new(self, leaf: _Shape, number: int) -> Tensor:
        """Allocate a result. It may be a slice of a later one, and its storage then has room for both."""
        later = [each for each in self.leaves if isinstance(each, _Shape) and each.shares == number]
        largest = max([leaf, *later], key=lambda each: math.prod(each.size))
        return _view(_allocate(largest), leaf) if largest is not leaf else _allocate(leaf)


class Shapes:
    """Works out the outcomes of calls, and remembers them."""

    def __init__(self) -> None:
        self._mode = fake.new_fake_mode()
        self._outcomes: dict[Hashable, Outcome | None] = {}

    def outcome(self, key: Hashable, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Outcome | None:
        """What the call would return, or `None` if that depends on values. `key` is the call's `signature`."""
        key = (function, torch.get_default_dtype(), key)
        try:
            return self._outcomes[key]
        except KeyError:
            outcome = self._outcomes[key] = self._work_out(function, args, kwargs)
            return outcome

    def _work_out(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Outcome | None:
        inputs: list[Tensor] = []

        def faked(value: Any) -> Any:
            if isinstance(value, Tensor):
                inputs.append(torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cpu"))
                return inputs[-1]
            return [*map(faked, value)] if isinstance(value, list | tuple) else value

        with self._mode:
            args, kwargs = faked(args), {name: faked(value) for name, value in kwargs.items()}
            before = [each.shape for each in inputs]
            try:
                result = function(*args, **kwargs)
            except fake.NEEDS_VALUES:
                return None
        resized = [(number, tuple(each.shape)) for number, each in enumerate(inputs) if each.shape != before[number]]
        leaves, structure = fake.flatten(result)
        storages, new_bytes = [each.untyped_storage() for each in inputs], 0
        for number, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                storage = leaf.untyped_storage()
                shares = next((earlier for earlier, other in enumerate(storages) if other is storage), None)
                leaves[number] = _Shape(
                    tuple(leaf.shape), leaf.stride(), leaf.dtype, int(leaf.storage_offset()), shares
                )
                new_bytes += storage.nbytes() if shares is None else 0
                storages.append(storage)
        work = count_flops(function, fake.describe(function).name, args, kwargs, result)
        return Outcome(leaves, None if isinstance(result, Tensor) else structure, resized, new_bytes, work)


def signature(values: Sequence[Any], tensors: list[Tensor]) -> tuple[Hashable, ...]:
    """All of `values` that an outcome can depend on. The tensors among them are appended to `tensors`."""
    parts: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            parts.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, list | tuple):
            parts.append(signature(value, tensors))
        elif not isinstance(value, torch.Generator | torch.ScriptObject):
            parts.append((type(value), value))  # 1 and 1.0 are equal, but give results of different types
    return tuple(parts)


def _allocate(shape: _Shape) -> Tensor:
    """An empty tensor of any size. Its address space costs no memory until it is written to."""
    try:
        return torch.empty_strided(shape.size, shape.stride, dtype=shape.dtype, device="cpu")
    except RuntimeError:  # Linux refuses a block that is larger than the machine's memory, unless it is asked like this
        elements = 1 + sum((size - 1) * stride for size, stride in zip(shape.size, shape.stride, strict=True))
        space = mmap.mmap(-1, elements * shape.dtype.itemsize, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        return torch.frombuffer(space, dtype=shape.dtype).as_strided(shape.size, shape.stride)


def _view(base: Tensor, shape: _Shape) -> Tensor:
    if (base.shape, base.stride(), shape.offset) == (shape.size, shape.stride, 0):
        return base
    return base.as_strided(shape.size, shape.stride, base.storage_offset() + shape.offset)
