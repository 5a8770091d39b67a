"""How a video's colour and sharpness change from its start to its end, measured without a true video."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import PositiveInt

import harness

_LEVELS = 256


class QualityDrift:
    """A plugin that scores each rollout by comparing its last frames with its first.

    `colour_drift` is how far pixels must move, on average and as a share of the range, to turn the first frames' luma
    and chroma histograms into the last frames'. `sharpness_drift` is the binary logarithm of the ratio of their fine
    detail: -1 means that half of it is lost. Neither depends on where in the picture things are, so motion is no drift.

    Args:
        frames: How many frames at either end are compared; at most half of the video.
    """

    def __init__(self, frames: PositiveInt = 16) -> None:
        self.frames = frames

    @harness.hookimpl(optionalhook=True)
    def harness_score_rollout(self, video: Path, captions: Sequence[str]) -> dict[str, float] | None:
        if len(captions) > 1:  # A cut changes the picture on purpose.
            return None
        first: list[_Look] = []
        last: deque[_Look] = deque(maxlen=self.frames)
        length = 0
        for look in _looks(video):
            length += 1
            last.append(look)
            if len(first) < self.frames:
                first.append(look)
        count = min(self.frames, length // 2)
        if not count:
            return None
        start, end = _mean(first[:count]), _mean(list(last)[-count:])
        # In one dimension, the earth mover's distance is the area between the cumulative histograms.
        colour = np.abs(np.cumsum(end.histograms - start.histograms, axis=1)).sum(axis=1).mean() / (_LEVELS - 1)
        return {"colour_drift": float(colour), "sharpness_drift": math.log2(end.detail / start.detail)}


class _Look(NamedTuple):
    """What is kept of a frame."""

    histograms: NDArray[np.float64]
    """[3, 256]: the shares of the pixels at each level of Y, Cb and Cr."""
    detail: float


def _looks(video: Path) -> Iterator[_Look]:
    with av.open(f"file:{video}") as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1  # A later fork would hang in freeing a decoder with threads.
        for frame in container.decode(stream):
            picture = Image.fromarray(frame.to_ndarray(format="rgb24", threads=1)).convert("YCbCr")
            histograms = np.reshape(picture.histogram(), (3, _LEVELS)) / (picture.width * picture.height)
            yield _Look(histograms, _detail(np.asarray(picture.getchannel("Y"), dtype=np.float32)))


def _detail(luma: NDArray[np.float32]) -> float:
    """The size of the Laplacian against the picture's contrast, so that a fade does not pass for a blur."""
    laplacian = np.diff(luma, 2, axis=0)[:, 1:-1] + np.diff(luma, 2, axis=1)[1:-1]
    # The small terms keep the ratio finite for a flat picture, and below that of one with any texture.
    return float((np.sqrt(np.mean(laplacian**2)) + 0.01) / (luma.std() + 1))


def _mean(looks: Sequence[_Look]) -> _Look:
    return _Look(np.mean([look.histograms for look in looks], axis=0), fmean(look.detail for look in looks))
