"""The parts of `torch.distributed` that changed between the supported versions."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import distributed_c10d
from torch.distributed.fsdp import FSDPModule

from harness.compat import system
from harness.compat.versions import torch_version

_BUCKET_BYTES = 2**28

# torch 2.13 renamed this function, and warns about the old name.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def new_group(ranks: Sequence[int], timeout: timedelta, backend: str, description: str) -> dist.ProcessGroup:
    """A process group whose members are numbered in the order of `ranks`."""
    group: dist.ProcessGroup
    if "sort_ranks" in inspect.signature(dist.new_group).parameters:
        group = dist.new_group(list(ranks), timeout, backend, group_desc=description, sort_ranks=False)
        return group
    # Before 2.12, `new_group` always calls `sorted(ranks)`, and all that `sort_ranks=False` does later is skip that
    # call. Shadowing the builtin in torch's module has the same effect.
    vars(distributed_c10d)["sorted"] = list
    try:
        group = dist.new_group(list(ranks), timeout, backend, group_desc=description)
    finally:
        del vars(distributed_c10d)["sorted"]
    return group


@contextmanager
def creating_groups() -> Iterator[None]:
    """Make process groups within this. Older versions of gloo print a line about each to the standard output."""
    with system.starting_batch_threads(), system.silenced(1) if torch_version() < (2, 11) else nullcontext():
        yield


def average_gradients_on_gloo(module: nn.Module) -> None:
    """Have FSDP2 sum and then divide, in versions where gloo's reduce-scatter may silently sum when told to average."""
    if torch_version() < (2, 13):
        for each in module.modules():
            if isinstance(each, FSDPModule):
                each.set_force_sum_reduction_for_comms(True)


def broadcast_coalesced(group: dist.ProcessGroup, tensors: Sequence[Tensor]) -> None:
    """Overwrite `tensors` with those of the group's first rank, in as few collectives as their size allows."""
    if tensors:
        dist._broadcast_coalesced(group, list(tensors), _BUCKET_BYTES, 0)
