"""Collecting what the ranks of a failed job have to say. One launcher does so, and the others take its report."""

from collections.abc import Callable

from harness.distributed.guard.board import Alarm, Board, Status, poll_interval
from harness.distributed.guard.watchdog import TICK
from harness.launch import dumps, report
from harness.launch.rank import Job

_EXCEPTION_PATIENCE = 0.6
"""Seconds for a launcher to notice that the rank died whose loader's worker was reported dead."""
_CAUSE_PATIENCE = 2.0
"""Further seconds in which the cause of a broken connection may show, such as a node that is lost."""


def patience(world_size: int) -> float:
    """Seconds after an alarm within which every rank that can answer has done so."""
    return 2 + 2 * poll_interval(world_size, TICK)


def investigate(board: Board, job: Job, pause: Callable[[], float]) -> tuple[Alarm, str]:
    """The cause of the failure and its report. `pause` waits a moment, and returns for how many seconds.

    It hears all ranks, since the first alarm is often only an effect of the cause.
    """
    everyone = range(len(job.places))
    statuses: dict[int, Status] = {}
    waited = 0.0
    while True:
        waited += pause()
        alarms = board.alarms()
        statuses |= board.statuses(rank for rank in everyone if rank not in statuses or not statuses[rank].final)
        cause = report.cause(alarms)
        stalled = report.stalled(statuses, job)[: report.MOST_STALLED] if cause.kind == "stall" else []
        if _has_heard_enough(cause, alarms, statuses, len(everyone), waited):
            dumped = board.store.check([f"dumps/{rank}" for rank in stalled]) if stalled else True
            if dumped or waited > patience(len(everyone)):
                break
    stacks = {rank: dumps.parse(board.read(f"dumps/{rank}") or "") for rank in stalled}
    return cause, report.write(alarms, statuses, stacks, job)


def _has_heard_enough(cause: Alarm, alarms: list[Alarm], statuses: dict[int, Status], size: int, waited: float) -> bool:
    if cause.kind in ("mistake", "raised", "mismatch", "lost"):
        return waited >= _EXCEPTION_PATIENCE
    heard = {rank for rank, status in statuses.items() if status.final}
    gone = {alarm.rank for alarm in alarms if alarm.kind in ("died", "aborted")}
    if len(heard | gone) == size and cause.kind != "disconnected":
        return True
    may_be_an_effect = cause.kind in ("disconnected", "aborted")
    return waited > patience(size) + _CAUSE_PATIENCE * may_be_an_effect
