"""All that is random in a step. It depends on a sample's place and a block's position, and never on the rank."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from harness_plugins.video.wan.flow import TIMESTEPS

EVENTS = ("image", "no caption", "clean", "store", "context", "latent", "noise")


@dataclass(frozen=True)
class Chance:
    """The random draws of one step for this rank's blocks. `Objective` makes them, and shares them with `Recycler`."""

    places: Tensor
    """[B]"""
    positions: range
    """This rank's blocks."""
    coins: Tensor
    """[B, events], uniform in 0..1."""
    timesteps: Tensor
    """[B, blocks], on the CPU like all above."""
    noise: Tensor
    """[B, blocks, C, frames, H, W]"""
    context_noise: Tensor | None
    """A second noise like it."""

    @classmethod
    def draw(
        cls,
        generator: Callable[..., torch.Generator],
        places: Tensor,
        positions: range,
        block: Tensor,
        with_context_noise: bool = False,
    ) -> "Chance":
        """Draw from `generator(place)` and `generator(place, position)`, for blocks of `block`'s shape and device."""
        coins = [torch.rand(len(EVENTS), generator=generator(place), dtype=torch.float32) for place in places.tolist()]
        sources = [generator(place, position) for place in places.tolist() for position in positions]
        axes = (len(places), len(positions))
        timesteps = torch.stack([torch.randint(TIMESTEPS, (), generator=source) for source in sources]).view(axes)

        def normal() -> Tensor:
            values = [torch.randn(block.shape, generator=source, dtype=torch.float32) for source in sources]
            return torch.stack(values).view(*axes, *block.shape).to(block.device)

        return cls(places, positions, torch.stack(coins), timesteps, normal(), normal() if with_context_noise else None)

    def happens(self, event: str, share: float) -> Tensor:
        """[B]: true for about `share` of all samples."""
        return self.coins[:, EVENTS.index(event)] < share
