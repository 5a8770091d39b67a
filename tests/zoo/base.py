"""What the modules of the zoo have in common. To add one, subclass `Style` in a file of this folder."""

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader, Dataset

ZOO = {}


class Rows(Dataset):
    def __init__(self, size):
        generator = torch.Generator().manual_seed(size)
        self.x, self.tokens = (
            torch.randn(size, 4, generator=generator),
            torch.randint(11, (size, 6), generator=generator),
        )

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"index": index, "x": self.x[index], "y": self.x[index].sum().tanh(), "tokens": self.tokens[index]}


def mlp(outputs=1, inputs=4):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


class Style(LightningModule):
    """Trains for three epochs of four steps, on a global batch of 8."""

    draws = False
    """Whether it draws from the global generators as it runs, which Lightning seeds differently."""
    per_sample = True
    """Whether its loss is a mean over samples, so that two replicas must equal one process."""
    shards = True
    """False if it needs whole weights outside of a step, or its optimizer splits the work over the ranks."""
    wrap = None
    """`mesh.wrap`."""
    arguments = None
    """For the Trainer."""

    def __init_subclass__(cls):
        ZOO[cls.__name__] = cls

    def __init__(self):
        super().__init__()
        self.build()

    def build(self):
        self.net = mlp()

    def loss(self, batch):
        return (self.net(batch["x"]).squeeze(1) - batch["y"]).square().mean()

    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch), on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val", self.loss(batch))

    def configure_optimizers(self):
        return self.optimizer([each for each in self.parameters() if each.requires_grad])

    def optimizer(self, parameters):
        # Momentum and weight decay tell a gradient of zero from none.
        return torch.optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=0.01)

    @property
    def batch_size(self):
        return 8 // self.trainer.world_size

    def train_dataloader(self):
        return DataLoader(Rows(32), self.batch_size)

    def val_dataloader(self):
        return DataLoader(Rows(13), self.batch_size)
