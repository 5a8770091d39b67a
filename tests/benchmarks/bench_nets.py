"""What `guard.non_finite` and `guard.replicas` cost a step of 50 ms on two ranks."""

import json
import statistics
import tempfile
import time
from functools import wraps
from pathlib import Path

import torch
from lightning.pytorch import LightningModule
from torch import nn

from harness.training import replicas
from harness.training.non_finite import NonFinite
from tests.benchmarks.timing import parser, report
from tests.support import harness_cli, pipeline, target

STEPS, STEP = 120, 0.05
MODELS = {"66,000 weights in 4 tensors": (256, 1), "1.6 million in 96": (256, 24)}
CALLED_EACH_STEP = ("before_forward", "note_loss", "note_gradient", "_submit", "suspects")


class Timed(LightningModule):
    """Adds up the CPU time that each step spends in the checks. A difference of whole steps would drown in noise."""

    def __init__(self, out: str, width: int, layers: int):
        super().__init__()
        self.out, self.spent = out, []
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(128, width), nn.GELU(), nn.Linear(width, 128)) for _ in range(layers)
        )

    def setup(self, stage):
        for name in CALLED_EACH_STEP:
            setattr(NonFinite, name, self.timed(getattr(NonFinite, name)))

    def timed(self, method):
        @wraps(method)
        def call(*args, **kwargs):
            started = time.thread_time()
            result = method(*args, **kwargs)
            self.spent[-1:] = [each + time.thread_time() - started for each in self.spent[-1:]]
            return result

        return call

    def on_train_batch_start(self, *_):
        self.spent.append(0.0)

    def training_step(self, batch):
        (x,) = batch
        for layer in self.layers:
            x = x + layer(x)
        return x.square().mean()

    def on_train_end(self):
        step, comparisons = statistics.median(self.spent), []
        for _ in range(21):
            started = time.perf_counter()
            self.trainer.strategy.runtime.replicas.check(self, self.global_step)
            comparisons.append(time.perf_counter() - started)
        if self.global_rank == 0:
            Path(self.out).write_text(json.dumps([step, statistics.median(comparisons)]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def main():
    from tests.benchmarks import bench_nets  # the ranks import the class by this name, not as `__main__`

    parser(__doc__).parse_args()
    for label, (width, layers) in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch, "seconds")
            model = target(bench_nets.Timed, out=str(out), width=width, layers=layers)
            data = {"_target_": "tests.benchmarks.workload.Rows"}
            path = pipeline(Path(scratch), 2, model=model, data=data)
            result = harness_cli("run", path, f"trainer.max_steps={STEPS}")
            assert result.status == 0, result.output
            step, comparison = json.loads(out.read_text())
        share = (step + comparison / replicas._INTERVAL) / STEP
        report(f"{label}: a step's checks; a comparison", f"{step * 1e3:.2f} ms; {comparison * 1e3:.1f} ms")
        report("  together, of a 50 ms step", f"{share:.2%}", "1%", share <= 0.01)


if __name__ == "__main__":
    main()
