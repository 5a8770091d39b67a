"""What a rank says it is doing."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import count

from harness.distributed.guard.calls import CallChecker
from harness.pipeline import GuardSettings


class Tracker:
    """The part of the guard that the loops talk to.

    By itself it serves a script that trains in one process, which has no peers to wait for and needs no watchdog.
    """

    def __init__(self, rank: int, settings: GuardSettings) -> None:
        self.rank, self.settings = rank, settings
        self.stage = ""
        self.step: int | None = None
        self.activity = "start-up"
        self.patient = True
        """Whether `setup_timeout` applies rather than `timeout`."""
        self.signalled = 0
        """The signal that some rank or launcher got as a request to stop, once this rank has heard of it."""
        self.numbers = count()
        """Names for the job's groups in the store. All ranks draw from it in the same order."""
        self._groups: list[CallChecker] = []
        self._idle = 0.0

    def begin(self, activity: str, *, part: Hashable = None, patient: bool = False) -> None:
        """Note that all ranks begin a piece of work, which is expected to make the calls that it made last time.

        Where one activity has pieces that make different calls, `part` tells them apart.
        """
        self.activity, self.patient, self._idle = activity, patient, 0.0
        for group in self._groups:
            group.restart((activity, part))

    @contextmanager
    def patiently(self, activity: str) -> Iterator[None]:
        """Interrupt the current activity with one that may take up to `setup_timeout`."""
        interrupted, was_patient = self.activity, self.patient
        self.begin(activity, patient=True)
        yield
        self.begin(interrupted, part=f"after {activity}", patient=was_patient)

    def note_signal(self, number: int) -> None:
        """Record the signal that stops the job. The first one counts."""
        self.signalled = self.signalled or number

    def forget_signal(self) -> None:
        """Forget the signal once all ranks have stopped, since a script may catch that and call a Trainer again."""
        self.signalled = 0

    def stop_job(self) -> bool:
        """Have all ranks ended now, whatever they are doing. Returns whether there is anyone to do so."""
        return False

    def report(self, error: BaseException) -> None:
        """Tell the other ranks of an error. A process that is alone only needs to raise it."""
