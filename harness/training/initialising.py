"""Running a module's own initialisation for tensors that were built on `meta`, with the same values on any layout.

The initialising methods never see a shard. They run on stand-ins, of which a few at a time are whole tensors on the
host and all others are on `meta`. Every rank draws the same values, and keeps its part.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from harness.compat.modules import substituted, writes
from harness.errors import PipelineError
from harness.training import empty, seeding

_METHODS = ("reset_parameters", "_reset_parameters", "init_weights")
_FOR_SUBMODULES = "_init_weights"
"""As transformers and nanoGPT have it: a method of the model that takes each of its submodules."""
_PASSES, _LEAST_BYTES = 32, 2**24
_REMEDY = "give the module that owns it a `reset_parameters` method that sets it, or load it with `weights_from`"


def initialise(module: nn.Module, wanted: Mapping[str, Tensor], constructed: Mapping[str, int], seed: int) -> None:
    """Fill the `wanted` tensors. `constructed` says how often the constructor wrote to each while it was on `meta`."""
    if not wanted:
        return
    with seeding.keeping_generators(torch.device("cpu")):
        rehearsed = _run(module, wanted.values(), real=False)
        for name, tensor in wanted.items():
            if constructed.get(name, 0) > writes(rehearsed[tensor]) and rehearsed[tensor].is_meta:
                raise PipelineError(
                    f"{name} was built on `meta`, where what the constructor wrote to it is lost, and no "
                    f"`reset_parameters` repeats all of that; {_REMEDY}",
                    key="model",
                )
        seeding.reseed(seed)
        for names in _passes(wanted):
            made = _run(module, [wanted[name] for name in names], real=True)
            for name in names:
                whole = made.pop(wanted[name])
                if whole.is_meta or not empty.is_filled(whole, 0):
                    raise _nothing_fills(name, wanted[name])
                empty.fill(wanted[name], whole)


def _nothing_fills(name: str, tensor: Tensor) -> PipelineError:
    other = "" if isinstance(tensor, nn.Parameter) else '. A buffer may also be built with `device="cpu"`'
    return PipelineError(f"{name} was built on `meta`, and nothing fills it; {_REMEDY}{other}", key="model")


def _passes(wanted: Mapping[str, Tensor]) -> Iterator[list[str]]:
    sizes = {name: each.numel() * each.element_size() for name, each in wanted.items()}
    most = max(sum(sizes.values()) // _PASSES, _LEAST_BYTES)
    names: list[str] = []
    held = 0
    for name, size in sizes.items():
        if names and held + size > most:
            yield names
            names, held = [], 0
        names.append(name)
        held += size
    yield names


def _run(module: nn.Module, chosen: Collection[Tensor], *, real: bool) -> dict[Tensor, Tensor]:
    """Call the methods that may initialise the `chosen` tensors, and return what stood in for each."""
    ids = set(map(id, chosen))

    def stand_in(tensor: Tensor) -> Tensor:
        made = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu" if real and id(tensor) in ids else "meta")
        if not made.is_meta:
            empty.mark_unfilled(made.data)
        return nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else made

    calls = list(_calls(module, ids, [], None))
    with substituted(module, stand_in) as stand_ins, torch.no_grad():
        for call in calls:
            call()
    return stand_ins


def _calls(
    module: nn.Module, ids: set[int], outer: list[nn.Module], model: nn.Module | None
) -> Iterator[Callable[[], object]]:
    """Inner modules come first, as they do in constructors. `model` is the nearest that initialises its submodules."""
    if ids.isdisjoint(map(id, empty.named_tensors(module).values())):
        return
    if _takes(module, _FOR_SUBMODULES, module):
        model = module
    if hasattr(module, "adapter_layer_names"):  # peft's
        yield from _calls(module.get_submodule("base_layer"), ids, [*outer, module], model)
        yield from _adapter_calls(module, outer)
        return
    for child in module.children():
        yield from _calls(child, ids, [*outer, module], model)
    # The `init_weights` of such a model would go over all of its submodules once more.
    methods = _METHODS[:-1] if model is module else _METHODS
    if own := next((name for name in methods if _takes(module, name)), None):
        yield getattr(module, own)
    if model is not None:
        yield partial(getattr(model, _FOR_SUBMODULES), module)


def _adapter_calls(layer: Any, outer: list[Any]) -> Iterator[Callable[[], object]]:
    """LoRA's second matrix starts at zero, which the `Linear` that holds it does not know."""
    configs: dict[str, Any] = next((each.peft_config for each in reversed(outer) if hasattr(each, "peft_config")), {})
    for name, config in configs.items():
        how = getattr(config, "init_lora_weights", None)
        if how in (True, "gaussian"):  # other kinds read the base weights; they stay unfilled, and are reported
            yield partial(layer.reset_lora_parameters, name, how)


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
