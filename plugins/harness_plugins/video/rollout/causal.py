"""The rollout of a block-causal recipe: from a `Start` to blocks of latents."""

import itertools
import math
from collections.abc import Callable, Iterator

from torch import Tensor

from harness_plugins.video.rollout.base import Start
from harness_plugins.video.rollout.renoising import RenoisingSampler
from harness_plugins.video.rollout.sampler import Rollout, Sampler
from harness_plugins.video.wan.clips import Clips
from harness_plugins.video.wan.geometry import Geometry
from harness_plugins.video.wan.transformer import CausalWanTransformer


def causal_blocks(
    transformer: CausalWanTransformer, settings: Rollout, block_frames: int, shift: float, start: Start
) -> Iterator[Tensor]:
    """Blocks [B, C, block_frames, H, W] without end, starting with the given frames."""
    clips, arguments = start.clips, (transformer, settings, block_frames, shift, start.peers, start.on_step)
    sampler = Sampler(*arguments)
    if settings.scheduler == "renoise":
        # Negative positions are free, so each block starts from the same noise as with any other scheduler.
        fresh_noise = (start.noise(-number, block_frames) for number in itertools.count(1))
        sampler = RenoisingSampler(*arguments, levels=settings.levels(shift), fresh_noise=fresh_noise)
    text, cuts = block_texts(clips, settings, block_frames), clips.cuts(block_frames)
    return sampler.blocks(clips.latents, lambda block: start.noise(block, block_frames), text, start.negative, cuts)


def block_texts(clips: Clips, settings: Rollout, block_frames: int) -> Callable[[int], Tensor]:
    """From a block's position to its captions, [B, tokens, text_dim]."""
    cuts = clips.cuts(block_frames)

    def text(block: int) -> Tensor:
        captions = zip(clips.captions_at(block, block_frames), cuts, strict=True)
        return clips.texts(
            [settings.after_cut(each, clips.cut_prefix) if block in own else each for each, own in captions]
        )

    return text


def causal_steps(settings: Rollout, geometry: Geometry, block_frames: int) -> int:
    """The denoising steps of a rollout. Blocks that are given whole take none."""
    blocks = math.ceil(geometry.latent_frames(settings.frames) / block_frames)
    given = geometry.latent_frames(settings.given) // block_frames
    return max(0, blocks - given) * settings.steps
