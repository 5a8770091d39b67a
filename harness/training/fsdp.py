"""Splitting a module's parameters over the `fsdp` group with FSDP2."""

from weakref import WeakKeyDictionary

from lightning.pytorch import LightningModule
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from harness.distributed.world import World
from harness.errors import PipelineError
from harness.layout import Layout, Ranks
from harness.training.context import Context

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")

_sharded: WeakKeyDictionary[LightningModule, tuple[Ranks, ...]] = WeakKeyDictionary()
"""A script's module stays sharded from one stage to the next, over these groups."""


def was_sharded(module: LightningModule, layout: Layout) -> bool:
    """Whether an earlier stage has sharded `module`."""
    if module in _sharded and _sharded[module] != layout["fsdp"]:
        raise PipelineError(
            "an earlier Trainer has sharded this module over other ranks; use the same layout, or build a new module "
            "and give `ckpt_path`",
            key="plugins.mesh.fsdp",
        )
    return module in _sharded


def shard(module: LightningModule, context: Context, world: World, layout: Layout) -> None:
    _sharded[module] = layout["fsdp"]
    mesh = world.device_mesh([tuple(sorted(ranks)) for ranks in layout["fsdp"]], ("replicate", "shard"))
    if len(layout["fsdp"]) == 1:
        mesh = mesh["shard"]
    # Inputs are never cast, and parameters keep their type: precision is autocast's job, as it is under DDP.
    for unit in context.hook.harness_shard_modules(module=module) or ():
        if any(not isinstance(parameter, DTensor) for parameter in unit.parameters()):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    left = {name: each for name, each in module.named_parameters() if not isinstance(each, DTensor)}
    if loose := [name for name, parameter in left.items() if parameter.requires_grad]:
        if not module.automatic_optimization:
            raise PipelineError(
                f"with manual optimization, FSDP2 cannot shard {', '.join(loose[:5])}, which no submodule's `forward` "
                "covers; move them into a submodule, or set `fsdp: 1`",
                key="plugins.mesh.fsdp",
            )
        frozen = {parameter for parameter in left.values() if not parameter.requires_grad}
        fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=frozen)
        for step in _STEPS:
            register_fsdp_forward_method(module, step)
