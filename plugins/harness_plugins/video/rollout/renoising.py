"""The sampler of distilled models, which predicts the clean block at each step and noises it afresh for the next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from harness_plugins.video.rollout.sampler import Sampler
from harness_plugins.video.wan.attention import Cached
from harness_plugins.video.wan.flow import TIMESTEPS


class Denoised(NamedTuple):
    """A finished block, and the input of the step that gave it."""

    clean: Tensor
    """[B, C, block_frames, H, W]"""
    noisy: Tensor
    levels: Tensor
    """[block_frames]: the noise level of each frame of `noisy`, which is 0 for a given one."""


@dataclass(frozen=True, kw_only=True)
class RenoisingSampler(Sampler):
    """Samples for `rollout.scheduler: renoise`. Distillation trains through the same steps, one block at a time."""

    levels: Sequence[float]
    """The noise level of each step, from 1 down."""
    fresh_noise: Iterator[Tensor]
    """A block of noise for each step but a block's first."""

    def denoise(self, noise: Tensor, given: Tensor, captions: Tensor, cache: Cached) -> Denoised:
        """Make a block that starts with the frames of `given`, which may be none."""
        given, known = given.type_as(noise), given.shape[2]
        unknown = (torch.arange(self.block_frames, device=noise.device) >= known).type_as(noise)
        clean = noise
        for step, level in enumerate(self.levels):
            noisy = torch.lerp(clean, next(self.fresh_noise), level) if step else noise
            noisy, levels = torch.cat([given, noisy[:, :, known:]], dim=2), level * unknown
            clean = noisy - levels[:, None, None] * self.velocity(noisy, levels * TIMESTEPS, captions, cache)
            self.on_step()
        return Denoised(clean, noisy, levels)

    def repeat_last_step(self, block: Denoised, captions: Tensor, cache: Cached) -> tuple[Tensor, slice]:
        """This rank's frames of `block.clean` once more, now with their gradient, and which frames those are."""
        each = self.block_frames // (cache.peers.size if cache.peers else 1)
        first = each * (cache.peers.rank or 0) if cache.peers else 0
        own = slice(first, first + each)
        velocity = self.own_velocity(block.noisy, block.levels * TIMESTEPS, captions, cache)
        return block.noisy[:, :, own] - block.levels[own, None, None] * velocity, own

    def _denoise(self, block: Tensor, given: Tensor, captions: Tensor, cache: Cached) -> Tensor:
        return self.denoise(block, given, captions, cache).clean
