"""What is left of an epoch that has run in part on another number of replicas."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice, repeat, tee, zip_longest
from typing import Any

from lightning.fabric.utilities.data import sized_len

from harness.hookspecs import Share
from harness.training.data.order import Batches
from harness.training.data.samplers import SizedIterable, UnsizedIterable

Shard = Callable[[Batches, int, int], Iterable[Share]]
"""From the batches, a replica's rank and the number of replicas, to that replica's shares."""

_BATCHES_AT_ONCE = 256


def unconsumed(batches: Batches, shard: Shard, replicas: int, micro_batches: int) -> tuple[Batches, int]:
    """`batches` without the samples that `replicas` took in their first `micro_batches`, and the number of those.

    Most plugins take the batches from the front. For as long as that holds it is enough to count them, so that a large
    dataset needs no record of each sample.
    """
    source, *branches = tee(batches, replicas + 1)
    views = [_starting_with(branch, batches) for branch in branches]
    taken = _taken([islice(shard(view, rank, replicas), micro_batches) for rank, view in enumerate(views)])
    skipped = samples = 0
    scattered: Counter[Any] = Counter()
    for indices in taken:
        front, count = _read(source, len(indices))
        if not _same_samples(front, indices):
            scattered = Counter(chain(indices, chain.from_iterable(taken)))
            break
        skipped, samples = skipped + count, samples + len(indices)

    def rest() -> Iterator[Sequence[Any]]:
        tail = islice(batches, skipped, None)
        return _without(tail, scattered.copy()) if scattered else filter(len, tail)

    length, samples = sized_len(batches), samples + scattered.total()
    if length is None:
        return UnsizedIterable(rest), samples
    if scattered or isinstance(batches, list):
        return list(rest()), samples
    return _starting_with(source, SizedIterable(rest, lambda: length - skipped)), samples


def _starting_with(begun: Iterator[Sequence[Any]], batches: Batches) -> Batches:
    """`batches` with `begun` for their first pass, since a new pass would shuffle the whole dataset again."""
    passes = chain([begun], repeat(batches))
    iterate, length = lambda: iter(next(passes)), partial(len, batches)  # type: ignore[arg-type]
    return UnsizedIterable(iterate) if sized_len(batches) is None else SizedIterable(iterate, length)


def _taken(by_replica: list[Any]) -> Iterator[list[Any]]:
    """The real samples of a few global micro-batches at a time."""
    micro_batches, at_once = zip_longest(*by_replica), max(1, _BATCHES_AT_ONCE // len(by_replica))
    while some := list(islice(micro_batches, at_once)):
        yield list(chain.from_iterable(share.indices[: share.real] for share in chain(*some) if share is not None))


def _read(batches: Iterator[Sequence[Any]], samples: int) -> tuple[list[Any], int]:
    """The samples of as many batches as it takes to get `samples`, and the number of those batches."""
    found: list[Any] = []
    count = 0
    while len(found) < samples and (batch := next(batches, None)) is not None:
        found += batch
        count += 1
    return found, count


def _same_samples(first: list[Any], second: list[Any]) -> bool:
    if len(first) != len(second):
        return False
    return all(map(operator.is_, first, second)) or Counter(first) == Counter(second)


def _without(batches: Batches, left: Counter[Any]) -> Iterator[list[Any]]:
    for batch in batches:
        kept = []
        for index in batch:
            if left[index]:
                left[index] -= 1
            else:
                kept.append(index)
        if kept:
            yield kept
