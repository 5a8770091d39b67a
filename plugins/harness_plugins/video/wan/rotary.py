"""Wan's rotary position embedding, worked out for any frame instead of read from a table that ends."""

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
        return self._turns(frames, range(self.rows), range(self.columns))

    def later_by(self, frames: int) -> Tensor:
        """The turns that move tokens which are rotated already on in time."""
        return self._turns(range(frames, frames + 1), range(1), range(1))

    def _turns(self, frames: range, rows: range, columns: range) -> Tensor:
        spatial = self.head_dim // 6
        parts = (
            self._axis(frames, self.head_dim // 2 - 2 * spatial)[:, None, None],
            self._axis(rows, spatial)[None, :, None],
            self._axis(columns, spatial)[None, None, :],
        )
        grid = torch.cat([part.expand(len(frames), len(rows), len(columns), -1) for part in parts], dim=-1)
        return torch.view_as_real(grid.flatten(1, 2).unsqueeze(2))

    def _axis(self, positions: range, pairs: int) -> Tensor:
        # In float32 the angles of late frames would lose the differences between neighbours.
        steps = torch.arange(positions.start, positions.stop, dtype=torch.float64, device=self.device)
        speeds = THETA ** -(torch.arange(pairs, dtype=torch.float64, device=self.device) / pairs)
        return torch.exp(1j * steps.outer(speeds)).to(torch.complex64)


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
