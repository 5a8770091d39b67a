"""What all recipes share of a rollout: from a batch to its files, in `predict` stages and in previews."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import harness
from harness_plugins.video.cache.module import LatentCache
from harness_plugins.video.data import VideoItem, collate
from harness_plugins.video.rollout import previews
from harness_plugins.video.rollout.film import Film, Written
from harness_plugins.video.rollout.sampler import Rollout
from harness_plugins.video.wan.clips import Clips
from harness_plugins.video.wan.encoders import WithEncoders
from harness_plugins.video.wan.text import Texts, embed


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
    _embeddings: Mapping[str, Tensor] | None = None
    """Of the texts that the loss or previews need and the latent cache does not hold."""

    def evaluate(self, name: str, batch: Mapping[str, Any]) -> None:
        """Log the loss of `batch` as `name`."""
        raise NotImplementedError

    def make_frames(self, start: Start) -> Iterator[Tensor]:
        """Yield consecutive pieces [B, 3, T, H, W] of the videos, given frames first, until no more are asked for."""
        raise NotImplementedError

    def denoising_steps(self) -> int:
        """How often a rollout calls `Start.on_step`."""
        raise NotImplementedError

    @property
    def texts_for_loss(self) -> list[str]:
        """The texts that the loss needs beside each sample's captions and the empty one."""
        return []

    def on_denoising_step(self) -> None:
        """Does nothing. `harness generate` puts its progress bar here."""

    def load_stage_encoders(self) -> None:
        """Load those of the VAE and the text encoder that this stage needs. Call it last in `configure_model`."""
        if self.in_a_stage and isinstance(self._data, LatentCache):
            # The cache holds latents and embeddings, so only previews need the VAE.
            self.load_encoders(vae=self.has_previews, text=False)
        else:
            self.load_encoders(vae=self.in_a_stage, text=self.in_a_stage)

    @property
    def has_previews(self) -> bool:
        """Whether the validations of this stage, if it has any, roll anything out."""
        return self._previews_clips or bool(self._fixed_prompts)

    def setup(self, stage: str) -> None:
        if stage in ("fit", "validate") and self._fixed_prompts:
            previews.validate_in_any_case(self._data)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self._embed_uncached()  # Now, since the optimizer's state has not yet taken the device's memory.

    def on_validation_start(self) -> None:
        self._embed_uncached()

    def encode_text(self, captions: Iterable[str]) -> dict[str, Tensor]:
        return dict(self._embeddings) if self._embeddings else super().encode_text(captions)

    def validation_step(self, batch: Mapping[str, Any], batch_idx: int) -> dict[str, list[Written]]:
        context, has_clips = harness.context(self.trainer), bool(batch["name"])
        if has_clips:
            self.evaluate("val_loss", batch)
        rollouts: list[Written] = []
        if not self.trainer.sanity_checking:
            folder = context.folder / "previews" / f"step-{self.global_step}"
            if has_clips and batch_idx < self.rollout.previews:
                rollouts += self._roll_out(batch, context.batch.count, folder)
            if batch_idx == 0:
                rollouts += self._roll_out_fixed_prompts(folder)
        return {"rollouts": rollouts}

    def test_step(self, batch: Mapping[str, Any], batch_idx: int) -> None:
        self.evaluate("test_loss", batch)

    def predict_step(self, batch: Mapping[str, Any], batch_idx: int) -> list[Written]:
        context = harness.context(self.trainer)
        return self._roll_out(batch, context.batch.count, context.folder)

    def encode_batch(self, batch: Mapping[str, Any], frames: int, prompts: Iterable[str]) -> Clips:
        """At most the first `frames` frames of a batch, with embeddings for its captions and for `prompts`."""
        geometry, captions = self.geometry, batch["captions"]
        if "latents" in batch:
            latents = batch["latents"][:, :, : geometry.latent_frames(frames)]
            embeddings = {**(self._embeddings or {}), **batch["embeddings"]}
        else:
            latents = self.encode_video(batch["video"][:, :, :frames])
            embeddings = self.encode_text([*prompts, *(caption for each in captions for caption in each)])
        valid, shot = (each[:, :: geometry.time_stride].cpu() for each in (batch["valid"][:, :frames], batch["shot"]))
        return Clips(latents, valid, shot, captions, Texts(embeddings, geometry.text_dim, self.device))

    @property
    def _data(self) -> Any:
        return getattr(self.trainer, "datamodule", None)

    @property
    def _previews_clips(self) -> bool:
        return self.rollout.previews > 0 and (not isinstance(self._data, LatentCache) or self._data.validates())

    @cached_property
    def _fixed_prompts(self) -> list[VideoItem]:
        validates = self.trainer.state.fn in ("fit", "validate") and self.trainer.limit_val_batches
        return previews.fixed_prompts(self.rollout, self._data) if validates and self.writes_rollouts else []

    def _embed_uncached(self) -> None:
        """Embed the texts that the loss and previews need, and that the latent cache lacks. Collective.

        A stage on the cache has no text encoder, so one rank loads it for a moment.
        """
        cache, settings = self._data, self.rollout
        if self._embeddings is not None or not isinstance(cache, LatentCache) or self.sources.pretrained is None:
            return
        texts = [
            text for item in self._fixed_prompts for text in (*item["captions"], *self.prompts_for([item["captions"]]))
        ]
        if self._previews_clips:
            marks_cuts = settings.cut_prefix and self.writes_rollouts
            captions = [sample.captions for sample in cache.videos.dataset("eval").samples] if marks_cuts else []
            texts += [text for text in self.prompts_for(captions) if text not in ("", *cache.prompts)]
        texts += filter(None, self.texts_for_loss)
        self._embeddings = self._embed_on_one_rank(texts) if texts else {}

    def _embed_on_one_rank(self, texts: Sequence[str]) -> dict[str, Tensor]:
        world, embeddings = harness.context(self.trainer).groups["world"], {}
        if world.rank == 0:
            dtype = torch.bfloat16 if str(self.trainer.precision).startswith("bf16") else torch.float32
            with self.same_on_all_ranks():  # Whatever loading draws must not change the training of this rank.
                tokenizer, encoder = self.sources.load_text_encoder(dtype)
            encoder.to(self.device)
            for text in dict.fromkeys(texts):
                embeddings[text] = embed(tokenizer, encoder, [text], self.device)[text].cpu()
        return {text: each.to(self.device) for text, each in world.broadcast_object(embeddings, src=0).items()}

    def prompts_for(self, captions: Iterable[Sequence[str]]) -> list[str]:
        """The texts that rollouts of samples with these `captions` need beside them."""
        settings = self.rollout
        texts = [settings.negative_prompt] if settings.guidance != 1 else []
        if settings.cut_prefix:
            texts += [settings.after_cut(each, self.data_prefix) for own in captions if own[1:] for each in own]
        return texts

    @property
    def data_prefix(self) -> str:
        """The `cut_prefix` that the data has put before captions already."""
        videos = previews.videos_of(self._data)
        return "" if videos is None else videos.cut_prefix

    def _roll_out_fixed_prompts(self, folder: Path) -> list[Written]:
        settings, rollouts = self.rollout, []
        try:
            for item, is_real in previews.share_of(self._fixed_prompts, harness.context(self.trainer).groups["dp"]):
                # `given` and `compare` speak of clips. A prompt has an image or no frames, and no true video.
                self.rollout = replace(settings, given=item["video"].shape[1], compare=False)
                batch = collate([item])
                batch["video"] = batch["video"].to(self.device)
                rollouts += self._roll_out(batch, int(is_real), folder)
        finally:
            self.rollout = settings
        return rollouts

    def _roll_out(self, batch: Mapping[str, Any], real: int, folder: Path) -> list[Written]:
        """Roll out all samples of `batch`, and write the first `real` ones: the others are padding."""
        context, settings = harness.context(self.trainer), self.rollout
        pieces = self.make_frames(self._start(batch))
        truth = None
        if settings.compare:
            truth = batch["video"] if "video" in batch else next(self.codec.decode([batch["latents"]]))
        # Sequence and tensor peers make the same videos, so only the first writes them.
        writes = self.writes_rollouts and not any(
            context.groups[name].rank for name in ("sp", "tp") if name in context.groups
        )
        films = []
        for index in range(real if writes else 0):
            own_truth = None if truth is None else truth[index][:, batch["valid"][index]]
            films.append(Film(folder, batch["name"][index], settings, own_truth, batch["captions"][index]))
        return Film.record(films, pieces, settings.frames)

    def _start(self, batch: Mapping[str, Any]) -> Start:
        context, settings = harness.context(self.trainer), self.rollout
        names: Sequence[str] = batch["name"]
        guided = settings.guidance != 1
        clips = self.encode_batch(batch, settings.given, self.prompts_for(batch["captions"]))
        clips = replace(clips, cut_prefix=self.data_prefix)

        def noise(position: int, frames: int) -> Tensor:
            shape = (self.geometry.channels, frames, *clips.latents.shape[3:])
            sources = (context.generator("rollout", name, position) for name in names)
            values = [torch.randn(shape, generator=source, dtype=torch.float32) for source in sources]
            return torch.stack(values).to(self.device)

        negative = clips.texts([settings.negative_prompt] * len(names)) if guided else None
        return Start(batch, clips, negative, noise, context.groups["sp"], self.on_denoising_step)
