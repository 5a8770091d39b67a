"""One rank's store: what goes in, what comes out, and what is refused."""

import gc
import logging
import math
import os

import pytest
import torch

import harness
from harness_plugins.gather_buffer import Blocks
from harness_plugins.gather_buffer.products import dot_product
from tests.plugins.gather_buffer.support import BLOCKS, open_store, slab_pss, step, values

PAIR = Blocks(names=("a",), shape=(2,), dtype=torch.float32, positions=3)
LARGE = (3, 50_001)  # handled one by one, in several chunks


def add(store, numbers, **labels):
    """Add blocks that are filled with `numbers`, and step."""
    numbers = torch.as_tensor(numbers, dtype=torch.float32)
    labels = {"timesteps": 0, "places": torch.arange(len(numbers))} | labels
    store.add({"a": numbers[..., None].expand(*numbers.shape, 2)}, **labels)
    step(store)


def draw(store, count, **labels):
    return store.inject("a", torch.zeros(count, 2), **{"timesteps": 0, "places": torch.arange(count)} | labels)[:, 0]


def assert_uniform(drawn, expected):
    counts = torch.stack([(drawn == value).sum() for value in expected])
    assert counts.sum() == len(drawn)
    mean, freedom = len(drawn) / len(expected), len(expected) - 1
    assert ((counts - mean) ** 2 / mean).sum() < freedom + 4 * math.sqrt(2 * freedom)


def test_entries_can_be_drawn_only_once_the_optimizer_has_stepped():
    store = open_store(PAIR, capacity=1)
    add(store, [1])
    for _ in range(3):
        store.add({"a": torch.full((1, 2), 2.0)}, timesteps=0, places=0)
        store.advance(store.step)
        assert draw(store, 1) == 1
    step(store)
    assert draw(store, 1) == 2


def test_add_copies_and_detaches():
    store, block = open_store(PAIR), torch.ones(1, 2, requires_grad=True) * 1
    store.add({"a": block}, timesteps=0, places=0)
    block.zero_()
    step(store)
    assert draw(store, 1) == 1


def test_buckets_divide_the_timesteps_evenly_and_an_empty_one_adds_nothing():
    store = open_store(PAIR, buckets=4)
    add(store, [1, 2, 4], timesteps=[249.9, 250, 1000])
    assert draw(store, 6, timesteps=[0, 249, 250, 499, 500, 750]).tolist() == [1, 1, 2, 2, 0, 4]


def test_by_position_a_draw_matches_the_position():
    store = open_store(PAIR, by_position=True)
    add(store, [[1, 2]], positions=[0, 2], timesteps=500)
    assert draw(store, 3, positions=[0, 1, 2], timesteps=500).tolist() == [1, 0, 2]
    assert draw(store, 3, positions=[0, 1, 2], timesteps=None).tolist() == [1, 0, 2]
    assert [item[1:] for item in store.items("a")] == [(500, 0), (500, 2)]


@pytest.mark.parametrize(("capacity", "each"), [(7, 2), (2, 1)])
def test_capacity_is_divided_among_the_positions(capacity, each):
    store = open_store(PAIR, by_position=True, capacity=capacity, buckets=1)
    add(store, torch.ones(5, 3), positions=[0, 1, 2])
    assert [position for _, _, position in store.items("a")] == sorted([0, 1, 2] * each)
    assert store.stats()["fill"] == 1


def test_draws_are_uniform_over_places_positions_steps_and_keys():
    store = open_store(PAIR)
    add(store, range(1, 21))
    assert_uniform(draw(store, 4000), range(1, 21))
    assert_uniform(draw(store, 4000, places=0, positions=torch.arange(4000)), range(1, 21))
    assert_uniform(torch.cat([step(store) or draw(store, 1) for _ in range(600)]), range(1, 21))
    assert_uniform((draw(store, 4000) - draw(store, 4000, key="context")) % 20, range(20))


def test_draws_over_all_timesteps_are_uniform_over_entries_not_buckets():
    store = open_store(PAIR)
    add(store, range(1, 11), timesteps=[30] * 7 + [500, 500, 990])
    assert_uniform(draw(store, 4000, timesteps=None), range(1, 11))


def test_a_draw_does_not_depend_on_the_rest_of_the_batch():
    store = open_store(PAIR)
    add(store, range(1, 50))
    assert torch.equal(draw(store, 8, jitter=0.3)[5:], draw(store, 3, places=[5, 6, 7], jitter=0.3))


