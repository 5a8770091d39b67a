"""A run knows its inputs by content and its own files by relative path."""

import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn

import harness
from harness.commands import planning
from harness.errors import PipelineError
from harness.records import schedule, stamps
from harness.testing import load_weights
from harness.training.checkpoints import folder, frozen
from tests.models import Data, Net
from tests.support import assert_same_weights, harness_cli, pipeline, run_ok, target


def exported(run, *options, **how):
    out = run.parent / f"export-{len(list(run.parent.iterdir()))}.safetensors"
    result = harness_cli("export", run, out, *options, **how)
    assert result.status == 0, result.output
    return safetensors.torch.load_file(out)


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


@pytest.mark.ranks
@pytest.mark.parametrize("dirpath", [None, "${output_dir}/best"])
def test_a_copied_run_remembers_its_best_and_leaves_the_original_alone(tmp_path, dirpath):
    # The loss falls, so the first epoch stays the best only for as long as its score is remembered.
    savers = [
        target(ModelCheckpoint, monitor="val_loss", mode="max", dirpath=dirpath),
        target(ModelCheckpoint, monitor="val_loss", filename="low-{epoch}", dirpath=dirpath),
    ]
    path = pipeline(tmp_path, 1, trainer={"max_epochs": 1, "callbacks": savers})
    run, copy = tmp_path / "run", tmp_path / "copy"
    run_ok(path)
    first, original = load_weights(run), contents(run)
    shutil.copytree(run, copy, copy_function=shutil.copyfile)

    run_ok(path, f"output_dir={copy}", "trainer.max_epochs=2")
    assert sorted(each.name for each in copy.rglob("*.ckpt")) == ["epoch=0-step=12.ckpt", "low-epoch=1.ckpt"]
    assert_equal(load_weights(copy, "best"), first)
    assert contents(run) == original
    next(copy.rglob("epoch=0*.ckpt")).unlink()
    with pytest.raises(PipelineError, match=r"copy/.*epoch=0-step=12\.ckpt, is gone"):
        load_weights(copy, "best")


@pytest.mark.ranks
def test_the_best_of_a_run_that_was_set_aside_is_its_own_and_a_shared_file_is_checked(tmp_path):
    saver = target(ModelCheckpoint, monitor="val_loss", filename="best", enable_version_counter=False)
    path = pipeline(tmp_path, 1, trainer={"max_epochs": 1, "callbacks": [saver]})
    shared = f"trainer.callbacks.0.dirpath={tmp_path / 'shared'}"
    run_ok(path)
    first = load_weights(tmp_path / "run")
    run_ok(path, "--fresh", "model.lr=0.1")
    assert_equal(exported(tmp_path / "run.old-1", "--weights", "best"), first)

    # As the first release wrote it.
    manifest = next(tmp_path.glob("run.old-1/fit/checkpoints/*/manifest.json"))
    manifest.write_text(json.dumps({k: v for k, v in json.loads(manifest.read_text()).items() if k != "stage_folder"}))
    assert_equal(load_weights(tmp_path / "run.old-1", "best"), first)

    run_ok(path, shared, f"output_dir={tmp_path / 'a'}")
    assert_equal(load_weights(tmp_path / "a", "best"), first)
    shutil.copy(tmp_path / "run/fit/checkpoints/best.ckpt", tmp_path / "shared")
    with pytest.raises(PipelineError, match="has been overwritten"):
        load_weights(tmp_path / "a", "best")


@pytest.mark.parametrize("leaves_a_link", [False, True])
def test_a_scripts_moved_run_remembers_its_best(tmp_path, leaves_a_link):
    def fit(name, epochs):
        saver = ModelCheckpoint(monitor="val_loss", mode="max")
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        settings = {"output_dir": tmp_path / name, "seed": 0}
        torch.manual_seed(0)
        harness.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=saver, pipeline=settings, **quiet).fit(
            Net(), Data()
        )
        return Path(saver.best_model_path)

    fit("old", 1)
    (tmp_path / "old").rename(tmp_path / "new")
    if leaves_a_link:
        (tmp_path / "old").symlink_to("new")
    assert fit("old" if leaves_a_link else "new", 2) == tmp_path / "new/fit/checkpoints/epoch=0-step=12.ckpt"


