"""The LightningModule that fine-tunes and samples the stock, bidirectional Wan models."""

import logging
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

import harness
from harness_plugins.video.recipes.base import Generators, Recipe, Starts
from harness_plugins.video.recipes.given import GivenFrames
from harness_plugins.video.recipes.optimizer import AdamW
from harness_plugins.video.recipes.recycling import Proportion, Recycling
from harness_plugins.video.recipes.whole_clips import ClipObjective
from harness_plugins.video.rollout.base import Start
from harness_plugins.video.rollout.chained import ClipRollout, ClipSampler
from harness_plugins.video.wan.adapters import LoRA
from harness_plugins.video.wan.bidirectional import BidirectionalWanTransformer
from harness_plugins.video.wan.flow import TIMESTEPS, Flow
from harness_plugins.video.wan.geometry import Geometry
from harness_plugins.video.wan.sources import Config, Sources
from harness_plugins.video.wan.start_from import EXPERTS
from harness_plugins.video.wan.variant import HIGH, LOW, Variant

logger = logging.getLogger(__name__)


class VideoFinetune(Recipe):
    """Flow matching on whole clips, as Wan was trained. The result runs in stock diffusers as it is.

    Errors are recycled whenever the `gather_buffer` plugin is on. `predict` writes videos.

    Args:
        pretrained: A Wan T2V, I2V or TI2V pipeline in diffusers' layout, by hub name or folder.
        transformer: The config of a `WanTransformer3DModel` to train from scratch instead.
        vae: The config of a VAE to use instead, whose weights come from `weights_from`.
        start_from: Files of weights or LoRAs that replace or adapt the pretrained weights, in this order.
        experts: Which of A14B's experts to train: that for `high` noise, that for `low` noise, or `both`.
        lora: Train adapters, not the whole transformer.
        activation_checkpointing: Recompute each layer in the backward pass.
        image_share: How often a TI2V model is given a sample's first frames. An I2V model always is.
        motion_frames: How many frames a chained clip takes over from the one before.
        motion_share: How often that many are given in training, and not just one.
        error_frames: How many of the first latent frames of I2V's condition get recycled errors.
        caption_dropout: How often a sample loses its caption, which teaches guidance.
    """

    network = BidirectionalWanTransformer
    rollout: ClipRollout

    def __init__(
        self,
        pretrained: str | None = None,
        *,
        transformer: Config | None = None,
        vae: Config | None = None,
        start_from: Starts | None = None,
        experts: Literal["both", "high", "low"] = "both",
        lora: LoRA | None = None,
        activation_checkpointing: bool = False,
        image_share: Proportion = 0.0,
        motion_frames: PositiveInt = 1,
        motion_share: Proportion = 0.9,
        error_frames: PositiveInt = 3,
        caption_dropout: Proportion = 0.1,
        flow: Flow | None = None,
        recycling: Recycling | None = None,
        optimizer: AdamW | None = None,
        rollout: ClipRollout | None = None,
    ) -> None:
        super().__init__(
            Sources(pretrained, transformer, vae),
            start_from=start_from,
            lora=lora,
            activation_checkpointing=activation_checkpointing,
            flow=flow,
            recycling=recycling,
            optimizer=optimizer,
            motion_frames=motion_frames,
        )
        self.experts, self.image_share, self.caption_dropout = experts, image_share, caption_dropout
        self.motion_share, self.error_frames = motion_share, error_frames
        self.rollout = rollout or ClipRollout()

    def check_model(self, variant: Variant, geometry: Geometry) -> None:
        if self.rollout.causal_only():
            message = "a bidirectional model has no blocks; leave this out, or use VideoDiffusion"
            raise harness.PipelineError(message, key=f"model.rollout.{self.rollout.causal_only()[0]}")
        if not self.recycling.store_first_block:
            message = "a clip is a single block here, so no errors would be stored; leave this out"
            raise harness.PipelineError(message, key="model.recycling.store_first_block")
        geometry.check_frames(self.motion_frames, "model.motion_frames")
        self._check_experts(variant)
        self._check_given_frames(variant)
        self.rollout.check(geometry, self.motion_frames)

    def _check_experts(self, variant: Variant) -> None:
        if variant.boundary is None:
            message = f"this model has no second expert (`{LOW}`), as A14B has; leave this out"
            if self.experts != "both":
                raise harness.PipelineError(message, key="model.experts")
            if self.rollout.low_noise_guidance is not None:
                raise harness.PipelineError(message, key="model.rollout.low_noise_guidance")
        elif not 0 < self.flow.first_at(variant.boundary) < TIMESTEPS:
            message = f"all timesteps lie on one side of the `boundary_ratio` {variant.boundary}; move this towards 5"
            raise harness.PipelineError(message, key="model.flow.shift")

    def _check_given_frames(self, variant: Variant) -> None:
        rollout = self.rollout
        if variant.conditioning == "channels" and self.image_share not in (0, 1):
            raise harness.PipelineError("an I2V model is always given frames; leave this out", key="model.image_share")
        self.check_given(variant, rollout.given, "model.rollout.given")
        needs_frames = {
            "image_share": self.image_share > 0,
            "motion_frames": self.motion_frames > 1,
            "rollout.clip_frames": (rollout.clip_frames or rollout.frames) < rollout.frames,
        }
        for name, needs in needs_frames.items():
            if needs:
                self.check_given(variant, 1, f"model.{name}")

    def check_given(self, variant: Variant, frames: int, key: str) -> None:
        if frames and variant.conditioning == "text":
            message = "a T2V model cannot start from given frames; do without them, or use an I2V or TI2V model"
            raise harness.PipelineError(message, key=key)
        if not frames and variant.conditioning == "channels":
            message = (
                "an I2V model starts every video from an image, and there is none; "
                "give it one frame or more, which `harness generate` does with --image or --clip"
            )
            raise harness.PipelineError(message, key=key)

    def check_length(self, geometry: Geometry, frames: int, sp: int, key: str) -> None:
        geometry.check_frames(frames, key)

    def error_layout(self, latent_frames: int) -> tuple[int, int]:
        return 1, latent_frames

    def sampling_settings(self) -> dict[str, Any]:
        return {"motion_frames": self.motion_frames}

    @property
    def trained(self) -> tuple[str, ...]:
        return tuple(part for part in self.variant.transformers if part in EXPERTS[self.experts])

    @property
    def idle(self) -> tuple[str, ...]:
        """The expert that is not trained, if there is one. Only sampling needs it."""
        return tuple(part for part in (HIGH, LOW) if part not in EXPERTS[self.experts])

    @property
    def pretrained_parts(self) -> tuple[str, ...]:
        return *super().pretrained_parts, *self.idle

    def configure_model(self) -> None:
        super().configure_model()
        for part in self.idle:
            if self._samples() and not hasattr(self, part):
                expert = self.build_transformer(self.network, part, None).requires_grad_(False)
                if self.computes_in_bf16:
                    expert.narrow_frozen_layers()
                self.add_module(part, expert)

    def _samples(self) -> bool:
        if not self.in_a_stage:
            return False
        return self.trainer.state.fn == "predict" or self.has_previews

    def losses(self, batch: Mapping[str, Any], generator: Generators, *, training: bool) -> Tensor:
        context = harness.context(self.trainer)
        peers, frames = context.groups["sp"], self.training_frames(batch)
        clips = self.encode_batch(batch, frames, [""])
        counts = self._given.draw(batch["valid"][:, :frames], context.batch.places, generator)
        condition = self._given.for_training(batch, frames, clips.latents, counts)
        timesteps = self.timesteps(self.variant)
        if training:
            part = self._draw_expert(timesteps, generator)
            # TI2V uses no more of its condition than the given frames, and those all get errors.
            error_frames = self.geometry.latent_frames(self.motion_frames)
            if self.variant.conditioning == "channels":
                error_frames = self.error_frames
            objective = ClipObjective(
                getattr(self, part),
                self.flow,
                peers,
                timesteps[part],
                self.caption_dropout,
                self.recycler(clips),
                error_frames,
            )
            return objective(clips, condition, context.batch, generator) / peers.size
        # Evaluation runs each trained expert, so that its loss does not depend on a draw.
        losses = clips.latents.new_zeros(len(clips.latents))
        for part, own in timesteps.items():
            objective = ClipObjective(getattr(self, part), self.flow, peers, own)
            losses += len(own) * objective(clips, condition, context.batch, generator)
        return losses / sum(map(len, timesteps.values())) / peers.size

    def timesteps(self, variant: Variant) -> dict[str, range]:
        """For each trained transformer, the timesteps at which the stock pipeline uses it."""
        first_high = self.flow.first_at(variant.boundary or 0.0)
        timesteps = {HIGH: range(first_high, TIMESTEPS), LOW: range(first_high)}
        return {part: timesteps[part] for part in variant.transformers if part not in self.idle}

    def _draw_expert(self, timesteps: Mapping[str, range], generator: Generators) -> str:
        """Draw the expert for this step, each as often as its timesteps come up.

        One serves the whole step, since FSDP2's ranks must run the same blocks.
        """
        parts = [part for part, own in timesteps.items() for _ in own]
        return parts[int(torch.randint(len(parts), (), generator=generator("expert")))]

    @property
    def _given(self) -> GivenFrames:
        return GivenFrames(self, self.image_share, self.motion_share)

    def denoising_steps(self) -> int:
        return len(self.rollout.clip_starts(self.geometry, self.motion_frames)) * self.rollout.steps

    def make_frames(self, start: Start) -> Iterator[Tensor]:
        """Yield the video clip by clip.

        As in Stable Video Infinity, a clip goes on from the last pixels of the one before, which it replaces.
        """
        settings, geometry, overlap = self.rollout, self.geometry, self.motion_frames
        transformers = {part: getattr(self, part) for part in self.variant.transformers}
        sampler = ClipSampler(transformers, self.variant.boundary, settings, self._new_scheduler, start)
        length, firsts = settings.clip_length(geometry), settings.clip_starts(geometry, overlap)
        middles = [(first + length // 2) // geometry.time_stride for first in firsts]
        _warn_of_lost_shots(start, middles, geometry.latent_frames(settings.frames))
        given = self._first_frames(start)
        for number, middle in enumerate(middles):
            noise = start.noise(number, geometry.latent_frames(length))
            latents = sampler.denoise(noise, self._given.for_sampling(given, length), start.clips.text(middle, 1))
            video = next(self.codec.decode([latents]))
            given = video[:, :, -overlap:]
            yield video if number == len(middles) - 1 else video[:, :, :-overlap]

    def _first_frames(self, start: Start) -> Tensor | None:
        # Each fixed prompt of a preview has a `given` of its own, which a script's Trainer has not checked yet.
        self.check_given(self.variant, self.rollout.given, "model.rollout.given")
        if not self.rollout.given:
            return None
        if "video" not in start.batch:
            return next(self.codec.decode([start.clips.latents]))
        video: Tensor = start.batch["video"]
        return video[:, :, : self.rollout.given]

    @property
    def uses_pretrained_scheduler(self) -> bool:
        """Whether to sample with the pipeline's scheduler. Without a pipeline it is UniPC, as in the stock ones."""
        return self.rollout.scheduler == "pretrained" and self.sources.pretrained is not None

    def _new_scheduler(self) -> Any:
        if not self.uses_pretrained_scheduler:
            return self.rollout.new_scheduler(self.flow.shift, self.device)
        scheduler = self._pretrained_scheduler.from_config(self._pretrained_scheduler.config)
        scheduler.set_timesteps(self.rollout.steps, device=self.device)
        scheduler.set_begin_index(0)
        return scheduler

    @cached_property
    def _pretrained_scheduler(self) -> Any:
        return self.sources.load_scheduler()


def _warn_of_lost_shots(start: Start, middles: list[int], latent_frames: int) -> None:
    for name, captions, shots in zip(start.batch["name"], start.clips.captions, start.clips.shot.tolist(), strict=True):
        used = {shots[min(middle, len(shots) - 1)] for middle in middles}
        for shot in sorted(set(shots[:latent_frames]) - used):
            logger.warning(
                "%s leaves out the shot %r, since a clip has only the caption at its middle; "
                "make each shot as long as a clip.",
                name,
                captions[shot],
            )
