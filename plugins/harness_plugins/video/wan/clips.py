"""A batch as the transformer sees it: latents, and what is known about each latent frame."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from harness_plugins.video.wan.text import Texts


@dataclass(frozen=True)
class Clips:
    """An encoded batch. A recipe builds it from pixels or from the cache, for the loss and for rollouts."""

    latents: Tensor
    """[B, C, T, H, W]"""
    valid: Tensor
    """[B, T], on the CPU: false where any frame that went into a latent frame is padding."""
    shot: Tensor
    """[B, any length], on the CPU: each latent frame's index into its sample's captions. The last goes on for good."""
    captions: Sequence[Sequence[str]]
    texts: Texts
    cut_prefix: str = ""
    """What the data has put before the caption at the start of a shot."""

    def text(self, position: int, block_frames: int, dropped: Sequence[bool] | None = None) -> Tensor:
        """[B, tokens, text_dim]: for each sample, the caption of the shot in the middle of the block at `position`."""
        chosen = self.captions_at(position, block_frames)
        if dropped is not None:
            chosen = ["" if drop else caption for caption, drop in zip(chosen, dropped, strict=True)]
        return self.texts(chosen)

    def captions_at(self, position: int, block_frames: int) -> list[str]:
        shots = self._shots_at(position, block_frames)
        return [captions[shot] for captions, shot in zip(self.captions, shots, strict=True)]

    def cuts(self, block_frames: int) -> list[list[int]]:
        """For each sample, the blocks that begin a new shot. So a cut moves to the nearest block boundary."""
        return [
            [
                position
                for position, (before, shot) in enumerate(itertools.pairwise(shots), start=1)
                # Where the prefix ends the caption changes too, but the shot goes on.
                if shot != before and not (self.cut_prefix and captions[before] == self.cut_prefix + captions[shot])
            ]
            for captions, shots in zip(self.captions, self._shots_by_block(block_frames), strict=True)
        ]

    def _shots_by_block(self, block_frames: int) -> list[tuple[int, ...]]:
        """For each sample, the shot of each block up to one from which on nothing changes."""
        blocks = range(self.shot.shape[1] // block_frames + 2)
        return list(zip(*(self._shots_at(position, block_frames) for position in blocks), strict=True))

    def _shots_at(self, position: int, block_frames: int) -> list[int]:
        middle = min(position * block_frames + block_frames // 2, self.shot.shape[1] - 1)
        return self.shot[:, middle].tolist()