def test_scale_and_jitter():
    store = open_store(PAIR)
    add(store, [1])
    assert draw(store, 2, scale=[2, -1]).tolist() == [2, -1]
    assert_uniform(((draw(store, 4000, scale=2, jitter=0.3) - 1.4) / 1.2 * 10).floor(), range(10))


@pytest.mark.parametrize("shape", [(2,), LARGE])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("where", [[True, True], [False, True], [False, False]])
def test_inject_adds_to_a_copy_in_the_callers_dtype(shape, grad, where):
    store = open_store(Blocks(names=("a", "b"), shape=shape, dtype=torch.bfloat16), capacity=1)
    error, blocks = torch.randn(shape), torch.randn(2, *shape, requires_grad=grad)
    store.add({"a": -error, "b": error}, timesteps=0, places=0)
    step(store)
    before = blocks.detach().clone()
    result = store.inject("b", blocks, timesteps=0, places=[0, 1], where=where, scale=[3, 0.5])
    expected = [x + on * scale * error.bfloat16().float() for x, on, scale in zip(before, where, [3, 0.5], strict=True)]
    torch.testing.assert_close(result, torch.stack(expected))
    assert torch.equal(blocks, before)
    assert result.data_ptr() != blocks.data_ptr()
    if grad:
        assert torch.autograd.grad(result.sum(), blocks)[0].eq(1).all()


@pytest.mark.parametrize("shape", [(), (5, 3), LARGE])
@pytest.mark.parametrize("storage", ["native", "int8"])
def test_strided_float16_blocks_under_autocast(shape, storage):
    store = open_store(Blocks(names=("a",), shape=shape, dtype=torch.float16), capacity=1, storage=storage)
    blocks = torch.rand(*shape, 2, dtype=torch.float16).movedim(-1, 0)
    with torch.autocast("cpu", torch.bfloat16):
        store.add({"a": blocks}, timesteps=torch.zeros(2, dtype=torch.bfloat16), places=[0, 1])
        step(store)
        result = store.inject("a", blocks, timesteps=0, places=[0, 1], where=[True, False])
    torch.testing.assert_close(result, torch.stack([blocks[0] + blocks[1], blocks[1]]), atol=0.01, rtol=0)


def test_labels_with_one_axis_run_along_the_samples_and_positions_along_the_blocks():
    entries = open_store(PAIR, by_position=True).add(
        {"a": torch.arange(9.0).view(3, 3, 1).expand(3, 3, 2)},
        timesteps=torch.tensor([10, 20, 30]),
        places=torch.tensor([4, 5, 6]),
        positions=torch.arange(3),
        keep=torch.tensor([False, True, False]),
    )
    assert [(block[0], *rest) for block, *rest in entries.items("a")] == [(3, 20, 0), (4, 20, 1), (5, 20, 2)]
    assert entries.places.tolist() == [5, 5, 5]


@pytest.mark.parametrize(("held", "expected"), [(None, [0, 1, 2, 3]), (range(2, 4), [2, 3])])
def test_the_second_axis_runs_over_the_held_positions_by_default(held, expected):
    store = open_store(BLOCKS, held=held, by_position=True)
    blocks = torch.tensor(expected, dtype=torch.float32)[None, :, None].expand(1, -1, 3)
    store.add({"a": blocks, "b": blocks}, timesteps=0, places=0)
    step(store)
    assert [position for _, _, position in store.items("a")] == expected
    assert torch.equal(store.inject("a", torch.zeros_like(blocks), timesteps=0, places=0), blocks)
    with pytest.raises(ValueError, match="pass `positions`"):
        store.inject("a", torch.zeros(1, 3), timesteps=0, places=0)


def test_chance_stays_what_published_results_were_made_with():
    store = open_store(PAIR, capacity=5)
    add(store, range(1, 13))
    assert values(store) == [6, 8, 9, 11, 12]
    assert draw(store, 4, positions=[0, 1, 2, 1], jitter=0.3).tolist() == pytest.approx(
        [6.3448, 13.9909, 13.8235, 13.6609], abs=1e-4
    )


def test_nothing_kept_and_nothing_given():
    store = open_store(PAIR)
    add(store, [1, 2], keep=False, timesteps=math.nan)
    add(store, [])
    assert store.stats() == {"entries": 0, "fill": 0, "bytes": 0, "non_finite": 0, "a_rms": 0}
    assert draw(store, 0).shape == (0,)
    assert len(store.add({"a": torch.ones(0, 3, 2)}, timesteps=torch.ones(0, 3), places=torch.ones(0, 1))) == 0


