"""A batch as the transformer sees it: latents, and what is known about each latent frame."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from harness_plugins.video.wan.text import Texts


@dataclass(frozen=True)
class Clips:
    """An encoded batch. `VideoDiffusion` builds it from pixels or from the cache, for the loss and for rollouts."""

    latents: Tensor
    """[B, C, T, H, W]"""
    valid: Tensor
    """[B, T], on the CPU: false where any frame that went into a latent frame is padding."""
    shot: Tensor
    """[B, any length], on the CPU: each latent frame's index into its sample's captions. The last goes on for good."""
    captions: Sequence[Sequence[str]]
    texts: Texts

    def text(self, position: int, block_frames: int, dropped: Sequence[bool] | None = None) -> Tensor:
        """[B, tokens, text_dim]: for each sample, the caption of the shot in the middle of the block at `position`."""
        middle = min(position * block_frames + block_frames // 2, self.shot.shape[1] - 1)
        chosen = [captions[shot] for captions, shot in zip(self.captions, self.shot[:, middle].tolist(), strict=True)]
        if dropped is not None:
            chosen = ["" if drop else caption for caption, drop in zip(chosen, dropped, strict=True)]
        return self.texts(chosen)
