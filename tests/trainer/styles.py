"""Modules in the styles that people write, and a recorder of all that a Trainer does with them.

None draws from the global generators while it runs, so two Trainers can agree on every value.
"""

import inspect

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.core.hooks import CheckpointHooks, DataHooks, ModelHooks
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import MeanAbsoluteError

from tests.models import Points


class Plain(LightningModule):
    """Automatic optimization, values logged in every way, and a scheduler that steps with the optimizer."""

    def __init__(self, size, batch_size):
        super().__init__()
        self.size, self.batch_size = size, batch_size
        self.net = self.build()

    def build(self):
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))

    def loss(self, batch):
        return (self.net(batch["x"]).squeeze(1) - batch["y"]).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        self.log("samples", float(len(batch["y"])), on_step=False, on_epoch=True, reduce_fx="sum")
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val", self.loss(batch))
        self.log("worst", self.loss(batch), reduce_fx="max", sync_dist=True)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("test", self.loss(batch), on_step=True, on_epoch=True)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.net(batch["x"])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.02)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9), "interval": "step"}]

    def train_dataloader(self):
        return DataLoader(Points(self.size), batch_size=self.batch_size)

    def val_dataloader(self):
        return DataLoader(Points(11), batch_size=self.batch_size)

    test_dataloader = predict_dataloader = val_dataloader


class WithMetrics(Plain):
    """torchmetrics objects, outputs that the module keeps itself, and a plateau scheduler."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.train_error, self.val_error, self.outputs = MeanAbsoluteError(), MeanAbsoluteError(), []

    def training_step(self, batch, batch_idx):
        self.train_error(self.net(batch["x"]).squeeze(1).detach(), batch["y"])
        self.log("train_error", self.train_error, on_step=True, on_epoch=True)
        return {"loss": super().training_step(batch, batch_idx), "more": batch_idx}

    def validation_step(self, batch, batch_idx):
        self.val_error.update(self.net(batch["x"]).squeeze(1), batch["y"])
        self.outputs.append(self.loss(batch))
        self.log("val_error", self.val_error)

    def on_validation_epoch_end(self):
        self.log("val", torch.stack(self.outputs).mean())
        self.outputs.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.02, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "loss"}}


class Manual(Plain):
    """Two optimizers that take turns, as in a GAN."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for number, optimizer in enumerate(self.optimizers()):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(loss := self.loss(batch))
                optimizer.step()
            self.log(f"loss{number or ''}", loss, on_epoch=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.net[:2].parameters(), 0.02), torch.optim.SGD(self.net[2:].parameters(), 0.02)


class Skipping(Plain):
    """Skips some batches and the rest of an epoch, and builds its layers late."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.net = None

    def configure_model(self):
        self.net = self.net or self.build()

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if (self.current_epoch, batch_idx) == (1, 2) else None

    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else super().training_step(batch, batch_idx)


class Several(Plain):
    """Training loaders of different lengths side by side, and a list of loaders for evaluation."""

    def training_step(self, batch, batch_idx):
        return super().training_step(batch["long"], batch_idx) + self.loss(batch["short"])

    def train_dataloader(self):
        loaders = {"long": super().train_dataloader(), "short": DataLoader(Points(6), batch_size=3)}
        return CombinedLoader(loaders, "max_size_cycle")

    def val_dataloader(self):
        return [super().val_dataloader(), DataLoader(Points(5), batch_size=2)]

    test_dataloader = predict_dataloader = val_dataloader


class Stream(IterableDataset):
    def __init__(self, size):
        self.points = Points(size)

    def __iter__(self):
        return (self.points[index] for index in range(len(self.points)))


class Streaming(Plain):
    """Data of unknown length."""

    def train_dataloader(self):
        return DataLoader(Stream(self.size), batch_size=self.batch_size)

    def val_dataloader(self):
        return DataLoader(Stream(11), batch_size=self.batch_size)


class Fetching(Plain):
    """A step that takes its batches from the iterator."""

    def training_step(self, dataloader_iter):
        batch, _, _ = next(dataloader_iter)
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True, batch_size=len(batch["y"]))
        return loss


STYLES = [Plain, WithMetrics, Manual, Skipping, Several, Streaming, Fetching]


def _hooks_of(*classes):
    return [name for cls in classes for name, _ in inspect.getmembers(cls, inspect.isfunction) if name[0] != "_"]


def recording(cls, events):
    """A subclass whose hooks note their calls in `events`. Hooks that mean something by being there are left alone."""
    module_hooks = [*_hooks_of(ModelHooks, CheckpointHooks), "configure_optimizers", "setup", "teardown"]
    module_hooks += [name for name in _hooks_of(DataHooks) if name.endswith(("dataloader", "data"))]
    telling = ("configure_sharded_model", "configure_model", "model_train")

    def noting(name):
        original = getattr(cls, name)

        def hook(self, *arguments, **options):
            trainer = self.trainer if isinstance(self, LightningModule) else arguments and arguments[0]
            where = (trainer.current_epoch, trainer.global_step) if hasattr(trainer, "global_step") else ()
            events.append((cls.__name__, name, *where))
            return original(self, *arguments, **options)

        hook.__signature__ = inspect.signature(original)
        return hook

    names = _hooks_of(Callback) if cls is Callback else [name for name in module_hooks if not name.endswith(telling)]
    return type(cls.__name__, (cls,), {name: noting(name) for name in names})


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({**metrics, "logged at": step})

    def log_hyperparams(self, *_, **__):
        pass
