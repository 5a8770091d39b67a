"""Nodes to the values that constructors ask for, and sections that name a class to targets."""

import dataclasses
import os
import sys
from collections import abc
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import NoneType
from typing import Any, Literal, get_args

from harness.errors import PipelineError, Problem, ProblemList, near_match
from harness.pipeline.arguments import annotations as hints
from harness.pipeline.arguments import classes
from harness.pipeline.arguments.annotations import MAPPINGS, SEQUENCES, alternatives, bare, kind
from harness.pipeline.arguments.signatures import Parameter, Signature, positional_names, signature
from harness.pipeline.arguments.target import Target, holds_target
from harness.pipeline.document.nodes import (
    Map,
    Node,
    Scalar,
    Seq,
    describe,
    is_blank,
    is_null,
    is_unset,
    join,
    require_value,
    text_of,
)
from harness.pipeline.document.scalars import Plain, as_number, guess, is_url
from harness.pipeline.document.sections import CLASS_KEYS, flattened, names_class, unknown_key
from harness.pipeline.imports import import_object, import_path

_Convert = Literal["none", "partial", "object", "all"]


class _MismatchError(Exception):
    """The value is not of this member of a union, and may be of the next."""


class Converter:
    """Gives each value of a pipeline the type that its parameter asks for. `load` uses one for all sections.

    Each method raises a `PipelineError` with all the problems below its node.
    """

    def __init__(self) -> None:
        self.homes: dict[str, str] = {}
        """For each argument met so far, a section that takes it: where a misplaced key may belong."""
        self.taken_as_text: set[str] = set()
        """The overrides that look like lists or mappings, but went to a parameter that wants text."""
        self._passes_sections_on = False
        """Within `_recursive_: false`, a section that names a class is plain data, for the receiver to build."""

    def value(self, node: Node, annotation: Any, key: str, default: Any = dataclasses.MISSING) -> Any:
        require_value(node, key)
        members = alternatives(annotation)
        kinds = list(map(kind, members))
        if is_null(node) and (default is None or {NoneType, Any} & {*kinds} or _has_null_choice(members)):
            return None
        if is_blank(node):
            raise node.error(f"has no value; give {hints.expected(members)}, or remove the key", key)
        if isinstance(node, Map) and names_class(node) and self._passes_sections_on:
            return self._mapping(node, Any, key)
        if names_class(node) and not _wants_raw_section(node, kinds):
            return self.target(node, annotation, key)
        if isinstance(node, Scalar) and isinstance(node.value, str):
            if kinds == [Any] and type(default) in (bool, int):
                members = [type(default), Any]
            members = hints.by_preference(members, node.value)
        failures = []
        for member in members:
            try:
                return self._constrained(node, member, key, default, members)
            except _MismatchError:
                continue
            except PipelineError as error:
                failures.append(error)
        if failures:
            raise failures[0]
        if node.typed is not None and any(kind(member) is str or hints.is_path(member) for member in members):
            self.taken_as_text.add(node.where)
            return self.value(Scalar(node.typed, where=node.where), annotation, key)
        raise node.error(_mismatch(node, members), key)

    def optional(self, node: Node | None, annotation: Any, key: str, default: Any) -> Any:
        """A setting of the harness's own, for which null means the default."""
        return default if node is None or is_unset(node) else self.value(node, annotation, key)

    def target(self, node: Node, annotation: Any, key: str, *, supplied: int | None = None) -> Target:
        """The class that `node` names. With `supplied`, that many leading arguments are passed when it is called."""
        require_value(node, key)
        entries = flattened(node) if isinstance(node, Map) else {"_target_": node}
        if isinstance(node, Seq) or (name := entries.pop("_target_", None)) is None:
            typo = next((name for name in entries if near_match(name, CLASS_KEYS)), None)
            remedy = f"spell {typo!r} as `_target_`" if typo else "give it `_target_: my_module.MyClass`"
            raise node.error(f"names no class; {remedy}", key)
        members = alternatives(annotation)
        cls = classes.named_class(name, members, join(key, "_target_"))
        recursive = self.optional(entries.pop("_recursive_", None), bool, join(key, "_recursive_"), True)
        # Code that builds its own sections was written for Hydra, whose default is `none`.
        convert = self.optional(
            entries.pop("_convert_", None), _Convert, join(key, "_convert_"), None if recursive else "none"
        )
        positional = entries.pop("_args_", None)
        explicit = entries.pop("_partial_", None)
        partial = explicit is not None and self.value(explicit, bool, join(key, "_partial_"))
        if explicit is None and supplied is None:
            supplied = classes.supplied_by_caller(cls, members)
        report = ProblemList()
        if isinstance(node, Map) and "class_path" in node.entries:
            report.extend(classes.beside_class_path(node, key))
        if partial and supplied is None:
            report.attempt(classes.check_partial, members, node, key)
        else:
            report.attempt(classes.check_instance, cls, members, name, key)
        declared = signature(cls)
        with self._passing_sections_on(self._passes_sections_on or not recursive):
            args = report.attempt(self._positional, positional, cls, join(key, "_args_")) or ()
            taken = [*positional_names(cls)[: len(list(positional.children())) if positional else 0]]
            taken += [name for name in declared.parameters if name not in taken][: supplied or 0]
            declared = Signature({n: p for n, p in declared.parameters.items() if n not in taken}, declared.open)
            excused = declared.parameters if partial and supplied is None else ()
            arguments = report.attempt(self.arguments, Map(entries, where=node.where), declared, key, excused)
        report.raise_any()
        as_configs = None if convert is None else convert == "none"
        return Target(cls, arguments or {}, partial or supplied is not None, args, as_configs)

    @contextmanager
    def _passing_sections_on(self, passes: bool) -> Iterator[None]:
        before, self._passes_sections_on = self._passes_sections_on, passes
        try:
            yield
        finally:
            self._passes_sections_on = before

    def _positional(self, node: Node | None, cls: Callable[..., Any], key: str) -> tuple[Any, ...]:
        if node is None or is_null(node):
            return ()
        require_value(node, key)
        names, parameters = positional_names(cls), signature(cls).parameters
        if not isinstance(node, Seq):
            raise node.error(f"expected a list of positional arguments, not {describe(node)}; write [a, b]", key)
        if len(node.items) > len(names) and "*" not in names:
            message = f"{cls.__name__} takes {len(names)} positional argument(s), not {len(node.items)}; remove some"
            raise node.error(message, key)
        wanted = [parameters.get(name, Parameter()) for name in names] + [Parameter()] * len(node.items)
        report = ProblemList()
        values = [
            report.attempt(self.value, item, parameter.annotation, join(key, index), parameter.default)
            for (index, item), parameter in zip(node.children(), wanted, strict=False)
        ]
        report.raise_any()
        return tuple(values)

    def arguments(self, node: Map, declared: Signature, key: str, excused: Collection[str] = ()) -> dict[str, Any]:
        report = ProblemList()
        arguments = {}
        self.homes = dict.fromkeys(declared.parameters, key) | self.homes
        for name, part in node.entries.items():
            parameter = declared.parameters.get(name)
            if parameter is None and (not declared.open or name in ("_args_", "_recursive_")):
                report.add(unknown_key(name, part, declared.parameters, key))
                continue
            parameter = parameter or Parameter()
            value = report.attempt(self.value, part, parameter.annotation, join(key, name), parameter.default)
            arguments[str(name)] = value
        misspelt = {near_match(name, declared.parameters) for name in node.entries if name not in arguments}
        for name, parameter in declared.parameters.items():
            if parameter.required and name not in {*arguments, *excused, *misspelt}:
                report.add(Problem(f"is required; add `{name}:` to this section", join(key, name), node.where))
        report.raise_any()
        return arguments

    def _constrained(self, node: Node, member: Any, key: str, default: Any, members: list[Any]) -> Any:
        """Convert `node` to one `member` of a union, and apply that member's pydantic constraints."""
        if hints.parses_itself(member):
            value = self.value(node, Any, key)
        else:
            value = self._as(node, bare(member), key, default, members)
        return value if member is bare(member) or holds_target(value) else _validated(value, member, node, key)

    def _as(self, node: Node, member: Any, key: str, default: Any, members: list[Any]) -> Any:
        if isinstance(node, Scalar):
            if hints.is_path(member) and (is_url(node.value) or "://" in str(node.value)):
                if str in members or Any in members:
                    raise _MismatchError
                remedy = "use a local path, or mount that storage and name the mount"
                raise node.error(f"{describe(node)} is a URL, which would be taken for a folder; {remedy}", key)
            if isinstance(node.value, str):
                return self._from_text(node, node.value, member, key, members)
            return _from_object(node.value, member)
        if isinstance(node, Seq) and (member is Any or kind(member) in SEQUENCES):
            return self._sequence(node, member, key)
        if isinstance(node, Map) and (member is Any or kind(member) in MAPPINGS):
            return self._mapping(node, member, key)
        if isinstance(node, Map) and hints.is_group(member):
            return self._group(node, kind(member), key, default)
        if hints.is_subclass(kind(member), dict if isinstance(node, Map) else tuple):  # TypedDict, NamedTuple
            return _validated(self.value(node, Any, key), member, node, key)
        if isinstance(node, Map) and getattr(kind(member), "__name__", "") == "DictConfig":  # what Hydra would pass
            return Target(kind(member), {"content": self.value(node, Any, key)})
        raise _MismatchError

    def _from_text(self, node: Scalar, text: str, member: Any, key: str, members: list[Any]) -> Any:
        if member is Any:
            if isinstance(text, Plain) and text.startswith(("[", "{")):
                raise node.error("is not a valid YAML list or mapping; fix it, or put quotes around text", key)
            if isinstance(text, Plain) and text.endswith(",") and as_number(text[:-1]) is not None:
                raise node.error("is a number with a comma after it; remove the comma, or put quotes around text", key)
            return guess(text)
        if member is str and any(map(hints.is_path, members)):
            return os.path.expanduser(str(text))  # noqa: PTH111 (a `Path` would tidy a URL or a hub name)
        if (value := hints.from_text(text, member)) is not None:
            return value
        cls = kind(member)
        if hints.choices(member) or hints.is_path(member) or cls in (bool, int, float, NoneType, *SEQUENCES, *MAPPINGS):
            raise _MismatchError
        if not isinstance(cls, type) or hints.is_protocol(cls) or isinstance(guess(text), cls):  # `numbers.Number`
            return guess(text)
        if import_path(cls) == "torch.device":
            return Target(cls, {"device": str(text)})
        if cls.__module__.partition(".")[0] in ("datetime", "decimal", "fractions", "re", "uuid", "pydantic"):
            return _validated(guess(text) if cls.__name__ == "timedelta" else str(text), member, node, key)
        if not text.replace(".", "_").replace(":", "_").isidentifier() or not isinstance(guess(text), str):
            raise _MismatchError
        return self._imported(node, text, member, key)

    def _imported(self, node: Scalar, path: str, member: Any, key: str) -> Any:
        """A class, a function or a constant such as `torch.bfloat16`."""
        cls = kind(member)
        with node.blamed(key):
            constant = getattr(sys.modules.get(cls.__module__), path, None)
            found = constant if type(constant) is cls else import_object(path, classes.bases([member]))
        if cls is type:
            classes.check_class(found, classes.bases([member]), node, key)
        if cls is type or type(found) is cls or not isinstance(found, type):
            return _from_object(found, member)
        if cls is abc.Callable and classes.supplied_by_caller(found, [member]) is None:
            return found
        return self.target(node, member, key)

    def _sequence(self, node: Seq, member: Any, key: str) -> Any:
        cls, wanted = kind(member), get_args(member)
        if cls is not tuple or not wanted or wanted[-1] is ...:
            wanted = (wanted[0] if wanted else Any,) * len(node.items)
        if len(wanted) != len(node.items):
            raise node.error(f"expected a list of {len(wanted)} items, not of {len(node.items)}", key)
        report = ProblemList()
        items = [
            report.attempt(self.value, item, annotation, join(key, index))
            for (index, item), annotation in zip(node.children(), wanted, strict=True)
        ]
        report.raise_any()
        if cls not in (set, frozenset, abc.Set):
            return tuple(items) if cls is tuple else items
        if not all(isinstance(item, Scalar) for item in node.items) or holds_target(items):
            raise node.error("expected a list of single values", key)
        return set(items) if cls is set else frozenset(items)

    def _mapping(self, node: Map, member: Any, key: str) -> dict[Any, Any]:
        keys, values = get_args(member) if len(get_args(member)) == 2 else (Any, Any)
        report = ProblemList()
        mapping = {}
        for name, part in node.entries.items():
            converted = report.attempt(self.value, Scalar(name, where=part.where), keys, join(key, name))
            if converted in mapping and not report.problems:
                report.add(Problem("repeats an earlier key; remove one of them", join(key, name), part.where))
            mapping[converted] = report.attempt(self.value, part, values, join(key, name))
        report.raise_any()
        return mapping

    def _group(self, node: Map, cls: type, key: str, default: Any) -> Any:
        """Build a dataclass or a pydantic model. Keys that are left out keep the values of `default`."""
        declared = signature(cls)
        inherited = {}
        if type(default) is cls:
            inherited = {name: getattr(default, name) for name in declared.parameters if hasattr(default, name)}
        arguments = inherited | self.arguments(node, declared, key, excused=inherited)
        if holds_target(arguments):
            return Target(cls, arguments)
        try:
            return cls(**arguments)
        except (AssertionError, TypeError, ValueError) as error:
            raise node.error(hints.reasons(error) or f"{cls.__name__} refuses these settings", key) from None


