import json
import os
import pickle
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import harness
from harness.testing import load_weights
from harness.training.checkpoints.folder import measure
from tests.models import Data, Interrupt, Net, Trace, read_trace
from tests.support import (
    Command,
    assert_same_weights,
    harness_cli,
    pipeline,
    read_metrics,
    run_ok,
    signal_family,
    steps,
    target,
    wait_until,
)

pytestmark = pytest.mark.ranks

FIXTURE = Path(__file__).parent.parent / "fixtures" / "format-1"


class Restless(Net):
    """Its loss depends on dropout and on batch statistics."""

    def __init__(self):
        super().__init__()
        self.net = Net(64, dropout=0.2).net.insert(1, torch.nn.BatchNorm1d(64))


class DiesSaving:
    """Kills the launcher once the checkpoint of a step is half written."""

    def __init__(self, step: int):
        self.step = step

    @harness.hookimpl
    def harness_save_state(self, folder, groups):
        marker = folder.parents[3] / "died-saving"
        if folder.parents[1].name.startswith(f"step-{self.step:08d}") and groups["world"].rank == 0:
            (folder / "state").write_text("half")
            if not marker.exists():
                marker.touch()
                os.kill(os.getppid(), signal.SIGKILL)
                signal.pause()


def hard_case(folder, devices, mesh, interrupts):
    """4 steps an epoch, of 2 batches each but for the last, which is short and padded."""
    dp = devices // mesh.get("sp", 1)
    plugins = {"mesh": mesh, "ema": {"decay": 0.9}}
    return pipeline(
        folder,
        devices,
        model=target(Restless),
        data=target(Data, size=13 * dp + 1, augment=True, num_workers=1),
        plugins=plugins | ({f"{__name__}.DiesSaving": {"step": 10}} if interrupts else {}),
        trainer={"max_steps": 12, "accumulate_grad_batches": 2, "callbacks": interrupts, "gradient_clip_val": 1.0},
        checkpoint={"every_n_steps": 1, "keep": 2},
    )


@pytest.mark.parametrize(("devices", "mesh"), [(3, {}), (4, {"fsdp": 2, "sp": 2})], ids=["ddp", "hybrid"])
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(tmp_path, devices, mesh):
    run_ok(hard_case(tmp_path / "straight", devices, mesh, []))
    interrupts = [
        target(Interrupt, step=2),  # mid-epoch
        target(Interrupt, step=4, hook="on_train_batch_end"),  # the epoch's last batch
        target(Interrupt, step=5),
        target(Interrupt, step=8, hook="on_validation_batch_start"),
    ]
    path = hard_case(tmp_path / "killed", devices, mesh, interrupts)
    assert [harness_cli("run", path).status for _ in range(5)] == [-signal.SIGKILL] * 5
    assert "Resuming from step 9" in run_ok(path)

    straight, killed = tmp_path / "straight/run", tmp_path / "killed/run"
    assert_same_weights(straight, killed)
    assert_same_weights(straight, killed, "ema")
    assert read_metrics(killed / "fit") == read_metrics(straight / "fit")
    assert [row["step"] for row in read_metrics(killed / "fit")] == list(range(12))
    assert sorted(path.name for path in (killed / "fit/checkpoints").iterdir()) == ["step-00000011", "step-00000012"]


@pytest.mark.parametrize(
    ("name", "to"), [("SIGTERM", "launcher"), ("SIGINT", "launcher"), ("SIGUSR1", 1), ("SIGTERM", 2), ("SIGINT", 0)]
)
def test_a_signal_finishes_the_step_saves_and_exits(tmp_path, name, to):
    interrupt = target(Interrupt, step=1, name=name, target=to)
    path = pipeline(tmp_path, 3, trainer={"max_steps": 5, "accumulate_grad_batches": 2, "callbacks": [interrupt]})
    result = harness_cli("run", path)
    assert result.status == 128 + signal.Signals[name], result.output
    assert steps(tmp_path / "run") == [2]


class Slow(Callback):
    def __init__(self, seconds: float):
        self.seconds = seconds

    def on_train_batch_start(self, trainer, *_):
        (Path(trainer.default_root_dir) / "running").touch()
        time.sleep(self.seconds)


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    command = Command("run", pipeline(tmp_path, trainer={"max_steps": 5, "callbacks": [target(Slow, seconds=600)]}))
    wait_until((tmp_path / "run/fit/running").exists)
    signal_family(command, signal.SIGINT)
    wait_until(lambda: "Ctrl-C again" in command.output)
    os.kill(command.pid, signal.SIGINT)
    assert command.wait().status == 130
    assert steps(tmp_path / "run") == []


