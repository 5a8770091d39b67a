"""Each fault is injected into a real run. How long each takes to end is measured in the benchmarks."""

import gc
import os
import pickle
import signal
import time
import weakref

import psutil
import pytest
import torch

from harness.testing import run_ranks
from tests.launch.faults import STEP, Faulty, Forgetful, StuckData, line
from tests.launch.nodes import ending
from tests.manual import blocks, form
from tests.models import Data, Net
from tests.support import Command, alive, harness_cli, pipeline, read_metrics, run_ok, target, wait_until

pytestmark = pytest.mark.ranks


def faulty(tmp_path, fault="", wait="backward", devices=3, data=None, timeout=3, **guard):
    return pipeline(
        tmp_path,
        devices,
        model=target(Faulty, fault=fault, wait=wait),
        data=data or target(Data, size=48),
        trainer={"max_steps": 6, "limit_val_batches": 0, "enable_progress_bar": False},
        guard={"timeout": timeout, **guard},
    )


def pids(tmp_path):
    return [int(path.read_text() or 0) for path in (tmp_path / "run/fit").glob("pid-*")]


def fail(tmp_path, *arguments, **options):
    result = harness_cli("run", faulty(tmp_path, *arguments, **options))
    assert result.status == 1, result.output
    assert not any(map(alive, pids(tmp_path)))
    report = result.output[result.output.index("The run failed") :]
    assert len(result.output.splitlines()) <= 40, result.output
    assert f"at step {STEP}" in report, report
    return report


@pytest.mark.quick
def test_an_exception_is_reported_and_not_its_echoes(tmp_path):
    report = fail(tmp_path, "raise", timeout=600)
    assert "rank 1 raised" in report
    assert "ArithmeticError: the loss is cursed" in report
    assert line("raise") in report
    assert "onnection" not in report
    assert "lightning/pytorch/trainer" in (tmp_path / "run/logs/rank-1.log").read_text()
    assert sorted(path.name for path in tmp_path.glob("run/logs/flight-recorder/*/*")) == ["rank_0", "rank_1", "rank_2"]


class Broken(Net):
    def training_step(self, batch, batch_idx):
        raise ArithmeticError


def test_a_failure_on_one_rank_does_not_blame_the_empty_flight_recorder(tmp_path):
    result = harness_cli("run", pipeline(tmp_path, 1, model=target(Broken), trainer={"max_steps": 1}))
    assert "ArithmeticError" in result.output
    assert "flight recorder" not in result.output


def test_a_rank_that_exits_with_zero_is_a_fault(tmp_path):
    report = fail(tmp_path, "exit", timeout=600)
    assert "rank 1 raised" in report
    assert line("exit") in report


def test_a_killed_rank_is_named_with_its_signal(tmp_path):
    report = fail(tmp_path, "kill", timeout=600)
    assert "rank 1 was killed by SIGKILL" in report
    assert "memory" in report
    assert line("kill") in report


def test_a_crash_in_native_code_names_the_line(tmp_path):
    report = fail(tmp_path, "segfault", timeout=600)
    assert "rank 1 was killed by SIGSEGV" in report
    assert line("segfault") in report


@pytest.mark.parametrize(
    ("wait", "call"),
    [
        ("backward", "all_reduce of DDP, in backward"),
        ("log", "self.log('a')"),
        ("raw", "torch.distributed.all_reduce"),
        ("p2p", "a send or a receive"),
        ("group", "all_gather of shape [2, 3]"),
        ("thread", "all_gather of shape [4]"),
        ("autograd", "all_gather of shape [4]"),
    ],
)
def test_a_stall_shows_where_each_side_stands(tmp_path, wait, call):
    stalled, waiting = fail(tmp_path, "stall", wait).split("ranks 0, 2 wait in")
    assert "rank 1 kept the others waiting beyond guard.timeout of 3 s" in stalled
    assert line("stall") in stalled
    assert call in waiting
    assert wait == "backward" or line({"autograd": "in autograd"}.get(wait, wait)) in waiting


