"""From a module that has just been built to one that is ready for its first batch."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

from lightning.pytorch import LightningModule
from torch import nn
from torch.distributed.tensor import DTensor

from harness.errors import PipelineError
from harness.training import fsdp, replicas, seeding
from harness.training.checkpoints import frozen
from harness.training.checkpoints.checkpointer import Checkpointer
from harness.training.checkpoints.restorer import Restorer
from harness.training.context import Context
from harness.training.lightning.trainer import StageTrainer
from harness.training.state import Samples

_transformed: WeakKeyDictionary[LightningModule, list[str]] = WeakKeyDictionary()
"""The plugins that have changed a module. A script's goes through several stages, and must be changed only once."""


def prepare_model(trainer: StageTrainer, restorer: Restorer, checkpointer: Checkpointer | None) -> Iterator[None]:
    """The whole sequence, for every action. The strategy's `setup` starts it.

    By then the module has been built, and Lightning has called `prepare_data`, `setup` and `configure_model`.
    """
    module, strategy, context = trainer.lightning_module, trainer.strategy, trainer.context
    layout, fits = strategy.runtime.layout, context.stage.action == "fit"
    trainer.world.guard.begin("loading", patient=True)

    transform(module, context)

    if _has_lazy_parameters(module):  # they get their shapes from their weights, and cannot be sharded without
        restorer.load_weights_from(module, frozen.sample_parameters(module))
    # Frozen parameters are recognised by a few of their values, which are at hand only while they are whole.
    frozen_names, samples = set[str](), Samples()
    if restorer.needs_samples:
        frozen_names, samples = frozen.names(module), frozen.sample_parameters(module)
    strategy.convert_module()
    sharded_itself = _has_sharded_parameters(module)
    if not fsdp.was_sharded(module, layout) and trainer.world.size > 1:
        if sharded_itself or context.groups["fsdp"].size > 1:
            replicas.take_first_ranks(module, trainer.world)
        if not sharded_itself and context.groups["fsdp"].size > 1:
            fsdp.shard(module, context, trainer.world, layout)
    strategy.note_sharding(by_us=fsdp.was_sharded(module, layout))

    # As in Lightning, weights are loaded before DDP wraps the module, since `on_load_checkpoint` may add parameters.
    reproducible = restorer.load_weights(trainer, samples, frozen_names)
    strategy.model_to_device()
    strategy.replicate()

    if fits and checkpointer:
        checkpointer.start(trainer, reproducible, restorer.step)
    if fits:
        strategy.setup_optimizers(trainer)
    if fits and checkpointer:
        checkpointer.note_horizon(trainer, restorer.horizon)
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


def _has_sharded_parameters(module: nn.Module) -> bool:
    return any(isinstance(each, DTensor) for each in module.parameters())


def _has_lazy_parameters(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, module.parameters()))
