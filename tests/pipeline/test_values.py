import pickle
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import nn

from harness.pipeline import Target
from tests.pipeline import zoo


def net(line):
    return f"model:\n  _target_: zoo.Net\n  {line}\n"


@pytest.mark.compat
@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("lr", "5e-5", 5e-5),
        ("lr", ".5e3", 500.0),
        ("lr", "1", 1.0),
        ("lr", "'1e-4'", 1e-4),
        ("lr", "-.inf", float("-inf")),
        ("width", "1e4", 10_000),
        ("width", "10_000", 10_000),
        ("width", "010", 10),
        ("width", "1e23", 10**23),
        *(("label", text, text) for text in ["no", "off", "010", "16:9", "1.10", "1e3", "2024-01-01", "null", "~/a"]),
        ("root", "010", Path("010")),
        ("root", "~/my clips", Path.home() / "my clips"),
        ("root", "null", None),
        ("source", "s3://a//b", "s3://a//b"),
        ("source", "~/a", str(Path.home() / "a")),
        ("flag", "yes", True),
        ("flag", "Off", False),
        ("limit", "1", 1),
        ("limit", "1.0", 1.0),
        ("limit", "1e3", 1000),
        ("limit", "1e-1", 0.1),
        ("rate", "0.5", 0.5),
        ("mode", "no", "no"),
        ("mode", "16", 16),
        ("colour", "blue", zoo.Colour.BLUE),
        ("colour", "BLUE", zoo.Colour.BLUE),
        ("shape", "[2, 1e1]", (2, 10)),
        ("names", "[no, 01]", ["no", "01"]),
        ("tags", "[a, 1]", {"a", "1"}),
        ("schedule", "{0: 1, 1e2: .5}", {0: 1.0, 100: 0.5}),
        ("noise", "{kind: off, scale: {high: 3}}", zoo.Noise("off", zoo.Range(0, 3))),
        ("span", "{high: 9}", zoo.Range(2, 9)),
        ("budget", "{steps: 1e2, label: 010}", zoo.Budget(steps=100, label="010")),
        ("kilos", "3k", 3000),
        ("pause", "0:30:00", timedelta(minutes=30)),
        ("dtype", "torch.bfloat16", torch.bfloat16),
        ("dtype", "bfloat16", torch.bfloat16),
        ("norm", "torch.nn.RMSNorm", nn.RMSNorm),
        ("activation", "torch.tanh", torch.tanh),
        ("unimported", "{1: 2}", {"1": 2}),
        ("untyped", "[no, 010, 16:9, .5e3, '1', true, ~, 0x1F]", ["no", 10, "16:9", 500.0, "1", True, None, 31]),
        ("number", "0.5", 0.5),
        ("odd", "[1]", [1]),
        ("shuffle", "no", False),
        ("steps", "1e4", 10_000),
        ("steps", "0.5", 0.5),
    ],
)
def test_a_value_takes_its_parameters_type(load, name, text, value):
    for pipeline in (load(net(f"{name}: {text}")), load(net(""), f"model.{name}={text}")):
        found = pipeline.stages[0].model.arguments[name]
        assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize("text", ["a: b # c", "{epoch}-{step}", "[draft]", "{x}", "a=b", "", " two\nlines ", "*"])
def test_an_override_for_text_needs_no_yaml_quotes(load, text):
    assert load(net(""), f"model.label={text}").stages[0].model.get("label") == text


def test_devices(load):
    assert load(net("device: cuda:1")).stages[0].model.get("device").build() == torch.device("cuda", 1)


def test_a_hydra_config_object(load):
    assert load("model: {_target_: zoo.Configured, cfg: {a: {b: 1}}}").stages[0].model.get("cfg").build().a.b == 1


