"""Watching a launcher's ranks until the job is done, stopped or has failed."""

import json
import logging
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import count
from types import FrameType

from torch.distributed import DistError

from harness.distributed.guard.board import Alarm
from harness.distributed.guard.stacks import Line
from harness.launch import dumps, postmortem, report
from harness.launch.fork_server import ForkServer
from harness.launch.heartbeats import POLL, Heartbeats, RankSilence
from harness.launch.processes import Processes
from harness.launch.rank import Job
from harness.launch.rendezvous import Rendezvous
from harness.layout import name_ranks
from harness.training.stopping import STOP_SIGNALS, heeded

_SHORTEST_PAUSE = 0.002
_SHORTEST_START = 60.0
"""Seconds that a rank gets for its imports, however short `guard.setup_timeout` is."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """How a job ended."""

    status: int
    """The exit status: 0 done, 1 failed, 2 a mistake of the user's, 128 + signal stopped."""
    report: str = ""
    rank: int | None = None
    """The rank whose exception ended the job."""
    echo: bool = False
    """Whether another launcher prints this report to the same place."""
    exception: str = ""
    """If one ended the job: a text that is the same whenever that exception recurs."""
    lacks_launcher: bool = False
    """Whether a launcher of the job is gone."""
    signal: int = 0
    """The signal that asked the job to stop, even if it then failed or finished instead."""


