"""`harness doctor`: can this machine, or this allocation, run a job?"""

from harness.commands.doctor.examination import Diagnosis, examine
from harness.commands.doctor.findings import Finding

__all__ = ["Diagnosis", "Finding", "examine"]
