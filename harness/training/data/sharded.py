"""A map-style loader whose batches are sharded over the replicas."""

import logging
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DataLoader

from harness.compat.loaders import copy_with
from harness.distributed.group import Group
from harness.errors import PipelineError
from harness.hookspecs import Share
from harness.training.context import Batch, Context
from harness.training.data.loader import EpochStart, Loader, QueuedBatch, WorkerStart, set_epoch
from harness.training.data.order import Batches, SeededIndices, agree, is_stock, order
from harness.training.data.samplers import Single, SizedIterable, UnsizedIterable, batch_sampler_of, shards_itself

_MOST_BATCHES_TO_COUNT = 200_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BatchSharding:
    """How a stage shards its loaders."""

    shards: bool = True
    """False where loaders are left to shard themselves."""
    replays: bool = True
    """Whether a loader lives through all epochs, so that its sampler's state depends on the earlier ones."""
    stands_for: int = 1
    """The replicas whose batches this one takes in turn, as the reference of `harness verify` does."""


class ShardedLoader(Loader):
    """Has a plugin shard the batches of the user's loader, and loads this replica's through a copy of that loader."""

    def __init__(
        self, original: DataLoader[Any], context: Context, control: Group, loop: str, sharding: BatchSharding
    ) -> None:
        super().__init__(original, context, control, loop)
        self._sharding = sharding
        self._source = batch_sampler_of(original, keep_last=loop == "predict")
        self.batch_size: int | None = getattr(self._source, "batch_size", None)
        self.sharded_by_user = shards_itself(self._source, self.dp.size) or not sharding.shards
        self._batches: Batches = self._source
        self._ordered_epochs = 0
        self._earlier_batches = self._skip = 0
        self._length: int | None = None
        self._agreed_batches: int | None = None
        self._requested: deque[QueuedBatch] = deque()
        self._inner = self._copy(SizedIterable(self._requests, self.__len__))

    def begin(self, position: EpochStart) -> None:
        first = self.position is None
        super().begin(position)
        batches = self._order(position.epoch)
        earlier = list(position.consumed)
        self._skip = earlier.pop()[1] if earlier and earlier[-1][0] == self.dp.size else 0
        for size, micro_batches in earlier:
            batches = self._unconsumed(batches, size, micro_batches)
        self._batches, self._earlier_batches = batches, sum(micro_batches for _, micro_batches in earlier)
        self._length = self._agreed_batches = None
        if first:
            self._check_answer()
        lengths = set(self.control.all_gather_object(sized_len(self._shares()), label="the epoch's length"))
        if len(lengths) > 1 and not self.sharded_by_user:
            raise PipelineError(
                f"the replicas got {sorted(lengths, key=str)} batches; give the dataset the same length on all ranks, "
                "and have harness_batch_sampler return as many shares to each"
            )
        if len(lengths) > 1:
            self._agreed_batches = (min if self.training else max)(length or 0 for length in lengths)
        if first and self.training and not self.sharded_by_user:
            self._report_padding()

    def __len__(self) -> int:
        if self._length is None:
            self._length = self._earlier_batches + (self._agreed_batches or len(self._shares()))  # type: ignore[arg-type]
        return self._length

    def batches(self, position: EpochStart) -> Iterator[Any]:
        self._requested.clear()
        for data in self._inner:
            self.queued.append(self._requested.popleft())
            yield data

    def global_batch(self, accumulation: int) -> int | None:
        """The samples of a full optimizer step, found by sharding one global micro-batch of full batches."""
        if self.batch_size is None:
            return None
        full = [[0] * self.batch_size] * self.dp.size
        share = next(iter(self._shard(full, 0, self.dp.size)), None)
        return share and share.total * accumulation

    def view(self) -> DataLoader[Any]:
        if self.dp.size == 1:
            return self.original  # type: ignore[no-any-return]

        def indices() -> Iterator[Sequence[Any]]:
            return (share.indices for share in self._shares() if len(share.indices))

        return copy_with(self._copy(SizedIterable(indices, self.__len__, self._source)), persistent_workers=False)

    def _order(self, epoch: int) -> Batches:
        # A sampler that shuffles in place, or owns a generator, gets to its state by living through the epochs again.
        replays = self.training and self._sharding.replays and not is_stock(self._source)
        for each in range(min(self._ordered_epochs, epoch) if replays else epoch, epoch + 1):
            set_epoch(self._source, each)
            batches = order(self._source, self.seed("order", each))
        self._ordered_epochs = epoch + 1
        return agree(batches, self.context.groups["sp"] if self.sharded_by_user else self.control)

    def _shard(self, batches: Batches, rank: int, size: int) -> Iterable[Share]:
        shares: Iterable[Share] | None = None
        if not self.sharded_by_user:
            shares = self.context.hook.harness_batch_sampler(
                batches=batches, batch_size=self.batch_size, rank=rank, size=size, training=self.training
            )
            if shares is None and size > 1:
                raise PipelineError(
                    f"no plugin shards the batches, so all {size} replicas would see the same; turn `shard_padding` "
                    "on, or set `trainer.use_distributed_sampler: false` if the loaders shard themselves"
                )
        if shares is not None:
            return shares
        return SizedIterable(
            lambda: (Share(batch, len(batch), rank * len(batch), size * len(batch)) for batch in batches),
            lambda: len(batches),  # type: ignore[arg-type]
        )

    def _shares(self) -> Iterable[Share]:
        replicas = self._sharding.stands_for
        if replicas == 1:
            return self._shard(self._batches, self.dp.rank or 0, self.dp.size)
        by_replica = [self._shard(self._batches, rank, replicas) for rank in range(replicas)]

        def in_turn() -> Iterator[Share]:
            for *others, last in zip(*by_replica, strict=True):
                yield from (share._replace(total=0) for share in others)  # the total is counted once, with the last
                yield last

        return SizedIterable(in_turn, lambda: replicas * len(by_replica[0]))  # type: ignore[arg-type]

    def _unconsumed(self, batches: Batches, size: int, micro_batches: int) -> Batches:
        shares = chain.from_iterable(islice(self._shard(batches, rank, size), micro_batches) for rank in range(size))
        consumed = Counter(index for share in shares for index in share.indices[: share.real])

        def rest() -> Iterator[list[Any]]:
            left = consumed.copy()
            for batch in batches:
                kept = []
                for index in batch:
                    if left[index]:
                        left[index] -= 1
                    else:
                        kept.append(index)
                if kept:
                    yield kept

        return UnsizedIterable(rest) if sized_len(batches) is None else list(rest())

    def _requests(self) -> Iterator[SeededIndices]:
        assert self.position is not None
        seed = self.seed("sample", self.position.epoch)
        for queued in self._batches_to_load(self.position):
            self._requested.append(queued)
            yield SeededIndices(queued.batch.indices, seed)

    def _batches_to_load(self, position: EpochStart) -> Iterator[QueuedBatch]:
        shares = iter(self._shares())
        if self._agreed_batches is not None:
            shares = islice(chain(shares, repeat(Share((), 0, 0, 0))), self._agreed_batches)
        skip, self._skip = self._skip, 0  # only the first pass resumes
        done = self._earlier_batches + skip
        if position.cycles and (length := sized_len(self)):  # a short loader may have gone round already
            skip %= length
        shares = islice(shares, skip, None)
        accumulation, place = position.accumulation, 0
        while step := list(islice(shares, accumulation - done % accumulation)):
            done += len(step)
            total = sum(share.total for share in step)
            if self.training:  # places count within a step in training, and within the epoch otherwise
                place = 0
            scale = self.dp.size * accumulation / max(total, 1)
            for share in step:
                indices = share.indices if self.training else share.indices[: share.real]
                dummy = len(indices) == 0
                batch = Batch(self._dummy() if dummy else indices, share.real, place + share.start, total, scale)
                yield QueuedBatch(batch, dummy)
                place += share.total

    def _check_answer(self) -> None:
        if not all(isinstance(share, Share) for share in islice(self._shard(self._batches, 0, self.dp.size), 1)):
            plugin, *_ = self.context.hook.implementers("harness_batch_sampler")
            raise PipelineError(
                "harness_batch_sampler must return a `harness.Share` for each global micro-batch", f"plugins.{plugin}"
            )

    def _dummy(self) -> Sequence[Any]:
        if (batch := next(iter(self._batches), None)) is None:
            raise PipelineError("this replica's loader is empty while others' are not; let harness shard the loader")
        return batch

    def _report_padding(self) -> None:
        if self.dp.size > 1 and (sized_len(self._batches) or _MOST_BATCHES_TO_COUNT) < _MOST_BATCHES_TO_COUNT:
            mine = sum(len(share.indices) - share.real for share in self._shares())
            if repeated := sum(self.dp.all_gather_object(mine)):
                log.info("Padding repeats %d sample%s an epoch.", repeated, "s" * (repeated > 1))

    def _copy(self, batch_sampler: Iterable[Sequence[Any]]) -> DataLoader[Any]:
        """The user's loader, drawing from `batch_sampler`."""
        loader = self.original
        return copy_with(
            loader,
            batch_sampler=batch_sampler,
            generator=torch.Generator(),
            in_order=True,
            worker_init_fn=WorkerStart(loader.worker_init_fn),
            collate_fn=Single(loader.collate_fn) if loader.batch_sampler is None else loader.collate_fn,
        )
