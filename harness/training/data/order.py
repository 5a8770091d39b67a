"""The order of an epoch's samples: the same on all ranks, and the same after a resume."""

import hashlib
import pickle
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain, count, islice
from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch import Tensor
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from harness.distributed.group import Group
from harness.training.seeding import derive, reseed

Batches = Iterable[Sequence[Any]]
Firsts = dict[Hashable, int]
"""Where in the epoch each sample comes first. It may leave out those that come only once."""


def _is_stock(batches: Batches) -> bool:
    """Whether `batches` has no state, and draws from the global generator only as it starts."""
    if type(batches) is not BatchSampler:
        return False
    sampler = batches.sampler
    return type(sampler) is SequentialSampler or (type(sampler) is RandomSampler and sampler.generator is None)


def order(batches: Batches, seed: int) -> Batches:
    """`batches` as `seed` shuffles them, the same however often they are iterated."""
    if _is_stock(batches):
        return _Stock(batches, seed)
    if sized_len(batches) is None:
        return _Endless(batches, seed)
    reseed(seed)
    return list(map(_plain, batches))


def firsts(batches: Batches) -> Firsts:
    """For an order that is read as needed, the answer grows as that is read."""
    if isinstance(batches, _Stock | _Endless):
        return batches.firsts
    found: Firsts = {}
    if len(set(map(_key, chain.from_iterable(batches)))) < sum(map(len, batches)):
        for _ in _noting(batches, found):
            pass
    return found


def spread(batches: Batches, replicas: int) -> Batches:
    """`batches` with the samples of the last global micro-batch shared evenly, so that no replica goes without."""
    return _Spread(batches, replicas) if sized_len(batches) else batches


def _plain(batch: Sequence[Any]) -> list[Any]:
    """An index that is an element of a tensor would take that whole tensor along, wherever it is pickled."""
    return [index.item() if isinstance(index, Tensor) and index.ndim == 0 else index for index in batch]


def _key(index: Any) -> Hashable:
    return index if type(index) is int else repr(index)


def _noting(batches: Batches, found: Firsts) -> Iterator[Sequence[Any]]:
    places = count()
    for batch in batches:
        for index, place in zip(batch, places, strict=False):
            found.setdefault(_key(index), place)
        yield batch


def agree(batches: Batches, group: Group) -> Batches:
    """The first rank's `batches`, for a sampler that shuffles with an unseeded generator of its own."""
    if not isinstance(batches, list) or group.size == 1:
        return batches
    digests = group.all_gather_object(hashlib.blake2b(pickle.dumps(batches)).digest(), label="the epoch's order")
    return batches if len(set(digests)) == 1 else group.broadcast_object(batches, group_src=0)


class _Stock:
    def __init__(self, batches: Any, seed: int) -> None:
        self._batches, self._seed = batches, seed
        self.firsts: Firsts = {}

    def __iter__(self) -> Iterator[Sequence[Any]]:
        sampler = self._batches.sampler
        repeats = getattr(sampler, "replacement", False) or len(sampler) > len(sampler.data_source)
        reseed(self._seed)
        yield from _noting(self._batches, self.firsts) if repeats else self._batches

    def __len__(self) -> int:
        return len(self._batches)


class _Endless:
    """A sampler without a length may never end, so it is read as needed, and may draw at any time."""

    def __init__(self, batches: Batches, seed: int) -> None:
        self._batches, self._seed = batches, seed
        self.firsts: Firsts = {}

    def __iter__(self) -> Iterator[Sequence[Any]]:
        reseed(self._seed)
        for number, batch in enumerate(_noting(map(_plain, self._batches), self.firsts)):
            yield batch
            reseed(derive(self._seed, number))


class _Spread:
    def __init__(self, batches: Any, replicas: int) -> None:
        self._batches, self._untouched = batches, (len(batches) - 1) // replicas * replicas
        samples = list(chain.from_iterable(islice(batches, self._untouched, None)))
        rest, (size, larger) = iter(samples), divmod(len(samples), replicas)
        self._last = [list(islice(rest, size + (rank < larger))) for rank in range(min(replicas, len(samples)))]

    def __iter__(self) -> Iterator[Sequence[Any]]:
        return chain(islice(self._batches, self._untouched), self._last)

    def __len__(self) -> int:
        return self._untouched + len(self._last)


def repeats_in(indices: Sequence[Any], real: int, place: int, found: Firsts) -> dict[int, int]:
    """The place in the epoch of each sample, by its number in the batch, that the epoch has had before.

    The batch's first `real` samples lie in the epoch from `place` on.
    """
    places = {number: place + number for number in range(real if found else 0)}
    return {number: at for number, at in places.items() if found.get(_key(indices[number]), at) != at}
