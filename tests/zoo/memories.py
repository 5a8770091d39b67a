"""Places where public projects keep state that no `state_dict` holds."""

import copy
from argparse import Namespace

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from tests.zoo.base import Rows, Style, mlp


class Meter:
    total = count = 0

    def update(self, value):
        self.total, self.count = self.total + float(value.detach()), self.count + 1
        return self.total / self.count


class Meters(Style):
    """Balances its losses by their running means, in objects that the constructor has made."""

    per_sample = False

    def build(self):
        self.net, self.meters = mlp(), {"task": Meter()}

    def training_step(self, batch):
        loss = self.loss(batch)
        return loss / (1 + self.meters["task"].update(loss))


class MetricAcrossEpochs(Style):
    """A torchmetrics object that is never reset."""

    per_sample = False

    def build(self):
        self.net, self.mean, self.scale = mlp(), MeanMetric(), 1.0

    def training_step(self, batch):
        self.mean.update((loss := self.loss(batch)).detach())
        return loss * self.scale

    def on_train_epoch_end(self):
        self.scale = 1 + self.mean.compute().item()


class Impatient(EarlyStopping):
    checks = 0

    def on_train_batch_end(self, trainer, module, *_):
        self.checks += 1
        module.optimizers().param_groups[0]["lr"] = 0.1 / self.checks


class SubclassedCallback(Style):
    def configure_callbacks(self):
        return Impatient("val", patience=9)


class Arguments(Style):
    """A namespace of settings, and a list that two objects share."""

    def build(self):
        self.net, self.args, self.weights = mlp(), Namespace(weight=1.0), [1.0]
        self.meter = Meter()
        self.meter.weights = self.weights

    def training_step(self, batch):
        self.args.weight *= 0.9
        self.weights[0] += 0.1
        return self.loss(batch) * self.args.weight * self.meter.weights[0]


class OwnScheduler(Style):
    """Lightning is not told of it."""

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
        return optimizer

    def on_train_batch_end(self, *_):
        self.schedule.step()


class Averager(Callback):
    def on_fit_start(self, trainer, module):
        self.average = copy.deepcopy(module.net).requires_grad_(False)

    def on_train_batch_end(self, trainer, module, *_):
        for average, weight in zip(self.average.parameters(), module.net.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.5)
        module.target = float(self.average(torch.ones(4, device=module.device)))


class AverageInACallback(Style):
    shards, target = False, 0.0

    def loss(self, batch):
        return super().loss(batch | {"y": batch["y"] + self.target})

    def configure_callbacks(self):
        return Averager()


class Anchored(Style):
    """As L2-SP: a penalty on the distance from the weights that training began with."""

    shards = False

    def on_train_start(self):
        self.anchor = copy.deepcopy(self.net.state_dict())

    def training_step(self, batch):
        distance = sum((each - self.anchor[name]).square().sum() for name, each in self.net.named_parameters())
        return self.loss(batch) + distance


class Queue(Style):
    """Its values only change places."""

    def build(self):
        self.net, self.queue = mlp(), torch.arange(5.0)

    def training_step(self, batch):
        self.queue.copy_(self.queue.roll(1))
        return self.loss(batch) * self.queue[0] / 4


class LateGenerator(Style):
    noise = None

    def training_step(self, batch):
        self.noise = self.noise or torch.Generator().manual_seed(1)
        return self.loss(batch) * torch.rand((), generator=self.noise)


class Scaling(DataLoader):
    scale = 1.0

    def __iter__(self):
        for batch in super().__iter__():
            yield batch | {"x": batch["x"] * self.scale}


class LoaderWithSettings(Style):
    def train_dataloader(self):
        return Scaling(Rows(32), self.batch_size)

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.scale += 0.5