class Taught(Net):
    def __init__(self, notes: Path | None = None, shift: float = 0.0, thawed: bool = False, lr: float = 0.01):
        super().__init__(lr=lr)
        self.teacher = Net().requires_grad_(thawed)
        self.teacher.net[0].weight.data[0, 1] += shift  # no value that a sample of eight would meet
        if notes and notes.exists():
            assert notes.read_text() == "ours"


PROJECT = "from tests.test_moved_runs import Taught\nclass Mine(Taught): ...\n"


@pytest.mark.ranks
def test_a_moved_project_exports_and_continues_with_paths_to_its_own_stages(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    stopper = target(EarlyStopping, monitor="val_loss", mode="max", patience=0)
    saver = target(ModelCheckpoint, dirpath="${output_dir}/saved")
    stages = {
        "source": {"trainer": {"max_steps": 20_000, "callbacks": [stopper, saver]}},
        "train": {
            "model": {"_target_": "moved_project.Mine", "notes": "${output_dir}/notes"},
            "weights_from": {"teacher": "${output_dir}/source"},
            "trainer": {"max_steps": 2},
        },
    }
    pipeline(old, 1, stages=stages, output_dir="${oc.env:PLACE}/run")
    (old / "moved_project.py").write_text(PROJECT)
    run_ok("job.yaml", cwd=old, env={"PLACE": old})
    (old / "run/notes").write_text("ours")
    before = exported(old / "run", env={"PLACE": old})
    old.rename(new)
    (old / "run").mkdir(parents=True)
    (old / "run/notes").write_text("another run's")

    assert_equal(exported(new / "run", env={"PLACE": old}), before)
    assert "nothing is left to do" in run_ok("job.yaml", cwd=new, env={"PLACE": new})
    assert "Resuming from step 2" in run_ok("job.yaml", "stages.train.trainer.max_steps=3", cwd=new, env={"PLACE": new})
    teacher = {f"teacher.{key}": value for key, value in load_weights(new / "run/source").items()}
    assert_equal({key: load_weights(new / "run")[key] for key in teacher}, teacher)


@pytest.mark.ranks
def test_frozen_weights_come_from_the_checkpoint_that_the_stage_read_or_are_refused(tmp_path):
    source = pipeline(tmp_path / "source", 1, model=target(Net, lr=1e-6), trainer={"max_steps": 2})
    teacher = {"teacher": str(tmp_path / "source/run")}
    path = pipeline(tmp_path, 1, model=target(Taught), weights_from=teacher, trainer={"max_steps": 2})
    run_ok(source)
    run_ok(path)
    before = exported(tmp_path / "run")
    run_ok(source, "trainer.max_steps=4")
    assert_equal(exported(tmp_path / "run"), before)

    record = tmp_path / "run/fit/stage.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"finished": False}))
    output = run_ok(path, "trainer.max_steps=3")
    assert "`weights_from.teacher` names has changed" in output
    assert_equal(load_weights(tmp_path / "run")["teacher.net.0.bias"], before["teacher.net.0.bias"])

    shutil.rmtree(tmp_path / "source/run/fit/checkpoints/step-00000002")
    result = harness_cli("export", tmp_path / "run", tmp_path / "out")
    assert (result.status, "leaves out the frozen teacher" in result.output) == (2, True), result.output


@pytest.mark.ranks
@pytest.mark.parametrize(("devices", "plugins"), [(1, {}), (2, {"mesh": {"fsdp": 2}})])
def test_one_other_value_is_noticed_even_where_a_later_stage_thaws_it(tmp_path, devices, plugins):
    later = {"weights_from": "fit", "model": {"thawed": True}, "action": "validate"}
    stages = {"fit": {}, "same": later, "other": later | {"model": {"thawed": True, "shift": 1e-6}}}
    sections = {"model": target(Taught), "stages": stages, "plugins": plugins}
    result = harness_cli("run", pipeline(tmp_path, devices, trainer={"max_steps": 1}, **sections))
    assert json.loads((tmp_path / "run/same/stage.json").read_text())["finished"], result.output
    assert (result.status, "the frozen teacher.net.0.weight, and" in result.output) == (2, True), result.output


def test_frozen_values_are_compared_exactly_across_types_and_roughly_with_the_first_releases():
    values = torch.randn(100, generator=torch.Generator().manual_seed(0))
    swapped = values.clone()
    swapped[[1, 2]] = values[[2, 1]]
    known = frozen.sample(values)
    for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        assert frozen.alike(known, frozen.sample(values.to(dtype)))
        assert not frozen.alike(known, frozen.sample(swapped.to(dtype)))
    assert frozen.alike(known["values"], frozen.sample(values.bfloat16()))
    assert not frozen.alike(known["values"], frozen.sample(values * 1.1))


class Judged:
    """A finished stage with a checkpoint, which took its weights from a file."""

    def __init__(self, tmp_path, key):
        self.path, self.key, self.run = pipeline(tmp_path, 1), key, tmp_path / "run"
        self.file = tmp_path / "w.ckpt"
        self.file.write_bytes(b"first")
        checkpoint = folder.path_for(self.run / "fit", 1)
        checkpoint.mkdir(parents=True)
        folder.Manifest(1, "id", 1, 1, 1, 0, {folder.STATE: [0, 0]}).write(checkpoint)
        self.decide().record.write(self.run / "fit", finished=True)

    def decide(self, source=None):
        (stage,) = planning.read(self.path, [f"{self.key}={source or self.file}"]).stages
        return schedule.judge(stage, schedule.StageRecord.of(stage, 0, [], self.run), self.run / "fit")


@pytest.mark.parametrize("key", ["weights_from", "ckpt_path"])
def test_a_file_is_known_by_its_content(tmp_path, monkeypatch, key):
    monkeypatch.setattr(stamps, "_SETTLED_NS", -1)
    stage = Judged(tmp_path, key)
    os.utime(stage.file, ns=(1, 1))
    assert stage.decide().verdict == "skip"
    copy = shutil.copy(stage.file, tmp_path / "copy.ckpt")
    assert stage.decide(copy).verdict == "skip"
    if key == "weights_from":
        with pytest.raises(PipelineError, match="this changed since"):
            stage.decide(f"{copy}:ema")

    stage.file.write_bytes(b"other")
    os.utime(stage.file, ns=(1, 1))
    assert stage.decide().verdict == "replace"
    stage.file.unlink()
    stage.decide().record.refresh(stage.run / "fit")
    stage.file.write_bytes(b"first")
    assert stage.decide().verdict == "skip"


def test_a_file_that_is_untouched_is_read_once(tmp_path, monkeypatch):
    monkeypatch.setattr(stamps, "_SETTLED_NS", -1)
    (tmp_path / "w").write_bytes(b"abc")
    expected = "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    assert stamps.stamp("w", tmp_path) == expected
    monkeypatch.delattr("hashlib.file_digest")
    assert stamps.stamp("w", tmp_path) == expected


def test_a_stamp_of_the_first_release_still_compares_and_is_replaced(tmp_path):
    stage = Judged(tmp_path, "weights_from")
    file = stage.run / "fit/stage.json"
    old = {key: json.loads(file.read_text())[key] for key in ("format", "number", "settings", "data", "finished")}
    file.write_text(json.dumps(old | {"weights": ["6-1"]}))
    assert stage.decide().verdict == "replace"
    file.write_text(json.dumps(old | {"weights": [f"5-{stage.file.stat().st_mtime_ns}"]}))
    assert stage.decide().verdict == "skip"
    stage.decide().record.refresh(file.parent)
    os.utime(stage.file, ns=(1, 1))
    assert stage.decide().verdict == "skip"


@pytest.mark.ranks
def test_frozen_weights_are_found_in_the_copy_that_the_last_command_named(tmp_path):
    state = nn.ModuleDict({"net": Net().net}).state_dict()
    safetensors.torch.save_file(state, tmp_path / "a.safetensors")
    path = pipeline(tmp_path, 1, model=target(Taught), trainer={"max_steps": 1})
    run_ok(path, "weights_from.teacher=a.safetensors", cwd=tmp_path)
    (tmp_path / "a.safetensors").rename(tmp_path / "b.safetensors")
    assert "nothing is left to do" in run_ok(path, "weights_from.teacher=b.safetensors", cwd=tmp_path)
    assert_equal(exported(tmp_path / "run")["teacher.net.0.bias"], state["net.0.bias"])


@pytest.mark.ranks
def test_the_last_stage_of_a_copy_does_not_depend_on_the_times_of_its_files(tmp_path):
    run_ok(pipeline(tmp_path, 1, trainer={"max_steps": 1}, stages={"old": {}}))
    run_ok(pipeline(tmp_path, 1, trainer={"max_steps": 2}, stages={"new": {}}))
    os.utime(tmp_path / "run/new/stage.json", ns=(1, 1))
    assert_same_weights(tmp_path / "run", tmp_path / "run/new")