@pytest.mark.compat
def test_a_stall_in_autograds_thread_is_located_and_each_rank_saves_its_flight_recorder(tmp_path):
    assert line("autograd") in fail(tmp_path, "autograd")
    dumps = [pickle.loads((tmp_path / f"run/logs/flight-recorder/gloo/rank_{r}").read_bytes()) for r in range(3)]
    unfinished = [{each["process_group"][1] for each in dump["entries"] if not each["retired"]} for dump in dumps]
    assert unfinished == [{"DDP"}, set(), {"DDP"}]


@pytest.mark.parametrize("breakage", ["off", "gone", "changed"])
def test_without_the_flight_recorder_a_run_warns_and_a_blocking_call_is_still_timed(tmp_path, monkeypatch, breakage):
    name = "torch._C._distributed_c10d._dump_fr_trace"
    if breakage == "off":
        monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")
    elif breakage == "gone":
        monkeypatch.delattr(name)
    else:
        monkeypatch.setattr(name, lambda *_: pickle.dumps({"entries": [{"id": 1}]}))
    result = harness_cli("run", faulty(tmp_path, "stall", "raw", devices=2))
    assert result.output.count("warning: torch's flight recorder cannot be read") == 1
    assert f"at step {STEP}" in result.output
    assert line("stall") in result.output


@pytest.mark.compat
def test_a_rank_that_holds_the_interpreter_is_still_located(tmp_path):
    report = fail(tmp_path, "lock")
    assert "rank 1 does not answer" in report
    assert line("lock") in report


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_a_stalled_loader_is_located(tmp_path, workers):
    report = fail(tmp_path, data=target(StuckData, num_workers=workers))
    assert "rank 1 stands in its loader" in report
    assert report.count(line("loader")) == 1, report
    assert workers != 2 or "2 workers at" in report
    if workers == 1:
        assert form(report) == form(blocks("failures.md", "text")[0])


@pytest.mark.parametrize("wait", ["group", "raw"])
def test_a_skipped_collective_shows_both_calls(tmp_path, wait):
    report = fail(tmp_path, "skip", wait)
    assert "rank 1 skipped a collective or called another" in report
    assert "rank 1 waits in all_reduce of DDP" in report
    assert line(wait) in report


def test_skipped_calls_that_even_out_do_not_mix_values(tmp_path):
    sections = {"model": target(Forgetful), "data": target(Data, val_size=32), "stages": {"validate": {}}}
    result = harness_cli("run", pipeline(tmp_path, **sections))
    assert result.status == 1
    assert "rank 1: all_reduce(sum, self.log('one')) of shape [2], float64, having gone on to a later" in result.output
    assert line("forgotten") in result.output


def test_without_a_majority_all_sides_are_shown(tmp_path):
    report = fail(tmp_path, "other", "raw", devices=2)
    assert "no majority" in report
    assert "rank 0 waits in torch.distributed.all_reduce" in report
    assert "rank 1 waits in torch.distributed.broadcast" in report
    assert line("raw") in report
    assert line("raw other") in report


@pytest.mark.compat
def test_another_group_collective_shows_both_calls(tmp_path):
    report = fail(tmp_path, "other", "group", timeout=600)
    assert "rank 1: broadcast(src=0)" in report
    assert "ranks 0, 2: all_gather" in report
    assert line("other") in report
    assert line("group") in report


@pytest.mark.parametrize(
    ("fault", "odd"),
    [("shape", "[3, 2], float16"), ("dtype", "[2, 3], bfloat16"), ("device", "[2, 3], float16 on meta")],
)
def test_differing_tensors_are_caught_before_they_are_used(tmp_path, fault, odd):
    report = fail(tmp_path, fault, "group", timeout=600)
    assert f"rank 1: all_gather of shape {odd}" in report
    assert "ranks 0, 2: all_gather of shape [2, 3], float16" in report
    assert line("group") in report
    assert not (tmp_path / "run/fit/used").exists()