def test_raising_the_limit_continues_as_if_it_had_been_there_all_along(tmp_path):
    trainer = {"max_steps": 9, "callbacks": [target(Trace)]}
    run_ok(pipeline(tmp_path / "a", 3, trainer=trainer))
    path = pipeline(tmp_path / "b", 3, trainer=trainer)
    for limit in (2, 4, 9):
        run_ok(path, f"trainer.max_steps={limit}")
    assert_same_weights(tmp_path / "a/run", tmp_path / "b/run")
    assert read_trace(tmp_path / "a/run/fit", 1) == read_trace(tmp_path / "b/run/fit", 1)
    assert "job is finished" in run_ok(path)


def test_epoch_hooks_fire_once_over_a_resume(tmp_path):
    callbacks = [target(Trace), *(target(Interrupt, step=step, name="SIGTERM", target=0) for step in (2, 5))]
    path = pipeline(tmp_path, trainer={"max_epochs": 2, "callbacks": callbacks})
    assert [harness_cli("run", path).status for _ in range(3)] == [143, 143, 0]
    run_ok(path, "trainer.max_epochs=3")
    hooks = [(row["epoch"], row["hook"]) for row in read_trace(tmp_path / "run/fit", 0, "hook")]
    assert hooks == [(epoch, hook) for epoch in range(3) for hook in ("start", "end")]
    assert len(read_trace(tmp_path / "run/fit", 0)) == 18


def seen(stage_folder):
    traces = [read_trace(stage_folder, int(path.stem[6:])) for path in stage_folder.glob("trace-*")]
    return sorted(index for trace in traces for row in trace if row["epoch"] == 0 for index in row["indices"])


def test_on_other_layouts_the_rest_of_the_epoch_is_seen_once(tmp_path):
    path = pipeline(tmp_path, data=target(Data, size=48), trainer={"callbacks": [target(Trace)]}, plugins={"ema": {}})
    run_ok(path, "trainer.max_steps=2", "trainer.devices=3")
    output = run_ok(path, "trainer.max_steps=3", "trainer.devices=4", "plugins.mesh.fsdp=4")
    assert "global batch changes from 6 to 8" in output
    run_ok(path, "trainer.max_steps=5", "trainer.devices=2", "plugins.mesh.fsdp=2")
    run_ok(path, "trainer.max_steps=6", "trainer.devices=2")
    run_ok(path, "trainer.max_epochs=2", "trainer.devices=1")
    assert seen(tmp_path / "run/fit") == list(range(48))
    assert steps(tmp_path / "run")[-1] == 6 + 8 + 24


@pytest.mark.compat
def test_resharding_keeps_weights_optimizer_and_average(tmp_path):
    sections = {"trainer": {"max_steps": 6}, "plugins": {"ema": {"decay": 0.5}}}
    run_ok(pipeline(tmp_path / "a", **sections))
    path = pipeline(tmp_path / "b", **sections)
    run_ok(path, "trainer.max_steps=2", "plugins.mesh.fsdp=2")
    run_ok(path, "trainer.max_steps=4", "trainer.devices=4", "plugins.mesh={sp: 2, fsdp: 4}")
    run_ok(path)
    assert_same_weights(tmp_path / "a/run", tmp_path / "b/run", atol=1e-5)
    assert_same_weights(tmp_path / "a/run", tmp_path / "b/run", "ema", atol=1e-5)


TABLES = {
    "narrow": torch.full((9, 9), 0.5, dtype=torch.bfloat16),
    "precise": torch.full((9, 9), 0.1, dtype=torch.float64),
    "counts": torch.arange(81).view(9, 9),
    "other_counts": -torch.arange(81).view(9, 9),
    "flat_counts": torch.arange(81),
}


class WithTables(Net):
    def __init__(self):
        super().__init__()
        for name, table in TABLES.items():
            self.register_buffer(name, table.clone())


@pytest.mark.compat
def test_torch_reads_tensors_that_differ_only_in_dtype_shape_or_values(tmp_path):
    run_ok(pipeline(tmp_path, 1, model=target(WithTables), trainer={"max_steps": 1}))
    dcp_to_torch_save(tmp_path / "run/fit/checkpoints/step-00000001/tensors", tmp_path / "whole.pt")
    stored = torch.load(tmp_path / "whole.pt")
    torch.testing.assert_close({name: stored[f"state_dict/{name}"] for name in TABLES}, TABLES, rtol=0, atol=0)


