"""OmegaConf's resolvers. OmegaConf itself, on the same file, is the reference."""

from datetime import UTC, datetime
from pathlib import Path

import omegaconf
import pytest
from omegaconf import OmegaConf

register = OmegaConf.register_new_resolver if omegaconf.__version__.startswith("2.3.") else OmegaConf.register_resolver

SHARED = """
seed: 3
model:
  _target_: zoo.Net
  width: 4
  extra:
    sizes: {small: 2, large: 8}
    pick: large
    words: [a, b, c]
    nothing: null
    weights: {0: 1.0, 1: 5.0}
    value: VALUE
"""


@pytest.fixture
def registered():
    functions = {
        "mul": lambda a, b: a * b,
        "kinds": lambda *values: [type(each).__name__ for each in values],
        "sibling": lambda name, *, _parent_: _parent_[name],
        "at_root": lambda *, _root_: _root_.model.width + _root_.seed,
        "my.total": lambda section: sum(section.values()),
        "shown": lambda value: f"{value}",
        "fails": lambda text: int(text),
    }
    for name, function in functions.items():
        register(name, function)
    yield
    for name in functions:
        OmegaConf.clear_resolver(name)


@pytest.mark.parametrize(
    "expression",
    [
        "${model.extra.sizes.${.pick}}",
        "${model.extra.sizes[${.pick}]}",
        "${.words[1]}-${..width}",
        "${ seed }",
        "${oc.select:model.width,9}",
        "${oc.select:model.absent,9}",
        "${oc.select:model.absent}",
        "${oc.select:.sizes,null}",
        "${oc.select:.nothing,5}",
        "${oc.select:'model.absent',${seed}}",
        "${oc.decode:'[1, 2.5, true, null, word]'}",
        "${oc.decode:'{a: 1, b: [2]}'}",
        "${oc.decode:${oc.env:WORKERS}}",
        "${oc.decode:${oc.env:RATES}}",
        "${oc.decode:${oc.env:UNSET_HERE,null}}",
        "${oc.dict.keys:model.extra.sizes}",
        "${oc.dict.values:model.extra.sizes}",
        "${oc.create:{a: ${seed}, b: [1, 2]}}",
        "${mul:${model.width},3}",
        "${mul:${mul:2,${seed}},1.5}",
        "${mul:ab,2}",
        "${kinds:1,1.0,1e3,true,null,word,[1],{a: 1},${.sizes},${.words},${seed}}",
        "${kinds:'1',\"true\",'null','${seed}',a b,'a,b',1_000}",
        "${kinds:}",
        "${oc.select:.weights}",
        "${oc.dict.keys:.weights}",
        "${shown:${.words}} ${shown:${.weights}}",
        "${sibling:pick}",
        "${at_root:}",
        "${my.total:${.sizes}}",
        "x${mul:2,3}y${seed}",
        r"\${seed} \\${seed}",
    ],
)
def test_values_are_those_of_omegaconf(load, registered, monkeypatch, expression):
    monkeypatch.setenv("WORKERS", "12")
    monkeypatch.setenv("RATES", "[0.1, 0.2]")
    loaded = load(SHARED.replace("VALUE", f"|-\n      {expression}"))
    theirs = OmegaConf.to_container(OmegaConf.load("p.yaml"), resolve=True)["model"]["extra"]
    assert repr(loaded.stages[0].model.arguments["extra"]) == repr(theirs)


def test_a_resolver_gets_off_as_false(load):
    text = "resolvers: {not: operator.not_}\nquiet: off\nmodel:\n  _target_: zoo.Net\n  flag: ${not:${quiet}}"
    assert load(text).stages[0].model.arguments == {"flag": True}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("${oc.env:UNSET_HERE,'it's'}", "it's"),
        ("${oc.env:UNSET_HERE,${oc.env:UNSET_TOO,${oc.env:NOR_THIS,x}}/q=1}", "x/q=1"),
        ("${model.extra.rate (Hz)}", "50"),
    ],
)
def test_what_the_first_release_read_without_quotes(load, value, expected):
    loaded = load(f"model:\n  _target_: zoo.Net\n  extra: {{rate (Hz): 50}}\n  label: {value}")
    assert loaded.stages[0].model.get("label") == expected


