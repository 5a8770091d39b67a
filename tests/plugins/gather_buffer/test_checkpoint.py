"""Saving a store and loading it again, on the same layout and on others."""

import dataclasses
import errno
import gc
import itertools
import json
import os
import shutil
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import harness
from harness.testing import run_ranks
from harness_plugins.gather_buffer import Blocks
from tests.plugins.gather_buffer.support import BLOCKS, contents, own_positions, slab_pss, step, train, with_plugins

SETTINGS = {"buckets": 2, "capacity": 8, "warmup_steps": 2, "by_position": True}


class Run:
    def __init__(self, context=None, load=None, blocks=BLOCKS, **settings):
        self.context = with_plugins(context, **SETTINGS | settings)
        self.store = self.context.plugins["gather_buffer"].open(self.context, blocks, held=own_positions(context))
        if load:
            self.context.hook.harness_load_state(folder=load, groups=self.context.groups)

    def train(self, steps):
        return train(self.store, self.context, steps)

    def save(self, folder):
        self.context.hook.harness_save_state(folder=folder, groups=self.context.groups)
        self.context.groups["world"].barrier()

    def begin_saving(self, folder):
        (self.finish_saving,) = self.context.hook.harness_defer_state(folder=folder)
        self.context.hook.harness_save_state(folder=folder, groups=self.context.groups)


def stop_and_continue(context, folder, cases):
    for index, settings in enumerate(cases):
        whole = Run(context, **settings)
        whole.train(range(4))
        whole.save(folder / str(index))
        resumed = Run(context, load=folder / str(index), **settings)
        assert resumed.store.stats() == whole.store.stats()
        assert resumed.train(range(4, 8)) == whole.train(range(4, 8))
        assert contents(resumed.store) == contents(whole.store)


@pytest.mark.ranks
def test_the_same_layout_continues_exactly(tmp_path):
    cases = [
        {"share": share, "replacement": replacement, "storage": storage, "by_position": replacement != "fifo"}
        for share in ("rank", "node")
        for replacement, storage in [("random", "int8"), ("fifo", "native"), ("nearest", "native")]
    ]
    plugins = {"mesh": {"sp": 2}, "gather_buffer": {"share": "node"}}
    run_ranks(stop_and_continue, 2, num_nodes=2, plugins=plugins, args=(tmp_path, cases))


def slow_disk(pwritev):
    """It also takes only a part of what it is given, as a system call may."""

    def write(descriptor, pieces, offset):
        time.sleep(0.002)
        return pwritev(descriptor, [b"".join(pieces)[:17]], offset)

    return write


def train_while_saving(context, folder):
    """Of ranks that share a store, one has a slow disk and the other is done at once."""
    rank = context.groups["world"].rank if context else 0
    cases = itertools.product(("rank", "node"), [("random", "int8"), ("fifo", "native")], ("at once", "late"))
    for index, (share, (replacement, storage), start) in enumerate(cases):
        settings = {"share": share, "replacement": replacement, "storage": storage}
        unbroken, saving, path = Run(context, **settings), Run(context, **settings), folder / str(index)
        unbroken.train(range(4)), saving.train(range(4))
        as_it_was = contents(unbroken.store)
        with (
            mock.patch("os.pwritev", os.pwritev if rank else slow_disk(os.pwritev)),
            mock.patch("harness_plugins.gather_buffer.snapshot._RUN_SLOTS", 3),
            ThreadPoolExecutor() as background,
        ):
            saving.begin_saving(path)
            draws = saving.train(range(4, 7)) if start == "late" else {}
            written = background.submit(saving.finish_saving, True)
            draws |= saving.train(range(saving.store.step, 12))
            written.result()
        saving.context.groups["world"].barrier()
        assert contents(Run(context, load=path, **settings).store) == as_it_was
        assert draws == unbroken.train(range(4, 12))
        assert contents(saving.store) == contents(unbroken.store) != as_it_was


def test_a_checkpoint_holds_the_store_of_its_step_while_training_replaces_it(tmp_path):
    train_while_saving(None, tmp_path)


@pytest.mark.ranks
def test_so_it_does_where_ranks_fill_each_others_slots(tmp_path):
    run_ranks(train_while_saving, 2, plugins={"gather_buffer": {"share": "node"}}, args=(tmp_path,))


