"""Weights in and out, against diffusers' and peft's own loaders and writers."""

import json
import logging

import pytest
import torch
from diffusers import WanImageToVideoPipeline, WanPipeline, WanTransformer3DModel
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from harness import PipelineError
from harness_plugins.video import VideoDiffusion, VideoFinetune
from harness_plugins.video.export import export, model_section
from harness_plugins.video.rollout.chained import ClipRollout
from harness_plugins.video.wan.adapters import LoRA
from harness_plugins.video.wan.start_from import StartFrom
from tests.plugins.video import tiny
from tests.plugins.video.test_sources import ORIGINAL_NAMES, as_longlive

FROM_IMAGE = ClipRollout(given=1)


def built(pretrained, recipe=VideoFinetune, **settings):
    module = recipe(str(pretrained), **settings)
    module.configure_model()
    return module


@torch.no_grad()
def trained(pretrained, **settings):
    module = built(pretrained, **settings)
    for each in module.parameters():
        each += 0.1 * each.requires_grad * torch.randn_like(each)
    return module


def merged(transformer):
    """Its weights with its adapters added, as peft computes them."""
    weights = {
        name.replace(".base_layer", ""): each for name, each in transformer.state_dict().items() if "lora_" not in name
    }
    for name, layer in transformer.named_modules():
        for adapter in getattr(layer, "lora_A", ()):
            weights[f"{name}.weight"] = weights[f"{name}.weight"] + layer.get_delta_weight(adapter)
    return weights


def rebuilt(folder):
    section = model_section(folder)
    starts = [StartFrom(**each) if isinstance(each, dict) else each for each in section["start_from"]]
    return built(section["pretrained"], start_from=starts, rollout=ClipRollout(**section["rollout"]))


@pytest.mark.parametrize("naming", ["diffusers", "wan"])
def test_an_exported_adapter_loads_in_diffusers_and_goes_on_training_here(tmp_path, i2v, naming):
    lora = LoRA(rank=2, alpha=6, targets=(*LoRA.targets, "add_k_proj", "add_v_proj"))
    module = trained(i2v, lora=lora, rollout=FROM_IMAGE)
    export(module, tmp_path, merge_lora=False, naming=naming)
    (file,) = tmp_path.glob("*.safetensors")
    if naming == "wan":
        tensors = load_file(file)
        assert tensors["diffusion_model.blocks.1.cross_attn.k_img.alpha"] == 6
        assert tensors["diffusion_model.blocks.0.ffn.0.lora_down.weight"].shape == (2, 48)
    pipeline = WanImageToVideoPipeline.from_pretrained(i2v)
    pipeline.load_lora_weights(tmp_path, weight_name=file.name)
    expected = merged(module.transformer)
    torch.testing.assert_close(merged(pipeline.transformer), expected)

    torch.testing.assert_close(dict(rebuilt(tmp_path).transformer.state_dict()), expected)
    wider = built(i2v, start_from=file, lora=LoRA(rank=3, alpha=1, targets=lora.targets), rollout=FROM_IMAGE)
    torch.testing.assert_close(merged(wider.transformer), expected)
    assert torch.equal(wider.transformer.blocks[0].attn1.to_q.weight, pipeline.transformer.blocks[0].attn1.to_q.weight)


@pytest.mark.parametrize("lora", [None, LoRA(rank=2)])
def test_whole_weights_are_exported_in_bf16_under_either_naming(tmp_path, i2v, lora):
    module = trained(i2v, lora=lora, rollout=FROM_IMAGE)
    expected = {name: each.bfloat16() for name, each in merged(module.transformer).items()}
    for naming in ("diffusers", "wan"):
        export(module, tmp_path / naming, merge_lora=True, dtype="bfloat16", naming=naming)
        found = {name: each.bfloat16() for name, each in rebuilt(tmp_path / naming).transformer.state_dict().items()}
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
    original = load_file(tmp_path / "wan/diffusion_pytorch_model.safetensors")
    assert original.keys() & expected.keys() == {"patch_embedding.weight", "patch_embedding.bias"}
    torch.testing.assert_close(convert_wan_transformer_to_diffusers(original), expected, atol=0, rtol=0)
    stock = WanTransformer3DModel.from_pretrained(tmp_path / "diffusers").state_dict()
    torch.testing.assert_close({name: each.bfloat16() for name, each in stock.items()}, expected, atol=0, rtol=0)
    config = json.loads((tmp_path / "wan/config.json").read_text())
    assert (config["model_type"], config["dim"], config["in_dim"]) == ("i2v", 48, 12)


