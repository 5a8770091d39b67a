"""Autoregressive sampling of latents, block by block and at constant memory."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from diffusers.schedulers.scheduling_flow_match_euler_discrete import FlowMatchEulerDiscreteScheduler
from diffusers.schedulers.scheduling_unipc_multistep import UniPCMultistepScheduler
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

import harness
from harness_plugins.video.wan.attention import Cached
from harness_plugins.video.wan.flow import TIMESTEPS
from harness_plugins.video.wan.transformer import CausalWanTransformer
from harness_plugins.video.wan.window import Window

_CAUSAL_ONLY = ("window", "sinks", "sink_positions", "shot_sinks", "shot_offset", "cut_prefix", "timesteps")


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
    scheduler: Literal["euler", "unipc", "wan_unipc", "renoise"] = "euler"
    """`unipc` takes diffusers' noise levels, `wan_unipc` those of Wan's own code. `renoise` is for distilled models."""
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
    sink_positions: Literal["relative", "absolute"] = "relative"
    """Whether sinks appear right before the window, or as far back as they are."""
    shot_sinks: NonNegativeInt = 0
    """How many of a later shot's first latent frames stay in sight until the next cut. They count as window."""
    shot_offset: NonNegativeFloat = 0.0
    """How many latent frames each cut adds to the positions of all frames after it."""
    cut_prefix: str = ""
    """Put before the caption of the first block after a cut."""
    preview_prompts: tuple[str, ...] = ()
    """Prompts that each validation rolls out, beside the `previews` batches."""
    preview_source: str | None = None
    """A text file of more such prompts, an image, or a folder of images, as `PromptData` reads them."""
    timesteps: tuple[PositiveInt, ...] = ()
    """For `renoise`, that of each step before the shift, from 1000 down. By default they are evenly spaced."""

    def check_timesteps(self) -> None:
        listed, key = list(self.timesteps), "model.rollout.timesteps"
        if not listed:
            return
        if self.scheduler != "renoise":
            raise harness.PipelineError("only `scheduler: renoise` takes these; set that, or leave this out", key=key)
        if listed[0] != TIMESTEPS or listed != sorted(set(listed), reverse=True):
            message = f"these must start at {TIMESTEPS}, which is pure noise, and fall, as in [1000, 750, 500, 250]"
            raise harness.PipelineError(message, key=key)
        if len(listed) != self.steps:
            message = f"these are {len(listed)}, for {self.steps} steps; set `model.rollout.steps` to {len(listed)}"
            raise harness.PipelineError(message + ", or this to []", key=key)

    def levels(self, shift: float) -> list[float]:
        """The noise level of each step of `renoise`."""
        even = [each / TIMESTEPS for each in self.timesteps] or [1 - step / self.steps for step in range(self.steps)]
        return [shift * each / (1 + (shift - 1) * each) for each in even]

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
            # Wan spaces its levels from 0.999 down to 0, and diffusers from 1 down to 0.001.
            levels = np.linspace(1 - 1 / TIMESTEPS, 0, steps + 1)[:-1] if self.scheduler == "wan_unipc" else None
            scheduler.set_timesteps(steps, device=device, sigmas=levels)
        scheduler.set_begin_index(0)
        return scheduler

    def after_cut(self, caption: str, data_prefix: str = "") -> str:
        """`caption` as the first block after a cut gets it. `cut_prefix` replaces a prefix that it has already."""
        if not self.cut_prefix:
            return caption
        return self.cut_prefix + caption.removeprefix(data_prefix).removeprefix(self.cut_prefix)

    def causal_only(self) -> list[str]:
        """The settings that are changed from their defaults and mean nothing to a bidirectional model."""
        own = vars(self) | {"timesteps": tuple(self.timesteps)}  # An export's JSON holds them as a list.
        return [name for name in _CAUSAL_ONLY if own[name] != getattr(Rollout, name)]


