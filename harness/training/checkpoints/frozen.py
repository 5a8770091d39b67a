"""Frozen submodules, which checkpoints leave out for as long as nothing changes them."""

import zlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from harness.compat.views import as_bytes
from harness.distributed.group import Group
from harness.training import tensors
from harness.training.fingerprints import fingerprints
from harness.training.state import Samples

_CHUNK = 2**22
_CASTS = {
    torch.float64: (torch.float64, torch.float32, torch.bfloat16, torch.float16),
    torch.float32: (torch.float32, torch.bfloat16, torch.float16),
}
"""The types in which the same weights may be met again, the most precise first."""


def sample(tensor: Tensor, *, exact: bool = True) -> Any:
    """What a tensor is recognised by: a few of its `values`, and if `exact` the `checksums` of all, by type.

    The first release stored the list of values alone. This is collective if the tensor is sharded.
    """
    whole = tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]
    flat = whole.flatten()
    values = flat[:: max(len(flat) // 8, 1)][:8].float().tolist()
    types = _CASTS.get(flat.dtype, (flat.dtype,)) if exact else ()
    return {"values": values, "checksums": {str(dtype): _crc(flat, dtype) for dtype in types}}


def sample_as(parameter: Tensor, source: Tensor) -> Any:
    """The sample of a parameter that was filled from the whole tensor `source`."""
    if parameter.requires_grad:
        return sample(source, exact=False)
    return sample(source.to(parameter.dtype))


def unknown(*, exact: bool) -> Any:
    """Stands for the sample of a parameter that has no values yet. No other is alike."""
    return {"values": [], "checksums": {"none": 0} if exact else {}}


def _crc(flat: Tensor, dtype: torch.dtype) -> int:
    checksum = 0
    for chunk in flat.split(_CHUNK) if len(flat) else ():
        checksum = zlib.crc32(as_bytes(chunk.to("cpu", dtype)).numpy().data, checksum)
    return checksum


def is_exact(known: Any) -> bool:
    return isinstance(known, dict) and bool(known["checksums"])


def alike(first: Any, second: Any) -> bool:
    """Whether two samples are of the same values, bit for bit in the most precise type that both have.

    Where there is none, their few values must agree to within what a cast to 16 bits changes.
    """
    first, second = (each if isinstance(each, dict) else {"values": each, "checksums": {}} for each in (first, second))
    for dtype, checksum in first["checksums"].items():
        if dtype in second["checksums"]:
            return bool(checksum == second["checksums"][dtype])
    ours, theirs = torch.tensor(first["values"]), torch.tensor(second["values"])
    return len(ours) == len(theirs) and torch.allclose(ours, theirs, rtol=0.01, atol=1e-6)


def names(module: nn.Module) -> set[str]:
    """The parameters of each submodule that has no trainable one."""
    frozen = {
        id(parameter)
        for each in module.modules()
        if not any(parameter.requires_grad for parameter in each.parameters())
        for parameter in each.parameters(recurse=False)
    }
    return {name for name, parameter in tensors.parameters(module).items() if id(parameter) in frozen}


def sample_parameters(module: nn.Module, but: Collection[str] = ()) -> Samples:
    """Samples of the floating-point parameters that this rank holds whole. Only frozen ones are read in full."""
    named = {name: each for name, each in tensors.parameters(module).items() if name not in but}
    whole = {name: each for name, each in named.items() if not isinstance(each, DTensor)}
    return {name: sample(each, exact=not each.requires_grad) for name, each in whole.items() if has_values(each)}


def has_values(parameter: nn.Parameter) -> bool:
    if nn.parameter.is_lazy(parameter) or parameter.is_meta:
        return False
    return parameter.is_floating_point() and parameter.layout == torch.strided


class Frozen:
    """Tells by checksum what is still unchanged: a teacher or an averaged copy is frozen, and yet it changes."""

    def __init__(self, module: nn.Module, candidates: Samples) -> None:
        self._module, self._candidates = module, candidates
        self._checksums = self._measure(candidates)

    def unchanged(self, group: Group) -> Samples:
        """The samples of the candidates that no rank has seen change. Collective."""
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
    """A fingerprint, and the sum of the bit patterns' squares, since steps of one unit up and down may cancel."""
    data = tensors.local(parameter.detach()).flatten().contiguous()
    squares = torch.zeros((), dtype=torch.int64, device=data.device)
    for chunk in as_bytes(data).view(torch.int16 if data.element_size() > 1 else torch.int8).split(2**22):
        squares += chunk.int().square().sum()
    return [int(squares), *fingerprints({"": data}).values()]
