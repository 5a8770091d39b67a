"""The plugin's settings, as its parts read them."""

from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt

from harness_plugins.gather_buffer.blocks import Blocks

Replacement = Literal["random", "fifo", "nearest"]
Sharing = Literal["rank", "node"]
Storage = Literal["native", "int8"]

LANES = "gather_buffer"
"""The group over which `share: node` gathers: one rank of each node."""


@dataclass(frozen=True)
class Settings:
    """The arguments of `GatherBuffer`, which documents them. It hands this to the contents and to the budget."""

    buckets: int
    capacity: int
    by_position: bool
    warmup_steps: int
    replacement: Replacement
    share: Sharing
    storage: Storage
    memory_limit: int | None

    def cell_capacity(self, positions: int) -> int:
        return max(1, self.capacity // positions) if self.by_position else self.capacity

    @property
    def group(self) -> str:
        """The group that exchanges entries during warm-up."""
        if self.share == "node":
            return LANES
        return "dp" if self.by_position else "world"


class Expected(BaseModel):
    """The setting `expect`: what `harness plan` is to assume of a module that opens the store."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    shape: tuple[PositiveInt, ...]
    dtype: Literal["bfloat16", "float16", "float32", "float64"] = "float32"
    buffers: PositiveInt = 1
    positions: PositiveInt = 1
    per_step: PositiveInt | None = None

    def blocks(self) -> Blocks:
        return Blocks(
            names=tuple(map(str, range(self.buffers))),
            shape=self.shape,
            dtype=getattr(torch, self.dtype),
            positions=self.positions,
            per_step=self.per_step,
        )
