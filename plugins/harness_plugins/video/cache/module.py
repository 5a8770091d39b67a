"""Clips and captions that are encoded once, and then read as safetensors.

A clip's file is named after all that went into it, so a file that exists is up to date: there is no index to keep.
"""

import hashlib
import math
import zlib
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningDataModule
from pydantic import NonNegativeInt
from torch.utils.data import DataLoader, Dataset

import harness
from harness_plugins.video.cache.encoder import LatentEncoder
from harness_plugins.video.cache.files import CachedClips, stack_clips
from harness_plugins.video.data import ClipDataset, Sample, VideoData
from harness_plugins.video.wan.encoders import WithEncoders

CachedSplit = Literal["train", "eval"]


class LatentCache(LightningDataModule):
    """Fixed crops of `videos`, as latents. A `predict` stage with a `LatentEncoder` fills it, and others read it.

    Args:
        videos: The clips, their split and the batch sizes.
        folder: Where the files go. Outside of the run folder, they outlive `--fresh` and serve other runs.
        min_clips: Each training video gives its start and centre, and more crops until there are this many in all.
        prompts: Also embed these for previews: the negative prompt.
    """

    def __init__(
        self, videos: VideoData, folder: Path, min_clips: NonNegativeInt = 0, prompts: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.videos, self.folder = videos, Path(folder).expanduser()
        self.min_clips, self.prompts = min_clips, tuple(prompts)

    def validates(self) -> bool:
        return self.videos.val_share > 0

    def prepare_data(self) -> None:
        self.videos.prepare_data()

    def setup(self, stage: str) -> None:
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
        crops = self._crops("train") + (self._crops("eval") if self.validates() else [])
        # All ranks use rank 0's list, since a rank that looks late could find what others have written already.
        world = harness.context(self.trainer).groups["world"]
        missing = world.broadcast_object(self._missing(crops) if world.rank == 0 else [], src=0)
        return DataLoader(
            _Uncached([crops[index] for index in missing]),
            self.videos.batch_size,
            num_workers=self.videos.num_workers,
            collate_fn=list,
        )

    def _reader(self, split: CachedSplit, batch_size: int) -> DataLoader[Any]:
        crops = self._crops(split)
        if missing := self._missing(crops):
            raise harness.PipelineError(
                f"{len(missing)} of {len(crops)} clips are not in {self.folder}, first {crops[missing[0]].name!r}. "
                "Put a LatentEncoder stage before this one. If that has finished, a video, a caption, a size or an "
                "encoder has changed since: run with `--fresh`, which encodes only what is missing",
                key="data.folder",
            )
        dataset = CachedClips([crop.path for crop in crops])
        return DataLoader(
            dataset, batch_size, split == "train", num_workers=self.videos.num_workers, collate_fn=stack_clips
        )

    def _missing(self, crops: Sequence["_CacheEntry"]) -> list[int]:
        present = set(self.folder.glob("*.safetensors"))
        return [index for index, crop in enumerate(crops) if crop.path not in present]

    def _crops(self, split: CachedSplit) -> list["_CacheEntry"]:
        assert self.trainer is not None
        module = self.trainer.lightning_module
        if not isinstance(module, WithEncoders):
            raise harness.PipelineError("a LatentCache serves a VideoDiffusion or a LatentEncoder", key="model")
        centred, anywhere = self.videos.dataset(split), self.videos.dataset(split, random_crop=True)
        each = max(1, math.ceil(self.min_clips / len(centred))) if split == "train" else 1
        prompts = ("", *self.prompts) if split == "eval" else ("",)
        # One rank reads the files for all.
        world = harness.context(self.trainer).groups["world"]
        keys = world.broadcast_object(self._keys(module, centred, prompts) if world.rank == 0 else [], src=0)
        crops = []
        for index, (sample, key) in enumerate(zip(centred.samples, keys, strict=True)):
            for number in range(each):
                name = f"{sample.name}.{number}"
                path = self.folder / f"{name}.{key}.safetensors"
                crops.append(_CacheEntry(anywhere if number else centred, index, name, path, prompts))
        return crops

    def _keys(self, module: WithEncoders, dataset: ClipDataset, prompts: tuple[str, ...]) -> list[str]:
        """For each video, a digest of all that its latents depend on."""
        settings = astuple(replace(dataset, samples=()))

        def key(encoders: str, files: Sequence[object], sample: Sample) -> str:
            facts = ((encoders, settings), prompts, files, sample.captions)
            return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

        contents = self.videos.digests(dataset.samples)
        present, keys = set(self.folder.glob("*.safetensors")), []
        for sample in dataset.samples:
            # The first release knew files by their sizes and times, and what it has encoded stays in use.
            times = [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, sample.files)]
            old = key(module.fingerprint_by_times, times, sample)
            if self.folder / f"{sample.name}.0.{old}.safetensors" in present:
                keys.append(old)
            else:
                keys.append(key(module.fingerprint, [contents[file] for file in sample.files], sample))
        return keys


@dataclass(frozen=True)
class _CacheEntry:
    """One crop of one video, and the file that holds its latents once it is encoded."""

    dataset: ClipDataset
    index: int
    name: str
    path: Path
    prompts: tuple[str, ...]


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
            return {**crop.dataset.as_bytes(crop.index), "path": str(crop.path), "prompts": crop.prompts}
