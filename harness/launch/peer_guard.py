"""The guard of a script's rank, which has no supervisor: the ranks write the report and end the job themselves."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from subprocess import Popen
from typing import NoReturn, TextIO

from torch.distributed import DistError

from harness.distributed.guard import Guard, waits
from harness.distributed.guard.board import Alarm, poll_interval
from harness.distributed.guard.watchdog import TICK, classify
from harness.errors import printable
from harness.launch import dumps, postmortem, report
from harness.launch.peers import Peers
from harness.launch.rank import Job
from harness.layout import name_ranks
from harness.pipeline import GuardSettings

BETWEEN_CALLS = "in the script, outside of the Trainer"

_TOGETHER = 3.0
"""Seconds within which all ranks must raise for that to count as one exception, which the script may handle."""
_UNWINDING = 10.0
"""Seconds that a rank that raised gets for its `on_exception` hooks and `finally` blocks."""
_DESERTED = 5.0
"""Seconds that a rank may wait in a collective once another has reached the end of its script."""
_RECORDING = 2.0
"""Seconds that the end of a job waits for the run folder to take the report."""


class PeerGuard(Guard):
    """Lives from a script's first call on several ranks to its end. Its thread also does the supervisor's work.

    After an alarm, one rank of each node takes the stacks of that node's ranks, gets the report and prints it. Then
    each rank exits, and kills its neighbours that cannot. A rank that raised is left to pass its exception on.

    These keys of the store carry that, beside the board's own:

    | key                      | written by                         | so that                                       |
    | `raising/CALL`           | each rank that raises              | an exception of all ranks is no failure       |
    | `left`                   | a rank at the end of its script    | its exit is no death, and none waits long     |
    | `claim/node/N`, `.../job`| all; the first one wins            | one rank reports for a node, one for the job  |
    | `dumps/RANK`, `report`   | those two                          | every node prints the same report             |
    | `printed/N`              | a node's reporter                  | its neighbours stay until then                |
    | `told/RANK`              | each rank, last of all             | rank 0 keeps the store until all have heard   |
    """

    def __init__(self, job: Job, rank: int, children: Mapping[int, Popen[bytes]], parent: int | None) -> None:
        super().__init__(job.address, rank, len(job.places), job.guard, None, job.logs)
        self.in_call = True
        self.failed = False
        self.on_end: Callable[[int, str], None] | None = None
        """Is given the exit status and the report when the guard ends the job, so that a run folder can keep them."""
        self._job, self._parent = job, parent
        self._peers = Peers(self.board, job.places, rank, children)
        self._pause_length = poll_interval(len(job.places), 0.4) / 8
        self._calls = 0
        self._noticed: set[int] = set()
        self._deserted = False
        self._told = threading.Event()
        self.board.store.append("left", "")  # type: ignore[attr-defined]

    def enter_call(self, stage: str, settings: GuardSettings, logs: Path) -> None:
        self._calls += 1
        self.on_end = None
        self._job = replace(self._job, guard=settings, logs=logs)
        self.stage, self.step, self.settings, self.logs, self.in_call = stage, None, settings, logs, True
        self.begin("setting up", patient=True)

    def leave_call(self) -> None:
        self.stage, self.step, self.in_call = "", None, False
        self.begin(BETWEEN_CALLS, patient=True)

    def handle(self, error: BaseException) -> None:
        """Return once the script may see `error`: when all ranks have raised, or else when the job has been ended."""
        is_an_effect = classify(error)[0] == "disconnected"
        with suppress(DistError):
            if not is_an_effect and self._all_raise():
                return
            self.report(error)
        self._reported = True
        self._told.wait()
        if is_an_effect:  # the report has the cause, and a broken connection's trace would only bury it
            raise SystemExit(1) from None

    def leave(self) -> int:
        """At the end of the script: wait for the ranks that this one has started, and return the worst status."""
        self.begin("at the end of the script", patient=True)
        with suppress(DistError):
            self.board.append("left", str(self.rank))
        if self._reported:
            self._wait_until(lambda: not self._running_children(), _UNWINDING)
            for rank in self._peers.children:
                self._peers.kill(rank)
        codes = [child.wait() for child in self._peers.children.values()]
        self._closed.set()
        self._thread.join()
        return 0 if self.failed else next((code if code > 0 else 1 for code in codes if code), 0)

    def poll(self, tick: int) -> str:
        self._peers.discover()
        self._notice_deaths()
        self._deserted = bool(self.board.store.get("left"))
        return super().poll(tick)

    def _limit(self) -> tuple[str, float]:
        name, seconds = super()._limit()
        return name, min(seconds, _DESERTED) if self._deserted else seconds

    def _warn_if_idle(self, limit: float) -> None:
        super()._warn_if_idle(limit if self.in_call else float("inf"))

    def _log(self) -> TextIO:
        """The rank's log, which is opened only for a failure: a script that succeeds writes what Lightning would."""
        if self._log_file is None:
            self.logs.mkdir(parents=True, exist_ok=True)
            self._log_file = self._job.log(self.rank).open("a", encoding="utf-8", errors="backslashreplace")
        return self._log_file

    def _all_raise(self) -> bool:
        key, size = f"raising/{self._calls}", len(self._job.places)
        self.board.store.add(key, 1)
        self._wait_until(lambda: self.board.store.add(key, 0) == size or self.failed, _TOGETHER)
        return self.board.store.add(key, 0) == size and not self.failed

    def _left(self) -> list[int]:
        return sorted(map(int, self.board.store.get("left").split()))

    def _notice_deaths(self) -> None:
        ended = {rank: code for rank, code in self._peers.ended().items() if rank not in self._noticed}
        for rank, code in ended.items():
            self._noticed.add(rank)
            if rank in self._left() or self.board.read(f"told/{rank}") is not None:
                continue
            if code is not None:
                self.board.raise_alarm(report.death(rank, code, [], self._job))
            elif not self._parent_is_a_rank() or rank == self._peers.ranks[0]:  # a parent knows how its child ended
                self.board.raise_alarm(Alarm("died", rank, "was killed, or has crashed"))
        if self._is_orphan() and not self._parent_is_a_rank():
            self.board.raise_alarm(Alarm("lost", self.rank, "the process that started the ranks is gone"))

    def _parent_is_a_rank(self) -> bool:
        return any(each.pid == self._parent for each in self._peers.family(self._peers.ranks[0])[:1])

    def _is_orphan(self) -> bool:
        return self._parent is not None and os.getppid() != self._parent

    def _running_children(self) -> set[int]:
        return self._peers.children.keys() - self._peers.ended().keys()

    def _run(self) -> None:
        try:
            alarm = self._watch()
            if alarm:
                self.failed = True
                self._end_job(alarm)
        except DistError:
            self._end_without_store()

    def _end_job(self, alarm: str) -> None:
        with suppress(OSError):  # the logs may be on the disk that is full
            self.conclude(alarm)
        number = self.board.poll().signal if alarm == "stopped" else 0
        if number:
            self._record(128 + number, "")
        if not number and self._claim(f"node/{self._job.places[self.rank].node}"):
            self._report_for_node(alarm)
        elif not number:
            key = f"printed/{self._job.places[self.rank].node}"
            self._wait_until(lambda: self.board.store.check([key]), self._time_to_report())
        # The store ends with rank 0, and a rank that exits early would look like a further death.
        hearers = range(len(self._job.places)) if self.rank == 0 else self._peers.ranks
        alive = [rank for rank in hearers if self.board.read(f"concluded/{rank}") is not None]
        raised = [rank for rank in self._peers.ranks if self.board.read(f"raised/{rank}") is not None]
        left = self._left()  # these are on their way out, and killing them would only change the job's status
        self.board.store.set(f"told/{self.rank}", "")
        with suppress(DistError):
            patience = postmortem.patience(len(self._job.places))
            self._wait_until(lambda: self.board.store.check([f"told/{rank}" for rank in alive]), patience)
        for rank in self._peers.ranks:
            if rank not in (*alive, *raised, *left) and rank != self.rank and not number:
                self._peers.kill(rank)
        self._finish(128 + number if number else 1, raised)

    def _finish(self, status: int, raised: list[int]) -> None:
        """Exit, unless this rank is passing an exception on to its script and can do so without its peers."""
        if self.rank not in raised:
            # Whoever started the ranks blames the one that exits first, which should be one that raised. Spawned ranks
            # get longer for that, since no script of theirs goes on after the exception.
            spawned = self._parent is not None and not self._parent_is_a_rank()
            self._wait_until(lambda: set(raised) <= self._peers.reaped(), _UNWINDING if spawned else 2 * TICK)
        self._told.set()
        if self._reported:
            blocked = 0.0
            while blocked < _DESERTED and not self._is_orphan():
                if self._closed.wait(TICK):
                    return
                blocked = blocked + TICK if any(map(waits.is_collective, self._waits.frames())) else 0
        else:
            self._wait_until(lambda: not self._running_children(), _UNWINDING if raised else 2 * TICK)
        self._exit(status)

    def _report_for_node(self, alarm: str) -> None:
        if alarm == "stall":
            for rank, text in dumps.take({rank: self._peers.family(rank) for rank in self._peers.ranks}).items():
                self.board.store.set(f"dumps/{rank}", text)
        if self._claim("job"):
            text = self._investigate()
            self._record(1, text)
            self.board.store.set("report", text)
        self._wait_until(lambda: self.board.store.check(["report"]), self._time_to_report())
        _print(self.board.read("report") or "The run failed, and so did the rank that was writing the report.")
        self.board.store.set(f"printed/{self._job.places[self.rank].node}", "")

    def _investigate(self) -> str:
        for rank in self._left():
            if self.board.read(f"raised/{rank}") is None:
                self.board.raise_alarm(
                    Alarm("died", rank, "reached the end of its script, or raised in it, while others waited")
                )
        cause, text = postmortem.investigate(self.board, self._job, self._pause)
        everyone = range(len(self._job.places))
        statuses = self.board.statuses(everyone)
        silent = [rank for rank in everyone if rank not in statuses or not statuses[rank].final]
        if cause.kind == "disconnected" and silent:  # on another node, where no rank is left to say so
            place = self._job.places[silent[0]]
            lost = f"{name_ranks(silent)} on node {place.node} ({place.host}) went silent: killed, or cut off"
            return report.write([Alarm("lost", silent[0], lost)], statuses, {}, self._job)
        return text

    def _end_without_store(self) -> None:
        """React to the loss of the store. It ends with rank 0's script, a fault only if this rank still needs it."""
        while not (self.in_call or self.failed or self._is_orphan()):
            if self._closed.wait(TICK):
                return
        survivors = [rank for rank in self._peers.ranks if rank not in self._peers.ended()]
        if not self.failed and self.rank == min(set(survivors) - {0}, default=self.rank):
            text = f"rank 0 ({self._job.places[0].host}), which holds the job's store, was killed or cannot be reached"
            text = report.write([Alarm("lost", 0, text, step=self.step)], {}, {}, self._job)
            _print(text)
            self._record(1, text)
        self.failed = True
        self._finish(1, [])

    def _record(self, status: int, text: str) -> None:
        """Call `on_end`, in a thread that can be given up: the job may have failed for a file system that hangs."""
        if self.on_end:
            thread = threading.Thread(target=self.on_end, args=(status, text), name="harness-report", daemon=True)
            thread.start()
            thread.join(_RECORDING)

    def _claim(self, task: str) -> bool:
        """Whether this rank is the first to ask for `task`."""
        return self.board.store.add(f"claim/{task}", 1) == 1

    def _time_to_report(self) -> float:
        return 4 * postmortem.patience(len(self._job.places))

    def _pause(self) -> float:
        time.sleep(self._pause_length)
        self._notice_deaths()
        return self._pause_length

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            time.sleep(self._pause_length)

    def _exit(self, status: int) -> NoReturn:
        """Kill this rank's children and exit without unwinding, since the main thread may be stuck for good."""
        for rank in (*self._peers.children, self.rank):
            self._peers.kill(rank)
        if status > 128 and self.rank == 0:
            _print(f"Stopped by {signal.Signals(status - 128).name}.")
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(status)


def _print(text: str) -> None:
    with suppress(OSError, ValueError):
        sys.stderr.write(f"\n{printable(text)}\n")
        sys.stderr.flush()
