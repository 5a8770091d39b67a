"""The closing report of a failed job: who is at fault, when, and in which of the user's lines."""

import re
import signal
from collections.abc import Mapping, Sequence
from typing import get_args

from harness.compat.loaders import LOADER_FILE, WORKER_FUNCTION
from harness.distributed.guard.board import Alarm, Kind, Status
from harness.distributed.guard.stacks import Line, in_native_thread, is_rank_root, is_users, users_lines
from harness.distributed.world import CONNECTING
from harness.launch.rank import Job
from harness.layout import name_ranks

MAX_LINES = 40
MOST_STALLED = 3
"""How many of the stalled ranks are shown in full."""
Dumps = Mapping[int, list[list[Line]]]
"""By rank, the stacks that its threads and its forks dumped."""


def cause(alarms: Sequence[Alarm]) -> Alarm:
    """The first alarm of the most telling kind. A rank that dies after the first fault is an effect of it."""
    if alarms[0].kind in ("mistake", "raised", "mismatch"):
        worker_died = "DataLoader worker" in alarms[0].text
        if not (worker_died and any(alarm.kind == "died" for alarm in alarms)):
            return alarms[0]
    return min(alarms, key=lambda alarm: get_args(Kind).index(alarm.kind))


def fingerprint(alarm: Alarm) -> str:
    """What an exception has in common with its recurrence: its line and its words. Empty for a death or a stall.

    Numbers are left out, since a step, a rank, an address or an amount of free memory seldom comes twice.
    """
    if alarm.kind not in ("raised", "mismatch"):
        return ""
    words = ["#" if re.search(r"\d", word) else word for word in alarm.text.split()]
    return " ".join([*map(str, users_lines(alarm.stack)[-1:]), *words])


def death(rank: int, code: int, last_words: list[Line], job: Job) -> Alarm:
    """The alarm for a rank that ended unasked, with the exit status `code`."""
    if code >= 0:
        return Alarm("died", rank, f"exited with status {code} before the run was over", last_words)
    names = {each.value: each.name for each in signal.Signals}  # most real-time signals have none
    text = f"was killed by {names.get(-code, f'signal {-code}')}"
    if -code == signal.SIGKILL:
        text += "\nThe kernel sends SIGKILL when memory runs out: check `dmesg` and the job's memory limit."
    if -code == signal.SIGABRT and job.uses_nccl:
        # Then this rank may be a mere survivor, so any other death and any lost node must outrank it.
        text += "\nNCCL aborts a rank after a CUDA error and when a peer cannot be reached; its output says which."
        return Alarm("aborted", rank, text, last_words)
    return Alarm("died", rank, text, last_words)


def stalled(statuses: Mapping[int, Status], job: Job) -> list[int]:
    """The ranks that wait for no peer, and so hold the others up."""
    return [rank for rank in range(len(job.places)) if rank not in statuses or not statuses[rank].waits_in]


def silence(seconds: float, rank: int, dumped: Sequence[list[Line]], status: Status | None) -> str:
    """The warning that no rank reports any more, with the whereabouts of `rank`."""
    heading = (
        f"No rank has reported for {seconds:g} s: each is stopped, or holds the interpreter's lock in native code. "
        f"Rank {rank}:"
    )
    return "\n".join([heading, *_unanswering(dumped, status)])


def write(alarms: Sequence[Alarm], statuses: Mapping[int, Status], dumps: Dumps, job: Job) -> str:
    alarm = cause(alarms)
    if alarm.kind == "mistake":
        return alarm.text
    status = statuses.get(alarm.rank)
    who = f"rank {alarm.rank}{_node(alarm.rank, job)}"
    if alarm.kind == "stall":
        body = _stall(alarm, statuses, dumps, job)
    elif alarm.kind in ("died", "aborted"):
        first, *hint = alarm.text.splitlines()
        seen = [] if alarm.stack or not status else _last_seen(status)
        body = [f"{who} {first}", *_users(alarm.stack), *seen, *hint, *_others(statuses, {alarm.rank})]
    elif alarm.kind in ("mismatch", "lost"):
        body = alarm.text.splitlines()
    elif alarm.stack:
        body = [f"{who} raised:", *_users(alarm.stack, depth=5), *_shorten(alarm.text.splitlines(), 24)]
    else:
        body = f"{who}: {alarm.text}".splitlines()
    has_log = alarm.kind in ("raised", "died", "aborted") and job.log(alarm.rank).exists()
    logs = job.log(alarm.rank) if has_log else job.logs
    return "\n".join([_heading(alarm, statuses), *_shorten(body, MAX_LINES - 2), f"Full traces: {logs}"])


def _heading(alarm: Alarm, statuses: Mapping[int, Status]) -> str:
    heard = [each for each in statuses.values() if each.final] or list(statuses.values())
    status = next((each for each in heard if each.rank == alarm.rank), heard[0] if heard else None)
    step = alarm.step if alarm.step is not None else status.step if status else None
    stage = f" in stage {status.stage!r}" if status and status.stage else ""
    activity = f" ({status.activity})" if status else ""
    return f"The run failed{stage}{'' if step is None else f' at step {step}'}{activity}."


