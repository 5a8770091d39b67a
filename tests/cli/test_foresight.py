"""What is refused before any rank starts, and how users' text is printed."""

import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import harness
from harness.commands import planning
from harness.distributed.guard.stacks import Line, call_site
from harness.launch import report
from harness_plugins import ema
from tests.models import Data, Net
from tests.support import harness_cli, pipeline, target


class Aliased(Net):
    def __init__(self):
        super().__init__()
        self.test_step = self.validation_step


class Saving(Net):
    def configure_callbacks(self):
        return ModelCheckpoint(monitor="val_loss")


class Swa(Callback):
    state_key = "swa"


def plan(tmp_path, first, later):
    return planning.plan(planning.read(pipeline(tmp_path, 1, stages={"fit": first, "later": later})))


def evaluates(source):
    return {"action": "validate", "weights_from": source}


def callbacks(*listed, **more):
    return {"trainer": {"callbacks": list(listed), **more}}


@pytest.mark.parametrize(
    ("first", "later", "words"),
    [
        ({}, evaluates("fit:ema"), "keeps no 'ema' weights; add `ema:`"),
        ({}, evaluates({"net": "${output_dir}/fit:ema"}), "weights_from.net: the stage 'fit' keeps no 'ema'"),
        ({"plugins": {"ema": {}}}, evaluates("fit:eam"), "keeps no 'eam' weights"),
        (callbacks(target(ModelCheckpoint)), evaluates("fit:best"), "ModelCheckpoint that has a `monitor`"),
        ({"action": "validate"}, evaluates("fit"), "does not train"),
        ({}, evaluates("${output_dir}/later"), "has not run by then"),
        ({}, evaluates("w.safetensors:ema"), "holds one set of weights"),
        ({}, {"action": "test"}, "Net has no `test_step`"),
        ({}, {"action": "predict", "data": target(LightningDataModule)}, "has no `predict_dataloader`"),
        ({}, callbacks(target(EarlyStopping, monitor="a", mode="low")), "EarlyStopping refuses"),
        ({}, callbacks(target(ModelCheckpoint), enable_checkpointing=False), "is false, but"),
        ({}, {"optimizer": {"_target_": "torch.optim.SGD", "lr": -1}}, "Invalid learning rate"),
    ],
)
def test_a_later_stages_mistake_is_refused_by_plan_with_its_line(tmp_path, first, later, words):
    with pytest.raises(harness.PipelineError, match=r"job\.yaml:\d+: ") as refusal:
        plan(tmp_path, first, later)
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ({"plugins": {"ema": {}}}, evaluates("fit:ema")),
        (callbacks(target(ModelCheckpoint, monitor="val_loss")), evaluates("fit:best")),
        ({"model": target(Saving)}, evaluates("fit:best")),
        (callbacks(target(Swa)), evaluates("fit:swa")),
        ({}, {"action": "test", "model": target(Aliased)}),
    ],
)
def test_what_can_work_is_not_refused(tmp_path, first, later):
    assert [each.stage.name for each in plan(tmp_path, first, later)] == ["fit", "later"]


def test_a_first_stage_that_lacks_a_method_is_planned_with_a_warning(tmp_path):
    first, _ = plan(tmp_path, {"action": "test"}, {})
    assert first.warnings == ["Net has no `test_step`, which the stage 'fit' needs to test; add one"]


def test_a_later_stages_file_is_opened_before_any_rank_starts(tmp_path):
    torch.save({"state_dict": {}}, tmp_path / "w.ckpt")
    stages = {"fit": {}, "later": evaluates(f"{tmp_path}/w.ckpt:ema")}
    result = harness_cli("run", pipeline(tmp_path, 1, stages=stages))
    assert (result.status, "has no 'ema' weights" in result.output) == (2, True), result.output


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("trainer.num_nodes=1e9", "1,000,000,000 nodes"),
        ("trainer.devices=1e12", "ranks on a node"),
        ("guard.timeout=.inf", "more than torch can wait"),
        ("output_dir=s3://bucket/run", "is a URL"),
        ("ckpt_path=https://localhost/a.ckpt", "is a URL"),
        ("weights_from=gs://bucket/a.ckpt?key=1", "put credentials in the environment"),
    ],
)
def test_absurd_sizes_and_urls_are_refused_where_they_were_set(tmp_path, override, words):
    with pytest.raises(harness.PipelineError, match=f"override {override[:8]}.*{words}"):
        planning.read(pipeline(tmp_path, 1), [override])


def test_a_script_and_the_other_commands_refuse_them_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(harness.PipelineError, match="nodes of 1 rank"):
        harness.Trainer(accelerator="cpu", num_nodes=10**6)
    with pytest.raises(harness.PipelineError, match="is a URL"):
        harness.Trainer(pipeline={"output_dir": "memory://bucket/run"})
    for command in (("export", "run", "s3://bucket/out"), ("plan", "s3://bucket/job.yaml")):
        assert "is a URL" in harness_cli(*command).output
    assert list(tmp_path.iterdir()) == []


def test_control_characters_and_markup_are_printed_as_text(tmp_path):
    path = pipeline(tmp_path, 1, name="[/red]é\x1b]0;x\x07\nstage")
    assert "[/red]é\\x1b]0;x\\x07\\nstage: 1 rank" in harness_cli("plan", path).output
    assert "there is no file a\\x1bc.yaml" in harness_cli("plan", "a\x1bc.yaml").output


class Bracketed(Net):
    def validation_step(self, batch, batch_idx):
        self.log_dict({"acc[top1]": 1.0, "a[/b]": 2.0})


def test_the_table_of_results_shows_names_as_they_are(capsys):
    harness.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False).validate(Bracketed(), Data())
    table = capsys.readouterr().out
    assert " acc[top1] " in table
    assert " a[/b] " in table


def test_reports_point_to_the_users_line_and_to_a_bundled_plugins_only_for_want_of_one():
    users, bundled = Line(__file__, 1, "training_step"), Line(ema.__file__, 1, "update")
    assert report._users([users, bundled], depth=1)[0] == f"  {users}"
    assert report._users([bundled], depth=1)[0] == f"  {bundled}"
    inside = compile("call_site(__import__('sys')._getframe())", ema.__file__, "eval")
    assert eval(inside, {"call_site": call_site}).file == __file__
