"""The frozen VAE, text encoder and image encoder, as part of a LightningModule."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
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
from harness_plugins.video.wan.variant import Variant


class WithEncoders(LightningModule):
    """The base of the recipes and of `LatentEncoder`, which gives them the frozen encoders.

    Its constructor reads nothing, so it can be built to check a pipeline. Pretrained encoders are no part of its
    state dict, so weights fit it whichever of them a stage has loaded.
    """

    def __init__(self, sources: Sources, motion_frames: int = 1) -> None:
        super().__init__()
        self.sources, self.motion_frames = sources, motion_frames
        self.vae: Any = None
        self.text_encoder: Any = None
        self.image_encoder: Any = None
        self._tokenizer: Any = None
        self._image_processor: Any = None
        self._mapped: mapped.Values = {}
        self._seed = int(torch.randint(2**31, ()))
        self.register_state_dict_post_hook(_leave_out_pretrained)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_post_hook(_excuse_pretrained)  # type: ignore[no-untyped-call]

    @cached_property
    def geometry(self) -> Geometry:
        return self.sources.geometry()

    @cached_property
    def variant(self) -> Variant:
        return self.sources.variant()

    @cached_property
    def codec(self) -> Codec:
        """Collective when first read, which must be after the weights have reached their device."""
        return Codec.shared(self.vae, harness.context(self.trainer))

    @cached_property
    def fingerprint(self) -> str:
        return self.sources.fingerprint(self.vae) + self._conditions_key

    @cached_property
    def fingerprint_by_times(self) -> str:
        return self.sources.fingerprint(self.vae, by_times=True) + self._conditions_key

    @property
    def _conditions_key(self) -> str:
        return f" given {self.motion_frames}" if self.variant.conditioning == "channels" else ""

    @property
    def pretrained_parts(self) -> tuple[str, ...]:
        """The submodules that always come from `pretrained`, and so stay out of the state dict."""
        return "text_encoder", "image_encoder", *(["vae"] if self.sources.vae is None else [])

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
        """Load the encoders that are asked for. The image encoder comes with the VAE, since both take pixels.

        A VAE from a config is built in any case, since `weights_from` names it.
        """
        if vae or self.sources.vae is not None:
            with self.same_on_all_ranks():
                self.vae = self.sources.load_vae()
        if vae and self.variant.embeds_image:
            self._image_processor, self.image_encoder = self.sources.load_image_encoder()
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

    def encode_given(self, video: Tensor, given: Sequence[int]) -> Tensor:
        """What I2V is conditioned on: the latents of clips that are grey after their first `given` frames."""
        shown = torch.arange(video.shape[2]) < torch.tensor(given)[:, None]
        return self.codec.encode(video * shown.to(video.device)[:, None, :, None, None])

    def encode_image(self, video: Tensor) -> Tensor | None:
        """The CLIP embedding [B, tokens, image_dim] of each clip's first frame, if the model takes one."""
        if self.image_encoder is None:
            return None
        with torch.no_grad(), torch.autocast(video.device.type, enabled=False):
            pixels = self._image_processor(video[:, :, 0]).to(video.device)
            embedding: Tensor = self.image_encoder(pixels, output_hidden_states=True).hidden_states[-2]
        return embedding

    def encode_conditions(self, video: Tensor) -> dict[str, Tensor]:
        """All that training an I2V model may need of these clips beside their latents, for the latent cache."""
        if self.variant.conditioning != "channels":
            return {}
        counts = sorted({1, self.motion_frames})
        conditions = {f"given.{count}": self.encode_given(video, [count] * len(video)) for count in counts}
        image = self.encode_image(video)
        return conditions if image is None else conditions | {"image": image}

    def on_fit_start(self) -> None:
        # Lightning warns about the frozen encoders, which are in eval mode on purpose.
        warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for frozen in filter(None, (self.vae, self.text_encoder, self.image_encoder)):
            frozen.eval()
        return self


def _is_pretrained(module: WithEncoders, key: str) -> bool:
    return key.partition(".")[0] in module.pretrained_parts


def _leave_out_pretrained(module: WithEncoders, state: dict[str, Any], prefix: str, metadata: object) -> None:
    for key in [key for key in state if _is_pretrained(module, key.removeprefix(prefix))]:
        del state[key]


def _excuse_pretrained(module: WithEncoders, incompatible: Any) -> None:
    incompatible.missing_keys[:] = [key for key in incompatible.missing_keys if not _is_pretrained(module, key)]
