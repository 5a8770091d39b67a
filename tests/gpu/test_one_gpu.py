"""What a single GPU can show: exact resume, and two ranks that share it through gloo.

`--rehearse` runs these on the CPU.
"""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from harness.testing import run_ranks
from harness_plugins.video import VideoData, VideoDiffusion
from tests.launch.faults import Faulty, line
from tests.models import Data, Interrupt, Net
from tests.plugins.video import tiny
from tests.support import assert_same_weights, harness_cli, pipeline, read_metrics, run_ok, target

pytestmark = [pytest.mark.ranks, pytest.mark.gpu]

FORKED = """
from pathlib import Path

import diffusers.models.transformers.transformer_wan  # starts the driver, where there is one
import psutil

from tests.models import Net


class Forked(Net):
    def on_train_end(self):
        how = "spawned" if "--multiprocessing-fork" in psutil.Process().cmdline() else "forked"
        Path(__file__).with_name("found").write_text(f"{self.device.type}, {how}")
"""


def on(device, ranks):
    return {"accelerator": device, "devices": [0] * ranks if device == "cuda" else ranks}


def test_the_command_forks_its_ranks_and_they_can_use_the_device(tmp_path, device):
    """It starts afresh, since pytest's process has started the driver, and so may only spawn."""
    (tmp_path / "project.py").write_text(FORKED)
    job = pipeline(tmp_path, model={"_target_": "project.Forked"}, trainer=on(device, 2) | {"max_steps": 3})
    command = [sys.executable, "-m", "harness", "run", job]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "found").read_text() == f"{device}, forked"


@pytest.mark.parametrize(("ranks", "mesh"), [(1, {}), (2, {"fsdp": 2})], ids=["one rank", "fsdp 2"])
def test_a_killed_run_ends_with_the_same_bits(tmp_path, device, ranks, mesh):
    def job(folder, *callbacks):
        return pipeline(
            folder,
            model=target(Net, dropout=0.2),
            data=target(Data, augment=True, num_workers=1),
            plugins={"mesh": mesh, "ema": {"decay": 0.9}},
            trainer=on(device, ranks) | {"max_steps": 14, "callbacks": list(callbacks)},
            checkpoint={"every_n_steps": 2},
        )

    run_ok(job(tmp_path / "straight"))
    killed = job(tmp_path / "killed", target(Interrupt, step=9))
    assert harness_cli("run", killed).status == -signal.SIGKILL
    assert "Resuming from step" in run_ok(killed)
    for pick in ("last", "ema"):
        assert_same_weights(tmp_path / "straight/run", tmp_path / "killed/run", pick)
    assert read_metrics(tmp_path / "killed/run/fit") == read_metrics(tmp_path / "straight/run/fit")


@pytest.mark.parametrize("mesh", [{}, {"fsdp": 2}], ids=["ddp", "fsdp 2"])
def test_two_ranks_agree_with_one_process(tmp_path, device, mesh):
    result = harness_cli("verify", pipeline(tmp_path, plugins={"mesh": mesh}, trainer=on(device, 2)))
    assert "agrees with one process to 1e-05" in result.output


def test_sequence_parallel_video_training_agrees_with_one_process(tmp_path, device):
    (tmp_path / "clips").mkdir()
    clips = tiny.save_clips(tmp_path / "clips", [16, 13])
    path = pipeline(
        tmp_path,
        model=target(VideoDiffusion, pretrained=str(tiny.save_wan(tmp_path / "wan", "2.1")), block_frames=2),
        data=target(VideoData, root=str(clips), frames=13, height=32, width=16),
        plugins={"mesh": {"sp": 2}, "gather_buffer": {"buckets": 2, "capacity": 8}, "video": {}},
        trainer=on(device, 2),
    )
    assert "agrees with one process to 1e-05" in harness_cli("verify", path, "--steps", 2).output


def test_a_rank_that_stalls_in_its_backward_pass_is_located(tmp_path, device):
    """On a GPU, that pass runs in a thread of autograd's."""
    model = target(Faulty, fault="backward")
    result = harness_cli("run", pipeline(tmp_path, model=model, trainer=on(device, 2), guard={"timeout": 10}))
    assert "rank 1 kept the others waiting" in result.output
    assert line("backward") in result.output


def test_the_flight_recorder_is_read(device):
    def work(context):
        from harness.compat import recorder

        torch.distributed.all_reduce(total := torch.ones(1, device=device))
        total.item()
        (entry,) = [dump["entries"][-1] for dump in recorder.dump().values()]
        return entry["profiling_name"], entry["time_discovered_started_ns"] is not None

    ((name, timed),) = run_ranks(work, 1, accelerator=device)
    assert name == ("nccl:all_reduce" if device == "cuda" else "gloo:all_reduce")
    assert timed or device == "cpu"
