"""Data, sequence, tensor and parameter parallelism: the groups `dp`, `sp`, `tp` and `fsdp`."""

import difflib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from pydantic import PositiveInt
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

import harness

_MOST_HELD_BYTES = 2**28
"""Beyond this, a stack of layers is not gathered all at once, even if nothing names its blocks."""

log = logging.getLogger(__name__)


class Mesh:
    """Arranges the ranks as dp x sp x tp, with rank = (dp_rank * sp + sp_rank) * tp + tp_rank.

    The core asks it for the process groups when it lays out a stage and, if `fsdp` is above 1, for the modules to
    shard.

    Args:
        sp: Ranks that work on the same batch.
        fsdp: Neighbouring ranks that split the parameters: 1 is DDP, fewer than all is hybrid FSDP2.
        wrap: Names of the classes that FSDP2 gathers one at a time; by default each submodule's `_no_split_modules`.
        tp: Ranks that work on the same batch and split each layer, as the plugin `tensor_parallel` says.
        param_dtype: The type in which FSDP2 gathers weights. The shards and the gradients' reduction keep theirs.
        reshard: Free a block's weights between its forward and its backward pass, and reduce every batch's gradients.
        offload: Keep FSDP2's shards, their gradients and the optimizer on the host.
    """

    def __init__(
        self,
        sp: PositiveInt = 1,
        fsdp: PositiveInt = 1,
        wrap: Sequence[str] | None = None,
        *,
        tp: PositiveInt = 1,
        param_dtype: Literal["bfloat16", "bf16", "float32"] | None = None,
        reshard: bool = True,
        offload: bool = False,
    ) -> None:
        self.sp, self.fsdp, self.wrap, self.tp = sp, fsdp, wrap, tp
        self.param_dtype, self.reshard, self.offload = param_dtype, reshard, offload

    @harness.hookimpl
    def harness_setup_groups(self, layout: harness.Layout) -> None:
        world = layout.world_size
        if self.tp > 1:  # otherwise the name is free for a plugin's own use
            layout.add("tp", _neighbours(world, "tp", self.tp))
        layout.add("sp", _neighbours(world, "sp", self.sp, self.tp))
        layout.add("dp", [range(first, world, self.sp * self.tp) for first in range(self.sp * self.tp)])
        layout.add("fsdp", _neighbours(world, "fsdp", self.fsdp, self.tp))

    @harness.hookimpl
    def harness_plan(self, plugins: Mapping[str, object]) -> list[str]:
        given = {"param_dtype": self.param_dtype is not None, "reshard": not self.reshard, "offload": self.offload}
        idle = [name for name in given if given[name] and self.fsdp == 1]
        lines = [f"`{name}` does nothing, since `fsdp` is 1" for name in idle]
        if self.tp > 1 and "tensor_parallel" not in plugins:
            lines.append("`tp` splits no layer by itself; add `tensor_parallel`, unless your own code splits them")
        return lines

    @harness.hookimpl(trylast=True)
    def harness_fsdp_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"reshard_after_forward": self.reshard}
        if self.param_dtype is not None:
            dtype = torch.float32 if self.param_dtype == "float32" else torch.bfloat16
            # Casting a block's inputs would turn the timestep 999 into 1000, and round rotary embeddings.
            options["mp_policy"] = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        if self.offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=torch.cuda.is_initialized())
        return options

    @harness.hookimpl(trylast=True)
    def harness_shard_modules(self, module: LightningModule) -> list[nn.Module]:
        blocks = _default_blocks(module) if self.wrap is None else _listed_blocks(module, self.wrap)
        chosen = set(blocks)
        # FSDP2 has to shard a module after the modules inside it.
        return [each for each in reversed(list(module.modules())) if each in chosen]


def _neighbours(world: int, name: str, size: int, tp: int = 1) -> list[range]:
    """Groups of `size` ranks that follow each other among those with the same place in their `tp` groups."""
    if world % (size * tp):
        *others, last = (str(divisor) for divisor in range(1, world + 1) if world % (divisor * tp) == 0)
        each = f" times tp={tp}" if tp > 1 else ""
        subject = f"{world} ranks do" if world > 1 else "1 rank does"
        choices = f"{', '.join(others)} or {last}" if others else last
        raise harness.PipelineError(
            f"{subject} not divide into groups of {name}={size}{each}; use {choices}, or change `trainer.devices`",
            key=f"plugins.mesh.{name}",
        )
    span = size * tp
    return [range(first + place, first + span, tp) for first in range(0, world, span) for place in range(tp)]


def _default_blocks(module: LightningModule) -> list[nn.Module]:
    children = list(_sharded_children(module))
    blocks = [block for child in children for block in _declared_blocks(child)]
    in_blocks = {each for block in blocks for each in block.parameters()}
    rest = {each for child in children for each in child.parameters()} - in_blocks
    if sum(each.numel() * each.element_size() for each in rest) <= _MOST_HELD_BYTES:
        return blocks
    layers = [layer for layer in _stacked_layers(module, children) if not rest.isdisjoint(layer.parameters())]
    if layers:
        kinds = ", ".join(sorted({type(each).__name__ for each in layers}))
        log.info("FSDP2 gathers these one at a time: %s. To choose others, set `mesh.wrap`.", kinds)
    return blocks + layers


def _sharded_children(module: nn.Module) -> Iterator[nn.Module]:
    """The children that train, or were built on `meta`. A container without a `forward` stands for its members."""
    for child in module.children():
        if type(child).forward is nn.Module.forward:
            yield from _sharded_children(child)
        elif any(parameter.requires_grad or parameter.is_meta for parameter in child.parameters()):
            yield child


def _stacked_layers(module: nn.Module, children: Sequence[nn.Module], *, inside: bool = False) -> Iterator[nn.Module]:
    """The members of the outermost lists of layers. Within a child, only if it was too large to build for real."""
    for child in module.children():
        has_forward = type(child).forward is not nn.Module.forward
        if has_forward and not inside and not (child in children and any(each.is_meta for each in child.parameters())):
            continue
        if isinstance(child, nn.ModuleList | nn.Sequential):
            callable_ones = [each for each in child if type(each).forward is not nn.Module.forward]
            yield from (each for each in callable_ones if inside or has_forward or each in children)
        else:
            yield from _stacked_layers(child, children, inside=inside or has_forward)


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
