"""Which of the earlier frames a block of a rollout sees, and at which positions."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Window:
    """The past that a block sees: the video's first `sinks` latent frames, and `frames` more (`None`: all)."""

    frames: int | None = None
    sinks: int = 0
    shot_sinks: int = 0
    """After a cut, this many of the shot's first frames stay among the `frames`. The others are the latest."""
    shot_offset: float = 0.0
    """What each cut adds to the positions of all frames after it."""
    closes_gaps: bool = True
    """Whether sinks are seen as if the dropped frames had never been, so no distance exceeds those met in training."""


@dataclass
class Past:
    """Follows one video through a rollout, for `Cached`. It knows the frames' numbers, and none of their values."""

    window: Window
    cuts: Sequence[int] = ()
    """The frames at which the shots after the first begin, in order."""
    start: int = 0
    """The first frame of the current block."""
    seen: list[int] = field(default_factory=list)
    """The frames before it that it sees."""

    def positions(self, size: int) -> list[float]:
        """The positions in time of the current block's `size` frames."""
        offset = self.window.shot_offset * sum(cut <= self.start for cut in self.cuts)
        return [frame + offset for frame in range(self.start, self.start + size)]

    def advance(self, size: int) -> list[int]:
        """Go on to the next block. Returns the places, among the frames seen so far and the block's, that stay."""
        frames = [*self.seen, *range(self.start, self.start + size)]
        dropped = self._dropped(frames)
        places = [place for place, frame in enumerate(frames) if frame not in dropped]
        self.start, self.seen = self.start + size, [frames[place] for place in places]
        return places

    def moves(self) -> list[int]:
        """How much later than its own position each seen frame appears: by the frames that were dropped after it."""
        if not self.window.closes_gaps:
            return [0] * len(self.seen)
        return [place - frame for place, frame in enumerate(self.seen, self.start - len(self.seen))]

    def _dropped(self, frames: Sequence[int]) -> set[int]:
        """The oldest of `frames` that are no sinks, as many as do not fit the window."""
        window = self.window
        if window.frames is None:
            return set()
        pinned = range(0)
        if cuts := [cut for cut in self.cuts if cut <= self.start]:
            pinned = range(cuts[-1], cuts[-1] + min(window.shot_sinks, window.frames))
        excess = max(0, len(frames) - window.sinks - window.frames)
        return set([frame for frame in frames if frame >= window.sinks and frame not in pinned][:excess])
