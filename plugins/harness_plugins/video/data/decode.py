"""The pictures that a video shows at given moments."""

from collections.abc import Iterator, Sequence
from itertools import chain

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from harness_plugins.video.data.container import UnreadableVideo, open_video, seconds, shown_frames
from harness_plugins.video.data.fields import deinterlaced
from harness_plugins.video.data.image import decode_image, is_image
from harness_plugins.video.data.picture import Crop, Pixels, Screen
from harness_plugins.video.data.timeline import SLACK, Timeline


def decode(file: str, timeline: Timeline, times: Sequence[float], crop: Crop) -> Iterator[Pixels]:
    """Yield the picture for each of the ascending `times`, decoding from the keyframe before the first."""
    if is_image(file):
        yield decode_image(file, crop)
        return
    # Some containers seek to a keyframe after the moment asked for; those are asked again for an earlier one.
    for lead in (0, 1, 4, 16, 64, timeline.duration):
        target = times[0] - lead
        from_start = target <= timeline.time(0, None) or lead == timeline.duration
        with open_video(file) as (container, stream):
            frames = shown_frames(container, stream) if from_start else _frames_from(container, stream, target)
            first = next(frames, None)
            if first is not None and (from_start or first[0] <= times[0]):
                yield from _pictures(file, stream, deinterlaced(chain([first], frames)), times, timeline, crop)
                return
        if from_start:
            break
    raise UnreadableVideo(file, "no frame of it can be decoded")


def _frames_from(container: InputContainer, stream: VideoStream, time: float) -> Iterator[tuple[float, av.VideoFrame]]:
    if container.format.name == "mpeg":  # stamps only some frames, and FFmpeg's guesses are wrong after a seek
        return iter(())
    try:
        container.seek(int(time / seconds(stream, 1)), stream=stream)
    except av.FFmpegError:  # a file without an index can still be read from its start
        return iter(())
    return shown_frames(container, stream)


def _pictures(
    file: str,
    stream: VideoStream,
    frames: Iterator[tuple[float, av.VideoFrame]],
    times: Sequence[float],
    timeline: Timeline,
    crop: Crop,
) -> Iterator[Pixels]:
    shown, coming = next(frames), next(frames, None)
    screen = Screen(shown[1], float(stream.sample_aspect_ratio or 1), crop)
    picture = None
    for time in times:
        while coming is not None and coming[0] <= time:
            shown, coming, picture = coming, next(frames, None), None
        if coming is None:
            lasting = max(seconds(stream, shown[1].duration or 0), timeline.duration / timeline.frames)
            if time > shown[0] + 2 * lasting + SLACK:
                ends, ended = shown[0] - timeline.start, timeline.duration
                raise UnreadableVideo(file, f"its frames end after {ends:.1f} s, but the scan found {ended:.1f} s")
        if picture is None:
            picture = screen.show(shown[1])
        yield picture
