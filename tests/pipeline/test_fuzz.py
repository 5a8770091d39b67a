"""Whatever is typed loads or is refused, and what loads reads the same from the pipeline's own text."""

import json
from contextlib import suppress
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness.pipeline import PipelineError, load
from harness.pipeline.arguments.signatures import signature
from tests.pipeline import zoo

fuzz = settings(
    max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

SAMPLE = """\
size: &size 4
plugins: {mesh: {sp: 2}}
model:
  _target_: tests.pipeline.zoo.Net
  width: *size
  label: "a ${name} ${oc.env:NOT_SET_ANYWHERE,b}"
  noise: {scale: {high: 2}}
trainer:
  callbacks:
    - {class_path: Timer, init_args: {interval: step}}
stages:
  train: {action: fit}
  test: {weights_from: "train:best"}
"""
TOKENS = [*"[]{}:,-#&*!|>?'\"\\~.\t\n 0e", "${", "${size}", "${model}", "<<", "???", "null", "no", "1e3", "é", "train"]
KEYS = [
    *("name", "seed", "output_dir", "size", "plugins", "plugins.ema", "model", "model._target_", "data", "guard"),
    *("trainer", "trainer.devices", "trainer.strategy", "trainer.logger", "trainer.callbacks.0", "trainer.max_time"),
    *("optimizer", "lr_scheduler", "stages", "stages.test", "stages.test.weights_from", "stages.train.ckpt_path"),
    *(f"model.{name}" for name in signature(zoo.Net).parameters),
]

noise = st.lists(st.sampled_from(TOKENS), max_size=4).map("".join)
words = st.one_of(noise, st.text(max_size=8)).filter(lambda text: "${" not in text and text != "???")
data = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), words),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)


def stages_of(source, overrides=()):
    loaded = load(source, overrides, find_plugin=zoo.find_plugin)
    Path("again.yaml").write_text(loaded.text)
    try:
        assert load("again.yaml", find_plugin=zoo.find_plugin).stages == loaded.stages
    except PipelineError as error:
        raise AssertionError(loaded.text) from error
    json.dumps(loaded.stages[0].settings, allow_nan=False)
    return loaded.stages


@fuzz
@given(st.integers(0, len(SAMPLE)), st.integers(0, 12), noise)
def test_damaged_files(position, length, insert):
    Path("p.yaml").write_text(SAMPLE[:position] + insert + SAMPLE[position + length :])
    with suppress(PipelineError):
        stages_of("p.yaml")


@fuzz
@given(st.sampled_from(KEYS), noise | data.map(json.dumps))
def test_any_override(key, text):
    Path("p.yaml").write_text(SAMPLE)
    with suppress(PipelineError):
        stages_of("p.yaml", [f"{key}={text}"])


@fuzz
@given(data, words)
def test_data_arrives_unchanged(value, text):
    (stage,) = stages_of({"model": {"_target_": zoo.Net, "extra": value, "label": text}})
    assert repr(stage.model.arguments) == repr({"extra": value, "label": text})
