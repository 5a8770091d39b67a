"""The LightningModule that trains and rolls out a block-causal Wan model."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

import harness
from harness_plugins.video.recipes.base import Generators, Recipe, Starts
from harness_plugins.video.recipes.objective import Objective
from harness_plugins.video.recipes.optimizer import AdamW
from harness_plugins.video.recipes.recycling import Proportion, Recycling
from harness_plugins.video.rollout.base import Start
from harness_plugins.video.rollout.causal import causal_blocks, causal_steps
from harness_plugins.video.rollout.sampler import Rollout
from harness_plugins.video.wan.adapters import LoRA
from harness_plugins.video.wan.flow import Flow
from harness_plugins.video.wan.geometry import Geometry
from harness_plugins.video.wan.longlive import LongLiveFile
from harness_plugins.video.wan.sources import Config, Sources
from harness_plugins.video.wan.transformer import CausalWanTransformer
from harness_plugins.video.wan.variant import LOW, Variant


class VideoDiffusion(Recipe):
    """Flow matching on blocks of latent frames, each of which sees the blocks before it.

    Errors are recycled whenever the `gather_buffer` plugin is on. `predict` writes rollouts.

    Args:
        pretrained: A Wan pipeline in diffusers' layout, by hub name or folder. Without one there is no text encoder.
        transformer: The config of a `WanTransformer3DModel` to train from scratch instead.
        vae: The config of a VAE to use instead, whose weights come from `weights_from`.
        start_from: Files of weights or LoRAs that replace or adapt the pretrained weights, in this order.
        longlive: A LongLive `model.pt` to take the transformer's weights from.
        block_frames: Latent frames in a block.
        lora: Train adapters, not the whole transformer.
        activation_checkpointing: Recompute each layer in the backward pass.
        image_share: How often a sample's first frame is given, which teaches image-to-video.
        caption_dropout: How often a sample loses its captions, which teaches guidance.
        context_noise: The deviation of Gaussian noise added to the context in training.
    """

    network = CausalWanTransformer
    transformer: CausalWanTransformer

    def __init__(
        self,
        pretrained: str | None = None,
        *,
        transformer: Config | None = None,
        vae: Config | None = None,
        start_from: Starts | None = None,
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
        super().__init__(
            Sources(pretrained, transformer, vae),
            start_from=start_from,
            lora=lora,
            activation_checkpointing=activation_checkpointing,
            flow=flow,
            recycling=recycling,
            optimizer=optimizer,
        )
        self.longlive, self.block_frames, self.rollout = longlive, block_frames, rollout or Rollout()
        self.image_share, self.caption_dropout, self.context_noise = image_share, caption_dropout, context_noise
        if longlive is not None:
            self.start_from.insert(0, LongLiveFile(longlive))

    def check_model(self, variant: Variant, geometry: Geometry) -> None:
        self.rollout.check_timesteps()
        unusable = {
            f"the second expert `{LOW}`": variant.boundary is not None,
            "the `image_encoder`": variant.embeds_image,
            "I2V's input channels for given frames": variant.conditioning == "channels",
        }
        if parts := [name for name, present in unusable.items() if present]:
            raise harness.PipelineError(
                f"{type(self).__name__} cannot use {' or '.join(parts)}; "
                "use harness_plugins.video.VideoFinetune, or a T2V or TI2V model with one transformer",
                key="model.pretrained" if self.sources.transformer is None else "model.transformer",
            )

    def check_length(self, geometry: Geometry, frames: int, sp: int, key: str) -> None:
        geometry.check_clip(frames, self.block_frames, sp, key)

    def error_layout(self, latent_frames: int) -> tuple[int, int]:
        return latent_frames // self.block_frames, self.block_frames

    def sampling_settings(self) -> dict[str, Any]:
        return {"block_frames": self.block_frames}

    def losses(self, batch: Mapping[str, Any], generator: Generators, *, training: bool) -> Tensor:
        context = harness.context(self.trainer)
        clips = self.encode_batch(batch, self.training_frames(batch), [""])
        objective = Objective(self.transformer, self.block_frames, self.flow, context.groups["sp"], self.image_share)
        if training:
            objective = replace(
                objective,
                caption_dropout=self.caption_dropout,
                context_noise=self.context_noise,
                recycler=self.recycler(clips),
            )
        return objective(clips, context.batch, generator)

    def make_frames(self, start: Start) -> Iterator[Tensor]:
        blocks = causal_blocks(self.transformer, self.rollout, self.block_frames, self.flow.shift, start)
        return self.codec.decode(blocks)

    def denoising_steps(self) -> int:
        return causal_steps(self.rollout, self.geometry, self.block_frames)
