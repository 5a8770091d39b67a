"""Attention written the plain way, to compare the product's with."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from harness_plugins.video.wan.attention import Attention
from harness_plugins.video.wan.rotary import rotate


def attend(query, key, value, mask=None):
    flat = (x.flatten(1, 2).transpose(1, 2) for x in (query, key, value))
    return scaled_dot_product_attention(*flat, attn_mask=mask).transpose(1, 2).reshape(query.shape)


class Bidirectional(Attention):
    """Every frame sees every other, as in the stock model."""

    def attend(self, layer, rotary, query, key, value):
        turns = rotary.at(range(query.shape[1]))
        return attend(rotate(query, turns), rotate(key, turns), value)


class DenseMask(Attention):
    """Teacher forcing in blocks of two frames, as one attention call under a tokens x tokens mask."""

    def attend(self, layer, rotary, query, key, value):
        index = torch.arange(query.shape[1])
        block, noisy = index // 4, index // 2 % 2 == 1
        sees = (index[:, None] // 2 == index // 2) | (~noisy & (block < block[:, None]))
        tokens = query.shape[2]
        mask = sees.repeat_interleave(tokens, 0).repeat_interleave(tokens, 1)
        turns = rotary.at(range(len(index)))[2 * block + index % 2]
        return attend(rotate(query, turns), rotate(key, turns), value, mask)


class Windowed(Attention):
    """Teacher forcing in blocks of two frames, as if the frames between the sinks and the window had never been."""

    def __init__(self, blocks, sinks):
        super().__init__()
        self.blocks, self.sinks = blocks, sinks

    def attend(self, layer, rotary, query, key, value):
        outputs = []
        for first in range(0, query.shape[1], 2):
            context = [frame for frame in range(first // 4 * 4) if frame % 4 < 2]
            rest = context[self.sinks :]
            seen = [*context[: self.sinks], *(rest[-2 * self.blocks :] if self.blocks else rest), first, first + 1]
            turns = rotary.at(range(len(seen)))
            outputs.append(attend(rotate(query[:, seen[-2:]], turns[-2:]), rotate(key[:, seen], turns), value[:, seen]))
        return torch.cat(outputs, dim=1)
