import json
import subprocess
import sys

import pytest

from tests.support import read_metrics, run_ok


@pytest.mark.ranks
@pytest.mark.quick
def test_minimal_learns_and_fills_its_run_folder(tmp_path):
    output = run_ok("minimal", cwd=tmp_path)
    run = tmp_path / "runs/minimal"
    assert max(row.get("val_accuracy", 0) for row in read_metrics(run / "fit")) > 0.9
    assert "runs/minimal/fit/checkpoints/step-00000200" in output
    assert "torch" in json.loads((run / "versions.json").read_text())
    assert sorted(path.name for path in (run / "logs").iterdir()) == ["rank-0.log", "rank-1.log"]
    assert list((run / "fit").glob("events.out.tfevents.*"))
    assert "nothing is left to do" in run_ok(run / "pipeline.yaml")


def test_help_imports_no_torch():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "harness", "--help"], capture_output=True, text=True, check=True
    )
    assert "verify" in shown.stdout
    assert " torch" not in shown.stderr
