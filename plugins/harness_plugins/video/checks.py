"""What can be refused about a video stage before its weights load."""

import dataclasses
import logging
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TypeGuard

import torch

import harness
from harness_plugins.video.cache.module import LatentCache
from harness_plugins.video.clip_checks import check_buckets, warn_of_cut_captions, warn_of_lost_shots
from harness_plugins.video.data import VideoData, check_inputs
from harness_plugins.video.demo.orbits import OrbitData
from harness_plugins.video.distill import checks as distillation
from harness_plugins.video.distill.module import VideoDistillation
from harness_plugins.video.recipes.base import Recipe
from harness_plugins.video.rollout.previews import fixed_prompts, videos_of
from harness_plugins.video.rollout.prompts import PromptData, prompt_item
from harness_plugins.video.wan.encoders import WithEncoders
from harness_plugins.video.wan.geometry import Geometry

logger = logging.getLogger(__name__)


def check_sizes(stage: harness.Stage, module: Recipe, geometry: Geometry, sp: int) -> None:
    """Refuse frames and sizes that do not fit the model. A foreign data module's are checked with its first batch."""
    geometry.check_heads(sp)
    geometry.check_given(module.rollout.given)
    if isinstance(module, VideoDistillation):
        module.check_stage(stage, geometry, sp)
    elif stage.action == "fit" and builds(stage.data, PromptData):
        message = f"{type(module).__name__} trains on clips, and only VideoDistillation on prompts; use VideoData"
        raise harness.PipelineError(message, key="data")
    target, key = videos_section(stage)
    if not builds(target, VideoData, PromptData):
        return
    data: VideoData | PromptData = target.build()
    geometry.check_picture(data.height, data.width, key)
    if isinstance(data, PromptData):
        return
    if stage.action != "predict":
        module.check_length(geometry, data.frames, sp, f"{key}.frames")
        module.check_length(geometry, min(data.frames, data.eval_frames), sp, f"{key}.eval_frames")
    check_buckets(stage, module, geometry, sp, data, key)
    if isinstance(module, VideoDistillation) and stage.action == "fit":
        shortest = {"frames": data.frames, "buckets.frames": min(data.lengths), "min_frames": target.get("min_frames")}
        for name, frames in shortest.items():
            distillation.check_given(module.rollout.given, frames or data.frames, f"{key}.{name}")
    if isinstance(module, VideoDistillation) and builds(stage.data, LatentCache):
        distillation.check_cached_prefix(module.rollout, data.cut_prefix)
    if module.rollout.given > data.eval_frames:
        message = f"clips have only {data.eval_frames} frames; lower this, or raise `{key}.eval_frames`"
        raise harness.PipelineError(message, key="model.rollout.given")


def check_files(stage: harness.Stage, folder: Path, sp: int) -> str | None:
    if builds(stage.model, WithEncoders):
        sources = stage.model.build().sources
        sources.pin()
        if builds(stage.data, LatentCache):  # this reads many GB the first time, for which ranks would not wait
            sources.fingerprint(None)
    if builds(stage.model, Recipe):
        module: Recipe = stage.model.build()
        module.check_model(module.variant, module.geometry)
        # The sizes are checked again, since `plan` downloads nothing and may not have had the configs.
        check_sizes(stage, module, module.geometry, sp)
        if isinstance(module, VideoDistillation) and stage.action == "fit":
            distillation.warn_of_unfit_teacher(module, stage)
        if builds(stage.data, PromptData):
            prompts: PromptData = stage.data.build()
            _check_prompts(prompts, module.rollout.given)
            no_frames = torch.zeros(3, 0, 0, 0)
            items = (prompt_item(each.name, each.text, no_frames, prompts.shot_frames) for each in prompts.prompts())
            warn_of_lost_shots(items, module, in_training=stage.action == "fit")
            _check_captions(stage, ((each.name, shot) for each in prompts.prompts() for shot in each.shots))
            if stage.action == "fit":
                warn_of_lost_shots(fixed_prompts(module.rollout, prompts), module)
            return prompts.fingerprint()
        if stage.action in ("fit", "validate"):
            data = stage.data.build() if builds(stage.data, VideoData, LatentCache) else None
            _warn_of_another_speed(videos_of(data), module.rollout.fps)
            previews = fixed_prompts(module.rollout, data)
            warn_of_lost_shots(previews, module)
            for prompt in previews:
                given = prompt["video"].shape[1]
                name = "preview_prompts" if module.rollout.preview_prompts and not given else "preview_source"
                module.check_given(module.variant, given, f"model.rollout.{name}")
    videos, key = videos_section(stage)
    if builds(videos, OrbitData):
        root = videos.build().root.expanduser().resolve()
        if not root.exists() and not root.is_relative_to(folder.parent.resolve()):
            message = f"there is no {root}; name a folder of videos, or leave this unset to have some generated"
            raise harness.PipelineError(message, key=f"{key}.root")
    fills_cache = stage.action == "predict" and builds(stage.data, LatentCache)
    of_videos = dataclasses.replace(stage, data=videos)
    return check_inputs(of_videos, folder, with_times=fills_cache, check_captions=partial(_check_captions, stage))


def _warn_of_another_speed(videos: VideoData | None, fps: int) -> None:
    if videos is not None and videos.fps and round(videos.fps) != fps:
        logger.warning(
            "Clips are taken at %g fps, but rollouts play at %d, so their motion has another speed. "
            "Set `model.rollout.fps` to %d.",
            *(videos.fps, fps, round(videos.fps)),
        )


def _check_captions(stage: harness.Stage, captions: Iterable[tuple[str, str]]) -> None:
    """Warn of captions that are too long, if this stage embeds them. One that reads a cache does not."""
    if builds(stage.model, WithEncoders) and (stage.action == "predict" or not builds(stage.data, LatentCache)):
        warn_of_cut_captions(stage.model.build().sources, captions)


def _check_prompts(data: PromptData, given: int) -> None:
    frames = int(data.prompts()[0].image is not None)
    if given != frames:
        message = f"{data.source} holds {'images' if frames else 'prompts alone'}; set this to {frames}"
        raise harness.PipelineError(message, key="model.rollout.given")


def videos_section(stage: harness.Stage) -> tuple[harness.Target | None, str]:
    """The section that describes the stage's videos, and its key."""
    if builds(stage.data, LatentCache):
        return stage.data.arguments["videos"], "data.videos"
    return stage.data, "data"


def builds(target: harness.Target | None, *classes: type) -> TypeGuard[harness.Target]:
    return target is not None and isinstance(target.cls, type) and issubclass(target.cls, classes)
