import time
from dataclasses import replace

import pytest
import torch

from harness import PipelineError, Share, hookimpl
from harness.testing import check_gather, check_sampler, run_ranks
from harness_plugins.gather_buffer import Entries, GatherBuffer
from harness_plugins.shard_padding import ShardPadding


def peers(context, name):
    return tuple(context.groups[name].ranks), tuple(context.groups["node"].ranks)


def fail_on_rank_1(context):
    if context.groups["world"].rank == 1:
        raise LookupError("only here")
    context.groups["world"].barrier()


@pytest.mark.ranks
def test_run_ranks_returns_each_ranks_result_on_a_layout():
    results = run_ranks(peers, 2, num_nodes=2, plugins={"mesh": {"sp": 2}}, args=["dp"])
    assert results == [((0, 2), (0, 1)), ((1, 3), (0, 1)), ((0, 2), (2, 3)), ((1, 3), (2, 3))]


@pytest.mark.ranks
def test_run_ranks_raises_a_ranks_exception():
    with pytest.raises(LookupError, match=r"(?s)only here.*The log of rank 1"):
        run_ranks(fail_on_rank_1, 2)


@pytest.mark.ranks
def test_run_ranks_gives_up_and_refuses_bad_layouts():
    with pytest.raises(RuntimeError, match="the timeout of 1 s"):
        run_ranks(lambda context: time.sleep(600), 1, timeout=1)
    with pytest.raises(PipelineError, match="3 ranks do not divide"):
        run_ranks(peers, 3, plugins={"mesh": {"sp": 2}})


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("remainder", ["pad", "drop", "uneven"])
def test_shard_padding_keeps_the_contract(split, remainder):
    check_sampler(ShardPadding(split, remainder), samples=13)


class Spoilt:
    """`shard_padding`, with its shares changed by `spoil`."""

    def __init__(self, spoil):
        self.spoil = spoil

    @hookimpl
    def harness_batch_sampler(self, batches, batch_size, rank, size, training):
        shares = list(ShardPadding().harness_batch_sampler(batches, batch_size, rank, size, training))
        return self.spoil(shares, batches)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda shares, _: None, "sharded no epoch"),
        (lambda shares, _: iter(shares), "the shares need one"),
        (lambda shares, _: [share.indices for share in shares], "must return `harness.Share`s"),
        (lambda shares, _: [share for share in shares if share.real], r"the replicas got \[1, 0\] shares"),
        (lambda shares, _: shares[:1], r"misses \[0\]"),
        (lambda shares, _: shares * 2, r"repeats \[0\]"),
        (lambda shares, _: [share._replace(start=0) for share in shares], "`start` should be"),
        (lambda shares, _: [share._replace(total=share.real) for share in shares], "`total` should be"),
        (lambda shares, _: [share._replace(real=9) for share in shares], "`real` is wrong"),
        (lambda shares, _: [Share([99], 1, 0, 1)], "unknown samples"),
        (lambda shares, _: [Share([torch.rand(()).item()], 0, 0, 0)], "must be pure"),
        (lambda shares, batches: next(iter(batches)).sort() or shares, "changed the batches"),
    ],
)
def test_check_sampler_catches(spoil, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_sampler(Spoilt(spoil), samples=5)


@pytest.mark.ranks
def test_the_gather_buffer_keeps_the_contract():
    check_gather(GatherBuffer(warmup_steps=4), Entries, devices=3)


class Exchange:
    def __init__(self, exchange):
        self.exchange = exchange

    @hookimpl
    def harness_gather_buffer(self, entries, groups):
        return self.exchange(entries, groups["world"])


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("exchange", "error", "complaint"),
    [
        (lambda own, group: own.all_gather(group) if len(own) else own, RuntimeError, "rank 1: all_gather"),
        (lambda own, group: Entries.concat([own, own.all_gather(group)]), AssertionError, "repeat"),
        (lambda own, group: replace(own, positions=own.positions + 1), AssertionError, "another's block or labels"),
        (lambda own, group: [own.blocks["noise"].zero_(), own][1], AssertionError, "changed the entries"),
        (lambda own, group: own.blocks, AssertionError, "returned a dict"),
        (lambda own, group: None, AssertionError, "never answered"),
    ],
)
def test_check_gather_catches(exchange, error, complaint):
    with pytest.raises(error, match=complaint):
        check_gather(Exchange(exchange), Entries)
