"""How each kind of Wan model is shown the frames that a clip starts from, in training and in sampling alike."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Condition:
    """No frames are given, as for T2V. Latents are [B, C, T, H, W] here and in the subclasses."""

    def inputs(self, noisy: Tensor, timesteps: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The transformer's latents, timesteps and image embedding, for a clip that is `noisy` at `timesteps` [B]."""
        return noisy, timesteps, None

    def generated(self, frames: int) -> Tensor:
        """[B or 1, T], on the CPU: the latent frames that the model has to make, and so has a loss on."""
        return torch.ones(1, frames, dtype=torch.bool)

    def completed(self, latents: Tensor) -> Tensor:
        """`latents`, with the given frames in those places that the model does not make."""
        return latents

    def with_errors(self, errors: Tensor) -> Self:
        """With `errors` added to as many of its first latent frames as they have."""
        return self


@dataclass(frozen=True)
class _WithLatents(Condition):
    latents: Tensor

    def with_errors(self, errors: Tensor) -> Self:
        latents = self.latents.clone()
        latents[:, :, : errors.shape[2]] += errors
        return replace(self, latents=latents)


@dataclass(frozen=True)
class InPlace(_WithLatents):
    """TI2V: the given latent frames stand in the clip itself, clean and at timestep 0."""

    given: Tensor
    """[B], on the CPU: how many of the first `latents` are given."""

    def inputs(self, noisy: Tensor, timesteps: Tensor) -> tuple[Tensor, Tensor, None]:
        generated = self.generated(noisy.shape[2]).to(noisy.device)
        return self.completed(noisy), timesteps[:, None] * generated, None

    def generated(self, frames: int) -> Tensor:
        return torch.arange(frames) >= self.given[:, None]

    def completed(self, latents: Tensor) -> Tensor:
        generated = self.generated(latents.shape[2]).to(latents.device)
        return latents.where(generated[:, None, :, None, None], self.latents)


@dataclass(frozen=True)
class InChannels(_WithLatents):
    """I2V: more input channels hold a mask, and the latents of a clip that is grey after the given frames."""

    image: Tensor | None
    time_stride: int

    def inputs(self, noisy: Tensor, timesteps: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        batch, _, *size = noisy.shape
        mask = noisy.new_zeros(batch, self.time_stride, *size)
        # Stable Video Infinity too marks only the first frame, however many are given, so its adapters fit.
        mask[:, :, 0] = 1
        return torch.cat([noisy, mask, self.latents], dim=1), timesteps, self.image
