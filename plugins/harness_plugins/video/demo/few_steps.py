"""Comparing a distilled student with its base on the quickstart's orbits, in one picture and one table.

Videos are made from no frames. Continuing given ones has one right answer, for which fewer steps do better anyway.
"""

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from pydantic import PositiveInt
from torch import Tensor

import harness
from harness_plugins.video.demo.orbits import PERIOD, orbit_clip
from harness_plugins.video.module import VideoDiffusion
from harness_plugins.video.rollout.base import Start
from harness_plugins.video.rollout.causal import causal_blocks
from harness_plugins.video.wan.clips import Clips
from harness_plugins.video.wan.text import Texts

FRAMES, SPAN = 32, 8
"""Each video's length. Its first and its last `SPAN` frames are scored."""
HUES, HUE_BINS, ANGLES = 36, 12, 4 * PERIOD
"""The true clips lie on a grid of hues and starting angles."""
SHOWN_VIDEOS, SHOWN_FRAMES = 3, (0, 2, 4, 6, 24, 26, 28, 30)
_RESULTS = "few-steps.pt"
_COLUMNS = {
    "distance, frames 0 to 7": ".3f",
    "hues, of 12": ".1f",
    "distance, frames 24 to 31": ".3f",
    "frames a second": ",.0f",
}


class FewStepStudy(Callback):
    """Scores the model of a `predict` stage, and writes `few-steps.png` and `few-steps.md` into the run folder.

    Both show all stages that have been scored so far, under their names.

    Args:
        steps: The numbers of denoising steps to try.
        size: The height and the width of the orbits.
        seeds: How often to sample with other noise.
        videos: How many to make each time, as one batch.
    """

    def __init__(
        self, steps: Sequence[PositiveInt], size: tuple[int, int], seeds: PositiveInt = 3, videos: PositiveInt = 64
    ) -> None:
        self.steps, self.size, self.seeds, self.videos = steps, size, seeds, videos

    @torch.no_grad()
    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(pl_module, VideoDiffusion) or pl_module.geometry.time_stride != 1:
            raise harness.PipelineError("FewStepStudy scores the quickstart's model alone; remove it", key="trainer")
        context, truth = harness.context(trainer), self._true_frames(pl_module)
        results = {}
        for steps in self.steps:
            scores = []
            for seed in range(self.seeds):
                latents, seconds = self._sample(pl_module, context, steps, seed)
                early, hues = nearest(latents[:, :, :SPAN], truth)
                late, _ = nearest(latents[:, :, -SPAN:], truth)
                scores.append([early.mean().item(), variety(hues), late.mean().item(), self.videos * FRAMES / seconds])
            shown = next(pl_module.codec.decode([latents[:SHOWN_VIDEOS, :, SHOWN_FRAMES]]))
            label = f"{context.stage.name}, {steps} step{'s' * (steps > 1)}"
            results[label] = {"scores": torch.tensor(scores), "frames": shown.cpu()}
        if trainer.is_global_zero:
            torch.save(results, context.folder / _RESULTS)
            _summarise(context.folder.parent)

    def _true_frames(self, module: VideoDiffusion) -> Tensor:
        """The latents [hues, C, angles, H, W] of one whole turn in each hue."""
        offsets, turns = [math.tau * each / ANGLES for each in range(ANGLES // PERIOD)], []
        for hue in range(HUES):
            clips = torch.stack([orbit_clip(hue / HUES, offset, PERIOD, *self.size) for offset in offsets])
            turns.append(module.encode_video(clips.to(module.device)).permute(1, 2, 0, 3, 4).flatten(1, 2))
        return torch.stack(turns)

    def _sample(self, module: VideoDiffusion, context: harness.Context, steps: int, seed: int) -> tuple[Tensor, float]:
        """Latents [videos, C, frames, H, W], and the seconds that they took."""
        count, size, device = self.videos, module.block_frames, module.device
        channels, _, *picture = module.geometry.block_shape(0, *self.size)

        def noise(position: int, frames: int) -> Tensor:
            # Not the stage's generator, so that all stages start from the same noise.
            source = torch.Generator().manual_seed(2**16 * (seed + 1) + position)
            return torch.randn(count, channels, frames, *picture, generator=source).to(device)

        texts, shot = Texts({}, module.geometry.text_dim, device), torch.zeros(count, 1, dtype=torch.int64)
        clips = Clips(noise(0, 0), torch.ones(count, 0, dtype=torch.bool), shot, [[""]] * count, texts)
        start = Start({}, clips, None, noise, context.groups["sp"], lambda: None)
        began = time.perf_counter()
        blocks = causal_blocks(module.transformer, replace(module.rollout, steps=steps), size, module.flow.shift, start)
        latents = torch.cat(list(itertools.islice(blocks, math.ceil(FRAMES / size))), dim=2)[:, :, :FRAMES].cpu()
        return latents.to(device), time.perf_counter() - began


def nearest(latents: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """For each of the clips `latents`, the mean squared error against the nearest true clip, and that one's hue."""
    angles = (torch.arange(ANGLES)[:, None] + torch.arange(latents.shape[2]) * (ANGLES // PERIOD)) % ANGLES
    clips = truth[:, :, angles].transpose(1, 2).flatten(0, 1).flatten(1)
    distances, places = torch.cdist(latents.flatten(1), clips).min(dim=1)
    return distances.square() / clips.shape[1], places // ANGLES


def variety(hues: Tensor) -> float:
    """The effective number of bins that `hues` fill: the exponential of their entropy."""
    shares = torch.bincount(hues * HUE_BINS // HUES) / len(hues)
    return math.exp(torch.special.entr(shares).sum())


def _summarise(run: Path) -> None:
    from matplotlib.figure import Figure

    results: dict[str, Any] = {}
    for file in sorted(run.glob(f"*/{_RESULTS}")):
        results |= torch.load(file, weights_only=True)
    rows = [["model", *_COLUMNS], ["---"] * (len(_COLUMNS) + 1)]
    figure = Figure(figsize=(3.2 * SHOWN_VIDEOS, 1.15 * len(results)), dpi=110, layout="constrained")
    lines = figure.subplots(len(results), SHOWN_VIDEOS, squeeze=False)
    for (label, result), line in zip(results.items(), lines, strict=True):
        columns = zip(result["scores"].T, _COLUMNS.values(), strict=True)
        rows.append([label, *(f"{x.mean():{form}} ({x.min():{form}} to {x.max():{form}})" for x, form in columns)])
        line[0].set_ylabel(label.replace(", ", "\n"), rotation=0, ha="right", va="center")
        for axes, video in itertools.zip_longest(line, result["frames"]):
            axes.set(xticks=[], yticks=[])
            if video is not None:  # The early frames go above the late ones.
                sheet = video.unflatten(1, (2, -1)).permute(1, 3, 2, 4, 0).flatten(2, 3).flatten(0, 1)
                axes.imshow((sheet + 1) / 2)
    figure.suptitle("Three videos from each model: frames 0, 2, 4 and 6, above 24, 26, 28 and 30")
    figure.savefig(run / "few-steps.png")
    (run / "few-steps.md").write_text("".join(f"| {' | '.join(row)} |\n" for row in rows), encoding="utf-8")
