"""The LightningModule that fills a latent cache."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

import harness
from harness_plugins.video.cache.files import write_clip
from harness_plugins.video.data.dataset import from_bytes
from harness_plugins.video.wan.encoders import WithEncoders
from harness_plugins.video.wan.sources import Config, Sources


class LatentEncoder(WithEncoders):
    """Fills a `LatentCache` in a `predict` stage. `pretrained` and `vae` are those of the `VideoDiffusion` to come."""

    def __init__(self, pretrained: str | None = None, *, vae: Config | None = None) -> None:
        super().__init__(Sources(pretrained, vae=vae))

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
        latents = self.codec.encode(from_bytes(torch.stack(padded)))
        if context.groups["sp"].rank == 0:
            for clip, own in zip(batch[: context.batch.count], latents, strict=False):
                write_clip(clip, own[:, : 1 + (len(clip["valid"]) - 1) // self.codec.time_stride], embeddings)
