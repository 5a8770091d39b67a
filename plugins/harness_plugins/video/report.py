"""What becomes of finished rollouts: previews go to the loggers, and predictions into a plot of loss and drift."""

import itertools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from PIL import Image

import harness
from harness_plugins.video.rollout.base import RollsOut
from harness_plugins.video.rollout.film import Written

SCORES = "scores.json"
DRIFT = "drift.json"
ERROR_LABEL = "mean squared error, pixels in -1..1"


class _Scored(Written):
    scores: dict[str, float]


class Report(Callback):
    """Has the plugins score each rollout, and shows all ranks' rollouts on rank 0. The `video` plugin adds it."""

    def __init__(self) -> None:
        self._written: list[_Scored] = []

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if isinstance(pl_module, RollsOut) and outputs:
            self._score(trainer, outputs["rollouts"])

    def on_predict_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if isinstance(pl_module, RollsOut) and outputs:
            self._score(trainer, outputs)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(pl_module, RollsOut):
            return
        for each, logger in itertools.product(self._collect(trainer), trainer.loggers):
            key, step = f"rollout/{each['name']}", trainer.global_step
            if isinstance(logger, TensorBoardLogger):
                with Image.open(each["sheet"]) as sheet:
                    logger.experiment.add_image(key, np.array(sheet), step, dataformats="HWC")
            elif isinstance(logger, WandbLogger):
                logger.log_video(key, [each["video"]], step, format=["mp4"])

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(pl_module, RollsOut):
            return
        context = harness.context(trainer)
        errors = {each["name"]: each["errors"] for each in self._collect(trainer) if each["errors"]}
        if errors:
            (context.folder / DRIFT).write_text(json.dumps(errors))
            _plot(
                _losses(context), list(errors.values()), pl_module.rollout.given, context.folder / "loss-and-drift.png"
            )

    def _score(self, trainer: Trainer, rollouts: Sequence[Written]) -> None:
        hook = harness.context(trainer).hook
        for rollout in rollouts:
            answers = hook.harness_score_rollout(video=Path(rollout["video"]), captions=rollout["captions"])
            scores = {name: float(score) for answer in answers for name, score in answer.items()}
            self._written.append({**rollout, "scores": scores})

    def _collect(self, trainer: Trainer) -> list[_Scored]:
        """All ranks' rollouts since the last call, on rank 0, which also records their scores. Collective."""
        own, self._written = self._written, []
        everyone = harness.context(trainer).groups["world"].all_gather_object(own)
        if not trainer.is_global_zero:
            return []
        rollouts = sorted(itertools.chain(*everyone), key=lambda each: each["name"])
        _record_scores(trainer, [each for each in rollouts if each["scores"]])
        return rollouts


def _record_scores(trainer: Trainer, rollouts: Sequence[_Scored]) -> None:
    if not rollouts:
        return
    first = rollouts[0]
    folder = Path(first["video"]).parents[first["name"].count("/")]  # a name may hold the clip's subfolders
    (folder / SCORES).write_text(json.dumps({each["name"]: each["scores"] for each in rollouts}, indent=1))
    names = dict.fromkeys(name for each in rollouts for name in each["scores"])
    means = {
        f"score/{name}": fmean(each["scores"][name] for each in rollouts if name in each["scores"]) for name in names
    }
    for logger in trainer.loggers:
        logger.log_metrics(means, trainer.global_step)


def mean_by_frame(errors: Iterable[Sequence[float]]) -> list[float]:
    """Each frame's mean over the clips that are long enough to have it."""
    return [fmean(error for error in frame if error is not None) for frame in itertools.zip_longest(*errors)]


def _losses(context: harness.Context) -> dict[int, float]:
    """The training loss by step, of the stage that the transformer's weights came from."""
    for weights in context.stage.weights_from:
        if weights.submodule in ("", "transformer") and isinstance(weights.source, str):
            metrics = context.folder.parent / weights.source / "metrics.jsonl"
            lines = map(json.loads, metrics.read_text().splitlines() if metrics.exists() else [])
            return {line["step"]: line["loss"] for line in lines if "loss" in line}
    return {}


def _plot(losses: dict[int, float], errors: Sequence[Sequence[float]], given: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10 if losses else 5, 3.4), dpi=110, layout="constrained")
    *before, drift = figure.subplots(1, 2 if losses else 1, squeeze=False)[0]
    for loss in before:
        loss.plot(list(losses), list(losses.values()))
        loss.set(title="Training loss", xlabel="step", yscale="log")
    for own in errors:
        drift.plot(own, color="0.8", linewidth=0.8)
    drift.plot(mean_by_frame(errors), label=f"mean of {len(errors)}")
    drift.axvspan(0, max(given - 1, 0), color="0.92", label="given")
    drift.set(title="Drift from the true video", xlabel="frame", ylabel=ERROR_LABEL, ylim=0)
    drift.legend(loc="upper left")
    figure.savefig(path)
