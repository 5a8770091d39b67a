"""Training in the styles of public projects: what hooks, callbacks, optimizers and loaders change on the way."""

import random
from collections import deque

import numpy as np
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import BackboneFinetuning, EarlyStopping, GradientAccumulationScheduler
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, Subset, WeightedRandomSampler, random_split

from tests.zoo.base import Rows, Style, mlp


class FrozenStatistics(Style):
    """Modes and rates that an epoch's start sets."""

    draws, per_sample = True, False

    def build(self):
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.0), nn.Linear(8, 1))

    def on_train_epoch_start(self):
        self.net[1].train(self.current_epoch == 0)
        self.net[2].p = 0.2 * self.current_epoch


class Annealer(Callback):
    def __init__(self):
        self.calls = 0

    def on_train_batch_end(self, trainer, module, *_):
        self.calls += 1
        module.temperature *= 0.9
        module.hparams.weight = 1 + self.calls / 10


class Annealed(Style):
    temperature = 2.0

    def build(self):
        self.net, self.hparams.weight = mlp(), 1.0

    def loss(self, batch):
        return super().loss(batch) * self.hparams.weight / self.temperature

    def configure_callbacks(self):
        return Annealer()


class Pool:
    def __init__(self, rank):
        self.items, self.random = deque(maxlen=3), random.Random(rank)

    def swap(self, item):
        self.items.append(item.detach())
        return self.random.choice(self.items)


class Replaying(Style):
    """As CycleGAN's image pool: memories and generators that each rank keeps for itself."""

    per_sample = False

    def setup(self, stage):
        rank = self.global_rank
        self.pool, self.noise, self.mixing = (
            Pool(rank),
            torch.Generator().manual_seed(rank),
            np.random.default_rng(rank),
        )
        self.register_buffer("running", torch.zeros(4), persistent=False)

    def training_step(self, batch):
        x = batch["x"].lerp(self.pool.swap(batch["x"]), self.mixing.beta(1, 1))
        self.running += 0.01
        return self.loss(batch | {"x": x + self.running + torch.randn(x.shape, generator=self.noise).to(x) / 10})


class SavesItsOwn(Style):
    """Truncated backpropagation, with a state that differs by rank in `on_save_checkpoint`."""

    per_sample = False

    def build(self):
        self.net, self.hidden = mlp(), torch.zeros(4)

    def training_step(self, batch):
        self.hidden = (self.hidden.to(self.device) + batch["x"].mean(0)) / 2
        return self.loss(batch | {"x": batch["x"] + self.hidden})

    def on_save_checkpoint(self, checkpoint):
        checkpoint["hidden"] = self.hidden

    def on_load_checkpoint(self, checkpoint):
        self.hidden = checkpoint["hidden"]


class KeepsOutputs(Style):
    """Steps a plateau scheduler by a value that each rank has worked out for itself."""

    per_sample = False

    def build(self):
        self.net, self.losses = mlp(), []

    def training_step(self, batch):
        self.losses.append(loss := self.loss(batch))
        return loss

    def on_train_epoch_end(self):
        self.log("mean", torch.stack(self.losses).mean())
        self.losses.clear()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, patience=0, threshold=0.3, threshold_mode="abs"
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "mean"}}

    def configure_callbacks(self):
        return EarlyStopping("mean", patience=5, check_on_train_epoch_end=True)


class GradualUnfreezing(Style):
    def build(self):
        self.net = nn.Sequential(nn.Linear(4, 5).requires_grad_(False), nn.Tanh(), nn.Linear(5, 1))

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.optimizers().add_param_group({"params": self.net[0].requires_grad_().parameters(), "lr": 0.02})


class Backbone(Style):
    arguments = {"gradient_clip_val": 0.3}

    def build(self):
        self.backbone, self.head = mlp(5), nn.Linear(5, 1)

    def loss(self, batch):
        return (self.head(self.backbone(batch["x"])).squeeze(1) - batch["y"]).square().mean()

    def configure_callbacks(self):
        return BackboneFinetuning(1)


class SwitchesOptimizer(Style):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.strategy.setup_optimizers(self.trainer)

    def optimizer(self, parameters):
        return super().optimizer(parameters) if self.current_epoch else torch.optim.RMSprop(parameters, 0.01)


