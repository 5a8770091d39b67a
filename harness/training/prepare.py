"""From a module that has just been built to one that is ready for its first batch."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from harness.compat import system
from harness.compat.modules import writes
from harness.errors import PipelineError
from harness.training import empty, fsdp, replaced, replicas, seeding, tensors
from harness.training.checkpoints import frozen
from harness.training.checkpoints.checkpointer import Checkpointer
from harness.training.checkpoints.restorer import Restorer
from harness.training.context import Context, topology
from harness.training.gradients import is_split_by_tensor_peers
from harness.training.initialising import initialise
from harness.training.lightning.trainer import StageTrainer
from harness.training.state import Samples

_transformed: WeakKeyDictionary[LightningModule, list[str]] = WeakKeyDictionary()
"""The plugins that have changed a module. A script's goes through several stages, and must be changed only once."""

log = logging.getLogger(__name__)


def prepare_model(trainer: StageTrainer, restorer: Restorer, checkpointer: Checkpointer | None) -> Iterator[None]:
    """Transform, shard, load and replicate the module, whatever the action. The strategy's `setup` starts this.

    By then the module has been built, and Lightning has called `prepare_data`, `setup` and `configure_model`.
    """
    module, strategy, context = trainer.lightning_module, trainer.strategy, trainer.context
    layout, fits = strategy.runtime.layout, context.stage.action == "fit"
    trainer.world.guard.begin("loading", patient=True)

    if topology(context).tensor_peers.size > 1 and module not in _transformed:  # while there are no parts yet
        replicas.take_first_ranks(module, trainer.world)
    constructed = _writes_on_meta(module)
    with replaced.noted(module):
        transform(module, context)
    constructed = _writes_on_meta(module) | constructed

    if _has_lazy_parameters(module):  # they get their shapes from their weights, and cannot be sharded without
        restorer.load_weights_from(module, frozen.sample_parameters(module))
    # Frozen parameters are recognised by a few of their values, which are at hand only while they are whole.
    frozen_names, samples = set[str](), Samples()
    if restorer.needs_samples:
        frozen_names, samples = frozen.names(module), frozen.sample_parameters(module)
        samples |= _sample_the_rest(module, context)
    strategy.convert_module()
    sharded_itself = _has_sharded_itself(module, context)
    if not fsdp.was_sharded(module, layout) and trainer.world.size > 1:
        _warn_if_nothing_is_split(module, context)
        if sharded_itself or context.groups["fsdp"].size > 1:
            replicas.take_first_ranks(module, trainer.world)
        if not sharded_itself and context.groups["fsdp"].size > 1:
            fsdp.shard(module, context, layout)
    strategy.note_sharding(by_us=fsdp.was_sharded(module, layout))

    # As in Lightning, weights are loaded before DDP wraps the module, since `on_load_checkpoint` may add parameters.
    device, offered = strategy.root_device, _ask_for_pretrained(module, context)
    with empty.allocated(module, device, torch.device("cpu") if fsdp.offloads(module) else device) as were_on_meta:
        if were_on_meta and device.type == "cpu" and fsdp.was_sharded(module, layout):
            system.give_back_freed_tensors()
        if were_on_meta:
            samples |= _load_pretrained(module, were_on_meta, offered, context, sampled=samples)
        reproducible = restorer.load_weights(trainer, samples, frozen_names)
        if were_on_meta:
            unfilled = empty.unfilled(module, trainer.world.control)
            initialise(module, unfilled, constructed, seeding.derive(context.stage.seed, "initialise"))
            drawn = set(unfilled.values())  # these are saved, frozen or not
            named = tensors.parameters(module)
            reproducible = {name: each for name, each in reproducible.items() if named.get(name) not in drawn}
    strategy.model_to_device()
    strategy.replicate()

    if fits and checkpointer:
        checkpointer.start(trainer, reproducible, restorer.step)
    if fits:
        strategy.setup_optimizers(trainer)
    if fits and checkpointer:
        checkpointer.note_horizon(trainer, restorer.horizon)
    restorer.after_building_optimizers(trainer)
    strategy.setup_precision_plugin()
    if fits and checkpointer:
        trainer.fit_loop.history.before_opening_hooks()

    yield  # Lightning calls `on_fit_start`, and then restores the optimizers, the schedulers and the loops' counters.

    restorer.restore_training_state(trainer)


