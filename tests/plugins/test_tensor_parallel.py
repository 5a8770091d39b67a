"""Split layers against one process."""

import json
import os

import pytest
import safetensors.torch
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.distributed.tensor import DTensor

import harness
from harness.commands import planning, verify
from harness.testing import load_weights, run_ranks
from tests.models import Data, Net
from tests.support import harness_cli, pipeline, read_metrics, target

pytestmark = pytest.mark.ranks
PLAN = {"net.1.*.0": "colwise", "net.1.*.2": "rowwise", "net.0": "colwise_rep", "net.2": "rowwise_rep"}


class Pair(nn.Sequential):
    def __init__(self, hidden):
        super().__init__(nn.Linear(6, hidden), nn.Tanh(), nn.Linear(hidden, 6), nn.LayerNorm(6))


class Wide(Net):
    def __init__(self, hidden=10, lr=0.01, tied=False):
        super().__init__(lr=lr)
        self.net = nn.Sequential(nn.Linear(4, 6), nn.Sequential(Pair(hidden), Pair(hidden)), nn.Linear(6, 1))
        self.net[1][0][2].requires_grad_(False)
        if tied:
            self.net[1][1][0].weight = self.net[1][0][0].weight
        self.trained = [each for each in self.parameters() if each.requires_grad]

    def on_train_start(self):
        if harness.context(self.trainer).groups["tp"].size > 1:
            assert isinstance(self.net[1][0][0].weight, DTensor)

    def configure_optimizers(self):
        return torch.optim.SGD(self.trained, self.hparams.lr, momentum=0.9)


def job(folder, devices, mesh, batch_size, **trainer):
    plugins = {"mesh": mesh, "tensor_parallel": {"plan": PLAN}, "ema": {"decay": 0.5}}
    trainer = {"max_steps": 6, "gradient_clip_val": 0.5, "accumulate_grad_batches": 2} | trainer
    data = target(Data, batch_size=batch_size)
    stages = {"fit": {}, "predict": {"weights_from": "fit:ema"}}
    return pipeline(folder, devices, model=target(Wide), data=data, plugins=plugins, trainer=trainer, stages=stages)


def run(path, *overrides):
    result = harness_cli("run", path, *overrides)
    assert result.status == 0, result.output
    assert "sequential all_reduce" not in result.output  # torch's warning of a norm over two dimensions of a mesh
    assert "no layer is split" not in result.output
    return path.parent / "run"


def outcome(folder):
    values = [row["val_loss"] for row in read_metrics(folder / "fit") if "val_loss" in row]
    return load_weights(folder / "fit"), load_weights(folder / "fit", "ema"), values


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return outcome(run(job(tmp_path_factory.mktemp("alone"), 1, {}, 4)))


@pytest.mark.parametrize(
    ("devices", "mesh", "batch_size"),
    [
        (2, {"tp": 2}, 4),
        (4, {"tp": 2}, 2),
        (4, {"tp": 2, "sp": 2}, 4),
        pytest.param(4, {"tp": 2, "fsdp": 2, "wrap": ["Pair"]}, 2, marks=pytest.mark.compat),
    ],
    ids=["tp", "tp x dp", "tp x sp", "tp x fsdp"],
)
def test_training_with_clipping_and_an_average_equals_one_process(tmp_path, alone, devices, mesh, batch_size):
    folder = run(job(tmp_path, devices, mesh, batch_size))
    torch.testing.assert_close(outcome(folder), alone, atol=1e-5, rtol=1e-5)
    saved = [torch.load(file) for file in (folder / "predict").rglob("*.pt")]
    assert sorted(torch.cat([indices for batches in saved for indices, _ in batches]).tolist()) == list(range(7))


def test_a_run_continues_on_other_layouts_and_is_exported(tmp_path, alone):
    run(job(tmp_path, 2, {"tp": 2}, 4, max_steps=2))
    run(job(tmp_path, 4, {"tp": 2, "fsdp": 2, "sp": 2}, 4, max_steps=4))
    folder = run(job(tmp_path, 1, {}, 4), "plugins.tensor_parallel=false")
    torch.testing.assert_close(outcome(folder)[:2], alone[:2], atol=1e-5, rtol=1e-5)
    result = harness_cli("export", folder, tmp_path / "out", "--stage", "fit")
    assert result.status == 0, result.output
    built = Wide()
    built.load_state_dict(safetensors.torch.load_file(tmp_path / "out" / "model.safetensors"))


@pytest.mark.parametrize(
    ("model", "plan", "words"),
    [
        ({}, {"net.1.0.o": "colwise"}, "no submodule is named 'net.1.0.o'; the nearest layers are net.1.0."),
        ({}, {"net.1.0.3": "colwise"}, "net.1.0.3 is a LayerNorm"),
        ({"hidden": 9}, PLAN, "has 9 features to split colwise, which 2 ranks cannot share"),
        ({}, {"net.2": "colwise_rep"}, "has 1 features to split colwise_rep"),
        ({"tied": True}, PLAN, "splitting it would untie them"),
        ({}, None, "the model has no plan of its own"),
    ],
    ids=["misspelt", "no linear layer", "uneven", "too few", "tied", "none"],
)
def test_a_plan_that_cannot_work_is_refused(tmp_path, model, plan, words):
    plugins = {"mesh": {"tp": 2}, "tensor_parallel": {"plan": plan}}
    result = harness_cli("run", pipeline(tmp_path, model=target(Wide, **model), plugins=plugins))
    assert result.status == 2
    assert words in " ".join(result.output.split())


