"""Telling that a dataset cannot draw random numbers, so that the generators need not be seeded for each sample.

Seeding takes several times as long as fetching a row of a table. Watching a dataset cannot show that it is needless:
the dataset may draw for one sample in a thousand, and fetching that sample a second time would repeat its side effects.
So this looks at the code instead. Every name in `__getitem__` has to lead to plain data, to code of which the same
holds, or to one of a few functions that are known not to draw. Anything else counts as a draw, which only costs time.
"""

import builtins
import dis
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from types import CodeType, FunctionType
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

_LIBRARIES = (math, np, torch)
_HARMLESS = frozenset(
    """
    abs all any bool dict divmod enumerate float int isinstance len list max min range round slice str sum tuple zip
    IndexError append get index items keys values
    array as_tensor asarray from_numpy is_tensor ones tensor zeros Tensor FloatTensor LongTensor
    astype clone contiguous copy data detach double half item long numpy to tolist
    bfloat16 float16 float32 float64 int8 int16 int32 int64 uint8 device dtype ndim shape size
    T cat concatenate expand_dims flatten permute reshape split squeeze stack transpose unsqueeze view
    clamp clip exp log log1p mean nan_to_num sqrt std where
    """.split()  # noqa: SIM905
)
"""Builtins, and the functions and methods of NumPy and torch, that neither draw nor lead to anything that does."""
_SUSPECT = frozenset(chain.from_iterable(map(dir, (*_LIBRARIES, Tensor, np.ndarray)))) - _HARMLESS
"""The libraries' other names. Code does not say whose attribute it reads, so a dataset's own `random` counts too."""
_KNOWN_IDS = {id(vars(each).get(name)) for each in (builtins, *_LIBRARIES) for name in _HARMLESS} | {
    *map(id, _LIBRARIES)
}
_ON_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")

_KNOWN_CLASSES = (object, Generic, Dataset, TensorDataset, Subset, ConcatDataset)
_READ_BY_THOSE = ("__getitem__", "tensors", "dataset", "indices", "datasets", "cumulative_sizes")
_NOT_RUN_BY_A_FETCH = ("__init__", "__post_init__", "__getstate__", "__setstate__", "__dict__", "__weakref__")
_HIDE_THE_FETCH = ("__getitems__", "__getattr__", "__getattribute__")

_ARRAYS, _CONTAINERS = {np.ndarray, np.memmap}, {list, tuple, dict}
_VALUES = {type(None), bool, int, float, str, bytes, range, Tensor, torch.dtype, torch.device}
_VALUES |= set(np.sctypeDict.values()) - {np.object_, np.void}

_FEW_ITEMS, _MOST_WATCHED = 32, 512
_ROWS_A_SAMPLE, _MOST_IN_A_ROW, _DEEPEST = 64, 256, 4
_MISSING = object()


class _MayDraw(Exception):
    """Something was met that is not known to be harmless."""


