"""The Trainer's helpers for data, checkpoints and signals."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.data_connector import _DataConnector, _worker_check
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import DataLoader, SequentialSampler

from harness.training import optimizers
from harness.training.data.subclasses import follows_its_sampler, overrides_iteration

if TYPE_CHECKING:
    from harness.training.lightning.trainer import StageTrainer


class DataConnector(_DataConnector):
    trainer: "StageTrainer"

    def prepare_data(self) -> None:
        """Call `prepare_data` on the ranks that Lightning would, but make the others wait where the guard sees it."""
        trainer = self.trainer
        owners = (
            (trainer.datamodule, call._call_lightning_datamodule_hook),
            (trainer.lightning_module, call._call_lightning_module_hook),
        )
        for owner, call_hook in owners:
            if owner is not None and is_overridden("prepare_data", owner):
                if trainer.local_rank == 0 and (owner.prepare_data_per_node or trainer.node_rank == 0):
                    with isolate_rng(include_cuda=False):  # `setup` must draw alike on all ranks
                        call_hook(trainer, "prepare_data")
                trainer.world.control.barrier()

    def _prepare_dataloader(self, dataloader: object, shuffle: bool, mode: RunningStage) -> object:
        loop = mode.dataloader_prefix or ""
        if not self.trainer.starter.supervised:  # Lightning gives this advice only for a loader that is not wrapped
            _worker_check(self.trainer, dataloader, f"{loop}_dataloader")
            if mode == RunningStage.TRAINING:
                self._warn_if_unshuffled(dataloader)
        stage_data = self.trainer.stage_data
        if not (isinstance(dataloader, DataLoader) and overrides_iteration(dataloader)):
            return stage_data.wrap(dataloader, loop)
        if (self.trainer.shards_loaders or self.trainer.world_size == 1) and follows_its_sampler(dataloader):
            return stage_data.wrap(dataloader, loop)
        if self.trainer.context.groups["dp"].size > 1 and self.trainer.shards_loaders:
            rank_zero_warn(
                f"{type(dataloader).__name__} iterates in a way of its own, so it is sharded as Lightning would: a "
                "`DistributedSampler` repeats samples to fill the last batches, and these count in evaluation."
            )
            dataloader = super()._prepare_dataloader(
                dataloader, type(dataloader.sampler) is not SequentialSampler, mode
            )
        return stage_data.wrap(dataloader, loop, by_index=False)

    def _warn_if_unshuffled(self, loader: object) -> None:
        trainer = self.trainer
        in_order = isinstance(loader, DataLoader) and type(loader.sampler) is SequentialSampler
        if in_order and trainer.world_size > 1 and trainer.shards_loaders and not trainer.overfit_batches:
            rank_zero_warn(
                "The training loader does not shuffle. Lightning's DDP would shuffle it unasked, but harness.Trainer "
                "keeps the order that one process has; set `shuffle=True` unless that is meant."
            )


class CheckpointConnector(_CheckpointConnector):
    """Leaves the moment of loading to `prepare_model`, which first transforms and shards the module."""

    trainer: "StageTrainer"
    _requested: tuple[Any, bool | None] = (None, None)

    def _parse_ckpt_path(self, state_fn: TrainerFn, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        ours = self.trainer.starter.last_checkpoint() if ckpt_path == "last" else None
        with warnings.catch_warnings(action="ignore") if ours else nullcontext():
            found = super()._parse_ckpt_path(state_fn, ckpt_path, *args, **kwargs)
        return found or (None if state_fn == TrainerFn.FITTING else ours)  # `fit` continues from ours unasked

    def _restore_modules_and_callbacks(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        self._ckpt_path, self._requested = checkpoint_path, (checkpoint_path, weights_only)
        if not self.trainer.strategy.running:
            self.load_requested()

    def load_requested(self) -> int | None:
        """Load the file that a script gave as `ckpt_path`, as Lightning does. Returns its step, if there is one."""
        path, weights_only = self._requested
        if not path or (isinstance(path, str | Path) and Path(path).is_dir()):
            return None
        super()._restore_modules_and_callbacks(path, weights_only)
        return int(self._loaded_checkpoint.get("global_step", 0))

    def load(self, checkpoint: dict[str, Any], path: Path) -> None:
        """Restore the module, the data module and the callbacks. Lightning restores the rest after `on_fit_start`."""
        self._ckpt_path, self._loaded_checkpoint = str(path), checkpoint
        self.restore_model()
        self.restore_datamodule()
        self.restore_callbacks()

    @contextmanager
    def restoring_around_weights(self, checkpoint: dict[str, Any], callbacks: list[Callback]) -> Iterator[None]:
        """Call the loading hooks in Lightning's order, while the caller loads the weights."""
        trainer, everyones = self.trainer, self.trainer.callbacks
        call._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)
        yield
        self._loaded_checkpoint, trainer.callbacks = checkpoint, callbacks
        try:
            self.restore_datamodule()
            self.restore_callbacks()
        finally:
            self._loaded_checkpoint, trainer.callbacks = {}, everyones

    def restore_optimizers(self) -> None:
        """First bring the optimizers to the shape that they had, which hooks may have changed in training."""
        trainer, saved = self.trainer, self._loaded_checkpoint.get(optimizers.KEY)
        if saved is None:
            super().restore_optimizers()
            return
        if not optimizers.have_kinds(trainer.optimizers, saved):  # by now, `configure_optimizers` sees the right epoch
            trainer.strategy.setup_optimizers(trainer)
        optimizers.regroup(trainer.lightning_module, trainer.optimizers, saved)
        super().restore_optimizers()
        optimizers.restore_inner(trainer.lightning_module, trainer.optimizers, saved)
        trainer.fit_loop.saved_optimizers = saved

    def restore(self, *args: Any, **kwargs: Any) -> None:
        """Restore as usual, but keep a checkpoint that is half restored when a search in `on_fit_start` ends."""
        pending = self._ckpt_path, self._loaded_checkpoint
        super().restore(*args, **kwargs)
        if pending[1]:
            self._ckpt_path, self._loaded_checkpoint = pending


class SignalConnector(_SignalConnector):
    trainer: "StageTrainer"

    def register_signal_handlers(self) -> None:
        """Register Lightning's handlers only where ours do not listen. They communicate from inside the handler."""
        if not self.trainer.stop.listens:
            super().register_signal_handlers()
