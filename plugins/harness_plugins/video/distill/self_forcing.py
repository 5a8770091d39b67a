"""The student's own rollout as a training sample (Self Forcing, arXiv 2506.08009), and its replay for the gradient."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harness_plugins.video.rollout.renoising import Denoised, RenoisingSampler
from harness_plugins.video.wan.attention import Cached


@dataclass(frozen=True)
class Recording:
    """What is kept of a rollout."""

    latents: Tensor
    """[B, C, T, H, W]: the scored blocks."""
    steps: dict[int, Denoised]
    """The last step of each block that is to be replayed, by its position."""
    cache: Cached | None
    """As the first of those found it."""


@dataclass(frozen=True)
class SelfForcing:
    """Rolls the student out without gradients, and later repeats each block's last step with them.

    So the activations of one pass over one block are all that is ever held, whatever the steps and the blocks.
    """

    sampler: RenoisingSampler
    given: Tensor
    """[B, C, T, H, W]: the first latent frames, which may be none."""
    noise: Callable[[int], Tensor]
    text: Callable[[int], Tensor]
    cuts: Sequence[Sequence[int]]
    """These three are as in `Sampler.blocks`."""

    @torch.no_grad()
    def roll_out(self, scored: range, replayed: range = range(0)) -> Recording:
        """Make all blocks up to the last of `scored`. Those of `replayed` must end with it, and none be given whole."""
        sampler, size = self.sampler, self.sampler.block_frames
        cache, earlier = sampler.new_cache(self.cuts), None
        blocks, steps = [], {}
        for position in range(scored.stop):
            if replayed and position == replayed.start:
                earlier = cache.fork()
            block, captions = self.given[:, :, position * size : (position + 1) * size], self.text(position)
            if block.shape[2] < size:
                step = sampler.denoise(self.noise(position), block, captions, cache)
                block = step.clean
                if position in replayed:
                    steps[position] = step
            if position in scored:
                blocks.append(block)
            if position + 1 < scored.stop:
                sampler.remember(block, captions, cache)
        return Recording(torch.cat(blocks, dim=2), steps, earlier)

    def replay(self, recording: Recording) -> Iterator[tuple[int, Tensor, slice]]:
        """Yield each recorded block's position, this rank's frames of it with their gradient, and which those are.

        Run the backward pass before asking for the next block, whose keys and values overwrite what that pass reads.
        """
        cache = recording.cache
        assert cache is not None
        for position, step in recording.steps.items():
            captions = self.text(position)
            yield position, *self.sampler.repeat_last_step(step, captions, cache)
            if position + 1 in recording.steps:
                with torch.no_grad():
                    self.sampler.remember(step.clean, captions, cache)
