"""Attributes that training has changed and that no `state_dict` holds, such as an annealed temperature.

Hooks set a layer's mode or its dropout, move a dataset's curriculum on, and collect outputs. A resume calls none of the
hooks that are past, so it would lose all that. The attributes of the user's objects are therefore marked as training
starts, and a checkpoint holds the plain values of those whose mark has changed.
"""

import copy
import random
import sys
import sysconfig
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler
from torchmetrics import Metric

from harness.compat import modules
from harness.training.fingerprints import fingerprints
from harness.training.seeding import GENERATORS

_MOST_BYTES = 2**26
"""Of one attribute. Anything larger is data or a cache rather than state."""
_BYTES_AN_ITEM, _MARKED_ITEMS, _MOST_PARTS, _DEEPEST = 64, 256, 64, 4
_SCALARS = (type(None), bool, int, float, str, bytes)
_SEQUENCES, _MAPPINGS = (list, tuple, set, deque), (dict, OrderedDict, Counter, defaultdict)
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_OF_THE_TRAINER = (
    *("accumulate_grad_batches", "gradient_clip_val", "check_val_every_n_epoch", "val_check_interval"),
    *("limit_train_batches", "limit_val_batches", "log_every_n_steps"),
)
_OF_LIGHTNING = {*vars(LightningModule()), *vars(LightningDataModule()), "forward", "log", "log_dict"} - {"training"}
_STRUCTURE = "(its layers or hooks)"
_MISSING = object()


class Changes(TypedDict):
    """What a checkpoint stores. Keys are paths such as `module.net.1.p`."""

    values: dict[str, tuple[str, Any]]
    """Each as `("host", value)`, `("device", value)` or `("generator", state)`."""
    lost: list[str]
    """Attributes that have changed too, but are no plain data."""


class _Slot(NamedTuple):
    holder: Any
    name: str
    value: Any


