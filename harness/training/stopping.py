"""Signals that ask a run to stop."""

import os
import signal
from types import FrameType

from lightning.pytorch.utilities.exceptions import SIGTERMException

from harness.distributed.guard import Guard
from harness.distributed.guard.board import Alarm

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class Stopped(SIGTERMException):
    """All ranks have agreed to stop, and whatever there was to save is saved."""


class StopRequest:
    """A signal only sets a flag while there is training to save; the ranks agree on it between steps."""

    def __init__(self, guard: Guard) -> None:
        self.requested = False
        self.deferred = False
        """Whether to wait for the end of the step. Otherwise a signal ends the job at once."""
        self._guard, self._pid = guard, os.getpid()
        self._interrupted = False
        for number in STOP_SIGNALS:
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a fork that inherited this handler, and must not touch the store's connection
            if number == signal.SIGTERM:
                os._exit(0)
            return
        again = number == signal.SIGINT and self._interrupted
        self._interrupted |= number == signal.SIGINT
        self.requested = True
        self._guard.board.note_signal(number)
        if again or not self.deferred:
            self._guard.board.raise_alarm(Alarm("stopped", self._guard.rank))
