"""The methods by which modules initialise their tensors, in the order in which constructors would call them."""

import inspect
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from harness.training import empty

_METHODS = ("reset_parameters", "_reset_parameters", "init_weights")
_FOR_SUBMODULES = "_init_weights"


class Kind(Enum):
    """Whose method it is, which tells whether a constructor on `meta` has called it."""

    DEFAULT = auto()
    """That of one of torch's own layers, whose constructor always calls it."""
    OWN = auto()
    """That of any other module."""
    APPLIED = auto()
    """A model's `_init_weights(submodule)`, as nanoGPT has it. A constructor may apply it to only some submodules."""
    TRANSFORMERS = auto()
    """The same method of a transformers model, which is for all submodules, and is not called on `meta`."""


class Initialiser(NamedTuple):
    module: nn.Module
    """The one whose tensors it writes to."""
    kind: Kind
    call: Callable[[], object]


def find(module: nn.Module, ids: set[int]) -> list[Initialiser]:
    """The initialisers that may write to the tensors with these ids. Those of inner modules come first."""
    return list(_find(module, ids, [], None))


def _find(module: nn.Module, ids: set[int], outer: list[nn.Module], model: nn.Module | None) -> Iterator[Initialiser]:
    """Walk `module` for `find`. `model` is the nearest module whose `_init_weights` applies to submodules."""
    if ids.isdisjoint(map(id, empty.named_tensors(module).values())):
        return
    own = _own_method(module)
    if _takes(module, _FOR_SUBMODULES, module) and not (own and _mentions(own, _FOR_SUBMODULES)):
        model = module
    if hasattr(module, "adapter_layer_names"):  # peft's
        yield from _find(module.get_submodule("base_layer"), ids, [*outer, module], model)
        yield from _of_adapters(module, ids, outer)
        return
    for child in module.children():
        yield from _find(child, ids, [*outer, module], model)
    if own:
        yield Initialiser(module, Kind.DEFAULT if own.__module__.startswith("torch.") else Kind.OWN, own)
    if model is not None:
        kind = Kind.TRANSFORMERS if _is_of_transformers(model) else Kind.APPLIED
        yield Initialiser(module, kind, partial(getattr(model, _FOR_SUBMODULES), module))


def _own_method(module: nn.Module) -> Callable[[], object] | None:
    # The `init_weights` of a transformers model would go over all of its submodules once more.
    names = _METHODS[:-1] if _is_of_transformers(module) else _METHODS
    return next((getattr(module, name) for name in names if _takes(module, name)), None)


def _is_of_transformers(module: nn.Module) -> bool:
    return any(each.__name__ == "PreTrainedModel" for each in type(module).__mro__)


def _mentions(method: Callable[..., object], name: str) -> bool:
    """Whether the code of `method` uses an attribute of this name, as in `self.apply(self._init_weights)`."""
    return name in inspect.unwrap(method).__code__.co_names


def _of_adapters(layer: Any, ids: set[int], outer: list[Any]) -> Iterator[Initialiser]:
    """The initialisers of a peft layer's LoRA. Its second matrix starts at zero, unlike a plain `Linear`."""
    configs: dict[str, Any] = next((each.peft_config for each in reversed(outer) if hasattr(each, "peft_config")), {})
    for name, config in configs.items():
        how = getattr(config, "init_lora_weights", None)
        if how in (True, "gaussian"):  # other kinds read the base weights; they stay unfilled, and are reported
            for matrix in (each[name] for each in (layer.lora_A, layer.lora_B) if name in each):
                yield from _find(matrix, ids, outer, None)
            yield Initialiser(layer, Kind.OWN, partial(layer.reset_lora_parameters, name, how))


def _takes(module: nn.Module, name: str, *arguments: object) -> bool:
    """Whether `module` has a method of this name that can be called with `arguments`."""
    # Wrappers pass unknown names on to what they wrap, whose method is called in its own turn.
    if not callable(getattr(type(module), name, None)):
        return False
    try:
        inspect.signature(getattr(module, name)).bind(*arguments)
    except TypeError:
        return False
    return True
