"""Which frames attend to which: in training, and in a rollout.

Queries, keys and values are [B, T, tokens, heads, head_dim]. No mask is ever built. Each block makes one plain
attention call over just the keys that it may see, so PyTorch is free to pick a fused kernel.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import harness
from harness_plugins.video.wan import exchange
from harness_plugins.video.wan.rotary import Rotary, rotate

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From queries, keys and values to what the queries see."""


@dataclass(frozen=True)
class Window:
    """The past that a block sees: the video's first `sinks` latent frames, and the last `frames` (`None`: all).

    The sinks are seen as if they lay right before the others, so no distance exceeds those met in training.
    """

    frames: int | None = None
    sinks: int = 0

    def hidden(self, start: int) -> range:
        """The frames that the block which begins at frame `start` no longer sees."""
        if self.frames is None:
            return range(self.sinks, self.sinks)
        return range(self.sinks, max(self.sinks, start - self.frames))


class Attention(ABC):
    """The self-attention of every layer. With `peers`, each holds an equal run of the frames, in the group's order."""

    def __init__(self, peers: harness.Group | None = None) -> None:
        self.peers = peers if peers is not None and peers.size > 1 else None
        self._turns: dict[tuple[Rotary, range], Tensor] = {}

    def __call__(self, layer: int, rotary: Rotary, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _across(self.peers, partial(self.attend, layer, rotary), query, key, value)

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
        return partial(_across, self.peers, partial(self._attend_with, self.turns(rotary, range(frames // 2))))

    def _attend_with(self, turns: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        size = self.block_frames
        turns = turns.unflatten(0, (-1, size)).repeat_interleave(2, 0).flatten(0, 1)
        queries, keys, values = (x.split(size, dim=1) for x in (rotate(query, turns), rotate(key, turns), value))
        outputs = []
        for context in range(0, len(queries), 2):
            for copy in (context, context + 1):
                if copy == len(queries) - 2:  # No later block reads the last context copy, so skip its work.
                    outputs.append(torch.zeros_like(values[copy]))
                else:
                    seen = (torch.cat([*each[:context:2], each[copy]], dim=1) for each in (keys, values))
                    outputs.append(_attend(queries[copy], *seen))
        return torch.cat(outputs, dim=1)


class Cached(Attention):
    """One block at a time, which sees itself and the cached keys and values of the blocks before it."""

    def __init__(self, window: Window, peers: harness.Group | None = None) -> None:
        super().__init__(peers)
        self.window = window
        self.finished = False
        """Whether the block that is passed in is finished, and so joins the past."""
        self._layers: dict[int, _LayerCache] = {}

    def attend(self, layer: int, rotary: Rotary, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer not in self._layers:
            self._layers[layer] = _LayerCache(self.window, torch.empty_like(key), torch.empty_like(value))
        cache, size = self._layers[layer], query.shape[1]
        turns = self.turns(rotary, range(cache.start, cache.start + size))
        cache.keys[:, -size:], cache.values[:, -size:] = rotate(key, turns), value
        output = _attend(rotate(query, turns), cache.keys, cache.values)
        if self.finished:
            cache.advance(rotary, size)
        return output


@dataclass
class _LayerCache:
    """The rotated keys and the values that the block at frame `start` sees: the sinks, the window and then its own.

    With room kept for its own, a denoising step writes one block and copies none of the past.
    """

    window: Window
    keys: Tensor
    values: Tensor
    start: int = 0
    sinks: Tensor | None = None
    """Their keys where they began. Moving them on from block to block would add up the rounding."""

    def advance(self, rotary: Rotary, size: int) -> None:
        """Keep the last `size` frames as past, and make room for as many."""
        self.start += size
        keys, values = [self.keys], [self.values]
        if hidden := self.window.hidden(self.start):
            keys, values = ([each[:, hidden.stop - self.start :]] for each in (self.keys, self.values))
            if sinks := self.window.sinks:
                if self.sinks is None:
                    self.sinks = self.keys[:, :sinks].clone()
                keys.insert(0, rotate(self.sinks, rotary.later_by(len(hidden))))
                values.insert(0, self.values[:, :sinks])
        room = self.keys[:, -size:]  # The next block overwrites these values.
        self.keys, self.values = (torch.cat([*runs, room], dim=1) for runs in (keys, values))


class _Uncompiled:
    """Runs an `Attend` eagerly. Dynamo takes all instances for the same, which it would not do with functions."""

    def __init__(self, attend: Attend) -> None:
        self._attend = attend

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._attend(query, key, value)


def _across(peers: harness.Group | None, attend: Attend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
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