@dataclass(frozen=True)
class Sampler:
    """Generates the latents of a rollout for `VideoDiffusion`, denoising one block at a time against a KV cache."""

    transformer: CausalWanTransformer
    settings: Rollout
    block_frames: int
    shift: float
    peers: harness.Group | None = None
    """Ranks that sample the same videos. If they can split a block's frames evenly, they share work and cache."""
    on_step: Callable[[], object] = lambda: None
    """Called after each denoising step."""

    def blocks(
        self,
        given: Tensor,
        noise: Callable[[int], Tensor],
        text: Callable[[int], Tensor],
        negative: Tensor | None,
        cuts: Sequence[Sequence[int]] = (),
    ) -> Iterator[Tensor]:
        """Yield blocks [B, C, block_frames, H, W] without end, starting with the frames of `given` [B, C, T, H, W].

        `noise(i)` is the noise of block i and `text(i)` [B, length, text_dim] its caption. With `negative`, of the
        same shape, guidance is on. `cuts` has, for each sample, the blocks that begin its later shots.
        """
        size = self.block_frames
        cache = self.new_cache(cuts if negative is None else [*cuts, *cuts])
        for index in itertools.count():
            captions = text(index) if negative is None else torch.cat([text(index), negative])
            block = given[:, :, index * size : (index + 1) * size]
            if block.shape[2] < size:
                block = self._denoise(noise(index), block, captions, cache)
            yield block
            self.remember(block, captions, cache)

    def remember(self, block: Tensor, captions: Tensor, cache: Cached) -> None:
        """Pass over the clean block once more, to store the keys and values that later blocks attend to."""
        cache.finished = True
        self.own_velocity(block, block.new_zeros(self.block_frames), captions, cache)
        cache.finished = False

    def new_cache(self, cuts: Sequence[Sequence[int]]) -> Cached:
        size, settings = self.block_frames, self.settings
        window = Window(
            frames=None if settings.window is None else settings.window * size,
            sinks=settings.sinks,
            shot_sinks=settings.shot_sinks,
            shot_offset=settings.shot_offset,
            closes_gaps=settings.sink_positions == "relative",
        )
        peers = self.peers if self.peers is not None and size % self.peers.size == 0 else None
        return Cached(window, peers, [[block * size for block in own] for own in cuts])

    def _denoise(self, block: Tensor, given: Tensor, captions: Tensor, cache: Cached) -> Tensor:
        known = given.shape[2]
        unknown = torch.arange(self.block_frames, device=block.device) >= known
        scheduler = self.settings.new_scheduler(self.shift, block.device)
        for timestep in scheduler.timesteps:
            block = torch.cat([given, block[:, :, known:]], dim=2)
            velocity = self.velocity(block, timestep.float() * unknown, captions, cache)
            with torch.autocast(block.device.type, enabled=False):
                block = scheduler.step(velocity, timestep, block).prev_sample
            self.on_step()
        return torch.cat([given, block[:, :, known:]], dim=2)

    def velocity(self, block: Tensor, timesteps: Tensor, captions: Tensor, cache: Cached) -> Tensor:
        velocity = self.own_velocity(block, timesteps, captions, cache)
        if len(velocity) > len(block):
            positive, negative = velocity.chunk(2)
            velocity = negative + self.settings.guidance * (positive - negative)
        return torch.cat(cache.peers.all_gather(velocity.contiguous()), dim=2) if cache.peers else velocity

    def own_velocity(self, block: Tensor, timesteps: Tensor, captions: Tensor, cache: Cached) -> Tensor:
        """The velocity of this rank's frames under each of `captions`, which with guidance are two for each sample."""
        if len(captions) > len(block):
            block = torch.cat([block, block])
        if peers := cache.peers:
            own = peers.rank or 0
            block, timesteps = block.chunk(peers.size, dim=2)[own], timesteps.chunk(peers.size)[own]
        velocity: Tensor = self.transformer(block, timesteps.expand(len(block), -1), captions.unsqueeze(1), cache)
        return velocity
