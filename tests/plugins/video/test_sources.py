import shutil

import pytest
import torch

from harness import PipelineError
from harness_plugins.video.wan.sources import Sources
from harness_plugins.video.wan.transformer import CausalWanTransformer
from tests.plugins.video import tiny

ORIGINAL_NAMES = {
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_out.0": "o",
    "to_": "",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "norm2": "norm3",
    ".scale_shift_table": ".modulation",
    "scale_shift_table": "head.modulation",
    "proj_out": "head.head",
}


def as_longlive(weights):
    renamed = {}
    for name, weight in weights.items():
        for ours, original in ORIGINAL_NAMES.items():
            name = name.replace(ours, original)
        renamed[f"model._fsdp_wrapped_module.{name}"] = weight.bfloat16()
    return renamed


@pytest.mark.parametrize("key", ["generator", "generator_ema"])
def test_longlive_weights_replace_the_pretrained_ones(wan22, tmp_path, key):
    weights = {name: (2 * each).bfloat16().float() for name, each in tiny.stock_transformer().state_dict().items()}
    torch.save(
        {"generator": as_longlive(tiny.stock_transformer().state_dict()), key: as_longlive(weights)},
        tmp_path / "model.pt",
    )
    model = Sources(str(wan22)).load_transformer(tmp_path / "model.pt")
    torch.testing.assert_close(dict(model.state_dict()), weights, atol=0, rtol=0)
    assert not any(buffer.is_meta for buffer in CausalWanTransformer.adopt(model).buffers())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: {"critic": {}}, "neither `generator` nor `generator_ema`"),
        (lambda: {"generator": as_longlive(tiny.stock_transformer(ffn_dim=16).state_dict())}, r"first blocks\.0\.ffn"),
        (lambda: {"generator": print}, "cannot read"),
    ],
)
def test_a_wrong_longlive_file_is_refused(wan22, tmp_path, content, message):
    torch.save(content(), tmp_path / "model.pt")
    with pytest.raises(PipelineError, match=message):
        Sources(str(wan22)).load_transformer(tmp_path / "model.pt")


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (Sources(None, vae=tiny.FRAME_VAE), "model.pretrained: there is no transformer"),
        (Sources(None, {"num_layer": 2}, tiny.FRAME_VAE), "model.transformer.num_layer: .* num_layers"),
        (Sources(None, {}, tiny.FRAME_VAE), "4 latent channels, but the transformer takes 16"),
        (Sources(None, tiny.TRANSFORMER, {"_class_name": "VQModel"}), "use AutoencoderKL or AutoencoderKLWan"),
        (Sources(None, tiny.TRANSFORMER | {"patch_size": [2, 2, 2]}, tiny.FRAME_VAE), r"use \[1, 2, 2\]"),
    ],
)
def test_configs_that_cannot_work_are_refused(sources, message):
    with pytest.raises(PipelineError, match=message):
        sources.geometry()


def test_a_folder_in_another_layout_is_refused(tmp_path):
    with pytest.raises(PipelineError, match=r"model\.pretrained: .* in diffusers' layout"):
        Sources(str(tmp_path)).geometry(download=False)


def test_a_missing_folder_is_not_taken_for_a_name_on_the_hub(wan21, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub/models--models--wan", "0" * 40
    shutil.copytree(wan21, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)
    assert Sources("models/wan").geometry(download=False).channels == 4
    with pytest.raises(LookupError, match=r"\./models/wan"):
        Sources("./models/wan").geometry(download=False)
    with pytest.raises(PipelineError, match="no such folder"):
        Sources("./models/wan").load_vae()


def test_a_misspelt_lora_target_is_refused():
    with pytest.raises(PipelineError, match=r"'to_z'; a block has attn1\.to_q"):
        tiny.transformer().add_lora(2, 2, ["to_q", "to_z"])
