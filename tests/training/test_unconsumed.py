"""The rest of an epoch on another layout, against striking out each consumed sample in turn."""

from itertools import chain, islice, product

import pytest
from torch.utils.data import BatchSampler, RandomSampler

from harness import Share
from harness.training.data import unconsumed as module
from harness.training.data.order import order
from harness.training.data.unconsumed import unconsumed
from harness_plugins.shard_padding import ShardPadding


def padding(**settings):
    return lambda batches, rank, size: ShardPadding(**settings).harness_batch_sampler(batches, 6, rank, size, True)


def reordering(arrange):
    """A plugin that reads the batches more than once."""

    def shard(batches, rank, size):
        assert len(list(batches)) == len(batches)
        return [Share(batch, len(batch), 0, 0) for batch in arrange(list(batches))[rank::size]]

    return shard


SHARDS = {
    "whole": padding(),
    "uneven": padding(remainder="uneven"),
    "drop": padding(remainder="drop"),
    "split": padding(split=True),
    "each batch sorted": reordering(lambda batches: list(map(sorted, batches))),
    "the end reversed": reordering(lambda batches: batches[:6] + batches[:5:-1]),
    "halves": reordering(lambda batches: [half for batch in batches for half in (batch[:3], batch[3:])]),
}
STOCK = BatchSampler(RandomSampler(range(100)), 6, drop_last=False)
SOURCES = {
    "shuffled": order(STOCK, 1),
    "repeats": order(BatchSampler(RandomSampler(range(9), True, 100), 6, drop_last=False), 1),
    "a list": [*order(STOCK, 2)],
}


def struck_out(batches, shard, size, steps):
    rest = [list(batch) for batch in batches]
    shares = [share for rank in range(size) for share in islice(shard(batches, rank, size), steps)]
    for index in chain.from_iterable(share.indices[: share.real] for share in shares):
        next(batch for batch in rest if index in batch).remove(index)
    return [batch for batch in rest if batch], sum(share.real for share in shares)


@pytest.fixture(autouse=True)
def few_at_once(monkeypatch):
    monkeypatch.setattr(module, "_BATCHES_AT_ONCE", 4)


@pytest.mark.parametrize("shard", SHARDS.values(), ids=SHARDS)
@pytest.mark.parametrize("batches", SOURCES.values(), ids=SOURCES)
def test_the_rest_after_one_layout_and_after_two(batches, shard):
    for size, steps in product((1, 2, 3), (0, 1, 3, 5, 20)):
        rest, expected = batches, batches
        for layout in ((size, steps), (2, 1)):
            (rest, samples), (expected, taken) = unconsumed(rest, shard, *layout), struck_out(expected, shard, *layout)
            assert (len(rest), list(rest), list(rest), samples) == (len(expected), expected, expected, taken)


def test_an_endless_order_is_read_as_needed():
    def endless():
        while True:
            yield from ([0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11], [0, 2, 4, 6, 8, 10])

    rest, samples = unconsumed(order(module.UnsizedIterable(endless), 0), SHARDS["whole"], 2, 5)
    assert (list(islice(rest, 4)), samples) == (list(islice(endless(), 10, 14)), 60)


def test_the_dataset_is_shuffled_once_however_many_replicas_there_were(monkeypatch):
    shuffles, stock = [], RandomSampler.__iter__
    monkeypatch.setattr(RandomSampler, "__iter__", lambda self: shuffles.append(self) or stock(self))
    rest, _ = unconsumed(order(STOCK, 1), SHARDS["whole"], 4, 2)
    assert (len(list(rest)), len(shuffles)) == (9, 1)
