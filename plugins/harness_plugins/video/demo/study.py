"""Comparing the drift of several ways to train, over several runs of each, in one plot and one table."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from numpy.typing import NDArray
from pydantic import PositiveInt

import harness
from harness_plugins.video.module import VideoDiffusion
from harness_plugins.video.report import DRIFT, ERROR_LABEL, mean_by_frame

Curves = Mapping[str, NDArray[np.float64]]
"""For each arm, [runs, frames]: the error as a mean over the clips."""


class DriftStudy(Callback):
    """Writes `drift-study.png` and `drift-study.md` into the run folder, from the stages that have rolled out so far.

    Give it to each of those stages, so that the summary is up to date whichever of them ran last.

    Args:
        arms: For each label, the `predict` stages of its runs. They need `model.rollout.compare`.
        trained_frames: The length of a training clip.
    """

    def __init__(self, arms: Mapping[str, Sequence[str]], trained_frames: PositiveInt) -> None:
        self.arms, self.trained_frames = arms, trained_frames

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # This runs in `teardown` because in `on_predict_end` the stage's own errors may not be written yet.
        if not trainer.is_global_zero or not isinstance(pl_module, VideoDiffusion):
            return
        folder, given = harness.context(trainer).folder.parent, pl_module.rollout.given
        if curves := read_curves(folder, self.arms):
            block = pl_module.block_frames * pl_module.geometry.time_stride
            (folder / "drift-study.md").write_text(table(curves, given, block, self.trained_frames), "utf-8")
            _plot_study(curves, given, self.trained_frames, folder / "drift-study.png")


def read_curves(folder: Path, arms: Mapping[str, Sequence[str]]) -> Curves:
    """The errors of those stages that have rolled out, all cut to the length of the shortest rollout."""
    found: dict[str, list[list[float]]] = {}
    for label, stages in arms.items():
        for stage in stages:
            file = folder / stage / DRIFT
            if file.exists():
                found.setdefault(label, []).append(mean_by_frame(json.loads(file.read_text()).values()))
    frames = min((len(run) for runs in found.values() for run in runs), default=0)
    return {label: np.array([run[:frames] for run in runs]) for label, runs in found.items()}


def table(curves: Curves, given: int, block: int, trained: int) -> str:
    """Rows for the first block that is made, the rest of the training length, and each doubling of that length."""
    frames = next(iter(curves.values())).shape[1]
    ends = {min(end, frames) for end in (given + block, *(trained << n for n in range(frames.bit_length() + 1)))}
    rows = [["frames", *(f"{label} (n = {len(runs)})" for label, runs in curves.items())], ["---"] * (len(curves) + 1)]
    start = given
    for end in sorted(end for end in ends if end > given):
        means = (runs[:, start:end].mean(axis=1) for runs in curves.values())
        rows.append([f"{start + 1} to {end}", *(f"{m.mean():.4f} ({m.min():.4f} to {m.max():.4f})" for m in means)])
        start = end
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _plot_study(curves: Curves, given: int, trained: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    for label, runs in curves.items():
        frames, made = np.arange(given, runs.shape[1]) + 1, runs[:, given:]
        (mean,) = axes.plot(frames, made.mean(axis=0), linewidth=2, label=f"{label} (n = {len(runs)})")
        axes.plot(frames, made.T, color=mean.get_color(), linewidth=0.7, alpha=0.4)
    axes.axvline(trained, color="0.5", linestyle=":", label="training length")
    axes.set_xscale("log", base=2)
    axes.set(title="Drift from the true video: each run, and their mean", xlabel="frame", ylabel=ERROR_LABEL)
    axes.set_yscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend(loc="upper left")
    figure.savefig(path)
