"""The LightningModule that trains and rolls out a block-causal Wan model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

import harness
from harness_plugins.gather_buffer import GatherBuffer, Store
from harness_plugins.video.cache.module import LatentCache
from harness_plugins.video.data import VideoData
from harness_plugins.video.recipes.clips import Clips
from harness_plugins.video.recipes.objective import Objective, own_positions
from harness_plugins.video.recipes.optimizer import AdamW
from harness_plugins.video.recipes.recycling import Proportion, Recycler, Recycling, error_blocks
from harness_plugins.video.rollout.base import RollsOut, Start
from harness_plugins.video.rollout.causal import causal_blocks, causal_steps
from harness_plugins.video.rollout.sampler import Rollout
from harness_plugins.video.wan import mapped
from harness_plugins.video.wan.flow import Flow
from harness_plugins.video.wan.sources import Config, Sources
from harness_plugins.video.wan.transformer import CausalWanTransformer


@dataclass(frozen=True)
class LoRA:
    """The settings under `model.lora`: which layers get adapters, and how large those are."""

    rank: PositiveInt = 32
    alpha: PositiveInt = 32
    targets: tuple[str, ...] = ("to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2")
    """The ends of the names of the layers to adapt."""
    base_dtype: Literal["float32", "bfloat16"] = "float32"
    """The type in which the blocks' frozen linear layers are held. Autocast rounds them to bfloat16 in any case."""


class VideoDiffusion(RollsOut):
    """Flow matching on blocks of latent frames, each of which sees the blocks before it.

    Errors are recycled whenever the `gather_buffer` plugin is on. `predict` writes rollouts.

    Args:
        pretrained: A Wan pipeline in diffusers' layout, by hub name or folder. Without one there is no text encoder.
        transformer: The config of a `WanTransformer3DModel` to train from scratch instead.
        vae: The config of a VAE to use instead, whose weights come from `weights_from`.
        longlive: A LongLive `model.pt` to take the transformer's weights from.
        block_frames: Latent frames in a block.
        lora: Train adapters, not the whole transformer.
        activation_checkpointing: Recompute each layer in the backward pass.
        image_share: How often a sample's first frame is given, which teaches image-to-video.
        caption_dropout: How often a sample loses its captions, which teaches guidance.
        context_noise: The deviation of Gaussian noise added to the context in training.
    """

    may_change_on_resume = ("rollout", "activation_checkpointing")

    def __init__(
        self,
        pretrained: str | None = None,
        *,
        transformer: Config | None = None,
        vae: Config | None = None,
        longlive: Path | None = None,
        block_frames: PositiveInt = 8,
        lora: LoRA | None = None,
        activation_checkpointing: bool = False,
        image_share: Proportion = 0.0,
        caption_dropout: Proportion = 0.1,
        context_noise: NonNegativeFloat = 0.0,
        flow: Flow | None = None,
        recycling: Recycling | None = None,
        optimizer: AdamW | None = None,
        rollout: Rollout | None = None,
    ) -> None:
        super().__init__(Sources(pretrained, transformer, vae))
        self.longlive, self.lora, self.activation_checkpointing = longlive, lora, activation_checkpointing
        self.block_frames, self.flow, self.recycling = block_frames, flow or Flow(), recycling or Recycling()
        self.image_share, self.caption_dropout, self.context_noise = image_share, caption_dropout, context_noise
        self.adamw, self.rollout = optimizer or AdamW(), rollout or Rollout()
        self.transformer: CausalWanTransformer
        self._store: Store | None = None

    def configure_model(self) -> None:
        if hasattr(self, "transformer"):
            return
        with self.same_on_all_ranks():
            if self.builds_on_meta and self.longlive is None:
                stock, self._mapped = self.sources.map_transformer()
            else:
                stock = self.sources.load_transformer(self.longlive)
            self.transformer = CausalWanTransformer.adopt(stock)
            if self.lora is not None:
                with mapped.seeming_real(self.transformer):
                    self.transformer.add_lora(self.lora.rank, self.lora.alpha, self.lora.targets)
        self.transformer.gradient_checkpointing = self.activation_checkpointing
        if self.in_a_stage and self.lora is not None and self.lora.base_dtype == "bfloat16":
            self._narrow_frozen_layers()
        self.load_stage_encoders()

    def _narrow_frozen_layers(self) -> None:
        if not str(self.trainer.precision).startswith("bf16"):
            message = "a base in bfloat16 needs `trainer.precision: bf16-mixed`; set that, or leave the base in float32"
            raise harness.PipelineError(message, key="model.lora.base_dtype")
        for layer in self.transformer.blocks.modules():
            if isinstance(layer, torch.nn.Linear) and not layer.weight.requires_grad:
                layer.bfloat16()

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        return self.adamw.configure(self)

    def training_step(self, batch: Mapping[str, Any], batch_idx: int) -> Tensor:
        context = harness.context(self.trainer)
        peers, clips = context.groups["sp"], self._whole_blocks(batch)
        objective = Objective(
            self.transformer,
            self.block_frames,
            self.flow,
            peers,
            self.image_share,
            self.caption_dropout,
            self.context_noise,
            self._recycler(clips, context),
        )
        # Gradients are averaged over the sequence peers, but their parts of the loss have to add up.
        loss = objective(clips, context.batch, partial(context.generator, "train", self.global_step)).sum() * peers.size
        count = context.batch.count
        self.log("loss", loss.detach() / max(count, 1), prog_bar=True, sync_dist=True, batch_size=count)
        return loss * context.batch.scale

    def evaluate(self, name: str, batch: Mapping[str, Any]) -> None:
        """Log the loss on clean context, with the same noise every time."""
        context = harness.context(self.trainer)
        peers, count = context.groups["sp"], context.batch.count
        objective = Objective(self.transformer, self.block_frames, self.flow, peers, self.image_share)
        loss = objective(self._whole_blocks(batch), context.batch, partial(context.generator, "evaluate")).sum()
        peers.all_reduce(loss)
        self.log(name, loss / max(count, 1), prog_bar=True, batch_size=len(batch["name"]))

    def make_frames(self, start: Start) -> Iterator[Tensor]:
        blocks = causal_blocks(self.transformer, self.rollout, self.block_frames, self.flow.shift, start)
        return self.codec.decode(blocks)

    def denoising_steps(self) -> int:
        return causal_steps(self.rollout, self.geometry, self.block_frames)

    def _whole_blocks(self, batch: Mapping[str, Any]) -> Clips:
        """The batch, cut to the length of a training clip: those for evaluation may be longer, to compare rollouts."""
        frames, peers = batch["valid"].shape[1], harness.context(self.trainer).groups["sp"].size
        data = getattr(self.trainer, "datamodule", None)
        videos = data.videos if isinstance(data, LatentCache) else data
        if isinstance(videos, VideoData):
            frames = min(frames, videos.frames)
        self.geometry.check_heads(peers)
        self.geometry.check_clip(frames, self.block_frames, peers, "data.frames")
        return self.encode_batch(batch, frames, [""])

    def _recycler(self, clips: Clips, context: harness.Context) -> Recycler | None:
        buffer = next((plugin for plugin in context.plugins.values() if isinstance(plugin, GatherBuffer)), None)
        if buffer is None:
            return None
        if self._store is None:
            _, channels, frames, height, width = clips.latents.shape
            shape, positions = (channels, self.block_frames, height, width), frames // self.block_frames
            blocks = error_blocks(shape, positions, context.batch.total, self.trainer.precision)
            self._store = buffer.open(context, blocks, held=own_positions(positions, context.groups["sp"]))
        return Recycler(self.recycling, self._store)
