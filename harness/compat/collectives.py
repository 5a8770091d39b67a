"""The parts of `torch.distributed` that changed between the supported versions."""

import inspect
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d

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
