"""One update of the critic or of the student: a rollout, its noising, and the weight of each frame in the loss."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

import harness
from harness_plugins.video.distill.matching import LEVELS, Matching, Noised, student_losses
from harness_plugins.video.distill.self_forcing import SelfForcing
from harness_plugins.video.recipes.base import Generators
from harness_plugins.video.recipes.objective import own_positions
from harness_plugins.video.wan.flow import TIMESTEPS, Flow


@dataclass(frozen=True)
class Update:
    """Computes the losses of a batch. `VideoDistillation` builds one for each update, with draws of its own.

    A loss is this rank's part of each sample's mean, [B], and zero for padding. The peers' parts add up to it.
    """

    student: SelfForcing
    matching: Matching
    scored: range
    """The positions of the blocks that the teacher and the critic see: the rollout's last."""
    causal: bool
    """Whether those two take a caption for each block."""
    shows_given: bool
    """Whether they can take given frames clean, beside noisy ones."""
    negative: Tensor | None
    """[B, tokens, text_dim]"""
    flow: Flow
    batch: harness.Batch
    peers: harness.Group
    generator: Generators

    def critic_losses(self) -> Tensor:
        sample = self._noised(self.student.roll_out(self.scored).latents)
        weights = self._weights(self._made if self.shows_given else torch.ones_like(self._made))
        return torch.sum(self.matching.critic_losses(sample, self._text()) * weights[:, self._own], dim=1)

    def student_losses(self) -> Iterator[Tensor]:
        """The losses of one block after the other. Run each one's backward pass before asking for the next."""
        size, trained = self._size, self._trained
        recording = self.student.roll_out(self.scored, trained)
        negative = None if self.negative is None else self.negative.unsqueeze(1)
        gradient = self.matching.gradient(self._noised(recording.latents), self._text(), negative)
        if self.peers.size > 1:
            gradient = torch.cat(self.peers.all_gather(gradient.contiguous()), dim=2)
        weights = self._weights(self._made & (self._frames >= self._first_judged()[:, None] * size))
        for position, made, own in self.student.replay(recording):
            first = (position - self.scored.start) * size
            frames = slice(first + own.start, first + own.stop)
            # Peers that cannot split a block's frames evenly all compute the whole of it.
            copies = self.peers.size * made.shape[2] // size
            yield torch.sum(student_losses(made, gradient[:, :, frames]) * weights[:, frames], dim=1) / copies

    @property
    def _size(self) -> int:
        return self.matching.block_frames

    @property
    def _frames(self) -> Tensor:
        """The numbers of the scored latent frames."""
        return torch.arange(self.scored.start * self._size, self.scored.stop * self._size)

    @property
    def _made(self) -> Tensor:
        """[T]: which of them are not given."""
        return self._frames >= self.student.given.shape[2]

    @property
    def _own(self) -> slice:
        """Which of them this rank scores."""
        blocks = own_positions(len(self.scored), self.peers)
        return slice(blocks.start * self._size, blocks.stop * self._size)

    @property
    def _trained(self) -> range:
        """The teacher takes the first block that it sees for the start of a video, so a later one is only context."""
        first = self.scored.start + 1 if self.scored.start else 0
        return range(max(first, self.student.given.shape[2] // self._size), self.scored.stop)

    def _first_judged(self) -> Tensor:
        """[B]: a bidirectional teacher reads only the last caption, and so cannot judge the shots before it."""
        cuts = ([] if self.causal else [cut for cut in own if cut in self.scored] for own in self.student.cuts)
        return torch.tensor([max([self._trained.start, *own]) for own in cuts])

    def _weights(self, counted: Tensor) -> Tensor:
        counted = counted & self.batch.real[:, None]
        return (counted / counted.sum(dim=1, keepdim=True).clamp(min=1)).to(self.student.given.device)

    def _text(self) -> Tensor:
        own = own_positions(len(self.scored), self.peers)
        positions = self.scored[own.start : own.stop] if self.causal else self.scored[-1:]
        return torch.stack([self.student.text(position) for position in positions], dim=1)

    def _noised(self, latents: Tensor) -> Noised:
        """This rank's run of `latents`, at one noise level for each sample."""
        sources = [self.generator(place, "score") for place in self.batch.places.tolist()]
        timesteps = torch.stack([torch.randint(TIMESTEPS, (1,), generator=source) for source in sources])
        noise = torch.stack([torch.randn(latents.shape[1:], generator=each, dtype=torch.float32) for each in sources])
        levels = self.flow.levels(timesteps).clamp(*LEVELS) * (self._made | (not self.shows_given))
        own, device = self._own, latents.device
        return Noised(latents[:, :, own], noise[:, :, own].to(device), levels[:, own].to(device))
