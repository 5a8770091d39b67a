"""Sampling with the bidirectional model: one clip at a time, each starting from the last frames of the one before."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

import harness
from harness_plugins.video.rollout.base import Start
from harness_plugins.video.rollout.sampler import Rollout
from harness_plugins.video.wan.bidirectional import BidirectionalWanTransformer
from harness_plugins.video.wan.conditions import Condition
from harness_plugins.video.wan.flow import TIMESTEPS
from harness_plugins.video.wan.geometry import Geometry
from harness_plugins.video.wan.variant import HIGH, LOW


@dataclass(frozen=True)
class ClipRollout(Rollout):
    """The settings under `model.rollout` of `VideoFinetune`. Its defaults are those of the stock pipelines."""

    scheduler: Literal["pretrained", "euler", "unipc", "wan_unipc"] = "pretrained"  # type: ignore[assignment]
    """`pretrained` is the pipeline's own, with its own shift. The others take `model.flow.shift`."""
    steps: PositiveInt = 50
    """Denoising steps for each clip."""
    guidance: NonNegativeFloat = 5.0
    """The scale of classifier-free guidance; 1 turns it off."""
    low_noise_guidance: NonNegativeFloat | None = None
    """Another scale for A14B's second expert."""
    clip_frames: PositiveInt | None = None
    """A longer video is chained from clips of this length; null makes it in one."""

    def check(self, geometry: Geometry, overlap: int) -> None:
        geometry.check_frames(self.clip_frames or 0, "model.rollout.clip_frames")
        length = self.clip_length(geometry)
        if self.given > length:
            message = f"a clip has only {length} frames; lower this, or raise `frames` and `clip_frames`"
            raise harness.PipelineError(message, key="model.rollout.given")
        if length < self.frames and length <= overlap:
            message = f"a clip must be longer than the {overlap} `motion_frames` that it takes over; raise this"
            raise harness.PipelineError(message, key="model.rollout.clip_frames")
        if self.guidance == 1 and self.low_noise_guidance not in (None, 1):
            message = "`guidance: 1` turns guidance off for both experts; raise that, or leave this out"
            raise harness.PipelineError(message, key="model.rollout.low_noise_guidance")

    def clip_length(self, geometry: Geometry) -> int:
        """The frames of one clip, rounded up to fill whole latent frames."""
        frames = min(self.frames, self.clip_frames or self.frames)
        return 1 + (geometry.latent_frames(frames) - 1) * geometry.time_stride

    def clip_starts(self, geometry: Geometry, overlap: int) -> range:
        """The frame at which each clip begins, if it repeats the last `overlap` frames of the one before."""
        length = self.clip_length(geometry)
        if length >= self.frames:
            return range(1)
        stride = length - overlap
        return range(0, math.ceil((self.frames - overlap) / stride) * stride, stride)


@dataclass(frozen=True)
class ClipSampler:
    """Denoises clips for `VideoFinetune`, step by step as diffusers' Wan pipelines do."""

    transformers: Mapping[str, BidirectionalWanTransformer]
    boundary: float | None
    settings: ClipRollout
    new_scheduler: Callable[[], Any]
    start: Start

    def denoise(self, latents: Tensor, condition: Condition, text: Tensor) -> Tensor:
        """From noise [B, C, T, H, W] to a clip's latents."""
        scheduler = self.new_scheduler()
        for timestep, value in zip(scheduler.timesteps, scheduler.timesteps.tolist(), strict=True):
            part = HIGH if self.boundary is None or value >= self.boundary * TIMESTEPS else LOW
            velocity = self._velocity(part, *condition.inputs(latents, timestep.float().expand(len(latents))), text)
            with torch.autocast(latents.device.type, enabled=False):
                latents = scheduler.step(velocity, timestep, latents).prev_sample
            self.start.on_step()
        return condition.completed(latents)

    def _velocity(self, part: str, inputs: Tensor, timesteps: Tensor, image: Tensor | None, text: Tensor) -> Tensor:
        def predict(text: Tensor) -> Tensor:
            velocity: Tensor = self.transformers[part](inputs, timesteps, text, image, peers=self.start.peers)
            return velocity

        guidance = self.settings.guidance
        if part == LOW and self.settings.low_noise_guidance is not None:
            guidance = self.settings.low_noise_guidance
        if self.start.negative is None or guidance == 1:
            return predict(text)
        # A clip fills a device on its own, so one batch of both would only double the memory.
        positive, negative = predict(text), predict(self.start.negative)
        return negative + guidance * (positive - negative)
