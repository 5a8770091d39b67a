"""The settings in which runs differ."""

from collections.abc import Sequence
from typing import Any

from harness.commands.status.runs import Run

Column = dict[int, Any]
"""One setting's value for each run, by its number. A run that has not begun the stage is missing from it."""

_OF_THE_JOB = ""
"""In place of a stage's name, for the settings that no stage records."""


def differences(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """For each run, its values of the settings in which the runs differ. `None` stands for the default.

    A setting goes by its key, or by `stages.NAME.key` if it differs in several stages, and not alike in all.
    """
    by_stage: dict[str, dict[int, dict[str, Any]]] = {}
    are_single = all(len(run.stages) <= 1 and len(_planned(run)) <= 1 for run in runs)
    for number, run in enumerate(runs):
        for stage in run.stages:
            if stage.settings is not None:  # runs of one stage each are compared whatever they call it
                by_stage.setdefault("only" if are_single else stage.name, {})[number] = stage.settings
        if layout := {f"trainer.{key}": run.job[key] for key in ("devices", "num_nodes") if key in run.job}:
            by_stage.setdefault(_OF_THE_JOB, {})[number] = layout

    differing: dict[str, dict[str, Column]] = {}
    for name, settings in by_stage.items():
        for key in dict.fromkeys(key for each in settings.values() for key in each):
            column = {number: each.get(key) for number, each in settings.items()}
            if not _are_equal(list(column.values())):
                differing.setdefault(key, {})[name] = column

    columns: dict[str, Column] = {}
    for key, stages in differing.items():
        merged = {number: value for column in stages.values() for number, value in column.items()}
        if all(merged[number] == value for column in stages.values() for number, value in column.items()):
            columns[key] = merged
        else:
            columns |= {f"stages.{name}.{key}": column for name, column in stages.items()}
    # No stage records a value that equals its default, or a key of the user's own that others refer to.
    return [
        {key: column[number] for key, column in columns.items() if number in column} | dict(run.swept or {})
        for number, run in enumerate(runs)
    ]


def _planned(run: Run) -> list[Any]:
    stages = run.job.get("stages")
    return stages if isinstance(stages, list) else []


def _are_equal(values: list[Any]) -> bool:
    """Whether all `values` are equal and of one type, so that 1 differs from `True`."""
    first = values[0]
    return all(value == first and type(value) is type(first) for value in values)
