"""Error recycling: the errors of earlier predictions corrupt later inputs, so the model learns to undo them.

The method is Stable Video Infinity's (arXiv 2510.09212), in the block-causal form of LongLive 2.0 (arXiv 2605.18739).
Tensors here are split into blocks: [B, blocks, C, frames, H, W].
"""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from harness_plugins.gather_buffer import Blocks, Store
from harness_plugins.video.recipes.chance import Chance
from harness_plugins.video.wan.flow import TIMESTEPS

Proportion = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Recycling:
    """The settings under `model.recycling`: how often each input gets an error, and which errors are stored."""

    context: Proportion = 0.9
    """How often a sample's context gets latent errors."""
    latent: Proportion = 0.9
    """How often the latents under its noise do."""
    noise: Proportion = 0.01
    """How often its noise gets noise errors."""
    clean: Proportion = 0.2
    """How often a sample gets none of the three."""
    store_clean: Proportion = 0.1
    """How often such a sample's errors are stored."""
    jitter: Proportion = 0.3
    """Each draw is scaled by a factor uniform in 1 +- this."""
    latent_error: Literal["step", "total"] = "step"
    """Store the error that the prediction adds or, as LongLive does, the predicted minus the clean latents."""
    store_first_block: bool = True
    """The first block has no context, so its errors are larger than those that a rollout makes later."""


class Corrupted(NamedTuple):
    """A step's three inputs, after errors have been added to them."""

    context: Tensor
    latents: Tensor
    noise: Tensor


def error_blocks(shape: tuple[int, ...], positions: int, samples: int | None, precision: object) -> Blocks:
    """What is stored for clips of `positions` blocks, `samples` of them in a step, at the Trainer's `precision`."""
    return Blocks(
        names=("latent", "noise"),
        shape=shape,
        dtype=torch.bfloat16 if "16" in str(precision) else torch.float32,
        positions=positions,
        timesteps=TIMESTEPS,
        per_step=samples and samples * positions,
    )


@dataclass(frozen=True)
class Recycler:
    """Connects `Objective` to the gather buffer: `inject` adds stored errors, and `collect` stores the new ones."""

    settings: Recycling
    store: Store

    def inject(self, latents: Tensor, chance: Chance) -> Corrupted:
        settings, dirty = self.settings, ~chance.happens("clean", self.settings.clean)

        def add(buffer: str, blocks: Tensor, use: str, share: float, timesteps: Tensor | None) -> Tensor:
            return self.store.inject(
                buffer,
                blocks,
                timesteps=timesteps,
                places=chance.places[:, None],
                positions=torch.tensor(chance.positions),
                where=(dirty & chance.happens(use, share))[:, None],
                jitter=settings.jitter,
                key=use,
            )

        return Corrupted(
            add("latent", latents, "context", settings.context, None),
            add("latent", latents, "latent", settings.latent, chance.timesteps),
            add("noise", chance.noise, "noise", settings.noise, chance.timesteps),
        )

    def collect(self, miss: Tensor, levels: Tensor, injected: Tensor, whole: Tensor, chance: Chance) -> None:
        """Collective. Store the errors of the blocks that `whole` [B, blocks] marks as free of padding.

        `miss` is the predicted minus the true velocity at noise `levels`, and `injected` the latents' own error.
        """
        settings, positions = self.settings, torch.tensor(chance.positions)
        latent = -levels * miss
        if settings.latent_error == "total":
            latent += (1 - levels) * injected
        wanted = ~chance.happens("clean", settings.clean) | chance.happens("store", settings.store_clean)
        self.store.add(
            {"latent": latent, "noise": (1 - levels) * miss},
            timesteps=chance.timesteps,
            places=chance.places[:, None],
            positions=positions,
            keep=whole & wanted[:, None] & ((positions > 0) | settings.store_first_block),
        )