@dataclass(frozen=True, eq=False)
class _Same:
    """The mark of an object that is known only by its identity."""

    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class Attributes:
    """Follows the objects that `roots` returns by name, the submodules of those, and the user's own objects in them."""

    def __init__(self, roots: Callable[[], Mapping[str, object]]) -> None:
        self._roots = roots
        self._holders: dict[str, object] = {}
        self._marks: dict[str, Hashable] = {}
        self._changed: set[str] = set()
        self._loaded: set[str] = set()

    def start(self) -> None:
        """What is set by now is set again in a resumed run."""
        slots = self._slots()
        self._marks = {path: mark(slot.value) for path, slot in slots.items()}
        self._holders = {_parent(path): slot.holder for path, slot in slots.items()}

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around the user's own loading hooks. What these set is left to them."""
        self.start()
        yield
        self._loaded = {path for path, slot in self._slots().items() if self._differs(path, slot)}

    @contextmanager
    def building_loaders(self) -> Iterator[None]:
        """A resume builds the loaders again, so the objects that this makes are no loss."""
        before = {path: _Same(slot.value) for path, slot in self._slots().items()}
        yield
        slots = self._slots()
        for path, slot in slots.items():
            is_new = self._holders.get(_parent(path)) is not slot.holder
            if is_new or (before.get(path) != _Same(slot.value) and _encode(slot.value) is None):
                self._marks[path] = mark(slot.value)
                self._changed.discard(path)
        self._holders = {_parent(path): slot.holder for path, slot in slots.items()}

    def note_changes(self, under: str = "") -> dict[str, _Slot]:
        """An attribute that has changed once is saved from then on. Returns all attributes that were looked at."""
        slots = {path: slot for path, slot in self._slots(under).items() if path not in self._loaded}
        # A generator is saved even if it has not moved, since it may not have been seeded.
        self._changed |= {path for path, slot in slots.items() if isinstance(slot.value, GENERATORS)}
        self._changed |= {path for path, slot in slots.items() if self._differs(path, slot)}
        return slots

    def changes(self, under: str = "") -> Changes:
        """Of the roots whose names start with `under`."""
        slots = self.note_changes(under)
        encoded = {path: _encode(slot.value) for path, slot in slots.items() if path in self._changed}
        lost = [path for path, value in encoded.items() if value is None]
        values = {path: value for path, value in encoded.items() if value is not None}

        # An attribute may only say that another has been set up, and must not come back without it.
        incomplete, rebuilt = set(map(_parent, lost)), any(path.endswith(_STRUCTURE) for path in lost)
        withheld = {
            path
            for path, (_, value) in values.items()
            if slots[path].name != "training" and (_parent(path) in incomplete or (rebuilt and type(value) is bool))
        }
        matters = [path for path in lost if self._matters(path, slots[path]) or _parent(path) in map(_parent, withheld)]
        return Changes(values={path: value for path, value in values.items() if path not in withheld}, lost=matters)

    def restore(self, values: Mapping[str, tuple[str, Any]], device: torch.device) -> None:
        holders = dict(self._walk_roots(""))
        for path, (kind, value) in values.items():
            holder, name = holders.get(_parent(path)), path.rpartition(".")[2]
            if holder is not None and path not in self._loaded:
                self._changed.add(path)
                _put(holder, name, kind, value, device)

    def is_left_to_the_user(self, path: str) -> bool:
        return path in self._loaded

    def _differs(self, path: str, slot: _Slot) -> bool:
        if self._holders.get(_parent(path), slot.holder) is not slot.holder and slot.name != _STRUCTURE:
            return False  # the attribute that holds this object has changed, and counts for it
        return _parent(path) in self._holders and self._marks.get(path, _MISSING) != mark(slot.value)

    def _matters(self, path: str, slot: _Slot) -> bool:
        """What was made on first use, like an open file or a dataset's cache, is made again."""
        made_on_first_use = self._marks.get(path, mark(None)) == mark(None)
        return not made_on_first_use and not isinstance(slot.holder, Dataset | Sampler | DataLoader)

    def _slots(self, under: str = "") -> dict[str, _Slot]:
        return {
            f"{path}.{name}": _Slot(holder, name, value)
            for path, holder in self._walk_roots(under)
            for name, value in _own(holder).items()
        }

    def _walk_roots(self, under: str) -> Iterator[tuple[str, object]]:
        roots = self._roots()
        seen = set(map(id, roots.values()))
        for name, root in roots.items():
            if name.startswith(under):
                yield from _walk(name, root, seen, _DEEPEST)


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _walk(path: str, holder: object, seen: set[int], depth: int) -> Iterator[tuple[str, object]]:
    yield path, holder
    children = holder.named_children() if isinstance(holder, nn.Module) else ()
    inner: dict[str, tuple[object, int]] = {name: (child, depth) for name, child in children}
    if isinstance(holder, LightningModule | LightningDataModule):
        inner["hparams"] = (holder.hparams, 0)
    for name, value in _own(holder).items() if depth else ():
        parts = enumerate(value) if type(value) in (list, tuple) and len(value) <= _MOST_PARTS else ()
        found = {name: value} | {f"{name}[{number}]": part for number, part in parts}
        inner |= {key: (each, depth - 1) for key, each in found.items() if _is_followed(each)}
    for name, (each, deeper) in inner.items():
        if id(each) not in seen and not isinstance(each, Metric):
            seen.add(id(each))
            yield from _walk(f"{path}.{name}", each, seen, deeper)


def _is_followed(value: object) -> bool:
    """Datasets, and the user's own helpers. A library's objects, such as a logger's run, know their own business."""
    if isinstance(value, Dataset):
        return True
    others = (type, FunctionType, MethodType, ModuleType, nn.Module, Callback, Sampler, DataLoader, Optimizer, Trainer)
    if isinstance(value, others) or not hasattr(value, "__dict__"):
        return False
    name = type(value).__module__
    file = getattr(sys.modules.get(name), "__file__", None)
    is_users = name == "__main__" or (file is not None and not file.startswith(_INSTALLED))
    return is_users and not name.startswith(("harness.", "harness_plugins."))


