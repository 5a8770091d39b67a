"""Telling whether tensors are equal on other ranks, or as they were before, without sending or keeping them."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from harness.training import tensors


def dense(tensor: Tensor) -> Tensor:
    """This rank's values of any kind of tensor."""
    tensor = tensors.local(tensor.detach())
    return tensor if tensor.layout == torch.strided else tensor.to_sparse().coalesce().values()


def has_values(tensor: Tensor) -> bool:
    """False for lazy, meta and quantized tensors, whose bytes cannot simply be read."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized:
        return False
    return type(tensors.local(tensor.detach())) is Tensor


def fingerprints(named: Mapping[str, Tensor]) -> dict[str, int]:
    """The sum of each tensor's bit patterns. It reads each value once, copies none, and waits for a device once."""
    sums: dict[torch.device, dict[str, Tensor]] = {}
    for name, tensor in named.items():
        if has_values(tensor):
            data = dense(tensor).contiguous().view(-1).view(torch.uint8)
            aligned = len(data) % 4 == 0 and data.storage_offset() % 4 == 0 and len(data)
            words = data.view(torch.int32) if aligned else data
            sums.setdefault(data.device, {})[name] = words.sum(dtype=torch.int32)
    found: dict[str, int] = {}
    for on_device in sums.values():
        found.update(zip(on_device, torch.stack(list(on_device.values())).tolist(), strict=True))
    return {name: found[name] for name in named if name in found}
