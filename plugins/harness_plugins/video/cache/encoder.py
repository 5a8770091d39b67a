"""The LightningModule that fills a latent cache."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pydantic import PositiveInt

import harness
from harness_plugins.video.cache.files import write_clip
from harness_plugins.video.data.dataset import from_bytes
from harness_plugins.video.wan.encoders import WithEncoders
from harness_plugins.video.wan.sources import Config, Sources


class LatentEncoder(WithEncoders):
    """Fills a `LatentCache` in a `predict` stage. Its arguments are those of the recipe to come."""

    def __init__(
        self, pretrained: str | None = None, *, vae: Config | None = None, motion_frames: PositiveInt = 1
    ) -> None:
        super().__init__(Sources(pretrained, vae=vae), motion_frames)

    def configure_model(self) -> None:
        if self.vae is None:
            self.load_encoders(vae=True, text=self.in_a_stage)

    def predict_step(self, batch: Sequence[Mapping[str, Any]], batch_idx: int) -> None:
        context = harness.context(self.trainer)
        embeddings = self.encode_text(text for clip in batch for text in (*clip["captions"], *clip["prompts"]))
        # Padded to one length, for one call on every rank. Both kinds of VAE encode a frame without the later ones.
        longest = max(clip["video"].shape[1] for clip in batch)
        padded = [
            torch.nn.functional.pad(clip["video"], (0, 0, 0, 0, 0, longest - len(clip["valid"]))) for clip in batch
        ]
        video = from_bytes(torch.stack(padded))
        latents, conditions = self.codec.encode(video), self.encode_conditions(video)
        if context.groups["sp"].rank != 0:
            return
        for index, clip in enumerate(batch[: context.batch.count]):
            frames = 1 + (len(clip["valid"]) - 1) // self.codec.time_stride
            own = {
                name: each[index, :, :frames] if each.ndim == 5 else each[index] for name, each in conditions.items()
            }
            write_clip(clip, latents[index, :, :frames], embeddings, own)
