"""Clipping gradients that lie on different device meshes, which torch's functions refuse."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate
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
    total = get_total_norm([_norm(each) for each in alike.values()])
    factor = (most / (total + 1e-6)).clamp(max=1.0)
    for each in map(tensors.local, gradients):
        each.mul_(factor.to(each.device))


@torch.no_grad()
def by_value(optimizer: Optimizer, most: float) -> None:
    for each in map(tensors.local, _gradients(optimizer)):
        each.clamp_(-most, most)


def _norm(gradients: list[Tensor]) -> Tensor:
    """The norm of the whole of gradients that are all sharded alike."""
    first, own = gradients[0], get_total_norm([tensors.local(each) for each in gradients]).float()
    if not isinstance(first, DTensor):
        return own
    # One dimension of the mesh is summed over at a time, since torch warns when it has to do two in a row.
    squared = own.square()
    for dimension, placement in enumerate(first.placements):
        if not placement.is_replicate():
            placements = [Partial() if each == dimension else Replicate() for each in range(first.device_mesh.ndim)]
            squared = DTensor.from_local(squared, first.device_mesh, placements).full_tensor()
    return squared.sqrt()


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    return [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
