"""diffusers' Wan transformer with a timestep for each frame, a caption for each block, and attention to choose.

Its blocks see each frame as a sample of its own, [B * T, tokens, width], which is all that a timestep for each frame
takes. The two attention processors put the frames back together.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import torch
from diffusers.models.transformers.transformer_wan import WanAttention, WanAttnProcessor, WanTransformer3DModel
from torch import Tensor

from harness_plugins.video.wan.adapters import check_targets
from harness_plugins.video.wan.attention import Attend, Attention
from harness_plugins.video.wan.rotary import Rotary


class WanNetwork(WanTransformer3DModel):
    """The base of the networks that recipes train. It has the stock model's config and weights.

    Build one with `adopt`. A subclass brings the `forward`.
    """

    cross_attention: ClassVar[Callable[[], Any]] = WanAttnProcessor

    @classmethod
    def adopt(cls, stock: WanTransformer3DModel) -> Self:
        """Turn `stock` into this class, in place, so that all of diffusers' ways to load a model work unchanged."""
        stock.__class__ = cls
        assert isinstance(stock, cls)
        del stock.rope  # `Rotary` takes its place, and DDP would broadcast its tables on every step
        for layer in stock.modules():
            if isinstance(layer, WanAttention):
                processor: Any = cls.cross_attention() if layer.is_cross_attention else _SelfAttention()
                layer.set_processor(processor)
            elif type(layer) is torch.nn.RMSNorm:
                layer.__class__ = _Norm
        return stock

    def add_lora(self, rank: int, alpha: int, targets: Sequence[str], name: str = "default") -> None:
        """Freeze the model, and add adapters to the layers whose names end in one of `targets`."""
        from peft import LoraConfig

        linear = (each for each, layer in self.named_modules() if isinstance(layer, torch.nn.Linear))
        layers = [each.removesuffix(".base_layer") for each in linear]  # A layer may have an adapter already.
        check_targets(targets, layers)
        self.requires_grad_(False)
        self.add_adapter(LoraConfig(r=rank, lora_alpha=alpha, target_modules=list(targets)), name)

    def narrow_frozen_layers(self) -> None:
        """Hold the blocks' frozen linear layers in bfloat16, to which autocast would round them in any case."""
        for layer in self.blocks.modules():
            if isinstance(layer, torch.nn.Linear) and not layer.weight.requires_grad:
                layer.bfloat16()

    def run_block(self, block: torch.nn.Module, hidden: Tensor, text: Tensor, time: Tensor, attend: Attend) -> Any:
        # A block hands its last argument, `rotary_emb`, to the processor without looking at it.
        if self.gradient_checkpointing and torch.is_grad_enabled():
            return torch.utils.checkpoint.checkpoint(block, hidden, text, time, attend, use_reentrant=False)
        return block(hidden, text, time, attend)


class _Norm(torch.nn.RMSNorm):
    """Given bfloat16 inputs and a float32 weight, torch's computes the same, but warns and fuses no kernels."""

    def forward(self, x: Tensor) -> Tensor:
        # CUDA's autocast would leave the result in float32, which would double the exchange and the cache.
        return super().forward(x.to(torch.promote_types(x.dtype, self.weight.dtype))).type_as(x)


class _CrossAttention:
    """A diffusers attention processor that runs the stock one on each run of frames that shares a caption."""

    def __init__(self) -> None:
        self._stock = WanAttnProcessor()

    def __call__(self, attn: WanAttention, hidden: Tensor, text: Tensor, mask: None, rotary: None) -> Tensor:
        return self._stock(attn, hidden.reshape(len(text), -1, hidden.shape[-1]), text).reshape(hidden.shape)


class CausalWanTransformer(WanNetwork):
    """The network that `Objective` trains and `Sampler` rolls out."""

    cross_attention = _CrossAttention

    def forward(self, latents: Tensor, timesteps: Tensor, text: Tensor, attention: Attention) -> Tensor:
        """Predict the velocity of `latents` [B, C, T, H, W] at `timesteps` [B, T].

        `text` [B, K, length, text_dim] holds a caption for each of K equal runs of the frames.
        """
        dtype = self.patch_embedding.weight.dtype
        patches = self.patch_embedding(latents.to(dtype))
        batch, _, frames, rows, columns = patches.shape
        hidden = patches.permute(0, 2, 3, 4, 1).reshape(batch * frames, rows * columns, -1).contiguous()
        time, modulation, text, _ = self.condition_embedder(timesteps.flatten(), text.flatten(0, 1).to(dtype))
        modulation = modulation.unflatten(1, (6, -1))
        rotary = Rotary(self.config["attention_head_dim"], rows, columns, latents.device)

        for layer, block in enumerate(self.blocks):
            attend = partial(_by_frames, attention.for_layer(layer, rotary, frames), batch)
            hidden = self.run_block(block, hidden, text, modulation, attend)

        shift, scale = (self.scale_shift_table + time.unsqueeze(1)).chunk(2, dim=1)
        hidden = self.proj_out((self.norm_out(hidden.float()) * (1 + scale) + shift).type_as(hidden))
        pixels: Tensor = hidden.reshape(batch, frames, rows, columns, *self.patch_embedding.kernel_size[1:], -1)
        return pixels.permute(0, 6, 1, 2, 4, 3, 5).flatten(5, 6).flatten(3, 4).float()


def _by_frames(attend: Attend, batch: int, *projections: Tensor) -> Tensor:
    """Call `attend`, which takes [B, T, ...], on a block's [B * T, ...]."""
    return attend(*(x.unflatten(0, (batch, -1)) for x in projections)).flatten(0, 1)


class _SelfAttention:
    """A diffusers attention processor that projects as Wan does, and leaves the attending to an `Attention`."""

    def __call__(
        self, attn: WanAttention, hidden: Tensor, text: None, mask: None, attend: Callable[..., Tensor]
    ) -> Any:
        value = attn.to_v(hidden)
        projections = attn.norm_q(attn.to_q(hidden)), attn.norm_k(attn.to_k(hidden)), value
        attended = attend(*(x.unflatten(2, (attn.heads, -1)) for x in projections))
        return attn.to_out[0](attended.flatten(2))