@pytest.mark.parametrize("name", ["lora.safetensors", "model.pt"])
def test_an_export_refuses_the_name_of_a_file(tmp_path, wan21, name):
    with pytest.raises(PipelineError, match="exported as a folder"):
        export(built(wan21), tmp_path / name, merge_lora=False)
    assert not (tmp_path / name).exists()


def test_experts_that_were_trained_apart_come_together_again(tmp_path, a14b):
    high = trained(a14b, experts="high")
    export(high, tmp_path / "high", merge_lora=False, naming="wan")
    low = trained(a14b, experts="low", lora=LoRA(rank=2), start_from=tmp_path / "high")
    export(low, tmp_path / "low", merge_lora=False)
    both = rebuilt(tmp_path / "low")
    torch.testing.assert_close(dict(both.transformer.state_dict()), merged(high.transformer))
    torch.testing.assert_close(dict(both.transformer_2.state_dict()), merged(low.transformer_2))
    pipeline = WanPipeline.from_pretrained(a14b)
    pipeline.load_lora_weights(
        tmp_path / "low/transformer_2", weight_name="pytorch_lora_weights.safetensors", load_into_transformer_2=True
    )
    torch.testing.assert_close(merged(pipeline.transformer_2), merged(low.transformer_2))
    with pytest.raises(PipelineError, match="could be for either expert"):
        built(a14b, start_from=tmp_path / "low/transformer_2")


def peft_model(**config):
    targets = ["to_q", "to_out.0", "ffn.net.2"]
    return get_peft_model(
        tiny.stock_transformer(), LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **config)
    )


def originally(name):
    for ours, original in ORIGINAL_NAMES.items():
        name = name.replace(ours, original)
    return name


@pytest.mark.parametrize("form", ["peft", "longlive", "kohya", "diffsynth", "differences"])
def test_the_adapters_of_other_trainers_are_merged_with_their_scale(tmp_path, wan21, form):
    model = peft_model(lora_alpha=5, **{"use_rslora": True, "alpha_pattern": {"to_q": 7}} if form == "peft" else {})
    factors = {originally(name): each for name, each in get_peft_model_state_dict(model).items()}
    bare = {name.removeprefix("base_model.model."): each for name, each in factors.items()}
    expected, source = merged(model.base_model.model), tmp_path / "lora.safetensors"
    if form == "peft":
        model.save_pretrained(source := tmp_path)
    elif form == "longlive":
        torch.save({"generator_lora": factors, "critic_lora": {}, "step": 3}, tmp_path / "lora.pt")
        source = StartFrom(tmp_path / "lora.pt", alpha=5)
    elif form == "diffsynth":
        save_file(
            {"pipe.dit." + name.replace(".weight", ".default.weight"): each for name, each in bare.items()}, source
        )
        source = StartFrom(source, alpha=5)
    else:
        tensors = {}
        for name, each in bare.items():
            layer, _, factor = name.partition(".lora_")
            layer = "lora_unet_" + layer.replace(".", "_") if form == "kohya" else f"diffusion_model.{layer}"
            tensors |= {
                f"{layer}.lora_{'down' if factor[0] == 'A' else 'up'}.weight": each,
                f"{layer}.alpha": torch.tensor(5),
            }
        if form == "differences":
            tensors |= {
                "diffusion_model.blocks.0.norm3.diff": torch.ones(48),
                "diffusion_model.head.head.diff_b": torch.ones(16),
            }
            expected |= {name: expected[name] + 1 for name in ("blocks.0.norm2.weight", "proj_out.bias")}
        save_file(tensors, source)
    torch.testing.assert_close(dict(built(wan21, start_from=source).transformer.state_dict()), expected)


@pytest.fixture
def checkpoint(tmp_path):
    """Writes one whose entries hold the pretrained weights times these factors."""

    def write(**factors):
        weights = as_longlive(tiny.stock_transformer().state_dict())
        scaled = {entry: {name: factor * each for name, each in weights.items()} for entry, factor in factors.items()}
        torch.save(scaled.get("bare", scaled | {"step": 7}), tmp_path / "model.pt")
        return tmp_path / "model.pt"

    return write


