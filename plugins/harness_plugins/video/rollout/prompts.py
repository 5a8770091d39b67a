"""What a rollout can start from when there is no clip: prompts, or images."""

import hashlib
import logging
import re
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from lightning.pytorch import LightningDataModule
from pydantic import PositiveInt
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

import harness
from harness_plugins.video.data import IMAGE_SUFFIXES, VideoItem, collate, read_image
from harness_plugins.video.data.columns import Columns
from harness_plugins.video.data.names import unique_names
from harness_plugins.video.data.scan import Fault, Scanner
from harness_plugins.video.data.text import TextReader, checked_encoding, mistake

logger = logging.getLogger(__name__)

KEY = "data.source"
SHOT_SEPARATOR = re.compile(r"\s\|\s")
"""A bar between spaces of any kind: text that is pasted from a web page often has no-break spaces."""
SHOT_LENGTH = re.compile(r"\[\s*(\d{1,6})\s*frames?\s*\]\s*$", re.IGNORECASE)
LONGEST_NAME = 230
"""Bytes, which leave room for a hash and an extension within a file system's 255."""


class PromptData(LightningDataModule):
    """Prompts or images to roll out from, in a `predict` stage or in distillation.

    Args:
        source: A text file with a prompt on each line, an image, or a folder of images, which is read like a folder of
            `VideoData`. ` | ` separates the shots of a prompt, and a shot may end with its length: `[61 frames]`.
        height: The size of the video. Images are scaled to cover it, and cropped.
        width: See `height`.
        shot_frames: How long a shot is that does not say so; or the lengths of the first, the second and so on, with
            the last for all further ones. A prompt's last shot goes on to the end of the video.
        batch_size: Videos that a replica rolls out at once.
        encoding: The code page of those text files that are not Unicode.
        skip: For a folder, as in `VideoData`.
        captions: Likewise.
        table: Likewise.
        path_column: Likewise.
        caption_column: Likewise.
    """

    def __init__(
        self,
        source: Path,
        height: PositiveInt,
        width: PositiveInt,
        shot_frames: PositiveInt | Sequence[PositiveInt] = 81,
        batch_size: PositiveInt = 1,
        encoding: str | None = None,
        *,
        skip: Sequence[Fault] = (),
        captions: bool = True,
        table: str | None = None,
        path_column: str | None = None,
        caption_column: str | None = None,
    ) -> None:
        super().__init__()
        if not shot_frames:
            raise harness.PipelineError("give a number of frames, or one for each shot", key="data.shot_frames")
        self.source = Path(source).expanduser()
        self.height, self.width, self.shot_frames, self.batch_size = height, width, shot_frames, batch_size
        self.encoding = checked_encoding(encoding)
        self._scanner = Scanner(
            fps=None,
            min_frames=1,
            skip=frozenset(skip),
            table=Path(table) if table else None,
            columns=Columns(path_column, caption_column),
            captions=captions,
            encoding=self.encoding,
            videos=False,
            stills=True,
        )

    def prompts(self) -> list["_Prompt"]:
        return self._read()[0]

    def _read(self) -> tuple[list["_Prompt"], Sequence[str]]:
        """The prompts, and the warnings about their files."""
        reader = TextReader(self.encoding)
        try:
            if self.source.is_dir():
                return self._of_folder()
            found = [self._of_image(reader)] if self._is_image else self._of_lines(reader)
        except harness.PipelineError as error:
            # The readers blame `data.root`, which is a setting of `VideoData` and not of this class.
            (problem,) = error.problems
            if problem.key != "data.root":
                raise
            is_text = not (self._is_image or self.source.is_dir())
            hint = ". Name a text file of prompts, or images; for clips use VideoData" if is_text else ""
            raise harness.PipelineError(problem.message + hint, key=KEY) from None
        if not found:
            raise harness.PipelineError(f"{self.source} holds no prompts or images; add some", key=KEY)
        return found, reader.warnings()

    @property
    def _is_image(self) -> bool:
        return self.source.suffix.lower() in IMAGE_SUFFIXES

    def _of_lines(self, reader: TextReader) -> list["_Prompt"]:
        lines = enumerate(reader.read(self.source).splitlines(), start=1)
        return [_Prompt(f"{number:04}-{_slug(line)}", line, None) for number, line in lines if line.strip()]

    def _of_folder(self) -> tuple[list["_Prompt"], Sequence[str]]:
        scan = self._scanner.scan(self.source.resolve())
        names = unique_names([sample.source for sample in scan.samples], _image_name)
        pairs = zip(names, scan.samples, strict=True)
        return [_Prompt(name, sample.captions[0], sample.files[0]) for name, sample in pairs], scan.warnings

    def _of_image(self, reader: TextReader) -> "_Prompt":
        image = self.source
        if not image.is_file():
            raise mistake(image, None, "there is no image of this name; name one that exists")
        try:
            read_image(image, 1, 1)
        except harness.PipelineError as error:
            raise harness.PipelineError(error.problems[0].message, key=KEY) from None
        beside = (file for file in (Path(f"{image}.txt"), image.with_suffix(".txt")) if file.exists())
        caption = next(beside, None) if self._scanner.captions else None
        return _Prompt(_image_name(image.name), reader.read(caption) if caption else "", image)

    def fingerprint(self) -> str:
        facts = [(each.name, each.text, each.image and zlib.crc32(each.image.read_bytes())) for each in self.prompts()]
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def train_dataloader(self) -> DataLoader[VideoItem]:
        return self._loader(shuffle=True)

    def val_dataloader(self) -> list[DataLoader[VideoItem]]:
        """No prompts are held out, so a validation within training rolls out the fixed previews and nothing else."""
        if self.trainer is not None and self.trainer.state.fn != "fit":
            message = "prompts have no validation set; use VideoData, or `action: predict`"
            raise harness.PipelineError(message, key="data")
        warnings.filterwarnings("ignore", r"Total length of `\w+` across ranks is zero")
        return []

    def predict_dataloader(self) -> DataLoader[VideoItem]:
        return self._loader(shuffle=False)

    def _loader(self, *, shuffle: bool) -> DataLoader[VideoItem]:
        prompts, remarks = self._read()
        # The checks before a run and every rank read the same files, so warn only here and on one rank.
        if self.trainer is None or self.trainer.is_global_zero:
            for remark in remarks:
                logger.warning("%s", remark)
        dataset = _PromptDataset(prompts, self.height, self.width, self.shot_frames)
        return DataLoader(dataset, self.batch_size, shuffle, collate_fn=collate)


