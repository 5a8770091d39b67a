"""The two losses of distribution matching distillation (DMD, arXiv 2311.18828, and DMD2, arXiv 2405.14867).

Latents are [B, C, T, H, W], and hold whole blocks. At the noise level s, a velocity v implies the clean x0 = x - s v.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

LEVELS = (0.02, 0.98)
"""The noise levels at which rollouts are scored. Beyond them the two scores differ by little but their errors."""


@dataclass(frozen=True)
class Noised:
    """Frames that the student has made, as the teacher and the critic get to see them."""

    clean: Tensor
    noise: Tensor
    levels: Tensor
    """[B, T]"""

    @cached_property
    def noisy(self) -> Tensor:
        return torch.lerp(self.clean, self.noise, self.levels[:, None, :, None, None])

    def denoised(self, velocity: Tensor) -> Tensor:
        return self.noisy - self.levels[:, None, :, None, None] * velocity


Score = Callable[[Noised, Tensor], Tensor]
"""From a sample and its captions to the velocity."""


@dataclass(frozen=True)
class Matching:
    """The teacher knows the true videos and the critic the student's, so their difference says how to move a sample."""

    teacher: Score
    critic: Score
    guidance: float
    block_frames: int

    def critic_losses(self, sample: Noised, text: Tensor) -> Tensor:
        """Each frame's flow-matching loss, [B, T]."""
        return (self.critic(sample, text) - (sample.noise - sample.clean)).square().mean(dim=(1, 3, 4))

    @torch.no_grad()
    def gradient(self, sample: Noised, text: Tensor, negative: Tensor | None) -> Tensor:
        """The gradient of the KL divergence from the teacher with respect to `sample.clean`, scaled block by block."""
        velocity = self.teacher(sample, text)
        if negative is not None:
            velocity = torch.lerp(self.teacher(sample, negative), velocity, self.guidance)
        # The critic's x0 less the teacher's. It is small, and would lose digits if each were worked out first.
        gap = sample.levels[:, None, :, None, None] * (velocity - self.critic(sample, text))
        # Dividing by the teacher's own error gives all noise levels a like weight. A given block has no error.
        errors = (sample.clean - sample.denoised(velocity)).abs().mean(dim=(1, 3, 4))
        scale = errors.unflatten(1, (-1, self.block_frames)).mean(dim=2).clamp(min=1e-8)
        return torch.div(gap, scale.repeat_interleave(self.block_frames, dim=1)[:, None, :, None, None])


def student_losses(made: Tensor, gradient: Tensor) -> Tensor:
    """For each frame, [B, T], half the mean square of `gradient`, as a loss that sends `gradient` back into `made`."""
    # This is (x - detach(x - g)) ** 2, in an order in which x does not round away the small g.
    return (made - made.detach() + gradient).square().mean(dim=(1, 3, 4)) / 2
