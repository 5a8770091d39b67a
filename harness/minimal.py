"""The model and data of the `minimal` pipeline: ordinary Lightning, with nothing of harness in it."""

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

ARMS = 3


class Spirals(LightningDataModule):
    """Points on the arms of a spiral, labelled by their arm."""

    def __init__(self, points: int = 1001, batch_size: int = 32) -> None:
        super().__init__()
        self.batch_size = batch_size
        arm, radius = torch.arange(points) % ARMS, torch.rand(points)
        angle = 2 * torch.pi * arm / ARMS + 4 * radius + 0.2 * torch.randn(points)
        positions = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
        self.train: Dataset[tuple[Tensor, ...]]
        self.train, self.held_out = random_split(TensorDataset(positions, arm), [0.8, 0.2])

    def train_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return DataLoader(self.held_out, self.batch_size)


class Classifier(LightningModule):
    """A small MLP that tells which arm a point lies on."""

    def __init__(self, width: int = 64, lr: float = 0.01) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Linear(2, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, ARMS)
        )
        self.accuracy = MulticlassAccuracy(ARMS, average="micro")

    def training_step(self, batch: list[Tensor]) -> Tensor:
        positions, arms = batch
        loss = nn.functional.cross_entropy(self.net(positions), arms)
        self.log("loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        positions, arms = batch
        self.accuracy.update(self.net(positions), arms)
        self.log("val_accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams["lr"])
