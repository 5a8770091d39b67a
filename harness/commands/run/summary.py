"""The closing summary of a run that finished."""

import json
import math
from pathlib import Path
from typing import Any

from harness.errors import one_line
from harness.pipeline import Pipeline
from harness.training.checkpoints import folder as checkpoints
from harness.training.reporting import bottlenecks
from harness.training.reporting.loggers import METRICS
from harness.training.reporting.timing import TIMING

_SHOWN_FILES = 8
_RECORDS = (
    "run.json",
    "versions.json",
    "stage.json",
    "pipeline.yaml",
    "loggers.json",
    "hparams.yaml",
    "code.json",
    TIMING,
)


def summary(pipeline: Pipeline) -> list[str]:
    """Each stage's last values, what held it back and its outputs, and the run folder."""
    lines = []
    for stage in pipeline.stages:
        folder = pipeline.output_dir / stage.name
        files = [
            path
            for path in sorted(folder.rglob("*"))
            if path.is_file() and path.stat().st_size and _is_output(path.relative_to(folder))
        ]
        outputs = [*checkpoints.listed(folder)[-1:], *files]
        lines.append(f"{stage.name}: {_last_values(folder / METRICS) or 'done'}")
        lines += [f"  {line}" for line in bottlenecks.advice(folder)]
        lines += [f"  {shorten(path)}" for path in outputs[:_SHOWN_FILES]]
        if outputs[_SHOWN_FILES:]:
            lines.append(f"  and {len(outputs) - _SHOWN_FILES} more in {shorten(folder)}")
    own = [path for path in sorted(pipeline.output_dir.iterdir()) if path.is_file() and _is_output(Path(path.name))]
    return [*lines, f"Run folder: {shorten(pipeline.output_dir)}", *(f"  {shorten(p)}" for p in own[:_SHOWN_FILES])]


def _is_output(path: Path) -> bool:
    bookkeeping = path.name in _RECORDS or path.name.startswith(("events.", "."))
    return not bookkeeping and not path.as_posix().startswith("checkpoints/step-")


def _last_values(metrics: Path) -> str:
    if not metrics.exists():
        return ""
    with metrics.open("rb") as file:
        start = file.seek(max(metrics.stat().st_size - 2**16, 0))
        rows = [row for row in map(_row, file.readlines()[bool(start) :]) if row]
    values = {
        name: f"{one_line(name)} {math.nan if value is None else value:.4g}"
        + ("" if row is rows[-1] else f" (step {row['step']})")
        for row in rows
        for name, value in row.items()
        if value is None or isinstance(value, float)  # metrics.jsonl has null for what is not finite
    }
    return ", ".join(list(values.values())[:6])


def _row(line: bytes) -> dict[str, Any] | None:
    """Parse a line of `metrics.jsonl`. A damaged one gives `None`, since it must not fail a finished run."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and "step" in row else None


def shorten(path: Path) -> str:
    """A path as it is shown."""
    return one_line(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))
