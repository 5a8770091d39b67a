"""The latent cache: clips and captions that are encoded once."""

from harness_plugins.video.cache.module import LatentCache

__all__ = ["LatentCache"]
