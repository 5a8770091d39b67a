"""The plugin contract.

A plugin is a class. Its typed constructor arguments are its settings, and its methods marked `@harness.hookimpl`
implement any of the hooks below, each taking those arguments that it needs. A plugin is built anew for each stage, on
every rank, and once more to check the pipeline, so its constructor should do nothing but keep and check settings.

Plugins are called in the order in which the pipeline lists them. Where a hook wants *one answer*, `None` is no answer,
an implementation marked `trylast=True` is a fallback that is asked only if no other answers, and two other answers are
an error. pluggy makes the calls, so `wrapper=True`, `optionalhook=True`, `specname` and tracing work as they do there.
Of several wrappers, the first that is listed is the outermost.

docs/architecture.md has the order in which a run calls these hooks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import pluggy

if TYPE_CHECKING:
    from pathlib import Path

    from lightning.pytorch import Callback, LightningDataModule, LightningModule
    from torch import Tensor
    from torch.nn import Module

    from harness.distributed.group import Group
    from harness.layout import Layout
    from harness.pipeline import Stage
    from harness.training.context import Context

hookspec = pluggy.HookspecMarker("harness")
hookimpl = pluggy.HookimplMarker("harness")

Entries = TypeVar("Entries")


class Share(NamedTuple):
    """What one replica gets of one global micro-batch: the batches that all replicas work on at the same time."""

    indices: Sequence[Any]
    """The samples to load. Empty if this replica gets none; it then runs a batch that counts for nothing."""
    real: int
    """How many of `indices`, from the front, are real. The others are padding."""
    start: int
    """How many real samples of the global micro-batch come before this replica's."""
    total: int
    """How many real samples the global micro-batch has, over all replicas."""


@hookspec
def harness_add_hooks(manager: pluggy.PluginManager) -> None:
    """Declare hooks of this plugin's own, with `manager.add_hookspecs(namespace)`. Mark them `@harness.hookspec`.

    Called before any other hook, wherever a stage's plugins are built. It may not communicate. Other plugins can then
    implement these hooks, and `context.hook` calls them.
    """


@hookspec
def harness_setup_groups(layout: Layout) -> None:
    """Declare groups of ranks, with `layout.add(name, groups)`.

    Called on every rank before each stage, and by `harness plan`, where hosts are placeholders. It must be pure: no
    communication, and the same declarations everywhere. Groups of earlier plugins can be read from `layout`.
    """


@hookspec(firstresult=True)
def harness_vae_groups(layout: Layout) -> Sequence[Sequence[int]] | None:
    """Return the groups of ranks that share a VAE, which become the group `vae`. One answer; without, no rank shares.

    Called right after `harness_setup_groups`, wherever that is called, and pure like it.
    """


@hookspec
def harness_plan(stage: Stage, layout: Layout, plugins: Mapping[str, object]) -> Iterable[str] | None:
    """Check a stage against its finished layout, and return lines for `harness plan`.

    Called before any rank starts, by `harness plan` and `harness run`; raise `harness.PipelineError` to refuse the
    stage. It may not communicate, and may need no GPU, data or weights. `plugins` holds the stage's plugins by name.
    """


@hookspec
def harness_check_inputs(stage: Stage, folder: Path, layout: Layout, plugins: Mapping[str, object]) -> str | None:
    """Check the files that a stage reads; raise `harness.PipelineError` to refuse them. May return their fingerprint.

    Called by `harness run` on the first node, before any rank starts, for each stage. It may not communicate. `folder`
    is the stage's folder in the run folder; what earlier stages write may not be there yet. If the fingerprint differs
    from the last run's, a stage with checkpoints is refused as having changed data, and any other runs again in place.
    """


@hookspec
def harness_callbacks() -> Sequence[Callback] | None:
    """Return Lightning callbacks, which run before the pipeline's own.

    Called on every rank as a stage's Trainer is built. It may not communicate; the callbacks may. Their `state_dict()`
    is the place for checkpointed state that all ranks share. A tensor in it that is keyed by a parameter's name and
    has its shape is saved and restored sharded like that parameter.
    """


@hookspec
def harness_transform_model(module: LightningModule, context: Context) -> None:
    """Change `module` in place: swap layers, add adapters, turn on activation checkpointing.

    Called on every rank for every stage, after `configure_model` and before the module is sharded and its weights are
    loaded. It may communicate, and must make the same changes on all ranks. `harness export` calls it too, in a single
    process where every group has one rank.
    """


@hookspec(firstresult=True)
def harness_shard_modules(module: LightningModule) -> Sequence[Module] | None:
    """Return the submodules that FSDP2 gathers and frees one at a time, inner ones first. One answer.

    Called on every rank after `harness_transform_model`, if the group `fsdp` has more than one rank and the module is
    not sharded yet. It may not communicate. All ranks must call these submodules alike. Trainable parameters outside
    of them are sharded too, and gathered for a whole step.
    """


@hookspec(firstresult=True)
def harness_fsdp_options() -> Mapping[str, Any] | None:
    """Return keyword arguments for torch's `fully_shard`, such as `mp_policy`. One answer.

    Called wherever `harness_shard_modules` is, and pure. With `reshard_after_forward=False`, memory is taken to be
    plentiful, and gradients are reduced only on the last of the batches that a step accumulates.
    """


@hookspec
def harness_pretrained_weights(module: LightningModule) -> Mapping[str, Tensor] | None:
    """Return values for parameters and buffers that `module` has on the `meta` device, by their names in it.

    Called on every rank if there are any, once they are sharded and while they are still on `meta`. `weights_from` or a
    checkpoint is loaded over them. It may not communicate. Return tensors that are mapped from files, as safetensors'
    are: each rank then reads only its own part. Checkpoints leave out those that stay frozen.
    """


