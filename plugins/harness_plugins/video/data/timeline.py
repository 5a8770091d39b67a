"""When a video's frames are shown, found without decoding them all."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from harness_plugins.video.data.avi import is_cut_short
from harness_plugins.video.data.container import UnreadableVideo, open_video, seconds, shown_frames

SLACK = 0.002
"""Seconds by which a timestamp may be late: Matroska rounds them to milliseconds."""
MAX_JITTER = 0.01
"""Seconds up to which an uneven gap between frames is put down to the camera's clock."""
CUT_SHORT = "it is cut short, as by an unfinished download"


class Timeline(NamedTuple):
    """When a video's frames appear. `probe` measures it in the scan, and `ClipDataset` picks frames by it."""

    start: float
    """The first frame's timestamp, in seconds."""
    duration: float
    frames: int
    jitter: float = 0.0
    """Seconds by which the timestamps stray from an even beat. A frame that is so late still counts as on time."""

    def length(self, fps: float | None) -> int:
        """How many frames the video has at `fps`; with `None`, at its own mean rate."""
        return self.frames if fps is None else max(1, math.ceil((self.duration - SLACK - self.jitter) * fps))

    def time(self, index: int, fps: float | None) -> float:
        """The moment at which the picture on the screen is frame `index`."""
        if fps is None:
            return self.start + (index + 0.5) * self.duration / self.frames
        return self.start + index / fps + SLACK + self.jitter


def probe(file: str) -> Timeline:
    """Decode the first frame, and time the others from their packets."""
    with open_video(file) as (container, stream):
        first = next(shown_frames(container, stream), None)
    if first is None:
        raise UnreadableVideo(file, "no frame of it can be decoded")
    start = first[0]
    with open_video(file) as (container, stream):
        if container.format.name == "avi" and is_cut_short(file):
            raise UnreadableVideo(file, CUT_SHORT)
        indexed = _skip_to_end(file, container, stream)
        spans, end = _read_packets(container, stream)
        spans = [span for span in spans if seconds(stream, span[0]) >= start]
        if not spans:
            raise UnreadableVideo(file, "its frames have no timestamps")
        last, lasting = (seconds(stream, ticks) for ticks in max(spans))
        stamps = indexed or sorted(stamp for stamp, _ in spans)
        jitter = _jitter(stamps, seconds(stream, 1))
        stated = _stated_duration(container, stream)
    frames = len(stamps)
    usual = (last - start) / (frames - 1) if last > start and frames > 1 else 1 / 25
    if stated > end + max(2 * usual, 0.25):  # a last packet need not say how long it lasts
        raise UnreadableVideo(file, f"{CUT_SHORT}: {end:.1f} s of {stated:.1f} s")
    return Timeline(start, last - start + (lasting if lasting > 0 else usual), frames, jitter)


def _read_packets(container: InputContainer, stream: VideoStream) -> tuple[list[tuple[int, int]], float]:
    """The stamp and length of each frame to come, and the second at which the last stream ends: sound may go on."""
    spans, end = [], 0.0
    for packet in container.demux() if "matroska" in container.format.name else container.demux(stream):
        if packet.pts is not None and not packet.is_discard:
            end = max(end, (packet.pts + (packet.duration or 0)) * float(packet.time_base or 0))
            if packet.stream.index == stream.index:
                spans.append((packet.pts, packet.duration or 0))
    return spans, end


def _stated_duration(container: InputContainer, stream: VideoStream) -> float:
    """The seconds in a Matroska header, or 0. A stream has its own duration only if FFmpeg guessed from a bit rate."""
    stated = "matroska" in container.format.name and stream.duration is None
    return (container.duration or 0) / av.time_base if stated else 0.0


def _jitter(stamps: Sequence[int], tick: float) -> float:
    gaps = [later - earlier for earlier, later in pairwise(stamps)] or [0]
    usual = statistics.median_high(gaps)
    strays = {abs(gap - usual) for gap in gaps}
    return tick * max((stray for stray in strays if 3 * stray < usual and stray * tick <= MAX_JITTER), default=0)


def _skip_to_end(file: str, container: InputContainer, stream: VideoStream) -> list[int] | None:
    """Where an index lists every frame, as in mp4 and mov, take their stamps from it and seek to the last keyframe."""
    if "mp4" not in container.format.name or not 0 < stream.frames == len(stream.index_entries):
        return None
    shown = [entry for entry in stream.index_entries if not entry.is_discard]
    if not shown:
        return None
    if container.size is not None and shown[-1].pos + shown[-1].size > container.size:
        raise UnreadableVideo(file, CUT_SHORT)
    container.seek(max(0, shown[-1].timestamp), stream=stream)
    return [entry.timestamp for entry in shown]
