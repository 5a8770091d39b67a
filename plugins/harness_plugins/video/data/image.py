"""A still image as a clip of one frame."""

import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps

import harness
from harness_plugins.video.data.container import UnreadableVideo, diagnose
from harness_plugins.video.data.picture import Crop, Pixels

IMAGE_SUFFIXES = frozenset({".avif", ".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})


class AnimatedImage(UnreadableVideo):
    """An image of several frames. It is neither a still nor a video to train on, but a rollout can start from it."""

    def __init__(self, file: str) -> None:
        super().__init__(file, "it has several frames; save it as an mp4, or as one image")


def is_image(path: str) -> bool:
    return path[path.rfind(".") :].lower() in IMAGE_SUFFIXES


def read_image(path: Path | str, height: int, width: int) -> torch.Tensor:
    """The image at `path`, upright and cropped about its centre, as `[3, 1, height, width]` in -1..1."""
    try:
        pixels = decode_image(str(path), Crop(height, width))
    except UnreadableVideo as error:
        raise harness.PipelineError(f"cannot read the image {error}; name a PNG, JPEG or WebP file") from None
    return torch.tensor(pixels).permute(2, 0, 1).unsqueeze(1) / 127.5 - 1


def decode_image(file: str, crop: Crop) -> Pixels:
    image = open_image(file)
    return crop.cut(np.asarray(image.resize(crop.cover(image.height, image.width)[::-1], Image.Resampling.BICUBIC)))


def open_image(file: str) -> Image.Image:
    """The image as a viewer shows it: upright, in sRGB, and on white where it is transparent."""
    try:
        with Image.open(file) as stored:
            return _as_rgb(ImageOps.exif_transpose(stored))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnreadableVideo(file, diagnose(file) or str(error)) from None


def has_several_frames(file: str) -> bool:
    """Whether an image, which must be readable, is animated. `open_image` takes its first frame."""
    with Image.open(file) as stored:
        # Phones put a preview or a depth map into a JPEG as further frames, which no viewer shows.
        return getattr(stored, "is_animated", False) and stored.format != "MPO"


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its pixels are floats, which have no fixed white; save it with 8 or 16 bits")
    profile = image.info.get("icc_profile")
    # Pillow's own conversion clips 16 bits at 255. Older versions open such a PNG in its 32-bit mode, "I".
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    coloured = image.convert("RGBA")
    if profile and image.mode in ("RGB", "RGBA", "P", "CMYK"):
        coloured = _in_srgb(image if image.mode == "CMYK" else coloured, profile) or coloured
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), coloured).convert("RGB")


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image | None:
    """Convert from an ICC `profile`. Phones' Display P3 and cameras' Adobe RGB look pale if taken for sRGB."""
    mode = "RGB" if image.mode == "CMYK" else "RGBA"
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        converted = ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode=mode)
    except (OSError, ImageCms.PyCMSError):  # viewers, too, ignore a profile that is damaged
        return None
    return converted and converted.convert("RGBA")
