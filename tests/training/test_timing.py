"""`timing.jsonl` and the summary's advice. The clocks are real, so only what a sleep guarantees is asserted."""

import json
import time

import pytest
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

import harness
from harness.distributed.group import Group
from harness.training.reporting import bottlenecks, timing
from tests.models import Data, Net, Points
from tests.support import pipeline, read_metrics, run_ok, target
from tests.trainer.styles import Manual, Rows, Streaming

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "logger": False}


def read_timing(folder):
    return [json.loads(line) for line in (folder / "timing.jsonl").read_text().splitlines()]


def trainer(folder, **arguments):
    return harness.Trainer(pipeline={"output_dir": folder}, enable_checkpointing=False, **QUIET | arguments)


def per_step(line, name):
    return line[name] * line["step_seconds"]


class Slow(Points):
    def __getitem__(self, index):
        time.sleep(0.06)
        return super().__getitem__(index)


def test_a_script_records_its_steps_and_hears_of_a_slow_loader(tmp_path, capsys):
    model, logger = Net(), Rows()
    model.flops_per_batch = 1000
    began = time.time()
    fitting = trainer(tmp_path, max_epochs=2, accumulate_grad_batches=2, logger=logger, log_every_n_steps=1)
    fitting.fit(model, DataLoader(Slow(8), 2))
    lines = read_timing(tmp_path / "fit")
    assert (lines[0]["step"], lines[-1]["step"], sum(line["steps"] for line in lines)) == (1, 4, 4)
    for line in lines:
        assert line["total_steps"] == 4
        assert began < line["time"] <= time.time() + 0.001
        assert per_step(line, "samples_per_second") == pytest.approx(4, rel=0.01)
        assert per_step(line, "flops_per_second") == pytest.approx(2000, rel=0.01)
        assert per_step(line, "data_share") >= 0.239
        assert line["peak_host_bytes"] > 10**8
    assert str(logger.rows).count("timing/step_seconds") == len(lines)
    assert "timing" not in str(read_metrics(tmp_path / "fit"))
    assert "The loader held the run back" in capsys.readouterr().err

    fitting.validate(model, DataLoader(Slow(5), 2), verbose=False)
    first, last = read_timing(tmp_path / "validate")
    assert (first["step"], last["step"], last["total_steps"]) == (1, 3, 3)
    assert per_step(last, "samples_per_second") * last["steps"] == pytest.approx(5, rel=0.01)
    assert per_step(last, "data_share") * last["steps"] >= 0.299


@pytest.mark.parametrize(
    ("style", "limits", "known"),
    [(Manual, {"max_epochs": 2}, True), (Streaming, {"max_steps": 7}, True), (Streaming, {"max_epochs": 2}, False)],
)
def test_the_total_is_the_step_at_which_training_ends(tmp_path, style, limits, known):
    fitting = trainer(tmp_path, **limits)
    fitting.fit(style(20, 4))
    assert {line["total_steps"] for line in read_timing(tmp_path / "fit")} == {fitting.global_step if known else None}


def test_lines_come_regularly_and_follow_a_torn_one(tmp_path, monkeypatch):
    trainer(tmp_path, max_steps=2).fit(Net(), Data())
    with (tmp_path / "fit/timing.jsonl").open("a") as file:
        file.write('{"step": 3, "tot')
    monkeypatch.setattr(timing, "_LONGEST", 0)
    trainer(tmp_path, max_steps=8).fit(Net(), Data())
    later = (tmp_path / "fit/timing.jsonl").read_text().splitlines()[3:]
    assert [json.loads(line)["step"] for line in later] == [3, 5, 7, 8]


def test_timing_adds_no_collective_to_a_step(tmp_path, monkeypatch):
    calls, reduce = [], Group.all_reduce
    monkeypatch.setattr(timing, "_LONGEST", 0)
    monkeypatch.setattr(Group, "all_reduce", lambda *a, label="": calls.append(label) or reduce(*a, label=label))
    trainer(tmp_path, max_steps=5, limit_val_batches=0).fit(Net(), Data())
    assert [label for label in calls if "step" in label or "timing" in label] == [
        *["the end of the step"] * 5,
        "the stage's timing",
    ]


def test_advice_is_of_the_latest_start_without_its_first_step(tmp_path):
    def line(provisional, data_share, rank):
        figures = {"steps": 10, "step_seconds": 1, "data_share": data_share, "slowest_rank_share": 0.4}
        return json.dumps({"provisional": provisional, "slowest_rank": rank, **figures})

    earlier = [line(True, 1, 0), line(False, 1, 0), "\0\0", "[]"]
    (tmp_path / "timing.jsonl").write_text(
        "\n".join([*earlier, line(True, 1, 0), *(line(False, 0.1, n) for n in range(3))])
    )
    assert bottlenecks.advice(tmp_path) == []


class Dawdle(Callback):
    def on_train_batch_start(self, trainer, *_):
        time.sleep(0.4 * (trainer.global_rank == 1))


@pytest.mark.ranks
@pytest.mark.parametrize("fsdp", [1, 2])
def test_the_summary_names_the_rank_that_the_others_wait_for(tmp_path, fsdp):
    settings = {"max_steps": 5, "callbacks": [target(Dawdle)]}
    output = run_ok(pipeline(tmp_path, trainer=settings, plugins={"mesh": {"fsdp": fsdp}}))
    assert "  Rank 1 held the run back" in output
    assert "The loader held" not in output
    last = read_timing(tmp_path / "run/fit")[-1]
    assert (last["step"], last["slowest_rank"]) == (5, 1)
    assert per_step(last, "samples_per_second") == pytest.approx(4, rel=0.01)
