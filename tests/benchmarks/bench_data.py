"""What loading, resuming and predicting cost where samples are cheap, or many."""

import gc
import json
import logging
import math
import shutil
import tempfile
import threading
import time
import warnings
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import lightning.pytorch as lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler

import harness
from harness.testing import run_ranks
from harness.training.data.loader import EpochStart
from harness.training.data.sharded import BatchSharding, ShardedLoader
from harness.training.stopwatch import Stopwatch
from harness_plugins.video import PromptData
from tests.benchmarks.bench_memory import anonymous
from tests.benchmarks.timing import Comparison, alternate, compare, parser, report
from tests.support import pipeline, run_ok

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
ROWS, FEATURES, BATCH = 50_000, 32, 1024
MANY, WEIGHTS, PREDICTED_BYTES = 10_000_000, 200_000, 300_000_000


def judge(label, comparison, target):
    ratio = comparison.inverse()
    report(label, ratio, target, target is not None and ratio.speedup <= target)


def importable(cls, **arguments):
    """The ranks import the class by this name, not as `__main__`."""
    return {"_target_": f"tests.benchmarks.bench_data.{cls.__name__}", **arguments}


class Peak:
    """The growth of this process's anonymous memory from now on."""

    def __init__(self):
        self._before, self.bytes = anonymous(), 0
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self):
        while True:
            self.bytes = max(self.bytes, anonymous() - self._before)
            time.sleep(0.002)


class Table(Dataset):
    def __init__(self, features, labels):
        self.features, self.labels = features, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return torch.from_numpy(self.features[index]).float(), self.labels[index]


class SometimesNoisy(Table):
    def __getitem__(self, index):
        features, label = super().__getitem__(index)
        return (features if index % 1000 else features + torch.randn(FEATURES)), label


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, 2))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def noting(clock, *hooks):
    """A callback that notes the time of each call of `hooks`, where a checkpoint does not look."""
    callback, times = lightning.Callback(), []
    for hook in hooks:
        setattr(callback, hook, lambda *_: times.append(clock()))
    return callback, times


def tabular(clock):
    def epoch(dataset, batch_size, ours):
        watch, times = noting(clock, "on_train_epoch_start", "on_train_epoch_end")
        cls = harness.Trainer if ours else lightning.Trainer
        trainer = cls(accelerator="cpu", max_epochs=1, callbacks=watch, **QUIET)
        gc.collect()  # or the earlier epochs' garbage would fall to whichever comes next
        trainer.fit(Classifier(), DataLoader(dataset, batch_size, shuffle=True))
        return times[1] - times[0]

    features, labels = torch.randn(ROWS, FEATURES), torch.randint(2, (ROWS,))
    table = features.numpy(), labels.tolist()
    for label, dataset, batch_size, target in (
        ("an epoch of a TensorDataset", TensorDataset(features, labels), BATCH, 1.15),
        ("  of a hand-written Dataset", Table(*table), BATCH, 1.15),
        ("  the same, in batches of 256", Table(*table), 256, 1.15),
        ("  of one that draws for some samples", SometimesNoisy(*table), BATCH, None),
    ):
        times = alternate(partial(epoch, dataset, batch_size), repeats=11 if target else 5)
        judge(f"{label}: times as long", times, target)
        added = (median(times.ours) - median(times.peer)) / math.ceil(ROWS / batch_size)
        report("    added to each step", f"{added * 1e3:.2f} ms")


