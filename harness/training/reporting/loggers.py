"""`metrics.jsonl`, and loggers that go on with the same run after a resume."""

import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import rank_zero_only

from harness.pipeline import Target
from harness.pipeline.arguments.target import build
from harness.training.files import read_json, write_json
from harness.training.reporting import experiments

METRICS = "metrics.jsonl"
_VERSIONS = "loggers.json"
_RUN_ARGUMENTS = {TensorBoardLogger: ("version",), WandbLogger: ("id", "version"), MLFlowLogger: ("run_id",)}

log = logging.getLogger(__name__)


class MetricsFile(DummyLogger):
    """One line for each step: values that come for the same step again are merged into its line."""

    def __init__(self, folder: Path, keep_bytes: int) -> None:
        super().__init__()
        self.evaluation_step: Callable[[], int | None] = lambda: None
        """Lightning numbers the batches of evaluation apart from the steps; this gives the step for them."""
        self._path = folder / METRICS
        self._row: dict[str, Any] = {}
        self._row_start = self._size = 0
        self._cut(keep_bytes)

    @property
    def save_dir(self) -> str:
        return str(self._path.parent)

    @contextmanager
    def attached(self, trainer: Any) -> Iterator[None]:
        """Be the last of the Trainer's loggers for a while."""
        self.evaluation_step = lambda: trainer.logged_step if trainer.evaluating else None
        trainer.loggers = [*trainer.loggers, self]
        try:
            yield
        finally:
            trainer.loggers = [logger for logger in trainer.loggers if logger is not self]

    def mark(self, *, row_stays_open: bool) -> tuple[int, dict[str, Any] | None]:
        """For a checkpoint: how many bytes are final, and the last row if later values may still be merged into it."""
        if row_stays_open and self._row:
            return self._row_start, json.loads(json.dumps(self._row, default=str))
        return self._size, None

    @rank_zero_only
    def _cut(self, size: int) -> None:
        with self._path.open("a+b") as file:
            file.seek(0)
            kept = file.read(size)
            self._size = self._row_start = kept.rfind(b"\n") + 1
            file.truncate(self._size)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        current = self.evaluation_step()
        step = step if current is None else current
        if step != self._row.get("step", -1):
            self._row, self._row_start = {"step": step}, self._size
        self._row |= {name: _number(value) for name, value in metrics.items() if name != "step"}
        with self._path.open("r+b") as file:
            file.seek(self._row_start)
            file.write(json.dumps(self._row, ensure_ascii=False, default=str).encode() + b"\n")
            self._size = file.truncate()


class _DefaultTensorBoard(TensorBoardLogger):
    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """They may hold secrets from the environment, and `pipeline.yaml` has the rest."""


@rank_zero_only
def flush(trainer: Trainer) -> None:
    """Write out what the loggers have buffered."""
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.flush()
        else:
            logger.save()


def _number(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def users_loggers(setting: Any, folder: Path, resumed_at: int | None) -> list[Logger]:
    """The loggers that `trainer.logger` asks for; by default TensorBoard, in the stage's folder.

    `resumed_at` is the first step that is logged again, if the stage is resumed.
    """
    resumed = resumed_at is not None
    purge_step = resumed_at or 0  # hides what an earlier attempt logged after its checkpoint
    if setting is None or setting is True:
        return [_DefaultTensorBoard(folder, name="", version="", default_hp_metric=False, purge_step=purge_step)]
    if setting is False:
        return []
    listed = list(setting) if isinstance(setting, list | tuple) else [setting]
    versions = _earlier_runs(folder) if resumed else {}
    loggers = []
    for each in listed:
        if isinstance(each, Target) and isinstance(each.cls, type):
            names = next((names for cls, names in _RUN_ARGUMENTS.items() if issubclass(each.cls, cls)), ())
            if issubclass(each.cls, WandbLogger):
                others = [record for record in folder.parent.glob(f"*/{_VERSIONS}") if record.parent != folder]
                each = replace(each, arguments=experiments.arguments_for_stage(each.arguments, others, folder.name))
            if names and each.cls.__name__ in versions and all(each.arguments.get(name) is None for name in names):
                each = replace(each, arguments={**each.arguments, names[0]: versions[each.cls.__name__]})
            if each.cls is TensorBoardLogger and resumed:
                each = replace(each, arguments={"purge_step": purge_step, **each.arguments})
        loggers.append(build(each))
    return loggers


def _earlier_runs(folder: Path) -> dict[str, Any]:
    versions = read_json(folder / _VERSIONS)
    if versions is None and (folder / _VERSIONS).exists():
        log.warning("%s is damaged, so the loggers start new runs.", folder / _VERSIONS)
    return versions or {}


@rank_zero_only
def remember_runs(loggers: list[Logger], folder: Path) -> None:
    resumable = [logger for logger in loggers if isinstance(logger, tuple(_RUN_ARGUMENTS)) and logger.version != ""]
    if resumable:
        write_json(folder / _VERSIONS, {type(logger).__name__: logger.version for logger in resumable})
