"""The arguments that a class or function takes by name, with those that `**kwargs` hands to its parents."""

import ast
import collections.abc
import dataclasses
import inspect
import pathlib
import sys
import textwrap
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

_EMPTY = inspect.Parameter.empty


@dataclass(frozen=True)
class Parameter:
    annotation: Any = Any
    default: Any = _EMPTY

    @property
    def required(self) -> bool:
        return self.default is _EMPTY


@dataclass(frozen=True)
class Signature:
    """The parameters that can be given by name, with their annotations evaluated."""

    parameters: Mapping[str, Parameter]
    open: bool = False
    """Whether it may take other names too."""


def signature(target: Callable[..., Any]) -> Signature:
    if isinstance(target, type) and inspect.isfunction(target.__init__) and "__signature__" not in vars(target):  # type: ignore[misc]
        return _of_constructor(target.__mro__)
    return _of_callable(target)


def positional_names(target: Callable[..., Any]) -> list[str]:
    """The parameters that `target` takes by position, in order, with `*` for any number of further ones."""
    try:
        declared = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):  # written in C
        return ["*"]
    names = [each.name for each in declared if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return names + ["*" for each in declared if each.kind is each.VAR_POSITIONAL]


def _of_callable(function: Callable[..., Any], *, method: bool = False) -> Signature:
    try:
        declared = list(inspect.signature(function).parameters.values())[method:]
    except (TypeError, ValueError):  # written in C
        return Signature({}, open=True)
    namespace = getattr(inspect.unwrap(function), "__globals__", None) or _module_namespace(function)
    parameters = {
        parameter.name: Parameter(_evaluate(parameter.annotation, namespace), parameter.default)
        for parameter in declared
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    return Signature(parameters, open=any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared))


def _of_constructor(lineage: Sequence[type]) -> Signature:
    cls, *parents = (cls for cls in lineage if "__init__" in vars(cls))
    # `Module.__init__` takes `**kwargs` only to refuse them.
    if cls is object or (cls.__module__, cls.__name__) == ("torch.nn.modules.module", "Module"):
        return Signature({})
    own = _of_callable(vars(cls)["__init__"], method=True)
    if "__dataclass_fields__" in vars(cls):
        own = _with_fields(own, cls)
    if not own.open or not (forwarding := _forwarding(vars(cls)["__init__"], cls.__mro__[1].__name__)):
        return own
    call, only_use = forwarding
    parent = _of_constructor(parents)
    by_position = sum(not isinstance(argument, ast.Starred) for argument in call.args)
    passed = {*list(parent.parameters)[:by_position], *(keyword.arg for keyword in call.keywords)}
    inherited = {
        name: parameter
        for name, parameter in parent.parameters.items()
        # Code that touches its `kwargs` may fill in what the parent requires.
        if name not in passed and name not in own.parameters and (only_use or not parameter.required)
    }
    return Signature({**own.parameters, **inherited}, open=parent.open or not only_use)


def _forwarding(constructor: Callable[..., Any], parent: str) -> tuple[ast.Call, bool] | None:
    """The call that hands `**kwargs` to the `parent`'s constructor, and whether it is their only use."""
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(constructor))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    if not isinstance(function, ast.FunctionDef) or not function.args.kwarg:
        return None
    uses = [node for node in ast.walk(function) if isinstance(node, ast.Name) and node.id == function.args.kwarg.arg]
    for node in ast.walk(function):
        if isinstance(node, ast.Call) and any(each.arg is None and each.value in uses for each in node.keywords):
            match node.func:
                case ast.Attribute(value=ast.Call(func=ast.Name(id="super")), attr="__init__"):
                    return node, len(uses) == 1
                case ast.Attribute(value=ast.Name(id=name) | ast.Attribute(attr=name), attr="__init__") if (
                    name == parent
                ):
                    return ast.Call(node.func, node.args[1:], node.keywords), len(uses) == 1
    return None


def _with_fields(generated: Signature, cls: type) -> Signature:
    """Complete a dataclass's `generated` signature from its fields.

    The generated constructor hides default factories, and the modules that inherited fields are from.
    """
    parameters = dict(generated.parameters)
    for field in dataclasses.fields(cls):
        if field.name in parameters:
            owner = next((base for base in cls.__mro__ if field.name in inspect.get_annotations(base)), cls)
            factory = field.default_factory
            default = parameters[field.name].default if factory is dataclasses.MISSING else factory()
            parameters[field.name] = Parameter(_evaluate(field.type, _module_namespace(owner)), default)
    return Signature(parameters, generated.open)


def _module_namespace(member: object) -> dict[str, Any]:
    return getattr(sys.modules.get(getattr(member, "__module__", "")), "__dict__", {})


def _evaluate(annotation: Any, namespace: dict[str, Any]) -> Any:
    """An annotation without forward references. What was imported only for type checkers becomes `Any`."""
    if annotation is _EMPTY:
        return Any
    holder = SimpleNamespace(__annotations__={"value": annotation})
    stand_ins: dict[str, Any] = {}
    while True:
        try:
            return typing.get_type_hints(holder, namespace, stand_ins, include_extras=True)["value"]
        except NameError as error:
            if not (name := error.name) or name in stand_ins:
                return Any
            homes = (module for module in (collections.abc, typing, pathlib) if name in module.__all__)
            stand_ins[name] = getattr(next(homes, None), name, Any)
        except (AttributeError, SyntaxError, TypeError):
            return Any
