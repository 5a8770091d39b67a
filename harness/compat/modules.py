"""torch's `Module` from the inside."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

_BOOKKEEPING = set(vars(nn.Module())) - {"training"}


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds beside its submodules and its state dict: its own attributes, and unsaved buffers."""
    found = {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}
    return found | {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}


def move_all_but_shards(module: nn.Module, device: torch.device) -> None:
    """`module.to(device)`, for a module whose shards are to stay on the host."""
    module._apply(lambda each: each if isinstance(each, DTensor) else each.to(device))


@contextmanager
def substituted(module: nn.Module, stand_in: Callable[[Tensor], Tensor]) -> Iterator[dict[Tensor, Tensor]]:
    """Replace each parameter and buffer for a while. Afterwards, the result says what stood in each one's place."""
    slots = [
        (table, name, tensor)
        for each in module.modules()
        for table in (each._parameters, each._buffers)
        for name, tensor in table.items()
        if tensor is not None
    ]
    stand_ins = {tensor: stand_in(tensor) for tensor in dict.fromkeys(tensor for _, _, tensor in slots)}
    for table, name, tensor in slots:
        table[name] = stand_ins[tensor]  # type: ignore[assignment]
    try:
        yield stand_ins
    finally:
        for table, name, tensor in slots:
            stand_ins[tensor], table[name] = table[name], tensor  # type: ignore[assignment]


def writes(tensor: Tensor) -> int:
    """How often a tensor has been changed in place, other than through `.data`. This is counted on `meta` too."""
    return tensor._version


class Structure(NamedTuple):
    """Changes when layers or parameters are added or removed, and when hooks are."""

    names: tuple[str, ...]
    hooks: int

    @classmethod
    def of(cls, module: nn.Module) -> "Structure":
        hooks = [module._forward_hooks, module._forward_pre_hooks, module._backward_hooks]
        hooks += [each._backward_hooks or {} for each in module._parameters.values() if each is not None]
        return cls((*module._modules, *module._parameters), sum(map(len, hooks)))
