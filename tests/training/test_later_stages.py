"""A stage that evaluates gets what Lightning's `ckpt_path` would give it, however the module was compiled."""

import pytest
import safetensors.torch
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint

from harness.testing import load_weights
from harness.training.checkpoints.folder import listed
from tests.models import Data, Net
from tests.support import harness_cli, pipeline, read_metrics, run_ok, target

pytestmark = pytest.mark.ranks


class Calibrated(Net):
    """Keeps a tensor beside its weights, and leaves a layer out of its checkpoints."""

    offset = torch.zeros(100)

    def on_train_start(self):
        self.offset = torch.ones(100)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["offset"], checkpoint["bias"] = self.offset, checkpoint["state_dict"].pop("net.3.bias")

    def on_load_checkpoint(self, checkpoint):
        self.offset, checkpoint["state_dict"]["net.3.bias"] = checkpoint["offset"], checkpoint["bias"]

    def test_step(self, batch):
        counted = next(each for each in self.trainer.callbacks if isinstance(each, Counting))
        self.log_dict({"offset": self.offset.sum(), "scale": self.trainer.datamodule.scale, "steps": counted.steps})
        self.log("error", self.errors(batch).mean())


class Scaled(Data):
    scale = 0.0

    def setup(self, stage):
        self.scale = 7.0 if stage == "fit" else self.scale

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]


class Counting(Callback):
    steps = 0.0

    def on_train_batch_end(self, *_):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


@pytest.mark.parametrize("devices", [1, 2])
def test_the_module_the_data_and_the_callbacks_get_their_state(tmp_path, devices):
    stages = {"fit": {}} | {pick: {"action": "test", "weights_from": f"fit:{pick}"} for pick in ("last", "best")}
    trainer = {"max_epochs": 1, "callbacks": [target(Counting), target(ModelCheckpoint, monitor="val_loss")]}
    sections = {"model": target(Calibrated), "data": target(Scaled), "plugins": {"mesh": {"fsdp": devices}}}
    run_ok(pipeline(tmp_path, devices, trainer=trainer, stages=stages, **sections))
    error = read_metrics(tmp_path / "run/fit")[-1]["val_loss"]
    for pick in ("last", "best"):
        (row,) = read_metrics(tmp_path / "run" / pick)
        assert [row[name] for name in ("offset", "scale", "steps", "error")] == pytest.approx(
            [100, 7, 12 / devices, error]
        )


class Compiling(Net):
    def __init__(self, when: str):
        super().__init__()
        self.when = when
        self.net[0].requires_grad_(False)

    def setup(self, stage):
        if stage == self.when:
            self.net = torch.compile(self.net, backend="eager")


def compiled():
    return torch.compile(Net(), backend="eager")


@pytest.mark.parametrize("when", ["fit", "validate"])
def test_keys_fit_whichever_stage_compiles_and_show_no_wrapper(tmp_path, when):
    stages = {"fit": {}, "validate": {"weights_from": "fit"}, "ema": {"action": "validate", "weights_from": "fit:ema"}}
    path = pipeline(tmp_path, 1, model=target(Compiling, when=when), stages=stages, plugins={"ema": {"decay": 0.5}})
    for limit in (3, 12):
        run_ok(path, f"trainer.max_steps={limit}")
    trained, last, averaged = (read_metrics(tmp_path / "run" / name)[-1]["val_loss"] for name in stages)
    assert trained == last != averaged
    assert harness_cli("export", tmp_path / "run", tmp_path / "out.safetensors").status == 0
    assert safetensors.torch.load_file(tmp_path / "out.safetensors").keys() == Net().state_dict().keys()
    stored = torch.load(listed(tmp_path / "run/fit")[-1] / "state.pt")
    assert {*stored["state_dict"], *stored["harness"]["frozen"]} == Net().state_dict().keys()
    assert stored["callbacks"]["ema"]["weights"].keys() == stored["state_dict"].keys()


def test_a_compiled_module_trains_as_the_plain_one(tmp_path):
    for name, model in {"plain": target(Net), "compiled": target(compiled)}.items():
        run_ok(pipeline(tmp_path / name, 1, model=model, trainer={"max_steps": 3}))
    torch.testing.assert_close(load_weights(tmp_path / "compiled/run"), load_weights(tmp_path / "plain/run"))


class Searching(Net):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


def test_a_search_that_diverges_on_trial_is_neither_saved_nor_stopped(tmp_path):
    finder = target(LearningRateFinder, early_stop_threshold=None, num_training_steps=30, max_lr=1e9, update_attr=False)
    run_ok(pipeline(tmp_path, 1, model=target(Searching), trainer={"max_steps": 5, "callbacks": [finder]}))
    assert [path.name for path in listed(tmp_path / "run/fit")] == ["step-00000005"]