def test_another_batch_size_restarts_the_epoch_and_says_so(tmp_path):
    path = pipeline(tmp_path, trainer={"callbacks": [target(Trace)]})
    run_ok(path, "trainer.max_steps=2")
    for trace in (tmp_path / "run/fit").glob("trace-*"):
        trace.unlink()
    assert "batch size changed from 2 to 3" in run_ok(path, "trainer.max_epochs=1", "data.batch_size=3")
    assert seen(tmp_path / "run/fit") == list(range(24))


def test_a_changed_model_is_refused_and_fresh_deletes_nothing(tmp_path):
    path = pipeline(tmp_path, 1, trainer={"max_steps": 2})
    run_ok(path)
    refused = harness_cli("run", path, "model.width=8", "data.size=10")
    assert refused.status == 2
    for word in ("model.width", "data.size", "output_dir=", "--fresh"):
        assert word in refused.output
    run_ok(path, "model.width=8", "--fresh")
    assert load_weights(tmp_path / "run.old-1")["net.0.bias"].shape == (32,)
    assert load_weights(tmp_path / "run")["net.0.bias"].shape == (8,)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("tensors/__1_0.distcp", flip_a_bit),
        ("state.pt", Path.unlink),
        ("manifest.json", lambda path: path.write_text("{")),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, file, damage):
    path = pipeline(tmp_path, trainer={"max_steps": 4}, checkpoint={"every_n_steps": 2})
    run_ok(path)
    expected = load_weights(tmp_path / "run")
    damage(tmp_path / "run/fit/checkpoints/step-00000004" / file)
    output = run_ok(path, "trainer.max_steps=5")
    assert f"step-00000004 is damaged: {file}" in output
    assert "Resuming from step 2" in output
    torch.testing.assert_close(load_weights(tmp_path / "run/fit/checkpoints/step-00000004"), expected, rtol=0, atol=0)
    assert [row["step"] for row in read_metrics(tmp_path / "run/fit")] == list(range(5))


def test_a_full_disk_loses_no_earlier_checkpoint(tmp_path):
    path = pipeline(tmp_path, model=target(Net, width=256), trainer={"max_steps": 6}, checkpoint={"every_n_steps": 2})
    disk = tmp_path / "run/fit/checkpoints"
    disk.mkdir(parents=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2500k", "tmpfs", disk], check=False).returncode:
        pytest.skip("needs the right to mount a small file system")
    try:
        result = harness_cli("run", path)
        assert result.status == 1
        assert "cannot write the checkpoint" in result.output
        assert "step-00000002 is intact" in result.output
        subprocess.run(["mount", "-o", "remount,size=20m", disk], check=True)
        assert "Resuming from step 2" in run_ok(path)
    finally:
        subprocess.run(["umount", disk], check=True)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("file", ["state.pt", "rank-0.pt", "tensors/.metadata"])
def test_pickled_code_in_a_checkpoint_is_not_run(tmp_path, file):
    path = pipeline(tmp_path, 1, trainer={"max_steps": 2})
    run_ok(path)
    checkpoint, payload = tmp_path / "run/fit/checkpoints/step-00000002", Payload(tmp_path / "ran")
    torch.save(payload, checkpoint / file) if file.endswith(".pt") else (checkpoint / file).write_bytes(
        pickle.dumps(payload)
    )
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    manifest["files"][file] = measure(checkpoint / file)
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))
    result = harness_cli("run", path, "trainer.max_steps=3")
    assert result.status == 2, result.output
    assert not payload.path.exists()


class Stateful(Net):
    def __init__(self, foreign: bool = False):
        super().__init__()
        self.foreign = foreign

    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = Trace() if self.foreign else np.random.RandomState(1).get_state()

    def on_load_checkpoint(self, checkpoint):
        print("loaded", type(checkpoint["extra"]).__name__)


def test_numpy_state_loads_and_other_objects_need_consent(tmp_path):
    path = pipeline(tmp_path / "numpy", 1, model=target(Stateful), trainer={"max_steps": 1})
    run_ok(path)
    assert "loaded tuple" in run_ok(path, "trainer.max_steps=2")

    path = pipeline(tmp_path / "object", 1, model=target(Stateful, foreign=True), trainer={"max_steps": 1})
    assert "Resuming will be refused" in run_ok(path)
    assert "tests.models.Trace" in harness_cli("run", path, "trainer.max_steps=2").output
    assert "loaded Trace" in run_ok(path, "trainer.max_steps=2", "checkpoint.allow_pickle=true")


