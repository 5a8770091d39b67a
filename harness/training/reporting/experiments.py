"""Weights & Biases runs: one for each stage, closed with the outcome that the stage had.

Lightning never closes one. The next stage would then log its steps into the same run, and the process's exit would
close it as a success whatever happened.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, WandbLogger

from harness.training.files import read_json


def current_run() -> Any:
    """This process's open run, if there is one. This does not import wandb."""
    return getattr(sys.modules.get("wandb"), "run", None)


def arguments_for_stage(given: Mapping[str, Any], records: Sequence[Path], stage: str) -> dict[str, Any]:
    """A `WandbLogger`'s arguments, such that it gets a run that no other stage has. `records` hold the others' ids."""
    arguments = {"job_type": stage, **given}
    wanted = given.get("version") or given.get("id") or os.environ.get("WANDB_RUN_ID")
    if wanted and any(wanted in (read_json(record) or {}).values() for record in records):
        arguments |= {"version": None, "id": f"{wanted}-{stage}"}
    return arguments


def finish_stage(loggers: Sequence[Logger], earlier_run: Any) -> None:
    """Close the run that a stage's logger opened. One that was open before the stage is the user's to close."""
    run = current_run()
    if run is not None and run is not earlier_run and any(isinstance(each, WandbLogger) for each in loggers):
        run.finish()


def abandon(inherited_run: Any, *, preempted: bool) -> None:
    """Close the open run as failed or preempted, unless it is the one that this rank inherited from its launcher."""
    run = current_run()
    if run is not None and run is not inherited_run:
        if preempted:
            run.mark_preempting()
        run.finish(exit_code=1)
