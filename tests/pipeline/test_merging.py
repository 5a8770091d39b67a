from pathlib import Path

import pytest
from lightning.pytorch.callbacks import Timer

from harness import pipeline
from harness.pipeline.document import sources
from tests.pipeline import zoo

BASE = """
    model: {_target_: zoo.Net, lr: 1, width: 2}
    trainer:
      max_steps: 5
      callbacks: [{_target_: lightning.pytorch.callbacks.EarlyStopping, monitor: loss}]
"""


def test_files_merge_in_order_and_a_shared_base_counts_once(load, write):
    write("lib/base.yaml", BASE)
    write("lib/fast.yaml", "extends: base.yaml\nmodel: {lr: 3, label: fast}")
    write("lib/wide.yaml", "extends: base.yaml\nmodel: {width: 9, label: wide}")
    loaded = load("extends: [lib/fast.yaml, lib/wide.yaml]\ntrainer:\n  # max_steps: 9\n")
    assert loaded.stages[0].model.arguments == {"lr": 3, "width": 9, "label": "wide"}
    assert loaded.stages[0].trainer["max_steps"] == 5
    assert loaded.name == "p"


def test_a_new_stage_comes_before_the_inherited_one_that_follows_it(load, write):
    write("base.yaml", "model: {_target_: zoo.Net}\nstages: {train: {}, test: {}}")
    stages = "{first: {action: fit}, second: {action: fit}, train: {seed: 1}, last: {action: fit}}"
    loaded = load(f"extends: base.yaml\nstages: {stages}")
    assert [stage.name for stage in loaded.stages] == ["first", "second", "train", "test", "last"]


def test_weights_on_the_command_line_go_to_the_only_stage_that_is_left(load):
    text = "model: {_target_: zoo.Net}\nstages: {train: {}}"
    (stage,) = load(text, "weights_from=runs/old", "stages.train=false", "stages.test={}").stages
    assert (stage.name, stage.weights_from[0].source) == ("test", Path.cwd() / "runs/old")


def test_a_problem_points_into_the_file_that_set_the_value(refuse, write):
    write("base.yaml", "model:\n  _target_: zoo.Net\n  lr: slow\n  width: 0\n  flag: 3\n")
    problems = refuse("extends: base.yaml\nmodel:\n  width: -1\n", "model.flag=4")
    assert [problem.split(": ")[0] for problem in problems] == ["base.yaml:3", "p.yaml:3", "override model.flag=4"]


def test_extends_cycles_and_missing_files(refuse, write):
    write("base.yaml", "seed: 1\nextends: p.yaml")
    cycle, missing = refuse("extends:\n- base.yaml\n- bse.yaml")
    assert cycle.startswith("base.yaml:2: extends: the files extend each other (p.yaml -> base.yaml -> p.yaml)")
    assert missing.startswith("p.yaml:3: extends: there is no file bse.yaml")
    assert "did you mean `base.yaml`?" in missing


def test_bundled_pipelines_go_by_name(load, refuse, write, monkeypatch):
    shipped = {"tiny": write("shipped/tiny.yaml", BASE).resolve()}
    monkeypatch.setattr(sources, "bundled", lambda: shipped)
    Path("tiny").mkdir()
    assert (load(Path("tiny")).name, load(Path("tiny")).import_paths) == ("tiny", (Path.cwd(),))
    assert load("extends: tiny").stages[0].trainer["max_steps"] == 5
    assert "did you mean `tiny`?" in refuse(Path("tini"))[0]


def test_a_checkout_bundles_its_own_pipelines():
    checkout = Path(__file__).parents[2] / "pipelines"
    assert pipeline.bundled()["quickstart"] == checkout / "quickstart.yaml"


def test_another_class_replaces_the_section_and_the_same_class_merges(load):
    assert load(BASE, "model.depth=3", "model._target_=zoo.Small").stages[0].model.arguments == {"depth": 3}
    base = "model: zoo.Net\noptimizer: {class_path: torch.optim.Adam, init_args: {lr: 2}}"
    optimizer = load(base, "optimizer={_target_: torch.optim.adam.Adam, eps: 1}").stages[0].optimizer
    assert optimizer.arguments == {"lr": 2, "eps": 1}


def test_overrides_reach_into_lists_and_either_spelling(load):
    overrides = ["trainer.callbacks[0].patience=7", "trainer.callbacks.0.init_args.mode=max", "+model.init_args.lr=4"]
    stage = load(BASE, *overrides).stages[0]
    assert stage.trainer["callbacks"][0].arguments == {"monitor": "loss", "patience": 7, "mode": "max"}
    assert stage.model.get("lr") == 4


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.lr", "write KEY=VALUE"),
        ("model..lr=1", "an empty part"),
        ("trainer.callbacks.1.patience=1", "the list has 1 items"),
        ("trainer.callbacks+=x", "give the whole list"),
        ("extends=a.yaml", "cannot be overridden"),
        ("max_steps=1", "belongs under `trainer`"),
        ("lr=1", "belongs under `model`"),
        ("trainer.seed=1", "belongs at the top level"),
        ("trainer.max_step=1", "did you mean `max_steps`?"),
    ],
)
def test_wrong_overrides(refuse, override, message):
    (problem,) = refuse(BASE, override)
    assert problem.startswith(f"override {override}: ")
    assert message in problem


def test_a_mapping_may_hold_classes_and_objects(load):
    model = {"_target_": zoo.Net, "root": Path("a b"), "label": "010", "shape": (2, 3), "span": zoo.Range(0, 1)}
    loaded = load({"model": model | {"colour": zoo.Colour.BLUE, "schedule": {1: 0.5}, "lr": 1e-20}})
    assert loaded.stages[0].model.get("span") == zoo.Range(0, 1)
    assert loaded.stages[0].model.get("label") == "010"
    assert loaded.import_paths == (Path.cwd(),)


def test_objects_that_yaml_cannot_spell_do_not_spoil_the_record():
    timer = Timer()
    overrides = {"trainer.callbacks": [timer], "model.lr": 2}
    loaded = pipeline.load({"model": {"_target_": zoo.Net}}, overrides, find_plugin=zoo.find_plugin)
    assert loaded.stages[0].trainer["callbacks"] == [timer]
    assert loaded.stages[0].settings["trainer.callbacks"] == ["<lightning.pytorch.callbacks.timer.Timer>"]
    Path("again.yaml").write_text(loaded.text)
    assert pipeline.load("again.yaml", find_plugin=zoo.find_plugin).stages[0].model == loaded.stages[0].model