def test_sizes_with_units(load):
    assert load(net("memory: 2GiB")).stages[0].model.get("memory") == 2**31


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lr: fast", "model.lr: expected a number, not 'fast'"),
        ("lr: true", "expected a number"),
        ("lr: 0,5", "expected a number"),
        ("lr:", "has no value"),
        ("label:", "has no value"),
        ("lr: ???", "add model.lr=VALUE to the command"),
        ("lr: null", "expected a number, not null"),
        ("rate: None", "YAML spells it `null`"),
        ("width: 2.5", "expected a whole number"),
        ("width: 1e999999", "expected a whole number"),
        ("width: 0", "should be greater than 0"),
        ("rate: 2", "should be less than or equal to 1"),
        ("flag: maybe", "expected true or false"),
        ("label: [a]", "put quotes around it"),
        ("colour: bleu", "did you mean `blue`?"),
        ("shape: [1, 2, 3]", "a list of 2 items"),
        ("names: abc", "write a list"),
        ("schedule: {1: 1, 01: 2}", "repeats an earlier key"),
        ("noise: {scale: {hihg: 1}}", "model.noise.scale.hihg: unknown key; did you mean `high`?"),
        ("span: {high: 1}", "model.span: `low` is above `high`"),
        ("budget: {steps: 0}", "should be greater than 0"),
        ("backbone: {in_features: 1}", "name its class with `_target_`"),
        ("backbone: {_target_: torch.nn.Liner}", "did you mean `torch.nn.Linear`?"),
        ("backbone: {_target_: torch.nn.Linear, in_features: 1}", "model.backbone.out_features: is required"),
        ("backbone: {_target_: zoo.Bare}", "which zoo.Bare is not"),
        ("backbone: {class_path: torch.nn.ReLU, inplace: true}", "put it under `init_args`"),
        ("norm: zoo.Bare", "which zoo.Bare is not"),
        ("optimizer: {class_path: torch.optim.SGD, init_args: {momentun: 1}}", "did you mean `momentum`?"),
    ],
)
def test_a_wrong_value_is_refused_at_its_line(refuse, line, message):
    (problem,) = refuse(net(line))
    assert problem.startswith("p.yaml:3: model.")
    assert message in problem


def test_an_override_that_is_half_a_list_is_not_taken_for_text(refuse):
    assert "not a valid YAML list" in refuse(net(""), "model.untyped=[1, 2")[0]


def test_targets_nest_and_pickle(load):
    pipeline = load("""
        model:
          _target_: zoo.Net
          heads: {a: [{_target_: torch.nn.Linear, in_features: 2, out_features: 3}, torch.nn.ReLU]}
          noise: {layer: {class_path: torch.nn.Dropout, init_args: {p: 0.25}}}
          extra: {_target_: torch.optim.SGD, _partial_: true, lr: 0.5}
          optimizer: {class_path: AdamW, init_args: {lr: 0.25}}
          activation: {_target_: torch.nn.GELU}
          optimizer_init: {class_path: torch.optim.SGD, init_args: {lr: 1}}
    """)
    built = Target(dict, pickle.loads(pickle.dumps(pipeline)).stages[0].model.arguments).build()
    linear, relu = built["heads"]["a"]
    assert (linear.weight.shape, type(relu)) == ((3, 2), nn.ReLU)
    assert built["noise"].layer.p == 0.25
    assert built["extra"](linear.parameters()).defaults["lr"] == 0.5
    assert built["optimizer"](linear.parameters()).defaults["lr"] == 0.25
    assert isinstance(built["activation"], nn.GELU)
    assert built["optimizer_init"] == {"class_path": "torch.optim.SGD", "init_args": {"lr": 1}}


def test_loading_builds_nothing(load):
    model = load("model: {_target_: zoo.Unbuildable, part: {_target_: zoo.Unbuildable}}").stages[0].model
    with pytest.raises(AssertionError, match="built"):
        model.build()


def test_kwargs_are_checked_against_the_parent(load, refuse):
    assert load("model: {_target_: zoo.Child, lr: 1}").stages[0].model.arguments == {"lr": 1.0}
    unknown, passed_already = refuse("model: {_target_: zoo.Child, lrr: 1, depth: 3}")
    assert "did you mean `lr`?" in unknown
    assert "model.depth: unknown key" in passed_already


def test_kwargs_that_the_class_reads_itself_stay_open(load):
    assert load("model: {_target_: zoo.Greedy, layers: 2}").stages[0].model.arguments == {"layers": 2}


def test_get_fills_in_defaults(load):
    model = load("model: {_target_: zoo.Child, heads: 4}").stages[0].model
    assert [model.get(name) for name in ("heads", "lr", "batch_size")] == [4, 0.1, None]
    assert Target(zoo.Noise, {}).get("scale") == zoo.Range()
