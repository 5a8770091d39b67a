"""Interlaced video, whose frames hold two moments in alternate rows."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import groupby

import av
from av.filter import Graph

Timed = tuple[float, av.VideoFrame]


def deinterlaced(frames: Iterable[Timed]) -> Iterator[Timed]:
    """`frames`, each of those that are marked as interlaced showing only its first moment."""
    for (interlaced, layout), run in groupby(frames, key=_kind):
        yield from _filtered(run, *layout) if interlaced else run  # noqa: B031 (only one branch reads it)


def _kind(timed: Timed) -> tuple[bool, tuple[int, int, str]]:
    frame = timed[1]
    return frame.interlaced_frame, (frame.width, frame.height, frame.format.name)


def _filtered(frames: Iterable[Timed], width: int, height: int, pixel_format: str) -> Iterator[Timed]:
    graph = Graph()
    graph.threads = 1  # ranks and their workers already fill the cores
    source = graph.add_buffer(None, width, height, av.VideoFormat(pixel_format), time_base=Fraction(1, 1000))
    graph.link_nodes(source, graph.add("yadif"), graph.add("buffersink")).configure()
    # The filter gives one frame for each that it takes, but only once it has seen the next.
    times: deque[float] = deque()

    def ready() -> Iterator[Timed]:
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                frame = graph.vpull()
                yield times.popleft(), frame

    for time, frame in frames:
        times.append(time)
        graph.vpush(frame)
        yield from ready()
    graph.vpush(None)
    yield from ready()
