"""Sharding any batch sampler over the replicas, without changing or rebuilding it."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from itertools import chain, cycle, islice
from operator import attrgetter, itemgetter
from typing import Any, Literal, TypeVar, get_args

import harness
from harness import Share

__all__ = ["ShardPadding", "ShardedBatchSampler"]

Remainder = Literal["pad", "drop", "uneven"]
Indices = Sequence[Any]
T = TypeVar("T")


class ShardedBatchSampler:
    """Replica `rank`'s part of `batches`, for `DataLoader(batch_sampler=...)`.

    Batch i goes whole to rank i mod `size`. With `split`, each rank takes its part of every batch. What all replicas
    take at one time is a global micro-batch. `remainder` decides about an incomplete one at the end of an epoch:

    - `pad` fills it with the epoch's first samples, or its first batches if `batches` states no `batch_size`;
    - `drop` leaves it out;
    - `uneven` hands out what there is, so that some ranks may get a batch less.

    A single replica gets `batches` as they are.
    """

    def __init__(
        self,
        batches: Iterable[Indices],
        rank: int,
        size: int,
        split: bool = False,
        remainder: Remainder = "pad",
        *,
        batch_size: int | None = None,
    ) -> None:
        if not 0 <= rank < size:
            raise ValueError(f"rank {rank} is not one of {size} replicas; use 0 to {size - 1}")
        if remainder not in get_args(Remainder):
            raise ValueError(f"remainder={remainder!r} is unknown; use 'pad', 'drop' or 'uneven'")
        self.batches, self.rank, self.size, self.split, self.remainder = batches, rank, size, split, remainder
        self._full: int | None = batch_size or getattr(batches, "batch_size", None)
        if split and remainder != "uneven" and self._full:
            _check_split(self._full, size)

    def __iter__(self) -> Iterator[Indices]:
        # These two paths yield plain indices, because building a `Share` for every global micro-batch would take
        # as long as iterating over the source.
        if self.size > 1 and not self.split:
            return filter(len, self._whole_batches(itemgetter(self.rank), attrgetter("indices")))
        if self.size > 1 and self._full and self._full % self.size == 0:
            return self._plain_parts(self._full)
        return (share.indices for share in self.shares() if len(share.indices))

    def __len__(self) -> int:
        if self.remainder != "uneven":
            return self.rounds()
        if self.split and self.size > 1:
            return sum(1 for _ in self)
        return len(range(self.rank, len(self.batches), self.size))  # type: ignore[arg-type]

    def set_epoch(self, epoch: int) -> None:
        for source in (self.batches, getattr(self.batches, "sampler", None)):
            if hasattr(source, "set_epoch"):
                source.set_epoch(epoch)  # type: ignore[union-attr]

    def rounds(self) -> int:
        """The number of global micro-batches in an epoch.

        With `drop` this may take a pass over `batches`, to see the short ones.
        """
        count = len(self.batches)  # type: ignore[arg-type]
        if self.size > 1 and self.remainder == "drop":
            return sum(1 for _ in self.shares())
        return count if self.split else -(-count // self.size)

    def shares(self) -> Iterator[Share]:
        """This replica's batch of each global micro-batch, with its padding marked.

        Where `uneven` leaves this replica out, the batch is empty.
        """
        if self.size == 1:
            return (Share(batch, len(batch), 0, len(batch)) for batch in self.batches)
        return self._parts() if self.split else self._whole_batches(self._share_of, lambda share: share)

    def _whole_batches(
        self, of_micro_batch: Callable[[list[Indices]], T], of_last: Callable[[Share], T]
    ) -> Iterator[T]:
        """Yield one result for each global micro-batch. It reads one ahead, since only the last may need padding."""
        source, size = iter(self.batches), self.size
        current = list(islice(source, size))
        first = [list(batch) for batch in current]
        while following := list(islice(source, size)):
            yield of_micro_batch(current)
            current = following
        last = self._last_share(current, first) if current else None
        if last is not None:
            yield of_last(last)

    def _share_of(self, batches: list[Indices]) -> Share:
        sizes = list(map(len, batches))
        mine = batches[self.rank] if self.rank < len(batches) else []
        return Share(mine, len(mine), sum(sizes[: self.rank]), sum(sizes))

    def _last_share(self, batches: list[Indices], first: list[list[Any]]) -> Share | None:
        """This replica's batch of the last global micro-batch, padded from `first`; `None` if that is dropped."""
        rank, full, share = self.rank, self._full, self._share_of(batches)
        short = max(full - len(batches[-1]), 0) if full else 0
        if self.remainder == "uneven" or (len(batches) == self.size and not short):
            return share
        if self.remainder == "drop":
            return None
        if rank < len(batches) - bool(short):
            return share
        if not full:
            return share._replace(indices=first[(rank - len(batches)) % len(first)])
        # Lower ranks take their padding first, so this one skips the samples that they have used.
        used = 0 if rank < len(batches) else short + (rank - len(batches)) * full
        padding = islice(cycle(chain.from_iterable(first)), used, used + full - share.real)
        return share._replace(indices=[*share.indices, *padding])

    def _parts(self) -> Iterator[Share]:
        first: list[Any] = []
        for batch in self.batches:
            first = first or list(batch)
            if share := self._part(batch, first):
                yield share

    def _part(self, batch: Indices, first: list[Any]) -> Share | None:
        """This replica's slice of `batch` under `split`, padded from `first`; `None` if the batch is dropped."""
        count = len(batch)
        width = -(-max(count, self._full or 0) // self.size)
        if count < width * self.size and self.remainder == "drop":
            if self._full or count < self.size:
                return None
            width = count // self.size
            count = width * self.size
        start = self.rank * width
        mine = batch[start : start + width]
        real = len(mine)
        if real < width and self.remainder == "pad":
            used = max(start - count, 0)
            mine = [*mine, *islice(cycle(first), used, used + width - real)]
        return Share(mine, real, min(start, count), count)

    def _plain_parts(self, full: int) -> Iterator[Indices]:
        width = full // self.size
        mine = slice(self.rank * width, (self.rank + 1) * width)
        first: list[Any] = []
        for batch in self.batches:
            first = first or list(batch)
            if len(batch) == full:
                yield batch[mine]
                continue
            share = self._part(batch, first)
            if share is not None and len(share.indices):
                yield share.indices


class _Shares:
    """A sampler's shares with a length, which the core needs to tell Lightning how long an epoch is."""

    def __init__(self, sampler: ShardedBatchSampler) -> None:
        self.sampler = sampler

    def __iter__(self) -> Iterator[Share]:
        return self.sampler.shares()

    def __len__(self) -> int:
        return self.sampler.rounds()


class ShardPadding:
    """Shards each loader's batches over the replicas.

    The core calls `harness_batch_sampler` for each loader of a stage, and loads the shares that it returns.

    Args:
        split: Give each replica a part of every batch instead of whole batches, so that dp leaves the batch size alone.
        remainder: What training does with the end of an epoch that does not divide among the replicas.
            Evaluation never drops a sample.
    """

    def __init__(self, split: bool = False, remainder: Remainder = "pad") -> None:
        self.split, self.remainder = split, remainder

    @harness.hookimpl(trylast=True)
    def harness_batch_sampler(
        self, batches: Iterable[Indices], batch_size: int | None, rank: int, size: int, training: bool
    ) -> Iterable[Share]:
        remainder = self.remainder if training else "uneven"
        sampler = ShardedBatchSampler(batches, rank, size, self.split, remainder, batch_size=batch_size)
        return _Shares(sampler) if isinstance(batches, Sized) else sampler.shares()

    @harness.hookimpl
    def harness_plan(self, stage: harness.Stage, layout: harness.Layout) -> Iterator[str]:
        if stage.action != "fit":
            return
        dp, accumulation = len(layout["dp"][0]), stage.trainer.get("accumulate_grad_batches", 1)
        batch = _stated_batch_size(stage.data or stage.model)
        dp_factor = "" if self.split else f" x dp {dp}"
        factors = f"{dp_factor} x accumulation {accumulation}"
        replicas = 1 if self.split else dp
        if batch is None:
            yield f"global batch = the loader's batch{factors}"
            return
        if self.split and self.remainder != "uneven":
            _check_split(batch, dp)
        yield f"global batch = batch {batch}{factors} = {batch * replicas * accumulation}"
        if dp > 1 and self.remainder != "uneven":
            verb = "padding repeats" if self.remainder == "pad" else "dropping leaves out"
            yield f"{verb} at most {batch * replicas - 1} samples an epoch"


def _check_split(batch_size: int, replicas: int) -> None:
    if batch_size % replicas:
        lower = batch_size - batch_size % replicas
        nearest = " or ".join(str(size) for size in (lower, lower + replicas) if size)
        raise harness.PipelineError(
            f"a batch of {batch_size} does not split over {replicas} replicas; "
            f"use a batch size of {nearest}, or turn `split` off",
            key="plugins.shard_padding.split",
        )


def _stated_batch_size(target: harness.Target) -> int | None:
    """The `batch_size` argument of `target` or of a target among its arguments, if there is one."""
    nested = (_stated_batch_size(each) for each in target.arguments.values() if isinstance(each, harness.Target))
    return next((size for size in (target.get("batch_size"), *nested) if type(size) is int), None)
