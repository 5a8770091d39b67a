"""Frozen submodules, which checkpoints leave out for as long as nothing changes them."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from harness.distributed.group import Group
from harness.training import tensors
from harness.training.state import Samples


def sample(tensor: Tensor) -> list[float]:
    flat = tensor.detach().flatten()
    return flat[:: max(len(flat) // 8, 1)][:8].float().tolist()


def alike(first: list[float], second: list[float]) -> bool:
    """Whether two samples agree to within what a cast to 16 bits changes."""
    return len(first) == len(second) and torch.allclose(torch.tensor(first), torch.tensor(second), rtol=0.01, atol=1e-6)


def names(module: nn.Module) -> set[str]:
    """The parameters of each submodule that has no trainable one."""
    frozen = {
        id(parameter)
        for each in module.modules()
        if not any(parameter.requires_grad for parameter in each.parameters())
        for parameter in each.parameters(recurse=False)
    }
    return {name for name, parameter in tensors.parameters(module).items() if id(parameter) in frozen}


def sample_parameters(module: nn.Module) -> Samples:
    """For the floating-point parameters whose values this rank holds whole."""
    return {name: sample(each) for name, each in tensors.parameters(module).items() if _can_be_sampled(each)}


def _can_be_sampled(parameter: nn.Parameter) -> bool:
    if isinstance(parameter, DTensor) or nn.parameter.is_lazy(parameter) or parameter.is_meta:
        return False
    return parameter.is_floating_point() and parameter.layout == torch.strided


class Frozen:
    """Tells by checksum what is still unchanged: a teacher or an averaged copy is frozen, and yet it changes."""

    def __init__(self, module: nn.Module, candidates: Samples) -> None:
        self._module, self._candidates = module, candidates
        self._checksums = self._measure(candidates)

    def unchanged(self, group: Group) -> Samples:
        """Collective, since a rank sees only its shards."""
        if self._candidates:
            now = self._measure(self._candidates)
            changed = [name for name in self._candidates if name not in now or now[name] != self._checksums.get(name)]
            anywhere = {name for names in group.all_gather_object(changed) for name in names}
            self._candidates = {name: each for name, each in self._candidates.items() if name not in anywhere}
        return self._candidates

    def _measure(self, names: Collection[str]) -> Mapping[str, list[int]]:
        named = tensors.parameters(self._module) if names else {}
        return {name: _checksum(named[name]) for name in names if name in named}


def _checksum(parameter: Tensor) -> list[int]:
    """The sum of the bit patterns, and of their squares, since steps of one unit up and down cancel in the first."""
    data = tensors.local(parameter.detach()).flatten().contiguous()
    sums = torch.zeros(2, dtype=torch.int64, device=data.device)
    for chunk in data.view(torch.int16 if data.element_size() > 1 else torch.int8).split(2**22):
        sums += torch.stack([chunk.sum(), chunk.int().square().sum()])
    return sums.tolist()
