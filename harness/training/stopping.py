"""Signals that ask a run to stop."""

import os
import signal
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from lightning.pytorch.utilities.exceptions import SIGTERMException

from harness.distributed.guard import Tracker

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


def heeded(numbers: Collection[int]) -> list[int]:
    """`numbers` without SIGHUP if that is ignored, as under `nohup`, which asks for the job to outlive its terminal."""
    return [each for each in numbers if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN]


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """In this thread. A process that it starts meanwhile inherits the block."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Stopped(SIGTERMException):
    """All ranks have agreed to stop, and whatever there was to save is saved."""


class StopRequest:
    """A signal only sets a flag while there is training to save; the ranks agree on it between steps."""

    def __init__(self, guard: Tracker) -> None:
        self.number = 0
        """The first signal that this process got."""
        self.deferred = False
        """Whether to wait for the end of the step. Otherwise a signal ends the job at once."""
        self.listens = False
        self._guard, self._pid = guard, os.getpid()
        self._interrupted = self._raised = False
        self._users: dict[int, Any] = {}

    @property
    def requested(self) -> bool:
        return bool(self.number)

    def listen(self, numbers: Collection[int] = STOP_SIGNALS) -> None:
        """Handle these signals from now on."""
        self.listens = True
        for number in heeded(numbers):
            signal.signal(number, self._handle)

    @contextmanager
    def listening(self, numbers: Collection[int]) -> Iterator[None]:
        """Handle these signals for a while, in a process that is the user's.

        As in Lightning, a handler of the script's own is called too for SIGTERM, and keeps any other signal to itself.
        """
        if threading.current_thread() is not threading.main_thread():
            numbers = ()
        before = {number: signal.getsignal(number) for number in numbers}
        unclaimed = (signal.SIG_DFL, signal.default_int_handler)
        taken = [number for number in numbers if before[number] in unclaimed or number == signal.SIGTERM]
        self._users = {number: before[number] for number in taken if before[number] not in unclaimed}
        self.listen(taken)
        try:
            yield
        finally:
            for number in taken:
                signal.signal(number, before[number] or signal.SIG_DFL)

    def at_once(self) -> None:
        """End the job whatever its main thread is doing. Any thread may call this."""
        if self._guard.stop_job():
            return
        if threading.current_thread() is not threading.main_thread():
            self.deferred = False
            signal.pthread_kill(threading.main_thread().ident or 0, self.number)
        elif not self._raised:
            self._raised = True
            raise Stopped(128 + self.number)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a fork that inherited this handler, and must not touch the store's connection
            if number == signal.SIGTERM:
                os._exit(0)
            return
        again = number == signal.SIGINT and self._interrupted
        self._interrupted |= number == signal.SIGINT
        self.number = self.number or number
        self._guard.note_signal(number)
        if callable(users := self._users.pop(number, None)):
            users(number, frame)
        if again or not self.deferred:
            self.at_once()
