"""Each format is read back by the library that it is meant for."""

import weakref

import pytest
import safetensors.torch
import torch
from lightning.pytorch import LightningModule
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, models
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import harness
from harness.commands.export import export, tensor_file
from harness.testing import load_weights
from harness.training.checkpoints import fetching
from tests.models import Data, Net
from tests.support import harness_cli, pipeline, run_ok, target

TRAINER = {"max_steps": 2, "limit_val_batches": 0, "enable_progress_bar": False}
TOKENS = torch.arange(6)[None]


@pytest.mark.compat
def test_the_file_is_the_librarys_byte_for_byte(tmp_path):
    dtypes = (torch.bool, torch.float16, torch.int64, torch.bfloat16, torch.float32, torch.uint8, torch.float64)
    state = {f"größe.{dtype}.{size}": torch.arange(size).to(dtype) for dtype in dtypes for size in (3, 0, 1)}
    state |= {"scalar": torch.tensor(2.0), "turned": torch.rand(2, 3).T, "strided": torch.rand(1, 3)[:, 1]}
    state["tied"] = state["turned"]
    file = tensor_file.write_state(state | {"extra": "no tensor"}, tmp_path)
    separate = {key: each.clone(memory_format=torch.contiguous_format) for key, each in state.items()}
    assert file.read_bytes() == safetensors.torch.save(separate)


class Deep(Net):
    def __init__(self, freeze: bool = False):
        super().__init__(width=1)
        self.rest = nn.Sequential(*(nn.Linear(512, 512) for _ in range(24))).requires_grad_(not freeze)


@pytest.mark.ranks
def test_an_export_holds_a_few_tensors_at_a_time_and_leaves_nothing_if_it_fails(tmp_path, monkeypatch):
    stages = {"first": {}, "frozen": {"model": {"freeze": True}, "weights_from": "first"}}
    run_ok(pipeline(tmp_path, 1, model=target(Deep), trainer=TRAINER, stages=stages))
    alive, held, fetch = weakref.WeakSet(), [], fetching.fetch

    def watched(*arguments):
        tensors = fetch(*arguments)
        alive.update(each.untyped_storage() for each in tensors.values())
        held.append(sum(each.nbytes() for each in alive))
        return tensors

    for stage in stages:
        with monkeypatch.context() as patch:
            patch.setattr(fetching, "fetch", watched)
            file = export(tmp_path / "run", tmp_path / stage, stage, "last", ())
        assert 0 < max(held) < file.stat().st_size / 5
        assert file.read_bytes() == safetensors.torch.save(load_weights(tmp_path / "run" / stage))

    (data,) = tmp_path.glob("run/first/checkpoints/*/tensors/*.distcp")
    data.write_bytes(data.read_bytes()[: 2**24])
    with pytest.raises(harness.PipelineError, match="is damaged"):
        export(tmp_path / "run", tmp_path / "broken", "first", "last", ())
    assert not list(tmp_path.glob("broken/*"))


class Remembering(Net):
    """Takes its hyperparameters as one argument, whose name a checkpoint has to hold."""

    def __init__(self, config: dict):
        super().__init__(config["width"])
        self.hparams.clear()
        self.save_hyperparameters(config)
        self.net[1].requires_grad_(False)
        self.seen = None

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = torch.full((100,), self.global_step)

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint["seen"]


@pytest.mark.ranks
@pytest.mark.compat
def test_a_ckpt_has_the_hyperparameters_the_frozen_weights_and_the_modules_own_entries(tmp_path):
    plugins = {"mesh": {"fsdp": 2}, "ema": {}}
    run_ok(
        pipeline(
            tmp_path, model=target(Remembering, config={"width": 12, "lr": 0.01}), trainer=TRAINER, plugins=plugins
        )
    )
    for out in ("out.ckpt", "out.safetensors"):
        assert harness_cli("export", "run", out, "--weights", "ema", cwd=tmp_path).status == 0
    model = Remembering.load_from_checkpoint(tmp_path / "out.ckpt")
    assert (model.hparams.width, model.seen.tolist()) == (12, [2] * 100)
    expected = safetensors.torch.load_file(tmp_path / "out.safetensors")
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


def test_a_scripts_run_exports_a_ckpt_but_no_submodule(tmp_path, said):
    model = Net(width=12)
    trainer = harness.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        pipeline={"output_dir": tmp_path / "run"},
        **TRAINER,
    )
    trainer.fit(model, Data())
    file = export(tmp_path / "run", tmp_path / "out.ckpt", None, "last", ())
    assert "pass the module's arguments" in said[-1]
    torch.testing.assert_close(Net.load_from_checkpoint(file, width=12).state_dict(), model.state_dict())
    with pytest.raises(harness.PipelineError, match="only its script can build"):
        export(tmp_path / "run", tmp_path / "out", None, "last", (), "net")


@pytest.mark.ranks
@pytest.mark.parametrize("submodule", [None, "net"])
def test_the_name_of_another_format_is_refused_and_not_made_a_folder(tmp_path, submodule):
    run_ok(pipeline(tmp_path, 1, trainer={"max_steps": 1}))
    with pytest.raises(harness.PipelineError, match=r"writes no \.pt files; name a \.safetensors"):
        export(tmp_path / "run", tmp_path / "x.pt", None, "last", (), submodule)
    assert not (tmp_path / "x.pt").exists()
    assert export(tmp_path / "run", tmp_path / "v1.5", None, "last", (), submodule).parent == tmp_path / "v1.5"


class Language(LightningModule):
    def __init__(self, base: str, lora: bool = False):
        super().__init__()
        self.lm = GPT2LMHeadModel.from_pretrained(base)
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a")))
        if lora:
            self.lm = get_peft_model(self.lm, LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
        else:
            blocks = self.lm.transformer.h
            blocks[0] = torch.compile(blocks[0], backend="eager")

    def training_step(self, batch, batch_idx):
        with torch.compiler.set_stance("force_eager"):  # The wrapper matters here, and its graph does not.
            return self.lm(TOKENS, labels=TOKENS).loss

    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], 0.05)

    def on_train_end(self):
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            torch.save(self.lm.eval()(TOKENS).logits, f"{self.trainer.default_root_dir}/logits.pt")


@pytest.mark.ranks
@pytest.mark.compat
@pytest.mark.parametrize("lora", [False, True], ids=["transformers", "peft"])
def test_from_pretrained_gives_the_trained_models_logits(tmp_path, lora):
    base = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_positions=8, n_embd=8, n_layer=1, n_head=2)).eval()
    base.save_pretrained(tmp_path / "base")
    run_ok(pipeline(tmp_path, 1, model=target(Language, base=str(tmp_path / "base"), lora=lora), trainer=TRAINER))
    result = harness_cli("export", "run", "out", "--submodule", "lm", cwd=tmp_path)
    assert result.status == 0, result.output
    trained, out = torch.load(tmp_path / "run/fit/logits.pt"), tmp_path / "out"
    assert not torch.allclose(base(TOKENS).logits, trained, atol=1e-3)
    loaded = PeftModel.from_pretrained(base, out) if lora else AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(loaded(TOKENS).logits, trained)
    assert AutoTokenizer.from_pretrained(out).convert_tokens_to_ids("b") == 1

    for name, submodule, words in (("new", "model", "use one of lm"), ("new.ckpt", "lm", "leave out --submodule")):
        with pytest.raises(harness.PipelineError, match=words):
            export(tmp_path / "run", tmp_path / name, None, "last", (), submodule)
