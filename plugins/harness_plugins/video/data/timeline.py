"""When a video's frames are shown, found without decoding them all."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from harness_plugins.video.data.avi import is_cut_short
from harness_plugins.video.data.container import UnreadableVideo, open_video, seconds, shown_frames
from harness_plugins.video.data.fields import deinterlaced
from harness_plugins.video.data.image import AnimatedImage, has_several_frames, is_image, open_image
from harness_plugins.video.data.picture import Crop, Screen

SLACK = 0.002
"""Seconds by which a timestamp may be late: Matroska rounds them to milliseconds."""
MAX_JITTER = 0.01
"""Seconds up to which an uneven gap between frames is put down to the camera's clock."""
CUT_SHORT = "it is cut short, as by an unfinished download"
MAX_GAP = 10
"""Seconds between two packets of an MPEG stream beyond which players take the clock to have been set anew."""


class Timeline(NamedTuple):
    """When a video's frames appear. `probe` measures it in the scan, and `ClipDataset` picks frames by it."""

    start: float
    """The first frame's timestamp, in seconds."""
    duration: float
    frames: int
    jitter: float = 0.0
    """Seconds by which the timestamps stray from an even beat. A frame that is so late still counts as on time."""
    aspect: float = 1.0
    """The width of the picture on the screen over its height."""

    def length(self, fps: float | None) -> int:
        """How many frames the video has at `fps`; with `None`, at its own mean rate."""
        return self.frames if fps is None else max(1, math.ceil((self.duration - SLACK - self.jitter) * fps))

    def time(self, index: int, fps: float | None) -> float:
        """The moment at which the picture on the screen is frame `index`."""
        if fps is None:
            return self.start + (index + 0.5) * self.duration / self.frames
        return self.start + index / fps + SLACK + self.jitter


def probe(file: str) -> Timeline:
    """Show the first frame, and time the others from their packets. A still is one frame at any rate."""
    if is_image(file):
        image = open_image(file)
        if has_several_frames(file):
            raise AnimatedImage(file)
        return Timeline(0.0, 0.0, 1, aspect=image.width / image.height)
    start, aspect = _first_picture(file)
    with open_video(file) as (container, stream):
        if container.format.name == "avi" and is_cut_short(file):
            raise UnreadableVideo(file, CUT_SHORT)
        indexed = _skip_to_end(file, container, stream)
        spans, end = _read_packets(file, container, stream)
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
    return Timeline(start, last - start + (lasting if lasting > 0 else usual), frames, jitter, aspect)


def _first_picture(file: str) -> tuple[float, float]:
    """The first frame's moment and aspect ratio. It is converted to RGB, so that the scan meets what training would."""
    with open_video(file) as (container, stream):
        first = next(deinterlaced(shown_frames(container, stream)), None)
        if first is None:
            raise UnreadableVideo(file, "no frame of it can be decoded")
        start, frame = first
        screen = Screen(frame, float(stream.sample_aspect_ratio or 1), Crop(16, 16))
        try:
            screen.show(frame)
        except av.FFmpegError:
            colours = f"{frame.format.name} with the colour matrix number {frame.colorspace}"
            raise UnreadableVideo(file, f"FFmpeg cannot turn {colours} into RGB; export it in BT.709") from None
        return start, screen.aspect(frame)


def _read_packets(file: str, container: InputContainer, stream: VideoStream) -> tuple[list[tuple[int, int]], float]:
    """The stamp and length of each frame to come, and the second at which the last stream ends: sound may go on."""
    spans, end, clock = [], 0.0, _Clock(file, container.format.name, seconds(stream, 1))
    for packet in container.demux() if "matroska" in container.format.name else container.demux(stream):
        if packet.pts is not None and not packet.is_discard:
            end = max(end, (packet.pts + (packet.duration or 0)) * float(packet.time_base or 0))
            if packet.stream.index == stream.index:
                clock.check(packet)
                spans.append((packet.pts, packet.duration or 0))
    return spans, end


class _Clock:
    """Refuses a video whose timestamps start again, as where files were joined end to end.

    A player shows such parts one after the other, but a moment no longer names one frame.
    """

    def __init__(self, file: str, container: str, tick: float) -> None:
        self._file, self._container, self._tick = file, container, tick
        self._latest: int | None = None

    def check(self, packet: "av.Packet[Any]") -> None:
        # Only MPEG streams store when a packet is decoded, which always rises. Elsewhere frames may come out of
        # order, but never a keyframe. AVI and GIF store no timestamps at all.
        is_mpeg = self._container in ("mpegts", "mpeg")
        stamp = packet.dts if is_mpeg else packet.pts
        if stamp is None or self._container in ("avi", "gif"):
            return
        latest = stamp if self._latest is None else self._latest
        step = (stamp - latest) * self._tick
        if (step < 0 and (is_mpeg or packet.is_keyframe)) or (is_mpeg and step > MAX_GAP):
            raise UnreadableVideo(
                self._file,
                f"its timestamps jump by {step:+.1f} s, as where files were joined; "
                "use the parts, or rewrite it with `ffmpeg -i FILE -c copy FILE.mp4`",
            )
        self._latest = max(stamp, latest)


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
