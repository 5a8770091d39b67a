"""Damage to a record, or to a finished stage's last checkpoint, has a way forward that works."""

import json
import shutil

import pytest
from lightning.pytorch.loggers import TensorBoardLogger

from tests.support import assert_same_weights, harness_cli, pipeline, read_metrics, run_ok, target

pytestmark = pytest.mark.ranks

LAST = "fit/checkpoints/step-00000004"


def job(folder):
    logger = target(TensorBoardLogger, save_dir="${output_dir}/boards")
    stages = {"fit": {"trainer": {"max_steps": 4, "logger": logger}}, "validate": {"weights_from": "fit"}}
    return pipeline(folder, 1, stages=stages, checkpoint={"every_n_steps": 2})


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    run_ok(job(folder))
    return folder / "run"


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


@pytest.mark.parametrize("content", [b"", b"\0\xff{", b"[]"])
def test_records_that_can_be_made_again_are(run, whole, tmp_path, content):
    records = ["run.json", "versions.json", "pipeline.yaml", ".started-by", ".written.json"]
    for name in [*records, "fit/loggers.json", "fit/metrics.jsonl"]:
        (run / name).write_bytes(content)
    assert harness_cli("export", run, tmp_path / "out").status == 0
    assert "nothing is left to do" in run_ok(job(tmp_path))
    assert json.loads((run / "run.json").read_text())["folder"] == str(run)
    assert "torch" in json.loads((run / "versions.json").read_text())
    if not content:
        assert "the loggers start new runs" in run_ok(job(tmp_path), "stages.fit.trainer.max_steps=5")
        assert [row["step"] for row in read_metrics(run / "fit")] == [4]


def test_a_stages_record_is_deleted_as_the_message_says_or_the_stage_runs_again(run, whole, tmp_path):
    (run / "fit/stage.json").write_text("")
    (run / "validate/stage.json").write_text('{"format": 1, "number": 1, "settings": null, "data": [], "weights": []}')
    refused = harness_cli("run", job(tmp_path))
    assert (refused.status, "delete that file" in refused.output) == (2, True), refused.output
    (run / "fit/stage.json").unlink()
    output = run_ok(job(tmp_path))
    assert "Stage fit has no record" in output
    assert "The record of stage validate is damaged" in output
    assert_same_weights(run, whole)
    assert read_metrics(run / "validate") == read_metrics(whole / "validate")


def flip_a_bit(checkpoint):
    file = checkpoint / "tensors/__0_0.distcp"
    content = bytearray(file.read_bytes())
    content[len(content) // 6] ^= 1
    file.write_bytes(content)


def empty_the_manifest(checkpoint):
    (checkpoint / "manifest.json").write_text("")


@pytest.mark.parametrize("damage", [flip_a_bit, empty_the_manifest, shutil.rmtree])
def test_a_finished_stage_trains_its_lost_steps_again(run, whole, tmp_path, damage):
    damage(run / LAST)
    if damage is not flip_a_bit:
        refused = harness_cli("export", run, tmp_path / "out")
        assert (refused.status, "pipeline again" in refused.output) == (2, True), refused.output
    output = run_ok(job(tmp_path))
    assert "Resuming from step 2" in output
    assert "Stage validate is finished" in output
    assert_same_weights(run / LAST, whole / LAST)


def test_a_stage_whose_only_checkpoint_is_damaged_runs_again_once_it_is_moved_away(run, whole, tmp_path):
    shutil.rmtree(run / "fit/checkpoints/step-00000002")
    flip_a_bit(run / LAST)
    refused = harness_cli("run", job(tmp_path))
    assert (refused.status, f"move {run / 'fit'} away" in refused.output) == (2, True), refused.output
    (run / "fit").rename(tmp_path / "damaged")
    run_ok(job(tmp_path))
    assert_same_weights(run, whole)
