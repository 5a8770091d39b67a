"""A map-style loader whose batches are sharded over the replicas."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice, repeat
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from torch.utils.data import BatchSampler, DataLoader

from harness.compat.loaders import changed_settings, copy_with, pass_on, stop_workers
from harness.distributed.group import Group
from harness.errors import PipelineError
from harness.hookspecs import Share
from harness.training.context import Batch, Context, topology
from harness.training.data.fetching import SeededIndices, SeededOnce, one_by_one
from harness.training.data.loader import EpochStart, Loader, QueuedBatch
from harness.training.data.order import Batches, Firsts, firsts, repeats_in, spread
from harness.training.data.passes import Passes
from harness.training.data.purity import cannot_draw
from harness.training.data.samplers import Single, SizedIterable, batch_sampler_of, shards_itself
from harness.training.data.unconsumed import unconsumed
from harness.training.stopwatch import Stopwatch

_MOST_BATCHES_TO_COUNT = 200_000
_ENDED = object()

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
    joins: bool = False
    """Whether it takes those as one batch, since a module with manual optimization cannot accumulate them."""
    seeded_alike: bool = True
    """Whether the user left the ranks with equal global generators. A loader that shards itself may rely on that."""


class ShardedLoader(Loader):
    """Has a plugin shard the batches of the user's loader, and loads this replica's through a copy of that loader."""

    _source: Batches

    def __init__(
        self,
        original: DataLoader[Any],
        context: Context,
        control: Group,
        loop: str,
        watch: Stopwatch,
        sharding: BatchSharding,
    ) -> None:
        super().__init__(original, context, control, loop, watch)
        self._sharding = sharding
        self._copied: dict[str, Any] = {}
        self._view: DataLoader[Any] | None = None
        self._viewed: dict[str, Any] = {}
        self._inner = None
        self.follow_original()
        self.sharded_by_user = shards_itself(self._source, self.dp.size) or not sharding.shards
        peers = topology(context).batch_peers if self.sharded_by_user else control
        self._orders = Passes(self._order_seed, peers, replays=self.training and sharding.replays)
        self._batches: Batches = self._source
        self._firsts: Firsts = {}
        self._earlier_batches = self._earlier_samples = self._skip = 0
        self._length: int | None = None
        self._agreed_batches: int | None = None
        self._spread = False
        self._requested: deque[QueuedBatch] = deque()

    def follow_original(self) -> None:
        """Take up what a hook has changed in the user's loader. As in Lightning, that counts from the next epoch."""
        if self._view is not None:
            vars(self.original).update(changed_settings(self._view, self._viewed))
        self._view = None
        self._source = batch_sampler_of(self.original, keep_last=self.loop == "predict")
        self.batch_size: int | None = getattr(self._source, "batch_size", None)
        if changed_settings(self.original, self._copied):
            stop_workers(self._inner)
            self._inner = self._copy(SizedIterable(self._requests, self.__len__))
            self._copied = dict(vars(self.original))
            # A subclass, and a worker's `get_worker_info`, have to find the dataset itself.
            if type(self.original) is DataLoader and not self.original.num_workers and cannot_draw(self.dataset):
                self._inner = copy_with(self._inner, dataset=SeededOnce(self.dataset))

    def parts(self) -> dict[str, object]:
        """The user's objects whose attributes decide what is loaded, by their paths from the loader."""
        loader = self.original
        parts = {"": loader, ".dataset": loader.dataset, ".collate_fn": loader.collate_fn}
        if sized_len(self._source) is not None:  # the state of an endless sampler comes back by reading it again
            inner = getattr(loader.batch_sampler, "sampler", loader.sampler)
            parts |= {".batch_sampler": loader.batch_sampler, ".sampler": inner}
        return {path: part for path, part in parts.items() if hasattr(part, "__dict__")}

    @property
    def source_length(self) -> int | None:
        """The batches that one process would get, unless the loader shards itself."""
        return None if self.sharded_by_user else sized_len(self._source)

    def catch_up(self, position: EpochStart) -> None:
        """For a resume from a checkpoint that holds the sampler's attributes, and puts them back after this."""
        self._orders.catch_up(self._source, position, generator_is_saved=True)

    def begin(self, position: EpochStart) -> None:
        first = self.position is None
        super().begin(position)
        self._orders.begin(self._source, position)
        batches = self._orders[0] if self.training else self._beside_others(position)
        self._firsts = firsts(batches)
        self._spread = not self.training and position.spreads and self._can_spread()
        earlier = list(position.consumed)
        self._skip = earlier.pop()[1] if earlier and earlier[-1][0] == self.dp.size else 0
        self._earlier_batches, self._earlier_samples = sum(micro_batches for _, micro_batches in earlier), 0
        if first:
            self._check_answer(batches)
        for size, micro_batches in earlier:
            batches, samples = unconsumed(batches, self._shard, size, micro_batches)
            self._earlier_samples += samples
        self._batches = spread(batches, self.dp.size) if self._spread else batches
        self._length = self._agreed_batches = None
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
        passes, length = self._passes, self._choose_pass(position)
        if self._passes > passes and position.lengths is None:
            return  # Lightning ends the epoch once each loader has run dry, and has to learn again that this one did
        # Workers get their seeds from this, and a `worker_init_fn` may seed a generator of its own from theirs.
        self._inner.generator.manual_seed(self.seed(position, "workers", self.dp.rank, self._skip, passes=self._passes))
        got = self._skip
        for data in self._load():
            if not self._requested:
                raise PipelineError(
                    f"{type(self.original).__name__} yields batches that its batch sampler was not asked for, so they "
                    "cannot be sharded; set `use_distributed_sampler: false` and give it a `DistributedSampler`",
                    key="data",
                )
            got += 1
            if got == length and self.training:
                self._orders.warn_if_changed()
            yield self.queue(self._requested.popleft(), data)
        if length is not None and got < length:
            causes = "look for a `StopIteration` in the dataset or in `collate_fn`, and for batches that it leaves out"
            raise self.ended_short(got, length, causes)
        self._passes, self._skip = self._passes + 1, 0

    def _load(self) -> Iterator[Any]:
        """The batches of the copy. A subclass's own attributes are kept as if there were only one loader."""
        if type(self.original) is DataLoader:
            yield from self._inner
            return
        batches: Iterator[Any] | None = None
        while True:
            if self._view is not None:
                vars(self.original).update(changed_settings(self._view, self._viewed))
            pass_on(self.original, self._inner)
            batches = iter(self._inner) if batches is None else batches
            data = next(batches, _ENDED)
            pass_on(self._inner, self.original)
            if self._view is not None:
                pass_on(self._inner, self._view)
                self._viewed = dict(vars(self._view))
            if data is _ENDED:
                return
            yield data

    def _choose_pass(self, position: EpochStart) -> int | None:
        """Returns its length. In a resumed epoch, a short loader may have gone round already."""
        while True:
            if self._passes:
                self._batches = self._orders[self._passes]
                self._firsts = firsts(self._batches)
            length = self._agreed_batches or sized_len(self._shares())
            if not (position.cycles and length and self._skip >= length):
                return length
            self._passes, self._skip = self._passes + 1, self._skip - length

    def _beside_others(self, position: EpochStart) -> Batches:
        """In evaluation, cut or repeat the batches to the steps of one process, before any are dealt to a replica."""
        if position.lengths is None or position.mode not in ("min_size", "max_size_cycle") or not min(position.lengths):
            return self._orders[0]
        steps = (max if position.cycles else min)(position.lengths)
        return list(islice(chain.from_iterable(self._orders[number] for number in count()), steps))

    def _can_spread(self) -> bool:
        """Not where the user's sampler chooses which samples go together, or the module may need full batches."""
        source = self._source
        regroups = type(source) is BatchSampler and not source.drop_last and not self.sharded_by_user
        return regroups and self.dp.size > 1 and self.global_batch(1) == (self.batch_size or 0) * self.dp.size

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

        if self._view is None:
            shown = SizedIterable(indices, self.__len__, self.original.batch_sampler or self._source)
            self._view = copy_with(self._copy(shown), persistent_workers=False)
            self._viewed = dict(vars(self._view))
        return self._view

    def _order_seed(self, position: EpochStart, passes: int) -> int:
        own = self.sharded_by_user and not self._sharding.seeded_alike and self.dp.rank
        return self.seed(position, "order", *([own] if own else []), passes=passes)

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

        def joined() -> Iterator[Share]:
            for shares in zip(*by_replica, strict=True):
                real = [index for share in shares for index in share.indices[: share.real]]
                padding = [index for share in shares for index in share.indices[share.real :]]
                yield Share(real + padding, len(real), 0, len(real))

        if self._sharding.joins:
            return SizedIterable(joined, lambda: len(by_replica[0]))  # type: ignore[arg-type]
        return SizedIterable(in_turn, lambda: replicas * len(by_replica[0]))  # type: ignore[arg-type]

    def _requests(self) -> Iterator[SeededIndices]:
        assert self.position is not None
        # Loaders that shard themselves may give several replicas the same sample, as repeated augmentation does.
        own = [self.dp.rank] if self.sharded_by_user and self.dp.rank else []
        seed = self.seed(self.position, "sample", *own, passes=self._passes)
        for queued, place in self._batches_to_load(self.position):
            self._requested.append(queued)
            indices = queued.batch.indices
            yield SeededIndices(indices, seed, repeats_in(indices, queued.batch.count, place, self._firsts))

    def _batches_to_load(self, position: EpochStart) -> Iterator[tuple[QueuedBatch, int]]:
        """Each with the place of its first sample in the pass."""
        shares = iter(self._shares())
        if self._agreed_batches is not None:
            shares = islice(chain(shares, repeat(Share((), 0, 0, 0))), self._agreed_batches)
        done = self._earlier_batches + self._skip
        in_pass = self._earlier_samples + sum(share.total for share in islice(shares, self._skip))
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
                batch = Batch(self._dummy(share) if dummy else indices, share.real, place + share.start, total, scale)
                yield QueuedBatch(batch, dummy), in_pass + share.start
                place, in_pass = place + share.total, in_pass + share.total

    def _check_answer(self, batches: Batches) -> None:
        if not all(isinstance(share, Share) for share in islice(self._shard(batches, 0, self.dp.size), 1)):
            plugin, *_ = self.context.hook.implementers("harness_batch_sampler")
            raise PipelineError(
                "harness_batch_sampler must return a `harness.Share` for each global micro-batch", f"plugins.{plugin}"
            )

    def _dummy(self, share: Share) -> Sequence[Any]:
        if (batch := next(iter(self._batches), None)) is None:
            raise PipelineError("this replica's loader is empty while others' are not; let harness shard the loader")
        return batch[:1] if self._spread else batch

    def _report_padding(self) -> None:
        if self.dp.size > 1 and (sized_len(self._orders[0]) or _MOST_BATCHES_TO_COUNT) < _MOST_BATCHES_TO_COUNT:
            mine = sum(len(share.indices) - share.real for share in self._shares())
            if repeated := sum(self.dp.all_gather_object(mine)):
                log.info("Padding repeats %d sample%s an epoch.", repeated, "s" * (repeated > 1))

    def _copy(self, batch_sampler: Iterable[Sequence[Any]]) -> DataLoader[Any]:
        """The user's loader, drawing from `batch_sampler`."""
        loader = self.original
        return copy_with(
            loader,
            dataset=one_by_one(loader.dataset),
            batch_sampler=batch_sampler,
            generator=torch.Generator(),
            in_order=True,
            collate_fn=Single(loader.collate_fn) if loader.batch_sampler is None else loader.collate_fn,
        )
