"""`Group.all_to_all` as an operator, so that a compiled block stays one graph under sequence parallelism.

The compiler sees only the shapes. At run time the operator makes the ordinary call, which the guard checks.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

import harness

_groups: WeakValueDictionary[tuple[int, ...], harness.Group] = WeakValueDictionary()
"""An operator takes no objects, so it names its group by the ranks."""


def register(group: harness.Group) -> None:
    """Call this outside of compiled code, before that calls `all_to_all` on `group`."""
    _groups[group.ranks] = group


def all_to_all(group: harness.Group, tensor: Tensor, *, split_dim: int, concat_dim: int) -> Tensor:
    if torch.compiler.is_compiling():
        arrived: Tensor = _operator(tensor, group.ranks, split_dim, concat_dim)
        return arrived
    return group.all_to_all(tensor, split_dim=split_dim, concat_dim=concat_dim)


@torch.library.custom_op("harness_video::all_to_all", mutates_args=())
def _operator(tensor: Tensor, ranks: list[int], split_dim: int, concat_dim: int) -> Tensor:
    return _groups[tuple(ranks)].all_to_all(tensor.detach(), split_dim=split_dim, concat_dim=concat_dim).contiguous()


@_operator.register_fake
def _shaped_like_the_result(tensor: Tensor, ranks: list[int], split_dim: int, concat_dim: int) -> Tensor:
    shape = list(tensor.shape)
    shape[split_dim] //= len(ranks)
    shape[concat_dim] *= len(ranks)
    return tensor.new_empty(shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.ranks, ctx.split_dim, ctx.concat_dim = inputs


def _send_back(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
    return _operator(gradient, ctx.ranks, ctx.concat_dim, ctx.split_dim), None, None, None


_operator.register_autograd(_send_back, setup_context=_remember)
