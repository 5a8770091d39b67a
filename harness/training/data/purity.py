"""Telling from its code that a dataset has nothing to do with the global generators.

Watching a dataset cannot show that. It may draw for one sample in a thousand, and it may read a generator without
moving it, as `torch.initial_seed` does. So every name that `__getitem__` uses has to lead to plain data, to code of
which the same holds, or to one of a few functions that are known not to draw. Anything else counts as a draw, which
only costs time.
"""

import builtins
import math
from collections.abc import Mapping
from functools import lru_cache
from itertools import chain, islice
from types import CodeType, FunctionType
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

_HARMLESS = frozenset(
    """
    abs all any bool dict divmod enumerate float int isinstance len list max min range round slice str sum super tuple
    zip IndexError append get index items keys values math torch
    array as_tensor asarray from_numpy is_tensor ones tensor zeros Tensor FloatTensor LongTensor
    astype clone contiguous copy data detach double half item long numpy to tolist
    bfloat16 float16 float32 float64 int8 int16 int32 int64 uint8 device dtype ndim shape size
    T cat concatenate expand_dims flatten permute reshape split squeeze stack transpose unsqueeze view
    clamp clip exp log log1p mean nan_to_num sqrt std where __getitem__ __len__
    """.split()  # noqa: SIM905
)
"""Builtins, and the functions and methods of NumPy and torch, that neither draw nor lead to anything that does."""
_LIBRARIES = (builtins, math, np, torch)
_SUSPECT = frozenset(chain.from_iterable(map(dir, (*_LIBRARIES, Tensor, np.ndarray)))) - _HARMLESS
"""The libraries' other names. Code does not say whose attribute it reads, so a dataset's own `random` counts too."""
_HARMLESS_IDS = {id(vars(each).get(name, each)) for each in _LIBRARIES for name in _HARMLESS}
"""Those functions under any name, and the libraries themselves."""

_STOCK_CLASSES = (object, Generic, Dataset, TensorDataset, Subset, ConcatDataset)
_READ_BY_STOCK_CLASSES = ("tensors", "dataset", "indices", "datasets", "cumulative_sizes")
_NOT_RUN_BY_A_FETCH = ("__init__", "__post_init__", "__getstate__", "__setstate__", "__dict__", "__weakref__")
_PLAIN = {type(None), bool, int, float, str, bytes, range, Tensor, torch.dtype, torch.device}
_PLAIN |= set(np.sctypeDict.values()) - {np.object_, np.void}

_FEW_ITEMS = 32
_DEEPEST_ROW = 3
_MOST_OBJECTS = 128
"""To look at more for each batch would take as long as seeding."""


class _MayDraw(Exception):
    """Something was met that is not known to be harmless."""


def cannot_draw(*roots: object) -> bool:
    """Whether that holds for a dataset and its indices, as they are now.

    A long list or dict is taken for rows of data if its first and its last item are that. Objects say nothing of their
    neighbours: of a `ConcatDataset`'s many parts, only some may augment.
    """
    try:
        _Search().run(roots)
    except _MayDraw:
        return False
    return True


class _Search:
    """Looks up each name that the code uses in each object that it can reach, until nothing new turns up."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._namespaces: list[Mapping[str, Any]] = []
        self._globals: set[str] = set()
        self._seen: dict[int, object] = {}

    def run(self, roots: tuple[object, ...]) -> None:
        self._visit(*roots)
        sizes = None
        while sizes != (len(self._names), len(self._namespaces)):
            sizes = len(self._names), len(self._namespaces)
            names = self._names.union(_READ_BY_STOCK_CLASSES)
            self._visit(*[each[name] for each in self._namespaces for name in names.intersection(each)])
        # A name that is found nowhere belongs to something unseen, such as a module that a function imports.
        if self._names.difference(_HARMLESS, self._globals, *self._namespaces):
            raise _MayDraw

    def _visit(self, *values: Any) -> None:
        for value in values:
            kind = type(value)
            if kind in _PLAIN or id(value) in _HARMLESS_IDS or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            if len(self._seen) > _MOST_OBJECTS:
                raise _MayDraw
            if kind in (np.ndarray, np.memmap):
                if value.dtype.hasobject:
                    raise _MayDraw
            elif kind in (list, tuple):
                self._visit(*_some(value))
            elif kind is dict:
                self._visit(*_some(value), *_some(value.values()))
            elif kind is property:
                self._visit(value.fget, value.fset, value.fdel)
            elif kind is staticmethod:
                self._visit(value.__func__)
            elif kind is FunctionType:
                self._visit_function(value)
            else:
                self._visit_object(value)

    def _visit_function(self, function: FunctionType) -> None:
        names, variables = _names_in(function.__code__), function.__globals__
        # The closure of a method that calls `super()` holds only its class, whose members are looked at anyway.
        if names & _SUSPECT or vars(function) or function.__code__.co_freevars not in ((), ("__class__",)):
            raise _MayDraw
        found = [name for name in names if name in variables]
        self._names.update(names)
        self._globals.update(found)
        self._visit(function.__defaults__, function.__kwdefaults__, *map(variables.get, found))

    def _visit_object(self, value: object) -> None:
        """Whatever is written in C ends here, since it or its methods have no `__dict__`."""
        if not type(value).__dictoffset__:
            raise _MayDraw
        namespaces = [vars(value), *(vars(cls) for cls in type(value).__mro__ if cls not in _STOCK_CLASSES)]
        for name, member in chain.from_iterable(each.items() for each in namespaces):
            if name == "__getitems__":  # it decides for which sample `collate_fn` finds the generators seeded
                raise _MayDraw
            # Operators and conversions call special methods without naming them, and `dict` calls `keys`.
            implicit = name == "keys" or (str(name).startswith("__") and name not in _NOT_RUN_BY_A_FETCH)
            if implicit and (callable(member) or hasattr(type(member), "__get__")):
                self._names.add(name)
        self._namespaces += namespaces


@lru_cache(maxsize=256)
def _names_in(code: CodeType) -> frozenset[str]:
    """Its global variables, attributes and imports, with those of its comprehensions and inner functions."""
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return frozenset(code.co_names).union(*inner)


def _some(items: Any) -> list[Any]:
    """Those of `items` that have to be looked at."""
    if len(items) <= _FEW_ITEMS:
        return list(items)
    ends = [next(iter(items)), next(reversed(items))]
    if not all(_is_data(end, _DEEPEST_ROW) for end in ends):
        raise _MayDraw
    return ends


def _is_data(value: Any, depth: int) -> bool:
    kind = type(value)
    if kind in (list, tuple, dict) and depth:
        items = islice(value.values() if kind is dict else value, _FEW_ITEMS)
        return all(_is_data(item, depth - 1) for item in items)
    return kind in _PLAIN or kind in (np.ndarray, np.memmap)
