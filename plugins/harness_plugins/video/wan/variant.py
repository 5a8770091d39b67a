"""Which member of the Wan family a pipeline is: how it takes images, and whether it has two experts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import harness

HIGH, LOW = "transformer", "transformer_2"
"""diffusers' names for A14B's experts for high and for low noise. Other models have only the first."""

_KNOWN_PARTS = {HIGH, LOW, "vae", "text_encoder", "tokenizer", "scheduler", "image_encoder", "image_processor"}
_KEY = "model.pretrained"


@dataclass(frozen=True)
class Variant:
    """What a recipe has to know about a pipeline to use all of it, or to refuse it. `Sources` reads it."""

    conditioning: Literal["text", "frames", "channels"] = "text"
    """How given frames get in: not at all (T2V), in place of noisy ones (TI2V), or as more input channels (I2V)."""
    embeds_image: bool = False
    """Whether it also attends to the first frame's CLIP embedding, as Wan 2.1 I2V does."""
    boundary: float | None = None
    """With two experts, the noise level from which on the first one works."""

    @classmethod
    def of(cls, index: Mapping[str, Any], transformer: Mapping[str, Any], has_second: bool) -> "Variant":
        """From the pipeline's `model_index.json` and its transformer's config. Refuses what no recipe can use."""
        parts = {name for name, value in index.items() if isinstance(value, list) and any(value)}
        if unknown := sorted(parts - _KNOWN_PARTS):
            raise _unsupported(f"the pipeline's `{unknown[0]}`")
        if (name := transformer.get("_class_name", "WanTransformer3DModel")) != "WanTransformer3DModel":
            raise _unsupported(f"a {name}")
        if transformer.get("pos_embed_seq_len") is not None:
            raise _unsupported("the embedding of a last frame (FLF2V's `pos_embed_seq_len`)")
        boundary = index.get("boundary_ratio")
        if (has_second or LOW in parts) != (boundary is not None):
            raise harness.PipelineError(
                f"two experts need both `{LOW}` and a `boundary_ratio` in model_index.json, and this pipeline has "
                "only one of these; fetch all of its files",
                key=_KEY,
            )
        embeds_image = transformer.get("image_dim") is not None
        takes = transformer.get("in_channels", 16)
        if takes != (transformer.get("out_channels", 16) or takes):
            return cls("channels", embeds_image, boundary)
        return cls("frames" if index.get("expand_timesteps") else "text", embeds_image, boundary)

    @property
    def transformers(self) -> tuple[str, ...]:
        return (HIGH,) if self.boundary is None else (HIGH, LOW)


def _unsupported(part: str) -> harness.PipelineError:
    return harness.PipelineError(f"no recipe can use {part}; name a Wan T2V, I2V or TI2V pipeline", key=_KEY)