def _mismatch(node: Node, members: list[Any]) -> str:
    message = f"expected {hints.expected(members)}, not {describe(node)}"
    kinds = list(map(kind, members))
    options = [option for member in members for option in hints.choices(member)]
    if (text := text_of(node)) and (match := near_match(text, options)):
        return f"{message}; did you mean `{match}`?"
    if text == "None":
        return f"{message}; YAML spells it `null`"
    if isinstance(node, Map) and any(hints.is_class(member) for member in members):
        return f"{message}; name its class with `_target_`"
    if text and any(cls in SEQUENCES for cls in kinds):
        return f"{message}; write a list like [a, b]"
    return f"{message}; put quotes around it if it is text" if str in kinds else message


def _has_null_choice(members: list[Any]) -> bool:
    return any(None in hints.choices(member).values() for member in members)


def _wants_raw_section(node: Node, kinds: list[Any]) -> bool:
    """Whether a `class_path` section goes to a `dict` parameter, which LightningCLI hands it to unbuilt."""
    return isinstance(node, Map) and "class_path" in node.entries and all(k in (*MAPPINGS, NoneType) for k in kinds)


def _from_object(value: object, member: Any) -> Any:
    cls = kind(member)
    if isinstance(value, os.PathLike) and (cls is str or hints.is_path(member)):
        return hints.from_text(os.fspath(value), member)
    if cls is Any or hints.is_protocol(cls) or (isinstance(cls, type) and isinstance(value, cls)):
        return value
    raise _MismatchError


def _validated(value: Any, member: Any, node: Node, key: str) -> Any:
    try:
        return hints.validated(value, member)
    except ValueError as error:
        raise node.error(f"{error}, not {describe(node)}" if isinstance(node, Scalar) else str(error), key) from None
    except TypeError:
        return value
