"""Real ranks against one process."""

import itertools
import multiprocessing
import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import harness
from harness.testing import run_ranks
from harness_plugins.gather_buffer import Blocks, Entries
from tests.plugins.gather_buffer.support import (
    BLOCKS,
    collectives_in,
    contents,
    fill_and_measure,
    open_store,
    own_positions,
    plan,
    step,
    train,
    values,
)

pytestmark = pytest.mark.ranks

SETTINGS = [
    {"buckets": 2, "capacity": 8, "by_position": by_position, "replacement": replacement, "storage": storage}
    for by_position in (False, True)
    for replacement, storage in [("random", "native"), ("fifo", "int8"), ("nearest", "native")]
]
ONE = Blocks(names=("a",), shape=(1,), dtype=torch.bfloat16, positions=2)


def train_each(context, shares, micro_batches=1):
    results = {}
    for share, (index, settings) in itertools.product(shares, enumerate(SETTINGS)):
        store = open_store(BLOCKS, context, held=own_positions(context), share=share, **settings)
        results[share, index] = train(store, context, range(5), micro_batches), contents(store)
    return results


@pytest.mark.parametrize(("devices", "num_nodes", "sp", "micro_batches"), [(2, 1, 1, 2), (2, 2, 2, 1), (2, 2, 4, 2)])
def test_in_warm_up_every_layout_draws_and_stores_what_one_process_does(devices, num_nodes, sp, micro_batches):
    alone = train_each(None, ["rank"])
    plugins = {"mesh": {"sp": sp}, "gather_buffer": {"share": "node"}}
    ranks = run_ranks(train_each, devices, num_nodes=num_nodes, plugins=plugins, args=(["rank", "node"], micro_batches))
    for share, index in ranks[0]:
        draws, stored = alone["rank", index]
        assert len({tuple(draw) for draw in draws.values()}) > 30
        assert {key: draw for rank in ranks for key, draw in rank[share, index][0].items()} == draws
        for rank, results in enumerate(ranks):
            sharers = [rank] if share == "rank" else [rank // 2 * 2, rank // 2 * 2 + 1]
            held = {None, *(position for position in range(4) if position * sp // 4 in {r % sp for r in sharers})}
            assert results[share, index][1] == [item for item in stored if item[2] in held]


def add_own_rank(context, by_position, share):
    rank, position = context.groups["world"].rank, context.groups["sp"].rank
    store = open_store(ONE, context, held=[position], by_position=by_position, share=share, warmup_steps=1)
    given = []
    for index in range(2):
        block = torch.full((1, 1), 10.0 * index + rank)
        entries = store.add({"a": block}, timesteps=5, places=context.groups["dp"].rank, positions=position)
        given.append([(block.item(), timestep, position) for block, timestep, position in entries.items("a")])
        step(store)
    return given, sorted(values(store))


def bring_unequal_numbers(context):
    rank, store, counts = context.groups["world"].rank, open_store(ONE, context), []
    for brought, kept in [(rank, True), (2, rank == 3), (1, False), (0, True)]:
        blocks = {"a": torch.full((2, brought), float(rank), dtype=ONE.dtype).T[:, :1]}  # strided, too
        counts.append(len(store.add(blocks, timesteps=0, places=torch.arange(brought) + 4 * rank, keep=kept)))
        step(store)
    return counts, values(store)


def count_collectives(context):
    blocks = Blocks(names=("a", "b"), shape=(3,), dtype=torch.float32)
    store = open_store(blocks, context, warmup_steps=2)

    def one_step(count):
        labels = {"timesteps": torch.zeros(count), "places": torch.arange(count)}
        errors = {name: store.inject(name, torch.ones(count, 3), **labels) for name in "ab"}
        store.add(errors, keep=torch.arange(count) > 0, **labels)
        step(store)

    return [collectives_in(lambda count=count: one_step(count)) for count in (2, 50, 50)]


class Ring:
    """Each rank stores what the one before it made."""

    @harness.hookimpl
    def harness_gather_buffer(self, entries, groups):
        everything = Entries.concat([entries]).all_gather(groups["world"])
        return everything.select(everything.places == (groups["world"].rank - 1) % groups["world"].size)


def use_a_ring(context):
    store, rank = open_store(ONE, context, others={"ring": Ring()}, warmup_steps=1), context.groups["world"].rank
    for index in range(2):
        store.add({"a": torch.full((1, 1), 10.0 * index + rank)}, timesteps=0, places=rank)
        step(store)
    return values(store)


def open_unlike(context):
    blocks = Blocks(names=("a",), shape=(1 + (context.groups["world"].rank == 2),), dtype=torch.float32)
    with pytest.raises(ValueError, match="alike") as error:
        open_store(blocks, context)
    return str(error.value)


def observe(context):
    exchanges = {key: add_own_rank(context, *key) for key in itertools.product([False, True], ["rank", "node"])}
    others = (bring_unequal_numbers, count_collectives, use_a_ring, open_unlike)
    return exchanges | {function: function(context) for function in others}


@pytest.fixture(scope="module")
def seen():
    """What each rank of dp 2 x sp 2 on two nodes saw, by case."""
    ranks = run_ranks(observe, 2, num_nodes=2, plugins={"mesh": {"sp": 2}, "gather_buffer": {"share": "node"}})
    return {case: [rank[case] for rank in ranks] for case in ranks[0]}


def test_by_timestep_the_world_gathers_and_then_a_rank_keeps_its_own(seen):
    for rank, (given, stored) in enumerate(seen[False, "rank"]):
        assert given == [[(other, 5, None) for other in range(4)], [(10 + rank, 5, None)]]
        assert stored == [0, 1, 2, 3, 10 + rank]


def test_by_position_only_dp_gathers(seen):
    for rank, (given, stored) in enumerate(seen[True, "rank"]):
        position = rank % 2
        assert given == [[(position, 5, position), (position + 2, 5, position)], [(10 + rank, 5, position)]]
        assert stored == [position, position + 2, 10 + rank]


@pytest.mark.parametrize("by_position", [False, True])
def test_shared_entries_travel_only_between_nodes_and_a_node_then_pools_its_own(seen, by_position):
    for rank, (given, stored) in enumerate(seen[by_position, "node"]):
        assert [[item[0] for item in items] for items in given] == [[rank % 2, rank % 2 + 2], [10 + rank]]
        assert stored == [0, 1, 2, 3, *([10, 11] if rank < 2 else [12, 13])]


def test_ranks_may_bring_different_numbers_of_entries_or_none(seen):
    assert seen[bring_unequal_numbers] == [([6, 2, 0, 0], [1, 2, 2, 3, 3, 3, 3, 3])] * 4


def test_a_step_takes_two_collectives_in_warm_up_none_after_and_no_item_for_each_entry(seen):
    for few, many, later in seen[count_collectives]:
        assert (few[0], many[0], later[0]) == (2, 2, 0)
        assert max(few[1], many[1], later[1]) == 0


def test_another_plugin_replaces_the_exchange_and_leaves_the_store_alone(seen):
    assert seen[use_a_ring] == [[3, 13], [0, 10], [1, 11], [2, 12]]


def test_a_rank_that_opens_other_blocks_is_named(seen):
    assert all("rank 2 has Blocks(names=('a',), shape=(2,)" in message for message in seen[open_unlike])


class Careless:
    def __init__(self, answer):
        self.answer = answer

    @harness.hookimpl
    def harness_gather_buffer(self, entries):
        return self.answer(entries)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda entries: list(entries.items("a")), "must return `Entries`, but returned a list"),
        (lambda e: Entries({"a": e.blocks["a"].float()}, e.timesteps, e.places, e.positions, False), "bfloat16"),
        (lambda entries: replace(entries, places=entries.places.int()), "one int64 place"),
        (lambda entries: replace(entries, positions=entries.positions[:1]), "one int64 position for each entry"),
    ],
)
def test_a_wrong_answer_of_the_hook_is_refused(answer, message):
    with pytest.raises((TypeError, ValueError), match=message):
        open_store(ONE, others={"careless": Careless(answer)}).add({"a": torch.ones(2, 1)}, timesteps=0, places=[0, 1])


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({"share": "rank"}, 20), ({"share": "node", "storage": "int8"}, 20), ({"share": "node", "warmup_steps": 2}, 5)],
)
def test_the_plan_is_what_the_ranks_really_take(settings, steps):
    blocks = Blocks(names=("a", "b"), shape=(16, 64, 64), dtype=torch.float32, per_step=10)
    settings = {"buckets": 10, "capacity": 10} | settings
    planned = float(plan(blocks, devices=2, steps=steps, **settings)[2].split(", ")[1].split(" MB")[0])
    sizes = run_ranks(fill_and_measure, 2, plugins={"gather_buffer": settings}, args=(blocks, steps))
    assert sum(sizes) / 1e6 == pytest.approx(planned, rel=0.05)


def share_and_die(context, pipe):
    store = context.plugins["gather_buffer"].open(context, ONE)
    store.add({"a": torch.ones(1, 1)}, timesteps=0, places=context.groups["world"].rank)
    step(store)
    mappings = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    pipe.send((os.getpid(), [(fields[4], fields[5]) for fields in mappings if "gather_buffer-" in fields[-1]]))
    context.groups["world"].barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def test_shared_memory_is_one_nameless_file_that_dies_with_its_ranks():
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with pytest.raises(RuntimeError):
        run_ranks(share_and_die, 2, plugins={"gather_buffer": {"share": "node"}}, args=(sender,))
    pids, (first, second) = zip(receiver.recv(), receiver.recv(), strict=True)
    assert first == second
    ((_, name),) = first
    assert name.startswith("/memfd:")
    assert name.endswith("(deleted)")
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)


def gather_on_gpus(context):
    store = open_store(BLOCKS, context, **SETTINGS[0])
    train(store, context, range(5), device="cuda")
    return contents(store)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_nccl_gathers_what_one_process_stores():
    assert run_ranks(gather_on_gpus, 2, accelerator="cuda") == [train_each(None, ["rank"])["rank", 0][1]] * 2
