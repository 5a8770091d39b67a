"""The guard's reading of NCCL, on recorder data in the form that torch's sources and bug reports give it.

No GPU has produced these entries. Everything from the dump's bytes to the report is the product's own code.
"""

import pickle
import sys
import threading
import time
from pathlib import Path

import pytest
from torch.distributed import HashStore

from harness.compat import recorder
from harness.distributed.guard import waits
from harness.distributed.guard.board import Alarm, Board, Status
from harness.distributed.world import CONNECTING
from harness.launch import postmortem, report
from harness.launch.rank import Job
from harness.layout import Layout
from harness.pipeline import GuardSettings

STALL = Alarm("stall", 0, "guard.timeout of 600 s", step=7)
FRAMES = [
    {"name": "all_reduce", "filename": waits.distributed_c10d.__file__, "line": 3000},
    {"name": "training_step", "filename": "/home/ada/model.py", "line": 41},
]


def job(devices=3, nodes=1):
    places = Layout.uniform(devices, nodes).places
    return Job(print, None, places, GuardSettings(), Path("logs"), on_loopback=False, gpus=range(devices))


def entry(name, state, group="DDP", *, age=1000.0, timed=True):
    started = timed and state != "scheduled"
    return {
        "process_group": (group, group),
        "profiling_name": f"nccl:{name}",
        "state": "scheduled" if state == "started" and not timed else state,
        "retired": state == "completed",
        "is_p2p": name.startswith(("send", "recv", "coalesced")),
        "time_created_ns": int((time.time() - age) * 1e9),
        "time_discovered_started_ns": time.time_ns() if started else None,
        "frames": FRAMES,
    }


def halo_exchange(state="completed", **options):
    """`batch_isend_irecv`, as the split VAE makes it: only the last entry is ever updated."""
    messages = [entry(name, "scheduled", "groups", **options) for name in ("recv 0<-1", "send 0->1")]
    return [*messages, entry("coalesced", state, "groups", **options)]


@pytest.fixture
def recorded(monkeypatch):
    """Makes `entries` what NCCL's recorder holds."""

    def hold(entries):
        def dump(with_entries, with_stacks, only_unfinished):
            rows = [each | {"record_id": number} for number, each in enumerate(entries)]
            rows = [each for each in rows if not (only_unfinished and each["state"] == "completed")]
            rows = [{key: each[key] for key in each if with_stacks or key != "frames"} for each in rows]
            return pickle.dumps({"version": "2.10", "entries": rows})

        monkeypatch.setattr("torch._C._distributed_c10d._dump_nccl_trace", dump, raising=False)
        monkeypatch.delattr("torch._C._distributed_c10d._dump_fr_trace", raising=False)

    return hold


def stall_report(recorded, *ranks, activity="training"):
    """The report for ranks with these recorders, whose hosts all stand in this function."""
    statuses = {}
    for rank, entries in enumerate(ranks):
        recorded(entries)
        position = waits.location_of([sys._getframe()], recorder.pending(recorder.dump(stacks=True)))
        statuses[rank] = Status(rank, "fit", 7, activity, final=True, **position._asdict())
    return report.write([STALL], statuses, {}, job(len(ranks)))


def is_overdue(recorded, entries, idle=700):
    recorded(entries)
    timer = waits.Waits(threading.get_ident())
    return [timer.overdue(0.5, idle, 600, 3600) for _ in range(3)][-1] == 600


@pytest.mark.parametrize("timed", [True, False])
def test_a_sleeping_rank_is_not_taken_to_wait_in_an_old_halo_exchange(recorded, timed):
    asleep = halo_exchange(timed=timed)
    waiting = [*asleep, entry("all_reduce", "started", timed=timed)]
    text = stall_report(recorded, waiting, asleep, waiting)
    assert "rank 1 kept the others waiting" in text
    assert "rank 1 stands at:" in text
    assert "ranks 0, 2 wait in all_reduce of DDP\n  /home/ada/model.py:41 in training_step" in text
    assert not is_overdue(recorded, asleep)
    assert is_overdue(recorded, waiting)


@pytest.mark.parametrize("timed", [True, False])
def test_a_halo_exchange_or_a_receive_that_is_stuck_is_a_wait(recorded, timed):
    done = halo_exchange(timed=timed)
    exchange, receive = (
        [*done, *halo_exchange("started", timed=timed)],
        [*done, entry("recv 2<-1", "started", "groups", timed=timed)],
    )
    text = stall_report(recorded, exchange, done, receive)
    assert "rank 0 waits in batch_isend_irecv of groups" in text
    assert "rank 2 waits in recv 2<-1 of groups" in text
    assert is_overdue(recorded, exchange)
    assert is_overdue(recorded, receive)


def test_a_hung_gpu_is_named_although_its_host_has_run_ahead(recorded):
    earlier, later = entry("all_reduce", "completed"), entry("all_reduce", "scheduled", "groups", age=990)
    hung, waiting = [earlier, entry("all_reduce", "scheduled"), later], [earlier, entry("all_reduce", "started"), later]
    text = stall_report(recorded, waiting, hung, waiting)
    assert "rank 1 kept the others waiting" in text
    assert "The GPU of rank 1 hangs: it has not reached all_reduce of DDP" in text
    assert "ranks 0, 2 wait in all_reduce of DDP" in text


def test_long_kernels_on_all_ranks_and_a_fresh_wait_are_no_stall(recorded):
    earlier = entry("all_reduce", "completed")
    assert not is_overdue(recorded, [earlier, entry("all_reduce", "scheduled")])
    assert not is_overdue(recorded, [earlier, entry("all_reduce", "started", age=5)])
    assert not is_overdue(recorded, [earlier, entry("all_reduce", "started")], idle=5)  # suspended as a whole


def test_a_skipped_collective_is_told_from_the_gpus_queues(recorded):
    usual = [entry("all_gather", "started", "groups"), entry("all_reduce", "scheduled")]
    text = stall_report(recorded, usual, [entry("all_reduce", "started")], usual)
    assert "rank 1 skipped a collective or called another" in text
    assert "ranks 0, 2 wait in all_gather of groups" in text


def test_a_hung_bootstrap_names_the_interface():
    """NCCL connects within the first call and before it records anything, so only the hosts' stacks show it."""
    statuses = {rank: Status(rank, "", None, CONNECTING, [], True, "torch.distributed.all_reduce") for rank in range(3)}
    text = report.write([STALL], statuses, {}, job())
    assert "NCCL cannot connect the ranks; check NCCL_SOCKET_IFNAME" in text


@pytest.mark.parametrize(("number", "name"), [(11, "SIGSEGV"), (40, "signal 40")])
def test_a_death_is_reported_whether_or_not_its_signal_has_a_name(number, name):
    assert f"was killed by {name}" in report.write([report.death(1, -number, [], job())], {}, {}, job())


@pytest.mark.parametrize("lost", [True, False])
def test_survivors_that_nccl_aborts_are_not_blamed_for_a_lost_node(lost):
    """The loss is noticed only seconds after the aborts."""
    board, two_nodes, pauses = Board(HashStore()), job(2, 2), iter(range(100))
    board.prepare(4)
    for rank in (1, 0):
        board.raise_alarm(report.death(rank, -6, [], two_nodes))

    def pause():
        if next(pauses) == 16 and lost:
            board.raise_alarm(Alarm("lost", 2, "ranks 2, 3 on node 1 went silent"))
        return 0.2

    _, text = postmortem.investigate(board, two_nodes, pause)
    assert ("node 1 went silent" in text) == lost
    assert ("rank 1 (node 0, node-0) was killed by SIGABRT" in text) != lost
