"""What a module, a callback or a plugin can know about the running stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.distributed.device_mesh import DeviceMesh

from harness.distributed.group import Group
from harness.distributed.topology import Topology
from harness.distributed.world import World
from harness.layout import Layout
from harness.manager import Hooks
from harness.pipeline import Stage
from harness.training.seeding import derive


@dataclass(frozen=True)
class Batch:
    """This replica's current batch, as a part of the global batch. Tensors have one element a sample, on the CPU."""

    indices: Sequence[Any]
    """The samples' indices in the dataset; for an `IterableDataset`, just their numbers in the batch."""
    count: int
    """How many samples, from the front, are real. The others are padding."""
    start: int
    """The place of the first sample."""
    total: int
    """The real samples of the global batch, over all replicas and, in training, all accumulated batches."""
    scale: float
    """Turns this replica's sum of real per-sample losses into a loss that gives the global batch's mean gradient.

    A module whose sequence peers each compute a part of that sum multiplies by `groups["sp"].size` as well.
    """

    @cached_property
    def real(self) -> torch.Tensor:
        """The padding mask: true for samples that count."""
        return torch.arange(len(self.indices)) < self.count

    @cached_property
    def places(self) -> torch.Tensor:
        """Each real sample's place in the optimizer step's global batch or, in evaluation, in the whole epoch.

        Places are the same on every layout. Those of padding mean nothing.
        """
        return torch.arange(self.start, self.start + len(self.indices))


class Context:
    """The running stage on this rank."""

    def __init__(
        self, stage: Stage, folder: Path, groups: Mapping[str, Group], plugins: Mapping[str, Any], hook: Hooks
    ) -> None:
        self.stage = stage
        self.folder = folder
        """The stage's folder in the run folder."""
        self.groups = groups
        """This rank's group of each name: `world`, `node`, `dp`, `sp`, `tp`, `fsdp`, `vae` and those of plugins."""
        self.plugins = plugins
        """The active plugins by name."""
        self.hook = hook
        """Calls hooks, with keywords: `hook.harness_parallelize_vae(vae=vae, group=group)`."""
        self._batch: Batch | None = None
        self._topology: Topology | None = None

    @property
    def batch(self) -> Batch:
        """The batch that is being worked on."""
        if self._batch is None:
            raise RuntimeError("there is no batch now; read `context.batch` in a step or in a batch hook")
        return self._batch

    def generator(self, *key: int | str) -> torch.Generator:
        """A new CPU generator that depends on the seed, the stage's name and `key`, and on nothing else."""
        return torch.Generator().manual_seed(derive(self.stage.seed, self.stage.name, *key))

    def mesh(self, *names: str) -> DeviceMesh:
        """A `DeviceMesh` with a dimension for each of these groups. All ranks must ask for it together.

        Meshes over `fsdp` and `tp` are cut from one root, and so are those over `dp`, `sp` and `tp` where `fsdp` is 1.
        """
        return topology(self).mesh(names)


def on_ranks(
    stage: Stage, folder: Path, world: World, layout: Layout, plugins: Mapping[str, Any], hook: Hooks
) -> Context:
    """The context of a stage that runs on `world`, with its process groups. Collective."""
    made = Context(stage, folder, world.groups(layout), plugins, hook)
    made._topology = Topology(world, layout)
    return made


def topology(context: Context) -> Topology:
    if context._topology is None:
        raise RuntimeError("there are no ranks here to make a mesh of; ask only where the group has several")
    return context._topology


def context(trainer: Trainer) -> Context:
    """The stage that `trainer` runs. It is there from `prepare_data` and `setup` on."""
    found = getattr(trainer.strategy, "context", None)
    if not isinstance(found, Context):
        raise RuntimeError(
            "no stage has begun on this Trainer; use `harness.Trainer` or `harness run`, and ask in a hook"
        )
    return found