def _stall(alarm: Alarm, statuses: Mapping[int, Status], dumps: Dumps, job: Job) -> list[str]:
    behind = stalled(statuses, job)
    if not behind:
        return [f"No progress within {alarm.text}: {_deadlock(statuses, job)}.", *_others(statuses, set())]
    lines = [f"{name_ranks(behind)} kept the others waiting beyond {alarm.text}."]
    for rank in behind[:MOST_STALLED]:
        lines += _stalled_rank(f"rank {rank}{_node(rank, job)}", statuses.get(rank), dumps.get(rank, []))
    return [*lines, *_others(statuses, set(behind))]


def _deadlock(statuses: Mapping[int, Status], job: Job) -> str:
    """The verdict when every rank waits."""
    if any(status.activity == CONNECTING for status in statuses.values()):
        if job.uses_nccl:
            return "NCCL cannot connect the ranks; check NCCL_SOCKET_IFNAME and the firewall, with NCCL_DEBUG=INFO"
        return "gloo cannot connect the ranks; check GLOO_SOCKET_IFNAME and the firewall"
    *smaller, largest = sorted(_sides(statuses), key=len)
    odd = sorted(status.rank for side in smaller for status in side)
    if not odd:
        return "all ranks wait in one call, so the network or a device may be at fault"
    if len(largest) > len(odd):
        return f"{name_ranks(odd)} skipped a collective or called another"
    return "the ranks wait in different collectives, and no majority shows which is wrong"


def _stalled_rank(who: str, status: Status | None, dumped: Sequence[list[Line]]) -> list[str]:
    if not (status and status.final):
        return [
            f"{who} does not answer: it is stopped, or stuck outside of Python's control",
            *_unanswering(dumped, status),
        ]
    if status.gpu_behind:
        return [
            f"The GPU of {who} hangs: it has not reached {status.gpu_behind}, which the host issued at:",
            *_where(status.stack),
            "An earlier kernel has not finished; check `nvidia-smi`, and `dmesg` for Xid errors.",
        ]
    if any(line.file == LOADER_FILE for line in status.stack):
        return [
            f"{who} stands in its loader at:",
            *(_workers(list(filter(_is_workers, dumped))) or _where(status.stack)),
        ]
    return [f"{who} stands at:", *_where(status.stack)]


def _unanswering(dumped: Sequence[list[Line]], status: Status | None) -> list[str]:
    """Where a rank stands whose watchdog does not run. A stopped one cannot even dump its stack."""
    own = [stack for stack in dumped if not _is_workers(stack)]
    main = [stack for stack in own if is_rank_root(stack[0])]
    if threads := main + list(filter(in_native_thread, own)):
        return _where([line for stack in threads for line in stack])
    return _last_seen(status) if status else []


def _last_seen(status: Status) -> list[str]:
    """The lines that say where a rank last reported from, which may be seconds ago."""
    step = "" if status.step is None else f", step {status.step}"
    return _users(status.stack, f"last seen ({status.activity}{step}) at ", 1)


def _is_workers(stack: Sequence[Line]) -> bool:
    return any(line.function == WORKER_FUNCTION for line in stack)


def _workers(stacks: Sequence[Sequence[Line]]) -> list[str]:
    """The lines that say where a loader's workers stand, grouped by place. Idle workers are left out."""
    places: dict[tuple[str, ...], list[Sequence[Line]]] = {}
    for stack in stacks:
        work = stack[max(i for i, line in enumerate(stack) if line.function == WORKER_FUNCTION) :]
        places.setdefault(tuple(_users(work, depth=1)), []).append(work)
    return [
        text
        for alike in places.values()
        for text in _users(alike[0], "its worker at " if len(alike) == 1 else f"{len(alike)} workers at ", 1)
    ]


def _sides(statuses: Mapping[int, Status]) -> list[list[Status]]:
    sides: dict[object, list[Status]] = {}
    for status in statuses.values():
        if status.waits_in:
            sides.setdefault((status.waits_in, *_users(status.stack, depth=1)), []).append(status)
    return list(sides.values())


def _others(statuses: Mapping[int, Status], without: set[int]) -> list[str]:
    lines = []
    for side in sorted(_sides({rank: each for rank, each in statuses.items() if rank not in without}), key=len):
        verb = "wait" if len(side) > 1 else "waits"
        lines.append(f"{name_ranks([each.rank for each in side])} {verb} in {side[0].waits_in}")
        lines += _users(side[0].stack, depth=1)
    return lines


def _where(stack: Sequence[Line]) -> list[str]:
    return _users(stack) or [f"  {stack[-1]}"]


def _users(stack: Sequence[Line], prefix: str = "", depth: int = 3) -> list[str]:
    """The innermost of the user's lines, those of libraries and bundled plugins only if there is room."""
    lines = [line for line in stack if is_users(line.file)]
    own = [line for line in users_lines(lines) if "-packages/" not in line.file][-depth:]
    shown = own + [line for line in lines[-1:] if line not in own and (depth > 1 or not own)]
    return [text for line in shown for text in (f"  {prefix}{line}", f"    {line.source}") if text.strip()]


def _node(rank: int, job: Job) -> str:
    place = job.places[rank]
    return f" (node {place.node}, {place.host})" if job.places[-1].node else ""


def _shorten(lines: list[str], most: int) -> list[str]:
    if len(lines) <= most:
        return lines
    return [*lines[: most // 2], f"... {len(lines) - most + 1} lines left out ...", *lines[-(most - most // 2 - 1) :]]
