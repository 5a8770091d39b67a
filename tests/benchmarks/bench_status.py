"""`harness status` on 200 runs, from the start of its process to its exit."""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.timing import parser, report

RUNS, LINES = 200, 5000
TEMPLATE = Path(__file__).parents[1] / "fixtures/format-1-video/run"


def write_runs(folder):
    """Runs of the first release, which cost most: their stages have to be looked up in their `pipeline.yaml`."""
    rows = ({"step": step, "loss": random.random(), "lr": random.random(), "epoch": 0} for step in range(LINES))
    metrics = folder / "metrics.jsonl"
    metrics.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    for number in range(RUNS):
        run = shutil.copytree(TEMPLATE, folder / f"run-{number}", ignore=ignored)
        record = json.loads((run / "train/stage.json").read_text())
        record["settings"]["seed"] = number
        (run / "train/stage.json").write_text(json.dumps(record))
        for stage in ("vae", "train"):
            os.link(metrics, run / stage / "metrics.jsonl")


def ignored(folder, names):
    return names if Path(folder).name.startswith("step-") else ["metrics.jsonl"]


def main():
    parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_runs(Path(folder))
        walls, cpus = [], []
        for _ in range(5):
            began, before = time.perf_counter(), sum(os.times()[2:4])
            output = subprocess.check_output([sys.executable, "-m", "harness", "status", folder], text=True)
            walls.append(time.perf_counter() - began)
            cpus.append(sum(os.times()[2:4]) - before)
        assert output.count("  train  ") == RUNS
    wall, cpu = statistics.median(walls), statistics.median(cpus)
    report(f"{RUNS} runs", f"{wall:.2f} s, of which CPU {cpu:.2f} s", "1 s", wall <= 1)


if __name__ == "__main__":
    main()