def test_fifo_keeps_the_newest_by_step_and_place_not_by_arrival():
    store = open_store(PAIR, capacity=3, replacement="fifo")
    add(store, [1, 2])
    store.add({"a": torch.full((1, 2), 6.0)}, timesteps=0, places=3)
    add(store, [5, 3, 4], places=[2, 0, 1])
    assert values(store) == [4, 5, 6]


def test_random_replacement_is_uniform():
    store, victims = open_store(PAIR, capacity=8), []
    add(store, range(8))
    for number in range(8, 600):
        before = values(store)
        add(store, [number])
        (gone,) = set(before) - set(values(store))
        victims.append(before.index(gone))
    assert_uniform(torch.tensor(victims), range(8))


@pytest.mark.parametrize(
    ("shape", "dtype", "offset"),
    [
        ((64,), torch.bfloat16, 0),
        (LARGE, torch.bfloat16, 0),
        (LARGE, torch.bfloat16, 30),  # the quick pass cannot tell these apart
        (LARGE, torch.float16, 30),  # the products are beyond this dtype's range
        (LARGE, torch.float32, 0),
        ((70_001,), torch.bfloat16, 0),
    ],
)
def test_nearest_replaces_the_true_nearest_in_each_buffer(shape, dtype, offset):
    store = open_store(Blocks(names=("a", "b"), shape=shape, dtype=dtype), capacity=5, replacement="nearest")
    expected, generator = {"a": [], "b": []}, torch.Generator().manual_seed(0)
    for _ in range(7):
        blocks = {name: (torch.randn(2, *shape, generator=generator) + offset).to(dtype) for name in expected}
        store.add(blocks, timesteps=0, places=[0, 1])
        step(store)
        for name, held in expected.items():
            for block in blocks[name]:
                if len(held) == 5:
                    del held[torch.stack([(other.double() - block.double()).norm() for other in held]).argmin()]
                held.append(block)
    for name, held in expected.items():
        assert torch.equal(torch.stack([block for block, _, _ in store.items(name)]), torch.stack(held))