def prompt_item(name: str, text: str, video: Tensor, shot_frames: int | Sequence[int]) -> VideoItem:
    """A prompt in the form of a clip that has only the frames of `video`, [3, T, H, W]. T may be 0."""
    captions, shot = split_shots(text, shot_frames)
    valid = torch.ones(video.shape[1], dtype=torch.bool)
    return VideoItem(video=video, valid=valid, shot=shot, captions=captions, name=name)


def split_shots(text: str, shot_frames: int | Sequence[int]) -> tuple[list[str], Tensor]:
    """The caption of each shot, and each frame's index into them. The last index goes on for good."""
    usual = [shot_frames] if isinstance(shot_frames, int) else shot_frames
    captions, lengths = [], []
    for number, shot in enumerate(SHOT_SEPARATOR.split(text)):
        stated = SHOT_LENGTH.search(shot)
        captions.append(SHOT_LENGTH.sub("", shot).strip())
        lengths.append(int(stated[1]) if stated else usual[min(number, len(usual) - 1)])
    # Models look only at some frames, and must find the last shot among them however short it is said to be.
    lengths[-1] = max(*lengths, *usual)
    return captions, torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))


class _Prompt(NamedTuple):
    """What one rollout starts from, and the name of its files."""

    name: str
    text: str
    image: Path | None

    @property
    def shots(self) -> list[str]:
        return split_shots(self.text, 1)[0]


@dataclass(frozen=True)
class _PromptDataset(Dataset[VideoItem]):
    """Prompts in the form of clips, with no frames or with an image as the only one."""

    prompts: Sequence[_Prompt]
    height: int
    width: int
    shot_frames: int | Sequence[int]

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, index: int) -> VideoItem:
        prompt, size = self.prompts[index], (self.height, self.width)
        video = torch.zeros(3, 0, *size) if prompt.image is None else read_image(prompt.image, *size)
        return prompt_item(prompt.name, prompt.text, video, self.shot_frames)


def _image_name(path: str) -> str:
    name = path.replace(".", "-").replace("/", "-")
    return name.encode(errors="replace")[-LONGEST_NAME:].decode(errors="ignore")


def _slug(prompt: str) -> str:
    return "-".join(re.findall(r"\w+", prompt.lower()))[:40].rstrip("-")
