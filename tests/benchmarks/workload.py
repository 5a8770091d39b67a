"""An ordinary module that notes when each step ends. As a script, it trains under Lightning's Trainer or ours."""

import json
import sys
import time
from importlib import import_module
from pathlib import Path

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Rows(LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.randn(20_480, 128)), batch_size=32, shuffle=True)


class Workload(LightningModule):
    """The length of a step is set by the net's `width`, and by how often it is applied."""

    def __init__(self, out: str, width: int, repeats: int):
        super().__init__()
        self.out, self.repeats = out, repeats
        self.net = nn.Sequential(nn.Linear(128, width), nn.GELU(), nn.Linear(width, 128))

    def on_train_start(self):
        self.ends = Path(self.out).open("a", buffering=1)  # noqa: SIM115

    def training_step(self, batch):
        (x,) = (y,) = batch
        for _ in range(self.repeats):
            y = x + self.net(y)
        loss = y.square().mean()
        self.log("loss", loss, prog_bar=True)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_rank == 0 and (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0:
            print(time.monotonic(), file=self.ends)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    package, model, trainer = sys.argv[1], *map(json.loads, sys.argv[2:])
    import_module(package).Trainer(strategy="ddp", **trainer).fit(Workload(**model), Rows())
