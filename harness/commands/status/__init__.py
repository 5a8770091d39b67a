"""`harness status`: what the run folders say of their runs. It only reads, takes no lock and imports no torch."""

from harness.commands.status.differences import differences
from harness.commands.status.runs import Run, read_run, status

__all__ = ["Run", "differences", "read_run", "status"]
