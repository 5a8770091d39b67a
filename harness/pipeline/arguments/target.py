"""A class and its checked arguments, not yet built."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from harness.pipeline.arguments.signatures import positional_names, signature
from harness.pipeline.document.quoting import as_config


@dataclass(frozen=True)
class Target:
    """What a `_target_` or `class_path` section describes."""

    cls: Callable[..., Any]
    arguments: Mapping[str, Any]
    """The arguments that the pipeline gives, converted to their annotated types. Nested sections are targets too."""
    partial: bool = False
    args: tuple[Any, ...] = ()
    """The positional arguments of `_args_`."""
    as_configs: bool | None = None
    """Whether dicts and lists are passed as OmegaConf's, as `_convert_: none` asks. `None` leaves it to the parent."""

    def get(self, name: str) -> Any:
        """The argument `name`, else the constructor's default for it, else `None`."""
        if name in self.arguments:
            return self.arguments[name]
        if name in (positional := positional_names(self.cls)[: len(self.args)]):
            return self.args[positional.index(name)]
        parameter = signature(self.cls).parameters.get(name)
        return None if parameter is None or parameter.required else parameter.default

    def build(self) -> Any:
        """Call `cls`, after building the targets among its arguments."""
        args = [self._passed(value) for value in self.args]
        arguments = {name: self._passed(value) for name, value in self.arguments.items()}
        return functools.partial(self.cls, *args, **arguments) if self.partial else self.cls(*args, **arguments)

    def _passed(self, value: Any) -> Any:
        built = build(value, self.as_configs)
        if self.as_configs and type(value) in (dict, list):
            return as_config(built)
        return built


def build(value: Any, as_configs: bool | None = None) -> Any:
    """`value` with every target in it built. Those that have no `as_configs` of their own take this one."""
    if isinstance(value, Target):
        return (replace(value, as_configs=as_configs) if value.as_configs is None else value).build()
    if type(value) is dict:
        return {key: build(item, as_configs) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(build(item, as_configs) for item in value)
    return value


def class_of(value: object) -> Callable[..., Any]:
    """The class of a plugin or a callback, whether that is built yet or not. A target may name a function instead."""
    return value.cls if isinstance(value, Target) else type(value)


def holds_target(value: Any) -> bool:
    if type(value) is dict:
        return any(map(holds_target, value.values()))
    if type(value) in (list, tuple):
        return any(map(holds_target, value))
    return isinstance(value, Target)
