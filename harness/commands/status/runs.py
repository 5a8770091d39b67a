"""Finding run folders, and reading each one's state."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from harness.commands.status import liveness, reading
from harness.commands.status.reading import field
from harness.commands.status.stages import CodeVersion, StageStatus, declared, is_stage, read_stages
from harness.errors import PipelineError, ProblemList, one_line
from harness.records.job_record import JOB_RECORD, REPORT

State = Literal["running", "finished", "stopped", "failed", "lost"]

_DEPTH = 4
"""How many levels below a given folder runs are looked for."""
_LONGEST_REPORT = 2**16


@dataclass(frozen=True)
class Run:
    """What one run folder says."""

    folder: Path
    state: State
    stages: list[StageStatus]
    """In their order, up to the one that the run is in or has ended in."""
    job: dict[str, Any]
    """The record of its last job. A run of the first release has none."""
    report: str | None = None
    swept: Mapping[str, str] | None = None
    """If a sweep shows the run: the values that it has given this point."""

    @property
    def stage(self) -> StageStatus | None:
        return self.stages[-1] if self.stages else None

    @property
    def trained(self) -> StageStatus | None:
        """The latest stage that trains, whose step is the run's."""
        return next((stage for stage in reversed(self.stages) if stage.step is not None), None)

    @property
    def seconds_left(self) -> float | None:
        """The time that the present stage still needs."""
        return self.stage.seconds_left if self.stage and self.state == "running" else None

    @property
    def code(self) -> list[CodeVersion]:
        """The versions of the code that have trained the run's weights, or else that have run its last stage."""
        stage = self.trained or self.stage
        return stage.code if stage else []

    @property
    def notes(self) -> list[str]:
        """What the state and the figures do not say by themselves."""
        notes = []
        silence, host = liveness.silence(self.job), field(self.job, "host", str)
        if self.state == "lost" and self.job.get("state") != "running":
            notes.append("it is not finished, and has no record of how its last job ended")
        if self.state == "running" and self.job.get("state") == "running" and silence > liveness.SILENCE:
            notes.append(f"it is locked, but its job on {host} has been silent for {silence / 60:.0f} minutes")
        if restarts := field(self.job, "restarts", int):
            notes.append(f"its job was restarted {'once' if restarts == 1 else f'{restarts} times'}")
        for stage in self.stages:
            if stage.settings is None:
                notes.append(f"{stage.name}/stage.json is damaged")
            if steps := [str(version.from_step) for version in stage.code[1:]]:
                notes.append(f"the code changed during stage {stage.name}, at step {', '.join(steps)}")
        return notes


def status(folders: Sequence[Path]) -> list[Run]:
    """The runs in and below `folders`. Without any, those in `runs/` or else in the working directory."""
    problems, found = ProblemList(), dict[str, Path]()
    for folder in folders or [Path("runs") if Path("runs").is_dir() and not _is_run(Path()) else Path()]:
        if len(folders) > 1 and os.path.isfile(folder):  # noqa: PTH113 (as when `runs/*` takes in Slurm's output)
            continue
        for run in problems.attempt(_runs_of, folder) or ():
            found.setdefault(os.path.realpath(run), run)
    problems.raise_any()
    return [read_run(folder) for folder in found.values()]


def read_run(folder: Path) -> Run:
    # The lock comes first. A job that ends in between has then written its record, and does not look lost.
    is_locked = liveness.is_locked(folder)
    job = reading.mapping(reading.content(folder / JOB_RECORD))
    report = reading.content(folder / REPORT, _LONGEST_REPORT).decode(errors="replace").rstrip()
    begun = read_stages(folder)
    names = [name for name in field(job, "stages", list) or () if isinstance(name, str)] or declared(folder)
    names = names or sorted(begun, key=lambda name: (begun[name].number, begun[name].opened))
    stages = [begun[name] for name in names if name in begun]
    is_done = bool(stages) and len(stages) == len(names) and all(stage.finished for stage in stages)
    state = "running" if is_locked else "failed" if report else _state(folder, job, is_done)
    if state == "finished" and not stages:  # they were moved away, and the job that did so got no further
        state = "lost"
    if stages and state != "finished":  # what follows the stage that began last is left from an earlier job
        present = max(stages, key=lambda stage: (stage.opened, not stage.finished, stage.number))
        stages = stages[: stages.index(present) + 1]
    return Run(folder, state, stages, job, report if state == "failed" and report else None)


def _state(folder: Path, job: dict[str, Any], is_done: bool) -> State:
    """The state of a run that shows no lock and has no failure report."""
    recorded = job.get("state")
    if recorded == "running":
        return "running" if liveness.seems_alive(folder, job) else "lost"
    ended: tuple[State, ...] = ("finished", "stopped", "failed")
    return next((state for state in ended if state == recorded), "finished" if is_done else "lost")


def _runs_of(folder: Path) -> list[Path]:
    if not os.path.isdir(folder):  # noqa: PTH112 (`Path.is_dir` raises for a name too long)
        raise PipelineError(f"{one_line(str(folder))} is no folder; name a run folder, or a folder that holds some")
    if is_stage(folder):
        raise PipelineError(f"{one_line(str(folder))} is the folder of a stage; name the run folder above it")
    return sorted(_search(folder, _DEPTH), key=_natural_order)


def _search(folder: Path, depth: int) -> Iterator[Path]:
    if _is_run(folder):
        yield folder
        depth = min(depth, 1)  # the points of a sweep may lie in a run, but its stages and caches need no search
    for name in reading.folders_in(folder) if depth else ():
        if not name.startswith("."):
            yield from _search(folder / name, depth - 1)


def _is_run(folder: Path) -> bool:
    def has(name: str) -> bool:
        return os.path.exists(f"{folder}/{name}")  # noqa: PTH110 (`Path.exists` raises for a folder that is closed)

    # Other tools write a `run.json` too, and any one file may be missing.
    return has(JOB_RECORD) or sum(map(has, ("run.json", "versions.json", "pipeline.yaml", ".lock"))) > 1


def _natural_order(folder: Path) -> list[str | float]:
    """`seed=2` comes before `seed=10`, and `lr=1e-4` before `lr=0.01`."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)", str(folder))
    return [float(part) if number % 2 else part for number, part in enumerate(parts)]
