"""What people bring from Hydra's configs."""

import pytest
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor
from omegaconf import DictConfig, ListConfig
from torch import nn


def extra(load, section):
    """What a model is handed for `section`."""
    return load(f"model:\n  _target_: zoo.Net\n  extra: {section}").stages[0].model.arguments["extra"].build()


def echo(*args, **kwargs):
    return args, kwargs


ECHO = "_target_: tests.pipeline.test_hydra_habits.echo"
LINEAR = "{_target_: torch.nn.Linear, _args_: [2, 3]}"


def test_positional_arguments_may_hold_sections(load):
    built = extra(load, f"{{_target_: torch.nn.Sequential, _args_: [{LINEAR}, {{_target_: torch.nn.ReLU}}]}}")
    assert repr(built) == repr(nn.Sequential(nn.Linear(2, 3), nn.ReLU()))


def test_positional_arguments_are_checked_by_their_annotations(load, refuse):
    assert load("model: {_target_: zoo.Small, _args_: [1e2]}").stages[0].model.get("depth") == 100
    assert "whole number" in refuse("model: {_target_: zoo.Small, _args_: [deep]}")[0]
    assert "depth" in refuse("model: {_target_: zoo.Small, _args_: [1], depth: 2}")[0]
    assert "_args_" in refuse("model: {_target_: zoo.Small, _args_: [1, 0.1, 3]}")[0]


def test_without_recursion_a_nested_section_arrives_as_a_config(load):
    _, given = extra(load, f"{{{ECHO}, _recursive_: false, part: {LINEAR}}}")
    assert isinstance(given["part"], DictConfig)
    assert given["part"] == {"_target_": "torch.nn.Linear", "_args_": [2, 3]}


@pytest.mark.parametrize(
    ("convert", "kinds"),
    [("none", (DictConfig, ListConfig)), ("partial", (dict, list)), ("object", (dict, list)), ("all", (dict, list))],
)
def test_convert_chooses_the_containers(load, convert, kinds):
    _, given = extra(load, f"{{{ECHO}, _convert_: {convert}, a: {{layer: {LINEAR}, text: '\\${{x}}'}}, b: [1]}}")
    assert (type(given["a"]), type(given["b"])) == kinds
    assert isinstance(given["a"]["layer"], nn.Linear)
    assert given["a"]["text"] == "${x}"


def test_a_tilde_removes_a_key(load, refuse):
    text = "model: {_target_: zoo.Net, lr: 1, width: 2}"
    assert load(text, "~model.lr").stages[0].model.arguments == {"width": 2}
    assert load(text, "~model.lr=1").stages[0].model.arguments == {"width": 2}
    assert refuse(text, "~model.widht")[0].startswith("override ~model.widht")


NAMED = """
model: {_target_: zoo.Net}
trainer:
  _target_: lightning.pytorch.trainer.Trainer
  callbacks:
    stop: {_target_: lightning.pytorch.callbacks.EarlyStopping, monitor: val_loss}
    rates: {_target_: lightning.pytorch.callbacks.LearningRateMonitor}
  logger:
    csv: {_target_: lightning.pytorch.loggers.CSVLogger, save_dir: logs}
"""


def test_named_callbacks_and_loggers_are_the_same_as_listed_ones(load):
    trainer = load(NAMED, "trainer.callbacks.stop.patience=7").stages[0].trainer
    assert [each.cls for each in trainer["callbacks"]] == [EarlyStopping, LearningRateMonitor]
    assert trainer["callbacks"][0].get("patience") == 7
    assert [each.cls.__name__ for each in trainer["logger"]] == ["CSVLogger"]
    assert "_target_" not in trainer


@pytest.mark.parametrize("override", ["~trainer.callbacks.stop", "trainer.callbacks.stop=null"])
def test_a_named_callback_can_be_dropped(load, override):
    assert [each.cls for each in load(NAMED, override).stages[0].trainer["callbacks"]] == [LearningRateMonitor]


def test_another_trainer_class_is_refused(refuse):
    (problem,) = refuse("model: {_target_: zoo.Net}\ntrainer: {_target_: zoo.Net}")
    assert problem.startswith("p.yaml:2: trainer._target_: ")


def test_a_defaults_list_is_told_how_to_run_hydra(refuse):
    (problem,) = refuse("defaults:\n  - _self_\n  - model: mnist\nseed: 1")
    assert problem.startswith("p.yaml:")
    assert "Hydra" in problem


def test_dropping_what_stays_is_refused(refuse):
    assert "there is no 'stpo' to drop; did you mean `stop`?" in refuse(NAMED, "trainer.callbacks.stpo=null")[0]
    text = "model: {_target_: zoo.Net, lr: 1}\nstages: {fit: {model: {lr: 2}}}"
    assert "has no effect, since every stage sets its own" in refuse(text, "~model.lr")[0]
