"""The parts of the stage that `harness generate` runs: its one sample, its checks and its progress bar."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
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
from harness_plugins.video.clip_checks import warn_of_lost_shots
from harness_plugins.video.data import VideoItem, collate, read_image
from harness_plugins.video.data.buckets import Size, cropped
from harness_plugins.video.data.census import MUCH
from harness_plugins.video.data.container import UnreadableVideo
from harness_plugins.video.data.dataset import from_bytes
from harness_plugins.video.data.decode import decode
from harness_plugins.video.data.image import is_image, open_image
from harness_plugins.video.data.picture import Crop
from harness_plugins.video.data.timeline import Timeline, probe
from harness_plugins.video.finetune import VideoFinetune
from harness_plugins.video.generate.source import WAN_5B_STRIDE, Source
from harness_plugins.video.recipes.base import Recipe
from harness_plugins.video.rollout.base import RollsOut
from harness_plugins.video.rollout.previews import even_shots
from harness_plugins.video.rollout.prompts import prompt_item
from harness_plugins.video.rollout.sampler import Rollout
from harness_plugins.video.wan.geometry import Geometry

logger = logging.getLogger(__name__)

NAME = "video"
"""The sample's name, on which its noise depends. It is always the same, so that a seed means one noise."""


class Request(LightningDataModule):
    """The one sample of `harness generate`.

    Args:
        prompt: What the video shows. ` | ` separates its shots.
        image: The first frame.
        clip: A video whose last frames start this one.
        clip_frames: How many of them.
        height: The size of the video; by default `usual_size`, or its area in the shape of the image or the clip.
        width: See `height`.
        shot_frames: As in `PromptData`; by default the shots share the length evenly.
        usual_size: The height and width that the model was trained on; by default Wan's.
    """

    def __init__(
        self,
        prompt: str,
        image: Path | None = None,
        clip: Path | None = None,
        clip_frames: PositiveInt | None = None,
        height: PositiveInt | None = None,
        width: PositiveInt | None = None,
        shot_frames: PositiveInt | Sequence[PositiveInt] | None = None,
        usual_size: Size | None = None,
    ) -> None:
        super().__init__()
        self.prompt, self.image, self.clip, self.clip_frames = prompt, image, clip, clip_frames
        self.height, self.width, self.shot_frames, self.usual_size = height, width, shot_frames, usual_size

    def settings(self, module: RollsOut) -> Rollout:
        """The module's rollout settings, with as many given frames as this request starts from."""
        settings = module.rollout
        if settings.given != int(self.image is not None or self.clip is not None):
            message = "--image and --clip set this; for the number of a clip's frames, use `data.clip_frames`"
            raise harness.PipelineError(message, key="model.rollout.given")
        if self.clip is not None:
            settings = replace(settings, given=self._frames_to_give(self.clip, module))
        if settings.frames <= settings.given:
            message = f"the length includes the {settings.given} given frames, so none would be made; raise it"
            raise harness.PipelineError(message, key="model.rollout.frames")
        return settings

    def _frames_to_give(self, clip: Path, module: RollsOut) -> int:
        length = _timeline(clip).length(module.rollout.fps)
        if self.clip_frames is not None:
            if self.clip_frames > length:
                message = f"{clip} has only {length} frames at {module.rollout.fps} fps; lower this"
                raise harness.PipelineError(message, key="data.clip_frames")
            module.geometry.check_frames(self.clip_frames, "data.clip_frames")
            return self.clip_frames
        # A bidirectional model has learnt to go on from so many frames, and a causal one from any number.
        wanted = module.motion_frames if isinstance(module, VideoFinetune) else (module.rollout.frames + 1) // 2
        frames = min(wanted, length)
        return frames - (frames - 1) % module.geometry.time_stride

    def item(self, geometry: Geometry, settings: Rollout) -> VideoItem:
        height, width = self._size(geometry)
        geometry.check_picture(height, width)
        if self.clip is not None:
            video = _last_frames(self.clip, settings, Crop(height, width))
        elif self.image is not None:
            video = read_image(self.image, height, width)
        else:
            video = torch.zeros(3, 0, height, width)
        return prompt_item(NAME, self.prompt, video, self.shot_frames or even_shots(self.prompt, settings.frames))

    def _size(self, geometry: Geometry) -> tuple[int, int]:
        height, width = self.usual_size or ((704, 1280) if geometry.stride == WAN_5B_STRIDE else (480, 832))
        aspect = self._aspect()
        if aspect is None or self.height or self.width:
            return self.height or height, self.width or width
        # The same area in the shape of the start, so that a portrait is not cropped to a strip.
        exact = math.sqrt(height * width / aspect), math.sqrt(height * width * aspect)
        steps = [geometry.stride * patch for patch in geometry.patch]
        height, width = (max(1, round(side / step)) * step for side, step in zip(exact, steps, strict=True))
        return height, width

    def _aspect(self) -> float | None:
        """The aspect ratio of the image or the clip, if there is one."""
        start = self.clip or self.image
        if start is None:
            return None
        if not is_image(str(start)):
            return _timeline(start).aspect
        with _reading():
            image = open_image(str(start))
        return image.width / image.height

    def warn_of_crop(self, geometry: Geometry) -> None:
        (height, width), aspect = self._size(geometry), self._aspect()
        if aspect is not None and (share := cropped((height, width), aspect)) > MUCH:
            message = "A video of %d x %d crops %.0f%% of %s; `data.height` and `data.width` set another shape."
            logger.warning(message, width, height, 100 * share, self.clip or self.image)

    def predict_dataloader(self) -> DataLoader[VideoItem]:
        assert self.trainer is not None
        module = self.trainer.lightning_module
        assert isinstance(module, RollsOut)
        module.rollout = self.settings(module)
        items: Any = [self.item(module.geometry, module.rollout)]
        return DataLoader(items, collate_fn=collate)