def test_the_resolvers_key_names_functions_and_leaves_omegaconf_as_it_was(load):
    text = "resolvers: {times: operator.mul, max: max}\nmodel:\n  _target_: zoo.Net\n  width: ${times:${max:2,5},3}"
    assert load(text).stages[0].model.arguments == {"width": 15}
    assert not OmegaConf.has_resolver("times")


def test_a_selected_value_keeps_its_text_and_its_line(load, refuse):
    text = "version: 1.10\nmodel:\n  _target_: zoo.Net\n  KEY: ${oc.select:version,0}"
    assert load(text.replace("KEY", "label")).stages[0].model.arguments == {"label": "1.10"}
    assert refuse(text.replace("KEY", "width"))[0].startswith("p.yaml:1: model.width: ")


@pytest.mark.parametrize("default", ["1.10", "010", "a=b", "it's", "s3://bucket/key?x=1", "run_{i}.txt", "C:\\"])
def test_the_default_of_a_variable_is_text_as_typed(load, default):
    loaded = load(f"model:\n  _target_: zoo.Net\n  label: ${{oc.env:UNSET_HERE,{default}}}")
    assert loaded.stages[0].model.arguments == {"label": default}


@pytest.mark.parametrize(
    "expression",
    [
        "${oc.select:token,none}",
        "${oc.decode:${token}}",
        "${oc.decode:'[a, ${token}]'}",
        "${oc.dict.values:secrets}",
        "${oc.create:'[${token}]'}",
        "${shown:${secrets}}",
        "${mul:${token},2}",
        "${sibling:label}",
    ],
)
def test_a_secret_that_passes_through_a_resolver_is_not_written(load, registered, monkeypatch, expression):
    monkeypatch.setenv("TOKEN", "hunter2")
    model = f"model:\n  _target_: zoo.Net\n  label: ${{secrets.first}}\n  extra: {expression}"
    loaded = load(f"token: ${{oc.env:TOKEN}}\nsecrets:\n  first: ${{token}}\n{model}")
    assert "hunter2" in str(loaded.stages[0].model.arguments["extra"])
    assert "hunter2" not in loaded.text + str(loaded.stages[0].settings)


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("${mull:1,2}", "there is no resolver 'mull'; add it under `resolvers`"),
        ("${fails:word}", "the resolver fails failed (ValueError"),
        ("${fails:${oc.env:TOKEN}}", "the resolver fails failed (on a value from the environment)"),
        ("${mul:${absent},2}", "has no 'absent'"),
        ("${oc.select:model.extra,1}", "go in a circle"),
        ("${now:}", "expected one format"),
    ],
)
def test_a_failing_resolver_is_reported_with_its_line(refuse, registered, monkeypatch, value, complaint):
    monkeypatch.setenv("TOKEN", "hunter2")
    (problem,) = refuse(f"model:\n  _target_: zoo.Net\n  extra: {value}")
    assert problem.startswith("p.yaml:3: model.extra: ")
    assert complaint in problem
    assert "hunter2" not in problem


def test_a_resolver_that_does_not_import_is_reported_with_its_line(refuse):
    problems = refuse("model: {_target_: zoo.Net}\nresolvers:\n  times: operator.mull")
    assert problems[0].startswith("p.yaml:3: resolvers.times: ")


def test_now_is_one_time_and_the_record_holds_its_value(load):
    text = "model:\n  _target_: zoo.Net\n  label: ${now:%Y-%m-%d}_${now:%H-%M}"
    loaded = load(text, now=datetime(2001, 2, 3, 4, 5, tzinfo=UTC))
    assert loaded.stages[0].model.arguments == {"label": "2001-02-03_04-05"}
    assert "now:" not in Path("again.yaml").read_text()


@pytest.mark.parametrize("line", ["output_dir: runs/${now:%H}", "name: run-${now:%H}"])
def test_now_is_refused_in_the_run_folder(refuse, line):
    (problem,) = refuse(f"model: {{_target_: zoo.Net}}\n{line}")
    assert problem.startswith("p.yaml:2: output_dir: depends on ${now:...}, so the same command would never find")
