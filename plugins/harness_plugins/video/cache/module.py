"""Clips and captions that are encoded once, and then read as safetensors.

A clip's file is named after all that went into it, so a file that exists is up to date: there is no index to keep.
"""

import hashlib
import logging
import math
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from lightning.pytorch import LightningDataModule
from pydantic import NonNegativeInt, PositiveInt
from torch.utils.data import DataLoader, Dataset

import harness
from harness_plugins.video.cache.encoder import LatentEncoder
from harness_plugins.video.cache.files import CachedClips, stack_clips
from harness_plugins.video.data import ClipDataset, VideoData
from harness_plugins.video.data.buckets import Shape
from harness_plugins.video.data.names import first_few, printable
from harness_plugins.video.wan.encoders import WithEncoders
from harness_plugins.video.wan.text import clean, depends_on_ftfy

logger = logging.getLogger(__name__)

CachedSplit = Literal["train", "eval"]


class LatentCache(LightningDataModule):
    """Fixed crops of `videos`, as latents. A `predict` stage with a `LatentEncoder` fills it, and others read it.

    Args:
        videos: The clips, their split and the batch sizes.
        folder: Where the files go. Outside of the run folder, they outlive `--fresh` and serve other runs.
        min_clips: Each training video gives its start and centre, and more crops until there are this many in all.
        prompts: Also embed these for previews: the negative prompt.
        windows: The most stretches to keep of a long training video, from its start to its end. Each epoch draws one.
    """

    may_change_on_resume = ("prompts", "videos.skip")

    def __init__(
        self,
        videos: VideoData,
        folder: Path,
        min_clips: NonNegativeInt = 0,
        prompts: Sequence[str] = (),
        windows: PositiveInt = 1,
    ) -> None:
        super().__init__()
        self.videos, self.folder = videos, Path(folder).expanduser()
        self.min_clips, self.prompts, self.windows = min_clips, tuple(prompts), windows

    def validates(self) -> bool:
        return self.videos.val_share > 0

    def prepare_data(self) -> None:
        self.videos.prepare_data()

    def setup(self, stage: str) -> None:
        self.videos.trainer = self.trainer  # so that one rank scans and reports for all
        self.videos.setup(stage)

    def train_dataloader(self) -> DataLoader[Any]:
        return self._reader("train", self.videos.batch_size)

    def val_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        return self._reader("eval", self.videos.eval_batch_size) if self.validates() else []

    def predict_dataloader(self) -> DataLoader[Any]:
        """The clips that have yet to be encoded."""
        assert self.trainer is not None
        if not isinstance(self.trainer.lightning_module, LatentEncoder):
            message = (
                "`predict` on a LatentCache fills it and takes a LatentEncoder; roll out on VideoData or PromptData"
            )
            raise harness.PipelineError(message, key="data")
        clips = self._clips("train") + (self._clips("eval") if self.validates() else [])
        crops = [crop for windows in clips for crop in windows]
        # All ranks use rank 0's list, since a rank that looks late could find what others have written already.
        world = harness.context(self.trainer).groups["world"]
        missing = world.broadcast_object(self._missing(crops) if world.rank == 0 else [], src=0)
        if not missing and world.rank == 0:
            logger.info("Nothing to encode: %s has all clips already.", printable(str(self.folder)))
        warnings.filterwarnings("ignore", r"Total length of `\w+` across ranks is zero")
        crops = [crops[index] for index in missing]
        shapes = [crop.shape for crop in crops]
        return self.videos.loader(_Uncached(crops), shapes, self.videos.batch_size, shuffle=False, collate_fn=list)

    def _reader(self, split: CachedSplit, batch_size: int) -> DataLoader[Any]:
        clips = self._clips(split, reading=True)
        crops = [crop for windows in clips for crop in windows]
        if missing := self._missing(crops):
            raise harness.PipelineError(
                f"{len(missing)} of {len(crops)} clips are not in {self.folder}, first {crops[missing[0]].name!r}. "
                "Put a LatentEncoder stage before this one, with this model's `pretrained` and `motion_frames`. If "
                "that has finished, a video, a caption, a size or an encoder has changed since: "
                "move that stage's folder away, and it runs again and encodes only what is missing",
                key="data.folder",
            )
        dataset = CachedClips([first.path for first, *_ in clips], [[each.path for each in rest] for _, *rest in clips])
        shapes = [first.shape for first, *_ in clips]
        return self.videos.loader(dataset, shapes, batch_size, split == "train", collate_fn=stack_clips)

    def _missing(self, crops: Sequence["_CacheEntry"]) -> list[int]:
        present = set(self.folder.glob("*.safetensors"))
        return [index for index, crop in enumerate(crops) if crop.path not in present]

    def _clips(self, split: CachedSplit, *, reading: bool = False) -> list[list["_CacheEntry"]]:
        """The samples of an epoch, each as the windows among which it is drawn."""
        assert self.trainer is not None
        module = self.trainer.lightning_module
        if not isinstance(module, WithEncoders):
            raise harness.PipelineError("a LatentCache serves only a video recipe or a LatentEncoder", key="model")
        centred, anywhere = self.videos.dataset(split), self.videos.dataset(split, random_crop=True)
        each = max(1, math.ceil(self.min_clips / len(centred))) if split == "train" else 1
        prompts = ("", *self.prompts) if split == "eval" else ("",)
        # One rank reads the files for all.
        world = harness.context(self.trainer).groups["world"]
        keys = world.broadcast_object(self._keys(module, centred, prompts, reading) if world.rank == 0 else [], src=0)
        firsts = self._firsts(centred, split)

        def entry(dataset: ClipDataset, index: int, label: object, first: int = 0) -> _CacheEntry:
            name = f"{dataset.samples[index].name}.{label}"
            return _CacheEntry(dataset, index, first, name, self.folder / f"{name}.{keys[index]}.safetensors", prompts)

        clips = []
        for index, starts in enumerate(firsts):
            clips.append([entry(centred, index, f"at{first}" if first else 0, first) for first in starts])
            clips += [[entry(anywhere, index, number)] for number in range(1, each)]
        return clips

    def _firsts(self, dataset: ClipDataset, split: CachedSplit) -> list[list[int]]:
        """Where the windows of each sample begin."""
        most = self.windows if split == "train" else 1
        firsts = [
            dataset.windows.spread(sample, dataset.shape(index).frames, most)
            for index, sample in enumerate(dataset.samples)
        ]
        purpose, setting = ("training", "windows") if split == "train" else ("evaluation", "videos.eval_frames")
        self.videos.warn_of_missed_shots(dataset, firsts.__getitem__, purpose, f"Raise `data.{setting}`")
        return firsts

    def _keys(self, module: WithEncoders, dataset: ClipDataset, prompts: tuple[str, ...], reading: bool) -> list[str]:
        """For each video, a digest of all that its latents depend on.

        What the first release has encoded stays in use. It knew files by their sizes and times. It also embedded some
        captions without cleaning them: those are encoded again by the next fill, and read with a warning until then.
        """
        contents = self.videos.digests(dataset.samples)
        present, keys, uncleaned = set(self.folder.glob("*.safetensors")), [], []
        for index, sample in enumerate(dataset.samples):
            # These are the fields that the first release's `ClipDataset` had, and then the later ones where set.
            marks = (dataset.cut_prefix, dataset.cut_frames, *(dataset.blocks or ()))
            settings = ((), *dataset.shape(index), dataset.fps, False, *marks)
            times = [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, sample.files)]
            by_times = ((module.fingerprint_by_times, settings), prompts, times, sample.captions)
            facts = (
                (module.fingerprint, settings),
                prompts,
                [contents[file] for file in sample.files],
                sample.captions,
            )
            texts = (*sample.captions, *prompts, dataset.cut_prefix) if module.sources.pretrained else ()
            cleaned = [clean(text) for text in texts if depends_on_ftfy(text)]
            right = [_key((*facts, cleaned))] if cleaned else [_key(by_times), _key(facts)]
            usable = [*right, _key(by_times), _key(facts)] if reading else right
            found = (key for key in usable if self.folder / f"{sample.name}.0.{key}.safetensors" in present)
            keys.append(next(found, right[-1]))
            if keys[-1] not in right:
                uncleaned.append(sample.source)
        if uncleaned:
            logger.warning(
                "The texts of %s may have been embedded without Wan's cleaning of quotes and punctuation. "
                "A run with `--fresh` encodes those clips again.",
                printable(first_few(uncleaned)),
            )
        return keys


def _key(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


class _CacheEntry(NamedTuple):
    """One crop of one video, and the file that holds its latents once it is encoded."""

    dataset: ClipDataset
    sample: int
    first: int
    name: str
    path: Path
    prompts: tuple[str, ...]

    @property
    def shape(self) -> Shape:
        return self.dataset.shape(self.sample)


@dataclass(frozen=True)
class _Uncached(Dataset[dict[str, Any]]):
    """The clips that a `LatentEncoder` has yet to encode.

    Pixels stay bytes until they are on the device: as floats, each prefetched clip of the 5B would take 4 GB.
    """

    crops: Sequence[_CacheEntry]

    def __len__(self) -> int:
        return len(self.crops)

    def __getitem__(self, index: int) -> dict[str, Any]:
        crop = self.crops[index]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(crop.name.encode()))
            return {**crop.dataset.as_bytes(crop.sample, crop.first), "path": str(crop.path), "prompts": crop.prompts}
