"""What FFmpeg leaves to us in an AVI file: the timestamps of H.264 and HEVC, and whether the file is whole."""

import math
import os
import struct
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import av
from av.container import InputContainer
from av.video.frame import PictureType
from av.video.stream import VideoStream

MAX_B_FRAMES = 32
UNKNOWN_SIZE = 0xFFFFFFFF
"""What a writer states that cannot go back to fill in a size, as on a pipe."""


def is_cut_short(file: str) -> bool:
    """Whether a list of frames ends before its stated size. FFmpeg shortens the duration to fit the file."""
    with Path(file).open("rb") as stream:
        end, position = os.fstat(stream.fileno()).st_size, 0
        while position + 12 <= end:
            stream.seek(position)
            name, size, kind = struct.unpack("<4sI4s", stream.read(12))
            if size in (0, UNKNOWN_SIZE):
                return False
            if (name, kind) == (b"LIST", b"movi") and position + 8 + size > end:
                return True
            # A large file is a row of RIFF chunks, each with a list of its own.
            position += 12 if name == b"RIFF" else 8 + size + size % 2
    return False


def restamped(container: InputContainer, stream: VideoStream) -> Iterator[tuple[int | None, av.VideoFrame]]:
    """The frames from the current position on, with the packets' stamps, which are in decoding order, reassigned."""
    stamps: deque[int] = deque()

    def decoded() -> Iterator[av.VideoFrame]:
        for packet in container.demux(stream):
            if packet.pts is not None:
                stamps.append(packet.pts)
            yield from stream.decode(packet)

    # In an open GOP, the packets right after a keyframe are shown before it, and give no frames if decoding starts
    # there. Their number shows once the packet after them has given its frame, the next that is not a B-frame.
    frames = decoded()
    held = list(islice(frames, 1))
    for frame in islice(frames, MAX_B_FRAMES + 1):
        held.append(frame)
        if frame.pict_type != PictureType.B:
            break
    resumed = min((frame.pts for frame in held[1:] if frame.pts is not None), default=math.inf)
    skipped = sum(stamp < resumed and stamp != held[0].pts for stamp in stamps) if held else 0
    for _ in range(skipped):
        stamps.popleft()
    for frame in chain(held, frames):
        yield stamps.popleft() if stamps else frame.best_effort_timestamp, frame
