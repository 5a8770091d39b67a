"""The guard at up to 1,024 ranks: simulated ranks and launchers, which run the product's code, against one real store.

The store has a process of its own, and what it costs is that process's CPU time. There is a launcher for each rank, as
under srun, which is the worst case. The collectives themselves are left out, since the guard adds none.
"""

import io
import multiprocessing
import os
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.distributed import TCPStore

from harness.compat import system
from harness.distributed.guard import Guard, waits
from harness.distributed.guard.board import Address, Alarm, Board, Status, poll_interval
from harness.distributed.guard.calls import Call
from harness.distributed.guard.stacks import Line
from harness.distributed.guard.watchdog import TICK
from harness.launch import postmortem
from harness.launch.heartbeats import Heartbeats
from harness.launch.rank import Job
from harness.layout import Layout
from harness.pipeline import GuardSettings
from tests.benchmarks.timing import parser, report

SIZES, CALLS, ACCUMULATION, REPEATS = (64, 256, 1024), 20, 4, 5
STACK = [Line(f"/opt/python/site-packages/lightning/pytorch/loops/module_{n}.py", n, "advance") for n in range(40)]


def serve(pipe):
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    port = listener.getsockname()[1]
    _store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    pipe.send(port)
    with system.silenced(2):
        while pipe.recv():
            pipe.send(time.process_time())


class Simulation:
    def __init__(self, size, pipe, logs):
        self.size, self.pipe, self.settings = size, pipe, GuardSettings()
        address, places = Address("127.0.0.1", pipe.recv()), Layout.uniform(8, size // 8).places
        self.job = Job(print, address, places, self.settings, logs, on_loopback=True)
        self.boards = [Board(address.connect(60)) for _ in range(size)]
        self.boards[0].prepare(size)
        self.guards = [Guard(address, rank, size, self.settings, io.StringIO(), logs) for rank in range(size)]
        self.groups = [guard.watch_group("world", tuple(range(size)), 0) for guard in self.guards]
        self.launchers = [Heartbeats(self.boards[r], places, range(r, r + 1), 600, 3600) for r in range(size)]
        self.threads = ThreadPoolExecutor(size)

    def store_seconds(self, work):
        """The median CPU time that the store spends on `work`."""

        def clock():
            self.pipe.send(True)
            return self.pipe.recv()

        def once():
            before = clock()
            work()
            return clock() - before

        return sorted(once() for _ in range(REPEATS))[REPEATS // 2]

    def step(self, rank, length=1):
        """The calls of an optimizer step, of which one depends on `length`."""
        for batch in range(ACCUMULATION):
            self.guards[rank].begin("training", part=batch == ACCUMULATION - 1)
            for number in range(CALLS // ACCUMULATION):
                changes = batch == ACCUMULATION - 1 and number == 0
                self.groups[rank].check(Call("all_reduce", (length if changes else 1,), torch.float32))
        self.guards[rank].begin("training", part="the end of the step")
        self.groups[rank].check(Call("all_reduce", (2,), torch.uint8))

    def all_step(self, length=1):
        list(self.threads.map(self.step, range(self.size), [length] * self.size))

    def poll_once(self):
        for guard, launcher in zip(self.guards, self.launchers, strict=True):
            guard.poll(0)
            launcher.beat(0)

    def fail(self):
        """Rank 1 dies, and all others lose their connection. One launcher writes the report, and the others read it."""
        self.boards[0].store.delete_key("alarms")
        self.boards[1].raise_alarm(Alarm("died", 1, "was killed by SIGKILL"))
        for rank, board in enumerate(self.boards):
            if rank != 1:
                board.post(Status(rank, "fit", 7, "training", STACK, final=True))
                board.raise_alarm(Alarm("disconnected", rank, "Connection closed by peer", STACK))
        _, text = postmortem.investigate(self.boards[0], self.job, lambda: self.launchers[0].beat(0) and 0.2)
        assert "rank 1 (node 0, node-0) was killed" in text
        self.boards[0].store.set("report", text)
        for board, launcher in zip(self.boards, self.launchers, strict=True):
            launcher.beat(0, alarmed=True)
            board.read("report")


def measure(size, pipe, logs, results):
    # A real rank has a few threads to look at and a deep stack, and this process a thousand and a shallow one.
    waits.Waits.stack = lambda self: STACK
    waits.Waits.frames = lambda self: []
    threading.stack_size(2**19)
    with system.silenced(2):
        job = Simulation(size, pipe, logs)
    job.all_step()
    steady = job.store_seconds(job.all_step) - job.store_seconds(lambda: None)
    started = time.thread_time()
    for rank in range(size):  # one after the other, which would hang if any of them waited for the store
        job.step(rank)
    on_rank = (time.thread_time() - started) / size
    polling = job.store_seconds(job.poll_once) / poll_interval(size, TICK)
    lengths = iter(range(2, 100))
    changed = job.store_seconds(lambda: job.all_step(next(lengths)))
    results.send((max(steady, 0) + polling, on_rank, changed, job.store_seconds(job.fail)))


def main():
    parser(__doc__).parse_args()
    # torch looks up the name of each connection's address. Send no such query, and do not hear that it failed.
    os.environ["RES_OPTIONS"] = "attempts:0"
    system.raise_open_file_limit()
    context, rows = multiprocessing.get_context("fork"), {}
    for size in SIZES:
        ours, theirs = context.Pipe()
        with tempfile.TemporaryDirectory() as logs:
            server = context.Process(target=serve, args=(theirs,), daemon=True)
            server.start()
            results, sender = context.Pipe(duplex=False)
            ranks = context.Process(target=measure, args=(size, ours, Path(logs), sender), daemon=True)
            with sender:  # closed here, so that a simulation that fails ends the wait
                ranks.start()
            rows[size] = store, on_rank, changed, failure = results.recv()
            ranks.kill(), server.kill()
        figures = f"the store {store:.2%}, a rank {on_rank:.2%}"
        report(f"{size} ranks: of a steady one-second step", figures, "1%", store + on_rank <= 0.01)
        report(f"{size} ranks: the store's time for a changed shape", f"{changed * 1e3:.1f} ms")
        report(f"{size} ranks: the store's time for a failure", f"{failure * 1e3:.1f} ms")
    for name, column in (("a changed shape", 2), ("a failure", 3)):
        growth = rows[1024][column] / rows[256][column]
        report(f"{name}: 1,024 ranks against 256 (linear is 4, square 16)", f"{growth:.1f}", "6", growth <= 6)


if __name__ == "__main__":
    main()
