"""What `timing.jsonl` says has held a stage back, and what to try."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from harness.training.reporting.timing import TIMING

_NOTABLE_SHARE, _NOTABLE_SECONDS = 0.25, 0.5


def advice(stage_folder: Path) -> list[str]:
    """Advice from the steps since the stage last started, without the first. Empty if nothing stands out."""
    lines = _steady_lines(stage_folder / TIMING)
    total = sum(_seconds(line) for line in lines)
    notable = max(_NOTABLE_SHARE * total, _NOTABLE_SECONDS)
    data = sum(_seconds(line) * line["data_share"] for line in lines)
    lags: Counter[int] = Counter()
    for line in lines:
        lags[line.get("slowest_rank", 0)] += _seconds(line) * line.get("slowest_rank_share", 0)
    found = []
    if data >= notable:
        found.append(
            f"The loader held the run back: waiting for data took {data / total:.0%} of the steps' time. Try more "
            "`num_workers`, `persistent_workers`, faster storage, or preparing the samples beforehand."
        )
    for rank, lag in lags.most_common(1):
        if lag >= notable:
            found.append(
                f"Rank {rank} held the run back: the fastest rank waited for it for {lag / total:.0%} of the steps' "
                "time. Look for larger samples or slower storage there, work that only this rank does, or other "
                "programs on its machine."
            )
    return found


def _seconds(line: dict[str, Any]) -> float:
    return float(line["step_seconds"] * line["steps"])


def _steady_lines(path: Path) -> list[dict[str, Any]]:
    """The lines after the last provisional one, with which each start begins. Damaged lines are passed over."""
    lines: list[dict[str, Any]] = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        try:
            line = json.loads(text)
        except ValueError:
            continue
        if isinstance(line, dict) and line.keys() >= {"provisional", "steps", "step_seconds", "data_share"}:
            if line["provisional"]:
                lines.clear()
            else:
                lines.append(line)
    return lines
