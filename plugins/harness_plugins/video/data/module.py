"""A folder of videos as a LightningDataModule."""

import logging
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Literal

from lightning.pytorch import LightningDataModule
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch.utils.data import DataLoader, Dataset

import harness
from harness_plugins.video.data import contents
from harness_plugins.video.data.buckets import Buckets, Shape, nearest_size
from harness_plugins.video.data.census import describe_buckets, missed_shots
from harness_plugins.video.data.columns import Columns
from harness_plugins.video.data.dataset import ClipDataset, VideoItem, collate
from harness_plugins.video.data.names import digest, first_few, printable
from harness_plugins.video.data.samples import Sample
from harness_plugins.video.data.scan import Fault, Scan, Scanner
from harness_plugins.video.data.text import checked_encoding
from harness_plugins.video.data.windows import Blocks, Windows

logger = logging.getLogger(__name__)

Split = Literal["train", "eval", "all"]

_said: set[tuple[Path, Path, str]] = set()
"""The messages that this process has logged, each with its run folder and its folder of videos."""


class VideoData(LightningDataModule):
    """Clips of `frames` x `height` x `width` from the videos in `root`, as batches of the type `VideoBatch`.

    No file is touched before `setup`, so a subclass's `prepare_data` or an earlier stage may write the folder.

    Args:
        root: The folder. Its layout is recognised.
        frames: The length of a training clip.
        height: Videos are scaled to cover `height` x `width`, and cropped.
        width: See `height`.
        fps: The rate at which frames are taken; by default each video's own.
        batch_size: Clips in a replica's batch.
        num_workers: Decoding processes for each rank; with 0 the rank itself decodes.
        buckets: Other aspect ratios and shorter lengths. Each sample goes to the bucket that cuts least from it.
        val_share: The share of the videos that is held out of training, for validation, test and predict. With 0,
            `fit` does not validate, and the other actions take all videos.
        random_crop: Train on a random stretch and part of each video, not on its start and centre.
        eval_frames: The length of a clip outside of training; by default `frames`.
        eval_batch_size: The batch size outside of training; by default `batch_size`.
        min_frames: Videos with fewer frames are refused, and the other short ones padded; by default the shortest
            bucket of videos.
        skip: The faults for which a video is left out. Any other stops the run.
        captions: With false, all captions are empty, whatever the folder holds.
        table: The table to read, relative to `root`. Only the videos that it lists are used.
        path_column: The table's column of paths, if its name is not a usual one.
        caption_column: Likewise for captions.
        encoding: The code page of those text files that are not Unicode.
        cut_prefix: Put before the caption of a shot that follows another in a clip.
        cut_frames: How many frames after a cut carry the prefix; by default `align_cuts`, or the whole shot.
        align_cuts: The video frames of a block. Shots are trimmed at their ends so that cuts lie between blocks.
    """

    may_change_on_resume = ("skip",)
    """It only decides whether a fault stops the run. Were it fixed, one faulty new file would block a finished run."""

    def __init__(
        self,
        root: Path,
        frames: PositiveInt,
        height: PositiveInt,
        width: PositiveInt,
        fps: PositiveFloat | None = None,
        batch_size: PositiveInt = 1,
        num_workers: NonNegativeInt = 0,
        *,
        buckets: Buckets | None = None,
        val_share: Annotated[float, Field(ge=0, lt=1)] = 0.0,
        random_crop: bool = True,
        eval_frames: PositiveInt | None = None,
        eval_batch_size: PositiveInt | None = None,
        min_frames: PositiveInt | None = None,
        skip: Sequence[Fault] = (),
        captions: bool = True,
        table: str | None = None,
        path_column: str | None = None,
        caption_column: str | None = None,
        encoding: str | None = None,
        cut_prefix: str = "",
        cut_frames: PositiveInt | None = None,
        align_cuts: PositiveInt | None = None,
    ) -> None:
        super().__init__()
        self.root = Path(root)
        self.frames, self.height, self.width, self.fps = frames, height, width, fps
        self.batch_size, self.num_workers = batch_size, num_workers
        self.val_share, self.random_crop = val_share, random_crop
        self.eval_frames = eval_frames or frames
        self.eval_batch_size = eval_batch_size or batch_size
        self.cut_prefix, self.cut_frames = cut_prefix, cut_frames or align_cuts
        self.buckets, self.align_cuts = buckets, align_cuts
        self.sizes = buckets.sizes(height, width) if buckets else ((height, width),)
        """The heights and widths of the buckets."""
        self.lengths = buckets.lengths(frames) if buckets else (frames,)
        """Their frames in training, ascending."""
        self._video_lengths = [length for length in self.lengths if length > 1] or [1]
        # A clip ends with a whole block, which tells how short the first is without asking the VAE.
        self._blocks = Blocks(align_cuts, frames % align_cuts) if align_cuts else None
        self._scanner = Scanner(
            fps=fps,
            min_frames=min_frames or self._video_lengths[0],
            skip=frozenset(skip),
            table=Path(table) if table else None,
            columns=Columns(path_column, caption_column),
            captions=captions,
            encoding=checked_encoding(encoding),
            blocks=self._blocks,
            stills=buckets is not None and 1 in (*self.lengths, min_frames),
        )
        self._splits: dict[Split, Sequence[Sample]] = {}

    def setup(self, stage: str | None = None) -> None:
        """Scan the folder, once. In a run, all ranks call this together."""
        if not self._splits:
            self._splits = self._split(self._shared_scan().samples)
            if self.val_share:
                held_out = first_few([sample.source for sample in self._splits["eval"]])
                self._say(logging.INFO, f"Held out of training by `val_share`: {printable(held_out)}")

    def dataset(self, split: Split = "all", *, random_crop: bool = False) -> ClipDataset:
        """The clips of `split`, after `setup`; `eval` has `eval_frames` frames. `.samples` names the files."""
        if not self._splits:
            raise RuntimeError("the folder has not been scanned yet; call `setup()` first")
        return self._clips(self._splits[split], split == "eval", random_crop)

    def eval_length(self, length: int) -> int:
        """The frames that the clips of a bucket of `length` have outside of training."""
        return self.eval_frames if length == self.frames else min(length, self.eval_frames)

    def _clips(self, samples: Sequence[Sample], evaluates: bool, random_crop: bool) -> ClipDataset:
        return ClipDataset(
            samples,
            self.eval_frames if evaluates else self.frames,
            self.height,
            self.width,
            self.fps,
            random_crop,
            self.cut_prefix,
            self.cut_frames,
            self._blocks,
            [self._bucket(sample, evaluates) for sample in samples] if self.buckets else None,
        )

    def _bucket(self, sample: Sample, evaluates: bool) -> Shape:
        """The longest bucket that the sample fills, or else the shortest, in the ratio of its longest shot."""
        available = Windows(self.fps, self._blocks).length(sample)
        lengths = self.lengths[:1] if sample.is_still else self._video_lengths
        length = max((each for each in lengths if each <= available), default=lengths[0])
        aspect = max((shot.timeline for shot in sample.shots), key=lambda timeline: timeline.duration).aspect
        return Shape(self.eval_length(length) if evaluates else length, *nearest_size(self.sizes, aspect))

    def train_dataloader(self) -> DataLoader[VideoItem]:
        dataset = self.dataset("train", random_crop=self.random_crop)

        def at_each_shot(index: int) -> Sequence[int]:
            sample = dataset.samples[index]
            last = max(0, sample.length(self.fps) - dataset.shape(index).frames)
            lengths = [shot.timeline.length(self.fps) for shot in sample.shots]
            return [min(first, last) for first in accumulate(lengths, initial=0)]

        if not self.random_crop:
            self.warn_of_missed_shots(dataset, lambda _: [0], "training", "Raise `data.frames`, or crop at random")
        elif self.align_cuts:
            self.warn_of_missed_shots(dataset, at_each_shot, "training", "Check their lengths")
        return self._loader(dataset, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader[VideoItem] | list[DataLoader[VideoItem]]:
        if not self.val_share and self.trainer is not None and self.trainer.state.fn == "fit":
            return []
        return self.test_dataloader()

    def test_dataloader(self) -> DataLoader[VideoItem]:
        dataset = self.dataset("eval")
        self.warn_of_missed_shots(dataset, lambda _: [0], "evaluation", "Raise `data.eval_frames`")
        return self._loader(dataset, self.eval_batch_size, shuffle=False)

    def predict_dataloader(self) -> DataLoader[VideoItem]:
        return self.test_dataloader()

    def _loader(self, dataset: ClipDataset, batch_size: int, shuffle: bool) -> DataLoader[VideoItem]:
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return self.loader(dataset, dataset.shapes, batch_size, shuffle, collate_fn=collate, pin_memory=on_gpu)

    def loader(
        self, dataset: Dataset[Any], shapes: Sequence[Shape] | None, batch_size: int, shuffle: bool, **options: Any
    ) -> DataLoader[Any]:
        """A loader with these workers. With buckets, each step takes samples of one of their `shapes` only."""
        if self.buckets is None or shapes is None:
            return DataLoader(dataset, batch_size, shuffle, num_workers=self.num_workers, **options)
        sampler = harness.BucketSampler(shapes, batch_size, shuffle)
        return DataLoader(dataset, batch_sampler=sampler, num_workers=self.num_workers, **options)

    def warn_of_missed_shots(
        self, dataset: ClipDataset, firsts: Callable[[int], Sequence[int]], purpose: str, remedy: str
    ) -> None:
        """Warn of the shots that no clip shows, if the sample at each index is cut at the frames `firsts(index)`."""
        if self._is_first_rank and (warning := missed_shots(dataset, firsts, purpose, remedy)):
            self._say(logging.WARNING, warning)

    def digests(self, samples: Iterable[Sample]) -> dict[Path, str]:
        """The SHA-256 of each of the samples' files."""
        return contents.digests(self.root.expanduser().resolve(), (file for each in samples for file in each.files))

    def _scan(self) -> Scan:
        return self._scanner.scan(self.root.expanduser().resolve())

    def _shared_scan(self) -> Scan:
        """The first rank's scan, so that all have the same samples in the same order, or the same error."""
        context = self._context()
        world = None if context is None else context.groups["world"]
        result: Scan | harness.PipelineError | None = None
        if world is None or world.rank == 0:
            try:
                result = self._scan()
            except harness.PipelineError as error:
                result = error
            else:
                buckets = describe_buckets(self._clips(result.samples, evaluates=False, random_crop=False))
                self._say(logging.INFO, "\n".join([result.summary, *buckets]))
                for warning in result.warnings:
                    self._say(logging.WARNING, warning)
        if world is not None:
            result = world.broadcast_object(result, group_src=0)
        if isinstance(result, harness.PipelineError):
            raise result
        assert result is not None
        return result

    def _context(self) -> "harness.Context | None":
        try:
            return None if self.trainer is None else harness.context(self.trainer)
        except RuntimeError:  # A plain Lightning Trainer has none.
            return None

    @property
    def _is_first_rank(self) -> bool:
        return self.trainer is None or self.trainer.is_global_zero

    def _say(self, level: int, message: str) -> None:
        """Log on the first rank, and only once for all the stages of a run that read this folder."""
        if not self._is_first_rank:
            return
        if (context := self._context()) is not None:
            occasion = (context.folder.parent, self.root, message)
            if occasion in _said:
                return
            _said.add(occasion)
        logger.log(level, "%s", message)

    def _split(self, samples: Sequence[Sample]) -> dict[Split, Sequence[Sample]]:
        if not self.val_share:
            return {"all": samples, "train": samples, "eval": samples}
        # Videos are ranked by a hash of their paths, so that neither the seed nor a few new videos reshuffle the split.
        ranked = sorted({sample.source for sample in samples}, key=digest)
        if len(ranked) < 2:
            message = f"{self.root} has one video, so none can be held out; add videos, or set this to 0"
            raise harness.PipelineError(message, key="data.val_share")
        wanted = max(1, round(len(ranked) * self.val_share))
        held_out = set(ranked[: min(wanted, len(ranked) - 1)])
        return {
            "all": samples,
            "train": [sample for sample in samples if sample.source not in held_out],
            "eval": [sample for sample in samples if sample.source in held_out],
        }


def check_inputs(
    stage: harness.Stage,
    folder: Path,
    *,
    with_times: bool = False,
    check_captions: Callable[[Iterable[tuple[str, str]]], None] | None = None,
) -> str | None:
    """Scan the videos of `stage`, whose own folder is `folder`, unless the run has yet to write them.

    Returns a fingerprint of their names, captions and sizes. Their times count only if asked: copying changes those.
    `check_captions` is given each caption, after its sample's path.
    """
    kind = stage.data and stage.data.cls
    if stage.data is None or not (isinstance(kind, type) and issubclass(kind, VideoData)):
        return None
    data: VideoData = stage.data.build()
    root = data.root.expanduser().resolve()
    to_be_prepared = kind.prepare_data is not VideoData.prepare_data and not any(root.glob("*"))
    if to_be_prepared or root.is_relative_to(folder.parent.resolve()):
        return None
    samples = data._split(data._scan().samples)["all"]
    if check_captions is not None:
        check_captions((sample.source, caption) for sample in samples for caption in sample.captions)
    if with_times:  # the cache is keyed by these, and reading a large folder would outlast the ranks' patience
        data.digests(samples)
    facts = [
        (
            sample.name,
            sample.captions,
            [(s.st_size, with_times and s.st_mtime_ns) for s in map(Path.stat, sample.files)],
        )
        for sample in samples
    ]
    return digest(repr(facts))
