"""Opening a video, and its frames with the moments at which they appear."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from harness_plugins.video.data.avi import restamped

# FFmpeg goes by content, not by extension, and would follow a playlist to whatever it names.
DEMUXERS = "mov,matroska,avi,gif,mpegts,mpeg,flv,asf,ogg"
# Before PyAV 19, a title that is not UTF-8 made the whole file fail to open.
_ANY_METADATA: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}


class UnreadableVideo(OSError):
    """A video that cannot be opened or decoded. The scan reports its `reason` as a fault."""

    def __init__(self, file: str, reason: str) -> None:
        super().__init__(f"{file}: {reason}")
        self.reason = reason


@contextmanager
def open_video(file: str) -> Iterator[tuple[InputContainer, VideoStream]]:
    """The file and its video stream. Whatever FFmpeg raises inside the block becomes an `UnreadableVideo`."""
    try:
        with av.open(f"file:{file}", container_options={"format_whitelist": DEMUXERS}, **_ANY_METADATA) as box:
            streams = [stream for stream in box.streams.video if not stream.disposition & Disposition.attached_pic]
            # Of several, a player shows the first that is marked as the default.
            stream = max(streams, key=lambda each: bool(each.disposition & Disposition.default), default=None)
            if stream is None or not stream.time_base:
                raise UnreadableVideo(file, "it has no video stream")
            if stream.codec_context is None:
                raise UnreadableVideo(file, "FFmpeg has no decoder for its codec")
            stream.codec_context.thread_count = 1  # ranks and their workers already fill the cores
            yield box, stream
    except av.FFmpegError as error:
        raise UnreadableVideo(file, diagnose(file) or str(error.strerror)) from None


def diagnose(file: str) -> str | None:
    """Why a file cannot be read, if its first bytes tell."""
    try:
        with Path(file).open("rb") as stream:
            head = stream.read(64)
    except OSError:
        return None
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull`"
    return None if head else "it is empty"


def seconds(stream: VideoStream, ticks: int) -> float:
    assert stream.time_base is not None
    return float(ticks * stream.time_base)


def shown_frames(container: InputContainer, stream: VideoStream) -> Iterator[tuple[float, av.VideoFrame]]:
    """The frames from the current position on, each with the second at which it appears."""
    if container.format.name == "avi" and stream.codec_context.name in ("h264", "hevc"):
        stamped = restamped(container, stream)
    else:
        stamped = ((frame.best_effort_timestamp, frame) for frame in container.decode(stream))
    return ((seconds(stream, stamp), frame) for stamp, frame in stamped if stamp is not None)
