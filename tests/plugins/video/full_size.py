"""The configs of the Wan pipelines at full size, without weights.

They are written from the models' published sizes, and `test_estimate.py` checks their parameter counts.
"""

import json

TEXT_ENCODER = {
    "model_type": "umt5",
    "vocab_size": 256_384,
    "d_model": 4096,
    "d_kv": 64,
    "d_ff": 10_240,
    "num_layers": 24,
    "num_heads": 64,
    "feed_forward_proj": "gated-gelu",
}
CONFIGS = {
    "wan-1.3b-lora": {
        "transformer": {"num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960, "num_layers": 30},
        "vae": {"_class_name": "AutoencoderKLWan"},
        "text_encoder": TEXT_ENCODER,
    },
    "wan-5b": {
        "transformer": {
            "num_attention_heads": 24,
            "attention_head_dim": 128,
            "ffn_dim": 14_336,
            "num_layers": 30,
            "in_channels": 48,
            "out_channels": 48,
        },
        "vae": {
            "_class_name": "AutoencoderKLWan",
            "base_dim": 160,
            "decoder_base_dim": 256,
            "z_dim": 48,
            "is_residual": True,
            "in_channels": 12,
            "out_channels": 12,
            "patch_size": 2,
            "scale_factor_spatial": 16,
            "latents_mean": [0.0] * 48,
            "latents_std": [1.0] * 48,
        },
        "text_encoder": TEXT_ENCODER,
    },
}


def save_configs(folder, pipeline):
    for part, config in CONFIGS[pipeline].items():
        (folder / part).mkdir(parents=True)
        (folder / part / "config.json").write_text(json.dumps(config))
    return folder
