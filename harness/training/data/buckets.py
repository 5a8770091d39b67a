"""Samples that can share a batch only with their like, such as clips of one size or texts of one length."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch.utils.data import Sampler

from harness.errors import PipelineError
from harness.hookspecs import Share
from harness.training.data.loader import EpochStart
from harness.training.data.order import Batches
from harness.training.data.passes import Passes
from harness.training.data.samplers import SizedIterable
from harness.training.data.sharded import BatchSharding, ShardedLoader


class BucketSampler(Sampler[list[int]]):
    """A batch sampler that never mixes buckets. `buckets` has a label for each sample of the dataset.

    In a run, a whole optimizer step comes from one bucket, over all replicas and accumulated batches. A bucket's last
    step is padded, and `context.batch` marks the padding. Without `shuffle`, the buckets follow each other.
    """

    def __init__(self, buckets: Iterable[Hashable], batch_size: int, shuffle: bool = False) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size={batch_size} leaves no room for a sample; use 1 or more")
        self.buckets, self.batch_size, self.shuffle = tuple(buckets), batch_size, shuffle

    def __iter__(self) -> Iterator[list[int]]:
        count, size = len(self.buckets), self.batch_size
        members = self._members(torch.randperm(count, device="cpu").tolist() if self.shuffle else range(count))
        batches = [indices[start : start + size] for indices in members for start in range(0, len(indices), size)]
        if self.shuffle:
            batches = [batches[number] for number in torch.randperm(len(batches), device="cpu").tolist()]
        return iter(batches)

    def __len__(self) -> int:
        return sum(-(-len(indices) // self.batch_size) for indices in self._members(range(len(self.buckets))))

    def _members(self, order: Iterable[int]) -> Iterable[list[int]]:
        members: dict[Hashable, list[int]] = {}
        for index in order:
            members.setdefault(self.buckets[index], []).append(index)
        return members.values()


class BucketedLoader(ShardedLoader):
    """Loads from a `BucketSampler`, whose order it draws in whole steps and only then cuts into the replicas' batches.

    So the order depends on the global batch alone, and not on how replicas and accumulation make that up. What the
    base class knows as a batch of the source is a step here; in evaluation, a global micro-batch.
    """

    _orders: Passes
    _sharding: BatchSharding

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # Lightning asks for the length before the first epoch begins, for `estimated_stepping_batches` among others.
        self._draw_steps(self.context.stage.trainer.get("accumulate_grad_batches") or 1)
        self._batches = self._source
        self._orders.replays = False  # a `BucketSampler` keeps nothing from one epoch to the next

    def begin(self, position: EpochStart) -> None:
        if position.mode != "sequential":
            raise PipelineError(
                "a loader with a BucketSampler cannot run beside other loaders, since its length depends on the "
                "layout; join the datasets, and give each its own buckets",
                key="data",
            )
        self._draw_steps(position.accumulation)
        super().begin(position)

    def global_batch(self, accumulation: int) -> int:
        sharding = self._sharding
        # The reference of `harness verify` accumulates the batches of the replicas that it stands for.
        micro_batches = accumulation if sharding.joins else max(1, accumulation // sharding.stands_for)
        return self._full_share(0, self.dp.size * sharding.stands_for).total * micro_batches

    def _draw_steps(self, accumulation: int) -> None:
        sampler = self.original.batch_sampler
        self._step_size = self.global_batch(accumulation if self.training else 1)
        self._source = BucketSampler(sampler.buckets, self._step_size, sampler.shuffle)

    def _full_share(self, rank: int, size: int) -> Share:
        """Where the plugin that shards batches puts a replica in a full global micro-batch."""
        assert self.batch_size is not None
        return next(iter(super()._shard([[0] * self.batch_size] * size, rank, size)))

    def _shard(self, batches: Batches, rank: int, size: int) -> Iterable[Share]:
        full = self._full_share(rank, size)
        each = self._step_size // full.total
        # A single replica has nobody to keep its shapes equal to, but it needs a sample to run on.
        least = max(1, full.real) if size > 1 else 1

        def shares() -> Iterator[Share]:
            for step in batches:
                parts = [step[start : start + full.total] for start in range(0, len(step), full.total)]
                # Micro-batches of padding alone come first, since loggers show what a step's last one has logged.
                for part in [*[()] * (each - len(parts)), *parts]:
                    real = part[full.start : full.start + full.real]
                    padding = islice(cycle(step), max(0, least - len(real)))
                    yield Share([*real, *padding], len(real), min(full.start, len(part)), len(part))

        return SizedIterable(shares, lambda: each * len(batches))  # type: ignore[arg-type]

    def _dummy(self, share: Share) -> Sequence[Any]:
        """A sample of the bucket that the other replicas are working on."""
        return share.indices[:1]
