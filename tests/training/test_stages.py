"""Stages, the weights that pass between them, and frozen submodules."""

import copy

import pytest
import safetensors.torch
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from harness.testing import load_weights
from tests.models import Data, Net, Trace
from tests.support import assert_same_weights, harness_cli, pipeline, read_metrics, run_ok, target

pytestmark = pytest.mark.ranks


def val_loss(stage_folder):
    return read_metrics(stage_folder)[-1]["val_loss"]


def test_stages_pass_on_weights_and_rerun_when_their_source_continues(tmp_path):
    stages = {
        "train": {"trainer": {"max_epochs": 1, "callbacks": [target(ModelCheckpoint, monitor="val_loss", mode="max")]}},
        "last": {"action": "validate", "weights_from": "train"},
        "best": {"action": "validate", "weights_from": "train:best"},
        "alone": {"action": "validate"},
    }
    path, run = pipeline(tmp_path, stages=stages), tmp_path / "run"
    run_ok(path)
    first = val_loss(run / "train")
    assert val_loss(run / "last") == val_loss(run / "best") == first != val_loss(run / "alone")

    assert "Stage alone is finished" in run_ok(path, "stages.train.trainer.max_epochs=3")
    losses = [row["val_loss"] for row in read_metrics(run / "train") if "val_loss" in row]
    assert (val_loss(run / "last"), val_loss(run / "best")) == (losses[-1], max(losses))
    assert val_loss(run / "last.old-1") == first != losses[-1]
    assert "nothing is left to do" in run_ok(path, "stages.train.trainer.max_epochs=3")


class Pickled(Net):
    def __init__(self):
        super().__init__()
        self.hparams["object"] = Trace()


@pytest.mark.parametrize("kind", ["run", "ckpt", "safetensors", "submodule"])
def test_weights_come_from_runs_and_files(tmp_path, kind):
    run_ok(pipeline(tmp_path / "a", 1, trainer={"max_epochs": 1}))
    model = Pickled()
    model.load_state_dict(load_weights(tmp_path / "a/run"))
    source = str(tmp_path / {"run": "a/run", "ckpt": "a.ckpt"}.get(kind, "a.safetensors"))
    if kind == "ckpt":
        trainer = Trainer(accelerator="cpu", logger=False)
        trainer.strategy.connect(model)
        trainer.save_checkpoint(source)
    elif kind != "run":
        safetensors.torch.save_file((model.net if kind == "submodule" else model).state_dict(), source)
    stages = {"validate": {"weights_from": {"net": source} if kind == "submodule" else source}}
    run_ok(pipeline(tmp_path / "b", stages=stages, plugins={"mesh": {"fsdp": 2}}))
    assert val_loss(tmp_path / "b/run/validate") == pytest.approx(val_loss(tmp_path / "a/run/fit"))


def test_weights_that_do_not_fit_are_refused_by_key(tmp_path):
    state = Net(width=8).state_dict()
    state["extra"] = state.pop("net.3.bias")
    safetensors.torch.save_file(state, tmp_path / "w.safetensors")
    result = harness_cli("run", pipeline(tmp_path, 1, weights_from=str(tmp_path / "w.safetensors")))
    assert result.status == 2
    for words in ("job.yaml:", "it lacks net.3.bias", "the model lacks extra", "net.0.weight ([8, 4], here [32, 4])"):
        assert words in result.output
    assert "does not exist" in harness_cli("run", tmp_path / "job.yaml", "weights_from=nowhere.ckpt").output


class Student(Net):
    """`base` is frozen and stays as it is; `teacher` is frozen and follows `net`."""

    def __init__(self, shift: float = 0.0):
        super().__init__()
        self.base = nn.Linear(4, 4).requires_grad_(False)
        self.base.weight += shift
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def errors(self, batch):
        x = self.base(batch["x"])
        return (self.net(x) - 0.5 * self.teacher(x)).squeeze(1).sub(batch["y"]).square()

    def on_train_batch_end(self, *_):
        self.teacher[3].bias.data += 0.1


