"""Data, sequence and parameter parallelism: the groups `dp`, `sp` and `fsdp`."""

import difflib
import logging
from collections.abc import Iterator, Sequence

from lightning.pytorch import LightningModule
from pydantic import PositiveInt
from torch import nn

import harness

log = logging.getLogger(__name__)


class Mesh:
    """Arranges the ranks as dp x sp, with rank = dp_rank * sp + sp_rank.

    The core asks it for the process groups when it lays out a stage and, if `fsdp` is above 1, for the modules to
    shard.

    Args:
        sp: Ranks that work on the same batch.
        fsdp: Neighbouring ranks that split the parameters: 1 is DDP, fewer than all is hybrid FSDP2.
        wrap: Names of the classes that FSDP2 gathers one at a time; by default each submodule's `_no_split_modules`.
    """

    def __init__(self, sp: PositiveInt = 1, fsdp: PositiveInt = 1, wrap: Sequence[str] | None = None) -> None:
        self.sp, self.fsdp, self.wrap = sp, fsdp, wrap

    @harness.hookimpl
    def harness_setup_groups(self, layout: harness.Layout) -> None:
        world = layout.world_size
        layout.add("sp", _neighbours(world, "sp", self.sp))
        layout.add("dp", [range(first, world, self.sp) for first in range(self.sp)])
        layout.add("fsdp", _neighbours(world, "fsdp", self.fsdp))

    @harness.hookimpl(trylast=True)
    def harness_shard_modules(self, module: LightningModule) -> list[nn.Module]:
        if self.wrap is None:
            blocks = [block for child in _trainable_children(module) for block in _declared_blocks(child)]
        else:
            blocks = _listed_blocks(module, self.wrap)
        chosen = set(blocks)
        # FSDP2 has to shard a module after the modules inside it.
        return [each for each in reversed(list(module.modules())) if each in chosen]


def _neighbours(world: int, name: str, size: int) -> list[range]:
    if world % size:
        *others, last = (str(divisor) for divisor in range(1, world + 1) if world % divisor == 0)
        subject = f"{world} ranks do" if world > 1 else "1 rank does"
        choices = f"{', '.join(others)} or {last}" if others else last
        raise harness.PipelineError(
            f"{subject} not divide into groups of {name}={size}; use {choices}, or change `trainer.devices`",
            key=f"plugins.mesh.{name}",
        )
    return [range(first, first + size) for first in range(0, world, size)]


def _trainable_children(module: nn.Module) -> Iterator[nn.Module]:
    """A container without a `forward` stands for its members, of which some may be frozen."""
    for child in module.children():
        if type(child).forward is nn.Module.forward:
            yield from _trainable_children(child)
        elif any(parameter.requires_grad for parameter in child.parameters()):
            yield child


def _declared_blocks(module: nn.Module) -> Iterator[nn.Module]:
    for owner in module.modules():
        if names := getattr(owner, "_no_split_modules", None):
            yield from (each for each in owner.modules() if type(each).__name__ in names)


def _listed_blocks(module: LightningModule, wrap: Sequence[str]) -> list[nn.Module]:
    present = {type(each).__name__ for each in module.modules()}
    for name in [name for name in wrap if name not in present]:
        near = ", ".join(difflib.get_close_matches(name, present, cutoff=0))
        message = f"the model has no submodule of the class {name!r}; the nearest are {near}"
        if present.isdisjoint(wrap):
            raise harness.PipelineError(message, key="plugins.mesh.wrap")
        log.warning("mesh.wrap: %s", message)  # one list may serve stages with different models
    return [each for each in module.modules() if type(each).__name__ in wrap and each is not module]
