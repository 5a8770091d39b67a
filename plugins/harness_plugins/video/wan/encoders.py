"""The frozen VAE and text encoder, as part of a LightningModule."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

import harness
from harness_plugins.video.wan import mapped
from harness_plugins.video.wan.codec import Codec
from harness_plugins.video.wan.geometry import Geometry
from harness_plugins.video.wan.sources import Sources
from harness_plugins.video.wan.text import embed


class WithEncoders(LightningModule):
    """The base of `VideoDiffusion` and `LatentEncoder`, which gives both the frozen VAE and text encoder.

    Its constructor reads nothing, so it can be built to check a pipeline. Pretrained encoders are no part of its
    state dict, so weights fit it whichever of them a stage has loaded.
    """

    def __init__(self, sources: Sources) -> None:
        super().__init__()
        self.sources = sources
        self.vae: Any = None
        self.text_encoder: Any = None
        self._tokenizer: Any = None
        self._mapped: mapped.Values = {}
        self._seed = int(torch.randint(2**31, ()))
        self.register_state_dict_post_hook(_leave_out_pretrained)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_post_hook(_excuse_pretrained)  # type: ignore[no-untyped-call]

    @cached_property
    def geometry(self) -> Geometry:
        return self.sources.geometry()

    @cached_property
    def codec(self) -> Codec:
        """Collective when first read, which must be after the weights have reached their device."""
        return Codec.shared(self.vae, harness.context(self.trainer))

    @cached_property
    def fingerprint(self) -> str:
        return self.sources.fingerprint(self.vae)

    @cached_property
    def fingerprint_by_times(self) -> str:
        return self.sources.fingerprint(self.vae, by_times=True)

    @property
    def in_a_stage(self) -> bool:
        """False under `harness export`, which builds the module without a Trainer."""
        try:
            return self.trainer is not None
        except RuntimeError:
            return False

    @property
    def builds_on_meta(self) -> bool:
        """Whether the large networks are going to be sharded, and the video plugin is there to fill them then."""
        context = getattr(self.trainer.strategy, "context", None) if self.in_a_stage else None
        if context is None or context.groups["fsdp"].size == 1:
            return False
        return any(getattr(plugin, "fills_wan", False) for plugin in context.plugins.values())

    def take_mapped_weights(self) -> dict[str, Tensor]:
        """The weights of what was built on `meta`. They are handed over once, so that the files do not stay mapped."""
        values, self._mapped = self._mapped, {}
        return mapped.by_name(self, values)

    @contextmanager
    def same_on_all_ranks(self) -> Iterator[None]:
        """Seed the initialisation of weights alike on all ranks, since FSDP2, unlike DDP, does not broadcast them."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seed)
            yield

    def load_encoders(self, *, vae: bool, text: bool) -> None:
        """A VAE from a config is built in any case, since `weights_from` names it."""
        if vae or self.sources.vae is not None:
            with self.same_on_all_ranks():
                self.vae = self.sources.load_vae()
        if text and self.sources.pretrained is not None:
            dtype = torch.bfloat16 if str(self.trainer.precision).startswith("bf16") else torch.float32
            if self.builds_on_meta:
                self._tokenizer, self.text_encoder, values = self.sources.map_text_encoder(dtype)
                self._mapped |= values
            else:
                self._tokenizer, self.text_encoder = self.sources.load_text_encoder(dtype)

    def encode_video(self, video: Tensor) -> Tensor:
        """[B, 3, T, H, W] to latents. T may be 0."""
        batch, _, frames, height, width = video.shape
        self.geometry.check_picture(height, width)
        if not frames:
            return video.new_zeros(batch, *self.geometry.block_shape(0, height, width), dtype=torch.float32)
        return self.codec.encode(video)

    def encode_text(self, captions: Iterable[str]) -> dict[str, Tensor]:
        return {} if self.text_encoder is None else embed(self._tokenizer, self.text_encoder, captions, self.device)

    def on_fit_start(self) -> None:
        # Lightning warns about the frozen encoders, which are in eval mode on purpose.
        warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for frozen in filter(None, (self.vae, self.text_encoder)):
            frozen.eval()
        return self


def _is_pretrained(module: WithEncoders, key: str) -> bool:
    return key.startswith("text_encoder.") or (key.startswith("vae.") and module.sources.vae is None)


def _leave_out_pretrained(module: WithEncoders, state: dict[str, Any], prefix: str, metadata: object) -> None:
    for key in [key for key in state if _is_pretrained(module, key.removeprefix(prefix))]:
        del state[key]


def _excuse_pretrained(module: WithEncoders, incompatible: Any) -> None:
    incompatible.missing_keys[:] = [key for key in incompatible.missing_keys if not _is_pretrained(module, key)]
