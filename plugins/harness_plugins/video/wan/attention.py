"""Which frames attend to which: in training, and in a rollout.

Queries, keys and values are [B, T, tokens, heads, head_dim]. No mask is ever built. Each block makes one plain
attention call over just the keys that it may see, so PyTorch is free to pick a fused kernel.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import harness
from harness_plugins.video.wan import exchange
from harness_plugins.video.wan.rotary import Rotary, rotate
from harness_plugins.video.wan.window import Past, Window

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From queries, keys and values to what the queries see."""


class Attention(ABC):
    """The self-attention of every layer. With `peers`, each holds an equal run of the frames, in the group's order."""

    def __init__(self, peers: harness.Group | None = None) -> None:
        self.peers = peers if peers is not None and peers.size > 1 else None
        self._turns: dict[tuple[Rotary, range], Tensor] = {}

    def __call__(self, layer: int, rotary: Rotary, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return across(self.peers, partial(self.attend, layer, rotary), query, key, value)

    def for_layer(self, layer: int, rotary: Rotary, frames: int) -> Attend:
        """What the transformer hands to one layer, for a pass over `frames` frames on this rank.

        By default it stays out of a compiled layer's graph, which would otherwise be compiled anew for each layer's
        number and for each state of a cache.
        """
        return _Uncompiled(partial(self, layer, rotary))

    @abstractmethod
    def attend(self, layer: int, rotary: Rotary, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend over all frames, whose queries and keys are not yet rotated."""

    def turns(self, rotary: Rotary, frames: range) -> Tensor:
        """`rotary.at(frames)`, worked out once for all layers and all denoising steps of a block."""
        if (rotary, frames) not in self._turns:
            self._turns = {(rotary, frames): rotary.at(frames)}
        return self._turns[rotary, frames]


class TeacherForcing(Attention):
    """Each block comes twice, as context and then noisy. Either copy sees itself and the context of earlier blocks."""

    def __init__(self, block_frames: int, peers: harness.Group | None = None) -> None:
        super().__init__(peers)
        self.block_frames = block_frames

    def attend(self, layer: int, rotary: Rotary, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._attend_with(self.turns(rotary, range(query.shape[1] // 2)), query, key, value)

    def for_layer(self, layer: int, rotary: Rotary, frames: int) -> Attend:
        """The same for all layers and without state, so that compiled layers share one graph, attention included."""
        if self.peers is not None:
            exchange.register(self.peers)
            frames *= self.peers.size
        return partial(across, self.peers, partial(self._attend_with, self.turns(rotary, range(frames // 2))))

    def _attend_with(self, turns: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        size = self.block_frames
        turns = turns.unflatten(0, (-1, size)).repeat_interleave(2, 0).flatten(0, 1)
        queries, keys, values = (x.split(size, dim=1) for x in (rotate(query, turns), rotate(key, turns), value))
        outputs = []
        for context in range(0, len(queries), 2):
            for own in (context, context + 1):
                if own == len(queries) - 2:  # No later block reads the last context copy, so skip its work.
                    outputs.append(torch.zeros_like(values[own]))
                else:
                    seen = (torch.cat([*each[:context:2], each[own]], dim=1) for each in (keys, values))
                    outputs.append(_attend(queries[own], *seen))
        return torch.cat(outputs, dim=1)


class WholeClip(Attention):
    """Every frame sees every other, as in the stock model."""

    def attend(self, layer: int, rotary: Rotary, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        turns = self.turns(rotary, range(query.shape[1]))
        return _attend(rotate(query, turns), rotate(key, turns), value)


class Cached(Attention):
    """One block at a time, which sees itself and the cached keys and values of the blocks before it.

    `cuts` holds, for each sample, the latent frames at which its later shots begin. They lie on block boundaries.
    """

    def __init__(self, window: Window, peers: harness.Group | None = None, cuts: Sequence[Sequence[int]] = ()) -> None:
        super().__init__(peers)
        self.window = window
        self.finished = False
        """Whether the block that is passed in is finished, and so joins the past."""
        # Without cuts all samples have the same past, and one that is broadcast serves them all.
        self._pasts = [Past(window, own) for own in (cuts if any(cuts) else [()])]
        self._layers: dict[int, _LayerCache] = {}
        self._block: _Block | None = None

    def attend(self, layer: int, rotary: Rotary, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer not in self._layers:
            self._layers[layer] = _LayerCache(torch.empty_like(key), torch.empty_like(value))
        cache, size = self._layers[layer], query.shape[1]
        if self._block is None or self._block.number != cache.blocks:
            self._block = self._next_block(cache.blocks, rotary, size)
        turns = self._block.turns
        cache.keys[:, -size:], cache.values[:, -size:] = rotate(key, turns), value
        output = _attend(rotate(query, turns), cache.keys, cache.values)
        if self.finished:
            cache.advance(self._block)
        return output

    def fork(self) -> "Cached":
        """A copy, from which the rollout can be taken up again at this block."""
        return copy.deepcopy(self, {id(self.peers): self.peers})

    def _next_block(self, number: int, rotary: Rotary, size: int) -> "_Block":
        turns = rotary.at_times([past.positions(size) for past in self._pasts])
        room = [-1] * size  # The next block overwrites whatever is copied here.
        places = torch.tensor([past.advance(size) + room for past in self._pasts], device=rotary.device)
        moves = [past.moves() for past in self._pasts]
        moved = max(sum(move > 0 for move in own) for own in moves)
        return _Block(number, turns, places, rotary.later_by([own[:moved] for own in moves]) if moved else None)


@dataclass(frozen=True)
class _Block:
    """What all layers and denoising steps of a block share. Each tensor has a row for each sample, or one for all."""

    number: int
    turns: Tensor
    """For its queries and keys."""
    places: Tensor
    """Once it is finished, which of the cache's frames make up the next block's cache."""
    moves: Tensor | None
    """The turns for as many of those, from the first on, as appear later than they are."""


@dataclass
class _LayerCache:
    """The rotated keys and the values that a block sees: the sinks, the window and then its own.

    With room kept for its own, a denoising step writes one block and copies none of the past.
    """

    keys: Tensor
    values: Tensor
    blocks: int = 0
    """How many are finished."""
    unmoved: Tensor | None = None
    """The sinks' keys where they began. Moving them on from block to block would add up the rounding."""

    def advance(self, block: _Block) -> None:
        """Keep what the block after `block` sees, and make room for that one."""
        self.blocks += 1
        if self.unmoved is not None:
            self.keys[:, : self.unmoved.shape[1]] = self.unmoved
        samples = torch.arange(len(self.keys), device=self.keys.device)[:, None]
        self.keys, self.values = self.keys[samples, block.places], self.values[samples, block.places]
        self.unmoved = None
        if block.moves is not None:
            moved = block.moves.shape[1]
            self.unmoved = self.keys[:, :moved].clone()
            self.keys[:, :moved] = rotate(self.unmoved, block.moves)


class _Uncompiled:
    """Runs an `Attend` eagerly. Dynamo takes all instances for the same, which it would not do with functions."""

    def __init__(self, attend: Attend) -> None:
        self._attend = attend

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._attend(query, key, value)


def across(peers: harness.Group | None, attend: Attend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """`attend` over the frames of all `peers`."""
    if peers is None:
        return attend(query, key, value)
    # Ulysses: trade all heads of some frames for some heads of all frames, and back.
    # Stacked as it is sent, [peer, B, T, tokens, 3, heads, head_dim], which saves two copies.
    parts = [torch.unflatten(x, 3, (peers.size, -1)).movedim(3, 0) for x in (query, key, value)]
    whole = exchange.all_to_all(peers, torch.stack(parts, dim=4), split_dim=0, concat_dim=2).squeeze(0)
    return exchange.all_to_all(peers, attend(*whole.unbind(3)), split_dim=1, concat_dim=3)


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    q, k, v = (x.flatten(1, 2).transpose(1, 2) for x in (query, key, value))
    return scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(query.shape)
