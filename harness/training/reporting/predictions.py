"""Keeping what `predict_step` returns, for a pipeline that has no writer of its own."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities import move_data_to_device

from harness.distributed.group import Group
from harness.training.context import Context


class SavePredictions(Callback):
    """Writes `predictions.pt`: what `Trainer.predict` returns in one process."""

    def __init__(self, context: Context, control: Group) -> None:
        self._context, self._control = context, control
        self._outputs: list[tuple[int, int, Any]] = []

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if outputs is not None and not any(isinstance(callback, BasePredictionWriter) for callback in callbacks):
            self._outputs.append((dataloader_idx, self._context.batch.start, move_data_to_device(outputs, "cpu")))

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        gathered = self._control.gather_object(self._outputs, dst=0)
        if gathered and any(gathered):
            loaders: list[list[Any]] = [[] for _ in trainer.num_predict_batches]
            for loader, _, outputs in sorted((row for rows in gathered for row in rows), key=lambda row: row[:2]):
                loaders[loader].append(outputs)
            torch.save(loaders[0] if len(loaders) == 1 else loaders, self._context.folder / "predictions.pt")
