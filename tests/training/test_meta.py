"""Modules that build their parameters on `meta`, against the same ones built for real."""

import copy
import json

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.tensor import DTensor

import harness
from harness.commands.export import export
from harness.testing import load_weights
from tests.manual import blocks
from tests.models import Block, Data, Net
from tests.support import assert_same_weights, harness_cli, pipeline, read_metrics, run_ok, target

pytestmark = pytest.mark.filterwarnings("ignore")
SHARDED = {"mesh": {"fsdp": 2, "wrap": ["Block"]}}
SPLIT = {"mesh": {"tp": 2, "fsdp": 2}, "tensor_parallel": {"plan": {"net.*.layers.0": "colwise_rep"}}}


class Scale(nn.Module):
    """A buffer that no state dict holds, as the tables of rotary embeddings are."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.empty(4), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        self.table = torch.linspace(0.5, 2, 4, device=self.table.device)

    def forward(self, x):
        return x * self.table


class Big(Net):
    def __init__(self, device: str = "meta"):
        super().__init__()
        with torch.device(device):
            self.net = nn.Sequential(Scale(), nn.Linear(4, 7), Block(7, 0.0), Block(7, 0.0), nn.Linear(7, 1))
            self.net[3].layers[0].bias = self.net[2].layers[0].bias
            self.teacher = nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3)).requires_grad_(False)

    def errors(self, batch):
        return super().errors(batch | {"y": batch["y"] + self.teacher(batch["x"])[:, 0]})


class Untied(Big):
    def __init__(self):
        super().__init__()
        self.net[3].layers[0].bias = nn.Linear(7, 7, device="meta").bias


def job(folder, devices, plugins=None, *, model=target(Big), steps=4, **sections):  # noqa: B008
    replicas = devices // (plugins or {}).get("mesh", {}).get("tp", 1)
    data, plugins = target(Data, batch_size=4 // replicas), (plugins or {}) | {"ema": {"decay": 0.5}}
    return pipeline(folder, devices, model=model, data=data, plugins=plugins, trainer={"max_steps": steps}, **sections)


def run(*args, **kwargs):
    run_ok(path := job(*args, **kwargs))
    return path.parent / "run"


@pytest.mark.ranks
@pytest.mark.compat
def test_initial_values_are_the_same_on_any_layout(tmp_path):
    alone = run(tmp_path / "alone", 1, model=target(Untied))
    for name, devices, plugins in (("ddp", 2, None), ("fsdp", 2, SHARDED), ("tp", 4, SPLIT)):
        assert_same_weights(run(tmp_path / name, devices, plugins, model=target(Untied)), alone, atol=1e-5)


def save_in_shards(state, folder):
    folder.mkdir()
    files = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(state)}
    for file in set(files.values()):
        safetensors.torch.save_file({name: state[name].clone() for name in state if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


@pytest.mark.ranks
@pytest.mark.parametrize("kind", ["shards", "ckpt", "run"])
def test_weights_from_a_source_train_as_they_do_in_a_real_module(tmp_path, kind):
    real = target(Big, device="cpu")
    if kind == "run":
        source = run(tmp_path / "source", 1, model=real, checkpoint={"save_frozen": True})
    elif kind == "shards":
        source = save_in_shards(Big("cpu").state_dict(), tmp_path / "source")
    else:
        torch.save({"state_dict": Big("cpu").state_dict()}, source := tmp_path / "source.ckpt")
    expected = run(tmp_path / "real", 2, SHARDED, model=real, weights_from=str(source))
    run(tmp_path / "meta", 2, SHARDED, weights_from=str(source), steps=2)
    resumed = run(tmp_path / "meta", 2, SHARDED, weights_from=str(source))
    assert_same_weights(resumed, expected)
    assert_same_weights(resumed, expected, "ema")


@pytest.mark.ranks
def test_a_run_is_resumed_evaluated_and_exported(tmp_path, said):
    stages = {"fit": {}, "test": {"action": "validate", "weights_from": "fit"}}
    whole = run(tmp_path / "whole", 2, SHARDED, steps=6, stages=stages)
    run(tmp_path / "parts", 2, SHARDED, steps=3)
    assert_same_weights(run(tmp_path / "parts", 2, SHARDED, steps=6), whole)
    assert read_metrics(whole / "test")[-1]["val_loss"] == read_metrics(whole / "fit")[-1]["val_loss"]
    for out, options in (("all.safetensors", ()), ("all.ckpt", ()), ("net.safetensors", ("--submodule", "net"))):
        result = harness_cli("export", whole, tmp_path / out, *options)
        assert result.status == 0, result.output
    expected = load_weights(whole)
    export(whole, tmp_path / "again.ckpt", None, "last", ())
    assert "`load_from_checkpoint` cannot fill" in " ".join(said)
    Big.load_from_checkpoint(tmp_path / "all.ckpt", device="cpu")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "all.safetensors"), expected)
    torch.testing.assert_close(dict(torch.load(tmp_path / "all.ckpt")["state_dict"]), expected)
    torch.testing.assert_close(
        safetensors.torch.load_file(tmp_path / "net.safetensors")["1.weight"], expected["net.1.weight"]
    )


@pytest.mark.ranks
def test_a_nan_in_a_source_is_not_drawn_anew(tmp_path):
    state = Big("cpu").state_dict()
    state["net.1.weight"][0, 0] = torch.nan
    result = harness_cli("run", job(tmp_path, 1, weights_from=str(save_in_shards(state, tmp_path / "source"))))
    assert result.status == 1, result.output
    assert "finite" in result.output


def fit(module):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    harness.Trainer(accelerator="cpu", max_steps=0, **quiet).fit(module, Data())
    return module


class GPT(nn.Module):
    def __init__(self, partly=False):
        super().__init__()
        self.tokens, self.head = nn.Embedding(64, 64), nn.Linear(64, 64, bias=False)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 64), 2)
        (self.layers if partly else self).apply(self._init_weights)
        self.head.weight = self.tokens.weight

    def _init_weights(self, layer):
        if isinstance(layer, nn.Linear | nn.Embedding):
            nn.init.normal_(layer.weight, std=0.02)


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.body, self.head = nn.Parameter(torch.zeros(4096)), nn.Linear(64, 64), nn.Linear(64, 64)
        self.init_weights()

    def init_weights(self):
        self.token.data.normal_(0, 1e-3)
        self.body.apply(self._init_weights)

    _init_weights = GPT._init_weights


class Following(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def reset_parameters(self):
        self.layer.bias.fill_(self.layer.weight.mean().item())


def assert_spread_alike(built, real):
    for name, each in built.named_parameters():
        if each.ndim > 1 or each.numel() > 1000:
            assert each.float().std().item() == pytest.approx(real.get_parameter(name).float().std().item(), rel=0.1)


@pytest.mark.compat
@pytest.mark.parametrize("build", [GPT, ViT, lambda: nn.LSTM(64, 64).bfloat16().float()], ids=["gpt", "vit", "lstm"])
def test_weights_are_spread_as_in_the_same_model_on_the_cpu(build):
    module = Net()
    with torch.device("meta"):
        module.built = build()
    assert_spread_alike(fit(module).built, build())


def test_an_unsaved_random_buffer_does_not_depend_on_what_else_is_drawn():
    class Random(Scale):
        def reset_parameters(self):
            self.table.normal_()

    tables = []
    for device in ("meta", "cpu"):
        module = Net()
        module.before = nn.Linear(4, 4, device=device)
        with torch.device("meta"):
            module.random = Random()
        torch.manual_seed(0)
        tables.append(fit(module).random.table)
    assert torch.equal(*tables)


@pytest.mark.compat
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda net: net.register_parameter("token", nn.Parameter(torch.empty(3))), "token .* nothing fills it"),
        (lambda net: net.register_buffer("mask", torch.ones(3, dtype=torch.bool)), "mask .* nothing fills it"),
        (lambda net: nn.init.zeros_(net[4].weight), "4.weight .* what the constructor wrote to it is lost"),
        (lambda net: net[4].weight.data.normal_(0, 0.02), "4.weight .* what the constructor wrote to it is lost"),
        (lambda net: setattr(net[4].bias, "data", torch.ones(1)), "4.bias .* what the constructor wrote to it is lost"),
        (lambda net: setattr(net[4], "bias", nn.Parameter(torch.ones(1))), "4.bias .* has replaced its layer's own"),
        (lambda net: net.append(copy.deepcopy(net[4])), "5.weight .* a copy gets none of its original's values"),
        (lambda net: setattr(net.append(nn.Embedding(1, 7))[4], "weight", net[5].weight), "tied Embedding and Linear"),
        (lambda net: net.append(GPT(partly=True)), "did not apply `_init_weights` to it"),
        (lambda net: net.append(Following()), "initialising a Following reads a tensor's values"),
        (lambda net: setattr(net[4], "table", torch.ones(3)), "4.table .* no parameter or buffer"),
    ],
    ids=["parameter", "buffer", "constructor", "data", "assigned", "new", "copy", "tied", "partly", "reads", "plain"],
)
def test_what_nothing_fills_is_an_error(spoil, words):
    module = Big()
    with torch.device("meta"):
        spoil(module.net)
    with pytest.raises(harness.PipelineError, match=words):
        fit(module)


def test_a_transformers_model_is_initialised_by_its_own_rules():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=64, tie_word_embeddings=True, initializer_range=0.005, **sizes)
    module, real = Net(), transformers.LlamaForCausalLM(config)
    with torch.device("meta"):
        module.lm = transformers.LlamaForCausalLM(config)
    built = fit(module).lm
    assert built.lm_head.weight is built.model.embed_tokens.weight
    torch.testing.assert_close(dict(built.named_buffers()), dict(real.named_buffers()))
    for name, each in built.named_parameters():
        torch.testing.assert_close(torch.std_mean(each), torch.std_mean(real.get_parameter(name)), atol=1e-3, rtol=0)


def test_peft_starts_its_adapters_and_a_users_change_to_a_transformers_model_is_not_lost(said):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}

    def build():
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
        return peft.get_peft_model(model, peft.LoraConfig(r=32, target_modules=["q_proj"]))

    adapted, changed = Net(), Net()
    with torch.device("meta"):
        adapted.lm, changed.lm = build(), build()
    assert_spread_alike(fit(adapted).lm, build())
    assert "No source holds the frozen lm.base_model.model.model.embed_tokens.weight" in " ".join(said)
    nn.init.zeros_(changed.lm.lm_head.weight)
    with pytest.raises(harness.PipelineError, match=r"lm_head\.weight .* what the constructor wrote to it is lost"):
        fit(changed)


def test_the_manuals_module_gets_the_values_of_its_layers_own_initialisation():
    exec(blocks("large-models.md", "python")[0], names := {})
    module = Net()
    module.large = names["Large"](width=256, depth=2).layers
    for each in fit(module).large.parameters():
        assert each.abs().max().item() == pytest.approx(256**-0.5, rel=0.05)


class Narrow(Net):
    """A frozen model in bf16 with a norm in fp32, as `from_pretrained` gives it."""

    def __init__(self, device: str = "meta"):
        super().__init__()
        with torch.device(device):
            self.teacher = nn.Sequential(nn.Linear(4, 8).bfloat16(), nn.LayerNorm(8)).requires_grad_(False)
        self.was_on_meta = device == "meta"

    def on_train_start(self):
        assert [each.weight.dtype for each in self.teacher] == [torch.bfloat16, torch.float32]
        assert all(isinstance(each, DTensor) == self.was_on_meta for each in self.teacher.parameters())

    def errors(self, batch):
        return super().errors(batch | {"y": self.teacher(batch["x"].bfloat16())[:, 0].float()})


@pytest.mark.ranks
@pytest.mark.compat
def test_a_frozen_model_is_sharded_in_bf16_from_weights_in_fp32(tmp_path):
    source = save_in_shards(nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8)).state_dict(), tmp_path / "source")
    start = {"weights_from": {"teacher": str(source)}}
    alone = run(tmp_path / "alone", 1, model=target(Narrow, device="cpu"), **start)
    assert_same_weights(run(tmp_path / "meta", 2, SHARDED, model=target(Narrow), **start), alone, atol=1e-5)


def test_an_error_before_the_weights_have_memory_is_the_one_that_a_script_gets():
    trainer = harness.Trainer(accelerator="cpu", logger=False, pipeline={"plugins": {"compile": {"blocks": ["Nope"]}}})
    with pytest.raises(harness.PipelineError, match="no submodule is a 'Nope'"):
        trainer.fit(Big(), Data())