class Supervisor:
    """Starts one launcher's ranks, passes signals on to them, and ends them when any rank or launcher raises an alarm.

    It does no training itself, so it can always see a rank's death and write the report.
    """

    def __init__(
        self, job: Job, rendezvous: Rendezvous, signals: list[int] | None = None, server: ForkServer | None = None
    ) -> None:
        """`signals` are the stop signals that the caller has caught so far. Further ones are added to that list."""
        self._job, self._board, self._cluster = job, rendezvous.board, rendezvous.cluster
        self._ranks, guard = self._cluster.ranks, job.guard
        self._processes = Processes(job, self._ranks, server)
        self._heartbeats = Heartbeats(self._board, job.places, self._ranks, guard.timeout, guard.setup_timeout)
        self._signals = [] if signals is None else signals
        self._exited: set[int] = set()
        self._unanswered = 0.0
        self._log_starts = {rank: job.log(rank).stat().st_size for rank in self._ranks if job.log(rank).exists()}

    def run(self) -> Outcome:
        # A call to a store whose host has lost power never returns, so calls are left to a thread that can be given up.
        outcome: Future[Outcome] = Future()
        with catching_signals(self._signals), self._processes:
            threading.Thread(target=self._supervise, args=(outcome,), name="harness-supervisor", daemon=True).start()
            while not wait([outcome], POLL).done:
                self._unanswered += POLL
                if self._unanswered > self._heartbeats.patience and not self._cluster.hosts_store:
                    return self._without_store()
        return outcome.result()

    def _supervise(self, result: Future[Outcome]) -> None:
        outcome = None
        try:
            outcome = self._watch()
            outcome = replace(outcome, echo=not self._is_first_to_print(), signal=self._board.poll().signal)
            self._leave()
        except DistError:
            result.set_result(outcome or self._without_store())
        except Exception as error:  # noqa: BLE001 - raised in the waiting thread
            result.set_exception(error)
        else:
            result.set_result(outcome)

    def _watch(self) -> Outcome:
        silence = RankSilence(self._board, len(self._job.places), self._job.guard.timeout)
        time_to_start = max(self._job.guard.setup_timeout, _SHORTEST_START)
        forwarded, elapsed = False, 0.0
        while True:
            waited = self._pause(self._heartbeats.interval, until_signal=not forwarded)
            if elapsed < time_to_start <= elapsed + waited:
                self._name_ranks_that_never_started()
            elapsed += waited
            if self._signals and not forwarded:
                forwarded = True
                self._forward_signal()
            if self._signals.count(signal.SIGINT) > 1:
                self._board.raise_alarm(Alarm("stopped", self._ranks.start))
            if alarm := self._heartbeats.beat(waited):
                return self._stopped() if alarm == "stopped" else self._fail(alarm)
            if len(self._exited) == len(self._ranks):
                return self._stopped() if self._board.read("stopped") is not None else Outcome(0)
            if self._cluster.leads and silence.has_just_begun(waited):
                self._warn_of_silence(silence.timeout)

    def _pause(self, seconds: float, *, until_signal: bool = False) -> float:
        """Wait for up to `seconds` or until a rank exits, and return for how long. Raises the alarm for a death."""
        waited = 0.0
        while True:
            self._unanswered = 0
            began = time.monotonic()
            self._processes.wait(POLL)
            exits = {rank: code for rank, code in self._processes.exits().items() if rank not in self._exited}
            if not exits:  # the wait ends at once for a rank that is exiting, but cannot be reaped yet
                time.sleep(_SHORTEST_PAUSE)
            waited += min(time.monotonic() - began, POLL)  # any more was a suspension, which does not count
            for rank, code in exits.items():
                self._exited.add(rank)
                if self._board.read(f"done/{rank}") is None:
                    self._board.raise_alarm(report.death(rank, code, self._last_words(rank), self._job))
            if exits or waited >= seconds or (until_signal and self._signals):
                return waited

    def _pause_after_alarm(self) -> float:
        waited = self._pause(self._heartbeats.interval / 8)
        self._heartbeats.beat(waited, alarmed=True)
        return waited

    def _forward_signal(self) -> None:
        self._board.note_signal(self._signals[0])
        if self._signals[0] == signal.SIGINT:
            log.info("Stopping after this step. Press Ctrl-C again to stop at once.")
        for rank in self._ranks:  # not as SIGINT, which they would count as a second Ctrl-C
            self._processes.send(signal.SIGUSR1, rank)

    def _name_ranks_that_never_started(self) -> None:
        """Raise the alarm for ranks that hang before their watchdog starts. If all do, no peer would notice."""
        if missing := sorted(set(self._ranks) - self._board.statuses(self._ranks).keys()):
            text = f"{name_ranks(missing)} did not start within guard.setup_timeout"
            self._board.raise_alarm(Alarm("lost", missing[0], text))

    def _warn_of_silence(self, seconds: float) -> None:
        rank = self._ranks.start
        stacks = dumps.parse(dumps.take({rank: self._processes.family(rank)[:1]})[rank])
        log.warning("%s", report.silence(seconds, rank, stacks, self._board.statuses([rank]).get(rank)))

    def _fail(self, alarm: str) -> Outcome:
        if alarm == "stall":
            self._dump_stacks()
        patience = postmortem.patience(len(self._job.places))
        outcome, waited = self._obtain_report()
        while waited < patience and not self._ranks_have_concluded(outcome.rank):
            waited += self._pause_after_alarm()
        return outcome

    def _obtain_report(self) -> tuple[Outcome, float]:
        """The job's report, and the seconds that it took. The first launcher to ask writes it for all."""
        waited = 0.0

        def pause() -> float:
            nonlocal waited
            seconds = self._pause_after_alarm()
            waited += seconds
            return seconds

        for attempt in count():
            first = int(self._board.store.compare_set(f"reporter/{attempt}", "", str(self._ranks.start)))
            if first == self._ranks.start:
                break
            reporter = range(first, first + len(self._ranks))
            self._heartbeats.watch([reporter])
            while reporter in self._heartbeats.watched and not self._board.store.check(["report"]):
                pause()
            if published := self._board.read("report"):
                return Outcome(**json.loads(published)), waited
        self._heartbeats.watch(self._heartbeats.launchers)
        cause, text = postmortem.investigate(self._board, self._job, pause)
        outcome = Outcome(
            2 if cause.kind == "mistake" else 1,
            text,
            cause.rank,
            exception=report.fingerprint(cause),
            lacks_launcher=self._heartbeats.any_is_lost(),
        )
        self._board.store.set("report", json.dumps(asdict(outcome)))
        return outcome, waited

    def _ranks_have_concluded(self, culprit: int | None) -> bool:
        """Whether each has saved its flight recorder, and one that raised is through its `on_exception` hooks."""
        running = [rank for rank in self._ranks if rank not in self._exited]
        if culprit in running and self._board.read(f"raised/{culprit}") is not None:
            return False
        return not running or self._board.store.check([f"concluded/{rank}" for rank in running])

    def _dump_stacks(self) -> None:
        for rank, text in dumps.take({rank: self._processes.family(rank) for rank in self._ranks}).items():
            self._board.store.set(f"dumps/{rank}", text)
            with self._job.log(rank).open("a", encoding="utf-8") as file:
                file.write(text)

    def _last_words(self, rank: int) -> list[Line]:
        """The stack that a rank left in its log as it crashed, if any."""
        if not self._job.log(rank).exists():
            return []
        with self._job.log(rank).open("rb") as file:
            file.seek(max(self._log_starts.get(rank, 0), self._job.log(rank).stat().st_size - 2**20))
            return (dumps.parse(file.read().decode(errors="replace")) or [[]])[-1]

    def _stopped(self) -> Outcome:
        number = self._board.poll().signal
        return Outcome(128 + number, f"Stopped by {signal.Signals(number).name}. The same command continues the run.")

    def _without_store(self) -> Outcome:
        places, first = self._job.places, self._ranks.start
        text = f"node 0 ({places[0].host}), which runs rank 0 and the job's store, is gone or cannot be reached"
        echo = any(place.node == places[first].node for place in places[1:first])
        return Outcome(1, report.write([Alarm("lost", 0, text)], {}, {}, self._job), echo=echo, lacks_launcher=True)

    def _is_first_to_print(self) -> bool:
        """Whether this launcher prints the report: the first of its node, or under Slurm of the whole job."""
        audience = "job" if self._cluster.kind == "slurm" else self._job.places[self._ranks.start].node
        return self._board.store.add(f"printed/{audience}", 1) == 1

    def _leave(self) -> None:
        """The first launcher keeps the store open until the others have read what they need, or are gone."""
        alarmed = bool(self._board.poll().alarm)
        patience = 3 * postmortem.patience(len(self._job.places)) if alarmed else self._job.guard.setup_timeout
        while self._cluster.leads and self._heartbeats.watched and patience > 0:
            waited = self._pause(self._heartbeats.interval / 8)
            self._heartbeats.beat(waited, alarmed=alarmed)
            patience -= waited
        self._heartbeats.leave()


@contextmanager
def catching_signals(caught: list[int]) -> Iterator[None]:
    """Add to `caught` the stop signals that this launcher gets meanwhile."""

    def note(number: int, frame: FrameType | None) -> None:
        caught.append(number)

    numbers = heeded(STOP_SIGNALS) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
