"""The names that Wan's own code gives a transformer's weights, which ComfyUI, LongLive and most LoRA files use."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

_ORIGINAL = {
    r"^condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"^condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"^condition_embedder\.time_proj": "time_projection.1",
    r"^condition_embedder\.image_embedder\.norm1": "img_emb.proj.0",
    r"^condition_embedder\.image_embedder\.ff\.net\.0\.proj": "img_emb.proj.1",
    r"^condition_embedder\.image_embedder\.ff\.net\.2": "img_emb.proj.3",
    r"^condition_embedder\.image_embedder\.norm2": "img_emb.proj.4",
    r"^proj_out": "head.head",
    r"^scale_shift_table": "head.modulation",
    r"\.scale_shift_table": ".modulation",
    r"\.attn1\.": ".self_attn.",
    r"\.attn2\.": ".cross_attn.",
    r"\.to_out\.0": ".o",
    r"\.to_([qkv])": r".\1",
    r"\.add_([kv])_proj": r".\1_img",
    r"\.norm_added_k": ".norm_k_img",
    r"\.ffn\.net\.0\.proj": ".ffn.0",
    r"\.ffn\.net\.2": ".ffn.2",
    r"\.norm2": ".norm3",
}
_WRAPPERS = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
_PREFIXES = re.compile(r"^((base_model|model|module|diffusion_model|transformer|pipe|dit)\.|lora_unet_)+")


def original(name: str) -> str:
    """Wan's name for the parameter or the layer that diffusers calls `name`."""
    for pattern, replacement in _ORIGINAL.items():
        name = re.sub(pattern, replacement, name)
    return name


def spellings(names: Iterable[str]) -> dict[str, str]:
    """Each of diffusers' `names`, under all the ways to write it. kohya's trainers put underscores for dots."""
    return {each: name for name in names for each in (name, original(name), original(name).replace(".", "_"))}


def bare(name: str) -> str:
    """`name` without what the trainer that saved it had wrapped around the transformer and its blocks."""
    return _PREFIXES.sub("", ".".join(part for part in name.split(".") if part not in _WRAPPERS))


def original_config(config: Mapping[str, Any], model_type: str) -> dict[str, Any]:
    """The `config.json` of Wan's own `WanModel`, for diffusers' `config`."""
    same = ("ffn_dim", "freq_dim", "text_dim", "num_layers", "patch_size", "cross_attn_norm", "eps")
    return {name: config[name] for name in same} | {
        "_class_name": "WanModel",
        "model_type": model_type,
        "dim": config["num_attention_heads"] * config["attention_head_dim"],
        "num_heads": config["num_attention_heads"],
        "in_dim": config["in_channels"],
        "out_dim": config["out_channels"] or config["in_channels"],
    }