def _timeline(file: Path) -> Timeline:
    with _reading():
        return probe(str(file))


def _last_frames(clip: Path, settings: Rollout, crop: Crop) -> Tensor:
    """The clip's last frames, taken at the rate of the video to be made, so that they play at their own speed."""
    with _reading():
        timeline = probe(str(clip))
        length = timeline.length(settings.fps)
        wanted = range(length - settings.given, length)
        times = [timeline.time(index, settings.fps) for index in wanted]
        pixels = np.stack(list(decode(str(clip), timeline, times, crop)))
    return from_bytes(torch.from_numpy(pixels).permute(3, 0, 1, 2))


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except UnreadableVideo as error:
        raise harness.PipelineError(f"cannot read {error}; name a file that a player can show") from None


class Generation:
    """The plugin that checks the request before any weights load, and shows its progress."""

    def __init__(self, source: Source, overrides: Sequence[str]) -> None:
        self._source, self._overrides = source, overrides

    @harness.hookimpl
    def harness_check_inputs(self, stage: harness.Stage) -> None:
        module = stage.model.build()
        if not isinstance(module, Recipe):
            message = f"a {type(module).__name__} makes no videos; name another source, or another --stage"
            raise harness.PipelineError(message, key="model")
        if any("start_from" in each for each in self._overrides):
            self._source.check_start_from(module)
        assert stage.data is not None
        request: Request = stage.data.build()
        module.rollout = request.settings(module)
        module.check_model(module.variant, module.geometry)
        warn_of_lost_shots([request.item(module.geometry, module.rollout)], module)
        request.warn_of_crop(module.geometry)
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

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        logging.disable(logging.NOTSET)  # A rank says which weights it takes, whatever its launcher holds back.

    def on_predict_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        if not trainer.is_global_zero:
            return
        given, height, width = batch["video"].shape[2:]
        start = f", {given} of them given" if given else ""
        logger.info("Making %d frames of %d x %d%s.", pl_module.rollout.frames, width, height, start)
        task = self._bar.add_task("", total=pl_module.denoising_steps())
        pl_module.on_denoising_step = lambda: self._bar.advance(task)
        self._bar.start()
        self._bar.console.show_cursor(True)  # A killed rank could not bring it back.

    def on_predict_end(self, *_: Any, **__: Any) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    on_exception = on_predict_end
