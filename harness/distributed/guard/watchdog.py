"""The guard on one rank: a watchdog thread that posts where the rank stands and notices when it waits too long."""

import logging
import os
import pickle
import re
import threading
import time
import traceback
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TextIO

import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException

from harness.compat import recorder
from harness.distributed.guard import stacks, waits
from harness.distributed.guard.board import Address, Alarm, Board, Kind, Status, poll_interval
from harness.distributed.guard.calls import CallChecker, Mismatch
from harness.distributed.guard.compiling import Compiling
from harness.distributed.guard.tracker import Tracker
from harness.errors import PipelineError, RunError
from harness.pipeline import GuardSettings

TICK = 0.5
RECORDER_FOLDER = "flight-recorder"

_BROKEN_CONNECTION = re.compile(
    r"(closed|reset) by (remote )?peer|Broken pipe"  # gloo's words
    r"|remote process exit|ncclRemoteError|NCCL communicator was aborted"
)

log = logging.getLogger(__name__)


class Guard(Tracker):
    """Watches one rank. The rank's loops tell it what they begin, and its thread raises the alarm for a stall.

    After any rank's alarm, the thread posts this rank's final status and saves its flight recorder. Ending the
    processes and writing the report is left to the supervisor.
    """

    def __init__(
        self, address: Address, rank: int, world_size: int, settings: GuardSettings, log_file: TextIO | None, logs: Path
    ) -> None:
        super().__init__(rank, settings)
        self.board = Board(address.connect(settings.setup_timeout))
        self._blocking = address.connect(settings.setup_timeout)
        self._ticks_a_poll = round(poll_interval(world_size, TICK) / TICK)
        self._log_file, self.logs = log_file, logs
        self._waits = waits.Waits(threading.get_ident(), has_peers=world_size > 1)
        self._compiling = Compiling(self.board, rank)
        self._idle_too_long = False
        self._reported, self._reporting = False, threading.Lock()
        self._recorded, self._recording = False, threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="harness-guard", daemon=True)

    def start(self) -> None:
        for stale in (self.logs / RECORDER_FOLDER).glob(f"*/rank_{self.rank}"):  # of an earlier attempt
            stale.unlink(missing_ok=True)
        self._compiling.start()
        self._thread.start()

    def watch_group(self, purpose: str, ranks: tuple[int, ...], number: int) -> CallChecker:
        """Start checking a group's calls. `number` tells it from the job's other groups, alike on all members."""
        name = f"{purpose}-{number}"
        self._groups.append(CallChecker(self.board, self._blocking, name, ranks, self.rank))
        return self._groups[-1]

    def check_recorder(self) -> None:
        """Warn if the flight recorder cannot be read. Call it after the first collective."""
        self._waits.pending(self._waits.dump())

    def note_signal(self, number: int) -> None:
        self.board.note_signal(number)

    def forget_signal(self) -> None:
        self.board.store.set("signal", "")
        super().forget_signal()

    def stop_job(self) -> bool:
        self.board.raise_alarm(Alarm("stopped", self.rank))
        return True

    def report(self, error: BaseException) -> None:
        """Log `error` in full and raise the alarm. Only a rank's first error counts."""
        with self._reporting:  # or the main thread could exit while the checkpoint writer is still reporting
            if self._reported:
                return
            self._reported = True
            traceback.print_exception(error, file=self._log())
            self._log().flush()
            kind, text, stack = classify(error)
            self.board.post(self._status(waits.Location(stack), final=True))
            self.board.store.set(f"raised/{self.rank}", "")
            self.board.raise_alarm(Alarm(kind, self.rank, text, stack, self.step))
        if kind != "mistake":
            self._save_recorder(self._waits.dump(with_stacks=True))

    def poll(self, tick: int) -> str:
        """The watchdog's whole traffic with the store. Returns the kind of the job's first alarm, if there is one."""
        if not self._reported:  # or this would replace the final status
            self.board.post(self._status(waits.Location(self._waits.stack()), tick=tick))
        groups = list(self._groups)
        self._compiling.post(self._waits.frames(), tick)
        news = self.board.poll(*Compiling.KEYS, *(group.question_key for group in groups))
        self.signalled = news.signal
        sign, warning, *questions = news.values
        self._compiling.hear(sign, warning)
        try:
            for group, question in zip(groups, questions, strict=True):
                group.answer(question)
        except Mismatch as mismatch:
            self.board.raise_alarm(Alarm("mismatch", self.rank, str(mismatch), step=self.step))
            return "mismatch"
        return news.alarm

    def conclude(self, alarm: str) -> None:
        """Leave what the report needs: where this rank stands, and its flight recorder."""
        if alarm not in ("stopped", "mistake"):
            frames = self._waits.frames()
            dumps = self._waits.dump(with_stacks=True)
            if not self._reported:
                self.board.post(self._status(waits.location_of(frames, self._waits.pending(dumps)), final=True))
            for frame in frames:
                print("The job is ending. This rank stands at:", file=self._log())
                traceback.print_stack(frame, file=self._log())
            self._log().flush()
            self._save_recorder(dumps)
        self.board.store.set(f"concluded/{self.rank}", "")

    def _log(self) -> TextIO:
        assert self._log_file is not None
        return self._log_file

    def _run(self) -> None:
        try:
            self.conclude(self._watch())
        except dist.DistError:  # the store went with its launcher, so nobody is left to end this rank
            self._save_recorder(self._waits.dump(with_stacks=True))
            time.sleep(10 * TICK)
            os._exit(1)

    def _watch(self) -> str:
        """Poll and time this rank's waits until there is an alarm, and return its kind, or "" once closed."""
        for tick in count():
            # Ranks take turns in polling, except that each posts a status as soon as it starts.
            due = tick == 0 or (tick + self.rank) % self._ticks_a_poll == 0
            if due and (alarm := self.poll(tick)):
                return alarm
            name, limit = self._limit()
            if exceeded := self._waits.overdue(TICK, self._idle, limit, self.settings.setup_timeout):
                setting = f"guard.{name if exceeded == limit else 'setup_timeout'} of {exceeded:g} s"
                self.board.raise_alarm(Alarm("stall", self.rank, setting, step=self.step))
                break
            self._warn_if_idle(2 * limit)
            self._compiling.since += TICK
            if self._closed.wait(TICK):
                return ""
        return "stall"

    def _limit(self) -> tuple[str, float]:
        """The setting that says how long this rank may wait now, and its seconds."""
        # A rank that has finished compiling gets a whole `timeout` to catch up, and its news may take two polls.
        grace = max(self.settings.timeout, 3 * self._ticks_a_poll * TICK)
        for_compiling = self._compiling.since < grace and self.settings.setup_timeout > self.settings.timeout
        name = "setup_timeout" if self.patient or for_compiling else "timeout"
        return name, getattr(self.settings, name)

    def _warn_if_idle(self, limit: float) -> None:
        """Warn after `limit` seconds without progress. If all ranks are stuck alike, that may be just slow work."""
        self._idle += TICK
        before, self._idle_too_long = self._idle_too_long, self._idle >= limit
        if self._idle_too_long and not before:
            stack = self._waits.stack()
            where = stacks.users_lines(stack) or stack
            message = "No progress for %g s (%s), though no rank waits for another. Rank %d stands at %s."
            log.warning(message, limit, self.activity, self.rank, where[-1])

    def _status(self, position: waits.Location, *, final: bool = False, tick: int = 0) -> Status:
        return Status(self.rank, self.stage, self.step, self.activity, final=final, tick=tick, **position._asdict())

    def _save_recorder(self, dumps: dict[str, recorder.Dump]) -> None:
        # The failure may be a full disk, and then the report matters more than the dump.
        with self._recording, suppress(OSError):
            if not self._recorded:
                self._recorded = True
                for backend, dump in dumps.items():
                    (self.logs / RECORDER_FOLDER / backend).mkdir(parents=True, exist_ok=True)
                    (self.logs / RECORDER_FOLDER / backend / f"rank_{self.rank}").write_bytes(pickle.dumps(dump))


def classify(error: BaseException) -> tuple[Kind, str, list[stacks.Line]]:
    """The kind, the text and the stack of the alarm for `error`."""
    if isinstance(error, PipelineError):
        return "mistake", str(error), []
    if isinstance(error, Mismatch):
        return "mismatch", str(error), []
    if isinstance(error, RunError):
        return "raised", str(error), []
    text = "".join(traceback.format_exception_only(error)).rstrip()
    if "Too many open files" in text:
        text += "\nRaise the hard limit on open files: `ulimit -Hn` shows it."
    broken = isinstance(error, RuntimeError | CheckpointException) and _BROKEN_CONNECTION.search(text)
    return "disconnected" if broken else "raised", text, stacks.raised_at(error)
