"""`harness run --restarts`."""

import os
import signal
import time
from pathlib import Path

import pytest
from lightning.pytorch import Callback

from harness import PipelineError
from harness.commands.status import status
from tests.launch import nodes
from tests.support import assert_same_weights, harness_cli, run_ok, target, wait_until

pytestmark = pytest.mark.ranks


class Faults(Callback):
    """At step 5, the last rank commits the first fault that is left in a file, and takes it off."""

    def on_train_batch_start(self, trainer, *_):
        file = Path(trainer.default_root_dir).parents[1] / "faults"
        if trainer.global_step != 5 or trainer.global_rank != trainer.world_size - 1 or not file.exists():
            return
        fault, _, rest = file.read_text().partition(" ")
        file.write_text(rest)
        wait_until(lambda: (Path(trainer.default_root_dir) / "checkpoints/step-00000004").exists())
        if fault == "stop":
            os.kill(os.getpid(), signal.SIGTERM)
        if fault == "node":
            os.kill(os.getppid(), signal.SIGKILL)
        if fault in ("kill", "stop"):
            os.kill(os.getpid(), signal.SIGKILL)
        if fault in ("stall", "node"):
            time.sleep(600)
        if fault == "mistake":
            raise PipelineError("this is wrong")
        if fault:
            raise ArithmeticError(f"{fault} in process {os.getpid()}")


def job(folder, faults, devices=1, num_nodes=1, **sections):
    path = nodes.job(folder, devices, num_nodes, trainer={"callbacks": [target(Faults)]}, **sections)
    (folder / "faults").write_text(faults)
    return path


def test_a_killed_and_a_stalled_rank_end_as_an_unbroken_run_and_fresh_counts_once(tmp_path):
    path = job(tmp_path, "", devices=2, guard={"timeout": 3})
    run_ok(path, "guard.timeout=600")
    (tmp_path / "faults").write_text("kill stall")
    output = run_ok(path, "--fresh", "--restarts", "4")
    assert "rank 1 was killed by SIGKILL" in output
    assert "rank 1 kept the others waiting" in output
    assert output.count("from step 4") >= 2
    assert [each.name for each in tmp_path.glob("run.old-*")] == ["run.old-1"]
    assert_same_weights(tmp_path / "run", tmp_path / "run.old-1")
    (run,) = status([tmp_path / "run"])
    assert (run.state, run.report, run.job["restarts"]) == ("finished", None, output.count("warning: Restart"))


@pytest.mark.parametrize(
    ("faults", "restarts", "exit_status", "words"),
    [
        ("cursed jinxed cursed", 2, 1, "the same exception has now been raised twice"),
        ("kill kill kill kill", 3, 1, "no restart is left"),
        ("stop", 0, 1, "it was asked to stop"),
        ("mistake", 0, 2, "this is wrong"),
    ],
)
def test_what_ends_the_restarts(tmp_path, faults, restarts, exit_status, words):
    result = harness_cli("run", job(tmp_path, faults), "--restarts", "3")
    assert (result.status, result.output.count("warning: Restart")) == (exit_status, restarts), result.output
    assert words in result.output
    assert words in status([tmp_path / "run"])[0].report


def test_several_nodes_restart_together_until_one_is_lost(tmp_path):
    path = job(tmp_path / "a", "kill node", num_nodes=2)
    with nodes.started(path, nodes.lightning(), "--restarts", "3") as launchers:
        first, second = (each.wait() for each in launchers)
    assert (first.status, second.status) == (1, -signal.SIGKILL), first.output
    assert [each.output.count("warning: Restart") for each in (first, second)] == [1, 1]
    assert "a node is gone" in first.output
    (tmp_path / "a/faults").write_text("cursed")
    nodes.finished(path, nodes.srun(2, 1), "--restarts", "1")
    run_ok(job(tmp_path / "b", "", devices=2))
    assert_same_weights(tmp_path / "a/run", tmp_path / "b/run")
