"""Which frames the bidirectional model is given, and their `Condition`, from pixels or from the latent cache."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from harness_plugins.video.wan.conditions import Condition, InChannels, InPlace
from harness_plugins.video.wan.encoders import WithEncoders


@dataclass(frozen=True)
class GivenFrames:
    """Makes the conditions of `VideoFinetune`, which is its `module` and describes the two shares."""

    module: WithEncoders
    image_share: float
    motion_share: float

    def draw(self, valid: Tensor, places: Tensor, generator: Callable[..., torch.Generator]) -> list[int]:
        """How many of each sample's first frames are given. Where possible, a latent frame remains to be made."""
        module, counts = self.module, []
        for place, length in zip(places.tolist(), valid.sum(dim=1).tolist(), strict=True):
            image, motion = torch.rand(2, generator=generator(place, "given"), dtype=torch.float32).tolist()
            most = length - module.geometry.time_stride
            if not self._in_channels and (image >= self.image_share or most < 1):
                counts.append(0)
            elif motion < self.motion_share and most >= module.motion_frames:
                counts.append(module.motion_frames)
            else:
                counts.append(1)
        return counts

    def for_training(self, batch: Mapping[str, Any], frames: int, latents: Tensor, counts: Sequence[int]) -> Condition:
        """The condition of a training batch. `latents` are its first `frames` frames, and `counts` are given."""
        geometry = self.module.geometry
        if not any(counts):
            return Condition()
        if not self._in_channels:
            return InPlace(latents, torch.tensor([geometry.latent_frames(count) for count in counts]))
        if "video" in batch:
            return self._encode_channels(batch["video"][:, :, :frames], counts)
        cached = batch["conditions"]
        given = torch.stack([cached[f"given.{count}"][index] for index, count in enumerate(counts)])
        return InChannels(given[:, :, : latents.shape[2]], cached.get("image"), geometry.time_stride)

    def for_sampling(self, given: Tensor | None, frames: int) -> Condition:
        """The condition of a clip of `frames` frames that starts with the pixels `given` [B, 3, T, H, W]."""
        if given is None:
            return Condition()
        if self._in_channels:
            return self._encode_channels(_lengthened(given, frames), [given.shape[2]] * len(given))
        latents, length = self.module.encode_video(given), self.module.geometry.latent_frames(frames)
        return InPlace(_lengthened(latents, length), torch.full((len(given),), latents.shape[2]))

    @property
    def _in_channels(self) -> bool:
        return self.module.variant.conditioning == "channels"

    def _encode_channels(self, video: Tensor, counts: Sequence[int]) -> InChannels:
        module = self.module
        return InChannels(module.encode_given(video, counts), module.encode_image(video), module.geometry.time_stride)


def _lengthened(clips: Tensor, frames: int) -> Tensor:
    return pad(clips, (0, 0, 0, 0, 0, frames - clips.shape[2]))
