"""The sizes and lengths into which mixed footage is sorted."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import PositiveInt

import harness

Size = tuple[int, int]
"""Height and width."""

USUAL_RATIOS = ("21:9", "16:9", "4:3", "1:1", "3:4", "9:16")
SAME_RATIO = 1.05
"""Aspect ratios that differ by less than this factor share one bucket."""
RATIO = re.compile(r"(\d+(?:\.\d+)?)(?:\s*[:/x]\s*(\d+(?:\.\d+)?))?")


class Shape(NamedTuple):
    """A bucket: the size of the clips in it."""

    frames: int
    height: int
    width: int


@dataclass(frozen=True)
class Buckets:
    """The settings under `data.buckets`: which clips there may be besides those of `frames` x `height` x `width`."""

    ratios: tuple[str, ...] | None = None
    """Width to height; by default `USUAL_RATIOS`. Each gets a size of about `height` x `width` pixels."""
    frames: tuple[PositiveInt, ...] = ()
    """Shorter lengths. 1 is for still images."""
    multiple: PositiveInt | None = None
    """Of all heights and widths. By default the largest power of two, up to 32, that divides `height` and `width`."""

    def sizes(self, height: int, width: int) -> tuple[Size, ...]:
        """The given size, and then one for each ratio that differs from those before it."""
        # A model that takes the given size takes any multiple of this, so there is no need to ask the model.
        multiple = self.multiple or math.gcd(height, width, 32)
        sizes = [(height, width)]
        for ratio in map(_parse_ratio, USUAL_RATIOS if self.ratios is None else self.ratios):
            size = _size_of(ratio, height * width, multiple)
            if all(_factor(size[1] / size[0], other[1] / other[0]) > SAME_RATIO for other in sizes):
                sizes.append(size)
        return tuple(sizes)

    def lengths(self, frames: int) -> tuple[int, ...]:
        if max(self.frames, default=0) > frames:
            remedy = f"raise that from {frames}, or list only shorter lengths here"
            message = f"{max(self.frames)} is more than `frames`, which is the longest bucket; {remedy}"
            raise harness.PipelineError(message, key="data.buckets.frames")
        return tuple(sorted({*self.frames, frames}))


def nearest_size(sizes: Sequence[Size], aspect: float) -> Size:
    """The size that crops least from a picture whose width is `aspect` times its height."""
    return min(sizes, key=lambda size: cropped(size, aspect))


def cropped(size: Size, aspect: float) -> float:
    """The share of such a picture that does not fit."""
    return 1 - 1 / _factor(size[1] / size[0], aspect)


def _factor(first: float, second: float) -> float:
    return max(first / second, second / first)


def _size_of(ratio: float, area: int, multiple: int) -> Size:
    def near(side: float) -> range:
        below = int(side // multiple) * multiple
        return range(max(multiple, below), below + 2 * multiple, multiple)

    sizes = [(height, width) for height in near(math.sqrt(area / ratio)) for width in near(math.sqrt(area * ratio))]
    return min(sizes, key=lambda size: _factor(size[1] / size[0], ratio) * _factor(size[0] * size[1], area))


def _parse_ratio(text: str) -> float:
    found = RATIO.fullmatch(str(text).strip())
    width, height = map(float, found.groups("1")) if found else (0, 0)
    if not width or not height:
        message = f"{text!r} is no aspect ratio; write the width and the height as in 16:9, or a number such as 2.39"
        raise harness.PipelineError(message, key="data.buckets.ratios")
    return width / height
