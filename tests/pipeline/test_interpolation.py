import json
from pathlib import Path

import pytest


def test_references_keep_the_text_and_take_the_type_where_they_land(load):
    loaded = load(
        r"""
        size: 010
        sizes: [1, "${size}"]
        model:
          _target_: zoo.Net
          width: ${size}
          label: ${size}
          shape: ${sizes}
          lr: 1e-${sizes[0]}
          limit: ${.lr}
          root: ${output_dir}/clips
          extra: \${size} \\${size}
        """,
        "name=run-${model.width}",
        "model.names=[${size}, b]",
    )
    assert loaded.stages[0].model.arguments == {
        "width": 10,
        "label": "010",
        "shape": (1, 10),
        "lr": 0.1,
        "limit": 0.1,
        "root": Path.cwd() / "runs/run-010/clips",
        "extra": r"${size} \010",
        "names": ["010", "b"],
    }


def test_overriding_a_key_of_a_referenced_section_keeps_the_rest(load):
    text = "stages:\n  a:\n    model: {_target_: zoo.Net, lr: 1, width: 2}\n  b:\n    model: ${stages.a.model}"
    first, second = load(text, "stages.b.model.lr=3").stages
    assert (first.model.arguments, second.model.arguments) == ({"lr": 1, "width": 2}, {"lr": 3, "width": 2})


def test_a_wrong_value_is_blamed_where_it_was_set(refuse):
    assert refuse("rate: fast\nmodel:\n  _target_: zoo.Net\n  lr: ${rate}")[0].startswith("p.yaml:1: model.lr: ")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("${sed}", "did you mean `seed`?"),
        ("${seed.x}", "seed has no 'x'"),
        ("${model.label}", "go in a circle"),
        ("${model}", "go in a circle"),
        ("${seed", "never closed"),
        ("${}", "must hold a key"),
        ("${nwo:%H}", "there is no resolver 'nwo'"),
        ("${oc.env:NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE is not set"),
        ("a${trainer}", "a mapping cannot be part of a text"),
    ],
)
def test_broken_references_are_reported_with_the_other_problems(refuse, value, message):
    broken, other = refuse(f"model:\n  _target_: zoo.Net\n  label: {value}\ntrainer: {{max_step: 1}}")
    assert broken.startswith("p.yaml:3: model.label: ")
    assert message in broken
    assert "max_steps" in other


def test_an_override_of_an_anchor_would_do_nothing(refuse):
    assert "has no effect" in refuse("lr: &lr 1\nmodel: {_target_: zoo.Net, lr: *lr}", "lr=2")[0]


SECRETS = """
    token: ${oc.env:TOKEN}
    output_dir: ${oc.env:TOKEN}/out
    ckpt_path: ${oc.env:TOKEN}.ckpt
    model:
      _target_: zoo.Net
      label: Bearer ${token}
      width: ${oc.env:WIDTH,${seed}1}
      root: ${oc.env:NOT_SET_ANYWHERE,null}
      names: ["${token}"]
      extra: {010: "${token}"}
      optimizer_init: {class_path: a.B, init_args: {key: "${token}"}}
    trainer:
      logger: {class_path: CSVLogger, init_args: {save_dir: "${output_dir}"}}
"""


def test_the_environment_stays_out_of_what_is_written(load, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    loaded = load(SECRETS)
    stage = loaded.stages[0]
    assert [stage.model.get(name) for name in ("label", "width", "root")] == ["Bearer hunter2", 1, None]
    assert loaded.output_dir == Path.cwd() / "hunter2/out"
    assert "hunter2" not in loaded.text + json.dumps(stage.settings)
    assert f"output_dir: {Path.cwd()}/${{oc.env:TOKEN}}/out" in loaded.text
    monkeypatch.setenv("TOKEN", "another")
    assert load(SECRETS).stages[0].settings["model.label"] != stage.settings["model.label"]


def test_the_environment_stays_out_of_messages(refuse, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    assert refuse('model: {_target_: zoo.Net, lr: "${oc.env:TOKEN}"}') == [
        "p.yaml:1: model.lr: expected a number, not the value of ${oc.env:TOKEN}"
    ]
