import json

import pytest
from jsonschema import Draft7Validator
from ruamel.yaml import YAML

from harness.pipeline import bundled
from harness.pipeline.schema import schema
from tests.manual import DOCS, every


def errors(text):
    return [error.message for error in Draft7Validator(schema()).iter_errors(YAML(typ="safe").load(text))]


def test_the_published_schema_is_current():
    Draft7Validator.check_schema(schema())
    remedy = "run `python -m harness.pipeline.schema > docs/pipeline.schema.json`"
    assert json.loads((DOCS / "pipeline.schema.json").read_text()) == schema(), remedy


@pytest.mark.parametrize("name", bundled())
def test_the_schema_passes_the_bundled_pipelines(name):
    assert errors(bundled()[name].read_text()) == []


@pytest.mark.parametrize(
    "text",
    [
        "trainer: {max_step: 1}",
        "trainer: {max_steps: many}",
        "checkpoint: {keeps: 1}",
        "plugins: [ema]",
        "stages: {a: {action: train}}",
        "stages: {a: {trainer: {devices: 2}}}",
        "stages: {logs: {action: fit}}",
    ],
)
def test_the_schema_marks_mistakes(text):
    assert errors(text)


@pytest.mark.parametrize(("page", "example"), every("yaml"))
def test_the_schema_passes_the_manuals_examples(page, example):
    assert errors(example) == []