@pytest.mark.parametrize("fsdp", [1, 2])
def test_the_users_checkpoints_and_early_stopping_keep_their_state(tmp_path, fsdp):
    def early(folder, *more):
        callbacks = [
            target(ModelCheckpoint, monitor="val_loss"),
            target(EarlyStopping, monitor="val_loss", min_delta=100),
        ]
        trainer = {"max_epochs": 50, "callbacks": [*callbacks, *more]}
        return pipeline(
            folder, trainer=trainer, plugins={"mesh": {"fsdp": fsdp}}, checkpoint={"every_n_steps": 5, "keep": 1}
        )

    run_ok(early(tmp_path / "a"))
    path = early(tmp_path / "b", target(Interrupt, step=15, name="SIGTERM", target=1))
    assert harness_cli("run", path).status == 143
    run_ok(path)
    assert steps(tmp_path / "a/run") == steps(tmp_path / "b/run") == [24]
    run_ok(path, "trainer.max_epochs=60")
    assert steps(tmp_path / "b/run") == [24]

    (best,) = (tmp_path / "b/run").rglob("*.ckpt")
    torch.testing.assert_close(
        dict(Net.load_from_checkpoint(best).state_dict()), load_weights(tmp_path / "a/run", "best")
    )


@pytest.mark.compat
@pytest.mark.parametrize(("devices", "fsdp", "step"), [(1, 1, 12), (2, 2, 12), (1, 1, 5)])
def test_ckpt_path_takes_over_from_plain_lightning(tmp_path, devices, fsdp, step):
    model, saver = Net(), ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=step, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    Trainer(accelerator="cpu", max_epochs=2, callbacks=[saver], **quiet).fit(model, Data(shuffle=False))
    plugins = {"mesh": {"fsdp": fsdp}, "shard_padding": {"split": True}}
    sections = {"data": target(Data, shuffle=False), "trainer": {"max_epochs": 2}, "plugins": plugins}
    run_ok(pipeline(tmp_path, devices, ckpt_path=str(tmp_path / f"step={step}.ckpt"), **sections))
    torch.testing.assert_close(load_weights(tmp_path / "run"), dict(model.state_dict()), rtol=0, atol=1e-5)
    assert [row["step"] for row in read_metrics(tmp_path / "run/fit")] == list(range(step, 24))


@pytest.mark.parametrize("own", [False, True])
def test_tensorboard_shows_one_run_with_each_step_once(tmp_path, own):
    logger = target(TensorBoardLogger, save_dir=str(tmp_path / "boards")) if own else True
    trainer = {"max_steps": 8, "logger": logger, "callbacks": [target(Interrupt, step=5)]}
    path = pipeline(tmp_path, 1, trainer=trainer, checkpoint={"every_n_steps": 2})
    assert harness_cli("run", path).status == -signal.SIGKILL
    run_ok(path)
    (folder,) = {events.parent for events in tmp_path.rglob("events.*")}
    logged = [event.step for event in EventAccumulator(str(folder)).Reload().Scalars("loss_step")]
    assert logged == sorted(set(logged))
    assert logged[-4:] == [4, 5, 6, 7]


@pytest.mark.compat
def test_format_1_opens_and_continues(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    expected = json.loads((tmp_path / "expected.json").read_text())
    assert load_weights(tmp_path / "run")["net.0.bias"].tolist() == expected["bias at step 3"]
    assert "Resuming from step 3" in run_ok("job.yaml", "trainer.max_steps=8", cwd=tmp_path)
    assert load_weights(tmp_path / "run")["net.0.bias"].tolist() == pytest.approx(expected["bias at step 8"], abs=1e-5)
    average = load_weights(tmp_path / "run", "ema")["net.0.bias"].tolist()
    assert average == pytest.approx(expected["average at step 8"], abs=1e-5)


def test_a_later_format_is_refused_and_left_alone(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    manifest = tmp_path / "run/fit/checkpoints/step-00000003/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    result = harness_cli("run", "job.yaml", "trainer.max_steps=8", cwd=tmp_path)
    assert result.status == 2
    assert "upgrade lightning-harness" in result.output
    assert manifest.exists()
