"""The fixed prompts that every validation rolls out, so that a run can be watched on the same videos."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import harness
from harness_plugins.video.cache.module import LatentCache
from harness_plugins.video.data import VideoData, VideoItem
from harness_plugins.video.rollout.prompts import PromptData, prompt_item, split_shots
from harness_plugins.video.rollout.sampler import Rollout


def even_shots(text: str, frames: int) -> int:
    """The length at which all shots of the prompt `text` fit into a video of `frames`."""
    return math.ceil(frames / len(split_shots(text, 1)[0]))


def videos_of(data: object) -> VideoData | None:
    """The videos behind a data module, if it is one of ours."""
    videos = data.videos if isinstance(data, LatentCache) else data
    return videos if isinstance(videos, VideoData) else None


def fixed_prompts(settings: Rollout, data: object) -> list[VideoItem]:
    """The prompts that `settings` names for previews, in the size of the videos of the data module `data`."""
    if not settings.preview_prompts and settings.preview_source is None:
        return []
    videos = data if isinstance(data, PromptData) else videos_of(data)
    if videos is None:
        message = "these take their size from VideoData, LatentCache or PromptData; use one of those, or remove this"
        name = "preview_prompts" if settings.preview_prompts else "preview_source"
        raise harness.PipelineError(message, key=f"model.rollout.{name}")
    no_frames = torch.zeros(3, 0, videos.height, videos.width)
    items = [
        prompt_item(f"prompt-{number}", text, no_frames, even_shots(text, settings.frames))
        for number, text in enumerate(settings.preview_prompts, start=1)
    ]
    if settings.preview_source is not None:
        items += _read(PromptData(Path(settings.preview_source), videos.height, videos.width))
    return items


def _read(source: PromptData) -> list[VideoItem]:
    try:
        dataset: Any = source.predict_dataloader().dataset
        return [dataset[index] for index in range(len(dataset))]
    except harness.PipelineError as error:
        # `PromptData` blames a setting of its own, which this pipeline does not have.
        message = "; ".join(problem.message for problem in error.problems)
        raise harness.PipelineError(message, key="model.rollout.preview_source") from None


def share_of(items: Sequence[VideoItem], replicas: harness.Group) -> Iterator[tuple[VideoItem, bool]]:
    """This replica's items, each with whether it is real.

    A sharded model or a split VAE needs all replicas to make the same calls. So they take turns through the items with
    an image and through those without, and a replica for which none is left repeats one as padding.
    """
    for frames in sorted({item["video"].shape[1] for item in items}):
        alike = [item for item in items if item["video"].shape[1] == frames]
        for first in range(0, len(alike), replicas.size):
            place = first + (replicas.rank or 0)
            yield alike[place % len(alike)], place < len(alike)


def validate_in_any_case(data: Any) -> None:
    """Give `data` a validation batch without samples if it has none: else Lightning would not validate, or preview."""
    own, videos = data.val_dataloader, videos_of(data)
    size = data.batch_size if videos is None else videos.eval_batch_size

    def val_dataloader() -> Any:
        loaders = own()
        if loaders != []:
            return loaders
        # As large as a real batch, which replicas may have to split.
        nothing: Any = [None] * size
        return DataLoader(nothing, size, collate_fn=lambda _: {"name": []})

    data.val_dataloader = val_dataloader
