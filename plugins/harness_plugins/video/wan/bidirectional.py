"""The stock Wan transformer, whose tokens all see each other, with those tokens split among sequence peers."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

import harness
from harness_plugins.video.wan import exchange
from harness_plugins.video.wan.attention import across
from harness_plugins.video.wan.rotary import Rotary, rotate
from harness_plugins.video.wan.transformer import WanNetwork


class BidirectionalWanTransformer(WanNetwork):
    """The network of `VideoFinetune`. It computes what diffusers' `WanTransformer3DModel` does."""

    def forward(
        self,
        latents: Tensor,
        timesteps: Tensor,
        text: Tensor,
        image: Tensor | None = None,
        valid: Tensor | None = None,
        peers: harness.Group | None = None,
    ) -> Tensor:
        """Predict the velocity of `latents` [B, C, T, H, W] at `timesteps` [B], or [B, T] with one for each frame.

        `text` and `image` are [B, length, their width]. No token sees the frames that `valid` [B, T], on the CPU, marks
        as padding. All `peers` pass the same arguments and get the whole result; each works on a run of the tokens.
        """
        peers = peers if peers is not None and peers.size > 1 else None
        dtype = self.patch_embedding.weight.dtype
        patches = self.patch_embedding(latents.to(dtype))
        batch, _, frames, rows, columns = patches.shape
        tokens = frames * rows * columns
        own = _own_tokens(tokens, peers, latents.device)
        hidden = patches.flatten(2).transpose(1, 2)
        hidden = (hidden if peers is None else hidden[:, own]).contiguous()

        image = None if image is None else image.to(dtype)
        time, modulation, text, image = self.condition_embedder(timesteps.flatten(), text.to(dtype), image)
        time, modulation = time.unflatten(0, (batch, -1)), modulation.unflatten(1, (6, -1))
        if timesteps.ndim == 2:
            frame_of = own // (rows * columns)
            time, modulation = time[:, frame_of], modulation.unflatten(0, (batch, frames))[:, frame_of]
        context = text if image is None else torch.cat([image, text], dim=1)

        turns = Rotary(self.config["attention_head_dim"], rows, columns, latents.device).at(range(frames))
        mask = None  # Without one, PyTorch is free to pick its fastest kernel.
        if valid is not None and not valid.all():
            mask = valid.to(latents.device).repeat_interleave(rows * columns, dim=1)[:, None, None]
        if peers is not None:
            exchange.register(peers)
        attend = partial(_self_attention, peers, turns.flatten(0, 1), mask)
        for block in self.blocks:
            hidden = self.run_block(block, hidden, context, modulation, attend)

        shift, scale = (self.scale_shift_table + time.unsqueeze(2)).unbind(2)
        hidden = self.proj_out((self.norm_out(hidden.float()) * (1 + scale) + shift).type_as(hidden))
        if peers is not None:  # This is an all-gather whose backward pass adds up the peers' gradients.
            hidden = peers.all_to_all(hidden.repeat(peers.size, 1, 1), split_dim=0, concat_dim=1)[:, :tokens]
        pixels: Tensor = hidden.reshape(batch, frames, rows, columns, *self.patch_embedding.kernel_size[1:], -1)
        return pixels.permute(0, 6, 1, 2, 4, 3, 5).flatten(5, 6).flatten(3, 4).float()


def _own_tokens(tokens: int, peers: harness.Group | None, device: torch.device) -> Tensor:
    """The indices of this rank's run. Copies of the last token make the runs equal, and attention drops them."""
    size, rank = (1, 0) if peers is None else (peers.size, peers.rank or 0)
    each = -(-tokens // size)
    return torch.arange(rank * each, (rank + 1) * each, device=device).clamp(max=tokens - 1)


def _self_attention(peers: harness.Group | None, turns: Tensor, mask: Tensor | None, *projections: Tensor) -> Tensor:
    """From a run's queries, keys and values [B, tokens, heads, head_dim] to what the queries see."""
    # The exchange joins the peers' runs of frames, so each token poses as a frame.
    return across(peers, partial(_attend, turns, mask), *(each.unsqueeze(2) for each in projections)).squeeze(2)


def _attend(turns: Tensor, mask: Tensor | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    tokens, padding = len(turns), query.shape[1] - len(turns)
    # The backward pass of indexing fills and copies a whole tensor, even where nothing is left out.
    q, k, v = (each[:, :tokens, 0] if padding else each.squeeze(2) for each in (query, key, value))
    q, k, v = (each.transpose(1, 2) for each in (rotate(q, turns), rotate(k, turns), v))
    seen = scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2)
    if padding:
        seen = pad(seen, (0, 0, 0, 0, 0, padding))
    return seen.unsqueeze(2)
