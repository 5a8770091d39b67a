"""What all recipes share: building a transformer from its sources, the optimizer, and the steps around a loss."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from diffusers.models.transformers.transformer_wan import WanTransformer3DModel
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor

import harness
from harness_plugins.gather_buffer import GatherBuffer, Store
from harness_plugins.video.data import VideoData
from harness_plugins.video.recipes.objective import own_positions
from harness_plugins.video.recipes.optimizer import AdamW
from harness_plugins.video.recipes.recycling import Recycler, Recycling, error_blocks
from harness_plugins.video.rollout.base import RollsOut
from harness_plugins.video.rollout.previews import videos_of
from harness_plugins.video.wan import mapped
from harness_plugins.video.wan.adapters import LoRA
from harness_plugins.video.wan.clips import Clips
from harness_plugins.video.wan.flow import Flow
from harness_plugins.video.wan.geometry import Geometry
from harness_plugins.video.wan.sources import Sources
from harness_plugins.video.wan.start_from import Origin, StartFrom
from harness_plugins.video.wan.transformer import WanNetwork
from harness_plugins.video.wan.variant import HIGH, Variant

Starts = Path | StartFrom | Sequence[Path | StartFrom]
Generators = Callable[..., torch.Generator]
Network = TypeVar("Network", bound=WanNetwork)


def as_sources(starts: Starts | None) -> list[StartFrom]:
    listed = [starts] if isinstance(starts, str | Path | StartFrom) else starts or []
    return [each if isinstance(each, StartFrom) else StartFrom(Path(each)) for each in listed]


class Recipe(RollsOut):
    """The base of `VideoDiffusion` and `VideoFinetune`.

    A recipe names its `network`, and implements `losses`, the checks, `error_layout`, and the rollout of `RollsOut`.
    """

    may_change_on_resume: ClassVar[tuple[str, ...]] = ("rollout", "activation_checkpointing")
    network: ClassVar[type[WanNetwork]]

    def __init__(
        self,
        sources: Sources,
        *,
        start_from: Starts | None,
        lora: LoRA | None,
        activation_checkpointing: bool,
        flow: Flow | None,
        recycling: Recycling | None,
        optimizer: AdamW | None,
        motion_frames: int = 1,
    ) -> None:
        super().__init__(sources, motion_frames)
        self.start_from = as_sources(start_from)
        self.lora, self.activation_checkpointing = lora, activation_checkpointing
        self.flow, self.recycling, self.adamw = flow or Flow(), recycling or Recycling(), optimizer or AdamW()
        self._store: Store | None = None

    def check_model(self, variant: Variant, geometry: Geometry) -> None:
        """Refuse, by name, a part of the pipeline that this recipe cannot use, and settings that do not fit it."""
        raise NotImplementedError

    def check_length(self, geometry: Geometry, frames: int, sp: int, key: str) -> None:
        """Refuse clips of `frames` frames if this recipe cannot train on them."""
        raise NotImplementedError

    def check_given(self, variant: Variant, frames: int, key: str) -> None:
        """Refuse to start a video from that many frames, if the model cannot. By default any number will do."""

    def error_layout(self, latent_frames: int) -> tuple[int, int]:
        """Into how many blocks the errors of a clip are cut for the buffer, and the latent frames of each."""
        raise NotImplementedError

    def losses(self, batch: Mapping[str, Any], generator: Generators, *, training: bool) -> Tensor:
        """This rank's part of each sample's loss [B], zero for padding. The sequence peers' parts add up to it."""
        raise NotImplementedError

    def sampling_settings(self) -> dict[str, Any]:
        """The recipe's own constructor arguments that its videos depend on, which an export records."""
        raise NotImplementedError

    @property
    def trained(self) -> tuple[str, ...]:
        """The names of the transformers that it trains and exports."""
        return (HIGH,)

    def configure_model(self) -> None:
        self.check_model(self.variant, self.geometry)
        if hasattr(self, self.trained[0]):
            return
        with self.same_on_all_ranks():
            for part in self.trained:
                self.add_module(part, self.build_transformer(self.network, part, self.lora))
        if self.in_a_stage and self.lora is not None and self.lora.base_dtype == "bfloat16":
            if not self.computes_in_bf16:
                raise harness.PipelineError(
                    "a base in bfloat16 needs `trainer.precision: bf16-mixed`; set that, or leave the base in float32",
                    key="model.lora.base_dtype",
                )
            for part in self.trained:
                getattr(self, part).narrow_frozen_layers()
        self.load_stage_encoders()
        self._load_exported_vae()

    def origin(self, part: str, lora: LoRA | None) -> Origin:
        """What `start_from` holds for the transformer `part`. It reads no large tensor, so it serves as a check."""
        shapes = self.sources.shapes(part) if self.start_from else {}
        return Origin.open(self.start_from, part, self.variant.transformers, shapes, lora)

    def build_transformer(self, network: type[Network], part: str, lora: LoRA | None) -> Network:
        """The pipeline's transformer `part` with the weights of `start_from`, on `meta` if it is to be sharded."""
        origin = self.origin(part, lora)
        origin.log(part)
        transformer = network.adopt(self.stock_transformer(part, origin))
        transformer.gradient_checkpointing = self.activation_checkpointing
        if lora is not None:
            with mapped.seeming_real(transformer):
                transformer.add_lora(lora.rank, lora.alpha, lora.targets)
        if origin.continued:
            origin.continued.weights.copy_to(transformer)
        return transformer

    def stock_transformer(self, part: str, origin: Origin) -> WanTransformer3DModel:
        if not origin.base and not origin.continued:
            if not self.builds_on_meta:
                return self.sources.load_transformer(part=part)
            stock, values = self.sources.map_transformer(part)
            self._mapped |= values
            return stock
        weights = origin.weights(partial(self.sources.transformer_weights, part))
        stock = self.sources.empty_transformer(part)
        if self.builds_on_meta:
            self._mapped |= mapped.by_layer(stock, weights)
        else:
            copies = {name: each.to(torch.float32, copy=True) for name, each in weights.items()}
            stock.load_state_dict(copies, assign=True)
        return stock

    def _load_exported_vae(self) -> None:
        """Load the VAE that an export in `start_from` has brought. One from a config is random without that."""
        for source in self.start_from if self.sources.vae is not None else ():
            if (folder := Path(source.path).expanduser() / "vae").is_dir():
                self.vae.load_state_dict(type(self.vae).from_pretrained(folder).state_dict())

    @property
    def computes_in_bf16(self) -> bool:
        return str(self.trainer.precision).startswith("bf16")

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        return self.adamw.configure(self)

    def training_step(self, batch: Mapping[str, Any], batch_idx: int) -> Tensor:
        context = harness.context(self.trainer)
        losses = self.losses(batch, partial(context.generator, "train", self.global_step), training=True)
        # Gradients are averaged over the sequence peers, but their parts of the loss have to add up.
        loss, count = losses.sum() * context.groups["sp"].size, context.batch.count
        self.log("loss", loss.detach() / max(count, 1), prog_bar=True, sync_dist=True, batch_size=count)
        return loss * context.batch.scale

    def evaluate(self, name: str, batch: Mapping[str, Any]) -> None:
        """Log the loss without errors or dropped captions, and with the same noise every time."""
        context = harness.context(self.trainer)
        loss = self.losses(batch, partial(context.generator, "evaluate"), training=False).sum()
        context.groups["sp"].all_reduce(loss)
        self.log(name, loss / max(context.batch.count, 1), prog_bar=True, batch_size=len(batch["name"]))

    def training_frames(self, batch: Mapping[str, Any]) -> int:
        """How many of its frames have a loss: clips for evaluation may be longer than those for training."""
        frames: int = batch["valid"].shape[1]
        if self._videos is not None:
            frames = min(frames, self._videos.frames)
        peers = harness.context(self.trainer).groups["sp"].size
        self.geometry.check_heads(peers)
        self.check_length(self.geometry, frames, peers, "data.frames")
        return frames

    def recycler(self, clips: Clips) -> Recycler | None:
        """The link to the gather buffer, or `None` without that plugin. Collective when first called."""
        context = harness.context(self.trainer)
        buffer = next((plugin for plugin in context.plugins.values() if isinstance(plugin, GatherBuffer)), None)
        if buffer is None:
            return None
        if self._store is None:
            geometry, videos, shape = self.geometry, self._videos, tuple(clips.latents.shape[1:])
            if videos is not None:  # With buckets, the first batch may have any of their shapes.
                shape = geometry.block_shape(geometry.latent_frames(videos.frames), videos.height, videos.width)
            channels, frames, height, width = shape
            positions, size = self.error_layout(frames)
            # With buckets, the first step may also be a bucket's last, which is short.
            samples = None if videos is not None and videos.buckets else context.batch.total
            blocks = error_blocks((channels, size, height, width), positions, samples, self.trainer.precision)
            held = own_positions(positions, context.groups["sp"]) if positions > 1 else range(1)
            self._store = buffer.open(context, blocks, held=held)
        return Recycler(self.recycling, self._store)

    @property
    def _videos(self) -> VideoData | None:
        return videos_of(self._data)
