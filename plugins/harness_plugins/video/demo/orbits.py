"""The quickstart's clips: a planet and its moon circle each other, in any colour and from any angle."""

import colorsys
import logging
import math
import random
import shutil
import uuid
from collections.abc import Sequence

import torch
from torch import Tensor

from harness_plugins.video.data import Sample, VideoData, VideoWriter
from harness_plugins.video.data.module import Split

logger = logging.getLogger(__name__)

CLIPS = 64
PERIOD = 14
"""Frames for one turn."""


class OrbitData(VideoData):
    """The quickstart's `VideoData`. It generates its videos if `root` is in the run folder and does not exist.

    From a folder so small that `val_share` of it is less than one video it holds none out: a model that has seen a
    handful of videos can continue only those.
    """

    def prepare_data(self) -> None:
        root = self.root.expanduser()
        if root.exists():
            return
        partial = root.with_name(f".{uuid.uuid4().hex}.partial")
        chance = random.Random(0)
        for number in range(CLIPS):
            hue, angle = chance.random(), chance.random() * math.tau
            with VideoWriter(partial / f"orbit-{number:02}.mp4", self.fps or 12, crf=10) as writer:
                writer.write(orbit_clip(hue, angle, max(self.frames, self.eval_frames), self.height, self.width))
            (partial / f"orbit-{number:02}.txt").write_text("A planet and its moon circle each other.\n")
        try:
            partial.rename(root)
        except OSError:
            shutil.rmtree(partial)
            if not root.exists():  # If it exists, another node has written the same clips first.
                raise

    def _split(self, samples: Sequence[Sample]) -> dict[Split, Sequence[Sample]]:
        if not 0 < len(samples) * self.val_share < 1:
            return super()._split(samples)
        logger.info("These videos are too few to hold any out, so rollouts continue those that were trained on.")
        return {"all": samples, "train": samples, "eval": samples}


def orbit_clip(hue: float, angle: float, frames: int, height: int, width: int) -> Tensor:
    """[3, frames, height, width]"""
    rows, columns = ((torch.arange(size) + 0.5 - size / 2) / min(height, width) for size in (height, width))
    angles = (angle + math.tau * torch.arange(frames) / PERIOD)[:, None, None]
    picture = torch.tensor([0.1, 0.11, 0.16]).view(3, 1, 1, 1)
    for orbit, radius, colour in ((0.26, 0.17, colorsys.hsv_to_rgb(hue, 0.8, 1)), (-0.26, 0.1, (0.9, 0.9, 0.9))):
        distance = torch.hypot(columns - orbit * angles.cos(), rows[:, None] - orbit * angles.sin())
        picture = picture.lerp(torch.tensor(colour).view(3, 1, 1, 1), torch.sigmoid((radius - distance) / 0.025))
    return picture * 2 - 1
