"""What `harness status` prints, and `harness sweep` at its end."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from harness.commands.status import Run, differences
from harness.errors import one_line, printable

Columns = dict[str, list[str]]
"""By heading, a cell for each run."""

_MOST_METRICS = 5
_MOST_SETTINGS = 6
_MOST_SIDE_BY_SIDE = 4
_MOST_REPORTS = 3
_WIDEST_VALUE = 36


def as_json(runs: Sequence[Run]) -> str:
    return json.dumps([_row(run, settings) for run, settings in zip(runs, differences(runs), strict=True)], indent=1)


def _row(run: Run, settings: dict[str, Any]) -> dict[str, Any]:
    earlier = {f"{stage.name}/{name}": value for stage in run.stages[:-1] for name, value in stage.metrics.items()}
    return {
        "folder": str(run.folder),
        "state": run.state,
        "stage": run.stage.name if run.stage else None,
        "step": run.trained.step if run.trained else None,
        "total_steps": run.trained.total_steps if run.trained else None,
        "seconds_left": run.seconds_left,
        "metrics": earlier | (run.stage.metrics if run.stage else {}),
        "settings": settings,
        "commit": run.code[-1].commit if run.code else None,
        "code": run.code[-1].hash if run.code else None,
        "host": run.job.get("host"),
        "report": run.report,
        "notes": run.notes,
    }


def as_text(runs: Sequence[Run]) -> str:
    """A row for each run. A few runs that have too much to show for that stand side by side instead."""
    if not runs:
        return "There are no runs here. Name a run folder, or a folder that holds some."
    progress, metrics, settings = _progress(runs), _metrics(runs), _settings(runs)
    most_settings = max(_MOST_SETTINGS, len(runs[0].swept or ()))
    left_out = len([*list(metrics)[_MOST_METRICS:], *list(settings)[most_settings:]])
    if left_out and len(runs) <= _MOST_SIDE_BY_SIDE:
        lines = _aligned([[name, *cells] for each in (progress, metrics, settings) for name, cells in each.items()])
    else:
        shown = [*progress.items(), *list(metrics.items())[:_MOST_METRICS], *list(settings.items())[:most_settings]]
        lines = _aligned(list(zip(*([name, *cells] for name, cells in shown), strict=True)))
        if left_out:
            lines.append(
                f"Columns left out: {left_out}. To see all, name up to {_MOST_SIDE_BY_SIDE} runs or use --json."
            )
    notes = [one_line(f"{_name(run)}: {note}.") for run in runs for note in run.notes]
    return "\n\n".join(filter(None, ["\n".join(lines), "\n".join(notes), *_reports(runs)]))


def _progress(runs: Sequence[Run]) -> Columns:
    columns = {
        "run": [_name(run) for run in runs],
        "state": [str(run.state) for run in runs],
        "stage": [run.stage.name if run.stage else "" for run in runs],
        "step": [_step(run) for run in runs],
        "time left": [_duration(run.seconds_left) for run in runs],
    }
    for heading, cells in (("commit", list(map(_commit, runs))), ("code", list(map(_code, runs)))):
        if len(set(cells) - {""}) > 1:
            columns[heading] = cells
    return columns


def _metrics(runs: Sequence[Run]) -> Columns:
    """A column for each metric.

    Those that most runs have come first, and among these the later stages' and the ones of evaluation.
    """
    found = [
        {(stage.name, name): value for stage in reversed(run.stages) for name, value in stage.metrics.items()}
        for run in runs
    ]
    counts = Counter(key for each in found for key in each)
    stages_with = Counter(name for _, name in counts)
    return {
        name if stages_with[name] == 1 else f"{stage}/{name}": [
            _number(each[stage, name]) if (stage, name) in each else "" for each in found
        ]
        for stage, name in sorted(counts, key=lambda key: (-counts[key], not key[1].startswith(("val", "test"))))
    }


def _settings(runs: Sequence[Run]) -> Columns:
    found = differences(runs)
    keys = dict.fromkeys([*(runs[0].swept or ()), *(key for each in found for key in each)])
    return {key: _told_apart([_value(each[key]) if key in each else "" for each in found]) for key in keys}


def _told_apart(cells: list[str]) -> list[str]:
    """Cut long values, such as paths, down to the part in which they begin to differ."""
    values = [cell for cell in cells if len(cell) > _WIDEST_VALUE]
    if not values:
        return cells
    first, last = min(values), max(values)
    common = next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
    start = max(min(common - _WIDEST_VALUE // 3, max(map(len, values)) - _WIDEST_VALUE), 0)
    end = start + _WIDEST_VALUE
    return [
        cell if len(cell) <= _WIDEST_VALUE else "..." * (start > 0) + cell[start:end] + "..." * (len(cell) > end)
        for cell in cells
    ]


def _reports(runs: Sequence[Run]) -> list[str]:
    """The failure reports. Runs that have failed alike share one."""
    by_report: dict[str, list[Run]] = {}
    for run in runs:
        if run.report:
            by_report.setdefault(run.report, []).append(run)
    blocks = []
    for report, alike in by_report.items():
        lines = printable(report).split("\n")
        if len(by_report) > _MOST_REPORTS and len(lines) > 3:
            cause = [line for line in lines if not line.startswith("Full traces")][-1]
            lines = [lines[0], "...", cause]
        blocks.append("\n  ".join([f"{one_line(', '.join(map(_name, alike)))} failed:", *lines]))
    if len(by_report) > _MOST_REPORTS:
        blocks.append("`harness status FOLDER` shows a run's whole report.")
    return blocks


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[one_line(cell).replace("\t", "\\t") or "-" for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in cells
    ]


def _name(run: Run) -> str:
    return str(run.folder).removeprefix(f"{Path.cwd()}/")


def _step(run: Run) -> str:
    if not run.trained:
        return ""
    total = run.trained.total_steps
    return f"{run.trained.step}/{total}" if total and not run.trained.finished else str(run.trained.step)


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


def _commit(run: Run) -> str:
    last = run.code[-1] if run.code else None
    return last.commit[:8] + "+" * last.uncommitted if last and last.commit else ""


def _code(run: Run) -> str:
    return (run.code[-1].hash or "")[:8] if run.code else ""


def _number(value: float | None) -> str:
    return "nan" if value is None else f"{value:.5g}"


def _value(value: Any) -> str:
    if value is None:
        return "default"
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
