"""How long a checkpoint with a full gather buffer of 2 GB holds up training, against writing it while training waits.

A step waits 50 ms, as for a GPU, draws from both buffers and adds 3 real blocks to each. What counts is all the time
that steps lose from the checkpoint's start until it is whole. A rank has one thread, and the writer needs a core
beside it. Needs 4 GB of disk.
"""

import functools
import json
import operator
import tempfile
import threading
import time
from pathlib import Path

import torch
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

import harness
from harness_plugins.gather_buffer import Blocks, GatherBuffer
from tests.benchmarks.timing import Comparison, parser, report
from tests.plugins.gather_buffer.support import slab_pss

BLOCKS = Blocks(names=("latent", "noise"), shape=(8, 48, 44, 80), dtype=torch.bfloat16)
BUCKETS, PER_STEP = 10, 3
REPEATS, QUIET_STEPS = 3, 30


class EitherWay(GatherBuffer):
    waits = False

    @harness.hookimpl
    def harness_defer_state(self, folder):
        return None if self.waits else super().harness_defer_state(folder)


class Recycler(LightningModule):
    """Times some quiet steps, then those of a checkpoint, and so on. The two ways of saving take turns."""

    def __init__(self, out: Path, cpu_time: bool):
        super().__init__()
        self.out, self.weight = out, torch.nn.Parameter(torch.ones(()))
        self.clock = time.thread_time if cpu_time else time.perf_counter

    def on_train_start(self):
        torch.set_num_threads(1)
        self.context = context = harness.context(self.trainer)
        self.world, self.plugin = context.groups["world"], context.plugins["gather_buffer"]
        self.store = self.plugin.open(context, BLOCKS)
        self.errors = torch.randn(PER_STEP, *BLOCKS.shape, device=self.device).bfloat16()
        self.places = torch.arange(PER_STEP) + PER_STEP * self.world.rank
        while self.store.stats()["fill"] < 1:
            for _ in range(10):
                self.add(torch.rand(PER_STEP) * 1000)
                self.store.advance(self.store.step - 1)
        self.script = self.measure()

    def add(self, timesteps):
        self.store.add(dict.fromkeys(BLOCKS.names, self.errors), timesteps=timesteps, places=self.places)

    def training_step(self, _):
        timesteps = torch.rand(PER_STEP) * 1000
        for name in BLOCKS.names:
            self.store.inject(name, self.errors, timesteps=timesteps, places=self.places)
        time.sleep(0.05)
        self.add(timesteps)
        return self.weight.square()

    def on_train_batch_end(self, *_):
        next(self.script)

    def measure(self):
        """A generator that is taken one turn further at the end of each step."""
        lost, before = {False: [], True: []}, slab_pss()
        for waits in [False, True] * REPEATS:
            started = self.clock()
            for _ in range(QUIET_STEPS):
                yield
                self.is_saving()  # so that these steps do all that the others do
            quiet = (self.clock() - started) / QUIET_STEPS
            self.trainer.checkpointer._is_due = functools.partial(operator.eq, self.global_step)
            self.plugin.waits, started, steps = waits, self.clock(), 0
            while steps == 0 or self.is_saving():
                steps += 1
                yield
            lost[waits].append(self.clock() - started - steps * quiet)
        memory = [sum(self.world.all_gather_object(each)) for each in (before, slab_pss())]
        if self.global_rank == 0:
            self.out.write_text(json.dumps([lost[False], lost[True], *memory]))
        self.trainer.should_stop = True
        yield

    def is_saving(self):
        return any(self.world.all_gather_object("harness-checkpoint" in [each.name for each in threading.enumerate()]))

    def train_dataloader(self):
        return DataLoader(range(1_000_000))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def bench(options, devices, share):
    gigabytes = options.gigabytes
    capacity = round(gigabytes * 1e9 / (len(BLOCKS.names) * BUCKETS * BLOCKS.numel * BLOCKS.dtype.itemsize))
    plugin = EitherWay(buckets=BUCKETS, capacity=capacity, warmup_steps=0, share=share)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "times.json"
        trainer = {"accelerator": options.device, "devices": devices, "max_epochs": 1, "enable_progress_bar": False}
        trainer["log_every_n_steps"] = 100_000  # the buffer's statistics would make every 50th step a long one
        model = {"_target_": Recycler, "out": str(out), "cpu_time": options.cpu_time}
        sections = {"model": model, "trainer": trainer, "checkpoint": {"keep": 1}}
        harness.run({"output_dir": f"{scratch}/run", **sections}, plugins={"gather_buffer": plugin})
        ours, peer, before, after = json.loads(out.read_text())
    result = Comparison(ours, peer).inverse()
    report(f"checkpoint of a {gigabytes:g} GB buffer, by {share}: times as long", result, 0.1, result.speedup <= 0.1)
    report("  the store's memory, before and after", f"{before / 1e6:.0f} and {after / 1e6:.0f} MB")


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--gigabytes", type=float, default=2)
    arguments.add_argument("--cpu-time", action="store_true", help="count training's CPU time, on a busy machine")
    options = arguments.parse_args()
    bench(options, 1, "rank")
    bench(options, 2, "node")


if __name__ == "__main__":
    main()
