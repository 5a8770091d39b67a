"""Splitting a module's parameters over the `fsdp` group with FSDP2.

There are three kinds of parameters afterwards:

- Those of a *block*, which `harness_shard_modules` names, are gathered for each call of that block.
- Those of the module's children and of the module itself are sharded too, but are *held* for a whole step. So a step
  may use them as it likes: through any method, directly, or on some ranks only.
- The rest stay whole: frozen submodules, and what FSDP2 cannot take, such as scalars.

`gradients.py` holds and averages them while the module runs.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from harness.compat.fsdp import Unit, has_hooks
from harness.errors import PipelineError
from harness.layout import Layout, Ranks
from harness.training.context import Context, topology
from harness.training.replaced import Replaced


@dataclass(frozen=True)
class _Sharded:
    groups: tuple[Ranks, ...]
    held: frozenset[int]
    """The ids of the submodules that are held."""
    offloads: bool
    reshards: bool


_sharded: WeakKeyDictionary[LightningModule, _Sharded] = WeakKeyDictionary()
"""A script's module stays sharded from one stage to the next."""


def was_sharded(module: LightningModule, layout: Layout) -> bool:
    """Whether an earlier stage has sharded `module`."""
    if module in _sharded and _sharded[module].groups != layout["fsdp"]:
        raise PipelineError(
            "an earlier Trainer has sharded this module over other ranks; use the same layout, or build a new module "
            "and give `ckpt_path`",
            key="plugins.mesh.fsdp",
        )
    return module in _sharded


def is_held(module: LightningModule, submodule: object) -> bool:
    return module in _sharded and id(submodule) in _sharded[module].held


def offloads(module: LightningModule) -> bool:
    return module in _sharded and _sharded[module].offloads


def saves_memory(module: LightningModule) -> bool:
    """Whether whole gradients must not be kept from one batch to the next."""
    if module in _sharded:
        return _sharded[module].reshards
    return any(isinstance(each, FSDPModule) for each in module.modules())


def shard(module: LightningModule, context: Context, layout: Layout) -> None:
    mesh = topology(context).parameter_mesh()
    options = {"reshard_after_forward": True, **(context.hook.harness_fsdp_options() or {})}
    blocks, held = _choose(module, context.hook.harness_shard_modules(module=module) or ())
    units = [each for each in _inside_out(module) if each in blocks or each in held]
    names = {unit: name for name, unit in module.named_modules()}
    home = _homes(module, units)
    offloads = isinstance(options.get("offload_policy"), CPUOffloadPolicy)
    _sharded[module] = _Sharded(layout["fsdp"], frozenset(map(id, held)), offloads, options["reshard_after_forward"])
    for unit in dict.fromkeys([*units, module]):
        own = {name: each for name, each in unit.named_parameters() if home.get(id(each)) is unit}
        # FSDP2 takes each outermost unit for a model of its own. Blocks that were outermost would not prefetch for
        # each other, and each would keep a whole gradient until the end of the backward pass.
        is_needed = len(_outermost_units(unit) & blocks) > 1 or (
            unit is module and unit in held and _shares_a_unit(module)
        )
        if not own and not is_needed:
            continue
        for parameter in (each for each in own.values() if not each.is_contiguous()):
            parameter.data = parameter.data.contiguous()
        ignored = set(unit.parameters()) - set(own.values())
        chosen = dict(options)
        if unit in held:  # it is freed between the step and its backward pass in any case
            chosen["reshard_after_forward"] = True
        if not any(each.requires_grad for each in own.values()):  # a teacher's small updates would be rounded away
            chosen.pop("mp_policy", None)
        fully_shard(unit, mesh=mesh, ignored_params=ignored, **chosen)
        for name, whole in own.items():
            del home[id(whole)]
            if unit.get_parameter(name) is whole:  # only inner units share it, and FSDP2 does not look into those
                continue
            # Optimizers are built by marks such as `no_weight_decay`.
            vars(unit.get_parameter(name)).update(vars(whole))
            Replaced.turn(whole, unit, name)
        if unit in held:
            _gather_for_direct_calls(unit, names[unit])


