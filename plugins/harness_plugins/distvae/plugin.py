"""The settings and the hooks."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from pydantic import NonNegativeInt, PositiveInt
from torch import nn

import harness
from harness_plugins.distvae.checks import check_same_weights
from harness_plugins.distvae.split import SplitVAE

GROUPS_SHOWN = 4


class DistVAE:
    """Shares a frozen VAE's encoding and decoding among the ranks of a group: by default, the `sp` group.

    The core asks it for the `vae` groups. A model calls `harness_parallelize_vae`, and gets a `SplitVAE` to use in
    place of its VAE.

    Args:
        size: Group this many consecutive ranks instead.
        ranks: Use these groups instead, such as `[[0, 2], [1, 3]]`. A group's first rank takes the top rows.
    """

    def __init__(self, size: PositiveInt | None = None, ranks: list[list[NonNegativeInt]] | None = None) -> None:
        if size is not None and ranks is not None:
            raise harness.PipelineError("`size` and `ranks` both choose the groups; keep one", key="plugins.distvae")
        self.size = size
        self.ranks = ranks

    @harness.hookimpl(trylast=True)
    def harness_vae_groups(self, layout: harness.Layout) -> Sequence[Sequence[int]] | None:
        if self.ranks is not None:
            return _listed(self.ranks, layout.world_size)
        if self.size is not None:
            return _consecutive(self.size, layout.world_size)
        if "sp" not in layout and "dp" in layout:  # the core derives `sp` only after this hook
            return list(zip(*layout["dp"], strict=False))
        return layout.get("sp")

    @harness.hookimpl(trylast=True)
    def harness_parallelize_vae(self, vae: nn.Module, group: harness.Group) -> nn.Module | None:
        if group.size == 1 or group.rank is None:
            return None
        split = SplitVAE(vae, group)
        check_same_weights(split.whole, group)
        return split

    @harness.hookimpl
    def harness_plan(self, layout: harness.Layout) -> list[str]:
        groups = layout["vae"]
        if len(groups) == layout.world_size:
            return ["every rank runs its VAE alone"]
        lines = [
            f"VAE group {number}: group ranks {_format_ranks(range(len(ranks)))} = global ranks {_format_ranks(ranks)}"
            for number, ranks in enumerate(groups)
        ]
        if len(lines) > GROUPS_SHOWN:
            lines[2:-1] = [f"... {len(lines) - 3} more groups ..."]
        return lines

    @harness.hookimpl
    def harness_estimate(self, dry_run: harness.DryRun) -> None:
        if self.ranks is not None or (self.size or 1) > 1:  # by default a group's members have the same input
            dry_run.notes.append(
                "a split VAE counts one input; its FLOPs and bytes multiply where members' inputs differ"
            )


def _consecutive(size: int, world_size: int) -> list[range]:
    if world_size % size:
        fitting = ", ".join(str(divisor) for divisor in range(1, world_size + 1) if world_size % divisor == 0)
        message = f"{world_size} ranks do not divide into VAE groups of {size}; use one of {fitting}"
        raise harness.PipelineError(message, key="plugins.distvae.size")
    return [range(first, first + size) for first in range(0, world_size, size)]


def _listed(groups: list[list[int]], world_size: int) -> list[list[int]]:
    counts = Counter(rank for group in groups for rank in group)
    if outside := sorted(rank for rank in counts if rank >= world_size):
        message = f"this run has ranks 0 to {world_size - 1}, not {_format_ranks(outside)}; use those, or add devices"
    elif repeated := sorted(rank for rank, count in counts.items() if count > 1):
        message = f"these ranks are listed more than once: {_format_ranks(repeated)}; give each rank one place"
    elif absent := [rank for rank in range(world_size) if rank not in counts]:
        message = f"these ranks are in no group: {_format_ranks(absent)}; list them ([{absent[0]}] runs its VAE alone)"
    elif not all(groups):
        message = "a group is empty; leave it out"
    else:
        return groups
    raise harness.PipelineError(message, key="plugins.distvae.ranks")


def _format_ranks(ranks: Sequence[int]) -> str:
    if len(ranks) <= 8:
        return ", ".join(map(str, ranks))
    regular = len({after - before for before, after in pairwise(ranks)}) == 1
    return f"{', '.join(map(str, ranks[: 2 if regular else 7]))}, ..., {ranks[-1]}"
