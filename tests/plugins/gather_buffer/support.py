"""Stores and plans without a Trainer, and ways to watch them. The benchmark uses these too."""

import itertools
import math
import re
from pathlib import Path

import torch

import harness
from harness.manager import Hooks, lay_out
from harness_plugins.gather_buffer import Blocks, GatherBuffer
from harness_plugins.mesh import Mesh

BLOCKS = Blocks(names=("a", "b"), shape=(3,), dtype=torch.float32, positions=4)
GROUPS = ("world", "node", "dp", "sp", "gather_buffer")


def stage(**trainer):
    return harness.Stage("fit", "fit", seed=0, plugins={}, model=harness.Target(object, {}), data=None, trainer=trainer)


def with_plugins(context=None, others=None, **settings):
    """A context with a new `GatherBuffer`, on the groups of `context` or on one rank without torch.distributed."""
    groups = context.groups if context else dict.fromkeys(GROUPS, harness.Group([0], 0))
    plugins = {"gather_buffer": GatherBuffer(**settings), **(others or {})}
    return harness.Context(stage(), Path(), groups, plugins, Hooks(plugins))


def open_store(blocks, context=None, held=None, others=None, **settings):
    context = with_plugins(context, others, **settings)
    return context.plugins["gather_buffer"].open(context, blocks, held=held)


def plan(blocks, devices=1, num_nodes=1, sp=1, steps=-1, **settings):
    plugins = {"mesh": Mesh(sp=sp), "gather_buffer": GatherBuffer(**settings)}
    layout = lay_out(harness.Layout.uniform(devices, num_nodes), Hooks(plugins))
    return plugins["gather_buffer"].plan(stage(max_steps=steps), layout, plugins, blocks)


def step(store):
    store.advance(store.step + 1)


def values(store, name="a"):
    """The first element of each block."""
    return [block.flatten()[0].item() for block, _, _ in store.items(name)]


def slab_pss():
    """This process's share of the memory in mappings of a GiB or more: the stores, without the allocator's noise."""
    mappings = re.findall(r"^Size: +(\d+).*?^Pss: +(\d+)", Path("/proc/self/smaps").read_text(), re.M | re.S)
    return 1024 * sum(int(pss) for size, pss in mappings if int(size) >= 1 << 20)


def fill_and_measure(context, blocks, steps):
    """This rank's share of the store's memory after `steps` steps with timesteps that cycle through the buckets."""
    world, plugin = context.groups["world"], context.plugins["gather_buffer"]
    count = blocks.per_step // world.size
    errors = {name: torch.ones(count, *blocks.shape, dtype=blocks.dtype) for name in blocks.names}
    places = torch.arange(count) + world.rank * count
    world.barrier()
    before = slab_pss()
    store = plugin.open(context, blocks)
    for index in range(steps):
        buckets = (places + index * blocks.per_step) % plugin.settings.buckets
        store.add(errors, timesteps=(buckets + 0.5) * 1000 / plugin.settings.buckets, places=places)
        step(store)
    world.barrier()
    grown = slab_pss() - before
    world.barrier()
    return grown


def collectives_in(function):
    """How many collectives gloo runs during `function`, and how many times a tensor is turned into a number."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    names = [event.name for event in profile.events()]
    return sum(name.startswith("c10d::") for name in names), names.count("aten::item")


def contents(store):
    return [(block.tolist(), *labels) for name in store.blocks.names for block, *labels in store.items(name)]


def own_positions(context):
    sp = context.groups["sp"] if context else harness.Group([0], 0)
    return torch.arange(4).chunk(sp.size)[sp.rank].tolist()


def train(store, context, steps, micro_batches=1, device="cpu"):
    """Run this rank's part of global batches of 4 samples x 4 `BLOCKS`. Returns the draws by step, place and position.

    Errors depend on the draws, as a model's would. Some are not kept, and one sample's are not finite.
    """
    dp = context.groups["dp"] if context else harness.Group([0], 0)
    positions, draws = own_positions(context), {}
    for index in steps:
        store.advance(index)
        generator = torch.Generator().manual_seed(index)
        clean, timesteps = torch.randn(4, 4, 3, generator=generator), torch.rand(4, 4, generator=generator) * 1000
        keep = torch.rand(4, 4, generator=generator) < 0.8
        for places in torch.arange(4).chunk(micro_batches * dp.size)[dp.rank :: dp.size]:
            own = (places[:, None], torch.tensor(positions))
            labels = {"places": places, "positions": positions}
            a = store.inject("a", clean[own].to(device), timesteps=timesteps[own], jitter=0.3, **labels)
            b = store.inject("b", clean[own].to(device), timesteps=None, **labels)
            drawn = (torch.cat([a, b], 2).cpu() - clean[own].repeat(1, 1, 2)).flatten(0, 1).tolist()
            draws.update(zip(itertools.product([index], places.tolist(), positions), drawn, strict=True))
            b[(places == 1) & (index == 2)] = math.inf
            store.add({"a": a, "b": b}, timesteps=timesteps[own], keep=keep[own], **labels)
    step(store)
    return draws
