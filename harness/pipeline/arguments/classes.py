"""The class that a section names, and whether it is one that the parameter takes."""

from collections import abc
from collections.abc import Callable, Iterator
from types import NoneType
from typing import Any, cast, get_args

from harness.errors import Problem
from harness.pipeline.arguments.annotations import alternatives, bare, expected, is_protocol, is_subclass, kind
from harness.pipeline.document.nodes import Map, Node, Scalar, describe, is_null, join, require_value
from harness.pipeline.document.sections import ARGUMENT_KEYS
from harness.pipeline.imports import import_object, import_path


def named_class(node: Node, members: list[Any], key: str) -> Callable[..., Any]:
    require_value(node, key)
    found = node.value if isinstance(node, Scalar) and not is_null(node) else None
    if isinstance(found, str):
        with node.blamed(key):
            found = import_object(found, bases(members))
    if not (isinstance(found, type) or (callable(found) and hasattr(found, "__qualname__"))):
        raise node.error(f"expected a class or a function, like `my_module.Net`, not {describe(node)}", key)
    return cast(Callable[..., Any], found)


def bases(members: list[Any]) -> list[type]:
    """The classes that `members` ask for: `X` for `X`, for `type[X]` and for `Callable[..., X]`."""
    found = []
    for member in members:
        arguments = get_args(bare(member))
        wanted = alternatives(arguments[-1] if arguments else Any) if kind(member) in (type, abc.Callable) else [member]
        found += [kind(one) for one in wanted]
    return [object if cls is Any or is_protocol(cls) else cls for cls in found if isinstance(cls, type)]


def supplied_by_caller(cls: Callable[..., Any], members: list[Any]) -> int | None:
    """For a parameter like `Callable[[Iterable], Optimizer]` that `cls` can serve, how many arguments it is passed."""
    for member in members:
        if kind(member) is abc.Callable and any(is_subclass(cls, b) for b in bases([member]) if b is not object):
            passed = get_args(bare(member))[0]
            return len(passed) if isinstance(passed, list) else 0
    return None


def check_class(cls: Any, wanted: list[type], node: Node, key: str) -> None:
    """Refuse a class that is none of `wanted`. What a function returns cannot be known."""
    if not isinstance(cls, type) or any(issubclass(cls, base) for base in wanted):
        return
    if any(parent.__module__.startswith("pytorch_lightning.") for parent in cls.__mro__):
        raise node.error(
            f"{import_path(cls)} is built on `pytorch_lightning`, whose classes do not work with the Trainer of "
            "`lightning.pytorch`; write `lightning.pytorch` in its place, in imports and in import paths",
            key,
        )
    raise node.error(
        f"expected {expected(wanted or [NoneType])}, which {import_path(cls)} is not; name another class", key
    )


def check_instance(cls: Callable[..., Any], members: list[Any], node: Node, key: str) -> None:
    """Refuse a class whose instances the parameter does not take."""
    if any(kind(member) is abc.Callable for member in members) and is_subclass(cls, abc.Callable):
        return
    check_class(cls, bases(members), node, key)


def check_partial(members: list[Any], node: Node, key: str) -> None:
    """Refuse `_partial_` where one of Lightning's objects is expected.

    Other code may well take a partial: Hydra's users annotate a partial optimizer as `Optimizer`.
    """
    if any(getattr(kind(member), "__module__", "").startswith("lightning.") for member in members):
        raise node.error(f"expected {expected(members)}, not a function that builds one; remove `_partial_`", key)


def beside_class_path(section: Map, key: str) -> Iterator[Problem]:
    for name, node in section.entries.items():
        if name not in ("class_path", *ARGUMENT_KEYS):
            remedy = "put it under `init_args`, or write `_target_` for `class_path`"
            yield Problem(f"stands beside `class_path`; {remedy}", join(key, name), node.where)
