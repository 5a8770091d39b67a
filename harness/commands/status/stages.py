"""How far each stage of a run has come.

The files' names are spelt out here, since the modules that write them import torch. They are part of the format.
"""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.commands.status import reading
from harness.commands.status.reading import field

_COUNTERS = ("step", "epoch")
_STAGES = re.compile(r"^stages:\n((?:(?: .*)?\n)*)", re.MULTILINE)
_STAGE_NAME = re.compile(r"""^  ["']?([^\s"'#].*?)["']?:(?: |$)""", re.MULTILINE)


@dataclass(frozen=True)
class CodeVersion:
    """One entry of a stage's `code.json`."""

    from_step: int
    hash: str | None
    commit: str | None
    uncommitted: bool


@dataclass(frozen=True)
class StageStatus:
    name: str
    number: int
    opened: int
    """When it last began, in nanoseconds. It is 0 for a stage of the first release."""
    finished: bool
    settings: dict[str, Any] | None
    """`None` if its record is damaged."""
    step: int | None
    """The optimizer steps that it has made, if it trains."""
    total_steps: int | None
    seconds_left: float | None
    """At its latest pace."""
    metrics: dict[str, float | None]
    """`None` stands for a value that is not finite."""
    code: list[CodeVersion]


def read_stages(folder: Path) -> dict[str, StageStatus]:
    """The stages that have begun, without those that were set aside."""
    names = [name for name in reading.folders_in(folder) if ".old-" not in name]
    return {name: _read(folder / name) for name in names if is_stage(folder / name)}


def is_stage(folder: Path) -> bool:
    return os.path.exists(folder / "stage.json")  # noqa: PTH110 (`Path.exists` raises for a folder that is closed)


def declared(folder: Path) -> list[str]:
    """The names under `stages` in the run's `pipeline.yaml`, for a run that has no other list of them.

    We wrote that file, so its indentation tells. A YAML parser would take seconds for some hundred runs.
    """
    section = _STAGES.search(reading.content(folder / "pipeline.yaml").decode(errors="replace"))
    return _STAGE_NAME.findall(section[1]) if section else []


def _read(folder: Path) -> StageStatus:
    record = reading.mapping(reading.content(folder / "stage.json"))
    settings = field(record, "settings", dict)
    if settings:
        settings = _relative(settings, field(record, "folder", str) or str(folder.parent.absolute()))
    values, timing = reading.last_values(folder / "metrics.jsonl"), reading.last_row(folder / "timing.jsonl")
    finished = field(record, "finished", bool) or False
    trains = (settings or {}).get("action", "fit") == "fit"
    step = _steps_made(folder, finished, values, timing) if trains else None
    return StageStatus(
        folder.name,
        number=field(record, "number", int) or 0,
        opened=field(record, "opened", int) or 0,
        finished=finished,
        settings=settings,
        step=step,
        total_steps=field(timing, "total_steps", int) if trains else None,
        seconds_left=None if finished else _seconds_left(timing, step or 0),
        metrics={
            name: field(values, name, float)
            for name, value in values.items()
            if name not in _COUNTERS and (value is None or type(value) in (int, float))
        },
        code=_code(folder),
    )


def _steps_made(folder: Path, finished: bool, values: dict[str, Any], timing: dict[str, Any]) -> int:
    names = (re.fullmatch(r"step-([0-9]+)", name) for name in reading.folders_in(folder / "checkpoints"))
    saved = max((int(name[1]) for name in names if name), default=0)
    if finished and saved:
        return saved
    logged = field(values, "step", int)  # loggers count from 0
    return max(saved, 0 if logged is None else logged + 1, field(timing, "step", int) or 0)


def _seconds_left(timing: dict[str, Any], steps_made: int) -> float | None:
    """The time that a stage still needs at its latest pace. In evaluation, the timing's steps are batches."""
    step, total, pace = (field(timing, key, float) for key in ("step", "total_steps", "step_seconds"))
    if step is None or total is None or pace is None:
        return None
    pace += field(timing, "other_seconds", float) or 0.0  # validating and saving
    seconds = max(total - max(step, min(steps_made, total)), 0.0) * pace
    return seconds if 0 <= seconds < math.inf else None


def _relative(value: Any, run_folder: str) -> Any:
    """`value` with `${output_dir}` for the run's own folder, so that such paths do not make runs differ."""
    if isinstance(value, dict):
        return {key: _relative(item, run_folder) for key, item in value.items()}
    if isinstance(value, list):
        return [_relative(item, run_folder) for item in value]
    if isinstance(value, str) and f"{value}/".startswith(f"{run_folder}/"):
        return "${output_dir}" + value.removeprefix(run_folder)
    return value


def _code(folder: Path) -> list[CodeVersion]:
    versions = field(reading.mapping(reading.content(folder / "code.json")), "versions", list) or []
    found = []
    for version in (each for each in versions if isinstance(each, dict)):
        git = field(version, "git", dict) or {}
        step, digest = field(version, "from_step", int) or 0, field(version, "hash", str)
        found.append(CodeVersion(step, digest, field(git, "commit", str), bool(git.get("uncommitted"))))
    return found