class Wrapper(torch.optim.Optimizer):
    """As SAM's and Lookahead's usual forms: the state is that of an inner optimizer."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base, self.calls = torch.optim.SGD(self.param_groups, 0.05, momentum=0.9), 0
        self.param_groups = self.base.param_groups

    def step(self, closure):
        self.calls += 1
        self.param_groups[0]["lr"] = 0.1 / self.calls
        return self.base.step(closure)

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base.param_groups = self.param_groups


class WrappedOptimizer(Style):
    def optimizer(self, parameters):
        return Wrapper(parameters)


class ZeroRedundancy(Style):
    shards = False

    def optimizer(self, parameters):
        if self.trainer.world_size == 1:
            return super().optimizer(parameters)
        return ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01)


class EachOwnsSome(torch.optim.Optimizer):
    """As Muon: a rank keeps the momentum of its own parameters, and sends the result."""

    def __init__(self, parameters, trainer):
        super().__init__(parameters, {})
        self.rank, self.size = trainer.global_rank, trainer.world_size

    def step(self, closure):
        loss = closure()
        for number, each in enumerate(self.param_groups[0]["params"]):
            if number % self.size == self.rank:
                each.data -= 0.05 * self.state[each].setdefault("momentum", torch.zeros_like(each)).lerp_(
                    each.grad, 0.2
                )
            if self.size > 1:
                torch.distributed.broadcast(each.data, number % self.size)
        return loss


class SplitOptimizer(Style):
    shards = False

    def optimizer(self, parameters):
        return EachOwnsSome(parameters, self.trainer)


class GrowingAccumulation(Style):
    def configure_callbacks(self):
        return GradientAccumulationScheduler({1: 2})

    def on_train_epoch_start(self):
        self.trainer.gradient_clip_val = 0.3 / (1 + self.current_epoch)


class Staged(Rows):
    scale = 1.0

    def __getitem__(self, index):
        row = super().__getitem__(index)
        return row | {"x": row["x"] * self.scale}


class Curriculum(Style):
    """Hooks change the dataset, and the size and the collation of the loader's batches."""

    def train_dataloader(self):
        return DataLoader(Staged(32), self.batch_size)

    def on_train_epoch_start(self):
        loader = self.trainer.train_dataloader
        loader.dataset.scale += 0.5
        loader.batch_sampler.batch_size = self.batch_size // (2 if self.current_epoch == 1 else 1)

    arguments = {"limit_train_batches": 4}


class HardMining(Style):
    draws = True

    def train_dataloader(self):
        return DataLoader(Rows(32), self.batch_size, sampler=WeightedRandomSampler(torch.ones(32), 32))

    def on_train_epoch_end(self):
        self.trainer.train_dataloader.sampler.weights[self.current_epoch :: 3] *= 5

    def on_train_start(self):
        assert isinstance(self.trainer.train_dataloader.batch_sampler.sampler, WeightedRandomSampler)


class Resampled(Style):
    """A new subset for every second epoch, and a split that the loaders draw."""

    draws, per_sample = True, False
    arguments = {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 4}
    loads = 0

    def train_dataloader(self):
        self.loads += 1
        self.chosen = Subset(Rows(90 + self.current_epoch + self.loads), torch.randperm(90)[:32].tolist())
        return DataLoader(self.chosen, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Rows(13), self.batch_size)


class SplitInLoaders(Style):
    draws, per_sample = True, False
    arguments = {"num_sanity_val_steps": 1}

    def train_dataloader(self):
        return DataLoader(random_split(Rows(45), [32, 13])[0], self.batch_size)

    def val_dataloader(self):
        return DataLoader(random_split(Rows(45), [32, 13])[1], self.batch_size)


class Noisy(Rows):
    def __getitem__(self, index):
        row = super().__getitem__(index)
        return row | {"x": row["x"] + torch.randn(4) / 10}


class SemiSupervised(Style):
    """As FixMatch: few labelled samples, which go round beside many unlabelled ones."""

    draws, per_sample = True, False

    def train_dataloader(self):
        few = DataLoader(Noisy(8), self.batch_size, sampler=WeightedRandomSampler(torch.ones(8), 16))
        return CombinedLoader([DataLoader(Noisy(40), self.batch_size, shuffle=True), few], "max_size_cycle")

    def training_step(self, batch):
        return sum(map(self.loss, batch))


class Prefetcher(DataLoader):
    def __iter__(self):
        batches = super().__iter__()
        ahead = next(batches)
        for batch in batches:
            yield ahead | {"x": ahead["x"] * 2}
            ahead = batch
        yield ahead | {"x": ahead["x"] * 2}


class Prefetching(Style):
    def train_dataloader(self):
        return Prefetcher(Rows(32), self.batch_size)


class Scheduled(Style):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class InitialisesOnce(Style):
    def on_fit_start(self):
        if self.trainer.ckpt_path is None:
            nn.init.zeros_(self.net[2].weight)
