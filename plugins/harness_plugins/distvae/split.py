"""The stand-in for a VAE."""

import copy
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from typing import Any

import torch
from diffusers.models.autoencoders.vae import DecoderOutput
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from torch import nn

import harness
from harness_plugins.distvae.checks import check_rows
from harness_plugins.distvae.posterior import SharedPosterior
from harness_plugins.distvae.replica import Replica
from harness_plugins.distvae.turns import VAETurn, take_turns

Step = Callable[[Any, torch.Tensor, Any], tuple[torch.Tensor, Any]]
"""From a VAE, a piece of latents and the state so far (`None` at first) to the piece's frames and a new state."""


class SplitVAE(nn.Module):
    """A frozen diffusers VAE whose work is split by rows over `group`.

    All members call each method together, with the same input or each with its own, and each gets the result for its
    input. The stand-in has no parameters or state of its own: it computes with those of `whole`, and follows that
    module's device, dtype, tiling and slicing. So save, load, move and configure `whole`.
    """

    whole: Any

    def __init__(self, vae: nn.Module, group: harness.Group) -> None:
        super().__init__()
        # Not a submodule, so that a module that keeps both has the state dict that it has on one process.
        object.__setattr__(self, "whole", vae.whole if isinstance(vae, SplitVAE) else vae)
        self.group = group
        self._replica = Replica(self.whole, group)
        self.eval()

    @property
    def config(self) -> Any:
        return self.whole.config

    @property
    def device(self) -> torch.device:
        return torch.device(self.whole.device)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.whole.dtype
        return dtype

    def encode(self, x: torch.Tensor, return_dict: bool = True) -> Any:
        """Like the VAE's own `encode`: the result has `.latent_dist`."""
        vae = self._replica.current()
        shapes = {}
        for turn in self._turns("encode", x, self._replica.stride):
            with torch.no_grad():
                found = vae.encode(turn.input).latent_dist
            shapes[turn.members] = found.mean.shape
            if self.group.rank in turn.members:
                own = found.parameters
        posterior = SharedPosterior(own, self.group, shapes)
        return AutoencoderKLOutput(posterior) if return_dict else (posterior,)

    def decode(self, z: torch.Tensor, return_dict: bool = True) -> Any:
        """Like the VAE's own `decode`: the result has `.sample`."""
        vae = self._replica.current()
        for turn in self._turns("decode", z):
            with torch.no_grad():
                found = vae.decode(turn.input).sample
            if self.group.rank in turn.members:
                own = found
        return DecoderOutput(own) if return_dict else (own,)

    def decode_stream(self, pieces: Iterable[torch.Tensor], step: Step) -> Iterator[torch.Tensor]:
        """Decode a long video piece by piece, yielding the frames that `step` makes of each with the split VAE.

        `step` must leave the state that it is given as it was, since members whose pieces part go on from the same
        one. Members may have different numbers of pieces: one that has run out serves the others before it stops, so
        run the iterator to its end.
        """
        vae = self._replica.current()
        # Members with the same pieces so far share one state, which is filed under the first of them.
        histories: dict[int | None, int] = dict.fromkeys(range(self.group.size), 0)
        states: dict[int, Any] = {0: None}
        for piece in chain(pieces, repeat(None)):
            before, states, own = states, {}, None
            for turn in self._turns("decode_stream", piece, history=histories[self.group.rank]):
                first = turn.members[0]
                with torch.no_grad():
                    frames, states[first] = step(vae, turn.input, before[histories[first]])
                histories |= dict.fromkeys(turn.members, first)
                if self.group.rank in turn.members:
                    own = frames
            if not states:
                return
            if own is not None:
                yield own

    def __deepcopy__(self, memo: dict[int, Any]) -> "SplitVAE":
        return SplitVAE(copy.deepcopy(self.whole, memo), self.group)

    def _turns(self, call: str, tensor: torch.Tensor | None, stride: int = 1, history: int = 0) -> Iterator[VAETurn]:
        for turn in take_turns(self.group, call, tensor, self.device, history):
            check_rows(turn.input.shape[-2], stride, self.group.size, tile=False)
            yield turn