class Purity:
    """Follows a dataset through one pass of a loader without workers, which asks before it fetches each batch."""

    def __init__(self, dataset: object) -> None:
        self._names: set[str] = set(_READ_BY_THOSE)
        self._namespaces: list[Mapping[str, Any]] = []
        self._seen: set[int] = set()
        self._watched: list[tuple[Callable[[], object], object]] = []
        self._lengths: list[tuple[Any, int]] = []
        self._long: list[Iterator[Any]] = []
        try:
            self._examine_all(dataset)
            self._pure = True
        except (_MayDraw, RecursionError):
            self._pure = False

    def holds(self, indices: Sequence[Any]) -> bool:
        """Whether fetching these cannot draw. Once a hook has changed what the dataset reads, that is not known."""
        self._pure = self._pure and self._is_unchanged()
        if self._pure and self._long:
            # Long lists are read bit by bit, since a pass that is cut short would never earn back reading them whole.
            rows = list(islice(chain.from_iterable(self._long), _ROWS_A_SAMPLE * len(indices) + 1))
            self._pure = _are_data(rows)
            if len(rows) > _ROWS_A_SAMPLE * len(indices):
                return False
            self._long.clear()
        return self._pure and set(map(type, indices)) <= _VALUES

    def _is_unchanged(self) -> bool:
        same_lengths = all(len(container) == length for container, length in self._lengths)
        return same_lengths and all(read() is value for read, value in self._watched)

    def _examine_all(self, dataset: object) -> None:
        """Look up each name in each object, until that has led to no further names or objects."""
        self._examine(dataset)
        done = (0, 0)
        while done != (len(self._names), len(self._namespaces)):
            done = len(self._names), len(self._namespaces)
            for namespace, name in [(each, name) for each in self._namespaces for name in self._names]:
                self._examine(namespace.get(name))
        for name in self._names:
            known = name in _HARMLESS or name in _READ_BY_THOSE
            if not known and not any(name in namespace for namespace in self._namespaces):
                raise _MayDraw
            for namespace in self._namespaces:
                self._watch(partial(namespace.get, name, _MISSING))

    def _examine(self, value: Any) -> None:
        if type(value) in _VALUES or id(value) in _KNOWN_IDS or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if type(value) in _ARRAYS:
            if value.dtype.hasobject:
                raise _MayDraw
        elif type(value) in _CONTAINERS:
            self._examine_container(value)
        elif type(value) is FunctionType:
            self._examine_function(value)
        elif type(value) is property:
            self._examine_each(value.fget, value.fset, value.fdel)
        elif type(value) is staticmethod:
            self._examine(value.__func__)
        else:
            self._examine_object(value)

    def _examine_each(self, *values: Any) -> None:
        for value in values:
            self._examine(value)

    def _examine_container(self, container: Any) -> None:
        self._lengths.append((container, len(container)))
        if len(container) > _FEW_ITEMS:
            self._long.append(_contents(container))
            return
        self._examine_each(*_contents(container))
        for key in container if type(container) is dict else range(len(container)):
            self._watch(partial(dict.get if type(container) is dict else operator.getitem, container, key))

    def _examine_function(self, function: FunctionType) -> None:
        if function.__closure__ or vars(function):
            raise _MayDraw
        self._examine_each(function.__defaults__, function.__kwdefaults__)
        self._examine_code(function.__code__, function.__globals__)
        self._watch(partial(getattr, function, "__code__"))

    def _examine_code(self, code: CodeType, variables: dict[str, Any]) -> None:
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if isinstance(name, CodeType):  # of a comprehension, a lambda or an inner function
                self._examine_code(name, variables)
            elif instruction.opname == "LOAD_GLOBAL":
                self._examine(variables.get(name, vars(builtins).get(name)))
                self._watch(partial(variables.get, name, _MISSING))
            elif instruction.opname in _ON_ATTRIBUTES and name not in _SUSPECT:
                self._names.add(name)
            elif instruction.opcode in dis.hasname or instruction.opname == "MATCH_CLASS":  # an import, among others
                raise _MayDraw

    def _examine_object(self, value: object) -> None:
        """Operators call special methods without naming them, so all of those count."""
        classes = [cls for cls in type(value).__mro__ if cls not in _KNOWN_CLASSES]
        members = [member for cls in classes for member in vars(cls).items()]
        if any(name in _HIDE_THE_FETCH for name, _ in members) or not hasattr(value, "__dict__"):
            raise _MayDraw
        for name, member in members:
            runs = callable(member) or hasattr(type(member), "__get__")
            if runs and name.startswith("__") and name not in _NOT_RUN_BY_A_FETCH:
                self._names.add(name)
        if "__getitems__" in vars(value):
            raise _MayDraw
        self._namespaces += [vars(value), *map(vars, classes)]
        self._watch(partial(type, value))

    def _watch(self, read: Callable[[], object]) -> None:
        if len(self._watched) == _MOST_WATCHED:  # to check more before each batch would save no time
            raise _MayDraw
        self._watched.append((read, read()))


def _contents(container: Any) -> Iterator[Any]:
    return iter([*container, *container.values()] if type(container) is dict else container)


def _are_data(rows: list[Any]) -> bool:
    """Whether they hold only numbers, texts and arrays, and so few that finding out is quicker than seeding.

    They are too many to watch, so `None` and empty containers, which a hook may fill with anything, do not pass.
    """
    room = _MOST_IN_A_ROW * len(rows)
    for _ in range(_DEEPEST):
        kinds = set(map(type, rows))
        if type(None) in kinds or not kinds <= _VALUES | _ARRAYS | _CONTAINERS:
            return False
        if kinds & _ARRAYS and any(each.dtype.hasobject for each in rows if type(each) in _ARRAYS):
            return False
        if not kinds & _CONTAINERS:
            return True
        containers = [each for each in rows if type(each) in _CONTAINERS]
        room -= sum(map(len, containers))
        if room < 0 or not all(containers):
            return False
        rows = list(chain.from_iterable(map(_contents, containers)))
    return False
