"""`harness status`, on real runs and on what crashes, copies and other hosts leave of them."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from typer.testing import CliRunner

import harness
from harness.cli.commands import app
from harness.records.job_record import JOB_RECORD, JobRecord
from tests.launch import nodes
from tests.manual import blocks
from tests.models import Data, Interrupt, Net
from tests.support import harness_cli, pipeline, read_metrics, run_ok, target, wait_until
from tests.trainer.scripts import Fault, Forked

FIXTURES = Path(__file__).parents[1] / "fixtures"


def table(*folders):
    return CliRunner().invoke(app, ["status", *map(str, folders)], catch_exceptions=False).output


def rows(*folders):
    return json.loads(table(*folders, "--json"), parse_constant=pytest.fail)


def one(folder, *keys):
    (row,) = rows(folder)
    return tuple(row[key] for key in keys)


def fake(folder, job=None, settings=(), metrics=(), finished=True, stage="fit"):
    """A run folder as a job leaves it."""
    (folder / stage).mkdir(parents=True)
    job = {"state": "finished", "stages": [stage], "host": "elsewhere", "seen": time.time(), **(job or {})}
    (folder / JOB_RECORD).write_text(json.dumps(job))
    record = {"settings": {"action": "fit", **dict(settings)}, "finished": finished, "folder": str(folder)}
    (folder / stage / "stage.json").write_text(json.dumps(record))
    (folder / stage / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in metrics))
    return folder


class Raising(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2 and (Path(trainer.default_root_dir).parents[1] / "cursed").exists():
            raise ArithmeticError("the loss is cursed")


def test_it_reads_runs_of_the_first_release_without_torch():
    code = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules, file=sys.stderr))"
    command = [sys.executable, "-c", f"{code}; from harness.cli import main; main()", "status", FIXTURES, "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stderr == "False\n"
    video, plain = sorted(json.loads(result.stdout), key=lambda row: "video" not in row["folder"])
    assert (plain["state"], plain["stage"], plain["step"]) == ("finished", "fit", 3)
    assert plain["metrics"] == {"loss_step": 8.585485458374023, "loss_epoch": 5.662823677062988}
    assert (video["state"], video["stage"], video["step"]) == ("lost", "train", 3)


def test_a_run_of_the_first_release_is_not_finished_between_two_stages(tmp_path):
    shutil.copytree(FIXTURES / "format-1-video/run", tmp_path / "run", ignore=shutil.ignore_patterns("train"))
    assert one(tmp_path, "state", "stage") == ("lost", "encode")


@pytest.mark.ranks
def test_a_live_run_is_told_from_its_copy_and_from_a_killed_one(tmp_path):
    path, run = nodes.job(tmp_path, 1, 1, hold=True), tmp_path / "run"
    with nodes.started(path, [{}]) as (launcher,):
        wait_until(lambda: nodes.is_held(tmp_path, 1) and not list(run.glob("fit/checkpoints/*.partial")))
        assert one(run, "state", "stage", "step") == ("running", "fit", nodes.PAUSE)
        shutil.copytree(run, tmp_path / "copy")
        assert one(tmp_path / "copy", "state") == ("lost",)
        assert "held by a live run" in harness_cli("run", path).output
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "lockf", no_locks)
            assert [row["state"] for row in rows(run, tmp_path / "copy")] == ["running", "lost"]
        assert one(run.rename(tmp_path / "moved"), "state") == ("running",)
        (tmp_path / "moved").rename(run)
        os.kill(launcher.pid, signal.SIGKILL)
        launcher.wait()
    assert one(run, "state") == ("lost",)


def no_locks(*_):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.mark.ranks
def test_each_way_of_ending_is_kept(tmp_path):
    callbacks = [target(Raising), target(Interrupt, step=3, name="SIGTERM")]
    stages = {"train": {}, "check": {"action": "validate", "weights_from": "train"}}
    path, run = pipeline(tmp_path, 1, trainer={"max_steps": 6, "callbacks": callbacks}, stages=stages), tmp_path / "run"
    (tmp_path / "cursed").touch()
    failed = harness_cli("run", path)
    state, stage, report = one(run, "state", "stage", "report")
    assert (failed.status, state, stage) == (1, "failed", "train")
    assert "the loss is cursed" in report
    assert report in failed.output
    assert "ArithmeticError: the loss is cursed" in table(run)
    (tmp_path / "cursed").unlink()
    assert harness_cli("run", path).status == 128 + signal.SIGTERM
    assert one(run, "state", "step", "report") == ("stopped", 4, None)
    run_ok(path)
    assert harness_cli("run", path, "model.width=5").status == 2  # and a refusal is no failure of the run
    state, stage, step, metrics = one(run, "state", "stage", "step", "metrics")
    assert (state, stage, step) == ("finished", "check", 6)
    assert metrics["val_loss"] == read_metrics(run / "check")[-1]["val_loss"]
    assert metrics["train/loss_step"] == read_metrics(run / "train")[-1]["loss_step"]


def test_a_script_keeps_how_its_calls_end(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"accelerator": "cpu", "max_steps": 5, "logger": False, "enable_progress_bar": False}
    trainer = harness.Trainer(pipeline={"output_dir": "runs/a"}, callbacks=[Fault("raise", 0)], **options)
    model = Net()
    with pytest.raises(ArithmeticError):
        trainer.fit(model, Data())
    state, report = one("runs", "state", "report")
    assert state == "failed"
    assert report.endswith("ArithmeticError: the loss is cursed")
    trainer.fit(model, Data())
    (result,) = trainer.validate(model, Data(), verbose=False)
    (row,) = rows()
    assert (row["folder"], row["state"], row["stage"], row["step"]) == ("runs/a", "finished", "validate", 5)
    assert row["metrics"]["val_loss"] == pytest.approx(result["val_loss"])


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("fault", "state", "words"),
    [(["raise", 1], "failed", "rank 1 raised"), (["SIGKILL", 0], "failed", "rank 0"), (["SIGTERM", 1], "stopped", "")],
)
def test_the_ranks_of_a_script_keep_the_guards_report(tmp_path, fault, state, words):
    settings = {"devices": 2, "strategy": "ddp", "fault": fault, "pipeline": {"output_dir": "run"}}
    environments = [
        shared | {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": "test"}
        for shared in [nodes.rendezvous()]
        for rank in range(2)
    ]
    script = json.dumps(settings)
    with nodes.ending([Forked(script, cwd=tmp_path, env=each) for each in environments]) as ranks:
        output = "".join(each.wait().output for each in ranks)
    found, report = one(tmp_path / "run", "state", "report")
    assert found == state, output
    assert words in (report or "")
    assert (report or "") in output


def test_the_heartbeat_tells_for_another_host(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.records.job_record.HEARTBEAT", 0.01)
    record = JobRecord(tmp_path)

    def seen():
        return json.loads((tmp_path / JOB_RECORD).read_text())["seen"]

    with record.kept():
        record.begin(["fit"], 1, 1)
        first = seen()
        wait_until(lambda: seen() > first)
    monkeypatch.setattr("socket.gethostname", lambda: "login-node")
    assert one(tmp_path, "state") == ("running",)
    monkeypatch.setattr("time.time", lambda: seen() + 180)
    assert one(tmp_path, "state") == ("lost",)


def test_time_left_comes_from_the_last_whole_line(tmp_path):
    run = fake(tmp_path, {"state": "running"}, finished=False)
    assert one(run, "seconds_left") == (None,)
    lines = [json.dumps({"step": step, "total_steps": 100, "step_seconds": 3, "time": 0}) for step in (10, 40, 90)]
    (run / "fit/timing.jsonl").write_text("\n".join(lines)[:-4])
    assert one(run, "step", "seconds_left") == (40, 180)
    (run / "fit/timing.jsonl").write_text(lines[0].replace("100", "null") + "\n")
    assert one(run, "step", "seconds_left") == (10, None)
    evaluating = fake(tmp_path / "other", {"state": "running"}, {"action": "test"}, finished=False)
    (evaluating / "fit/timing.jsonl").write_text(lines[2] + "\n")
    assert one(evaluating, "step", "seconds_left") == (None, 30)


def test_each_metric_has_its_latest_value(tmp_path):
    early = [
        {"step": 0, "top1": 0.1, "top5": 0.5, 'a "b": c': 1.0},
        {"step": 1, "top1": 0.2},
        {"step": 2, "top5": None},
    ]
    run = fake(tmp_path, metrics=[*early, {"step": 3, "loss": 2.0, "epoch": 0}])
    with (run / "fit/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "top1": \0\0\0\n{"step": 5, "loss": 9')
    assert one(run, "step", "metrics") == (4, {"top1": 0.2, "top5": None, 'a "b": c': 1.0, "loss": 2.0})


def test_the_sample_of_the_manual_is_what_is_shown(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, state, step, loss in (("a", "finished", 599, 0.0412), ("b", "running", 239, 0.0977)):
        settings = {"seed": 0, "data.cache": f"{tmp_path}/runs/{name}/cache"} | (
            {"model.lr": 0.003} if step < 599 else {}
        )
        metrics = [{"step": step, "val_loss": loss}]
        fake(tmp_path / "runs" / name, {"state": state}, settings, metrics, state == "finished")
    Path("runs/b/fit/timing.jsonl").write_text('{"step": 240, "total_steps": 600, "step_seconds": 12.5}\n')
    assert table() == blocks("runs.md", "text")[0]


def test_a_few_runs_with_many_differences_stand_side_by_side(tmp_path):
    for number in range(5):
        settings = {f"model.k{key}": number for key in range(9)} | {"data.root": f"/{'long/' * 20}{number}/clips"}
        fake(tmp_path / str(number), settings=settings, metrics=[{"step": 0, "[red]\x1b[2J\nx": number}])
    assert "Columns left out: 4" in table(tmp_path)
    lines = [line.split() for line in table(tmp_path / "1", tmp_path / "3").splitlines()]
    assert ["model.k8", "1", "3"] in lines
    assert ["[red]\\x1b[2J\\nx", "1", "3"] in lines
    assert [cell[-7:] for cell in lines[-1][1:]] == ["1/clips", "3/clips"]


WRONG_TYPES = dict.fromkeys(("state", "stages", "settings", "seen", "pid", "step", "versions", "number"), ({"a": []},))


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"\x00" * 99,
        b'{"step": 1, "set',
        b"\xff\xfe[]\n",
        b"[" * 9999 + b"\n",
        b'{"step": NaN, "x": 1e999}\n',
        None,
        json.dumps(WRONG_TYPES).encode() + b"\n",
    ],
    ids=range(8),
)
def test_no_damaged_file_hides_a_run(tmp_path, damage):
    names = [JOB_RECORD, "pipeline.yaml", "run.json", "failure-report.txt", ".lock"]
    names += [f"fit/{name}" for name in ("stage.json", "metrics.jsonl", "timing.jsonl", "code.json", "checkpoints")]
    for number, name in enumerate(names):
        path = fake(tmp_path / str(number), {"state": "running"}, {"seed": number}, finished=False) / name
        path.unlink(missing_ok=True)
        path.mkdir() if damage is None else path.write_bytes(damage)
    assert len(rows(tmp_path)) == len(names)
    assert "finished " not in table(tmp_path)


def test_a_folder_that_is_no_run_is_named(tmp_path):
    assert rows(tmp_path) == []
    result = harness_cli("status", tmp_path / "typo", fake(tmp_path / "run") / "fit")
    assert result.status == 2
    assert "typo is no folder" in result.output
    assert "fit is the folder of a stage" in result.output
    (tmp_path / "slurm-1.out").touch()
    assert len(rows(*tmp_path.iterdir())) == 1
