"""Entries on their way into a store."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from harness import Group

_LABEL_BYTES = 3 * 8


@dataclass(frozen=True, eq=False)
class Entries:
    """n entries, where n may be 0: what `harness_gather_buffer` takes and returns. Their order does not matter."""

    blocks: dict[str, Tensor]
    """For each buffer, (n, *shape), on any device. A hook wrapper may swap the tensors for the length of its call."""
    timesteps: Tensor
    """(n,) float64, on the CPU like `places` and `positions`."""
    places: Tensor
    """(n,) int64: the sample's place in the global batch."""
    positions: Tensor
    """(n,) int64: the block's position in its whole sample."""
    by_position: bool
    """Whether the store is keyed by position."""

    def __len__(self) -> int:
        return self.timesteps.shape[0]

    def items(self, name: str) -> Iterator[tuple[Tensor, float, int | None]]:
        """The buffer `name` as `(block, timestep, position)`; the position is `None` unless `by_position`."""
        positions = self.positions.tolist() if self.by_position else [None] * len(self)
        return zip(self.blocks[name], self.timesteps.tolist(), positions, strict=True)

    def select(self, which: Tensor) -> Entries:
        """The entries that a mask or indices on the CPU pick."""
        index = which.nonzero().flatten() if which.dtype == torch.bool else which
        return Entries(
            {
                name: part.index_select(0, index.to(part.device, non_blocking=True))
                for name, part in self.blocks.items()
            },
            self.timesteps[index],
            self.places[index],
            self.positions[index],
            self.by_position,
        )

    @staticmethod
    def concat(parts: Sequence[Entries]) -> Entries:
        """The entries of one or more `parts`."""
        return Entries(
            {name: torch.cat([part.blocks[name] for part in parts]) for name in parts[0].blocks},
            torch.cat([part.timesteps for part in parts]),
            torch.cat([part.places for part in parts]),
            torch.cat([part.positions for part in parts]),
            parts[0].by_position,
        )

    def all_gather(self, group: Group) -> Entries:
        """The entries of all members, however many each has. It takes two collectives, and none in a group of one."""
        if group.size == 1:
            return self
        return self._unpack(torch.cat(group.all_gather(self._pack(), uneven=True)))

    def _pack(self) -> Tensor:
        """A row of bytes for each entry: its labels, then its blocks."""
        device = next(iter(self.blocks.values())).device
        rows = torch.empty(len(self), sum(self._widths()), dtype=torch.uint8, device=device)
        labels, blocks = self._split(rows)
        columns = [self.timesteps.view(torch.int64), self.places, self.positions]
        labels.copy_(torch.stack(columns, dim=1).view(torch.uint8), non_blocking=True)
        for name, part in blocks.items():
            part.copy_(self.blocks[name].detach())
        return rows

    def _unpack(self, rows: Tensor) -> Entries:
        labels, blocks = self._split(rows)
        # A copy, because a row's length need not be a multiple of 8.
        labels = labels.to("cpu", copy=True).flatten().view(torch.int64).view(len(rows), 3)
        timesteps, places, positions = labels.T.contiguous()
        return Entries(blocks, timesteps.view(torch.float64), places, positions, self.by_position)

    def _widths(self) -> list[int]:
        return [_LABEL_BYTES, *(math.prod(part.shape[1:]) * part.element_size() for part in self.blocks.values())]

    def _split(self, rows: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Views of `rows`: the labels' bytes, and blocks like these entries'."""
        labels, *parts = rows.split(self._widths(), dim=1)
        return labels, {
            name: part.view(like.dtype).view(len(rows), *like.shape[1:])
            for (name, like), part in zip(self.blocks.items(), parts, strict=True)
        }
