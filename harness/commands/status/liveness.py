"""Telling a live job from one whose launcher is gone."""

import errno
import os
import socket
import time
from pathlib import Path
from typing import Any

import psutil

from harness.commands.status.reading import field

SILENCE = 120.0
"""Seconds without a heartbeat after which a job counts as gone. NFS may show a file as it was a minute ago."""


def is_locked(folder: Path) -> bool:
    """Whether a process holds the run folder. Taking the lock to find out could refuse a job that starts just then."""
    try:
        with (folder / ".lock").open("rb") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except OSError as error:  # other errors come from file systems that have no locks
                return error.errno in (errno.EACCES, errno.EAGAIN)
    except OSError:
        pass
    return False


def silence(job: dict[str, Any]) -> float:
    """The seconds since the job's last heartbeat."""
    return time.time() - (field(job, "seen", float) or 0)


def seems_alive(folder: Path, job: dict[str, Any]) -> bool:
    """Judge by heartbeat and process, for file systems that have no locks or keep them to each host."""
    if abs(silence(job)) > SILENCE:
        return False
    if field(job, "host", str) != socket.gethostname():
        return True
    try:
        is_there = psutil.Process(field(job, "pid", int) or 0).status() != psutil.STATUS_ZOMBIE
        return is_there and folder.samefile(field(job, "folder", str) or "")  # a copy has no job of its own
    except (psutil.Error, OSError, ValueError, OverflowError):
        return False
