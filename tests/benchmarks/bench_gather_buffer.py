"""The gather buffer against a plain one. Ratios are medians with their quartiles. Needs about 4 GB."""

import functools
import itertools
import os
import random
import subprocess
import sys
import time

import numpy as np
import torch
import torch.distributed as dist

import harness.testing
from harness_plugins.gather_buffer import Blocks
from harness_plugins.gather_buffer.injection import add_draws
from harness_plugins.gather_buffer.slab import NativeSlab
from harness_plugins.gather_buffer.staging import Staging
from tests.benchmarks.timing import compare, parser, report
from tests.plugins.gather_buffer.support import collectives_in, fill_and_measure, open_store, plan

NAMES = ("latent", "noise")
SMALL, REAL = (8, 16, 8, 8), (8, 48, 44, 80)
AVX2_ONLY = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}


class PlainBuffer:
    """A list of tensors for each bucket; one add and one draw at a time."""

    def __init__(self, buckets, capacity, victim=None):
        self.buckets = [[] for _ in range(buckets)]
        self.capacity = capacity
        self.victim = victim or (lambda bucket, _: random.randrange(len(bucket)))

    def bucket(self, timestep):
        return self.buckets[min(int(timestep.item() * len(self.buckets) / 1000), len(self.buckets) - 1)]

    def add(self, blocks, timesteps, check_finite=False):
        for block, timestep in zip(blocks.flatten(0, 1), timesteps.flatten(), strict=True):
            bucket, copy = self.bucket(timestep), block.detach().to("cpu", copy=True)
            if check_finite and not copy.isfinite().all():
                continue
            if len(bucket) < self.capacity:
                bucket.append(copy)
            else:
                bucket[self.victim(bucket, copy)] = copy

    def inject(self, blocks, timesteps):
        result = blocks.clone()
        for sample, position in itertools.product(*map(range, timesteps.shape)):
            if bucket := self.bucket(timesteps[sample, position]):
                result[sample, position] += random.choice(bucket).to(blocks.device) * random.uniform(0.7, 1.3)
        return result


def nearest_in_bfloat16(bucket, block):
    return int((torch.stack(bucket) - block).flatten(1).norm(dim=1).argmin())


def nearest_in_float32(bucket, block):
    block = block.float()
    return int(torch.stack([(other.float() - block).norm() for other in bucket]).argmin())


class Steps:
    """Training steps on full buffers: two injections, then both buffers added to."""

    def __init__(self, shape, batch, positions, buckets, capacity, device):
        self.blocks = {name: torch.randn(batch, positions, *shape, device=device).bfloat16() for name in NAMES}
        self.timesteps = itertools.cycle(torch.rand(1000, batch, positions) * 1000)
        self.labels = {"places": torch.arange(batch), "positions": torch.arange(positions)}
        blocks = Blocks(names=NAMES, shape=shape, dtype=torch.bfloat16, positions=positions)
        self.store = open_store(blocks, buckets=buckets, capacity=capacity)
        self.plain = {name: PlainBuffer(buckets, capacity) for name in NAMES}
        while self.store.stats()["fill"] < 1:
            for _ in range(50):
                timesteps = next(self.timesteps)
                self.add(timesteps)
                for name in NAMES:
                    self.plain[name].add(self.blocks[name], timesteps)

    def add(self, timesteps):
        self.store.add(self.blocks, timesteps=timesteps, **self.labels)
        self.store.advance(self.store.step + 1)

    def ours(self):
        timesteps = next(self.timesteps)
        for name in NAMES:
            self.store.inject(name, self.blocks[name], timesteps=timesteps, jitter=0.3, **self.labels)
        self.add(timesteps)

    def baseline(self, check_finite=False):
        timesteps = next(self.timesteps)
        for name in NAMES:
            self.plain[name].inject(self.blocks[name], timesteps)
        for name in NAMES:
            self.plain[name].add(self.blocks[name], timesteps, check_finite)

    def memcpy(self):
        """Copies of as many blocks, out of the plain buffers' tensors and into them."""
        for name in NAMES:
            buckets, blocks = self.plain[name].buckets, self.blocks[name].flatten(0, 1)
            for target in torch.empty_like(blocks):
                target.copy_(random.choice(random.choice(buckets)))
            for source in blocks:
                random.choice(random.choice(buckets)).copy_(source)


