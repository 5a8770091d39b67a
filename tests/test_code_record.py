"""A run knows which code it was."""

import hashlib
import importlib
import json
import shutil
import subprocess
import sys

import pytest

from harness.commands.status import status
from harness.records import modules
from tests.support import Command, pipeline, run_ok

MODEL = """
from tests.models import Net

class Mine(Net):
    def setup(self, stage):
        import parts.late
"""
SCRIPT = """
import harness, mine, tests.models
options = {"accelerator": "cpu", "max_steps": 2, "logger": False, "enable_progress_bar": False}
harness.Trainer(pipeline={"output_dir": "run"}, **options).fit(mine.Mine(), tests.models.Data())
"""


def git(folder, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    return subprocess.run([*command, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    pipeline(folder, 1, output_dir="run", model={"_target_": "mine.Mine"}, trainer={"max_steps": 2})
    (folder / "parts").mkdir()
    for name, text in {"mine.py": MODEL, "parts/late.py": "SCALE = 1\n", "unused.py": ""}.items():
        (folder / name).write_text(text)
    return folder


def versions(project):
    return json.loads((project / "run/fit/code.json").read_text())["versions"]


@pytest.mark.ranks
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_changed_files_are_named_and_old_results_are_called_old(project):
    git(project, "init")
    git(project, "add", "parts")
    git(project, "commit", "-m", "First")
    assert "has changed" not in run_ok("job.yaml", cwd=project)
    (first,) = versions(project)
    assert (first["git"]["commit"], first["git"]["uncommitted"]) == (git(project, "rev-parse", "HEAD"), ["mine.py"])
    assert first["modules"]["parts.late"]["sha256"] == hashlib.sha256(b"SCALE = 1\n").hexdigest()
    assert not [name for name in first["modules"] if name.startswith(("harness", "torch", "unused", "json"))]

    project = shutil.copytree(project, project.with_name("copy"))
    (project / "unused.py").write_text("anything = 1\n")
    assert "has changed" not in run_ok("job.yaml", cwd=project)
    (project / "parts/late.py").write_text("SCALE = 22\n")
    for _ in range(2):
        assert "those of earlier code, which has changed since: parts/late.py (" in run_ok("job.yaml", cwd=project)
    assert versions(project) == [first]

    output = run_ok("job.yaml", "trainer.max_steps=4", cwd=project)
    assert "trained its first 2 steps, which stay as they are: parts/late.py (" in output
    assert "earlier code" not in output
    assert [(each["from_step"], each["hash"] == first["hash"]) for each in versions(project)] == [(0, True), (2, False)]
    assert status([project / "run"])[0].notes == ["the code changed during stage fit, at step 2"]
    assert "has changed" not in run_ok("job.yaml", "--fresh", cwd=project)
    (project / "run/fit/code.json").write_text("{")
    assert "it is not known whether the code has changed" in run_ok("job.yaml", cwd=project)


class Script(Command):
    @staticmethod
    def main():
        sys.path.insert(0, "")
        exec(SCRIPT, {})


def test_a_script_that_has_nothing_to_train_does_not_adopt_the_old_result(project):
    assert "has changed" not in Script(cwd=project).wait().output
    before = versions(project)
    (project / "mine.py").write_text(f"{MODEL}# another\n")
    for _ in range(2):
        result = Script(cwd=project).wait()
        assert result.status == 0
        assert "which stay as they are: mine.py" in result.output
    assert versions(project) == before


def test_the_digest_is_of_the_code_that_runs_and_not_of_a_later_edit(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited.py").write_text("x = 1\n")
    module = importlib.import_module("edited")
    try:
        first = modules.imported()["edited"]
        (tmp_path / "edited.py").write_text("x = 22\n")
        assert modules.imported()["edited"] == first
        assert importlib.reload(module).x == 22
        assert modules.imported()["edited"] != first
    finally:
        del sys.modules["edited"]
