"""Wan's rotary position embedding, worked out for any frame instead of read from a table that ends."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

THETA = 10_000.0


@dataclass(frozen=True)
class Rotary:
    """Rotates the queries or keys of frames of `rows` x `columns` tokens."""

    head_dim: int
    rows: int
    columns: int
    device: torch.device

    def at(self, frames: range) -> Tensor:
        """The turns that put tokens at `frames` and at their own row and column.

        They are cosines and sines, [T, tokens, 1, head_dim/2, 2].
        """
        return self._turns(self._count(frames.start, frames.stop), self.rows, self.columns)

    def at_times(self, times: Sequence[Sequence[float]]) -> Tensor:
        """As `at`, for each sample's own `times` [B, T], which may lie between frames."""
        return self._turns(torch.tensor(times, dtype=torch.float64, device=self.device), self.rows, self.columns)

    def later_by(self, frames: int | Sequence[Sequence[int]]) -> Tensor:
        """The turns that move tokens which are rotated already on in time: all alike, or each of [B, T] its own way."""
        return self._turns(torch.atleast_1d(torch.tensor(frames, dtype=torch.float64, device=self.device)), 1, 1)

    def _turns(self, times: Tensor, rows: int, columns: int) -> Tensor:
        spatial = self.head_dim // 6
        parts = (
            self._axis(times, self.head_dim // 2 - 2 * spatial)[..., None, None, :],
            self._axis(self._count(0, rows), spatial)[:, None],
            self._axis(self._count(0, columns), spatial),
        )
        grid = torch.cat([part.expand(*times.shape, rows, columns, -1) for part in parts], dim=-1)
        return torch.view_as_real(grid.flatten(-3, -2).unsqueeze(-2))

    def _axis(self, positions: Tensor, pairs: int) -> Tensor:
        speeds = THETA ** -(self._count(0, pairs) / pairs)
        return torch.exp(1j * (positions[..., None] * speeds)).to(torch.complex64)

    def _count(self, start: int, stop: int) -> Tensor:
        # In float32 the angles of late frames would lose the differences between neighbours.
        return torch.arange(start, stop, dtype=torch.float64, device=self.device)


def rotate(heads: Tensor, turns: Tensor) -> Tensor:
    """Turn each pair of neighbouring channels of `heads` [..., head_dim]."""
    pairs = heads.float().contiguous().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():
        # Inductor generates no code for complex numbers, and fuses these products into one kernel anyway.
        (x, y), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
        turned = torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns))
    return turned.flatten(-2).type_as(heads)
