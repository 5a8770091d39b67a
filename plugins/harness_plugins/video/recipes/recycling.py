"""Error recycling: the errors of earlier predictions corrupt later inputs, so the model learns to undo them.

The method is Stable Video Infinity's (arXiv 2510.09212), in the block-causal form of LongLive 2.0 (arXiv 2605.18739).
Tensors here are split into blocks: [B, blocks, C, frames, H, W].
"""

from collections.abc import Sequence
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


def fitted(errors: Tensor, shape: Sequence[int]) -> Tensor:
    """`errors` with their last axes cropped to `shape`, or continued by their mirror images.

    An error is added to another clip than the one it came from, so only its size and its grain matter. Both survive
    this, whereas interpolation would smooth them.
    """
    for axis, size in enumerate(shape, start=-len(shape)):
        if (have := errors.shape[axis]) != size:
            place = torch.arange(size, device=errors.device) % (2 * have)
            errors = errors.index_select(axis, torch.minimum(place, 2 * have - 1 - place))
    return errors


@dataclass(frozen=True)
class Recycler:
    """Connects `Objective` to the gather buffer: `inject` adds stored errors, and `collect` stores the new ones.

    The store's blocks have one shape. Errors of clips from other buckets are `fitted` to it, and draws to the clips.
    """

    settings: Recycling
    store: Store

    def inject(self, latents: Tensor, chance: Chance) -> Corrupted:
        settings, dirty = self.settings, ~chance.happens("clean", self.settings.clean)

        def add(buffer: str, blocks: Tensor, use: str, share: float, timesteps: Tensor | None) -> Tensor:
            stored = self.store.blocks.shape
            fits = blocks.shape[2:] == stored
            drawn = self.store.inject(
                buffer,
                blocks if fits else blocks.new_zeros(*blocks.shape[:2], *stored),
                timesteps=timesteps,
                places=chance.places[:, None],
                positions=torch.tensor(chance.positions),
                where=(dirty & chance.happens(use, share))[:, None],
                jitter=settings.jitter,
                key=use,
            )
            return drawn if fits else blocks + fitted(drawn, blocks.shape[2:])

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
        errors = {"latent": latent, "noise": (1 - levels) * miss}
        self.store.add(
            {name: fitted(each, self.store.blocks.shape) for name, each in errors.items()},
            timesteps=chance.timesteps,
            places=chance.places[:, None],
            positions=positions,
            keep=whole & wanted[:, None] & ((positions > 0) | settings.store_first_block),
        )
