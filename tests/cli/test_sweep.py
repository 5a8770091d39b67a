"""`harness sweep`."""

import os
import signal
from pathlib import Path

import pytest

from harness.commands.status import status
from harness.commands.sweep import grid
from harness.errors import PipelineError
from tests.launch import nodes
from tests.models import Net
from tests.support import assert_same_weights, harness_cli, pipeline, run_ok, target


class Touchy(Net):
    """Fails at one width, and at another sends the sweep the signal that a file names."""

    def on_train_batch_start(self, batch, batch_idx):
        if self.hparams.width == 3:
            raise ArithmeticError("too narrow")
        order = Path(self.trainer.default_root_dir).parents[2] / "signal"
        if self.hparams.width == 4 and self.global_step == 3 and order.exists():
            number = signal.Signals[order.read_text()]
            order.unlink()
            os.kill(os.getppid(), number)
            while not self.trainer.stop.requested:
                signal.pause()


def job(folder):
    return pipeline(folder, 1, model=target(Touchy), trainer={"max_steps": 6}, checkpoint={"every_n_steps": 2})


def states(folder):
    return {run.folder.name: run.state for run in status([folder])}


@pytest.mark.ranks
def test_it_goes_on_past_a_failure_and_continues_after_a_signal_and_a_kill(tmp_path):
    path, runs = job(tmp_path), tmp_path / "run"
    arguments = ("sweep", path, "model.width=2,3,4,5", "model.dropout=0.1")
    for name, status_, state in (("SIGKILL", -signal.SIGKILL, "lost"), ("SIGTERM", 128 + signal.SIGTERM, "stopped")):
        (tmp_path / "signal").write_text(name)
        assert harness_cli(*arguments).status == status_
        assert states(runs) == {"model.width=2": "finished", "model.width=3": "failed", "model.width=4": state}
    result = harness_cli(*arguments, cwd=tmp_path)
    assert result.status == 1
    assert result.output.count("nothing is left to do") == 1
    lines = [line.split() for line in result.output.splitlines() if line.startswith("run/model.width")]
    assert [(line[1], line[-1]) for line in lines[:4]] == [
        ("finished", "2"),
        ("failed", "3"),
        ("finished", "4"),
        ("finished", "5"),
    ]
    assert "1 of 4 points did not finish" in result.output
    run_ok(path, "model.width=4", "model.dropout=0.1", f"output_dir={tmp_path}/a/b")
    assert_same_weights(runs / "model.width=4", tmp_path / "a/b")

    # A point that does not fit its checkpoints is found before a new one starts.
    result = harness_cli("sweep", path, "model.width=6,5", "model.dropout=0.2")
    assert (result.status, "model.dropout: 0.1 -> 0.2" in result.output) == (2, True)
    assert not (runs / "model.width=6").exists()


@pytest.mark.parametrize(
    ("arguments", "words", "environment"),
    [
        (["trainer.max_steps=1,ten", "seed=0,1"], "(at the point seed=0,trainer.max_steps=ten and 1 more)", {}),
        (["plugins.mesh.sp=1,3"], "(at the point plugins.mesh.sp=3)", {}),
        (["seed=0,1", "weights_from=./gone.ckpt"], "does not exist", {}),
        (["seed=0,1", "trainer.devices=2"], "without torchrun or srun", nodes.srun(1, 2)[0]),
    ],
)
def test_all_points_are_checked_before_the_first_starts(tmp_path, arguments, words, environment):
    result = harness_cli("sweep", job(tmp_path), *arguments, env=environment)
    assert (result.status, result.output.count(words)) == (2, 1), result.output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-3, 1e-4", ["1e-3", "1e-4"]),
        ("[1,2],[3,[4,5]]", ["[1,2]", "[3,[4,5]]"]),
        ("{a: 1, b: 'x]'},null", ["{a: 1, b: 'x]'}", "null"]),
        ("${mul:2,3},6", ["${mul:2,3}", "6"]),
        ('\'a cat, asleep\',"a \\", b"', ["'a cat, asleep'", '"a \\", b"']),
        (r"a cat's toy,a dog's\, torn", ["a cat's toy", "a dog's, torn"]),
        ("../a/b,../a_b,..,猫", ["../a/b", "../a_b", "..", "猫"]),
        (f"{'x' * 300}1,{'x' * 300}2", [f"{'x' * 300}1", f"{'x' * 300}2"]),
    ],
    ids=range(8),
)
def test_values_are_split_at_outer_commas_and_get_folders_of_their_own(tmp_path, text, values):
    points = grid.points(["fixed=[0,1]", f"+key={text}"])
    assert [point.overrides for point in points] == [["fixed=[0,1]", f"+key={value}"] for value in values]
    for point in points:
        (tmp_path / point.name).mkdir()
    assert len(list(tmp_path.iterdir())) == len(values)


def test_a_point_keeps_its_folder_when_the_grid_is_extended_or_reordered():
    first, second = ({point.name for point in grid.points(each)} for each in (["a=1,2", "b=x,y"], ["b=y,x", "a=3,2,1"]))
    assert "a=1,b=x" in first < second


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a=1"], "harness run"),
        (["a=1,", "2"], "empty value"),
        (["a=1,1"], "twice"),
        (["a=1,2", "+a=3"], "more than once"),
        (["output_dir=a,b"], "folder of its own"),
        (["a=range(1,5)"], "Hydra's sweepers"),
        ([f"k{key}=0,1" for key in range(40)], "Hydra's sweepers"),
    ],
)
def test_a_bad_grid_is_refused(arguments, words):
    with pytest.raises(PipelineError, match=words):
        grid.points(arguments)
