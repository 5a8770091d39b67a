"""A still image as a clip of one frame."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

import harness
from harness_plugins.video.data.picture import Crop

IMAGE_SUFFIXES = frozenset({".avif", ".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})


def read_image(path: Path | str, height: int, width: int) -> torch.Tensor:
    """The image at `path`, upright and cropped about its centre, as `[3, 1, height, width]` in -1..1."""
    try:
        with Image.open(path) as stored:
            image = _as_rgb(ImageOps.exif_transpose(stored))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise harness.PipelineError(f"cannot read the image {path}: {error}; name a PNG, JPEG or WebP file") from None
    crop = Crop(height, width)
    image = image.resize(crop.cover(image.height, image.width)[::-1], Image.Resampling.BICUBIC)
    return torch.tensor(crop.cut(np.asarray(image))).permute(2, 0, 1).unsqueeze(1) / 127.5 - 1


def _as_rgb(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips 16 bits at 255. Older versions open such a PNG in its 32-bit mode, "I".
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
