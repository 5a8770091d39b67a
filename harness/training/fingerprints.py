"""Telling whether tensors are equal on other ranks, or as they were before, without sending or keeping them."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from harness.compat.views import as_bytes
from harness.training import tensors

_COLUMNS = 1021
"""A prime, so that no usual shape lines up with it."""


def dense(tensor: Tensor) -> Tensor:
    """This rank's values of any kind of tensor."""
    tensor = tensors.local(tensor.detach())
    return tensor if tensor.layout == torch.strided else tensor.to_sparse().coalesce().values()


def has_values(tensor: Tensor) -> bool:
    """False for lazy, meta, nested and quantized tensors, whose bytes cannot simply be read."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    return type(tensors.local(tensor.detach())) is Tensor


def fingerprints(named: Mapping[str, Tensor]) -> dict[str, int]:
    """A checksum of each tensor's bits. It reads each value once, copies none, and waits for a device once."""
    sums = {}
    for name, tensor in named.items():
        if has_values(tensor):
            data = as_bytes(dense(tensor))
            aligned = len(data) % 4 == 0 and data.storage_offset() % 4 == 0 and len(data)
            words = data.view(torch.int32) if aligned else data
            sums[name] = _checksum(words)
    return read(sums)


def read(scalars: Mapping[str, Tensor]) -> dict[str, Any]:
    """The numbers in `scalars`, for one wait for each device."""
    by_device: dict[torch.device, dict[str, Tensor]] = {}
    for name, each in scalars.items():
        by_device.setdefault(each.device, {})[name] = each
    found: dict[str, Any] = {}
    for on_device in by_device.values():
        found.update(zip(on_device, torch.stack(list(on_device.values())).tolist(), strict=True))
    return {name: found[name] for name in scalars}


def _checksum(words: Tensor) -> Tensor:
    """Sum `words` by columns, each with its own weight. A plain sum would miss values that change places."""
    rows = len(words) // _COLUMNS
    columns = words[: rows * _COLUMNS].view(rows, _COLUMNS).sum(0, dtype=torch.int32)
    columns[: len(words) % _COLUMNS] += words[rows * _COLUMNS :]
    # Round floats end in zero bits, and a product would push their others out.
    return ((columns ^ (columns >> 15)) * _weights(words.device)).sum(dtype=torch.int32)


@cache
def _weights(device: torch.device) -> Tensor:
    drawn = torch.randint(2**31 - 1, (_COLUMNS,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (drawn | 1).to(device, torch.int32)
