"""Where launchers and ranks write: the terminal, or a rank's log."""

import faulthandler
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from harness.errors import printable
from harness.launch import streams

_LOGGERS = ("harness", "harness_plugins")


class _Terminal(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time, so that a progress bar can make room."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        if sys.stderr is not None:
            sys.stderr.write(f"{prefix}{printable(record.getMessage())}\n")
            sys.stderr.flush()


@contextmanager
def to_terminal(quiet: bool, *, speaks: bool = True) -> Iterator[None]:
    """Send our log records to the terminal for a while, and then put the loggers back as they were.

    Of a script's ranks, which all share the terminal, only the first `speaks`.
    """
    loggers, handler = [logging.getLogger(name) for name in _LOGGERS], _Terminal()
    wanted = logging.WARNING if quiet else logging.INFO
    if not speaks:
        wanted = logging.ERROR
    before = [(logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(wanted)
        logger.propagate = False
    try:
        with streams.outlasting_readers():
            yield
    finally:
        for logger, (level, logger.propagate) in zip(loggers, before, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)


def to_log(path: Path, *, keep_terminal: bool) -> TextIO:
    """Send a rank's output to its log at `path`, for the rest of its life."""
    log = path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")
    faulthandler.disable()  # it may count as enabled, though Lightning's Trainer has reset its signals in our parent
    faulthandler.enable(log, all_threads=False)
    handler = logging.StreamHandler(log)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    handlers: list[logging.Handler] = [handler]
    if keep_terminal:
        streams.outlast_readers()
        sys.stdin = open(0, closefd=False)  # noqa: SIM115 - multiprocessing takes it away, and debuggers need it
        handlers.insert(0, _Terminal())  # first, since the log may be on a file system that hangs
    else:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        sys.stdout = sys.stderr = log
    for logger in map(logging.getLogger, _LOGGERS):
        logger.handlers, logger.propagate = list(handlers), False
        logger.setLevel(logging.INFO)
    return log