class Language(LightningModule):
    """A transformers model with tied embeddings, grouped heads, and dropout in a function call."""

    def __init__(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = LlamaConfig(
            vocab_size=24, num_hidden_layers=2, tie_word_embeddings=True, attention_dropout=0.3, **sizes
        )
        self.model = LlamaForCausalLM(config)

    def training_step(self, batch):
        split = isinstance(self.model.model.layers[0].mlp.up_proj.weight, DTensor)
        assert split == (self.trainer.world_size > 1)
        tokens = (batch["x"] * 100).long() % 24
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_a_transformers_model_is_split_by_its_own_plan(tmp_path):
    pytest.importorskip("transformers.models.llama.modeling_llama")  # once, for all the forks
    plugins = {"mesh": {"tp": 2, "fsdp": 2}, "tensor_parallel": {}}
    result = harness_cli("verify", pipeline(tmp_path, 4, model=target(Language), plugins=plugins), "--no-dropout")
    assert result.status == 0, result.output


class Heads(Net):
    """A norm that all heads share, as attention has for its queries and keys."""

    def __init__(self):
        super().__init__()
        heads = [nn.Unflatten(-1, (-1, 3)), nn.LayerNorm(3), nn.Flatten(-2)]
        self.net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 12), *heads, nn.Linear(12, 1))


@pytest.mark.parametrize(("devices", "fsdp"), [(2, 1), pytest.param(4, 2, marks=pytest.mark.compat)], ids=str)
def test_a_weight_that_all_heads_share_needs_its_style(tmp_path, devices, fsdp):
    plan, trainer = {"net.1": "colwise", "net.5": "rowwise"}, {"accumulate_grad_batches": 2}

    def command(verb, plan):
        plugins = {"mesh": {"tp": 2, "fsdp": fsdp}, "tensor_parallel": {"plan": plan}}
        return harness_cli(verb, pipeline(tmp_path, devices, model=target(Heads), plugins=plugins, trainer=trainer))

    refused = command("run", plan)
    assert refused.status == 2
    assert "net.3.bias is not split, and yet" in refused.output
    result = command("verify", plan | {"net.3": "replicated_with_grad_allreduce"})
    assert result.status == 0, result.output


def test_verify_names_the_plan_and_the_rounding_among_the_causes(tmp_path):
    plugins = {"mesh": {"tp": 2, "fsdp": 2, "param_dtype": "bf16"}, "tensor_parallel": {"plan": PLAN}}
    (stage,) = planning.read(pipeline(tmp_path, model=target(Wide), plugins=plugins), ()).stages
    first, second, *_ = verify.suspects(stage, tmp_path)
    assert "param_dtype" in first
    assert "qkv" in second


def test_tp_that_splits_nothing_is_pointed_out(tmp_path):
    path = pipeline(tmp_path, plugins={"mesh": {"tp": 2}}, trainer={"max_steps": 1})
    assert "`tp` splits no layer by itself" in harness_cli("plan", path).output
    assert "splits no layer" not in harness_cli("plan", path, "plugins.tensor_parallel=true").output
    result = harness_cli("run", path)
    assert result.status == 0, result.output
    assert result.output.count("`tp` is 2, but no layer is split") == 1


def meshes(context):
    found = {names: context.mesh(*names).mesh.tolist() for names in [("tp",), ("fsdp", "tp"), ("tp", "dp")]}
    with pytest.raises(harness.PipelineError, match="the groups world, tp form no mesh"):
        context.mesh("world", "tp")
    return found


def test_meshes_run_along_the_groups():
    found = run_ranks(meshes, 4, plugins={"mesh": {"tp": 2, "fsdp": 2}})
    assert found[3] == {("tp",): [2, 3], ("fsdp", "tp"): [[0, 1], [2, 3]], ("tp", "dp"): [[0, 2], [1, 3]]}


def test_ranks_are_numbered_by_dp_then_sp_then_tp(tmp_path):
    result = harness_cli("plan", pipeline(tmp_path, 8, plugins={"mesh": {"sp": 2, "tp": 2, "fsdp": 4}}), "--json")
    groups = json.loads(result.output)["stages"][0]["groups"]
    assert groups["tp"] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert groups["sp"] == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert groups["dp"] == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert groups["fsdp"] == [[0, 2, 4, 6], [1, 3, 5, 7]]


class FromTheHub(Language):
    def __init__(self, name: str):
        from transformers import AutoModelForCausalLM

        LightningModule.__init__(self)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, num_hidden_layers=4).train()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


@pytest.mark.skipif("HARNESS_TEST_HUB" not in os.environ, reason="downloads 270 MB; set HARNESS_TEST_HUB=1")
@pytest.mark.parametrize(("devices", "fsdp"), [(2, 1), (4, 1), (4, 2)], ids=["tp", "tp x dp", "tp x fsdp"])
def test_a_language_model_of_the_hub_agrees_with_one_process(tmp_path, devices, fsdp):
    plan = {"model.model.layers.*.mlp.[gu]*_proj": "colwise", "model.model.layers.*.mlp.down_proj": "rowwise"}
    plugins = {"mesh": {"tp": 2, "fsdp": fsdp}, "tensor_parallel": {"plan": plan}}  # its 3 key heads do not halve
    model = target(FromTheHub, name="HuggingFaceTB/SmolLM2-135M-Instruct")
    result = harness_cli("verify", pipeline(tmp_path, devices, model=model, plugins=plugins))
    assert result.status == 0, result.output