def take_up_epoch(context, earlier_replicas, clock):
    """The seconds and bytes that a loader needs for its first batch, in the middle of an epoch."""
    peak, began, user_loader = Peak(), clock(), DataLoader(range(MANY), 32, shuffle=True)
    watch = Stopwatch(torch.device("cpu"))
    loader = ShardedLoader(user_loader, context, context.groups["world"], "train", watch, BatchSharding())
    loader.begin(EpochStart(0, consumed=((earlier_replicas, len(user_loader) // 2 // earlier_replicas),)))
    len(loader)
    next(iter(loader))
    return clock() - began, peak.bytes


def other_world_size(clock):
    peaks = {True: [], False: []}

    def seconds(other):
        ranks = run_ranks(take_up_epoch, 2, args=(8 if other else 2, clock))
        peaks[other].append(max(peak for _, peak in ranks))
        return max(taken for taken, _ in ranks)

    judge("10 million samples from 8 ranks to 2: times as long", alternate(seconds, repeats=3), 2)
    ratio, (other, same) = Comparison(peaks[True], peaks[False]).inverse().speedup, map(max, peaks.values())
    report("  times the memory", f"{ratio:.2f}; {other / 1e6:.0f} MB against {same / 1e6:.0f} MB", 2, ratio <= 2)


def weighted(clock):
    dataset = TensorDataset(torch.zeros(1, FEATURES).expand(WEIGHTS, -1), torch.zeros(WEIGHTS, dtype=torch.long))
    weights = torch.rand(WEIGHTS)

    def until_first_batch(folder, steps, own_generator):
        watch, times = noting(clock, "on_train_batch_start")
        began, settings = clock(), {"output_dir": str(folder), "seed": 0}
        sampler = WeightedRandomSampler(weights, WEIGHTS, generator=torch.Generator() if own_generator else None)
        limits = {"max_steps": steps, "limit_train_batches": 4}
        trainer = harness.Trainer(accelerator="cpu", callbacks=watch, pipeline=settings, **limits, **QUIET)
        trainer.fit(Classifier(), DataLoader(dataset, BATCH, sampler=sampler))
        return times[0] - began

    def resume(scratch, own_generator, late):
        steps = 4 * (20 if late else 1) + 2
        saved, folder = scratch / f"saved-{late}", scratch / "run"
        if saved.exists():
            shutil.copytree(saved, folder)
        else:
            until_first_batch(folder, steps, own_generator)
            shutil.copytree(folder, saved)
        seconds = until_first_batch(folder, steps + 1, own_generator)
        shutil.rmtree(folder)
        return seconds

    for label, own_generator in (("a weighted sampler in epoch 20", False), ("  with a generator of its own", True)):
        with tempfile.TemporaryDirectory() as scratch:
            times = alternate(partial(resume, Path(scratch), own_generator), repeats=3)
        judge(f"{label}: times as long", times, 1.5)


class Staged(Classifier):
    """Notes when its first and its last batch start, and in between what torch alone takes for as many workers."""

    def __init__(self, out: str, workers: int):
        super().__init__()
        self.out, self.workers, self.times = out, workers, {}

    def train_dataloader(self):
        dataset = TensorDataset(torch.randn(64, FEATURES), torch.randint(2, (64,)))
        return DataLoader(dataset, 4, num_workers=self.workers, persistent_workers=self.workers > 0)

    def on_train_batch_start(self, batch, batch_idx):
        now = self.times["last" if batch_idx else "first"] = time.monotonic()
        if batch_idx == 4:
            next(iter(self.train_dataloader()))  # dropping the loader ends its workers
            self.times["torch"] = time.monotonic() - now

    def on_train_end(self):
        with Path(self.out).open("a") as file:
            print(json.dumps(self.times), file=file)


def change_of_stage(_):
    torch_alone = {True: [], False: []}

    def seconds(with_workers):
        """From one stage's last batch to the next one's first."""
        with tempfile.TemporaryDirectory() as scratch:
            out, stages = Path(scratch, "times"), {f"stage{number}": {"action": "fit"} for number in range(5)}
            model = importable(Staged, out=str(out), workers=4 * with_workers)
            run_ok(pipeline(Path(scratch), 1, model=model, data=None, stages=stages, trainer={"max_epochs": 1}))
            rows = list(map(json.loads, out.read_text().splitlines()))
        torch_alone[with_workers].append(median(row["torch"] for row in rows))
        return median(after["first"] - before["last"] for before, after in pairwise(rows))

    times = alternate(seconds, repeats=5)
    judge("a change of stage with 4 workers: times as long", times, 1.5)
    least = [without + workers for without, workers in zip(times.peer, torch_alone[True], strict=True)]
    judge("  bound: torch alone starts and ends them", Comparison(least, times.peer), None)


class Embedder(lightning.LightningModule):
    """Returns 1 MB for each batch. With `tokens`, that is a view of the first of so many."""

    def __init__(self, out: str, tokens: int, numpy: bool):
        super().__init__()
        self.out, self.tokens, self.numpy = out, tokens, numpy

    def predict_dataloader(self):
        return DataLoader(range(PREDICTED_BYTES // 100_000), 10)

    def on_predict_start(self):
        self._peak = Peak()

    def predict_step(self, batch):
        first = torch.ones(len(batch), self.tokens, 25_000)[:, 0]
        return first.numpy() if self.numpy else first

    def teardown(self, stage):
        Path(f"{self.out}-{self.global_rank}").write_text(str(self._peak.bytes))


def predictions(_):
    for label, ranks, tokens, numpy in (
        ("300 MB of predictions", 1, 1, False),
        ("  on 2 ranks", 2, 1, False),
        ("  that are views", 2, 4, False),
        ("  that are NumPy's views", 2, 4, True),
    ):
        with tempfile.TemporaryDirectory() as name:
            model = importable(Embedder, out=f"{name}/peak", tokens=tokens, numpy=numpy)
            run_ok(pipeline(Path(name), ranks, model=model, data=None, stages={"predict": {}}))
            ratio = max(int(file.read_text()) for file in Path(name).glob("peak-*")) / PREDICTED_BYTES
        report(f"{label}: peak memory over their size", f"{ratio:.2f}", 1.3, ratio <= 1.3)


def prompts(clock):
    def fetching(count):
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "prompts.txt")
            file.write_text("".join(f"A fox, number {number} | It runs [61 frames]\n" for number in range(count)))
            dataset = PromptData(file, 32, 32).predict_dataloader().dataset
        return lambda: [dataset[index] for index in range(0, count, count // 200)]

    judge("one of 100,000 prompts: times as long", compare(fetching(100_000), fetching(1_000), clock=clock), 1.5)


def main():
    # Those that start ranks come first, while this process has not trained and can be forked.
    rows = {
        each.__name__: each for each in (other_world_size, change_of_stage, predictions, tabular, weighted, prompts)
    }
    options = parser(__doc__)
    options.add_argument("--only", choices=rows, nargs="+", default=rows)
    options.add_argument("--cpu-time", action="store_true", help="steadier on a busy machine; stages keep wall time")
    arguments = options.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    for name in arguments.only:
        rows[name](time.thread_time if arguments.cpu_time else time.perf_counter)


if __name__ == "__main__":
    main()
