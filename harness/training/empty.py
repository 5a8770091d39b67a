"""Parameters and buffers that a module has built on the `meta` device, so that no rank ever holds them whole.

They get memory once they are sharded, and hold NaN until something fills them: a plugin's pretrained weights,
`weights_from`, a checkpoint, or last of all the module's own initialisation.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import chain

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from harness.compat.modules import count_all_writes_on_meta, without_weak_references, writes
from harness.distributed.group import Group
from harness.errors import PipelineError
from harness.training import tensors

# A script builds its module before it calls the Trainer, so importing that is the last chance to see what is lost.
count_all_writes_on_meta()

_waiting: dict[int, int] = {}
"""For the id of each tensor that `allocated` has given memory, how often it had been written to by then."""
_loaded: set[int] = set()
"""The ids of those that `fill` has written to. A NaN in a source must not pass for a gap, and be drawn anew."""


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


def on_meta(module: nn.Module) -> dict[str, Tensor]:
    named = named_tensors(module).items()
    return {name: each for name, each in named if not nn.parameter.is_lazy(each) and each.is_meta}


@contextmanager
def allocated(module: nn.Module, device: torch.device, shard_device: torch.device) -> Iterator[dict[str, Tensor]]:
    """Give memory to the tensors on `meta`, and yield them. They stay the same objects, so ties and lists hold."""
    found = on_meta(module)
    with without_weak_references(module) if found else nullcontext():
        for tensor in found.values():
            _allocate(tensor, shard_device if isinstance(tensor, DTensor) else device)
    try:
        yield found
    finally:
        _waiting.clear()
        _loaded.clear()


def _allocate(tensor: Tensor, device: torch.device) -> None:
    with torch.no_grad():
        real = torch.empty_like(tensor, device=device)
        mark_unfilled(tensors.local(real))
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    vars(real).update(vars(tensor))
    torch.utils.swap_tensors(tensor, real)
    _waiting[id(tensor)] = writes(tensor)


def mark_unfilled(tensor: Tensor) -> Tensor:
    return tensor.fill_(torch.nan if _has_nan(tensor) else 0)


def is_filled(tensor: Tensor, writes_before: int) -> bool:
    """Whether this rank's part of a tensor has got values since `mark_unfilled`."""
    if not _has_nan(tensor):
        return writes(tensor) > writes_before
    part = tensors.local(tensor.detach())
    return not part.numel() or not (part.sum().isnan() and part.isnan().any())


def _has_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def unfilled(module: nn.Module, everyone: Group) -> dict[str, Tensor]:
    """The tensors of which some rank's part still has no values. Collective."""
    named = {name: each for name, each in named_tensors(module).items() if id(each) in _waiting}
    doubtful = {name: each for name, each in named.items() if id(each) not in _loaded}
    mine = [name for name, each in doubtful.items() if not is_filled(each, _waiting[id(each)])]
    anywhere = set(chain.from_iterable(everyone.all_gather_object(mine)))
    return {name: each for name, each in named.items() if name in anywhere}


def targets(module: nn.Module) -> dict[str, Tensor]:
    """By their stored names, the tensors that a loader may write straight into, since they had no values to lose."""
    state = tensors.plain_keys(module.state_dict(keep_vars=True)) if _waiting else {}
    return {name: each for name, each in state.items() if id(each) in _waiting}


@torch.no_grad()
def fill(tensor: Tensor, whole: Tensor) -> Tensor:
    """Copy this rank's part of `whole` into `tensor`, and return that."""
    tensors.local(tensor).copy_(tensors.local(tensors.sharded_like(tensor, whole)))
    _loaded.add(id(tensor))
    return tensor.detach()


def fill_by_name(into: Mapping[str, Tensor], name: str, value: object) -> object:
    """What stands for `value` in a state dict: the tensor of `into` that it fits, once filled, or else itself."""
    fits = name in into and isinstance(value, Tensor) and value.shape == into[name].shape
    return fill(into[name], value) if fits else value  # type: ignore[arg-type]


def fill_pretrained(found: Mapping[str, Tensor], offered: Mapping[str, Tensor]) -> None:
    for name, value in offered.items():
        if name not in found:
            raise PipelineError(f"harness_pretrained_weights offers {name!r}, which the model does not have on `meta`")
        if value.shape != found[name].shape:
            shapes = f"{list(value.shape)}, and the model's is {list(found[name].shape)}"
            raise PipelineError(f"the pretrained {name} has the shape {shapes}; use the weights of this model")
        fill(found[name], value)
