"""`harness_transform_model`. The reference is a module that makes the same change in its constructor."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import harness
from harness.testing import load_weights
from tests.models import Block, Interrupt, Net
from tests.support import assert_same_weights, harness_cli, pipeline, run_ok, target

pytestmark = pytest.mark.ranks


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.scale = base, nn.Parameter(torch.full((base.out_features,), 0.5))

    def forward(self, x):
        return self.base(x) * self.scale


def adapt(module):
    for block in module.modules():
        if isinstance(block, Block):
            block.layers[0] = Adapted(block.layers[0])


class BornAdapted(Net):
    def __init__(self):
        super().__init__()
        adapt(self)


class Adapters:
    @harness.hookimpl
    def harness_transform_model(self, module):
        adapt(module)


class Replaces:
    @harness.hookimpl
    def harness_transform_model(self, module):
        return BornAdapted()


class ShardsSome:
    @harness.hookimpl
    def harness_transform_model(self, module, context):
        fully_shard(module.net[1], mesh=init_device_mesh("cpu", (context.groups["dp"].size,)))


@pytest.mark.quick
@pytest.mark.parametrize("fsdp", [1, 2])
def test_new_parameters_are_trained_resumed_and_exported(tmp_path, fsdp):
    mesh, trainer = {"mesh": {"fsdp": fsdp}}, {"max_steps": 4, "limit_val_batches": 0}
    run_ok(pipeline(tmp_path / "born", model=target(BornAdapted), plugins=mesh, trainer=trainer))
    stop = target(Interrupt, step=2, name="SIGTERM")
    job = pipeline(tmp_path, plugins={**mesh, f"{__name__}.Adapters": None}, trainer={**trainer, "callbacks": [stop]})
    assert harness_cli("run", job).status == 143
    run_ok(job)
    assert_same_weights(tmp_path / "run", tmp_path / "born/run")

    exported = harness_cli("export", tmp_path / "run", tmp_path / "out.safetensors")
    assert exported.status == 0, exported.output
    weights = load_file(tmp_path / "out.safetensors")
    torch.testing.assert_close(weights, load_weights(tmp_path / "born/run"), rtol=0, atol=0)
    assert (weights["net.1.layers.0.scale"] != 0.5).all()


def test_a_change_that_would_not_take_effect_is_refused(tmp_path):
    result = harness_cli("run", pipeline(tmp_path, plugins={f"{__name__}.Replaces": None}, trainer={"max_steps": 1}))
    assert result.status == 2
    assert "must change the module in place" in result.output


def test_what_a_plugin_leaves_unsharded_is_averaged(tmp_path):
    for name, plugins in {"a": {}, "b": {f"{__name__}.ShardsSome": None}}.items():
        run_ok(pipeline(tmp_path / name, plugins=plugins, trainer={"max_steps": 4}))
    assert_same_weights(tmp_path / "a/run", tmp_path / "b/run", atol=1e-6)


class RandomHead:
    may_change_on_resume = ("note",)

    def __init__(self, width: int = 1, note: str = ""):
        self.width = width

    @harness.hookimpl
    def harness_transform_model(self, module):
        module.net.append(nn.Linear(1, self.width).requires_grad_(False))


def test_a_frozen_random_layer_is_exported_as_it_was_trained_and_defines_the_model(tmp_path):
    name = f"{__name__}.RandomHead"
    job = pipeline(tmp_path, 1, plugins={name: None}, trainer={"max_steps": 1})
    run_ok(job)
    run_ok(job, "output_dir=" + str(tmp_path / "whole"), "checkpoint.save_frozen=true")
    assert harness_cli("export", tmp_path / "run", tmp_path / "out.safetensors").status == 0
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), load_weights(tmp_path / "whole"))
    without = harness_cli("export", tmp_path / "run", tmp_path / "other", f"plugins.{name}=false")
    assert "changed the model, and is not in the run's pipeline" in without.output

    for change in (f"plugins.{name}=false", f"plugins.{name}.width=2"):
        refused = harness_cli("run", job, "trainer.max_steps=2", change)
        assert refused.status == 2
        assert f"this changed since:\n  plugins.{name}." in refused.output
    run_ok(job, "trainer.max_steps=2", f"plugins.{name}.note=later")
