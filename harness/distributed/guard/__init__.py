"""The guard, which ends a job that would hang and says why. Its other half is in `harness.launch`."""

from harness.distributed.guard.tracker import Tracker
from harness.distributed.guard.watchdog import Guard

__all__ = ["Guard", "Tracker"]
