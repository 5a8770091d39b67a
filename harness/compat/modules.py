"""torch's `Module` from the inside."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

_BOOKKEEPING = set(vars(nn.Module())) - {"training"}
_COPIED = "copied_on_meta"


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
    """How often a tensor has been changed in place. This is counted on `meta` too."""
    return tensor._version


def is_a_copy(tensor: Tensor) -> bool:
    """Whether `deepcopy` made this parameter from one on `meta`."""
    return _COPIED in vars(tensor)


def count_all_writes_on_meta() -> None:
    """Have `writes` see `weight.data.normal_()` and `weight.data = values`, and have `deepcopy` keep the count.

    This lasts until the process ends, and changes nothing for a parameter that is not on `meta`.
    """
    plain: Any = Tensor.data
    deepcopy: Any = nn.Parameter.__deepcopy__

    def read(self: nn.Parameter) -> Any:
        return self.detach() if type(self) is nn.Parameter and self.is_meta else plain.__get__(self)

    def assign(self: nn.Parameter, value: Tensor) -> None:
        if type(self) is nn.Parameter and self.is_meta:
            # `Module.to` assigns too: the parameter itself, or a copy in another type or memory format.
            is_converted = (value.dtype, value.stride()) != (self.dtype, self.stride())
            if not is_converted and value.untyped_storage() is not self.untyped_storage():
                torch.autograd.graph.increment_version(self)
        plain.__set__(self, value)

    def copy(self: nn.Parameter, memo: dict[int, Any]) -> Any:
        made = deepcopy(self, memo)
        if type(self) is nn.Parameter and self.is_meta:
            vars(made)[_COPIED] = True
            for _ in range(writes(self) - writes(made)):
                torch.autograd.graph.increment_version(made)
        return made

    nn.Parameter.data = property(read, assign)  # type: ignore[assignment]
    nn.Parameter.__deepcopy__ = copy  # type: ignore[assignment, method-assign]


@contextmanager
def without_weak_references(module: nn.Module) -> Iterator[None]:
    """Drop recurrent layers' weak references to their weights for a while, since `swap_tensors` refuses those."""
    recurrent = [each for each in module.modules() if isinstance(each, nn.RNNBase)]
    for each in recurrent:
        each._flat_weight_refs = []
    yield
    for each in recurrent:
        each._init_flat_weights()


class Structure(NamedTuple):
    """Changes when layers or parameters are added or removed, and when hooks are."""

    names: tuple[str, ...]
    hooks: int

    @classmethod
    def of(cls, module: nn.Module) -> "Structure":
        hooks = [module._forward_hooks, module._forward_pre_hooks, module._backward_hooks]
        hooks += [each._backward_hooks or {} for each in module._parameters.values() if each is not None]
        return cls((*module._modules, *module._parameters), sum(map(len, hooks)))