def _own(holder: Any) -> dict[str, Any]:
    """The attributes of one object, less those that torch and Lightning look after."""
    if isinstance(holder, Trainer):
        return {name: getattr(holder, name) for name in _OF_THE_TRAINER}
    found = dict(holder) if isinstance(holder, dict) else dict(getattr(holder, "__dict__", {}))
    if isinstance(holder, nn.Module):
        found = modules.plain_attributes(holder) | {_STRUCTURE: modules.Structure.of(holder)}
    if isinstance(holder, Optimizer):  # private ones are torch's, and the others are in its state
        found = {name: value for name, value in found.items() if name[0] != "_" and isinstance(value, _SCALARS)}
    managed = _OF_LIGHTNING if isinstance(holder, LightningModule | LightningDataModule | Callback) else ()
    return {
        name: value
        for name, value in found.items()
        if isinstance(name, str) and "." not in name and name not in managed
        if not (isinstance(value, Tensor) and value.grad_fn is not None)  # the next forward pass makes it again
    }


def mark(value: Any, depth: int = _DEEPEST) -> Hashable:
    """Something small that changes when `value` does. Of a long list it takes the length and a sample."""
    if isinstance(value, (*_SCALARS, np.generic, PurePath, modules.Structure)):
        return repr(value)  # which tells 1 from True, and takes NaN for equal to itself
    if isinstance(value, Tensor | np.ndarray) and _is_small_array(value):
        content = fingerprints({"": value})[""] if isinstance(value, Tensor) else zlib.crc32(value.tobytes())
        return tuple(value.shape), value.dtype, content
    if type(value) in (*_SEQUENCES, *_MAPPINGS) and depth:
        step = len(value) // _MARKED_ITEMS + 1
        items = value.items() if isinstance(value, dict) else value
        sample = items[::step] if isinstance(items, list | tuple) else islice(items, _MARKED_ITEMS)
        return len(value), *(
            _Same(each) if isinstance(each, Tensor) and step > 1 else mark(each, depth - 1) for each in sample
        )
    return _Same(value)


def _is_small_array(value: Tensor | np.ndarray[Any, Any]) -> bool:
    if isinstance(value, Tensor):
        return (
            type(value) is Tensor
            and value.layout == torch.strided
            and not value.is_meta
            and value.nbytes <= _MOST_BYTES
        )
    return type(value) is np.ndarray and not value.dtype.hasobject and value.nbytes <= _MOST_BYTES


class _NotPlain(Exception):
    """A value that a checkpoint cannot hold, or that is too large."""


def _encode(value: Any) -> tuple[str, Any] | None:
    """A copy on the host that loads without unpickling any class."""
    if isinstance(value, GENERATORS):
        return None if isinstance(value, random.SystemRandom) else ("generator", _generator_state(value))
    room, devices = _MOST_BYTES, set()

    def plain(each: Any, depth: int) -> Any:
        nonlocal room
        is_array = isinstance(each, Tensor | np.ndarray) and _is_small_array(each)
        room -= each.nbytes if is_array else _BYTES_AN_ITEM
        if room < 0:
            raise _NotPlain
        if isinstance(each, Tensor) and is_array:
            devices.add(each.device.type)
            return each.detach().to("cpu", copy=True)
        if is_array or type(each) in _SCALARS or isinstance(each, np.number | np.bool_ | PurePath | torch.Size):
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
        copied = plain(value, _DEEPEST)
    except _NotPlain:
        return None
    return "device" if devices - {"cpu"} else "host", copied


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _put(holder: Any, name: str, kind: str, value: Any, device: torch.device) -> None:
    current = holder.get(name) if isinstance(holder, dict) else getattr(holder, name, None)
    if kind == "generator":
        if isinstance(current, np.random.Generator):
            current.bit_generator.state = value
        elif isinstance(current, random.Random):
            current.setstate(value)
        elif isinstance(current, torch.Generator | np.random.RandomState):
            current.set_state(value)
        return
    value = copy.deepcopy(value)  # a resume puts the same values in place more than once
    if kind == "device":
        value = move_data_to_device(value, device)
    if isinstance(current, deque) and isinstance(value, list):
        value = deque(value, current.maxlen)
    if isinstance(current, defaultdict) and isinstance(value, dict):
        value = defaultdict(current.default_factory, value)
    if isinstance(holder, nn.Module):
        setattr(holder, name, value)  # it may be a buffer
    else:
        (holder if isinstance(holder, dict) else vars(holder))[name] = value
