"""`mesh.param_dtype`, `reshard` and `offload`."""

import gc
import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from torch.profiler import profile

from harness.testing import load_weights
from tests.models import Block, Net
from tests.support import assert_same_weights, pipeline, run_ok, target

pytestmark = pytest.mark.ranks


class Counting(Callback):
    """Counts the collectives of the second optimizer step, as torch's profiler sees them."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 3:
            self._profile = profile().__enter__()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 5:
            self._profile.__exit__(None, None, None)
            names = [each.name for each in vars(self).pop("_profile").events() if each.name.startswith("c10d::")]
            counts = {kind: sum(kind in name for name in names) for kind in ("allgather", "reduce_scatter")}
            Path(trainer.default_root_dir, f"counts-{trainer.global_rank}").write_text(json.dumps(counts))


def run(folder, mesh, model=Net, **trainer):
    trainer = {"max_steps": 2, "accumulate_grad_batches": 3, "gradient_clip_val": 0.5} | trainer
    plugins = {"mesh": {"fsdp": 2, "wrap": ["Block"]} | mesh, "ema": {}}
    run_ok(pipeline(folder, model=target(model), plugins=plugins, trainer=trainer))
    return folder / "run"


@pytest.mark.compat
def test_without_resharding_only_the_last_batch_of_a_step_is_reduced(tmp_path):
    runs = [run(tmp_path / str(on), {"reshard": on}, callbacks=[target(Counting)]) for on in (True, False)]
    assert_same_weights(*runs, atol=1e-6)
    thrifty, quick = (json.loads((each / "fit/counts-0").read_text()) for each in runs)
    assert thrifty["reduce_scatter"] == 3 * quick["reduce_scatter"] > 0
    assert quick["allgather"] < thrifty["allgather"]


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_offloading_changes_no_result(tmp_path, accelerator):
    devices = [0, 0] if accelerator == "cuda" else 2
    runs = [run(tmp_path / str(on), {"offload": on}, accelerator=accelerator, devices=devices) for on in (True, False)]
    assert_same_weights(*runs, atol=1e-5)
    assert_same_weights(*runs, "ema", atol=1e-5)


class Checked(Net):
    def setup(self, stage):
        def check(block, inputs):
            assert block.layers[0].weight.dtype == self.net[0].weight.dtype == torch.bfloat16
            assert inputs[0].dtype == torch.float32

        self.net[0].register_forward_hook(lambda _, __, output: output.float())
        self.net[1].register_forward_pre_hook(check)

    def on_before_optimizer_step(self, optimizer):
        assert {each.dtype for each in self.parameters()} == {each.grad.dtype for each in self.parameters()}
        assert self.net[0].weight.dtype == torch.float32


class Autocast(Net):
    def setup(self, stage):
        self.net[0].register_forward_hook(lambda _, __, output: output.float())


@pytest.mark.compat
@pytest.mark.parametrize("reshard", [True, False])
def test_gathering_in_bf16_gives_what_autocast_does_and_keeps_master_weights(tmp_path, reshard):
    ours = run(tmp_path / "a", {"param_dtype": "bfloat16", "reshard": reshard}, Checked, precision="bf16-mixed")
    assert_same_weights(ours, run(tmp_path / "b", {}, Autocast, precision="bf16-mixed"), atol=1e-5)
    assert all((each != each.bfloat16()).any() for each in load_weights(ours).values())


class Stacked(Net):
    """Its blocks lie in a list, with nothing around them that has weights."""

    def __init__(self, automatic: bool):
        super().__init__()
        self.net, self.automatic_optimization = torch.nn.ModuleList(Block(4, 0) for _ in range(8)), automatic

    def training_step(self, batch):
        def count():
            sizes = [each.untyped_storage().nbytes() for each in gc.get_objects() if type(each) is torch.Tensor]
            return sizes.count(4 * 20)

        whole_gradients, x = [], batch["x"].requires_grad_()
        gc.collect()
        before = count()
        x.register_hook(lambda _: whole_gradients.append(count() - before))
        for block in self.net:
            x = block(x)
        self.check = lambda: whole_gradients[0] < 6  # of 8; gloo's threads may not yet have let go of the last few
        return x.sum() if self.automatic_optimization else self.manual_backward(x.sum())

    def on_train_batch_end(self, *_):
        assert vars(self).pop("check")()


@pytest.mark.parametrize("automatic", [True, False])
def test_the_backward_pass_does_not_keep_each_blocks_whole_gradient(tmp_path, automatic):
    plugins, trainer = (
        {"mesh": {"fsdp": 2, "wrap": ["Block"]}},
        {"max_epochs": 1, "limit_train_batches": 1, "limit_val_batches": 0},
    )
    run_ok(pipeline(tmp_path, model=target(Stacked, automatic=automatic), plugins=plugins, trainer=trainer))
