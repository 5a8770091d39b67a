"""The loaders of a stage, and the batch that is being worked on."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DataLoader, IterableDataset, Subset

from harness.distributed.world import World
from harness.errors import PipelineError
from harness.pipeline.settings import same_setting
from harness.training import tensors
from harness.training.context import Context
from harness.training.data.buckets import BucketedLoader, BucketSampler
from harness.training.data.loader import Dummy, EpochStart, Loader, QueuedBatch
from harness.training.data.sharded import BatchSharding, ShardedLoader
from harness.training.data.stream import Moment, StreamLoader
from harness.training.seeding import GENERATORS, derive, next_seed, reseed
from harness.training.state import Bookmark, DataPosition, LoopState
from harness.training.stopwatch import Stopwatch

_OWN_GENERATOR = (
    "the dataset has a random generator of its own, whose state was in the loader's workers. Draws from the global "
    "generators of torch, NumPy and Python do resume"
)

log = logging.getLogger(__name__)


class StageData:
    """Wraps the user's loaders, and tells the loops and `context.batch` which batch is current and if it counts."""

    def __init__(self, context: Context, world: World, sharding: BatchSharding) -> None:
        self._context, self._world, self._sharding = context, world, sharding
        self.device = world.device
        self.watch = Stopwatch(world.device)
        self.saves = False
        """Whether the stage takes checkpoints, for which streams have to keep their place."""
        self.dummy = False
        self.in_batch = False
        self._current: QueuedBatch | None = None
        self._earlier: tuple[tuple[int, int], ...] = ()
        self._shape: DataPosition = {}
        self._streams: list[StreamLoader] = []

    def note_generators(self) -> None:
        """Learn whether the user's code has left the ranks' global generators alike. Collective."""
        seeds = self._world.control.all_gather_object(next_seed(), label="the ranks' seeds")
        self._sharding = replace(self._sharding, seeded_alike=len(set(seeds)) == 1)

    def wrap(self, loader: Any, loop: str, *, by_index: bool = True) -> Loader:
        if isinstance(loader, Loader):  # Lightning writes its loaders back into a user's CombinedLoader
            loader = loader.original
        if by_index and isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
            bucketed = type(loader.batch_sampler) is BucketSampler and self._sharding.shards
            kind = BucketedLoader if bucketed else ShardedLoader
            sharded = kind(loader, self._context, self._world.control, loop, self.watch, self._sharding)
            if self._sharding.stands_for == 1 or not sharded.sharded_by_user:
                return sharded
        if self._sharding.stands_for > 1:
            raise PipelineError(
                "a loader that shards itself cannot give one process the batches of several replicas; "
                "verify with a map-style dataset and a sampler that is not distributed"
            )
        # `reload_dataloaders_every_n_epochs` may bring the same loader again, whose persistent workers then live on.
        for earlier in self._streams if loop == "train" else ():
            if earlier.original is loader:
                earlier.measure()
                return earlier
        return StreamLoader(loader, self._context, self._world.control, loop, self.watch, saves=self.saves)

    def starts(self, loaders: Sequence[Loader], start: EpochStart, mode: str) -> list[EpochStart]:
        """The start of each of the loaders that Lightning combines in `mode`. They first take up any changes."""
        sharded = [loader for loader in loaders if isinstance(loader, ShardedLoader)]
        for loader in sharded:
            loader.follow_original()
        if len(loaders) > 1 and mode != "sequential":
            known = tuple(length for loader in sharded if (length := loader.source_length) is not None)
            alike = len({(sized_len(loader.dataset), loader.batch_size) for loader in sharded}) == 1
            lengths = known if len(known) == len(loaders) else None
            start = replace(
                start, mode=mode, lengths=lengths, spreads=alike and lengths is not None and len(set(lengths)) == 1
            )
        return [replace(start, number=number) for number in range(len(loaders))]

    def begin(self, loaders: Sequence[Loader], start: EpochStart, mode: str) -> None:
        """Start an evaluation or a prediction."""
        for loader, own in zip(loaders, self.starts(loaders, start, mode), strict=True):
            loader.begin(own)

    def catch_up(self, loaders: Sequence[Loader], start: EpochStart, mode: str) -> None:
        """Take the samplers of a resumed run through the epochs that are past."""
        for loader, own in zip(loaders, self.starts(loaders, start, mode), strict=True):
            if isinstance(loader, ShardedLoader):
                loader.catch_up(own)

    def begin_training(
        self, loaders: Sequence[Loader], start: EpochStart, mode: str, saved: LoopState, *, used_up: bool
    ) -> bool:
        """Start an epoch or go on with a `saved` one, for which `restore_streams` follows. Returns whether it goes on.

        An epoch whose batches are `used_up`, and which has only its validation left, goes on in any case.
        """
        before, starts = saved.get("position", DataPosition()), self.starts(loaders, start, mode)
        self._follow_streams(loaders)
        self._shape = self._describe(loaders, start.accumulation)
        consumed = tuple((size, micro_batches) for size, micro_batches in before.get("consumed", ()))
        if consumed and not used_up and (reason := self._why_restart(loaders, starts, saved)):
            log.warning("Epoch %d starts again from its first batch: %s.", start.epoch, reason)
            consumed = ()
        elif self._sharding.replays and (change := self._change_of_length(before)):
            log.warning("Since the checkpoint, %s.", change)
        if (old := before.get("global_batch")) and old != self._shape["global_batch"]:
            log.warning("The global batch changes from %s to %s.", old, self._shape["global_batch"])
        replicas = self._context.groups["dp"].size
        self._earlier = consumed[:-1] if consumed and consumed[-1][0] == replicas else consumed
        for loader, own in zip(loaders, starts, strict=True):
            loader.begin(replace(own, consumed=consumed))
            if used_up and isinstance(loader, StreamLoader):
                loader.end_epoch()
        if consumed and any(_draws_in_workers(loader) for loader in loaders if isinstance(loader, ShardedLoader)):
            log.warning("This resume is not exact: %s.", _OWN_GENERATOR)
        return bool(consumed)

    def restore_streams(self, loaders: Sequence[Loader], start: EpochStart, mode: str, saved: LoopState) -> None:
        """Take each stream to where it stood, within an epoch that goes on or after the last one. Collective."""
        streams = _streams(loaders, self.starts(loaders, start, mode), saved)
        if not streams:
            return
        self._follow_streams(loaders)
        replicas = self._context.groups["dp"].size
        if (earlier := saved["position"].get("replicas", replicas)) != replicas:
            if any(loader.knows_its_place for loader, _, _ in streams):
                log.warning("The next epoch reads the stream from its first batch: %s.", _moved(earlier, replicas))
            return
        doubts = []
        with self._world.guard.patiently("taking up the stream"):
            for loader, own, bookmark in streams:
                doubts.append(loader.restore(bookmark, loader.position or own))
                if loader.forgets_unnoticed(bookmark) and _draws_in_workers(loader):
                    doubts.append(_OWN_GENERATOR)
            doubt = self._first_of_all(doubts)
        if doubt:
            log.warning("This resume may not be exact: %s.", doubt)

    def bookmarks(self, loaders: Sequence[Loader], moment: Moment) -> list[Bookmark | None]:
        return [loader.bookmark(moment) if isinstance(loader, StreamLoader) else None for loader in loaders]

    def position(self, batches: int) -> DataPosition:
        """What a checkpoint needs to go on after this epoch's first `batches`."""
        micro_batches = batches - sum(micro_batches for _, micro_batches in self._earlier)
        consumed = [*self._earlier, (self._context.groups["dp"].size, micro_batches)] if batches else []
        return {**self._shape, "consumed": consumed, "replicas": self._context.groups["dp"].size}

    def take(self, loaders: Sequence[Loader], *key: object) -> None:
        """Make the batch that `loaders` yielded the current one, and seed the global generators for it."""
        queued = [loader.queued.popleft() for loader in loaders if loader.queued]
        self._current = min(queued, key=lambda each: each.dummy, default=None)
        self._context._batch = self._current.batch if self._current else None
        self.dummy, self.in_batch = bool(queued) and all(each.dummy for each in queued), True
        self.reseed(*key, self._context.groups["dp"].rank)

    def without_needless_dummies(self, batch: Any, loaders: Sequence[Loader]) -> Any:
        """`batch` with `None` for a loader that has run out beside a real batch, as in one process. Follows `take`."""
        if not any(loader.position and loader.position.mode == "max_size" for loader in loaders):
            return batch
        return tensors.replace(
            batch, lambda _, each: each.data if self.dummy else None, lambda each: isinstance(each, Dummy)
        )

    @property
    def samples(self) -> Sequence[Any] | str:
        """The current batch, for a message: its indices if it has any."""
        current = self._current
        return current.batch.indices if self.in_batch and current and current.indexed else "its batch"

    @property
    def batch_size(self) -> int:
        """The size of the current batch. A step that fetches its batches by itself counts as one sample."""
        return len(self._context._batch.indices) if self._context._batch else 1

    @property
    def global_samples(self) -> int:
        """The real samples of all replicas: in training those of the current step, otherwise of the current batch."""
        return self._context._batch.total if self._context._batch else 0

    def release(self) -> None:
        self._context._batch = None
        self.dummy = self.in_batch = False

    def reseed(self, *key: object) -> None:
        reseed(derive(self._context.stage.seed, self._context.stage.name, *key), self.device)

    def _describe(self, loaders: Sequence[Loader], accumulation: int) -> DataPosition:
        sharded = [loader for loader in loaders if isinstance(loader, ShardedLoader)]
        stage, plugins = self._context.stage, self._context.hook.implementers("harness_batch_sampler")
        prefixes = tuple(f"plugins.{name}." for name in plugins)
        return {
            "batch_sizes": [loader.batch_size for loader in sharded],
            "lengths": [None if loader.sharded_by_user else sized_len(loader.dataset) for loader in sharded],
            "global_batch": sharded[0].global_batch(accumulation) if sharded else None,
            "dealers": [plugins, {key: value for key, value in stage.settings.items() if key.startswith(prefixes)}],
        }

    def _change_of_length(self, before: DataPosition) -> str | None:
        new = self._shape["lengths"]
        old = before.get("lengths", new)
        changed = f"the dataset's length changed from {', '.join(map(str, old))} to {', '.join(map(str, new))}"
        return None if old == new else changed

    def _follow_streams(self, loaders: Sequence[Loader]) -> None:
        """End the workers of the streams that a reload has replaced."""
        for earlier in self._streams:
            if earlier not in loaders:
                earlier.close()
        self._streams = [loader for loader in loaders if isinstance(loader, StreamLoader)]

    def _first_of_all(self, reasons: Sequence[str | None]) -> str | None:
        everyones = self._world.control.all_gather_object(list(reasons), label="the streams' places")
        return next(filter(None, chain.from_iterable(everyones)), None)

    def _why_restart(self, loaders: Sequence[Loader], starts: Sequence[EpochStart], saved: LoopState) -> str | None:
        before, streams = saved["position"], _streams(loaders, starts, saved)
        replicas, earlier = self._context.groups["dp"].size, before["consumed"][-1][0]
        if streams and replicas != earlier:
            return _moved(earlier, replicas)
        if streams and (obstacle := self._first_of_all([each.obstacle(mark, own) for each, own, mark in streams])):
            return obstacle
        sharded = [loader for loader in loaders if isinstance(loader, ShardedLoader)]
        if change := self._change_of_length(before):
            return change
        new = self._shape["batch_sizes"]
        old = before.get("batch_sizes", new)
        if old != new:
            return f"the loader's batch size changed from {', '.join(map(str, old))} to {', '.join(map(str, new))}"
        if not same_setting(before.get("dealers", self._shape["dealers"]), self._shape["dealers"]):
            return "the settings of the plugin that shards the batches changed"
        regrouped = replicas != earlier or before.get("global_batch") != self._shape["global_batch"]
        if regrouped and any(isinstance(loader, BucketedLoader) for loader in loaders):
            return "buckets are drawn in whole steps, and the number of replicas or the accumulation changed"
        if replicas != earlier and (len(loaders) > 1 or sharded[0].sharded_by_user):
            return "several loaders, or one that shards itself, cannot be resumed on another number of replicas"
        return None


def _moved(earlier: int, replicas: int) -> str:
    return (
        f"a stream shards itself, so its state for {earlier} replica{'s' * (earlier > 1)} does not hold for "
        f"{replicas}. Only the same number of replicas goes on from where it stood"
    )


def _streams(
    loaders: Sequence[Loader], starts: Sequence[EpochStart], saved: LoopState
) -> list[tuple[StreamLoader, EpochStart, Bookmark | None]]:
    bookmarks = saved.get("own", {}).get("streams", [])
    if len(bookmarks) != len(loaders):
        bookmarks = [None] * len(loaders)
    return [
        (loader, start, bookmark)
        for loader, start, bookmark in zip(loaders, starts, bookmarks, strict=True)
        if isinstance(loader, StreamLoader)
    ]


def _draws_in_workers(loader: Loader) -> bool:
    dataset = loader.dataset
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    held = getattr(dataset, "__dict__", {}).values()
    return bool(getattr(loader.original, "num_workers", 0)) and any(isinstance(each, GENERATORS) for each in held)
