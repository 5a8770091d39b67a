"""The guard, which ends a job that would hang and says why. Its other half is the supervisor in `harness.launch`."""

from harness.distributed.guard.watchdog import Guard

__all__ = ["Guard"]