@pytest.mark.parametrize(
    ("entries", "ema", "factor", "logged"),
    [
        ({"generator": 2, "generator_ema": 4}, None, 2, "raw weights in `generator` of"),
        ({"generator": 2, "generator_ema": 4}, True, 4, "averaged weights in `generator_ema` of"),
        ({"generator": 2, "generator_ema": 4}, "longlive", 4, "which also holds `generator`"),
        ({"generator_ema": 4, "critic": 8}, None, 4, "averaged weights"),
        ({"model": 2}, False, 2, "`model` of"),
        ({"bare": 2}, None, 2, "takes the weights in"),
    ],
)
def test_each_form_of_checkpoint_gives_the_chosen_weights_and_says_which(
    wan21, checkpoint, caplog, entries, ema, factor, logged
):
    path = checkpoint(**entries)
    with caplog.at_level(logging.INFO, "harness_plugins"):
        module = built(
            wan21, VideoDiffusion, **{"longlive": path} if ema == "longlive" else {"start_from": StartFrom(path, ema)}
        )
    expected = {name: factor * each.bfloat16().float() for name, each in tiny.stock_transformer().state_dict().items()}
    torch.testing.assert_close(dict(module.transformer.state_dict()), expected, atol=0, rtol=0)
    assert logged in caplog.text


def test_an_adapter_knows_the_weights_that_it_was_trained_on(tmp_path, wan21, checkpoint, caplog):
    module = trained(wan21, lora=LoRA(rank=2), start_from=StartFrom(checkpoint(generator=2, generator_ema=4), ema=True))
    export(module, tmp_path / "out", merge_lora=False)
    torch.testing.assert_close(dict(rebuilt(tmp_path / "out").transformer.state_dict()), merged(module.transformer))
    assert not caplog.text
    built(wan21, start_from=tmp_path / "out")
    assert "was trained on other weights" in caplog.text


def test_files_that_would_give_another_model_are_refused(tmp_path, wan21, checkpoint):
    def lora(name, **changes):
        tensors = {
            "blocks.0.self_attn.q.lora_A.weight": torch.ones(4, 48),
            "blocks.0.self_attn.q.lora_B.weight": torch.ones(48, 4),
        }
        tensors |= {f"blocks.0.self_attn.q.{key}".replace("__", "."): each for key, each in changes.items()}
        save_file({key: each for key, each in tensors.items() if each is not None}, tmp_path / f"{name}.safetensors")
        return tmp_path / f"{name}.safetensors"

    plain, whole = lora("plain"), checkpoint(generator=2)
    (tmp_path / "cut.safetensors").write_bytes(plain.read_bytes()[:-9])
    (tmp_path / "empty.pt").touch()
    for start_from, settings, message in [
        (StartFrom(whole, ema=True), None, "has no `generator_ema`, only `generator`"),
        (StartFrom(plain, ema=True), None, "one set of weights"),
        (StartFrom(plain, expert="low"), None, "two experts"),
        ([plain, whole], None, "would undo the files before it"),
        (plain, LoRA(rank=2), "has rank 4; raise `model.lora.rank`"),
        (plain, LoRA(targets=("to_k",)), "also adapts attn1.to_q; add these"),
        (lora("dora", dora_scale=torch.ones(48)), None, "dora_scale, which is no part of a plain LoRA"),
        (lora("half", lora_B__weight=None), None, "lacks one of the two factors"),
        (lora("wide", lora_A__weight=torch.ones(4, 64)), None, "in another shape"),
        (tmp_path / "cut.safetensors", None, "cannot read"),
        (tmp_path / "empty.pt", None, "cannot read"),
        (tmp_path / "missing.pt", None, "does not exist"),
        (tmp_path, None, "name one file"),
    ]:
        with pytest.raises(PipelineError, match=f"model.start_from: .*{message}"):
            built(wan21, start_from=start_from, lora=settings)
    on_top = built(wan21, start_from=StartFrom(plain, merge=True), lora=LoRA(rank=2)).transformer
    torch.testing.assert_close(
        on_top.blocks[0].attn1.to_q.weight, tiny.stock_transformer().blocks[0].attn1.to_q.weight + 4
    )
