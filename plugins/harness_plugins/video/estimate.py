"""What `harness estimate` needs for a video stage: networks from their configs, blank clips, and a short rollout."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

import harness
from harness_plugins.video.cache.module import LatentCache
from harness_plugins.video.data import VideoData, collate
from harness_plugins.video.distill.estimate import LongestUpdates
from harness_plugins.video.distill.module import VideoDistillation
from harness_plugins.video.finetune import VideoFinetune
from harness_plugins.video.module import VideoDiffusion
from harness_plugins.video.recipes.base import Recipe
from harness_plugins.video.rollout.prompts import PromptData, prompt_item
from harness_plugins.video.wan import mapped
from harness_plugins.video.wan.attention import Cached
from harness_plugins.video.wan.encoders import WithEncoders
from harness_plugins.video.wan.sources import Sources
from harness_plugins.video.wan.text import TOKENS
from harness_plugins.video.wan.variant import HIGH

_CLIPS = 2**16
"""Enough for full batches on any layout."""
_CAPTION = "a caption"
_LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader")


def stand_in(dry_run: harness.DryRun) -> list[Callback]:
    """Returns the callbacks that the dry run needs."""
    module, data = dry_run.module, dry_run.data
    if isinstance(module, WithEncoders):
        module.sources = _FromConfigs(**vars(module.sources))
    if isinstance(data, VideoData | LatentCache) and _has_stock_loaders(data):
        _BlankClips(data).replace_loaders()
    if not isinstance(module, Recipe):
        return []
    module.start_from, module.writes_rollouts = [], False
    if type(data) is PromptData and not data.source.exists():
        loader = partial(_blank_prompts, data, module.rollout.given)
        vars(data).update(train_dataloader=loader, predict_dataloader=loader)
    if isinstance(module, VideoFinetune):
        return [_OneClip(module, dry_run), _StateOfBothExperts()]
    if isinstance(module, VideoDistillation):
        return [LongestUpdates(module, dry_run), _ShortRollout(module, dry_run)]
    return [_ShortRollout(module, dry_run)] if isinstance(module, VideoDiffusion) else []


class _FromConfigs(Sources):
    """Reads no weights and no tokenizer."""

    def load_transformer(self, longlive: Path | None = None, *, part: str = HIGH) -> Any:
        return Sources(None, transformer=self._config(part)).load_transformer()

    def map_transformer(self, part: str = HIGH) -> tuple[Any, mapped.Values]:
        transformer = self.empty_transformer(part)
        return transformer, _zeros_for(transformer)

    def map_text_encoder(self, dtype: torch.dtype) -> tuple[Any, Any, mapped.Values]:
        encoder = self._empty_text_encoder(dtype)
        return _longest_captions, encoder, _zeros_for(encoder)

    def load_vae(self) -> Any:
        return Sources(None, vae=self._config("vae")).load_vae()

    def load_text_encoder(self, dtype: torch.dtype) -> tuple[Any, Any]:
        from transformers import AutoModelForTextEncoding, UMT5Config

        encoder = AutoModelForTextEncoding.from_config(UMT5Config(**self._config("text_encoder")), dtype=dtype)
        return _longest_captions, encoder.requires_grad_(False).eval()

    def load_image_encoder(self) -> tuple[Any, Any]:
        from transformers import CLIPVisionConfig, CLIPVisionModel

        config: Any = CLIPVisionConfig(**self._config("image_encoder"))
        size = (config.image_size, config.image_size)
        return partial(nn.functional.interpolate, size=size), CLIPVisionModel(config).requires_grad_(False).eval()

    def image_embedding_shape(self) -> tuple[int, int]:
        config = self._config("image_encoder")
        return 1 + (config["image_size"] // config["patch_size"]) ** 2, config["hidden_size"]


def _zeros_for(network: nn.Module) -> mapped.Values:
    return {
        (layer, name): torch.zeros((), dtype=each.dtype).expand(each.shape)
        for layer in network.modules()
        for name, each in layer.named_parameters(recurse=False)
    }


def _longest_captions(captions: Sequence[str], **_: object) -> SimpleNamespace:
    """A tokenizer for which every caption has the most tokens that Wan takes."""
    ones = torch.ones(len(captions), TOKENS, dtype=torch.int64)
    return SimpleNamespace(input_ids=ones, attention_mask=ones)


def _has_stock_loaders(data: VideoData | LatentCache) -> bool:
    """A subclass with loaders of its own may give other batches, so it reads its real files."""
    stock = VideoData if isinstance(data, VideoData) else LatentCache
    return all(getattr(type(data), name, None) is getattr(stock, name, None) for name in (*_LOADERS, "dataset"))


class _BlankClips:
    """Gives a data module loaders of full-length clips, which need no files and whose pixels are never written."""

    def __init__(self, data: VideoData | LatentCache) -> None:
        self._data, self._cache = data, data if isinstance(data, LatentCache) else None
        self._videos = data.videos if isinstance(data, LatentCache) else data

    def replace_loaders(self) -> None:
        """Replace them on the data module itself, whose class tells the module which encoders it needs."""
        loaders = {name: partial(self._loader, name) for name in _LOADERS}
        vars(self._data).update(loaders, prepare_data=lambda: None, setup=lambda stage: None)

    def _loader(self, hook: str) -> DataLoader[Any] | list[DataLoader[Any]]:
        videos, trains = self._videos, hook == "train_dataloader"
        size, frames = (videos.batch_size, videos.frames) if trains else (videos.eval_batch_size, videos.eval_frames)
        if hook == "val_dataloader" and not videos.val_share and (self._cache or self._trainer.state.fn == "fit"):
            return []
        batch: Any = self._pixels if self._cache is None else self._latents
        if self._cache is not None and hook == "predict_dataloader":
            batch, size = self._to_encode, videos.batch_size
            frames = max(videos.frames, videos.eval_frames if videos.val_share else 0)
        indices: Any = range(_CLIPS)
        return DataLoader(indices, size, num_workers=videos.num_workers, collate_fn=partial(batch, frames))

    @property
    def _trainer(self) -> Trainer:
        assert self._data.trainer is not None
        return self._data.trainer

    def _pixels(self, frames: int, indices: Sequence[int]) -> dict[str, Any]:
        video = torch.empty(len(indices), 3, frames, self._videos.height, self._videos.width, dtype=torch.float32)
        return _labels(frames, indices) | {"video": video}

    def _latents(self, frames: int, indices: Sequence[int]) -> dict[str, Any]:
        module, videos = self._trainer.lightning_module, self._videos
        if not isinstance(module, WithEncoders):
            raise harness.PipelineError("a LatentCache serves only a video recipe or a LatentEncoder", key="model")
        geometry, batch = module.geometry, _labels(frames, indices)
        shape = geometry.block_shape(geometry.latent_frames(frames), videos.height, videos.width)
        texts = [*(each for (each,) in batch["captions"]), *self._prompts] if module.sources.pretrained else []
        dtype = torch.bfloat16 if str(self._trainer.precision).startswith("bf16") else torch.float32
        embeddings = {text: torch.empty(TOKENS, geometry.text_dim, dtype=dtype) for text in texts}
        latents = torch.empty(len(indices), *shape, dtype=torch.float32)
        return batch | {"latents": latents, "embeddings": embeddings, "conditions": _conditions(module, latents)}

    def _to_encode(self, frames: int, indices: Sequence[int]) -> list[dict[str, Any]]:
        shape, labels = (3, frames, self._videos.height, self._videos.width), _labels(frames, indices)
        path = str(harness.context(self._trainer).folder / "clip.safetensors")
        return [
            {name: values[number] for name, values in labels.items()}
            | {"video": torch.empty(shape, dtype=torch.uint8), "path": path, "prompts": self._prompts}
            for number in range(len(indices))
        ]

    @property
    def _prompts(self) -> tuple[str, ...]:
        return ("", *(self._cache.prompts if self._cache else ()))


def _blank_prompts(data: PromptData, given: int) -> DataLoader[Any]:
    """Stands for a source that is not on this machine."""

    def batch(indices: Sequence[int]) -> Any:
        video = torch.empty(3, given, data.height, data.width, dtype=torch.float32)
        return collate([prompt_item(str(index), f"{_CAPTION} {index}", video, data.shot_frames) for index in indices])

    indices: Any = range(_CLIPS)
    return DataLoader(indices, data.batch_size, collate_fn=batch)


def _conditions(module: WithEncoders, latents: Tensor) -> dict[str, Tensor]:
    """Stands for `module.encode_conditions`."""
    if module.variant.conditioning != "channels":
        return {}
    conditions = {f"given.{count}": torch.empty_like(latents) for count in (1, module.motion_frames)}
    if module.variant.embeds_image and isinstance(module.sources, _FromConfigs):
        conditions["image"] = latents.new_empty(len(latents), *module.sources.image_embedding_shape())
    return conditions


def _labels(frames: int, indices: Sequence[int]) -> dict[str, Any]:
    return {
        "valid": torch.ones(len(indices), frames, dtype=torch.bool),
        "shot": torch.zeros(len(indices), frames, dtype=torch.int64),
        "captions": [[f"{_CAPTION} {index}"] for index in indices],
        "name": [f"clip-{index}" for index in indices],
    }


class _ShortRollout(Callback):
    """Cuts a rollout short, and has what remains count for what is left out.

    All denoising steps of a block cost the same, so one is run. So do all blocks once the window is full, where the
    rollout therefore ends. Decoding costs the same for all blocks but the first, so only that and the last are decoded.
    """

    def __init__(self, module: VideoDiffusion, dry_run: harness.DryRun) -> None:
        rollout, geometry, size = module.rollout, module.geometry, module.block_frames
        self._dry_run, self._steps = dry_run, rollout.steps
        self._blocks = math.ceil(geometry.latent_frames(rollout.frames) / size)
        self._last, self._stands_for = self._blocks - 1, 1
        if rollout.window is not None:
            filled = max(
                rollout.window + math.ceil(rollout.sinks / size), geometry.latent_frames(rollout.given) // size
            )
            self._last = min(self._last, filled + 1)
        module.rollout = replace(
            rollout, steps=1, timesteps=(), frames=min(rollout.frames, 1 + (2 * size - 1) * geometry.time_stride)
        )
        self._is_installed = False

    def on_validation_start(self, trainer: Trainer, module: Any) -> None:
        if module.rollout.previews and module.vae is not None:
            self._install(module)

    def on_predict_start(self, trainer: Trainer, module: Any) -> None:
        self._install(module)
        self._dry_run.notes.append(
            f"a step is a whole rollout of {self._blocks} blocks, without the writing of its files"
        )

    def _install(self, module: VideoDiffusion) -> None:
        if not self._is_installed:
            self._is_installed, decode = True, module.codec.decode
            vars(module.codec)["decode"] = lambda blocks: decode(self._first_and_last(blocks))
            module.transformer.register_forward_pre_hook(self._before_pass, prepend=True)

    def _before_pass(self, transformer: nn.Module, arguments: tuple[Any, ...]) -> None:
        """The pass that puts a finished block into the cache runs once, as the next block begins."""
        attention = arguments[-1]
        if isinstance(attention, Cached) and not transformer.training:
            self._dry_run.repeats = self._stands_for * (1 if attention.finished else self._steps)

    def _first_and_last(self, blocks: Iterable[Tensor]) -> Iterator[Tensor]:
        self._stands_for = 1
        for number, block in enumerate(blocks):
            if number in (0, self._last):
                self._dry_run.repeats = self._blocks - 1 if number else 1
                yield block
            if number + 1 == self._last:
                self._stands_for = self._blocks - self._last

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._dry_run.repeats = 1


class _OneClip(Callback):
    """Cuts a video of `VideoFinetune` down to one step of one clip, which count for all the others."""

    def __init__(self, module: VideoFinetune, dry_run: harness.DryRun) -> None:
        rollout, geometry = module.rollout, module.geometry
        self._dry_run, self._steps = dry_run, rollout.steps
        self._clips = len(rollout.clip_starts(geometry, module.motion_frames))
        module.rollout = replace(rollout, steps=1, frames=rollout.clip_length(geometry), scheduler="euler")
        make_frames = module.make_frames
        vars(module)["make_frames"] = lambda start: self._counted(module, make_frames(start))

    def on_predict_start(self, trainer: Trainer, module: Any) -> None:
        self._dry_run.notes.append("a step is a whole video, without the writing of its files")

    def _counted(self, module: VideoFinetune, pieces: Iterator[Tensor]) -> Iterator[Tensor]:
        first = module.get_submodule(HIGH)  # The first step is always this expert's, and the other costs the same.
        with (
            first.register_forward_pre_hook(lambda *_: self._repeat(self._clips * self._steps), prepend=True),
            first.register_forward_hook(lambda *_: self._repeat(self._clips)),
        ):
            self._repeat(self._clips)
            clip = next(pieces)
        self._repeat(1)
        yield clip

    def _repeat(self, times: int) -> None:
        self._dry_run.repeats = times


class _StateOfBothExperts(Callback):
    """A step trains one of A14B's experts, so the few of a dry run may never give the other its optimizer state."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if len(module.trained) == 1:
            return
        (optimizer,) = trainer.optimizers
        for each in (each for group in optimizer.param_groups for each in group["params"]):
            moments = {name: torch.zeros_like(each) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[each] = {"step": torch.zeros((), device=each.device), **moments}