def bare_step(steps, slots):
    """A step's passes over memory without its bookkeeping: for each block a multiply-add, a check and a copy."""
    slab = NativeSlab(steps.store.blocks, slots, None)
    buffers = [blocks.flatten(0, 1).flatten(1).cpu() for blocks in steps.blocks.values()]
    for slot in range(slots):
        slab.write([slot], buffers[0][:1])

    draws = itertools.cycle([random.sample(range(slots), len(buffers[0])) for _ in range(1000)])
    factors = np.full(len(buffers[0]), 1.1)

    def step():
        for rows in buffers:
            add_draws(rows, next(draws), factors, slab, Staging())
        for rows in buffers:
            slab.write(next(draws), rows)

    return step


def against_baseline(size, steps, target, timing):
    result = compare(steps.ours, steps.baseline, **timing)
    report(f"step, {size} blocks: times as fast", result, target, target and result.speedup >= target)
    checking = functools.partial(steps.baseline, check_finite=True)
    report("  if the baseline leaves out non-finite blocks too", compare(steps.ours, checking, **timing))


def bench_small(timing, buckets=50, capacity=500):
    steps, timing = Steps(SMALL, 4, 12, buckets, capacity, timing["device"]), timing | {"calls": 20, "repeats": 41}
    against_baseline("small", steps, 5, timing)
    bare = bare_step(steps, len(NAMES) * buckets * capacity)
    report("  bound: the same without any bookkeeping", compare(bare, steps.baseline, **timing))


def bench_real(timing, buckets=10, capacity=8):
    steps, timing = Steps(REAL, 1, 3, buckets, capacity, timing["device"]), timing | {"calls": 5, "repeats": 41}
    bare = bare_step(steps, len(NAMES) * buckets * capacity)
    against_baseline("real", steps, None, timing)
    report("  bound: the same without any bookkeeping", compare(bare, steps.baseline, **timing))
    result = compare(steps.ours, steps.memcpy, **timing).inverse()
    report("step, real blocks: times as long as memcpy", result)
    report("  bound: the same without any bookkeeping", compare(bare, steps.memcpy, **timing).inverse())


def bench_nearest(timing, capacity=32):
    blocks = [torch.randn(REAL).bfloat16() for _ in range(capacity + 24)]
    labels = {"timesteps": torch.zeros(1, 1), "places": 0}

    def add(store, block):
        store.add({"latent": block[None, None].to(timing["device"])}, **labels)
        store.advance(store.step + 1)

    def filled():
        described = Blocks(names=("latent",), shape=REAL, dtype=torch.bfloat16)
        store = open_store(described, buckets=1, capacity=capacity, replacement="nearest")
        for block in blocks[:capacity]:
            add(store, block)
        return store

    def against(victim):
        store, plain = filled(), PlainBuffer(1, capacity, victim)
        plain.add(torch.stack(blocks[:capacity])[None], torch.zeros(capacity))
        for_ours, for_plain = iter(blocks[capacity:]), iter(blocks[capacity:])
        return compare(
            lambda: add(store, next(for_ours)),
            lambda: plain.add(next(for_plain)[None, None].to(timing["device"]), labels["timesteps"]),
            **timing,
        )

    name = f"nearest, {torch.backends.cpu.get_cpu_capability()}"
    result = against(nearest_in_bfloat16)
    report(f"{name}: times as fast as a stack in bfloat16", result, 2.5, result.speedup >= 2.5)
    result = against(nearest_in_float32).inverse()
    report(f"{name}: times as long as a loop in float32", result, 0.4, result.speedup <= 0.4)

    store, held, ours, plain = filled(), blocks[:capacity], 0, 0
    for block in blocks[capacity:]:
        truth = int(torch.stack([(other.double() - block.double()).norm() for other in held]).argmin())
        plain += nearest_in_bfloat16(held, block) == truth
        add(store, block)
        expected, held = [*held[:truth], *held[truth + 1 :], block], [item[0] for item in store.items("latent")]
        ours += all(map(torch.equal, held, expected))
    trials = len(blocks) - capacity
    report(f"{name}: true picks", f"{ours} of {trials}; the stack in bfloat16: {plain}", "all", ours == trials)

    if torch.backends.cpu.get_cpu_capability() == "AVX512":  # torch and oneDNN choose their kernels once a process
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--only", "nearest"]
        subprocess.run(command, env=os.environ | AVX2_ONLY, check=True)


