"""torch's `Module` from the inside."""

from typing import Any, NamedTuple

from torch import nn

_BOOKKEEPING = set(vars(nn.Module())) - {"training"}


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds beside its submodules and its state dict: its own attributes, and unsaved buffers."""
    found = {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}
    return found | {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}


class Structure(NamedTuple):
    """Changes when layers or parameters are added or removed, and when hooks are."""

    names: tuple[str, ...]
    hooks: int

    @classmethod
    def of(cls, module: nn.Module) -> "Structure":
        hooks = [module._forward_hooks, module._forward_pre_hooks, module._backward_hooks]
        hooks += [each._backward_hooks or {} for each in module._parameters.values() if each is not None]
        return cls((*module._modules, *module._parameters), sum(map(len, hooks)))
