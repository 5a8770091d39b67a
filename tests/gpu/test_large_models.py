"""Loading into shards, tensor parallelism, compilation and the estimate, on one GPU. `--rehearse` uses the CPU."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from tests.cli import measured
from tests.gpu.test_one_gpu import on
from tests.models import Data
from tests.plugins.test_compile import TRAINER, Recomputing
from tests.plugins.test_tensor_parallel import PLAN, Wide
from tests.support import assert_same_weights, harness_cli, pipeline, run_ok, target
from tests.training.test_meta import SHARDED, Untied

pytestmark = [pytest.mark.ranks, pytest.mark.gpu]


def test_a_module_on_meta_trains_as_it_does_on_the_cpu(tmp_path, device):
    for name, hardware, plugins in (("cpu", on("cpu", 1), {}), ("sharded", on(device, 2), SHARDED)):
        data = target(Data, batch_size=4 if name == "cpu" else 2)
        trainer = hardware | {"max_steps": 4}
        run_ok(pipeline(tmp_path / name, model=target(Untied), data=data, plugins=plugins, trainer=trainer))
    assert_same_weights(tmp_path / "sharded/run", tmp_path / "cpu/run", atol=1e-4)


def test_split_layers_agree_with_one_process(tmp_path, device):
    plugins = {"mesh": {"tp": 2}, "tensor_parallel": {"plan": PLAN}}
    trainer = on(device, 2) | {"gradient_clip_val": 0.5}
    result = harness_cli("verify", pipeline(tmp_path, model=target(Wide), plugins=plugins, trainer=trainer))
    assert "agrees with one process to 1e-05" in result.output


def test_compiled_sharded_blocks_train_as_eager_ones_do(tmp_path, device):
    for name, ranks, plugins in (("eager", 1, {}), ("compiled", 2, SHARDED | {"compile": {}})):
        sections = {"model": target(Recomputing), "data": target(Data, batch_size=4 // ranks), "plugins": plugins}
        output = run_ok(pipeline(tmp_path / name, trainer=TRAINER | on(device, ranks), **sections))
        assert f"graphs: {ranks - 1}" in output
    assert_same_weights(tmp_path / "compiled/run", tmp_path / "eager/run", atol=1e-4)


class Peak(Callback):
    def on_train_end(self, trainer, module):
        Path(trainer.default_root_dir, "peak").write_text(str(torch.cuda.max_memory_allocated()))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_estimate_is_near_the_allocators_peak(tmp_path, precision):
    sections = {"data": target(measured.Sequences, batch_size=1024, size=4096)}
    trainer = on("cuda", 1) | {"precision": precision, "callbacks": [target(Peak)]}
    run_ok(measured.job(tmp_path / "real", 1, {}, trainer=trainer, **sections))
    real = int((tmp_path / "real/run/fit/peak").read_text())
    dry = measured.job(tmp_path / "dry", 1, {}, trainer=trainer | {"callbacks": []}, **sections)
    estimate = measured.estimated(dry)["fit"]["device_bytes"]
    print(f"In {precision}, the estimate is {estimate / real:.3f} of the allocator's {real / 2**30:.2f} GiB.")
    assert estimate == pytest.approx(real, rel=0.15)
