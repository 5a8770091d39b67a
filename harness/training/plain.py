"""One attribute's value: noticing that it has changed, storing it as plain data, and putting it back."""

import copy
import random
import time
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from harness.compat import modules
from harness.training import tensors
from harness.training.fingerprints import dense, fingerprints, has_values
from harness.training.seeding import GENERATORS

SCALARS = (type(None), bool, int, float, str, bytes)
Stored = tuple[Literal["new", "same", "generator", "clock"], Any]
"""`same` is for an object that was changed in place, and that others may hold too. `clock` has a timestamp's age."""

_MOST_BYTES = 2**26
"""Of one attribute. Anything larger is data or a cache rather than state."""
_BYTES_AN_ITEM, _MARKED_ITEMS, _MARKED_ELEMENTS, _DEEPEST = 64, 256, 4096, 5
_SEQUENCES, _MAPPINGS = (list, tuple, set, deque), (dict, OrderedDict, Counter, defaultdict)
_ON_DEVICE = "a tensor on the device"
_IMPORTED_AT = time.time()
_restored_timestamps: set[float] = set()


@dataclass(frozen=True, eq=False)
class Same:
    """The mark of an object that is known only by its identity."""

    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        """Alike in every process."""
        return type(self.value).__name__


def mark(value: Any, depth: int = _DEEPEST) -> Hashable:
    """Something small that changes when `value` does. Of a long list or a large tensor it takes a sample."""
    if isinstance(value, (*SCALARS, np.generic, PurePath, modules.Structure)):
        return repr(value)  # which tells 1 from True, and takes NaN for equal to itself
    if isinstance(value, np.ndarray) and _is_small_array(value):
        return value.shape, value.dtype, zlib.crc32(value.tobytes())
    if isinstance(value, Tensor) and _is_readable(value):
        part = dense(value)
        if part.nbytes > _MOST_BYTES:
            part = part.view(-1)[:: part.numel() // _MARKED_ELEMENTS] if part.is_contiguous() else part[:0]
        return tuple(value.shape), value.dtype, fingerprints({"": part})[""]
    if type(value) in (*_SEQUENCES, *_MAPPINGS) and depth:
        step = len(value) // _MARKED_ITEMS + 1
        items = value.items() if isinstance(value, dict) else value
        sample = items[::step] if isinstance(items, list | tuple) else islice(items, _MARKED_ITEMS)
        return len(value), *(
            Same(each) if isinstance(each, Tensor) and step > 1 else mark(each, depth - 1) for each in sample
        )
    return Same(value)


def is_measured(value: Any) -> bool:
    """Whether it is or holds floats or tensors, rather than just flags, counts and names."""
    found: list[Any] = []
    tensors.replace(
        value, lambda _, each: found.append(each), lambda each: isinstance(each, float | Tensor | np.ndarray)
    )
    return any(type(each) is not nn.Parameter for each in found)


def is_timestamp(value: Any) -> bool:
    """Whether `time.time()` has given it to this process, or to one that this has resumed."""
    return type(value) is float and (_IMPORTED_AT <= value <= time.time() or value in _restored_timestamps)


def _is_readable(value: Tensor) -> bool:
    """Whether a tensor's values can be read. A view of a parameter that FSDP2 has freed has no memory."""
    if type(value) not in (Tensor, nn.Parameter) and type(tensors.local(value)) is not Tensor:
        return False
    if not has_values(value) or value.layout != torch.strided:
        return False
    return not dense(value).numel() or dense(value).untyped_storage().nbytes() > 0


def _is_small_array(value: Tensor | np.ndarray[Any, Any]) -> bool:
    if isinstance(value, Tensor):
        return type(value) is Tensor and _is_readable(value) and value.nbytes <= _MOST_BYTES
    return type(value) is np.ndarray and not value.dtype.hasobject and value.nbytes <= _MOST_BYTES


class _NotPlain(Exception):
    """A value that a checkpoint cannot hold, or that is too large."""


def encode(value: Any, *, in_place: bool = False) -> Stored | None:
    """A copy on the host that loads without unpickling any class."""
    if isinstance(value, GENERATORS):
        return None if isinstance(value, random.SystemRandom) else ("generator", _generator_state(value))
    if is_timestamp(value):
        return "clock", time.time() - value
    room = _MOST_BYTES

    def plain(each: Any, depth: int) -> Any:
        nonlocal room
        is_array = isinstance(each, Tensor | np.ndarray) and _is_small_array(each)
        room -= each.nbytes if is_array else _BYTES_AN_ITEM
        if room < 0:
            raise _NotPlain
        if isinstance(each, Tensor) and is_array:
            copied = each.detach().to("cpu", copy=True)
            return copied if each.is_cpu else (_ON_DEVICE, copied)
        if is_array or type(each) in SCALARS or isinstance(each, np.number | np.bool_ | PurePath | torch.Size):
            return copy.copy(each)
        # A deque or a defaultdict gets its class back from the attribute, so it cannot lie deeper.
        if type(each) in (deque, defaultdict) and depth < _DEEPEST:
            raise _NotPlain
        if type(each) in _MAPPINGS and depth:
            kind = dict if isinstance(each, defaultdict) else type(each)
            return kind({plain(key, depth - 1): plain(part, depth - 1) for key, part in each.items()})
        if type(each) in _SEQUENCES and depth:
            return (list if isinstance(each, deque) else type(each))(plain(part, depth - 1) for part in each)
        raise _NotPlain

    try:
        return "same" if in_place else "new", plain(value, _DEEPEST)
    except _NotPlain:
        return None


def decode(stored: Stored, current: Any, device: torch.device) -> Any:
    """The value for an attribute that holds `current`. That is `current` itself if it could take the contents."""
    kind, value = stored
    if kind == "generator":
        return _restored_generator(current, value[0], value[1], device)
    if kind == "clock":  # the time for which the run was stopped does not count
        timestamp = time.time() - value
        _restored_timestamps.add(timestamp)
        return timestamp
    value = copy.deepcopy(value)  # a resume puts the same values in place more than once
    value = tensors.replace(value, lambda _, each: each[1].to(device), _is_on_device)
    if isinstance(current, deque) and isinstance(value, list):
        value = deque(value, current.maxlen)
    if isinstance(current, defaultdict) and isinstance(value, dict):
        value = defaultdict(current.default_factory, value)
    return current if kind == "same" and _overwrite(current, value) else value


def _is_on_device(value: Any) -> bool:
    return type(value) is tuple and len(value) == 2 and isinstance(value[0], str) and value[0] == _ON_DEVICE


def _overwrite(current: Any, value: Any) -> bool:
    """Put the contents of `value` into `current` in place, and return whether that was possible."""
    if type(current) is not type(value):
        return False
    if isinstance(current, Tensor | np.ndarray):
        if (current.shape, current.dtype) != (value.shape, value.dtype):
            return False
        (current.detach() if isinstance(current, Tensor) else current)[...] = value
    elif isinstance(current, list | deque):
        current.clear()
        current.extend(value)
    elif isinstance(current, dict | set):
        current.clear()
        current.update(value)
    else:
        return False
    return True


def _generator_state(generator: Any) -> tuple[str, Any]:
    if isinstance(generator, torch.Generator):
        return generator.device.type, generator.get_state()
    if isinstance(generator, np.random.Generator):
        return "numpy", generator.bit_generator.state
    if isinstance(generator, random.Random):
        return "python", generator.getstate()
    return "legacy numpy", generator.get_state()


def _restored_generator(current: Any, kind: str, state: Any, device: torch.device) -> Any:
    """`current` with the saved state, or a new generator if the user's code makes it only on first use."""
    made: Any = current if isinstance(current, GENERATORS) else None
    if kind == "numpy":
        made = made or np.random.Generator(getattr(np.random, state["bit_generator"])())
        made.bit_generator.state = state
    elif kind == "python":
        made = made or random.Random()
        made.setstate(state)
    elif kind == "legacy numpy":
        made = made or np.random.RandomState()
        made.set_state(state)
    elif kind in ("cpu", device.type):
        made = made or torch.Generator("cpu" if kind == "cpu" else device)
        made.set_state(state)
    return made
