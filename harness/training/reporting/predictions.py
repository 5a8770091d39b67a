"""Keeping what `predict_step` returns, for a pipeline that has no writer of its own."""

from abc import ABCMeta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities import move_data_to_device
from lightning_utilities import apply_to_collection
from torch import Tensor

from harness.distributed.group import Group
from harness.training.context import Context


class _Movable(metaclass=ABCMeta):  # noqa: B024
    """A tensor, or an object such as a tokenizer's output, which Lightning moves whole instead of rebuilding it."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return callable(getattr(other, "to", None))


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
            outputs = apply_to_collection(move_data_to_device(outputs, "cpu"), (np.ndarray, _Movable), _compact)
            self._outputs.append((dataloader_idx, self._context.batch.start, outputs))

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The outputs reach rank 0 through the stage's folder, since a collective would hold several copies of them."""
        rows, self._outputs = self._outputs, []
        has_part = bool(self._control.rank and rows)
        if has_part:
            torch.save(rows, self._part(self._control.rank))
            rows.clear()
        parts = self._control.gather_object(has_part, dst=0)
        if parts is None:
            return
        for file in (self._part(rank) for rank, written in enumerate(parts) if written):
            rows += torch.load(file, weights_only=False)  # the outputs can be any objects, and this job wrote them
            file.unlink()
        if rows:
            loaders: list[list[Any]] = [[] for _ in trainer.num_predict_batches]
            for loader, _, outputs in sorted(rows, key=lambda row: row[:2]):
                loaders[loader].append(outputs)
            torch.save(loaders[0] if len(loaders) == 1 else loaders, self._context.folder / "predictions.pt")

    def _part(self, rank: int | None) -> Path:
        return self._context.folder / f"predictions-{rank}.partial"


def _compact(array: Any) -> Any:
    """A copy of a view such as `hidden[:, 0]`, which would keep all of `hidden` in memory and take it to the file."""
    if isinstance(array, np.ndarray):
        return array if array.base is None else array.copy(order="K")
    if type(array) is Tensor and array.layout == torch.strided and array.untyped_storage().nbytes() > array.nbytes:
        return array.clone()
    return array
