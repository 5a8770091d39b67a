"""Which frames of which shots make up a clip."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness_plugins.video.data.samples import Sample, Shot


class Blocks(NamedTuple):
    """Where a clip's blocks begin, in video frames. The first is shorter if the VAE gives frame 0 a latent frame."""

    frames: int
    first: int

    def floor(self, frame: int) -> int:
        """The last boundary that is not after `frame`."""
        return max(0, frame - (frame - self.first) % self.frames)


@dataclass(frozen=True)
class Windows:
    """Cuts clips from samples at `fps`. With `blocks`, a shot loses the frames at its end that fill no block.

    A window is known by its `first` frame, counted over the sample's whole shots.
    """

    fps: float | None = None
    blocks: Blocks | None = None

    def stretches(self, sample: Sample, first: int, frames: int) -> Iterator[tuple[Shot, range]]:
        """The shots that a clip touches, each with the frames that it takes from it."""
        done = 0
        for number, shot in enumerate(sample.shots, start=1):
            length = shot.timeline.length(self.fps)
            start = min(max(0, first), length)
            end = min(frames, done + length - start)
            if self.blocks and end < frames and number < len(sample.shots):
                end = self.blocks.floor(end)
            if end > done:
                yield shot, range(start, start + end - done)
            first, done = first - length, end

    def length(self, sample: Sample, first: int = 0) -> int:
        """The frames of the longest clip from `first` on."""
        return sum(len(taken) for _, taken in self.stretches(sample, first, sys.maxsize))

    def starts(self, sample: Sample, frames: int) -> Sequence[int]:
        """Where a clip can begin without needing padding. If it always needs some, only at 0."""
        starts = range(max(0, sample.length(self.fps) - frames) + 1)
        if self.blocks is None or len(sample.shots) == 1:
            return starts
        return [first for first in starts if not first or self.length(sample, first) >= frames]

    def spread(self, sample: Sample, frames: int, most: int) -> list[int]:
        """Evenly spaced starts from the first to the last: as many as cover the sample, up to `most`."""
        count = min(most, math.ceil(sample.length(self.fps) / frames))
        if count == 1:
            return [0]
        starts = self.starts(sample, frames)
        return sorted({starts[number * (len(starts) - 1) // (count - 1)] for number in range(count)})

    def missed(self, sample: Sample, frames: int, firsts: Sequence[int]) -> list[Shot]:
        """The shots that none of these windows shows."""
        shown = {shot.file for first in firsts for shot, _ in self.stretches(sample, first, frames)}
        return [shot for shot in sample.shots if shot.file not in shown]
