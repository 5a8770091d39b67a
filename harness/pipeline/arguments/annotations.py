"""What an annotation admits, and single values converted to it."""

import os
from collections import abc
from enum import Enum
from pathlib import Path, PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NewType, Union, get_args, get_origin, is_typeddict

import pydantic

from harness.pipeline.document.scalars import Plain, as_bool, as_float, as_int, as_typed, guess, is_count

SEQUENCES = (list, tuple, set, frozenset, abc.Sequence, abc.MutableSequence, abc.Set, abc.Collection, abc.Iterable)
MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)

_NAMES = (
    ((bool,), "true or false"),
    ((int,), "a whole number"),
    ((float,), "a number"),
    ((str,), "text"),
    ((Path, PurePath, os.PathLike), "a path"),
    ((NoneType,), "null"),
    (SEQUENCES, "a list"),
    (MAPPINGS, "a mapping"),
    ((type,), "the import path of a class"),
    ((abc.Callable,), "the import path of a function, or a section with `_target_`"),
)


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, with aliases unwrapped."""
    if get_origin(annotation) in (Union, UnionType):
        return [member for argument in get_args(annotation) for member in alternatives(argument)]
    if get_origin(annotation) is Annotated:
        inner, *constraints = get_args(annotation)
        return [m if m is NoneType else Annotated[m, *constraints] for m in alternatives(inner)]
    if isinstance(annotation, NewType):
        return alternatives(annotation.__supertype__)
    if type(annotation).__name__ == "TypeAliasType":
        return alternatives(annotation.__value__)
    if annotation is None:
        return [NoneType]
    says_something = annotation is not object and (isinstance(annotation, type) or get_origin(annotation))
    return [annotation if says_something else Any]


def bare(member: Any) -> Any:
    """`member` without its constraints."""
    return get_args(member)[0] if get_origin(member) is Annotated else member


def kind(member: Any) -> Any:
    """`list` for `Annotated[list[int], ...]`."""
    return get_origin(bare(member)) or bare(member)


def parses_itself(member: Any) -> bool:
    """Whether it has a pydantic validator that wants to see the input, as one that reads `8GB` as a number does."""
    early = pydantic.BeforeValidator, pydantic.PlainValidator, pydantic.WrapValidator
    return get_origin(member) is Annotated and any(isinstance(extra, early) for extra in get_args(member)[1:])


def is_path(member: Any) -> bool:
    return kind(member) in (Path, PurePath, os.PathLike)


def is_subclass(cls: Any, base: Any) -> bool:
    return isinstance(cls, type) and isinstance(base, type) and issubclass(cls, base)


def is_protocol(cls: Any) -> bool:
    """Whether `cls` describes a shape, and so cannot be asked about its subclasses."""
    return bool(getattr(cls, "_is_protocol", False)) or is_typeddict(cls)


def is_class(member: Any) -> bool:
    """Whether its values are objects that a section with `_target_` builds."""
    return isinstance(kind(member), type) and not choices(member) and not any(kind(member) in k for k, _ in _NAMES)


def is_group(member: Any) -> bool:
    """Whether it is a class that only holds settings."""
    cls = kind(member)
    return isinstance(cls, type) and (hasattr(cls, "__dataclass_fields__") or hasattr(cls, "__pydantic_fields__"))


def choices(member: Any) -> dict[str, Any]:
    """The values of a `Literal` or an `Enum` by their spellings."""
    if kind(member) is Literal:
        return {"null" if value is None else str(as_typed(value)): value for value in reversed(get_args(bare(member)))}
    if is_subclass(kind(member), Enum):
        return {**kind(member).__members__, **{str(as_typed(item.value)): item for item in kind(member)}}
    return {}


def expected(members: list[Any]) -> str:
    """The alternatives, for a message."""
    names: list[str] = []
    for member in members:
        if options := choices(member):
            names.extend(f"`{option}`" for option in sorted(options))
        elif known := [name for kinds, name in _NAMES if kind(member) in kinds]:
            names.extend(known)
        else:
            name = getattr(kind(member), "__name__", str(member))
            names.append("a mapping" if is_group(member) else f"a `{name}`")
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} or {last}" if others else last


def by_preference(members: list[Any], text: str) -> list[Any]:
    """The order in which to try the members on `text`. Quotes ask for text, and `1` is not `1.0`."""

    def rank(member: Any) -> int:
        if choices(member):
            return 0
        if kind(member) in (str, Any) or is_path(member):
            return 5 if isinstance(text, Plain) else 1
        if kind(member) is int:
            return 2 if is_count(text) else 6
        return {float: 3, bool: 4}.get(kind(member), 7)

    return sorted(members, key=rank)


def from_text(text: str, member: Any) -> Any:
    """`text` as a choice, a truth value, a number, a string or a path; `None` if it is not one."""
    if options := choices(member):
        truth = as_bool(text) if any(isinstance(value, bool) for value in options.values()) else None
        return options.get(text, options.get(str(as_typed(guess(text) if truth is None else truth))))
    if is_path(member):
        return Path(os.path.expanduser(text)) if text and "\0" not in text else None  # noqa: PTH111
    readers: dict[Any, abc.Callable[[str], Any]] = {bool: as_bool, int: as_int, float: as_float, str: str}
    return readers[kind(member)](text) if kind(member) in readers else None


def validated(value: Any, member: Any) -> Any:
    """`value` after pydantic has applied `member`; raises `ValueError`, or `TypeError` if pydantic cannot."""
    try:
        # Inside a list, a type may have a configuration of its own.
        adapter = pydantic.TypeAdapter(list[member], config=pydantic.ConfigDict(arbitrary_types_allowed=True))
        return adapter.validate_python([value])[0]
    except pydantic.ValidationError as error:
        raise ValueError(reasons(error, skip=1)) from None
    except pydantic.PydanticUserError as error:
        raise TypeError(error.message) from None


def reasons(error: Exception, skip: int = 0) -> str:
    """Why a value was refused, without pydantic's links and without the value, which may be secret."""
    if not isinstance(error, pydantic.ValidationError):
        return str(error)
    details = (
        (".".join(map(str, detail["loc"][skip:])), detail["msg"].removeprefix("Input ").removeprefix("Value error, "))
        for detail in error.errors()
    )
    return "; ".join(f"{place} {message}".strip() for place, message in details)
