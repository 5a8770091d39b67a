"""Autoregressive sampling of latents, block by block and at constant memory."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from diffusers.schedulers.scheduling_flow_match_euler_discrete import FlowMatchEulerDiscreteScheduler
from diffusers.schedulers.scheduling_unipc_multistep import UniPCMultistepScheduler
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

import harness
from harness_plugins.video.wan.attention import Cached, Window
from harness_plugins.video.wan.flow import TIMESTEPS
from harness_plugins.video.wan.transformer import CausalWanTransformer


@dataclass(frozen=True)
class Rollout:
    """The settings under `model.rollout`, for previews and for `predict` stages."""

    frames: PositiveInt = 81
    """The length of the video, the given frames included."""
    given: NonNegativeInt = 0
    """How many of a sample's own frames start the video: 0 for its caption alone, 1 for an image, more for a clip."""
    window: PositiveInt | None = 6
    """How many earlier blocks a block sees; null for all of them, at growing memory."""
    sinks: NonNegativeInt = 0
    """How many of the first latent frames stay in sight for good."""
    scheduler: Literal["euler", "unipc"] = "euler"
    steps: PositiveInt = 20
    """Denoising steps for each block."""
    guidance: NonNegativeFloat = 1.0
    """The scale of classifier-free guidance; 1 turns it off."""
    negative_prompt: str = ""
    fps: PositiveInt = 16
    """The frame rate of the mp4 files."""
    compare: bool = False
    """Show each sample's own frames beside the rollout, and measure the drift from them."""
    previews: NonNegativeInt = 1
    """How many batches each replica rolls out in a validation."""

    def new_scheduler(self, shift: float, device: torch.device) -> Any:
        """A diffusers scheduler with its timesteps set, for one block or clip."""
        scheduler: Any
        steps = self.steps
        if self.scheduler == "euler":
            # Its own spacing ends at a noise level of almost zero, which wastes a step.
            scheduler = FlowMatchEulerDiscreteScheduler(TIMESTEPS, shift=shift)
            scheduler.set_timesteps(sigmas=[1 - step / steps for step in range(steps)], device=device)
        else:
            scheduler = UniPCMultistepScheduler(
                TIMESTEPS, prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift
            )
            scheduler.set_timesteps(steps, device=device)
        scheduler.set_begin_index(0)
        return scheduler

    def causal_only(self) -> list[str]:
        """The settings that are changed from their defaults and mean nothing to a bidirectional model."""
        return [name for name in ("window", "sinks") if getattr(self, name) != getattr(Rollout, name)]


@dataclass(frozen=True)
class Sampler:
    """Generates the latents of a rollout for `VideoDiffusion`, denoising one block at a time against a KV cache."""

    transformer: CausalWanTransformer
    settings: Rollout
    block_frames: int
    shift: float
    peers: harness.Group | None = None
    """Ranks that sample the same videos. If they can split a block's frames evenly, they share work and cache."""

    def blocks(
        self, given: Tensor, noise: Callable[[int], Tensor], text: Callable[[int], Tensor], negative: Tensor | None
    ) -> Iterator[Tensor]:
        """Yield blocks [B, C, block_frames, H, W] without end, starting with the frames of `given` [B, C, T, H, W].

        `noise(i)` is the noise of block i and `text(i)` [B, length, text_dim] its caption. With `negative`, of the
        same shape, guidance is on.
        """
        size, blocks = self.block_frames, self.settings.window
        peers = self.peers if self.peers is not None and size % self.peers.size == 0 else None
        window_frames = None if blocks is None else blocks * size
        cache = Cached(Window(window_frames, self.settings.sinks), peers)
        for index in itertools.count():
            captions = text(index) if negative is None else torch.cat([text(index), negative])
            block = given[:, :, index * size : (index + 1) * size]
            if block.shape[2] < size:
                block = self._denoise(noise(index), block, captions, cache)
            yield block
            # One more pass, over the clean block, stores the keys and values that later blocks attend to.
            cache.finished = True
            self._pass(block, block.new_zeros(size), captions, cache)
            cache.finished = False

    def _denoise(self, block: Tensor, given: Tensor, captions: Tensor, cache: Cached) -> Tensor:
        known = given.shape[2]
        unknown = torch.arange(self.block_frames, device=block.device) >= known
        scheduler = self.settings.new_scheduler(self.shift, block.device)
        for timestep in scheduler.timesteps:
            block = torch.cat([given, block[:, :, known:]], dim=2)
            velocity = self._velocity(block, timestep.float() * unknown, captions, cache)
            with torch.autocast(block.device.type, enabled=False):
                block = scheduler.step(velocity, timestep, block).prev_sample
        return torch.cat([given, block[:, :, known:]], dim=2)

    def _velocity(self, block: Tensor, timesteps: Tensor, captions: Tensor, cache: Cached) -> Tensor:
        velocity = self._pass(block, timesteps, captions, cache)
        if len(velocity) > len(block):
            positive, negative = velocity.chunk(2)
            velocity = negative + self.settings.guidance * (positive - negative)
        return torch.cat(cache.peers.all_gather(velocity.contiguous()), dim=2) if cache.peers else velocity

    def _pass(self, block: Tensor, timesteps: Tensor, captions: Tensor, cache: Cached) -> Tensor:
        """The velocity of this rank's frames under each of `captions`, which with guidance are two for each sample."""
        if len(captions) > len(block):
            block = torch.cat([block, block])
        if peers := cache.peers:
            own = peers.rank or 0
            block, timesteps = block.chunk(peers.size, dim=2)[own], timesteps.chunk(peers.size)[own]
        velocity: Tensor = self.transformer(block, timesteps.expand(len(block), -1), captions.unsqueeze(1), cache)
        return velocity
