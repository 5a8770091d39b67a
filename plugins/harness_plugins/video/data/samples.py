"""What a folder holds: samples as it lists them, and as they are once their files have been looked at."""

from pathlib import Path
from typing import NamedTuple

from harness_plugins.video.data.timeline import Timeline


class Listed(NamedTuple):
    """A sample as the folder lists it: one video, or several shots to be joined in order."""

    source: str
    """The video, or the folder of shots."""
    files: tuple[str, ...]
    """Like `source`, relative to the root unless they are outside it. Empty for a row that names no video."""
    captions: tuple[str | None, ...]
    """One for each file: `None` where it is missing, and empty in a folder that has no captions at all."""
    where: str = ""
    """The table and line that list it."""


class Shot(NamedTuple):
    """One video file of a sample, with its caption and the timing that the scan found."""

    file: str
    caption: str
    timeline: Timeline


class Sample(NamedTuple):
    """A sample that passed the scan."""

    name: str
    """Unique in its folder, and safe in a file name."""
    shots: tuple[Shot, ...]
    source: str = ""
    """Its video or its folder of shots, relative to the root. Rows that list the same video share it."""

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(Path(shot.file) for shot in self.shots)

    @property
    def captions(self) -> tuple[str, ...]:
        return tuple(shot.caption for shot in self.shots)

    @property
    def is_still(self) -> bool:
        return self.length(None) == 1

    def length(self, fps: float | None) -> int:
        """Its frames at `fps`, or as they are stored."""
        return sum(shot.timeline.length(fps) for shot in self.shots)
