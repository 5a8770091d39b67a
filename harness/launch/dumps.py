"""Stacks that no watchdog can take: of a loader's workers, and of a rank that holds the interpreter's lock.

faulthandler writes a stack a word at a time, so processes that shared a file would garble each other's. A rank and each
of its forks therefore dump into a nameless file of their own, which the launcher reads through /proc.
"""

import faulthandler
import os
import re
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from harness.compat import system
from harness.distributed.guard.stacks import Line, within_rank

_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)  # scripts have uses for the others: submitit takes SIGUSR2
_NAME = "harness-stack"
_POLLS, _POLL = 10, 0.1


def offer() -> None:
    """Let the launcher ask this process, and any fork of it, for the stacks of its threads."""
    if not system.LINUX:
        return
    descriptor = system.memory_file(_NAME)
    faulthandler.register(_SIGNAL, descriptor, all_threads=True)

    def use_own_file() -> None:
        own = system.memory_file(_NAME)
        os.dup2(own, descriptor, inheritable=False)
        os.close(own)

    os.register_at_fork(after_in_child=use_own_file)


def take(families: Mapping[int, Sequence[psutil.Process]]) -> dict[int, str]:
    """Ask each rank's processes for their stacks, and return what they wrote, by rank."""
    pids = [process.pid for family in families.values() for process in family]
    earlier = {pid: len(_read(pid)) for pid in pids}
    # A rank that asks has given its stack already, and faulthandler may crash on the threads that are running in it.
    asked = [pid for pid in pids if pid != os.getpid() and _request(pid)]
    texts: dict[int, str] = {}
    for _ in range(_POLLS):
        time.sleep(_POLL)
        before, texts = texts, {pid: _read(pid)[earlier[pid] :] for pid in asked}
        if texts == before and all(text.endswith("\n") for text in texts.values()):
            break
    return {
        rank: "".join(f"Process {each.pid}: {texts[each.pid]}\n" for each in family if texts.get(each.pid))
        for rank, family in families.items()
    }


def parse(text: str) -> list[list[Line]]:
    """The stacks that faulthandler wrote into `text`, each outermost first."""
    stacks = []
    for block in re.findall(r"most recent call first\):\n((?:  File .*\n)+)", text):
        rows = re.findall(r'File "(.*)", line (\d+) in (.*)', block)
        stacks.append(within_rank(Line(file, int(number), function) for file, number, function in reversed(rows)))
    return list(filter(None, stacks))


def _request(pid: int) -> bool:
    """Ask a process for its stack if it offers one, and say whether it does. The signal would kill any other."""
    with suppress(ProcessLookupError):
        if _file(pid):
            os.kill(pid, _SIGNAL)
            return True
    return False


def _read(pid: int) -> str:
    with suppress(OSError):
        if file := _file(pid):
            return file.read_text(errors="replace")
    return ""


def _file(pid: int) -> Path | None:
    for link in Path(f"/proc/{pid}/fd").glob("*"):
        with suppress(OSError):
            if link.readlink().name.startswith(f"memfd:{_NAME}"):
                return link
    return None
