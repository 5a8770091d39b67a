"""Flow matching: which noise levels training visits, and how much each counts."""

from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor

TIMESTEPS = 1000


@dataclass(frozen=True)
class Flow:
    """The settings under `model.flow`. `Objective` asks it for each timestep's noise level and loss weight."""

    shift: PositiveFloat = 5.0
    """Above 1, moves timesteps towards high noise, in training and in rollouts."""
    weighting: Literal["bell", "uniform"] = "bell"
    """The loss weight over noise levels: a bell around the middle that falls to zero at both ends, or none."""

    def levels(self, timesteps: Tensor) -> Tensor:
        """The noise levels, in (0, 1], of `timesteps` from 0 to 999."""
        even = (timesteps.float() + 1) / TIMESTEPS
        return self.shift * even / (1 + (self.shift - 1) * even)

    def first_at(self, level: float) -> int:
        """The first timestep whose noise level is at least `level`."""
        return int((self.levels(torch.arange(TIMESTEPS)) < level).sum())

    def weights(self, timesteps: Tensor) -> Tensor:
        """The loss weights of `timesteps`. Their mean over all timesteps is 1."""
        if self.weighting == "uniform":
            return torch.ones_like(timesteps, dtype=torch.float32)
        bell = torch.exp(-2 * (self.levels(torch.arange(TIMESTEPS, device=timesteps.device)) - 0.5) ** 2)
        bell -= bell.min()
        return (bell / bell.mean())[timesteps]
