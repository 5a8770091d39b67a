"""Training a small VAE of single frames, for runs that have no pretrained one."""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl import AutoencoderKL
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, mse_loss

import harness
from harness_plugins.video.recipes.optimizer import AdamW
from harness_plugins.video.wan.sources import Config, Sources


class FrameAutoencoder(LightningModule):
    """Trains an `AutoencoderKL` to reconstruct frames from its posterior means.

    In place of a KL term, the first three latent channels are drawn towards a thumbnail of the frame and the others
    towards zero. That fixes their scale, and saves a tiny network hundreds of steps in which it would learn no colour.

    Args:
        vae: The config.
        frames: How many frames of each clip to train on, evenly spaced.
        latent_noise: The deviation of the noise that the decoder learns to ignore.
    """

    def __init__(
        self,
        vae: Config,
        frames: PositiveInt = 2,
        latent_noise: NonNegativeFloat = 0.03,
        optimizer: AdamW | None = None,
    ) -> None:
        super().__init__()
        self.vae = Sources(None, vae=vae).load_vae().requires_grad_(True).train()
        if not isinstance(self.vae, AutoencoderKL) or self.vae.config["latent_channels"] < 4:
            raise harness.PipelineError("give an AutoencoderKL with at least 4 `latent_channels`", key="model.vae")
        self.frames, self.latent_noise, self.adamw = frames, latent_noise, optimizer or AdamW()

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        return self.adamw.configure(self)

    def training_step(self, batch: Mapping[str, Any], batch_idx: int) -> Tensor:
        video = batch["video"]
        spacing = max(1, video.shape[2] // self.frames)
        frames = video[:, :, : spacing * self.frames : spacing].transpose(1, 2).flatten(0, 1)
        latents = self.vae.encode(frames).latent_dist.mean
        error = mse_loss(self.vae.decode(latents + self.latent_noise * torch.randn_like(latents)).sample, frames)
        thumbnail = mse_loss(latents[:, :3], adaptive_avg_pool2d(frames, latents.shape[2:]))
        self.log("error", error, prog_bar=True, sync_dist=True, batch_size=len(video))
        loss: Tensor = error + 0.3 * thumbnail + 0.003 * latents[:, 3:].square().mean()
        return loss

    def validation_step(self, batch: Mapping[str, Any], batch_idx: int) -> None:
        frames = batch["video"].transpose(1, 2).flatten(0, 1)
        self.log("val_error", mse_loss(self.vae(frames).sample, frames), prog_bar=True, batch_size=len(batch["video"]))
