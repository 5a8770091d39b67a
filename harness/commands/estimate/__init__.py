"""`harness estimate`: one rank's real step, on tensors without values and a process group without peers.

`dry_run.py` runs a stage, in a process that `process.py` starts. `hollow.py` takes the values out of its operators,
`memory.py`, `flops.py` and `traffic.py` count, and `meter.py` turns the counts into `Figures`.
"""

from harness.commands.estimate.pipeline import USABLE_SHARE, Estimate, StageEstimate, estimate

__all__ = ["USABLE_SHARE", "Estimate", "StageEstimate", "estimate"]
