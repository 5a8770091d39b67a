"""The parts of the stage that `harness generate` runs: its one sample, its checks and its progress bar."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer
from pydantic import PositiveInt
from rich import progress
from torch import Tensor
from torch.utils.data import DataLoader

import harness
from harness_plugins.video.data import VideoItem, collate, read_image
from harness_plugins.video.data.container import UnreadableVideo
from harness_plugins.video.data.dataset import from_bytes
from harness_plugins.video.data.decode import decode
from harness_plugins.video.data.picture import Crop
from harness_plugins.video.data.timeline import probe
from harness_plugins.video.rollout.base import RollsOut
from harness_plugins.video.rollout.previews import SHOT_FRAMES
from harness_plugins.video.rollout.prompts import prompt_item
from harness_plugins.video.rollout.sampler import Rollout
from harness_plugins.video.wan.geometry import Geometry

logger = logging.getLogger(__name__)

NAME = "video"
"""The sample's name, on which its noise depends. It is always the same, so that a seed means one noise."""
_WAN_TIME_STRIDE = 4


class Request(LightningDataModule):
    """The one sample of `harness generate`.

    Args:
        prompt: What the video shows. ` | ` separates its shots.
        image: The first frame.
        clip: A video whose last `model.rollout.given` frames start this one.
        height: The size of the video; by default the one that Wan was trained on.
        width: See `height`.
        shot_frames: As in `PromptData`.
    """

    def __init__(
        self,
        prompt: str,
        image: Path | None = None,
        clip: Path | None = None,
        height: PositiveInt | None = None,
        width: PositiveInt | None = None,
        shot_frames: PositiveInt | tuple[PositiveInt, ...] = SHOT_FRAMES,
    ) -> None:
        super().__init__()
        self.prompt, self.image, self.clip = prompt, image, clip
        self.height, self.width, self.shot_frames = height, width, shot_frames

    def item(self, geometry: Geometry, settings: Rollout) -> VideoItem:
        """Reads the image or the clip, and refuses what does not fit the model or the settings."""
        height, width = (704, 1280) if geometry.stride == 16 else (480, 832)
        height, width = self.height or height, self.width or width
        geometry.check_picture(height, width)
        if self.clip is not None:
            video = _last_frames(self.clip, settings, Crop(height, width))
        elif self.image is not None:
            video = read_image(self.image, height, width)
        else:
            video = torch.zeros(3, 0, height, width)
        if settings.given != video.shape[1] or (self.clip is not None and not settings.given):
            message = (
                f"{settings.given} does not fit the {video.shape[1]} frames that there are to start from; leave it out"
            )
            raise harness.PipelineError(message, key="model.rollout.given")
        if settings.frames <= settings.given:
            message = f"the length includes the {settings.given} given frames, so none would be made; raise it"
            raise harness.PipelineError(message, key="model.rollout.frames")
        return prompt_item(NAME, self.prompt, video, self.shot_frames)

    def predict_dataloader(self) -> DataLoader[VideoItem]:
        assert self.trainer is not None
        module = self.trainer.lightning_module
        assert isinstance(module, RollsOut)
        items: Any = [self.item(module.geometry, module.rollout)]
        return DataLoader(items, collate_fn=collate)


def frames_to_give(clip: Path, rollout: Mapping[str, Any]) -> int:
    """All of `clip` or half of the video, whichever is less, in whole latent frames of any of our VAEs."""
    stated = {name: value for name, value in rollout.items() if name in ("frames", "fps") and isinstance(value, int)}
    settings = Rollout(**stated)  # type: ignore[arg-type]
    with _reading():
        frames = min(probe(str(clip)).length(settings.fps), (settings.frames + 1) // 2)
    return frames - (frames - 1) % _WAN_TIME_STRIDE


def _last_frames(clip: Path, settings: Rollout, crop: Crop) -> Tensor:
    """At the rate of the video to be made, so that they play at their own speed."""
    with _reading():
        timeline = probe(str(clip))
        length = timeline.length(settings.fps)
        wanted = range(max(0, length - max(settings.given, 1)), length)
        times = [timeline.time(index, settings.fps) for index in wanted]
        pixels = np.stack(list(decode(str(clip), timeline, times, crop)))
    return from_bytes(torch.from_numpy(pixels).permute(3, 0, 1, 2))


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except UnreadableVideo as error:
        raise harness.PipelineError(f"cannot read {error}; name a video that a player can show") from None


@dataclass(frozen=True)
class Generation:
    """The plugin that checks the request before any weights load, and shows its progress."""

    @harness.hookimpl
    def harness_check_inputs(self, stage: harness.Stage) -> None:
        module = stage.model.build()
        if not isinstance(module, RollsOut):
            message = f"a {type(module).__name__} makes no videos; name another source, or another --stage"
            raise harness.PipelineError(message, key="model")
        assert stage.data is not None
        request: Request = stage.data.build()
        request.item(module.geometry, module.rollout)
        if request.prompt.strip() and module.sources.pretrained is None:
            logger.warning("This model has no text encoder, so the prompt changes nothing.")

    @harness.hookimpl
    def harness_callbacks(self) -> list[Callback]:
        return [_Steps()]


class _Steps(Callback):
    """A progress bar over the denoising steps, since the stage has but one batch."""

    def __init__(self) -> None:
        self._bar = progress.Progress(
            progress.TextColumn("denoising"),
            progress.BarColumn(bar_width=24),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
        )

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        logging.disable(logging.NOTSET)  # A rank says which weights it takes, whatever its launcher holds back.

    def on_predict_batch_start(self, trainer: Trainer, module: Any, batch: Any, *_: Any, **__: Any) -> None:
        if not trainer.is_global_zero:
            return
        given, height, width = batch["video"].shape[2:]
        start = f", {given} of them given" if given else ""
        logger.info("Making %d frames of %d x %d%s.", module.rollout.frames, width, height, start)
        task = self._bar.add_task("", total=module.denoising_steps())
        module.on_denoising_step = lambda: self._bar.advance(task)
        self._bar.start()
        self._bar.console.show_cursor(True)  # A killed rank could not bring it back.

    def on_predict_end(self, *_: Any, **__: Any) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    on_exception = on_predict_end