@pytest.mark.parametrize("mesh", [{}, {"fsdp": 2, "wrap": ["Linear"]}], ids=str)
def test_frozen_modules_are_not_saved_unless_they_change(tmp_path, mesh):
    safetensors.torch.save_file(nn.Linear(4, 4).state_dict(), tmp_path / "base.safetensors")
    stages = {
        "train": {"weights_from": {"base": str(tmp_path / "base.safetensors")}, "trainer": {"max_steps": 6}},
        "validate": {"weights_from": "train"},
    }
    sections = {"model": target(Student), "stages": stages, "plugins": {"mesh": mesh}}
    run_ok(pipeline(tmp_path / "a", **sections), "checkpoint.save_frozen=true")
    path = pipeline(tmp_path / "b", **sections)
    run_ok(path, "stages.train.trainer.max_steps=2")
    run_ok(path)
    assert val_loss(tmp_path / "b/run/validate") == val_loss(tmp_path / "a/run/train")

    assert harness_cli("export", tmp_path / "b/run", tmp_path / "out").status == 0
    exported = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(exported, load_weights(tmp_path / "a/run"), rtol=0, atol=0)
    index = (tmp_path / "b/run/train/checkpoints/step-00000006/tensors/.metadata").read_bytes()
    assert b"teacher.3.bias" in index
    assert b"teacher.3.weight" not in index
    assert b"base.weight" not in index


def test_other_values_for_what_was_left_out_are_refused(tmp_path):
    stages = {"train": {"trainer": {"max_steps": 1}}, "validate": {"weights_from": "train", "model": {"shift": 1.0}}}
    result = harness_cli("run", pipeline(tmp_path, 1, model=target(Student), stages=stages))
    assert result.status == 2
    assert "leaves out the frozen base.weight" in result.output


def test_the_average_follows_optimizer_steps_and_can_be_evaluated(tmp_path):
    stages = {"train": {"trainer": {"max_epochs": 1}}, "validate": {"weights_from": "train:ema"}}
    sections = {"stages": stages, "trainer": {"accumulate_grad_batches": 2}, "checkpoint": {"every_n_steps": 1}}
    plugins = {"ema": {"decay": 0.75, "start_step": 1, "evaluate": True}, "mesh": {"fsdp": 2}}
    run_ok(pipeline(tmp_path / "a", plugins=plugins, **sections))
    run = tmp_path / "a/run"
    first, second, third = (load_weights(each) for each in sorted((run / "train/checkpoints").iterdir()))
    expected = {key: 0.75 * (0.75 * first[key] + 0.25 * second[key]) + 0.25 * third[key] for key in first}
    torch.testing.assert_close(load_weights(run, "ema"), expected)
    assert val_loss(run / "train") == pytest.approx(val_loss(run / "validate"))

    run_ok(pipeline(tmp_path / "b", plugins=plugins, **sections), "plugins.ema.evaluate=false")
    assert_same_weights(run, tmp_path / "b/run")
    assert val_loss(tmp_path / "b/run/train") != pytest.approx(val_loss(run / "train"))


def test_a_folder_of_the_users_is_not_written_over(tmp_path):
    (tmp_path / "pipeline.yaml").write_text("mine")
    result = harness_cli("run", pipeline(tmp_path, data=target(Data)), f"output_dir={tmp_path}", "--fresh")
    assert result.status == 2
    assert (tmp_path / "pipeline.yaml").read_text() == "mine"


def test_a_fast_dev_run_leaves_the_real_run_alone(tmp_path):
    path = pipeline(tmp_path, 1, trainer={"max_steps": 3})
    run_ok(path, "trainer.fast_dev_run=true")
    assert "Resuming" not in run_ok(path)
    assert "Stage fit (fit)" in run_ok(path, "trainer.fast_dev_run=true")
    assert len(read_metrics(tmp_path / "run/fit")) == 3
