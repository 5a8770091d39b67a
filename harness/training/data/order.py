"""The order of an epoch's samples: the same on all ranks, and the same after a resume."""

import hashlib
import pickle
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch import Tensor
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from harness.distributed.group import Group
from harness.training.seeding import derive, reseed

Batches = Iterable[Sequence[Any]]


def is_stock(batches: Batches) -> bool:
    """Whether `batches` has no state, and draws from the global generator only as it starts."""
    if type(batches) is not BatchSampler:
        return False
    sampler = batches.sampler
    return type(sampler) is SequentialSampler or (type(sampler) is RandomSampler and sampler.generator is None)


def order(batches: Batches, seed: int) -> Batches:
    """`batches` as `seed` shuffles them, the same however often they are iterated."""
    if is_stock(batches):
        return _Stock(batches, seed)
    if sized_len(batches) is None:
        return _Endless(batches, seed)
    reseed(seed)
    return list(map(_plain, batches))


def _plain(batch: Sequence[Any]) -> list[Any]:
    """An index that is an element of a tensor would take that whole tensor along, wherever it is pickled."""
    return [index.item() if isinstance(index, Tensor) and index.ndim == 0 else index for index in batch]


def agree(batches: Batches, group: Group) -> Batches:
    """The first rank's `batches`, for a sampler that shuffles with an unseeded generator of its own."""
    if not isinstance(batches, list) or group.size == 1:
        return batches
    digests = group.all_gather_object(hashlib.blake2b(pickle.dumps(batches)).digest(), label="the epoch's order")
    return batches if len(set(digests)) == 1 else group.broadcast_object(batches, group_src=0)


class _Stock:
    def __init__(self, batches: Any, seed: int) -> None:
        self._batches, self._seed = batches, seed

    def __iter__(self) -> Iterator[Sequence[Any]]:
        reseed(self._seed)
        yield from self._batches

    def __len__(self) -> int:
        return len(self._batches)


class _Endless:
    """A sampler without a length may never end, so it is read as needed, and may draw at any time."""

    def __init__(self, batches: Batches, seed: int) -> None:
        self._batches, self._seed = batches, seed

    def __iter__(self) -> Iterator[Sequence[Any]]:
        reseed(self._seed)
        numbers = count()
        for batch in self._batches:
            yield _plain(batch)
            reseed(derive(self._seed, next(numbers)))


class SeededIndices(list[Any]):
    """A batch's indices, which seed the global generators for each sample as the loader takes them one by one.

    So the dataset needs no wrapper, and persistent workers learn the epoch. A dataset that takes all indices at once
    finds the generators seeded for the batch.
    """

    def __init__(self, indices: Sequence[Any], seed: int) -> None:
        super().__init__(indices)
        self._seed = seed
        reseed(derive(seed, *indices[:1]))

    def __iter__(self) -> Iterator[Any]:
        for index in super().__iter__():
            reseed(derive(self._seed, index))
            yield index

    def __reduce__(self) -> tuple[type, tuple[list[Any], int]]:
        return SeededIndices, (self.copy(), self._seed)