@pytest.mark.parametrize(("fault", "odd", "usual"), [("order", "b", "a"), ("name", "c", "b")])
def test_logged_names_are_compared_before_a_mixed_value_is_recorded(tmp_path, fault, odd, usual):
    report = fail(tmp_path, fault, "log", timeout=600)
    assert f"rank 1: all_reduce(sum, self.log('{odd}'))" in report
    assert f"ranks 0, 2: all_reduce(sum, self.log('{usual}'))" in report
    assert line("log") in report
    assert [(row["a"], row["b"]) for row in read_metrics(tmp_path / "run/fit")] == [(1, 100)] * STEP


@pytest.mark.parametrize("fault", ["slow_together", "slow_prepare"])
def test_shared_slow_work_and_slow_setup_are_no_stall(tmp_path, fault):
    assert "finished" in run_ok(faulty(tmp_path, fault, devices=2))


def test_a_stall_for_which_no_rank_waits_is_warned_of(tmp_path):
    with ending([Command("run", faulty(tmp_path, "stuck_together", devices=1, timeout=1))]) as (command,):
        wait_until(lambda: line("together") in command.output)
    assert "warning: No progress for 2 s (training), though no rank waits for another" in command.output


def test_the_launcher_warns_when_all_ranks_hold_the_interpreter(tmp_path):
    with ending([Command("run", faulty(tmp_path, "lock_together", devices=2, timeout=2))]) as (command,):
        wait_until(lambda: line("all locked") in command.output)
    assert "warning: No rank has reported for 2 s" in command.output


def test_the_launcher_warns_of_a_lone_stopped_rank_which_then_goes_on(tmp_path):
    with ending([Command("run", faulty(tmp_path, "slow_together", devices=1, timeout=2))]) as (command,):
        wait_until(lambda: any(pids(tmp_path)))
        os.kill(*pids(tmp_path), signal.SIGSTOP)
        wait_until(lambda: "warning: No rank has reported for 2 s" in command.output)
        os.kill(*pids(tmp_path), signal.SIGCONT)
        assert command.wait().status == 0


@pytest.mark.spawn
def test_a_spawned_rank_and_its_loaders_worker_are_located(tmp_path):
    report = fail(tmp_path, data=target(StuckData, num_workers=1), devices=2)
    assert "rank 1 stands in its loader" in report
    assert line("loader") in report


def test_setup_has_a_timeout_of_its_own(tmp_path):
    result = harness_cli("run", faulty(tmp_path, "stuck_prepare", devices=2, timeout=600, setup_timeout=5))
    assert result.status == 1
    assert "rank 0 kept the others waiting beyond guard.setup_timeout" in result.output
    assert line("prepare") in result.output


def test_a_run_listens_on_the_loopback_holds_its_folder_and_dies_with_its_launcher(tmp_path):
    path = faulty(tmp_path, data=target(StuckData, num_workers=1), timeout=600)
    command = Command("run", path)
    try:
        wait_until(lambda: (tmp_path / "run/fit/metrics.jsonl").exists() and len(pids(tmp_path)) == 3)
        launcher = psutil.Process(command.pid)
        wait_until(lambda: len(launcher.children(recursive=True)) == 6)
        family = [launcher, *launcher.children(recursive=True)]
        listening = {c.laddr.ip for each in family for c in each.net_connections() if c.status == psutil.CONN_LISTEN}
        assert listening == {"127.0.0.1"}

        for flags in ([], ["--fresh"]):
            second = harness_cli("run", path, *flags)
            assert second.status == 2
            assert f"held by a live run (process {command.pid}" in second.output
        run_ok(faulty(tmp_path / "other", devices=2, timeout=600))
    finally:
        os.kill(command.pid, signal.SIGKILL)
    wait_until(lambda: not any(alive(each.pid) for each in family), timeout=30)


def test_the_watchdog_keeps_no_tensor_of_a_finished_call_alive():
    def work(context):
        def step():
            activations = torch.ones(1)
            time.sleep(1.2)
            return weakref.ref(activations)

        gc.disable()
        reference = step()
        time.sleep(1.2)
        return reference() is None

    assert run_ranks(work, 1) == [True]
