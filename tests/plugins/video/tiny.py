"""Tiny Wan models in the hub's layout, and clips for them."""

import json
import re

import pytest
import torch
from diffusers import (
    AutoencoderKLWan,
    UniPCMultistepScheduler,
    WanImageToVideoPipeline,
    WanPipeline,
    WanTransformer3DModel,
)
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    CLIPImageProcessor,
    CLIPVisionConfig,
    CLIPVisionModel,
    PreTrainedTokenizerFast,
    UMT5Config,
    UMT5EncoderModel,
)

from harness_plugins.video.data import VideoWriter
from harness_plugins.video.wan.transformer import CausalWanTransformer

TRANSFORMER = {
    "num_attention_heads": 4,
    "attention_head_dim": 12,
    "in_channels": 4,
    "out_channels": 4,
    "text_dim": 8,
    "freq_dim": 16,
    "ffn_dim": 32,
    "num_layers": 2,
}
FRAME_VAE = {
    "block_out_channels": [4, 4],
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
    "norm_num_groups": 2,
    "mid_block_add_attention": False,
    "shift_factor": 0.1,
    "scaling_factor": 2.0,
}
WORDS = ["<pad>", "</s>", "<unk>", "a", "red", "green", "blue", "grey", "wave", "blurred"]


def stock_transformer(**config):
    torch.manual_seed(0)
    return WanTransformer3DModel(**TRANSFORMER | config)


def transformer(**config):
    return CausalWanTransformer.adopt(stock_transformer(**config))


def wan_vae(version):
    torch.manual_seed(1)
    config = {"base_dim": 4, "z_dim": 4, "num_res_blocks": 1}
    config |= {"latents_mean": [0.1, -0.2, 0.3, 0.0], "latents_std": [0.5, 0.4, 0.6, 0.7]}
    if version == "2.2":
        config |= {"is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2}
        config |= {"decoder_base_dim": 4, "scale_factor_spatial": 16}
    return AutoencoderKLWan(**config).requires_grad_(False).eval()


def save_wan(folder, version, *, i2v=False, two_experts=False):
    """`version` is that of the VAE: A14B, with its two experts, has that of 2.1."""
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    torch.manual_seed(2)
    text = UMT5Config(vocab_size=len(WORDS), d_model=8, d_kv=4, d_ff=16, num_layers=2, num_heads=2)
    parts = {
        "tokenizer": PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>"),
        "text_encoder": UMT5EncoderModel(text),
        "vae": wan_vae(version),
        "scheduler": UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
    }
    config = {"in_channels": 12} if i2v else {}
    if i2v and not two_experts:
        config |= {"image_dim": 8, "added_kv_proj_dim": 48}
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
        parts["image_encoder"] = CLIPVisionModel(CLIPVisionConfig(**sizes, image_size=12, patch_size=4))
        parts["image_processor"] = CLIPImageProcessor(size={"height": 12, "width": 12}, do_center_crop=False)
    parts["transformer"] = stock_transformer(**config)
    if two_experts:
        parts |= {"transformer_2": WanTransformer3DModel(**TRANSFORMER | config), "boundary_ratio": 0.875}
    pipeline = WanImageToVideoPipeline if i2v else WanPipeline
    pipeline(**parts, expand_timesteps=version == "2.2").save_pretrained(folder)
    return folder


def save_clips(folder, lengths, size=32):
    """A travelling wave for each of `lengths`, with a caption."""
    for number, frames in enumerate(lengths):
        colour, time, rows, columns = torch.meshgrid(*map(torch.arange, (3, frames, size, size)), indexing="ij")
        with VideoWriter(folder / f"clip-{number}.mp4", fps=16) as writer:
            writer.write(torch.sin(0.3 * time + 0.2 * rows + 0.1 * number * columns + colour + number))
        (folder / f"clip-{number}.txt").write_text(f"a {WORDS[4 + number % 4]} wave")
    return folder


def assert_verified(result, steps, *, two_addends=False):
    """Check the figures that `harness verify` printed, since a comparison of nothing or of zeros would agree too."""
    assert result.status == 0, result.output
    rows = re.findall(r"^ *\d+((?: +[\d.e+-]+){4}) *$", result.output, re.MULTILINE)
    assert len(rows) == steps, result.output
    losses, alone, _, gradient_differences = zip(*(map(float, row.split()) for row in rows), strict=True)
    assert losses == pytest.approx(alone, rel=1e-5)
    assert len(set(losses) - {0}) == steps
    assert max(gradient_differences) <= 1e-5, result.output
    # Ranks add in another order than one process, which shows unless the sum has just two terms.
    assert two_addends or max(gradient_differences) > 0, result.output


def settings(**values):
    """Command-line overrides, with `__` for a dot."""
    return [f"{key.replace('__', '.')}={json.dumps(value, default=str)}" for key, value in values.items()]