def test_a_checkpoint_takes_memory_for_one_more_step(tmp_path):
    megabyte = 1 << 20
    run = Run(blocks=Blocks(names=("a",), shape=(megabyte // 4,), dtype=torch.float32, positions=4), capacity=64)

    def replace_all():
        for _ in range(20):
            run.store.add({"a": torch.ones(2, megabyte // 4)}, timesteps=0, places=[0, 1], positions=0)
            step(run.store)

    replace_all()
    gc.collect()
    before = slab_pss()
    for _ in range(3):
        run.begin_saving(tmp_path)
        replace_all()
        run.finish_saving(True)
    assert slab_pss() - before <= 2 * megabyte + 2 * megabyte  # the second term is a huge page


def test_nothing_is_written_for_a_checkpoint_that_is_dropped(tmp_path):
    run = Run()
    run.train(range(4))
    run.begin_saving(tmp_path)
    run.finish_saving(False)
    run.train(range(4, 8))
    assert (tmp_path / "rank-0.blocks").stat().st_size == 0


@pytest.mark.parametrize("steps_before", [0, 3])
def test_a_full_disk_fails_the_checkpoint_and_does_not_hold_up_training(tmp_path, steps_before):
    run, unbroken = Run(), Run()
    run.train(range(4)), unbroken.train(range(10))
    run.begin_saving(tmp_path)
    once = itertools.chain([OSError(errno.ENOSPC, "No space left on device")], itertools.repeat(mock.DEFAULT))
    with mock.patch("os.pwritev", side_effect=once, wraps=os.pwritev):
        run.train(range(4, 4 + steps_before))
        with pytest.raises(OSError, match="No space"):
            run.finish_saving(True)
    run.train(range(4 + steps_before, 10))
    assert contents(run.store) == contents(unbroken.store)


def save_both(context, folder):
    runs = {share: Run(context, share=share, capacity=400) for share in ("rank", "node")}
    for share, run in runs.items():
        run.train(range(5))
        run.save(folder / share)
    return {share: contents(run.store) for share, run in runs.items()}


def load_both(context, folder):
    return [contents(Run(context, load=folder / "rank", share=share, capacity=400).store) for share in ("rank", "node")]


def distinct(stores):
    return sorted({(tuple(block), *labels) for store in stores for block, *labels in store})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Checkpoints of two replicas that went their own ways after warm-up, and what their stores held."""
    folder = tmp_path_factory.mktemp("saved")
    ranks = run_ranks(save_both, 2, plugins={"gather_buffer": {"share": "node"}}, args=(folder,))
    return folder, {share: [rank[share] for rank in ranks] for share in ranks[0]}


@pytest.mark.ranks
def test_only_filled_slots_are_saved_and_a_shared_store_once(saved):
    folder, stores = saved
    sizes = {share: sum(path.stat().st_size for path in (folder / share).glob("*.blocks")) for share in stores}
    assert sizes == {"rank": 12 * sum(map(len, stores["rank"])), "node": 12 * len(stores["node"][0])}


@pytest.mark.ranks
@pytest.mark.parametrize("share", ["rank", "node"])
def test_another_layout_merges_all_stores_and_takes_each_entry_once(saved, share):
    folder, stores = saved
    merged = contents(Run(load=folder / share, capacity=400).store)
    assert distinct([merged]) == distinct(stores[share])
    assert len(merged) == len(contents(Run(load=folder / "node", capacity=400).store))


@pytest.mark.ranks
def test_sequence_ranks_take_their_global_positions(saved):
    folder, _ = saved
    merged = contents(Run(load=folder / "rank", capacity=400).store)
    plugins = {"mesh": {"sp": 2}, "gather_buffer": {"share": "node"}}
    for rank, (own, shared) in enumerate(run_ranks(load_both, 2, plugins=plugins, args=(folder,))):
        assert own == [item for item in merged if item[2] // 2 == rank]
        assert shared == merged


@pytest.mark.ranks
def test_a_merge_is_cut_to_the_newest_of_each_cell(saved):
    folder, _ = saved
    cells = {}
    for block, timestep, position in Run(load=folder / "rank", capacity=400).store.items("a"):
        cells.setdefault((position, timestep // 500), []).append(block.tolist())
    cut = [block.tolist() for block, _, _ in Run(load=folder / "rank", capacity=8).store.items("a")]
    assert max(map(len, cells.values())) > 2
    assert cut == [block for cell in cells.values() for block in cell[-2:]]


@pytest.mark.ranks
def test_a_merge_that_would_outgrow_the_limit_is_refused(saved):
    context = with_plugins(**SETTINGS | {"capacity": 400, "memory_limit": 1000})
    context.stage.trainer["max_steps"] = 6
    context.plugins["gather_buffer"].open(context, dataclasses.replace(BLOCKS, per_step=4))
    with pytest.raises(harness.PipelineError, match=r"`memory_limit` is 1\.0 kB"):
        context.hook.harness_load_state(folder=saved[0] / "rank", groups=context.groups)


@pytest.mark.parametrize(
    ("before", "after"), [({}, {"storage": "int8"}), ({"storage": "int8"}, {}), ({}, {"by_position": False})]
)
def test_other_settings_convert_and_sort_into_new_cells(tmp_path, before, after):
    old = Run(**before)
    old.train(range(2))
    old.save(tmp_path)
    new = Run(load=tmp_path, buckets=7, capacity=400, **after).store
    for block, timestep, position in old.store.items("a"):
        match = next(theirs for theirs, at, _ in new.items("a") if at == timestep)
        torch.testing.assert_close(match, block, atol=0.03, rtol=0)
        assert new.inject("a", torch.zeros(3), timesteps=timestep, places=0, positions=position).any()


@pytest.mark.parametrize("storage", ["native", "int8"])
def test_a_narrower_dtype_loads_no_infinities(tmp_path, storage):
    old, block = Run(), torch.tensor([1e6, -1e6, 0])
    old.store.add({"a": block, "b": block}, timesteps=0, places=0, positions=0)
    old.save(tmp_path)
    new = Run(load=tmp_path, blocks=dataclasses.replace(BLOCKS, dtype=torch.float16), storage=storage)
    assert [block.tolist() for block, _, _ in new.store.items("a")] == [[65504, -65504, 0]]


@pytest.mark.parametrize("change", [{}, {"by_position": False}])
def test_an_empty_store_saves_and_loads(tmp_path, change):
    Run().save(tmp_path)
    assert Run(load=tmp_path, **change).store.stats()["entries"] == 0


@pytest.mark.ranks
def test_a_store_that_is_opened_in_the_first_step_is_loaded_then(saved):
    context = with_plugins(**SETTINGS)
    context.hook.harness_load_state(folder=saved[0] / "rank", groups=context.groups)
    store = context.plugins["gather_buffer"].open(context, BLOCKS)
    assert (store.step, store.stats()["fill"]) == (5, 1)


def test_saving_and_loading_make_no_second_copy(tmp_path):
    blocks = Blocks(names=("a",), shape=(1 << 18,), dtype=torch.float32, positions=4)
    run, loaded = Run(blocks=blocks, capacity=64), Run(blocks=blocks, capacity=64)
    run.store.add({"a": torch.ones(16, 1 << 18)}, timesteps=0, places=torch.arange(16), positions=0)
    step(run.store)
    tracemalloc.start()  # which sees NumPy and bytes, as the profiler sees torch
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        tracemalloc.clear_traces()
        run.save(tmp_path)
        loaded.context.hook.harness_load_state(folder=tmp_path, groups=loaded.context.groups)
        _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert loaded.store.stats()["bytes"] == 16 << 20
    assert peak + sum(max(0, event.self_cpu_memory_usage) for event in profile.events()) < 1 << 20


def raise_the_format(path):
    with safe_open(path, "np") as file:
        header = json.loads(file.metadata()["header"]) | {"format": 2}
    save_file(load_file(path), path, metadata={"header": json.dumps(header)})


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("rank-1.blocks", lambda path: path.write_bytes(path.read_bytes()[:-1]), "rank-1.blocks .*cut short"),
        ("rank-1.blocks", lambda path: path.unlink(), "rank-1.blocks cannot be read"),
        ("rank-1.safetensors", lambda path: path.write_bytes(b"?"), "rank-1.safetensors cannot be read"),
        ("rank-0.safetensors", raise_the_format, "newer version"),
    ],
)
def test_unreadable_files_are_named(saved, tmp_path, name, damage, message):
    folder = shutil.copytree(saved[0] / "rank", tmp_path / "copy")
    damage(folder / name)
    with pytest.raises(harness.PipelineError, match=message):
        Run(load=folder, capacity=400)


@pytest.mark.ranks
def test_blocks_of_another_shape_are_refused(saved):
    with pytest.raises(harness.PipelineError, match=r"has the shape \(3,\), but this run's has \(5,\).*--fresh"):
        Run(load=saved[0] / "rank", blocks=dataclasses.replace(BLOCKS, shape=(5,)))
