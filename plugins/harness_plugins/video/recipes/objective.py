"""The teacher-forced flow-matching loss.

A clip is split into blocks here, [B, blocks, C, frames, H, W], and each sequence peer takes an equal run of them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import harness
from harness_plugins.video.recipes.chance import Chance
from harness_plugins.video.recipes.recycling import Corrupted, Recycler
from harness_plugins.video.wan.attention import TeacherForcing
from harness_plugins.video.wan.clips import Clips
from harness_plugins.video.wan.flow import TIMESTEPS, Flow
from harness_plugins.video.wan.transformer import CausalWanTransformer


@dataclass(frozen=True)
class Objective:
    """Computes the loss of a batch. `VideoDiffusion` builds one for each training or evaluation step.

    It noises each block, corrupts the inputs with recycled errors, runs the transformer once, and hands the new
    errors to the `recycler`.
    """

    transformer: CausalWanTransformer
    block_frames: int
    flow: Flow
    peers: harness.Group
    image_share: float = 0.0
    caption_dropout: float = 0.0
    context_noise: float = 0.0
    recycler: Recycler | None = None

    def __call__(self, clips: Clips, batch: harness.Batch, generator: Callable[..., torch.Generator]) -> Tensor:
        """This rank's part of each sample's loss [B], zero for padding. The peers' parts add up to its mean."""
        size, device = self.block_frames, clips.latents.device
        valid = clips.valid.unflatten(1, (-1, size)) & batch.real[:, None, None]
        positions = own_positions(valid.shape[1], self.peers)
        own = slice(positions.start, positions.stop)
        latents = clips.latents.unflatten(2, (-1, size)).transpose(1, 2)[:, own]
        chance = Chance.draw(generator, batch.places, positions, latents[0, 0], self.context_noise > 0)

        given = torch.zeros_like(valid)
        given[:, 0, 0] = chance.happens("image", self.image_share)
        counted = valid & ~given
        weights = self.flow.weights(chance.timesteps)[..., None] * counted[:, own]
        weights = weights / counted.sum(dim=(1, 2), keepdim=True).clamp(min=1)

        def spread(frames: Tensor) -> Tensor:
            return frames.to(device)[:, :, None, :, None, None]

        # Real frames see the padded ones of their block, so what those hold must not matter.
        latents = latents.where(spread(valid[:, own]), 0)
        noisy = spread(~given[:, own])
        levels = spread(self.flow.levels(chance.timesteps)[..., None]) * noisy
        context, dirty, noise = self._corrupt(latents, chance)
        context, dirty = context.where(noisy, latents), dirty.where(noisy, latents)

        dropped = chance.happens("no caption", self.caption_dropout).tolist()
        text = torch.stack([clips.text(position, size, dropped) for position in positions], dim=1)
        miss = self._predict(context, (1 - levels) * dirty + levels * noise, levels, text) - (noise - latents)
        if self.recycler is not None:
            self.recycler.collect(miss.detach() * noisy, levels, dirty - latents, valid[:, own].all(dim=2), chance)
        return torch.sum(miss.square().mean(dim=(2, 4, 5)) * weights.to(device), dim=(1, 2))

    def _corrupt(self, latents: Tensor, chance: Chance) -> Corrupted:
        clean = Corrupted(latents, latents, chance.noise)
        corrupted = clean if self.recycler is None else self.recycler.inject(latents, chance)
        if chance.context_noise is None:
            return corrupted
        return corrupted._replace(context=corrupted.context + self.context_noise * chance.context_noise)

    def _predict(self, context: Tensor, noisy: Tensor, levels: Tensor, text: Tensor) -> Tensor:
        """The velocity of `noisy`."""
        frames = torch.cat([context, noisy], dim=3).transpose(1, 2).flatten(2, 3)
        timesteps = torch.cat([torch.zeros_like(levels), levels * TIMESTEPS], dim=3).flatten(1)
        velocity: Tensor = self.transformer(frames, timesteps, text, TeacherForcing(self.block_frames, self.peers))
        return torch.unflatten(velocity, 2, (context.shape[1], -1)).transpose(1, 2)[:, :, :, self.block_frames :]


def own_positions(blocks: int, peers: harness.Group) -> range:
    """Which of a clip's `blocks` this rank works on."""
    each, rank = blocks // peers.size, peers.rank or 0
    return range(rank * each, (rank + 1) * each)
