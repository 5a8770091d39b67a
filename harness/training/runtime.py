"""All that a Trainer is given for the length of one stage."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule

from harness.distributed.world import World
from harness.layout import Layout, complete
from harness.manager import Hooks
from harness.pipeline import Stage, Target
from harness.training.context import Context, on_ranks
from harness.training.data.sharded import BatchSharding
from harness.training.data.stage_data import StageData
from harness.training.non_finite import NonFinite
from harness.training.replicas import Replicas
from harness.training.reporting.timing import Timing
from harness.training.stopping import Stopped, StopRequest


class Saves:
    """The moments at which the training loops can be saved or stopped. This base class never saves."""

    def between_steps(self, trainer: Any) -> None:
        if trainer.stopping:
            raise Stopped

    def before_validation(self, trainer: Any) -> None:
        """A validation is about to interrupt training."""

    def after_validation(self, trainer: Any) -> None:
        """The validation is over."""

    def before_ending(self, trainer: Any) -> None:
        """A limit has been reached, and hooks follow that a longer run would not call here."""

    def after_last_step(self, trainer: Any) -> None:
        """Training is over."""
        trainer.strategy.runtime.allows_saving(trainer.lightning_module, trainer.global_step)

    def close(self) -> None:
        """The stage has ended, perhaps with an exception."""


@dataclass(frozen=True)
class Runtime:
    """One stage on this rank. `harness run` makes one for each stage, and a script for each `fit`, `test` and so on."""

    context: Context
    world: World
    layout: Layout
    data: StageData
    stop: StopRequest
    prepare: Callable[[Any], Iterator[None]]
    """`prepare_model`, given the Trainer."""
    saves: Saves = field(default_factory=Saves)

    def __post_init__(self) -> None:
        self.data.saves = self.has_folder

    @property
    def has_folder(self) -> bool:
        """False for a script without an `output_dir`, which writes only what Lightning would."""
        return type(self.saves) is not Saves

    @cached_property
    def timing(self) -> Timing:
        folder = self.context.folder if self.has_folder else None
        return Timing(self.data.watch, self.world, self.context.groups["dp"].size, folder)

    @cached_property
    def non_finite(self) -> NonFinite:
        return NonFinite(self.world)

    @cached_property
    def replicas(self) -> Replicas:
        return Replicas(self.world)

    def allows_saving(self, module: LightningModule, step: int) -> bool:
        """Whether the weights are finite. If they are, the replicas' copies are compared too. Collective."""
        finite = self.non_finite.allows_saving(module, step)
        if finite:
            self.replicas.check(module, step)
        return finite

    @classmethod
    def idle(cls, device: torch.device) -> "Runtime":
        """One process without plugins, for code that reaches into a Trainer's loops while it runs no stage."""
        world = World.alone(device)
        layout = Layout(world.places)
        complete(layout)
        stage = Stage("fit", "fit", 0, {}, Target(LightningModule, {}), None, {})
        context = on_ranks(stage, Path.cwd(), world, layout, {}, Hooks({}))
        data = StageData(context, world, BatchSharding())
        return cls(context, world, layout, data, StopRequest(world.guard), lambda trainer: iter(()))
