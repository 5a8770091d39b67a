"""Frames to normalised latents and back, through a Wan VAE or a VAE of single frames."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import AutoencoderKLWan, unpatchify
from torch import Tensor

import harness

Seen = defaultdict[int, Any]
"""What each causal convolution of a Wan decoder has seen of the frames so far."""


class Codec:
    """Encodes and decodes video for `WithEncoders`, hiding which kind of VAE it has and whether that is split.

    With a `stand_in` from `harness_parallelize_vae`, all of the VAE's group call each method together.
    """

    def __init__(self, vae: Any, stand_in: Any = None) -> None:
        self._vae = vae
        self._worker = vae if stand_in is None else stand_in
        self._causal = isinstance(vae, AutoencoderKLWan)
        config = vae.config
        self.time_stride: int = config.scale_factor_temporal if self._causal else 1
        mean = config.latents_mean or [config.get("shift_factor") or 0.0]
        std = [each / config.get("scaling_factor", 1.0) for each in config.latents_std or [1.0]]
        self._mean, self._std = (torch.tensor(each, device=vae.device).view(-1, 1, 1, 1) for each in (mean, std))

    @classmethod
    def shared(cls, vae: Any, context: harness.Context) -> "Codec":
        """Collective: a codec that works through the `vae` group."""
        return cls(vae, context.hook.harness_parallelize_vae(vae=vae, group=context.groups["vae"]))

    @torch.no_grad()
    def encode(self, video: Tensor) -> Tensor:
        """The normalised posterior means [B, C, T', H', W'] of `video` [B, 3, T, H, W]."""
        with torch.autocast(video.device.type, enabled=False):
            means = self._worker.encode(self._pack(video)).latent_dist.mean
        return (self._unpack(means, len(video)) - self._mean) / self._std

    def decode(self, pieces: Iterable[Tensor]) -> Iterator[Tensor]:
        """The frames of consecutive `pieces` of latents, piece by piece. They add up to those of one whole decode."""
        # Fed one piece at a time, so that making the pieces keeps its autocast while decoding them has none.
        inbox: list[Tensor] = []
        decoded = self._decode_stream(inbox.pop() for _ in itertools.count())
        for piece in pieces:
            inbox.append(self._pack(piece * self._std + self._mean))
            with torch.no_grad(), torch.autocast(piece.device.type, enabled=False):
                frames = next(decoded)
            yield self._unpack(frames, len(piece))

    def _decode_stream(self, pieces: Iterable[Tensor]) -> Iterator[Tensor]:
        if hasattr(self._worker, "decode_stream"):
            yield from self._worker.decode_stream(pieces, decode_next)
            return
        # The hook promises only `encode` and `decode`, and the latter forgets the pieces before.
        vae = self._vae if self._causal else self._worker
        seen = None
        for piece in pieces:
            frames, seen = decode_next(vae, piece, seen)
            yield frames

    def _pack(self, clips: Tensor) -> Tensor:
        return (clips if self._causal else clips.transpose(1, 2).flatten(0, 1)).to(self._vae.dtype)

    def _unpack(self, packed: Tensor, batch: int) -> Tensor:
        return (packed if self._causal else packed.unflatten(0, (batch, -1)).transpose(1, 2)).float()


def decode_next(vae: Any, latents: Tensor, seen: Seen | None) -> tuple[Tensor, Seen | None]:
    """The frames of `latents` that follow what is `seen` (`None` at first), and what is seen after them.

    For Wan, pieces [B, C, T, H, W] add up to one `decode` without tiling. A VAE of single frames takes [N, C, H, W].
    """
    if not isinstance(vae, AutoencoderKLWan):
        if latents.ndim == 5:
            raise harness.PipelineError(f"{type(vae).__name__} cannot decode a video in pieces; use `decode`")
        return vae.decode(latents).sample.clamp(-1, 1), None
    after: Seen = defaultdict(lambda: None, seen or {})
    frames = [
        vae.decoder(latent, feat_cache=after, feat_idx=[0], first_chunk=seen is None and index == 0)
        for index, latent in enumerate(vae.post_quant_conv(latents).split(1, dim=2))
    ]
    return unpatchify(torch.cat(frames, dim=2), vae.config.patch_size or 1).clamp(-1, 1), after
