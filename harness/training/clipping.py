"""Clipping gradients that lie on different device meshes, which torch's functions refuse."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer

from harness.training import tensors


@torch.no_grad()
def by_norm(optimizer: Optimizer, most: float) -> None:
    """As `clip_grad_norm_`. Collective."""
    gradients = _gradients(optimizer)
    if not gradients:
        return
    alike: dict[object, list[Tensor]] = {}
    for each in gradients:
        alike.setdefault((each.device_mesh, each.placements) if isinstance(each, DTensor) else None, []).append(each)
    norms = [get_total_norm(each) for each in alike.values()]
    total = get_total_norm([each.full_tensor() if isinstance(each, DTensor) else each for each in norms])
    factor = (most / (total + 1e-6)).clamp(max=1.0)
    for each in map(tensors.local, gradients):
        each.mul_(factor.to(each.device))


@torch.no_grad()
def by_value(optimizer: Optimizer, most: float) -> None:
    for each in map(tensors.local, _gradients(optimizer)):
        each.clamp_(-most, most)


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    return [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
