"""Clips of fixed sizes, cut from scanned samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from torch.utils.data import Dataset

import harness
from harness_plugins.video.data.buckets import Shape
from harness_plugins.video.data.container import UnreadableVideo
from harness_plugins.video.data.decode import decode
from harness_plugins.video.data.names import printable
from harness_plugins.video.data.picture import Crop
from harness_plugins.video.data.samples import Sample, Shot
from harness_plugins.video.data.timeline import probe
from harness_plugins.video.data.windows import Blocks, Windows


class VideoItem(TypedDict):
    """One sample of a `VideoBatch`: the same without the batch axis."""

    video: torch.Tensor
    valid: torch.Tensor
    shot: torch.Tensor
    captions: list[str]
    name: str


class VideoBatch(TypedDict):
    """What the loaders of `VideoData` and `PromptData` yield, and a module's steps receive."""

    video: torch.Tensor
    """`[B, 3, T, H, W]`, float in -1..1. A short clip is padded with its last frame."""
    valid: torch.Tensor
    """`[B, T]`, false for padded frames."""
    shot: torch.Tensor
    """`[B, T]`, each frame's index into its sample's captions."""
    captions: list[list[str]]
    """For each sample, the distinct captions of its clip. A folder without captions gives `[""]`."""
    name: list[str]
    """Unique in the folder, and safe in a file name."""


def collate(items: Sequence[VideoItem]) -> VideoBatch:
    # Prompts differ in the length of their shots, of which the last goes on for good.
    frames = torch.arange(max(len(item["shot"]) for item in items))
    return VideoBatch(
        video=torch.stack([item["video"] for item in items]),
        valid=torch.stack([item["valid"] for item in items]),
        shot=torch.stack([item["shot"][frames.clamp(max=len(item["shot"]) - 1)] for item in items]),
        captions=[item["captions"] for item in items],
        name=[item["name"] for item in items],
    )


@dataclass(frozen=True, eq=False, repr=False)
class ClipDataset(Dataset[VideoItem]):
    """One clip of each of `samples`: its first frames and its centre or, with `random_crop`, any frames and part."""

    samples: Sequence[Sample]
    frames: int
    height: int
    width: int
    fps: float | None = None
    random_crop: bool = False
    cut_prefix: str = ""
    cut_frames: int | None = None
    blocks: Blocks | None = None
    """The boundaries on which cuts have to lie."""
    shapes: Sequence[Shape] | None = None
    """Each sample's bucket, in place of `frames`, `height` and `width`."""

    @property
    def windows(self) -> Windows:
        return Windows(self.fps, self.blocks)

    def shape(self, index: int) -> Shape:
        return Shape(self.frames, self.height, self.width) if self.shapes is None else self.shapes[index]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> VideoItem:
        item = self.as_bytes(index)
        item["video"] = from_bytes(item["video"])
        return item

    def as_bytes(self, index: int, first: int = 0) -> VideoItem:
        """The clip with `video` as uint8, a quarter of the size of floats. Unless random, it begins at `first`."""
        sample, (frames, height, width) = self.samples[index], self.shape(index)
        crop = Crop(height, width)
        if self.random_crop:
            starts = self.windows.starts(sample, frames)
            first = starts[int(torch.randint(len(starts), ()))]
            crop = crop._replace(offset=float(torch.rand(())))
        stretches = list(self.windows.stretches(sample, first, frames))
        try:
            video = _read(stretches, frames, self.fps, crop)
        except UnreadableVideo as error:  # a loader's worker can hand on only an error that is built from a message
            raise OSError(printable(f"cannot read {error}. Restore the file or remove it, then run again")) from None
        captions, shot = self._captions(stretches, frames)
        valid = torch.arange(frames) < sum(len(wanted) for _, wanted in stretches)
        return VideoItem(video=video, valid=valid, shot=shot, captions=captions, name=sample.name)

    def _captions(self, stretches: Sequence[tuple[Shot, range]], frames: int) -> tuple[list[str], torch.Tensor]:
        by_frame: list[str] = []
        for shot, wanted in stretches:
            marked = min(len(wanted), self.cut_frames or len(wanted)) if by_frame else 0
            by_frame += [self.cut_prefix + shot.caption] * marked + [shot.caption] * (len(wanted) - marked)
        by_frame += by_frame[-1:] * (frames - len(by_frame))
        captions = list(dict.fromkeys(by_frame))
        return captions, torch.tensor([captions.index(caption) for caption in by_frame])


def _read(stretches: Sequence[tuple[Shot, range]], frames: int, fps: float | None, crop: Crop) -> torch.Tensor:
    pixels = np.empty((frames, crop.height, crop.width, 3), np.uint8)
    done = 0
    for shot, wanted in stretches:
        for picture in decode(shot.file, shot.timeline, [shot.timeline.time(index, fps) for index in wanted], crop):
            pixels[done] = picture
            done += 1
    pixels[done:] = pixels[done - 1]
    return torch.from_numpy(pixels).permute(3, 0, 1, 2).contiguous()


def from_bytes(pixels: torch.Tensor) -> torch.Tensor:
    return pixels.float().div_(127.5).sub_(1)


def read_clip(path: Path | str, frames: int | None, height: int, width: int, fps: float | None = None) -> torch.Tensor:
    """The first `frames` frames of a video, cropped about the centre, as `[3, T, height, width]` in -1..1.

    A shorter video, or `frames=None`, gives all the frames that there are.
    """
    file = str(path)
    try:
        shot = Shot(file, "", probe(file))
        length = shot.timeline.length(fps) if frames is None else min(frames, shot.timeline.length(fps))
        return from_bytes(_read([(shot, range(length))], length, fps, Crop(height, width)))
    except UnreadableVideo as error:
        raise harness.PipelineError(printable(f"cannot read {error}; name a video that a player can show")) from None
