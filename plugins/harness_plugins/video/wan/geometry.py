"""How frames and pixels become latents, tokens and blocks, and which sizes divide."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import harness


@dataclass(frozen=True)
class Geometry:
    """The sizes that a model imposes. The plan, the checks before a run and the module all test clips against it."""

    channels: int
    stride: int
    """Pixels for each latent row or column."""
    time_stride: int
    """Frames for each latent frame but the first, which stands for one."""
    patch: tuple[int, int]
    heads: int
    text_dim: int

    @classmethod
    def of(cls, transformer: Mapping[str, Any], vae: Mapping[str, Any]) -> "Geometry":
        """From the two complete configs, which must fit each other."""
        if "z_dim" in vae:
            channels, stride, time_stride = vae["z_dim"], vae["scale_factor_spatial"], vae["scale_factor_temporal"]
        else:
            channels, stride, time_stride = vae["latent_channels"], 2 ** (len(vae["block_out_channels"]) - 1), 1
        takes, gives = transformer["in_channels"], transformer["out_channels"] or transformer["in_channels"]
        # I2V also takes the latents of the given frames, and a mask with a channel for each frame of a latent one.
        if takes not in (channels, 2 * channels + time_stride) or gives != channels:
            raise harness.PipelineError(
                f"the VAE has {channels} latent channels, but the transformer takes {takes}, gives {gives}; "
                "use a T2V, I2V or TI2V model with its own VAE",
                key="model.transformer",
            )
        frames, rows, columns = transformer["patch_size"]
        if frames != 1:
            message = f"a patch of {frames} frames cannot have a timestep for each; use [1, {rows}, {columns}]"
            raise harness.PipelineError(message, key="model.transformer.patch_size")
        heads, text_dim = transformer["num_attention_heads"], transformer["text_dim"]
        return cls(channels, stride, time_stride, (rows, columns), heads, text_dim)

    def latent_frames(self, frames: int) -> int:
        """How many latent frames it takes to hold `frames`."""
        if frames == 0:
            return 0
        return 1 + math.ceil((frames - 1) / self.time_stride)

    def block_shape(self, block_frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        return self.channels, block_frames, height // self.stride, width // self.stride

    def check_picture(self, height: int, width: int, data: str = "data") -> None:
        for name, size, patch in zip(("height", "width"), (height, width), self.patch, strict=True):
            step = self.stride * patch
            if size % step:
                raise harness.PipelineError(
                    f"{size} is no multiple of {step}, the VAE's stride of {self.stride} times the patch of {patch}; "
                    f"use {' or '.join(_nearest(size, step))}",
                    key=f"{data}.{name}",
                )

    def check_clip(self, frames: int, block_frames: int, sp: int, key: str) -> None:
        """Refuse a clip's length unless each of `sp` ranks gets the same number of whole blocks."""
        step, offset = self.time_stride * block_frames * sp, 1 - self.time_stride
        if (frames - offset) % step:
            latents = (frames - offset) / self.time_stride
            per_rank = f" for each of sp={sp} ranks" if sp > 1 else ""
            raise harness.PipelineError(
                f"{frames} frames are {latents:g} latent frames, which do not divide into blocks of {block_frames}"
                f"{per_rank}; use {' or '.join(_nearest(frames, step, offset))}",
                key=key,
            )

    def check_given(self, frames: int) -> None:
        self.check_frames(frames, "model.rollout.given")

    def check_frames(self, frames: int, key: str) -> None:
        if frames and (frames - 1) % self.time_stride:
            nearest = " or ".join(_nearest(frames, self.time_stride, 1))
            message = f"{frames} frames do not fill whole latent frames; use {nearest}"
            raise harness.PipelineError(message, key=key)

    def check_heads(self, sp: int) -> None:
        if self.heads % sp:
            fitting = ", ".join(str(size) for size in range(1, self.heads + 1) if self.heads % size == 0)
            message = f"{self.heads} attention heads do not divide among sp={sp} ranks; use one of {fitting}"
            raise harness.PipelineError(message, key="plugins.mesh.sp")


def _nearest(size: int, step: int, offset: int = 0) -> Iterator[str]:
    below = size - (size - offset) % step
    return (str(near) for near in (below, below + step) if near > 0)
