"""The flow-matching loss of the bidirectional model, which has one timestep for a whole clip."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import harness
from harness_plugins.video.recipes.chance import Chance
from harness_plugins.video.recipes.recycling import Corrupted, Recycler
from harness_plugins.video.wan.bidirectional import BidirectionalWanTransformer
from harness_plugins.video.wan.clips import Clips
from harness_plugins.video.wan.conditions import Condition
from harness_plugins.video.wan.flow import TIMESTEPS, Flow


@dataclass(frozen=True)
class ClipObjective:
    """Computes the loss of a batch. `VideoFinetune` builds one for each training or evaluation step.

    To `Chance` and `Recycler`, a clip is a single block. Sequence peers all hold whole clips, and only the transformer
    splits them.
    """

    transformer: BidirectionalWanTransformer
    flow: Flow
    peers: harness.Group
    timesteps: range = range(TIMESTEPS)
    """Those that this transformer works on, which for an expert are not all."""
    caption_dropout: float = 0.0
    recycler: Recycler | None = None
    error_frames: int = 0
    """How many of the first latent frames of the condition get errors."""

    def __call__(
        self, clips: Clips, condition: Condition, batch: harness.Batch, generator: Callable[..., torch.Generator]
    ) -> Tensor:
        """Each sample's loss [B], zero for padding."""
        latents, device, frames = clips.latents, clips.latents.device, clips.latents.shape[2]
        chance = Chance.draw(generator, batch.places, range(1), latents[0])
        if len(self.timesteps) < TIMESTEPS:
            drawn = [
                torch.randint(len(self.timesteps), (1,), generator=generator(place, "timestep"))
                for place in batch.places.tolist()
            ]
            chance = replace(chance, timesteps=self.timesteps.start + torch.stack(drawn))
        level = self.flow.levels(chance.timesteps[:, 0]).to(device)
        levels = level.view(-1, 1, 1, 1, 1)

        dirty, noise = latents, chance.noise[:, 0]
        if self.recycler is not None:
            errors = self._draw_errors(self.recycler, chance)
            dirty, noise = latents + errors.latents, noise + errors.noise
            condition = condition.with_errors(self._any_run(errors.context, chance, generator))

        inputs, timesteps, image = condition.inputs((1 - levels) * dirty + levels * noise, level * TIMESTEPS)
        text = clips.text(0, frames, chance.happens("no caption", self.caption_dropout).tolist())
        velocity: Tensor = self.transformer(inputs, timesteps, text, image, clips.valid, self.peers)
        miss = velocity - (noise - latents)

        counted = clips.valid & condition.generated(frames) & batch.real[:, None]
        if self.recycler is not None:
            # A still or a short clip, stretched to the buffer's length, would give errors that no video has.
            longest = frames == self.recycler.store.blocks.shape[1]
            keep = clips.valid.all(dim=1) & batch.real & (longest and self.peers.rank == 0)
            made = counted.to(device)[:, None, :, None, None]
            missed, injected = miss.detach() * made, (dirty - latents) * made
            self.recycler.collect(missed[:, None], levels[:, None], injected[:, None], keep[:, None], chance)
        weights = self.flow.weights(chance.timesteps) * counted / counted.sum(dim=1, keepdim=True).clamp(min=1)
        return torch.sum(miss.square().mean(dim=(1, 3, 4)) * weights.to(device), dim=1)

    def _draw_errors(self, recycler: Recycler, chance: Chance) -> Corrupted:
        """The three errors alone."""
        zeros = torch.zeros_like(chance.noise)
        errors = torch.stack(recycler.inject(zeros, replace(chance, noise=zeros))).squeeze(2)
        # Only the first peer stores errors, so after the buffer's warm-up only that one has new ones to draw.
        self.peers.broadcast(errors, group_src=0)
        return Corrupted(*errors)

    def _any_run(self, errors: Tensor, chance: Chance, generator: Callable[..., torch.Generator]) -> Tensor:
        """`error_frames` frames from anywhere in each clip's errors, as Stable Video Infinity takes them."""
        length = min(self.error_frames, errors.shape[2])
        sources = (generator(place, "error frames") for place in chance.places.tolist())
        starts = [int(torch.randint(errors.shape[2] - length + 1, (), generator=source)) for source in sources]
        return torch.stack([own.narrow(1, start, length) for own, start in zip(errors, starts, strict=True)])
