"""What a rollout can start from when there is no clip: prompts, or images."""

import hashlib
import logging
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from lightning.pytorch import LightningDataModule
from pydantic import PositiveInt
from torch.utils.data import DataLoader, Dataset

import harness
from harness_plugins.video.data import IMAGE_SUFFIXES, VideoItem, collate, read_image
from harness_plugins.video.data.text import TextReader, checked_encoding

logger = logging.getLogger(__name__)

KEY = "data.source"
SHOT_SEPARATOR = re.compile(r"\s\|\s")
"""A bar between spaces of any kind: text that is pasted from a web page often has no-break spaces."""


class PromptData(LightningDataModule):
    """Prompts or images to roll out from, in a `predict` stage.

    Args:
        source: A text file with a prompt on each line, an image, or a folder of images. An image's prompt is in the
            `.txt` file of the same name. ` | ` separates the shots of a prompt.
        height: The size of the video. Images are scaled to cover it, and cropped.
        width: See `height`.
        shot_frames: How long each shot but the last is.
        batch_size: Videos that a replica rolls out at once.
        encoding: The code page of those text files that are not Unicode.
    """

    def __init__(
        self,
        source: Path,
        height: PositiveInt,
        width: PositiveInt,
        shot_frames: PositiveInt = 81,
        batch_size: PositiveInt = 1,
        encoding: str | None = None,
    ) -> None:
        super().__init__()
        self.source = Path(source).expanduser()
        self.height, self.width, self.shot_frames, self.batch_size = height, width, shot_frames, batch_size
        self.encoding = checked_encoding(encoding)

    def prompts(self) -> list["_Prompt"]:
        return self._read_prompts(TextReader(self.encoding))

    def _read_prompts(self, reader: TextReader) -> list["_Prompt"]:
        if self.source.is_dir() or self.source.suffix.lower() in IMAGE_SUFFIXES:
            files = sorted(self.source.iterdir()) if self.source.is_dir() else [self.source]
            found = [_of_image(file, reader) for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
        else:
            lines = enumerate(_read_text(self.source, reader).splitlines(), start=1)
            found = [_Prompt(f"{number:04}-{_slug(line)}", line, None) for number, line in lines if line.strip()]
        if not found:
            raise harness.PipelineError(f"{self.source} holds no prompts or images; add some", key=KEY)
        return found

    def fingerprint(self) -> str:
        facts = [(each.name, each.text, each.image and zlib.crc32(each.image.read_bytes())) for each in self.prompts()]
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def predict_dataloader(self) -> DataLoader[VideoItem]:
        reader = TextReader(self.encoding)
        prompts = self._read_prompts(reader)
        # The checks before a run and every rank read the same files, so warn only here and on one rank.
        if self.trainer is None or self.trainer.is_global_zero:
            for warning in reader.warnings():
                logger.warning("%s", warning)
        dataset = _PromptDataset(prompts, self.height, self.width, self.shot_frames)
        return DataLoader(dataset, self.batch_size, collate_fn=collate)


class _Prompt(NamedTuple):
    """What one rollout starts from, and the name of its files."""

    name: str
    text: str
    image: Path | None

    @property
    def shots(self) -> list[str]:
        return [shot.strip() for shot in SHOT_SEPARATOR.split(self.text)]


@dataclass(frozen=True)
class _PromptDataset(Dataset[VideoItem]):
    """Prompts in the form of clips, with no frames or with an image as the only one."""

    prompts: Sequence[_Prompt]
    height: int
    width: int
    shot_frames: int

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, index: int) -> VideoItem:
        prompt, size = self.prompts[index], (self.height, self.width)
        video = torch.zeros(3, 0, *size) if prompt.image is None else read_image(prompt.image, *size)
        frames = torch.arange(self.shot_frames * max(len(each.shots) for each in self.prompts))
        shot = (frames // self.shot_frames).clamp(max=len(prompt.shots) - 1)
        valid = torch.ones(video.shape[1], dtype=torch.bool)
        return VideoItem(video=video, valid=valid, shot=shot, captions=prompt.shots, name=prompt.name)


def _of_image(image: Path, reader: TextReader) -> _Prompt:
    if not image.is_file():
        raise harness.PipelineError(f"there is no image {image}; name one that exists", key=KEY)
    caption = image.with_suffix(".txt")
    return _Prompt(image.name.replace(".", "-"), _read_text(caption, reader) if caption.exists() else "", image)


def _read_text(file: Path, reader: TextReader) -> str:
    try:
        return reader.read(file)
    except harness.PipelineError as error:
        # The reader blames `data.root`, which is a setting of `VideoData` and not of this class.
        (problem,) = error.problems
        if problem.key != "data.root":
            raise
        message = f"{problem.message}. Name a text file of prompts, or images; for clips use VideoData"
        raise harness.PipelineError(message, key=KEY) from None


def _slug(prompt: str) -> str:
    return "-".join(re.findall(r"\w+", prompt.lower()))[:40].rstrip("-")


def prompt_item(name: str, text: str, video: torch.Tensor, shot_frames: int | Sequence[int]) -> VideoItem:
    """A prompt that is in no file, after the frames of `video` [3, T, H, W]."""
    assert isinstance(shot_frames, int)
    shots = _Prompt(name, text, None).shots
    shot = torch.arange(shot_frames * len(shots)) // shot_frames
    return VideoItem(
        video=video, valid=torch.ones(video.shape[1], dtype=torch.bool), shot=shot, captions=shots, name=name
    )
