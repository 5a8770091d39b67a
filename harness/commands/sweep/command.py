"""Checking all points of a sweep, and then running them in turn."""

import logging
import signal
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from harness.commands import planning
from harness.commands.run import job
from harness.commands.run.summary import shorten
from harness.commands.status import Run, read_run
from harness.commands.sweep import grid
from harness.errors import PipelineError, Problem, ProblemList, first_few
from harness.launch import cluster as clusters
from harness.launch.output import to_terminal
from harness.launch.supervisor import Outcome
from harness.pipeline import Pipeline
from harness.pipeline.document.quoting import escaped
from harness.records.mirrors import mirrors_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """How a sweep ended."""

    status: int
    """0 if every point has finished, 128 + signal if the sweep was stopped, and otherwise 1."""
    report: str
    runs: list[Run]
    """The points that it has come to."""


@dataclass(frozen=True)
class _Checked:
    pipeline: Pipeline
    read_again: Callable[..., Pipeline]


def sweep(source: str, arguments: Sequence[str], *, fresh: bool = False, restarts: int = 0) -> Result:
    """Run or continue each point. The run folders are all the state there is, so the same command continues a sweep."""
    points = grid.points(arguments)
    runs, failed = [], 0
    for number, (point, checked) in enumerate(zip(points, _check_all(source, points, fresh), strict=True), 1):
        folder = checked.pipeline.output_dir
        with to_terminal(quiet=False):
            log.info("%sPoint %d of %d: %s", "\n" * (number > 1), number, len(points), shorten(folder))
        outcome = _run(checked, fresh, restarts)
        run = read_run(folder)
        if outcome.status in (1, 2):
            failed += 1
            with to_terminal(quiet=False):
                log.info("\n%s", outcome.report)
            if run.state != "running":  # a point that was refused keeps the state of its last job
                run = replace(run, state="failed", report=outcome.report)
        runs.append(replace(run, swept=point.values))
        if outcome.signal and (outcome.status or number < len(points)):
            name = signal.Signals(outcome.signal).name
            report = f"Stopped by {name} at point {number} of {len(points)}. The same command continues the sweep."
            return Result(128 + outcome.signal, report, runs)
    if failed:
        return Result(1, f"{failed} of {len(points)} points did not finish. The same command tries them again.", runs)
    return Result(0, "", runs)


def _check_all(source: str, points: Sequence[grid.Point], fresh: bool) -> list[_Checked]:
    """Read and check every point, and raise their mistakes together, each of them once."""
    checked, problems = [], dict[Problem, list[str]]()
    for point in points:
        try:
            checked.append(_check(source, point, fresh))
        except PipelineError as error:
            for problem in error.problems:
                problems.setdefault(problem, []).append(point.name)
    report = ProblemList()
    for problem, names in problems.items():
        which = "" if len(names) == len(points) else f" (at the point {first_few(names, 1)})"
        report.add(replace(problem, message=problem.message + which))
    report.raise_any()
    _refuse_one_mirror([each.pipeline for each in checked])
    return checked


def _refuse_one_mirror(pipelines: Sequence[Pipeline]) -> None:
    """Refuse points that share a mirror, since each would restore the run of the one before as its own."""
    seen: list[object] = []
    for pipeline in pipelines:
        found = [(stage, *each) for stage in pipeline.stages for each in mirrors_of(stage).items()]
        for stage, name, plugin in found:
            if plugin in seen:
                message = "would keep several points in one place; end its URL in ${output_dir}"
                raise pipeline.locate(PipelineError(message, key=f"plugins.{name}"), stage)
        seen += [plugin for *_, plugin in found]


def _check(source: str, point: grid.Point, fresh: bool) -> _Checked:
    folder = planning.read(source, point.overrides).output_dir / point.name
    read = partial(planning.read, source, [*point.overrides, f"output_dir={escaped(str(folder))}"])
    pipeline = read()
    with pipeline.locating():
        # Launchers that moved from point to point each by itself could meet at the rendezvous of different points.
        if pipeline.num_nodes > 1 or clusters.allocated_nodes():
            raise PipelineError(
                "a sweep starts its own ranks, on one node; run it without torchrun or srun, or for points of several "
                "nodes submit a `harness run` with an `output_dir` of its own for each",
                key="trainer.num_nodes",
            )
        clusters.detect(pipeline)
    job.check(pipeline, fresh=fresh)
    return _Checked(pipeline, read)


def _run(point: _Checked, fresh: bool, restarts: int) -> Outcome:
    try:
        return job.launch(point.pipeline, fresh=fresh, restarts=restarts, read_again=point.read_again)
    except KeyboardInterrupt:
        return Outcome(128 + signal.SIGINT, signal=signal.SIGINT)
    except PipelineError as error:
        return Outcome(2, str(error))
    except Exception as error:  # noqa: BLE001 - it becomes the point's report, as a plugin's check may raise anything
        return Outcome(1, "".join(traceback.format_exception(error)).rstrip())
