"""Two nodes of two ranks, under each launcher, end with the weights of one node of four."""

import atexit
import os
import signal
import socket
import sys
import time
from importlib.util import find_spec
from multiprocessing import get_context

import psutil
import pytest
import torch.distributed.run
from torch.distributed import TCPStore

from tests.launch.faults import Faulty, line
from tests.launch.nodes import (
    PAUSE,
    ending,
    family,
    finished,
    is_held,
    job,
    kill,
    lightning,
    outputs,
    rendezvous,
    srun,
    started,
    witnessed,
)
from tests.manual import blocks, form
from tests.models import Net
from tests.support import Command, assert_same_weights, free_port, run_ok, target, wait_until

pytestmark = pytest.mark.ranks

NODES = [[0, 1], [0, 1], [2, 3], [2, 3]]


@pytest.fixture(scope="module")
def one_node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_node")
    run_ok(job(folder, devices=4, num_nodes=1))
    return folder / "run"


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_node_is_named_and_both_then_continue(tmp_path, one_node, victim):
    path = job(tmp_path, hold=True)
    with started(path, lightning()) as nodes:
        wait_until(lambda: is_held(tmp_path))
        ranks = family(nodes[1 - victim].pid)[1:]
        kill(family(nodes[victim].pid))
        (tmp_path / "hold").unlink()
        (report,) = outputs([nodes[1 - victim]], 1)
        assert not any(rank.is_running() for rank in ranks)
    assert f"node {victim} ({socket.gethostname()})" in report
    assert len(report.splitlines()) <= 40, report
    if victim == 1:
        assert set(form(blocks("clusters.md", "text")[0])) <= set(form(report))

    finished(path, lightning())
    assert_same_weights(tmp_path / "run", one_node)
    assert min(witnessed(tmp_path, "step")) > 0
    assert witnessed(tmp_path, "node") == NODES
    assert witnessed(tmp_path, "local_rank") == [0, 1, 0, 1]
    assert "nothing is left to do" in finished(path, lightning())[0]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_node_that_freezes_without_closing_its_connections_is_named(tmp_path, victim):
    with started(job(tmp_path, devices=1, hold=True, guard={"timeout": 5}), lightning()) as nodes:
        wait_until(lambda: is_held(tmp_path, 2))
        for process in family(nodes[victim].pid):
            process.suspend()
        (report,) = outputs([nodes[1 - victim]], 1)
    assert f"node {victim} ({socket.gethostname()})" in report


def test_all_tasks_fail_with_one_report_of_another_nodes_exception(tmp_path):
    path = job(tmp_path, devices=1, model=target(Faulty, fault="raise"))
    output = "".join(finished(path, srun(tasks=1), status=1))
    assert output.count("The run failed") == 1
    assert f"rank 1 (node 1, {socket.gethostname()}) raised" in output
    assert line("raise") in output


def test_slurms_warning_saves_and_requeues_once_and_the_restart_continues(tmp_path, one_node, monkeypatch):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    path = job(tmp_path, hold=True)
    with started(path, srun(), "--fresh") as tasks:
        wait_until(lambda: is_held(tmp_path))
        for process in (process for task in tasks for process in family(task.pid)):
            process.send_signal(signal.SIGUSR1)
        (tmp_path / "hold").unlink()
        outputs(tasks, 128 + signal.SIGUSR1)
    assert (tmp_path / "calls").read_text() == "requeue 77\n"

    finished(path, [each | {"SLURM_RESTART_COUNT": 1} for each in srun()], "--fresh")
    assert witnessed(tmp_path, "step") == [PAUSE + 1] * 4
    assert witnessed(tmp_path, "node") == NODES
    assert_same_weights(tmp_path / "run", one_node)


def test_hosts_tell_the_nodes_when_every_local_rank_is_zero(tmp_path, one_node, monkeypatch):
    path, shared, ranks = job(tmp_path), rendezvous() | {"WORLD_SIZE": 4, "LOCAL_RANK": 0}, []
    for rank, host in enumerate("abab"):
        monkeypatch.setattr("harness.launch.cluster.Cluster.host", host)
        ranks.append(Command("run", path, env=shared | {"RANK": rank}))
    with ending(ranks):
        outputs(ranks, 0)
    assert witnessed(tmp_path, "node") == [[0, 2], [1, 3], [0, 2], [1, 3]]
    assert witnessed(tmp_path, "node_rank") == [0, 1, 0, 1]
    assert witnessed(tmp_path, "local_rank") == [0, 0, 1, 1]
    assert_same_weights(tmp_path / "run", one_node)


def test_a_group_that_crosses_nodes_gets_a_warning(tmp_path):
    first, _ = finished(job(tmp_path, devices=1, plugins={"mesh": {"sp": 2}}), lightning())
    assert "warning: sp groups span nodes" in first


class SlowToExit(Net):
    """Rank 0 closes its files, and with them the pipe that its launcher waits on, well before its process ends."""

    def on_fit_start(self):
        if self.global_rank == 0:
            atexit.register(lambda: (os.closerange(3, 1000), time.sleep(2), os._exit(0)))


def test_a_rank_that_is_slow_to_exit_does_not_speed_up_its_launchers_clock(tmp_path):
    finished(job(tmp_path, devices=1, model=target(SlowToExit), guard={"timeout": 5}), lightning())


def torchrun(node, port, path, log):
    """torchrun's own `main`, told to fork its workers, which spares them the imports.

    Its store would listen on every interface, but shares one that is there already.
    """
    sys.stdout = sys.stderr = log.open("a", buffering=1)
    os.dup2(sys.stdout.fileno(), 1)
    os.dup2(sys.stdout.fileno(), 2)
    if node == 0:
        listener = socket.create_server(("127.0.0.1", port)).detach()
        _store = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener)
    options = ["--nnodes=2", "--nproc-per-node=2", f"--node-rank={node}", "--max-restarts=1"]
    options += ["--master-addr=127.0.0.1", f"--master-port={port}", "--start-method=fork", "--run-path"]
    torch.distributed.run.main([*options, find_spec("harness.__main__").origin, "run", str(path), "--fresh"])


@pytest.mark.compat
def test_torchrun_restarts_from_the_last_checkpoint(tmp_path, one_node):
    path, port, log = job(tmp_path, hold=True), free_port(), tmp_path / "torchrun.log"
    agents = [get_context("fork").Process(target=torchrun, args=(node, port, path, log)) for node in range(2)]
    for agent in agents:
        agent.start()
    with ending(agents):
        wait_until(lambda: is_held(tmp_path) or not agents[0].is_alive(), timeout=280)
        sockets = [each for process in family(agents[0].pid) for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        kill(family(psutil.Process(witnessed(tmp_path, "pid")[3]).ppid()))
        (tmp_path / "hold").unlink()
        wait_until(lambda: not any(agent.is_alive() for agent in agents), timeout=280)
    assert [agent.exitcode for agent in agents] == [0, 0], log.read_text()
    assert len((tmp_path / "run/.started-by").read_text().splitlines()) == 2  # the same two agents both times
    assert f"rank 3 on node 1 ({socket.gethostname()}) went silent" in log.read_text()
    assert min(witnessed(tmp_path, "step")) > 0
    assert witnessed(tmp_path, "node") == NODES
    assert_same_weights(tmp_path / "run", one_node)
