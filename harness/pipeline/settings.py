"""A stage as flat JSON values that are equal when the stage is, however it was written."""

import hashlib
import json
import math
from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from typing import Any

from harness.pipeline.arguments.annotations import is_group
from harness.pipeline.arguments.signatures import Signature, signature
from harness.pipeline.arguments.target import Target
from harness.pipeline.document.nodes import join
from harness.pipeline.document.sections import ARGUMENT_KEYS
from harness.pipeline.imports import import_path, is_same_object
from harness.pipeline.stages import Stage
from harness.pipeline.trainer import trainer_signature


def settings_of(stage: Stage, secret: Collection[str]) -> dict[str, Any]:
    """The settings of `stage` by dotted key. Those in `secret` came from the environment, and are hashed."""
    trainer = {name: value for name, value in stage.trainer.items() if name != "strategy"}  # it changes no result
    sections = {
        "action": stage.action,
        "seed": stage.seed,
        "plugins": {name: _plugin(plugin) for name, plugin in stage.plugins.items()},
        "model": _json(stage.model),
        "data": _json(stage.data),
        "trainer": _arguments(trainer, trainer_signature()),
        "checkpoint": _json(stage.checkpoint),
        "weights_from": {source.submodule: f"{source.source}:{source.pick}" for source in stage.weights_from},
        "ckpt_path": _json(stage.ckpt_path),
        "optimizer": _json(stage.optimizer),
        "lr_scheduler": _json(stage.lr_scheduler),
    }
    flat = _flat({key: value for key, value in sections.items() if value not in (None, {})}, "")
    return {key: hashed(value) if _touches(key, secret) else value for key, value in flat}


def same_setting(stored: Any, current: Any) -> bool:
    """Whether a JSON value from an earlier run means what `current` does.

    A class is stored under the module that defined it, so one that has moved since is the same if its old path
    still leads to it.
    """
    if isinstance(stored, dict) and isinstance(current, dict):
        return stored.keys() == current.keys() and all(same_setting(stored[key], current[key]) for key in stored)
    if isinstance(stored, list) and isinstance(current, list):
        return len(stored) == len(current) and all(map(same_setting, stored, current))
    if isinstance(stored, str) and isinstance(current, str) and stored != current:
        return is_same_object(stored, current)
    return type(stored) is type(current) and stored == current


def fields_of(group: object) -> dict[str, Any]:
    return {name: getattr(group, name) for name in signature(type(group)).parameters if hasattr(group, name)}


def _plugin(plugin: object) -> Any:
    return _json(plugin if isinstance(plugin, Target) else Target(type(plugin), {}))


def _flat(section: Mapping[str, Any], key: str) -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, join(key, name))
        else:
            yield (join(key, name) if name else key), value


def _touches(key: str, secret: Collection[str]) -> bool:
    """Whether `key` is above, below or one of the `secret` keys, in either spelling of a class section."""
    own, *others = ([part for part in name.split(".") if part not in ARGUMENT_KEYS] for name in (key, *secret))
    return any(own[: len(other)] == other[: len(own)] for other in others)


def hashed(value: Any) -> str:
    """What is recorded in place of a value from the environment."""
    return "sha256:" + hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _arguments(arguments: Mapping[str, Any], declared: Signature) -> dict[str, Any]:
    changed = {}
    for name, value in arguments.items():
        parameter = declared.parameters.get(name)
        if parameter is None or parameter.required or _json(value) != _json(parameter.default):
            changed[name] = _json(value)
    return changed


def _json(value: Any) -> Any:
    if isinstance(value, Enum):
        return _json(value.value)
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, Target):
        partial = {"_partial_": True} if value.partial else {}
        args = {"_args_": _json(value.args)} if value.args else {}
        return {
            "_target_": import_path(value.cls),
            **partial,
            **args,
            **_arguments(value.arguments, signature(value.cls)),
        }
    if isinstance(value, Mapping):
        if all(type(key) is str for key in value):
            return {key: _json(item) for key, item in value.items()}
        return sorted(([_json(key), _json(item)] for key, item in value.items()), key=str)
    if isinstance(value, list | tuple):
        return [_json(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_json, value), key=str)
    if is_group(type(value)):
        return _arguments(fields_of(value), signature(type(value)))
    if hasattr(value, "__qualname__"):
        return import_path(value)
    # The text of other objects often holds their address, which differs in every run.
    return f"<{import_path(value)}>" if " at 0x" in str(value) else str(value)
