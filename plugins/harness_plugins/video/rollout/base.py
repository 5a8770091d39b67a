"""What all recipes share of a rollout: from a batch to its files, in `predict` stages and in previews."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import harness
from harness_plugins.video.cache.module import LatentCache
from harness_plugins.video.recipes.clips import Clips
from harness_plugins.video.rollout.film import Film, Written
from harness_plugins.video.rollout.sampler import Rollout
from harness_plugins.video.wan.encoders import WithEncoders
from harness_plugins.video.wan.text import Texts


@dataclass(frozen=True)
class Start:
    """All that a recipe makes the videos of one batch from."""

    batch: Mapping[str, Any]
    """As the loader gave it. One from the latent cache has no `video`."""
    clips: Clips
    """The latents of the `rollout.given` frames, which may be none, and the captions."""
    negative: Tensor | None
    """[B, tokens, text_dim]: the negative prompt, or `None` without guidance."""
    noise: Callable[[int, int], Tensor]
    """`noise(position, frames)` is [B, C, frames, H, W], and depends on the seed, the name and the position alone."""
    peers: harness.Group
    """The ranks that make the same videos."""
    on_step: Callable[[], object]
    """To be called after each denoising step, for the progress bar."""


class RollsOut(WithEncoders):
    """The base of every recipe. It validates, previews and predicts, and the recipe says how frames are made.

    A recipe sets `rollout`, and implements `evaluate`, `make_frames` and `denoising_steps`.
    """

    rollout: Rollout
    writes_rollouts = True
    """False in `harness estimate`, whose frames have no values."""

    def evaluate(self, name: str, batch: Mapping[str, Any]) -> None:
        """Log the loss of `batch` as `name`."""
        raise NotImplementedError

    def make_frames(self, start: Start) -> Iterator[Tensor]:
        """Yield consecutive pieces [B, 3, T, H, W] of the videos, given frames first, until no more are asked for."""
        raise NotImplementedError

    def denoising_steps(self) -> int:
        """How often a rollout calls `Start.on_step`."""
        raise NotImplementedError

    def on_denoising_step(self) -> None:
        """Does nothing. `harness generate` puts its progress bar here."""

    def load_stage_encoders(self) -> None:
        """Load those of the VAE and the text encoder that this stage needs. Call it last in `configure_model`."""
        data = getattr(self.trainer, "datamodule", None) if self.in_a_stage else None
        if isinstance(data, LatentCache):
            # The cache holds latents and embeddings, so only previews need the VAE, to decode.
            self.load_encoders(vae=self.rollout.previews > 0 and data.validates(), text=False)
        else:
            self.load_encoders(vae=self.in_a_stage, text=self.in_a_stage)

    def validation_step(self, batch: Mapping[str, Any], batch_idx: int) -> dict[str, list[Written]]:
        self.evaluate("val_loss", batch)
        if batch_idx >= self.rollout.previews or self.trainer.sanity_checking:
            return {"rollouts": []}
        folder = harness.context(self.trainer).folder / "previews" / f"step-{self.global_step}"
        return {"rollouts": self._roll_out(batch, folder)}

    def test_step(self, batch: Mapping[str, Any], batch_idx: int) -> None:
        self.evaluate("test_loss", batch)

    def predict_step(self, batch: Mapping[str, Any], batch_idx: int) -> list[Written]:
        return self._roll_out(batch, harness.context(self.trainer).folder)

    def encode_batch(self, batch: Mapping[str, Any], frames: int, prompts: Iterable[str]) -> Clips:
        """At most the first `frames` frames of a batch, with embeddings for its captions and for `prompts`."""
        geometry, captions = self.geometry, batch["captions"]
        if "latents" in batch:
            latents, embeddings = batch["latents"][:, :, : geometry.latent_frames(frames)], batch["embeddings"]
        else:
            latents = self.encode_video(batch["video"][:, :, :frames])
            embeddings = self.encode_text([*prompts, *(caption for each in captions for caption in each)])
        valid, shot = (each[:, :: geometry.time_stride].cpu() for each in (batch["valid"][:, :frames], batch["shot"]))
        return Clips(latents, valid, shot, captions, Texts(embeddings, geometry.text_dim, self.device))

    def _roll_out(self, batch: Mapping[str, Any], folder: Path) -> list[Written]:
        context, settings = harness.context(self.trainer), self.rollout
        names = batch["name"]
        pieces = self.make_frames(self._start(batch))
        truth = None
        if settings.compare:
            truth = batch["video"] if "video" in batch else next(self.codec.decode([batch["latents"]]))
        # Sequence peers make the same videos, so only the first writes them, and it leaves out padded samples.
        writes = context.groups["sp"].rank == 0 and self.writes_rollouts
        films = [
            Film(folder, name, settings, None if truth is None else truth[index][:, batch["valid"][index]])
            for index, name in enumerate(names[: context.batch.count] if writes else [])
        ]
        return Film.record(films, pieces, settings.frames)

    def _start(self, batch: Mapping[str, Any]) -> Start:
        context, settings = harness.context(self.trainer), self.rollout
        names: Sequence[str] = batch["name"]
        guided = settings.guidance != 1
        clips = self.encode_batch(batch, settings.given, [settings.negative_prompt] if guided else [])

        def noise(position: int, frames: int) -> Tensor:
            shape = (self.geometry.channels, frames, *clips.latents.shape[3:])
            sources = (context.generator("rollout", name, position) for name in names)
            values = [torch.randn(shape, generator=source, dtype=torch.float32) for source in sources]
            return torch.stack(values).to(self.device)

        negative = clips.texts([settings.negative_prompt] * len(names)) if guided else None
        return Start(batch, clips, negative, noise, context.groups["sp"], self.on_denoising_step)