def transform(module: LightningModule, context: Context) -> None:
    """Let the plugins change the module in place."""

    def refuse_answer(plugin: str, answer: object) -> None:
        if answer is not None and answer is not module:
            raise PipelineError("harness_transform_model must change the module in place, and return nothing")

    plugins = context.hook.implementers("harness_transform_model")
    if not plugins or _transformed.get(module) == plugins:
        return
    if module in _transformed:
        raise PipelineError(
            f"the plugins {_transformed[module]} have changed this module already; list the same, or build a new one",
            key="plugins",
        )
    _transformed[module] = plugins
    # Checkpoints leave frozen weights out, so random ones must come out the same in each stage and in an export.
    seeding.reseed(seeding.derive(context.stage.seed, "transform"))
    context.hook.reviewed("harness_transform_model", refuse_answer, module=module, context=context)


def load_whole(module: LightningModule, context: Context, load: Callable[[Samples], None]) -> None:
    """The loading alone, for a process without a Trainer. `load` gets samples of the parameters, and fills them."""
    samples, cpu = frozen.sample_parameters(module) | _sample_the_rest(module, context), torch.device("cpu")
    offered = _ask_for_pretrained(module, context)
    with empty.allocated(module, cpu, cpu) as were_on_meta:
        if were_on_meta:
            samples |= _load_pretrained(module, were_on_meta, offered, context, sampled=samples)
        load(samples)
        unfilled = empty.unfilled(module, context.groups["world"])
        initialise(module, unfilled, {}, seeding.derive(context.stage.seed, "initialise"))


def _ask_for_pretrained(module: LightningModule, context: Context) -> dict[str, Tensor]:
    """The plugins are asked while they can still see which tensors are on `meta`."""
    answers = context.hook.harness_pretrained_weights(module=module) if empty.on_meta(module) else []
    return {name: value for answer in answers for name, value in answer.items()}


def _load_pretrained(
    module: LightningModule,
    were_on_meta: Mapping[str, Tensor],
    offered: dict[str, Tensor],
    context: Context,
    sampled: Collection[str],
) -> Samples:
    """Fill in what was `offered`, and return samples of it for those stored names that are `sampled`."""
    empty.fill_pretrained(were_on_meta, offered)
    source_of = {were_on_meta[name]: value for name, value in offered.items()}
    filled = {name: each for name, each in tensors.parameters(module).items() if name in sampled and each in source_of}
    # A checksum reads all of a tensor, so the ranks share that work.
    everyone = context.groups["world"]
    mine = [name for name, rank in tensors.balance(filled, everyone.size).items() if rank == everyone.rank]
    samples = {name: frozen.sample_as(filled[name], source_of[filled[name]]) for name in mine}
    offered.clear()  # or its files would stay mapped for the whole stage
    return {name: each for part in everyone.all_gather_object(samples) for name, each in part.items()}


def _sample_the_rest(module: nn.Module, context: Context) -> Samples:
    """Sample the parameters that `frozen.sample_parameters` leaves out: those on `meta`, and split frozen ones.

    Collective.
    """
    samples = Samples()
    for name, each in tensors.parameters(module).items():
        if not nn.parameter.is_lazy(each) and each.is_meta:
            samples[name] = frozen.unknown(exact=not each.requires_grad)
        elif is_split_by_tensor_peers(each, context) and not each.requires_grad:
            samples[name] = frozen.sample(each)
    return samples


def _writes_on_meta(module: nn.Module) -> dict[str, int]:
    return {name: writes(each) for name, each in empty.on_meta(module).items()}


def _has_sharded_itself(module: nn.Module, context: Context) -> bool:
    """What tensor parallelism has split, FSDP2 can shard further."""
    return any(
        isinstance(each, DTensor) and not is_split_by_tensor_peers(each, context) for each in module.parameters()
    )


def _warn_if_nothing_is_split(module: nn.Module, context: Context) -> None:
    """Tensor peers get the same batch, so unless they split a layer they only repeat each other's work."""
    peers = topology(context).tensor_peers.size
    if peers > 1 and not any(isinstance(each, DTensor) for each in module.parameters()):
        log.warning(
            "`tp` is %d, but no layer is split, so the ranks of each `tp` group repeat each other's work. Add the "
            "`tensor_parallel` plugin, or set `plugins.mesh.tp=1`.",
            peers,
        )


def _has_lazy_parameters(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, module.parameters()))