def gather_on_rank(context):
    world, errors = context.groups["world"], {name: torch.randn(4, 12, *SMALL).bfloat16() for name in NAMES}
    blocks = Blocks(names=NAMES, shape=SMALL, dtype=torch.bfloat16, positions=12)
    store = context.plugins["gather_buffer"].open(context, blocks)
    plain, timesteps = {name: PlainBuffer(10, 50) for name in NAMES}, torch.rand(4, 12) * 1000

    def ours():
        store.add(errors, timesteps=timesteps, places=torch.arange(4) + 4 * world.rank, positions=torch.arange(12))
        store.advance(store.step + 1)

    def baseline():
        for name in NAMES:
            gathered = [[torch.empty_like(part) for _ in world.ranks] for part in (errors[name], timesteps)]
            for parts, own in zip(gathered, (errors[name], timesteps), strict=True):
                dist.all_gather(parts, own, group=world.process_group)
            for theirs in zip(*gathered, strict=True):
                plain[name].add(*theirs)

    return compare(ours, baseline, calls=3), collectives_in(ours), collectives_in(baseline)


def bench_gather():
    settings = {"buckets": 10, "capacity": 50, "warmup_steps": 1000}
    result, ours, plain = harness.testing.run_ranks(gather_on_rank, 2, plugins={"gather_buffer": settings})[0]
    counts = "{} and {}; the baseline: {} and {}".format(*ours, *plain)
    report("warm-up step: collectives and `.item()` calls", counts, "2 collectives", ours[0] <= 2)
    report("warm-up add, small blocks, 2 gloo ranks: times as fast", result)


def bench_memory():
    real = Blocks(names=NAMES, shape=REAL, dtype=torch.bfloat16, positions=12, per_step=24)
    line = plan(real, devices=8, sp=4, share="node", storage="int8")[1]
    report("plan, 8 ranks, real blocks, node, int8", line, "70 GB", float(line.split(", ")[1].split()[0]) <= 70)
    small = Blocks(names=NAMES, shape=(8, 16, 32, 32), dtype=torch.bfloat16, per_step=20)
    for settings in ({"share": "rank"}, {"share": "node"}, {"share": "node", "storage": "int8"}):
        settings |= {"buckets": 10, "capacity": 50, "warmup_steps": 1000}
        sizes = harness.testing.run_ranks(fill_and_measure, 2, plugins={"gather_buffer": settings}, args=(small, 60))
        label = f"PSS of 2 full ranks, {settings['share']}, {settings.get('storage', 'native')}"
        report(label, f"{sum(sizes) / 1e6:.1f} MB; plan: {plan(small, devices=2, **settings)[1].split(', ')[1]}")


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", choices=["small", "real", "nearest", "gather", "memory"])
    arguments.add_argument("--cpu-time", action="store_true", help="count this thread's CPU time, on a busy machine")
    options = arguments.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    timing = {"device": options.device, "clock": time.thread_time if options.cpu_time else time.perf_counter}
    parts = {  # ranks are forked, so they go first, while this process is small
        "memory": bench_memory,
        "gather": bench_gather,
        "small": lambda: bench_small(timing),
        "real": lambda: bench_real(timing),
        "nearest": lambda: bench_nearest(timing),
    }
    for name, part in parts.items():
        if options.only in (None, name):
            part()


if __name__ == "__main__":
    main()
