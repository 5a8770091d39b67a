"""How `harness run` starts ranks once the pipeline's imports have started the CUDA driver, as on GPUs."""

import json
import os
import resource
import signal

import psutil
import pytest

from harness.compat import cuda
from tests.launch.test_guard import alive
from tests.support import Command, assert_same_weights, harness_cli, pipeline, run_ok, wait_until

pytestmark = pytest.mark.ranks

PROJECT = """
import json, os, resource, signal, time
from pathlib import Path

import harness
from harness.compat import cuda
from tests.models import Net

FOUND = {"imported_by": os.getpid(), "driver": getattr(cuda, "stand_in", False), "fork": hasattr(harness, "marked")}
cuda.stand_in, cuda.driver_is_started = True, lambda: True


class Reporting(Net):
    def __init__(self, fate: str = ""):
        super().__init__()
        self.fate = fate

    def on_train_batch_end(self, *_):
        folder = Path(__file__).parent
        if self.global_step != 2 or self.global_rank != 1 or (folder / "found").exists():
            return
        facts = {"pid": os.getpid(), "files": resource.getrlimit(resource.RLIMIT_NOFILE)[0]}
        facts["folder"] = os.environ["HARNESS_RUN_FOLDER"]
        (folder / "finding").write_text(json.dumps(FOUND | facts))
        (folder / "finding").rename(folder / "found")
        if self.fate == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        while self.fate == "waits" and not (folder / "go").exists():
            time.sleep(0.02)
"""


@pytest.fixture(autouse=True)
def marked(monkeypatch):
    """A fork of the command has this mark, and a spawned process does not."""
    if cuda.driver_is_started():
        pytest.skip("this process has started the driver, so it can have no fork server")
    monkeypatch.setattr("harness.marked", True, raising=False)


@pytest.fixture(autouse=True)
def released(tmp_path):
    """A test that fails leaves no rank waiting."""
    yield
    (tmp_path / "go").touch()


def job(folder, fate="", more="", **sections):
    path = pipeline(folder, model={"_target_": "project.Reporting", "fate": fate}, trainer={"max_steps": 5}, **sections)
    (folder / "project.py").write_text(PROJECT + more)
    return path


def found(folder):
    wait_until((folder / "found").exists)
    return json.loads((folder / "found").read_text())


@pytest.mark.compat
def test_ranks_are_forked_from_before_the_driver_started_and_train_like_any_others(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, hard - 1), hard))
    try:
        run_ok(job(tmp_path))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    rank = found(tmp_path)
    assert rank.pop("imported_by") == rank.pop("pid")
    assert rank == {"driver": False, "fork": True, "files": hard, "folder": str(tmp_path / "run")}
    run_ok(pipeline(tmp_path / "forked", trainer={"max_steps": 5}))
    assert_same_weights(tmp_path / "run/fit", tmp_path / "forked/run/fit")


def test_a_module_that_changes_the_environment_gets_spawned_ranks(tmp_path):
    run_ok(job(tmp_path, more="os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'expandable_segments:True'"))
    assert not found(tmp_path)["fork"]


@pytest.mark.parametrize("where", ["launcher", "fork"])
def test_ranks_are_spawned_if_the_first_imports_have_started_the_driver(tmp_path, monkeypatch, where):
    """That torch has counted the GPUs shows only in a fork."""
    depth = {"launcher": 1, "fork": 2}[where]
    ancestors = len(psutil.Process().parents())
    monkeypatch.setattr(cuda, "driver_is_started", lambda: len(psutil.Process().parents()) == ancestors + depth)
    run_ok(job(tmp_path))
    assert not found(tmp_path)["fork"]


def test_a_killed_rank_is_named_and_the_run_restarts(tmp_path):
    output = run_ok(job(tmp_path, "killed"), "--restarts", 1)
    assert "rank 1 was killed by SIGKILL" in output
    assert "Restart 1 of 1" in output
    assert found(tmp_path)["fork"]


def test_a_signal_to_every_process_stops_the_run_with_a_checkpoint(tmp_path):
    command = Command("run", path := job(tmp_path, "waits"))
    found(tmp_path)
    for each in [launcher := psutil.Process(command.pid), *launcher.children(recursive=True)]:
        each.terminate()
    (tmp_path / "go").touch()
    assert command.wait().status == 128 + signal.SIGTERM
    assert list((tmp_path / "run/fit/checkpoints").glob("step-*"))
    assert harness_cli("run", path).status == 0


@pytest.mark.parametrize("victim", ["launcher", "server"])
def test_no_rank_outlives(tmp_path, victim):
    command = Command("run", job(tmp_path, "waits"))
    server = psutil.Process(found(tmp_path)["pid"]).parent()
    family = [server, *server.children()]
    assert (server.ppid(), len(family)) == (command.pid, 3)
    os.kill(command.pid if victim == "launcher" else server.pid, signal.SIGKILL)
    assert command.wait().status == (-signal.SIGKILL if victim == "launcher" else 1)
    wait_until(lambda: not any(alive(each.pid) for each in family), timeout=30)
