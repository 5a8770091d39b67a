"""A decoded frame as a player shows it, scaled and cropped."""

import struct
from typing import Any, NamedTuple

import numpy as np
from av import VideoFrame
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from numpy.typing import NDArray

from harness_plugins.video.data.hdr import HLG, PQ, WIDE_GAMUTS, narrow_gamut, tone_map

Pixels = NDArray[np.uint8]
"""RGB, `[H, W, 3]`."""

SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
"""Without the two flags, pictures come out one or two levels too dark."""
UNTAGGED = 2
"""FFmpeg's colour space of a video that names none. Players then go by the size of the picture."""
FORMATS = {(False, False): "rgb24", (False, True): "rgba", (True, False): "rgb48le", (True, True): "rgba64le"}
"""What a frame is converted to, by whether it is HDR and whether it can be transparent."""


class Crop(NamedTuple):
    """A picture is scaled until it just covers `height` x `width`, and what sticks out is cut off."""

    height: int
    width: int
    offset: float = 0.5
    """The share of the excess that is cut from the top or the left."""

    def cover(self, height: float, width: float) -> tuple[int, int]:
        """The size to which a picture of this shape is scaled."""
        scale = max(self.height / height, self.width / width)
        return max(self.height, round(height * scale)), max(self.width, round(width * scale))

    def cut(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Crop `pixels`, `[H, W, 3]` at the size that `cover` gave."""
        top = round((pixels.shape[0] - self.height) * self.offset)
        left = round((pixels.shape[1] - self.width) * self.offset)
        return pixels[top : top + self.height, left : left + self.width]


class Screen:
    """Shows the frames of one video upright, with square pixels and in the colours that its tags name."""

    def __init__(self, first: VideoFrame, pixel_aspect: float, crop: Crop) -> None:
        a, b, c, d = _display_matrix(first)
        self._transposed = abs(b) > abs(a)
        down, across = (b, c) if self._transposed else (d, a)
        self._steps = -1 if down < 0 else 1, -1 if across < 0 else 1
        self._pixel_aspect = pixel_aspect
        self._crop = crop
        self._reformatter = VideoReformatter()

    def aspect(self, frame: VideoFrame) -> float:
        """The width of the picture on the screen over its height."""
        stored = frame.width * self._pixel_aspect / frame.height
        return 1 / stored if self._transposed else stored

    def show(self, frame: VideoFrame) -> Pixels:
        shown_width = frame.width * self._pixel_aspect
        # A frame is scaled as it is stored and turned afterwards, so a quarter turn swaps the two sizes.
        if self._transposed:
            width, height = self._crop.cover(shown_width, frame.height)
        else:
            height, width = self._crop.cover(frame.height, shown_width)
        hdr = frame.color_trc in (PQ, HLG)
        transparent = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        untagged_hd = frame.colorspace == UNTAGGED and (frame.width >= 1280 or frame.height > 576)
        pixels: NDArray[Any] = self._reformatter.reformat(
            frame,
            width,
            height,
            FORMATS[hdr, transparent],
            src_colorspace=Colorspace.ITU709 if untagged_hd and not frame.format.is_rgb else None,
            interpolation=SCALING,
            threads=1,
        ).to_ndarray()
        if self._transposed:
            pixels = pixels.swapaxes(0, 1)
        pixels = self._crop.cut(pixels[:: self._steps[0], :: self._steps[1]])
        colours = pixels[..., :3]
        if hdr:
            colours = tone_map(colours, frame.color_trc)
        elif frame.color_primaries in WIDE_GAMUTS:
            colours = narrow_gamut(colours, frame.color_primaries)
        if not transparent:
            return colours
        # Transparent pixels can hold any colour, which nobody has ever seen.
        opacity = pixels[..., 3:] / np.float32(np.iinfo(pixels.dtype).max)
        return np.asarray(np.rint(colours * opacity + 255 * (1 - opacity)), np.uint8)


def _display_matrix(frame: VideoFrame) -> tuple[int, int, int, int]:
    """The `a, b, c, d` with which the stored pixel `(x, y)` is shown at `(a x + c y, b x + d y)`."""
    # `frame.side_data` would tie the frame's pixels into a reference cycle.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return 1, 0, 0, 1
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    return a, b, c, d