def _choose(module: LightningModule, named: Sequence[nn.Module]) -> tuple[set[nn.Module], set[nn.Module]]:
    """The blocks, and the submodules that are held."""
    children = list(_callable_children(module))
    trainable = [child for child in children if any(each.requires_grad for each in child.parameters())]
    # A teacher is updated from its student parameter by parameter, so the two must be sharded alike.
    shapes = {each.shape for child in trainable for each in child.parameters()}
    copies = [child for child in children if {each.shape for each in child.parameters()} <= shapes]
    # What was built on `meta` is too large for one rank, whether it trains or not.
    copies += [child for child in children if any(each.is_meta for each in child.parameters())]
    if any(isinstance(each, BaseFinetuning) for each in module.trainer.callbacks):  # type: ignore[attr-defined]
        copies = children  # what is frozen now is going to train
    kinds = set(map(type, named))
    inner = {each for child in copies if child not in trainable for each in child.modules() if type(each) in kinds}
    blocks = {*named, *inner} - {module}
    # With manual optimization nothing can be held around the step, which steps the optimizers itself.
    return blocks, {*copies, *([module] if module.automatic_optimization else [])} - blocks


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    """The children of `module`, with a container's members in its place. FSDP2 gathers only on a `forward`."""
    for child in module.children():
        if type(child).forward is nn.Module.forward:
            yield from _callable_children(child)
        else:
            yield child


def _inside_out(module: nn.Module) -> list[nn.Module]:
    """Each submodule once, after all that it contains."""
    return list(dict.fromkeys([*(each for child in module.children() for each in _inside_out(child)), module]))


def _homes(module: LightningModule, units: Sequence[nn.Module]) -> dict[int, nn.Module]:
    """For the id of each parameter that is to be sharded, the innermost unit around all places where it is used."""
    order = {unit: number for number, unit in enumerate(units)}
    around: dict[nn.Parameter, set[nn.Module]] = {}

    def visit(each: nn.Module, outer: set[nn.Module]) -> None:
        outer = outer | {each} if each in order else outer
        for parameter in each.parameters(recurse=False):
            around[parameter] = around.get(parameter, outer) & outer
        for child in each.children():
            visit(child, outer)

    visit(module, set())
    whole = _unshardable(module)
    homes = {each: min(found, key=order.__getitem__) for each, found in around.items() if found and each not in whole}
    homes = {each: unit for each, unit in homes.items() if unit is not module or each.requires_grad}
    # FSDP2 takes one dtype for a unit's parameters, so a few norms in fp32 beside bf16 weights stay whole.
    sizes: dict[nn.Module, Counter[torch.dtype]] = {unit: Counter() for unit in units}
    for each, unit in homes.items():
        sizes[unit][each.dtype] += each.numel() * each.requires_grad
    usual = {unit: counts.most_common(1)[0][0] for unit, counts in sizes.items() if counts}
    return {id(each): unit for each, unit in homes.items() if not each.requires_grad or each.dtype == usual[unit]}


def _unshardable(module: nn.Module) -> set[nn.Parameter]:
    """What FSDP2 refuses, and what it would silently change by making a new tensor of it."""
    dense = [each for each in module.parameters() if each.layout == torch.strided and each.is_floating_point()]
    dense = [each for each in dense if each.ndim]
    addresses = Counter(each.data_ptr() for each in dense if not each.is_meta and not isinstance(each, DTensor))
    fit = {each for each in dense if each.numel() and addresses[each.data_ptr()] <= 1 and not has_hooks(each)}
    tables = [each for each in module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse]
    return (set(module.parameters()) - fit) | {each for table in tables for each in table.parameters()}


def _outermost_units(module: nn.Module) -> set[nn.Module]:
    """The outermost submodules of `module` that have been sharded so far."""
    found = ({child} if isinstance(child, FSDPModule) else _outermost_units(child) for child in module.children())
    return set().union(*found)


def _shares_a_unit(module: nn.Module) -> bool:
    """Whether a unit lies within two others. FSDP2 then needs one around both."""
    inner = Counter(each for child in module.children() for each in child.modules() if isinstance(each, FSDPModule))
    return any(count > 1 for count in inner.values())


def _gather_for_direct_calls(module: nn.Module, name: str) -> None:
    """Have each part of a held submodule gather its weights, since a hook may call one outside of a step."""
    assert isinstance(module, FSDPModule)
    for unit in Unit.adopt(module, name):
        shards = set(unit.shards)
        for part in module.modules():
            if part is not module and not shards.isdisjoint(part.parameters()):
                unit.gather_for(part)
