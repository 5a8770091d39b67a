"""Streams in the styles that people write, and a module whose weights depend on every sample and its place."""

import random

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import harness
from tests.manual import blocks


def noisy(value):
    return torch.tensor([value + 0.1 * (torch.rand(()).item() + random.random() + np.random.rand())])


class Stateless(IterableDataset):
    """Worker w has `size + 3 * w` samples, so they run dry at different times. It shuffles as it starts."""

    def __init__(self, size=5, first=0):
        self.size, self.first = size, first

    def values(self):
        worker = get_worker_info().id if get_worker_info() else 0
        return [self.first + 20 * worker + number for number in range(self.size + 3 * worker)]

    def __iter__(self):
        for value in random.sample(self.values(), len(self.values())):
            yield noisy(value)


class Positional(Stateless):
    """It goes on from where it stands, keeps a list in its state, and rewinds as it ends."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.seen, self.rounds = [], 0

    def __iter__(self):
        for value in self.values()[len(self.seen) :]:
            self.seen.append(value)
            yield noisy(value + 0.5 * self.rounds)
        self.seen, self.rounds = [], self.rounds + 1

    def state_dict(self):
        return {"seen": self.seen, "rounds": self.rounds}

    def load_state_dict(self, state):
        self.seen, self.rounds = state["seen"], state["rounds"]


class Restarting(Stateless):
    """Every pass starts at the first sample, but for the one that follows `load_state_dict`."""

    done = start = 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        for value in self.values()[self.done :]:
            self.done += 1
            yield noisy(value)

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = state["done"]


class Sized(Positional):
    def __len__(self):
        return self.size


class Endless(Positional):
    def __iter__(self):
        while True:
            yield from super().__iter__()


class Follower(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        parts = batch if isinstance(batch, list) else [batch["x"] if isinstance(batch, dict) else batch]
        return (self.weight - torch.cat([part.flatten() for part in parts if part is not None])).square().mean()

    def validation_step(self, batch):
        self.log("weight", self.weight)

    def val_dataloader(self):
        return DataLoader([0.0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def from_files(folder):
    import datasets

    files = sorted(map(str, folder.glob("*.jsonl")))
    stream = datasets.load_dataset("json", data_files=files, split="train", streaming=True, cache_dir=folder / "cache")
    return stream.map(lambda row: {"x": noisy(row["x"])})


def write_files(folder, sizes):
    folder.mkdir()
    for number, size in enumerate(sizes):
        (folder / f"{number}.jsonl").write_text("".join(f'{{"x": {20 * number + row}}}\n' for row in range(size)))
    return folder


class FromTheManual(LightningDataModule):
    def train_dataloader(self):
        exec(blocks("sampling.md", "python")[2], names := {})
        return names["train_dataloader"](self)


class ByReplica(LightningDataModule):
    """The second replica's stream is longer, and has other values."""

    def __init__(self, num_workers=0, by_rank=False):
        super().__init__()
        self.num_workers, self.by_rank = num_workers, by_rank

    def train_dataloader(self):
        rank = harness.context(self.trainer).groups["world" if self.by_rank else "dp"].rank
        return DataLoader(Restarting(8 + 4 * rank, 100 * rank), 2, num_workers=self.num_workers)
