"""The JSON Schema for editors: `python -m harness.pipeline.schema > docs/pipeline.schema.json`.

It must pass whatever `load` takes, so it leaves constructor arguments and top-level keys of the user's own open.
"""

import json
import sys
from typing import Any, get_args

from harness.pipeline.arguments import annotations as hints
from harness.pipeline.arguments.signatures import Signature, signature
from harness.pipeline.stages import Action, CheckpointSettings, GuardSettings
from harness.pipeline.staging import STAGE_KEYS, TOP_KEYS
from harness.pipeline.trainer import RUN_KEYS, Accelerator, trainer_signature

Schema = dict[str, Any]


def schema() -> Schema:
    keys = _keys()
    stage = _object({key: _ref(key) for key in STAGE_KEYS})
    stage["properties"]["trainer"] = {"allOf": [_ref("trainer")], "properties": dict.fromkeys(RUN_KEYS, False)}
    keys["stages"] = {
        "description": "Stages that run in order on the same ranks. `false` drops one.",
        **_or_reference(
            {
                "type": ["object", "null"],
                "propertyNames": {"not": {"pattern": r"[\s./\\]|^logs$"}},
                "additionalProperties": {"anyOf": [stage, {"const": False}, _ref("reference")]},
            }
        ),
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "harness pipeline",
        "type": "object",
        "properties": {key: _ref(key) for key in ("extends", *TOP_KEYS, "seed_everything")},
        "definitions": {
            "reference": {"type": "string", "pattern": r"\$\{|^\?\?\?$"},
            "numeral": {"type": "string", "pattern": r"^[-+]?[0-9._]+([eE][-+]?[0-9]+)?$"},
            "switch": {"enum": [True, False, "yes", "no", "on", "off"]},
            "class": {
                "type": ["object", "string", "null"],
                "properties": {
                    "_target_": {"type": "string", "description": "The import path of a class or a function."},
                    "_partial_": {"description": "Pass a function that builds it."},
                    "_args_": {"description": "Positional arguments."},
                    "_recursive_": {"description": "With `false`, nested sections are passed on unbuilt."},
                    "_convert_": {"description": "With `none`, mappings and lists are passed as OmegaConf's."},
                    "class_path": {"type": "string", "description": "LightningCLI's spelling of `_target_`."},
                    "init_args": {"type": ["object", "null"], "description": "The arguments of `class_path`."},
                },
            },
            **keys,
        },
    }


def _keys() -> dict[str, Schema]:
    paths = {"type": ["string", "array", "null"], "items": {"type": "string"}}
    trainer = _arguments(trainer_signature())
    trainer["properties"]["accelerator"] = _value(Accelerator)
    trainer["properties"] |= {"_target_": {"type": "string"}, "_convert_": {"type": "string"}}
    plugin = {"anyOf": [{"type": ["object", "null"]}, _ref("switch"), _ref("reference")]}
    described = {
        "extends": ("Files, relative to this one, or bundled pipelines to merge first.", paths),
        "name": ("By default, the file's stem.", _value(str)),
        "output_dir": ("The run folder; by default, runs/${name}.", _value(str)),
        "resolvers": (
            "OmegaConf resolvers by import path, as in `mul: operator.mul`.",
            {"type": ["object", "null"], "additionalProperties": {"type": "string"}},
        ),
        "seed": ("All randomness is derived from it.", _value(int)),
        "seed_everything": ("LightningCLI's spelling of `seed`.", _value(int | bool)),
        "action": ("What the stage does.", _value(Action)),
        "plugins": (
            "Plugins in call order, each with its settings, or `false`.",
            _or_reference({"type": ["object", "null"], "additionalProperties": plugin}),
        ),
        "model": ("A LightningModule.", {"allOf": [_ref("class")]}),
        "data": ("A LightningDataModule.", {"allOf": [_ref("class")]}),
        "optimizer": ("An optimizer for all of the model's parameters.", {"allOf": [_ref("class")]}),
        "lr_scheduler": ("A scheduler for `optimizer`.", {"allOf": [_ref("class")]}),
        "trainer": ("Arguments of Lightning's Trainer.", _or_reference(trainer)),
        "checkpoint": ("When and what to save.", _or_reference(_arguments(signature(CheckpointSettings)))),
        "guard": ("What ends a run that has gone wrong.", _or_reference(_arguments(signature(GuardSettings)))),
        "weights_from": (
            "An earlier stage or a path, perhaps with `:best` or `:ema`; or a mapping of submodules to these.",
            {"type": ["string", "object", "null"]},
        ),
        "ckpt_path": ("A Lightning checkpoint to take over from.", _value(str)),
    }
    return {key: {"description": description, **shape} for key, (description, shape) in described.items()}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _or_reference(shape: Schema) -> Schema:
    return {"anyOf": [shape, _ref("reference")]}


def _object(properties: Schema) -> Schema:
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


def _arguments(declared: Signature) -> Schema:
    return _object({name: _value(parameter.annotation) for name, parameter in declared.parameters.items()})


def _value(annotation: Any) -> Schema:
    shapes = [shape for member in hints.alternatives(annotation) for shape in _shapes(member)]
    unique = {json.dumps(shape): shape for shape in (*shapes, {"type": "null"}, _ref("reference"))}
    # Sorted, because `typing` caches `int | float` and `float | int` as one, in the order that it saw first.
    return {"anyOf": [unique[key] for key in sorted(unique)]}


def _shapes(member: Any) -> list[Schema]:
    cls = hints.kind(member)
    if hints.choices(member):
        return [{"enum": list(get_args(member))}]
    if cls in (int, float):
        return [{"type": "integer" if cls is int else "number"}, _ref("numeral")]
    if cls is bool:
        return [_ref("switch")]
    if cls is str or hints.is_path(member):
        return [{"type": ["string", "number", "boolean"]}]
    if cls in hints.SEQUENCES:
        return [{"type": "array", "items": _value(get_args(member)[0])}]
    if cls in hints.MAPPINGS:
        return [{"type": "object"}]
    return [_ref("class")] if hints.is_class(member) else []


if __name__ == "__main__":
    sys.stdout.write(json.dumps(schema(), indent=1) + "\n")