@hookspec(firstresult=True)
def harness_batch_sampler(
    batches: Iterable[Sequence[Any]], batch_size: int | None, rank: int, size: int, training: bool
) -> Iterable[Share] | None:
    """Shard an epoch's `batches`: return what replica `rank` of `size` gets of each global micro-batch. One answer.

    Called on every rank, for each epoch of each map-style loader. `batches` is the same on all ranks and can be
    iterated more than once; after a resume on another layout it holds the batches not yet consumed. `batch_size` is
    `None` where the loader states none. Give the result a length if `batches` has one.

    It must be pure, since a resume calls it again for any rank to learn what was consumed. All replicas must get the
    same number of shares, and unless `training`, each sample must be real in exactly one.
    """


@hookspec(firstresult=True)
def harness_gather_buffer(entries: Entries, step: int, groups: Mapping[str, Group]) -> Entries | None:
    """Turn the entries that this rank made into the entries that it should store. One answer.

    Called on every rank each time that a module adds to its buffer, with or without entries, so it may run
    collectives on `groups`. `entries` is a `harness_plugins.gather_buffer.Entries`, and `step` the optimizer step.
    """


@hookspec(firstresult=True)
def harness_parallelize_vae(vae: Module, group: Group) -> Module | None:
    """Return a stand-in for a frozen `vae` whose `encode` and `decode` share their work over `group`. One answer.

    Called on every rank by a module that has a VAE, once its weights are loaded and on their device. It may
    communicate, and leaves `vae` as it is. All members then call `encode` and `decode` together, with the same input
    or each with its own, and each gets the result for its input. The stand-in may also offer `decode_stream`, as
    `distvae`'s does; without it, each rank decodes a Wan rollout alone.
    """


@hookspec
def harness_save_state(folder: Path, groups: Mapping[str, Group]) -> None:
    """Write state that differs by rank, or is too large to copy, into a checkpoint.

    Called on every rank between two optimizer steps; training waits for it, and it may communicate. `folder` is this
    plugin's own and the same on all ranks, so name files by rank. It is also called before a long
    validation, for a checkpoint that is dropped again unless a signal comes.
    """


@hookspec
def harness_defer_state(folder: Path) -> Callable[[bool], None] | None:
    """Return a function that writes, in the background, what the next `harness_save_state` into `folder` leaves to it.

    Called on every rank right before that, and only for a checkpoint of the run: anyone else who saves the plugin's
    state expects it whole at once. The function runs in the thread that writes checkpoints, and this one is not whole
    before it returns. Training goes on meanwhile, so it may not communicate. Its argument is false if the checkpoint
    is dropped: then it writes nothing, and only lets go of what the plugin kept for it.
    """


@hookspec
def harness_load_state(folder: Path, groups: Mapping[str, Group]) -> None:
    """Read what `harness_save_state` wrote, perhaps on another layout or with other settings.

    Called on every rank of a resumed stage, after `on_fit_start` and before the first step, if the checkpoint has
    state of this plugin. It may communicate.
    """


@hookspec
def harness_checkpoint_saved(folder: Path) -> None:
    """See the checkpoint in `folder`, which has just become whole. The outdated ones have been removed.

    Called on rank 0, in the thread that writes checkpoints, so it may not communicate. Training goes on meanwhile, but
    the next checkpoint waits for it. A `Stage.scratch` calls neither this hook nor the next two.
    """


@hookspec
def harness_fetch_run(folder: Path) -> None:
    """Fill the run folder `folder`, which holds no run yet, with one from elsewhere. The job then continues that.

    Called before anything reads the folder, in the one process that holds it: the first launcher, or a script's rank 0.
    It may not communicate, and the instance need not be one that a rank uses.
    """


@hookspec
def harness_release_run(folder: Path) -> None:
    """See the run folder as a job, or a script's call, leaves it: finished, stopped or failed.

    Called in the same process as `harness_fetch_run`, once the run's records are written. It may not communicate.
    """


@hookspec(firstresult=True)
def harness_export(module: LightningModule, folder: Path) -> Path | None:
    """Write `module` to `folder` in a format of its own, and return what was written. One answer.

    Called by `harness export` in a single process without a Trainer, after `configure_model`, with whole weights on
    the CPU. Without an answer, the module's state dict is written as safetensors.
    """


@dataclass
class DryRun:
    """A stage that `harness estimate` is about to run on tensors without values. Plugins change it in place."""

    module: LightningModule
    """Built, but not yet configured."""
    data: LightningDataModule | None
    """Replace it with one that needs no files, and whose batches have the real shapes."""
    host_bytes: int = 0
    """Add what a plugin will come to hold on the host, for one rank."""
    checkpoint_bytes: int = 0
    """Add what a plugin will come to write into a checkpoint, over all ranks."""
    repeats: float = 1
    """How often the work that runs from now on counts. A loop that is cut short sets this for its last turn."""
    notes: list[str] = field(default_factory=list)
    """Say what the figures leave out."""


@hookspec
def harness_estimate(dry_run: DryRun) -> None:
    """Stand in for what a stage needs and `harness estimate` lacks, such as data, weights or values.

    Called only by `harness estimate`, once the module and the data module are built, in a process that stands for
    rank 0 and ends with the estimate. It may not communicate. A plugin may keep `dry_run` and add to it during a step.
    """