@pytest.mark.compat
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("size", [1 << 16, 70_001, 1_351_680])
def test_products_of_blocks_are_as_good_as_float32(size, dtype):
    first, second = torch.randn(2, size, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert dot_product(first, second) == pytest.approx(float(first.double() @ second.double()), abs=5e-3)
    assert dot_product(first, first) == pytest.approx(float(first.double().square().sum()), rel=1e-5)


@pytest.mark.filterwarnings("error")
def test_nearest_copes_with_products_that_overflow():
    store = open_store(Blocks(names=("a",), shape=LARGE, dtype=torch.bfloat16), capacity=2, replacement="nearest")
    for value in (-(2.0**60), 2.0**60, 2.0**60):
        store.add({"a": torch.full(LARGE, value)}, timesteps=0, places=0)
        step(store)
    assert values(store) == [-(2.0**60), 2.0**60]


@pytest.mark.parametrize("shape", [(4,), LARGE])
@pytest.mark.parametrize(
    ("dtype", "storage"),
    [(torch.bfloat16, "native"), (torch.float16, "native"), (torch.float64, "native"), (torch.float32, "int8")],
)
def test_non_finite_entries_are_counted_logged_and_left_out_of_all_buffers(shape, dtype, storage, caplog):
    store = open_store(Blocks(names=("a", "b"), shape=shape, dtype=dtype), capacity=6, storage=storage)
    blocks = {name: torch.ones(6, *shape, dtype=dtype) for name in "ab"}
    largest = torch.finfo(dtype).max
    blocks["a"].flatten(1)[:, -1] = torch.tensor([math.nan, math.inf, 1, 1, largest, 1], dtype=dtype)
    blocks["b"].flatten(1)[:, -1] = torch.tensor([1, 1, -math.inf, -math.nan, 1, -largest], dtype=dtype)
    with caplog.at_level(logging.WARNING):
        store.add(blocks, timesteps=torch.arange(6), places=torch.arange(6))
        step(store)
    assert [[timestep for _, timestep, _ in store.items(name)] for name in "ab"] == [[4, 5], [4, 5]]
    assert store.stats()["non_finite"] == 4
    assert "4 non-finite entries" in caplog.text


@pytest.mark.parametrize("shape", [(3, 16, 16), LARGE])
def test_int8_is_exact_to_half_a_step_of_each_channel(shape):
    store = open_store(Blocks(names=("a",), shape=shape, dtype=torch.float32), capacity=1, storage="int8")
    block = torch.randn(shape).flatten(1) * torch.tensor([[1e-3], [0], [100]])
    store.add({"a": block.view(shape)}, timesteps=0, places=0)
    step(store)
    drawn = store.inject("a", torch.zeros(shape), timesteps=0, places=0).flatten(1)
    assert ((drawn - block).abs() <= block.abs().amax(1, keepdim=True) / 253).all()
    assert store.stats()["bytes"] == block.numel() + 3 * 4


def test_stats():
    store = open_store(PAIR, buckets=2, capacity=4)
    add(store, [1, 7])
    assert store.stats() == {"entries": 2, "fill": 0.25, "bytes": 16, "non_finite": 0, "a_rms": pytest.approx(5)}


def test_memory_is_committed_as_slots_fill_and_replacing_takes_no_more():
    blocks, block = Blocks(names=("a",), shape=(1 << 18,), dtype=torch.float32), torch.ones(1 << 18)
    gc.collect()
    before, store = slab_pss(), open_store(blocks, buckets=20, capacity=30)
    for _ in range(100):
        store.add({"a": block}, timesteps=0, places=0)
        step(store)
    assert 31 << 20 <= slab_pss() - before <= 35 << 20


def test_a_forked_loader_worker_keeps_no_copy_of_the_store():
    store = open_store(PAIR)
    add(store, [1])
    if (child := os.fork()) == 0:
        os._exit(int(values(store)[0]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


@pytest.mark.parametrize(
    ("blocks", "labels", "message"),
    [
        ({"a": torch.ones(2, 3)}, {}, r"buffer 'a' holds blocks of the shape \(2,\), but got .* \(2, 3\)"),
        ({"b": torch.ones(2, 2)}, {}, "no buffer 'b'"),
        ({}, {}, r"one block for each of \('a',\)"),
        ({"a": torch.ones(2, 2)}, {"timesteps": [0, 1001]}, "timesteps from 0 to 1000, but got some from 0 to 1001"),
        ({"a": torch.ones(2, 2)}, {"timesteps": math.nan}, "timesteps from 0 to 1000"),
        ({"a": torch.ones(2, 2)}, {"keep": [True] * 3}, r"`keep` has the shape \(3,\), but the blocks come as \(2,\)"),
        ({"a": torch.ones(2, 2)}, {"positions": [0, 2]}, r"for the positions \[0, 1\], but used \[2\]"),
    ],
)
def test_bad_entries_are_refused_by_name(blocks, labels, message):
    with pytest.raises(ValueError, match=message):
        open_store(PAIR, held=[0, 1], by_position=True).add(
            blocks, **{"timesteps": 0, "places": 0, "positions": 0} | labels
        )


def test_an_unknown_buffer_is_refused_by_name():
    with pytest.raises(ValueError, match="no buffer 'b'"):
        list(open_store(PAIR).items("b"))
    with pytest.raises(ValueError, match="no buffer 'b'"):
        open_store(PAIR).inject("b", torch.ones(2), timesteps=0, places=0)


def test_a_draw_is_never_moved_to_another_cell():
    store = open_store(PAIR, held=[0, 1], by_position=True)
    with pytest.raises(ValueError, match=r"but used \[2\]"):
        draw(store, 1, positions=2)
    with pytest.raises(ValueError, match="timesteps from 0 to 1000"):
        draw(store, 1, timesteps=-1, positions=0)


@pytest.mark.parametrize("change", [{"names": "ab"}, {"names": ("a", "a")}, {"dtype": torch.int8}, {"shape": (0,)}])
def test_bad_descriptions_are_refused(change):
    with pytest.raises(harness.PipelineError):
        Blocks(**{"names": ("a",), "shape": (2,), "dtype": torch.float32} | change)


@pytest.mark.gpu
@pytest.mark.parametrize("storage", ["native", "int8"])
def test_cuda_gives_what_the_cpu_gives(storage):
    def run(device):
        store = open_store(Blocks(names=("a",), shape=LARGE, dtype=torch.float32), capacity=3, storage=storage)
        generator, results = torch.Generator().manual_seed(0), []
        for _ in range(6):
            for places in ([0, 1], [2, 3]):
                blocks = torch.randn(2, *LARGE, generator=generator).to(device)
                results.append(store.inject("a", blocks, timesteps=0, places=places, where=[True, False], jitter=0.3))
                store.add({"a": blocks}, timesteps=0, places=places)
                blocks.fill_(math.nan)
            step(store)
        return torch.stack(results).cpu()

    torch.testing.assert_close(run("cuda"), run("cpu"))
