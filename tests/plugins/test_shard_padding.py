import copy
import itertools
from collections import Counter

import pytest
from accelerate.data_loader import BatchSamplerShard
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler

import harness
from harness_plugins.shard_padding import ShardedBatchSampler


def sharded(batches, size, **options):
    return [list(ShardedBatchSampler(batches, rank=rank, size=size, **options)) for rank in range(size)]


def test_padding_continues_the_epoch_from_its_start():
    assert sharded(BatchSampler(range(5), 2, False), 2) == [[[0, 1], [4, 0]], [[2, 3], [1, 2]]]


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("remainder", ["pad", "drop", "uneven"])
def test_the_order_is_accelerates(split, remainder):
    for samples, batch, size in itertools.product(range(26), range(1, 7), range(2, 5)):
        if split and batch % size:
            continue
        source = BatchSampler(range(samples), batch, drop_last=remainder == "drop")
        theirs = [list(BatchSamplerShard(source, size, rank, split, remainder != "uneven")) for rank in range(size)]
        assert sharded(source, size, split=split, remainder=remainder) == theirs, (samples, batch, size)


def test_without_a_batch_size_whole_batches_are_repeated():
    assert sharded([[0], [1, 2], [3, 4, 5], [6]], 3) == [[[0], [6]], [[1, 2], [0]], [[3, 4, 5], [1, 2]]]


class Stated(list):
    batch_size = 0


@st.composite
def sources(draw, size):
    if draw(st.booleans()):
        return BatchSampler(range(draw(st.integers(0, 30))), size * draw(st.integers(1, 3)), draw(st.booleans()))
    indices, kind = itertools.count(), draw(st.sampled_from([list, tuple]))
    lengths = draw(st.lists(st.integers(1, size * 2), max_size=12))
    batches = [kind(itertools.islice(indices, length)) for length in lengths]
    if draw(st.booleans()):  # bucketed: it states a size, and any batch may be short
        batches = Stated(batches)
        batches.batch_size = size * 2
    return batches


@settings(max_examples=600, derandomize=True, deadline=None)
@given(st.data(), st.integers(1, 5), st.booleans(), st.sampled_from(["pad", "drop", "uneven"]))
def test_invariants(data, size, split, remainder):
    source = data.draw(sources(size))
    before = copy.deepcopy(list(source))
    samplers = [ShardedBatchSampler(source, rank, size, split, remainder) for rank in range(size)]
    batches, shares = [list(each) for each in samplers], [list(each.shares()) for each in samplers]

    assert [list(each) for each in samplers] == batches
    assert batches == [[share.indices for share in each if share.indices] for each in shares]
    assert list(source) == before
    assert [len(each) for each in samplers] == [len(each) for each in batches]
    assert {len(each) for each in shares} == {samplers[0].rounds()}
    assert remainder == "uneven" or len({len(each) for each in batches}) == 1
    assert size > 1 or batches == [before]

    real = [
        index
        for micro_batch in zip(*shares, strict=True)
        for share in micro_batch
        for index in share.indices[: share.real]
    ]
    everything = [index for batch in before for index in batch]
    assert set(Counter(real).values()) <= {1}
    assert remainder == "drop" or real == everything
    assert remainder == "pad" or all(share.real == len(share.indices) for each in shares for share in each)
    for micro_batch in zip(*shares, strict=True):
        counts = [share.real for share in micro_batch]
        assert [share.start for share in micro_batch] == [sum(counts[:rank]) for rank in range(size)]
        assert {share.total for share in micro_batch} == {sum(counts)}


def test_only_padded_batches_are_copied():
    source = Stated([[0, 1], [2, 3], [4, 5], [6]])
    source.batch_size = 2
    (first, third), (second, last) = sharded(source, 2)
    assert [id(first), id(second), id(third)] == [id(batch) for batch in source[:3]]
    assert last == [6, 0]


def test_an_endless_source_is_read_two_rounds_ahead_at_most():
    numbers = itertools.count()
    batches = iter(ShardedBatchSampler(([number] for number in numbers), rank=1, size=4))
    assert [next(batches) for _ in range(3)] == [[1], [5], [9]]
    assert next(numbers) <= 4 * 4


def test_bad_arguments_name_the_remedy():
    with pytest.raises(harness.PipelineError, match="batch size of 4 or 8"):
        ShardedBatchSampler(BatchSampler(range(9), 6, False), rank=0, size=4, split=True)
    with pytest.raises(ValueError, match="use 0 to 1"):
        ShardedBatchSampler([], rank=2, size=2)
    with pytest.raises(ValueError, match="'pad', 'drop' or 'uneven'"):
        ShardedBatchSampler([], rank=0, size=2, remainder="wrap")
