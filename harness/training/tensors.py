"""Tensors within nested state, and how they relate to a module's parameters."""

import copy
import heapq
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

KeyPath = tuple[Any, ...]
COMPILED = "_orig_mod"


def replace(
    state: Any,
    function: Callable[[KeyPath, Any], Any],
    matches: Callable[[Any], bool] = lambda value: isinstance(value, Tensor),
    path: KeyPath = (),
) -> Any:
    """A copy of the dicts, lists and tuples of `state`, with `function(path, value)` for each value that matches."""
    if matches(state):
        return function(path, state)
    if isinstance(state, dict):
        copied = copy.copy(state)  # keeps the class, and a state dict's `_metadata`
        for key, value in state.items():
            copied[key] = replace(value, function, matches, (*path, key))
        return copied
    if type(state) in (list, tuple):
        return type(state)(replace(value, function, matches, (*path, i)) for i, value in enumerate(state))
    return state


def parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters under their stored names, which wrappers can make differ from `named_parameters`."""
    state = plain_keys(module.state_dict(keep_vars=True))
    return {name: each for name, each in state.items() if isinstance(each, nn.Parameter)}


def owner(path: KeyPath, tensor: Tensor, named: Mapping[str, Tensor]) -> str | None:
    """The parameter that `tensor` is keyed by and shaped like."""
    keys = (plain_key(key) for key in reversed(path) if isinstance(key, str))
    return next((key for key in keys if key in named and named[key].shape == tensor.shape), None)


def sharded_like(parameter: Tensor, value: Any) -> Any:
    """This rank's part of a whole `value`, if it has the shape of a sharded `parameter`. Does not communicate."""
    whole = isinstance(value, Tensor) and not isinstance(value, DTensor)
    if not (whole and isinstance(parameter, DTensor) and value.shape == parameter.shape):
        return value
    return distribute_tensor(value.detach(), parameter.device_mesh, parameter.placements, src_data_rank=None)


def shard_by_name(state: Any, module: nn.Module) -> Any:
    """`state` with each whole tensor that has an owner sharded like it."""
    named = parameters(module)

    def shard(path: KeyPath, tensor: Tensor) -> Any:
        name = owner(path, tensor, named)
        return tensor if name is None else sharded_like(named[name], tensor)

    return replace(state, shard)


def gathered(state: Any, *, keep: bool) -> Any:
    """`state` with each sharded tensor whole and on the CPU, or dropped unless `keep`. Collective."""

    def whole(_: KeyPath, tensor: DTensor) -> Tensor | None:
        full = tensor.full_tensor()
        return full.cpu() if keep else None

    return replace(state, whole, lambda value: isinstance(value, DTensor))


def plain_key(key: str) -> str:
    """A key of a state dict as it would be had no submodule been wrapped by `torch.compile`."""
    return key.replace(f"{COMPILED}.", "")


def plain_keys(values: dict[str, Any]) -> dict[str, Any]:
    return _renamed(values, plain_key) if any(COMPILED in str(key) for key in values) else values


def _renamed(values: dict[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    renamed = copy.copy(values)  # keeps the `_metadata` of a state dict
    renamed.clear()
    renamed.update({rename(key): value for key, value in values.items()})
    return renamed


def fit_keys(weights: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    """`weights` under the keys that `module` has for them, whichever of the two had submodules compiled."""
    if not any(COMPILED in name for name in chain(weights, dict(module.named_modules()))):
        return weights
    own = {plain_key(key): key for key in module.state_dict()}
    return _renamed(weights, lambda key: own.get(plain_key(key), key))


def balance(named: Mapping[str, Tensor], ranks: int) -> dict[str, int]:
    """A rank for each tensor, such that all ranks get about as many elements."""
    loads, chosen = [(0, rank) for rank in range(ranks)], {}
    for name, tensor in sorted(named.items(), key=lambda item: -item[1].numel()):
        load, chosen[name] = loads[0]
        heapq.heapreplace(loads, (load + tensor.numel(), chosen[name]))
    return chosen


def in_batches(sizes: Mapping[str, int], count: int, least: int) -> Iterator[list[str]]:
    """Split the keys of `sizes`, in order, into about `count` batches of equal bytes, or into fewer of `least`."""
    most = max(sum(sizes.values()) // count, least)
    batch: list[str] = []
    held = 0
    for key, size in sizes.items():
        if batch and held + size > most:
            yield batch
            batch, held = [], 0
        batch.append(key)
        held += size
    if batch:
        yield batch


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
