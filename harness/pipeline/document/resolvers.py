"""Calling OmegaConf's resolvers: its own, those that a script has registered, and those of the `resolvers` key.

A resolver may look at the whole config. OmegaConf is therefore handed a mirror of the pipeline, whose every leaf is a
call back into this module. That way a value is resolved only when it is asked for, and we know which were.

Knowing that is what keeps secrets. If a resolver has been handed a value from the environment, our files get its call
and not its result. If it merely returns a value that it was handed, as `oc.select` does, the result is that value's
own node, with its text and line.
"""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import omegaconf
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.errors import PipelineError, suggest
from harness.pipeline.document.nodes import (
    MISSING,
    KeyPath,
    Map,
    Node,
    Scalar,
    Seq,
    Variable,
    from_python,
    require_value,
    text_of,
)
from harness.pipeline.document.quoting import as_config, quoted
from harness.pipeline.document.scalars import Plain, as_bool, as_typed, guess

ITEM = "harness.item"
"""`${harness.item:CONTAINER,key,...}`: how our files name a part of a result that came from the environment."""
NATIVE = ("now", "oc.env", ITEM)

# OmegaConf 2.4 deprecates `register_new_resolver`, and in 2.3 `register_resolver` passes only strings.
_register: Callable[..., None]
if omegaconf.__version__.startswith("2.3."):
    _register = OmegaConf.register_new_resolver
else:  # its check of annotations warns of every builtin function
    _register = partial(OmegaConf.register_resolver, annotation_validation="off")

_LOOKUPS = ("oc.select", "oc.dict.values", "oc.deprecated")
"""These return values that they were given, which keep their text, their line and their secrecy."""


class Resolvers:
    """Calls resolvers for one pipeline. `lookup` resolves the value at a path of `root`."""

    def __init__(self, root: Map, lookup: Callable[[KeyPath], Node], own: Mapping[str, Callable[..., Any]]) -> None:
        self._root, self._lookup, self._own = root, lookup, own
        # OmegaConf's registry is global, so our names are unique, and stay in it only for the length of a call.
        self._prefix = f"harness_{uuid.uuid4().hex}"
        self._values: list[Callable[[], Any]] = []
        """What the leaves of the mirror stand for: `${PREFIX:3}` calls the one at 3."""
        self._arguments: dict[str, str] = {}
        self._handed_out: list[tuple[Any, Node]] = []
        """Each single value that OmegaConf has been given, with the node that it came from."""
        self._failure: Exception | None = None

    def call(self, name: str, arguments: Sequence[tuple[Node, bool]], path: KeyPath, where: str) -> Node:
        """The result of a call in the value at `path`. Each argument comes with whether it was written in place."""
        if name not in self._own and not OmegaConf.has_resolver(name):
            remedy = suggest(name, [*self._own, *NATIVE[:2], *_LOOKUPS, "oc.create", "oc.decode", "oc.dict.keys"])
            raise PipelineError(f"there is no resolver {name!r}; add it under `resolvers`, or {remedy}")
        nodes, first = [node for node, _ in arguments], len(self._handed_out)
        registered = f"{self._prefix}.own.{name}" if name in self._own else name
        written = [self._argument(node, in_place, traced=name in _LOOKUPS) for node, in_place in arguments]
        expression = f"${{{registered}:{','.join(written)}}}"
        try:
            with self._registered(), self._in_place(expression, path) as result:
                node = self._node(result, where, keep_origins=name in _LOOKUPS)
        except OmegaConfBaseException as error:
            failure, self._failure = self._failure, None
            if failure is not None:
                raise failure from None
            reason = str(error).splitlines()[0].replace(f"{self._prefix}.own.", "")
            if reason.startswith(("RecursionError", "Recursive interpolation")):
                raise PipelineError(f"the references go in a circle through {name}; give one of them a value") from None
            if any(map(is_secret, nodes)):  # the reason could quote it
                reason = "on a value from the environment"
            raise PipelineError(f"the resolver {name} failed ({reason}); check its arguments") from None
        seen = [*nodes, *(each for _, each in self._handed_out[first:])]
        if name in _LOOKUPS or not any(map(is_secret, seen)):
            return node
        return _concealed(node, f"${{{name}:{','.join(map(_written, nodes))}}}")

    @contextmanager
    def _registered(self) -> Iterator[None]:
        functions = {f"{self._prefix}.own.{name}": function for name, function in self._own.items()}
        functions[self._prefix] = self._value
        new = [name for name in functions if not OmegaConf.has_resolver(name)]  # calls nest
        try:
            for name in new:
                _register(name, functions[name])
            yield
        finally:
            for name in new:
                OmegaConf.clear_resolver(name)

    @contextmanager
    def _in_place(self, expression: str, path: KeyPath) -> Iterator[Any]:
        """The value of `expression` at `path` of the mirror, from where relative keys start."""
        parent, data = self._mirror
        for name in path[:-1]:
            key = _key_in(data, name)
            if key is not None and isinstance(data[key], dict | list):
                parent, data = parent[key], data[key]
        key = _key_in(data, path[-1])
        if key is None:  # a value that an override merges into a referenced section is not in the mirror
            parent, data, key = OmegaConf.create({"value": None}, parent=parent), {"value": None}, "value"
        parent[key] = expression
        try:
            yield parent[key]
        finally:
            parent[key] = data[key]

    @cached_property
    def _mirror(self) -> tuple[Any, Any]:
        """The config, and the plain data that it was made from."""
        data = self._leaves(self._root, (), self._lookup)
        return OmegaConf.create(data, flags={"allow_objects": True}), data

    def _leaves(self, node: Node, path: KeyPath, lookup: Callable[[KeyPath], Node] | None) -> Any:
        """`node` as plain data with a call for each leaf. Without `lookup`, it is resolved already."""
        if isinstance(node, Map):
            return {_typed_key(key): self._leaves(part, (*path, key), lookup) for key, part in node.children()}
        if isinstance(node, Seq):
            return [self._leaves(part, (*path, key), lookup) for key, part in node.children()]
        if text_of(node) == MISSING:
            return MISSING
        return self._deferred(lambda: self._python(lookup(path) if lookup else node, in_place=False))

    def _argument(self, node: Node, in_place: bool, *, traced: bool) -> str:
        """The text that stands for an argument in a call.

        Equal arguments get the same text, since that is what OmegaConf's `use_cache` goes by.
        """
        key = f"{in_place} {traced} {_written(node)} {text_of(node)}"
        if key not in self._arguments:
            self._arguments[key] = self._deferred(partial(self._python, node, in_place=in_place, traced=traced))
        return self._arguments[key]

    def _deferred(self, value: Callable[[], Any]) -> str:
        self._values.append(value)
        return f"${{{self._prefix}:{len(self._values) - 1}}}"

    def _value(self, number: int) -> Any:
        try:
            return self._values[number]()
        except Exception as error:
            self._failure = error  # OmegaConf keeps only its text
            raise

    def _python(self, node: Node, *, in_place: bool, traced: bool = True) -> Any:
        """What a resolver gets for `node`: numbers as numbers, and a referenced section as a config.

        The leaves of a `traced` section are calls, as in the mirror. Those of any other are plain values.
        """
        require_value(node, "")
        if isinstance(node, Scalar):
            value = _as_omegaconf_reads(node.value)
            self._handed_out.append((value, node))
            return value
        if not in_place and not traced:
            return as_config(self._python(node, in_place=True))
        if not in_place:
            return OmegaConf.create(self._leaves(node, (), None), flags={"allow_objects": True})
        parts = {_typed_key(key): self._python(part, in_place=True) for key, part in node.children()}
        return parts if isinstance(node, Map) else list(parts.values())

    def _node(self, value: Any, where: str, *, keep_origins: bool) -> Node:
        """A result as a tree. Reading a config's items resolves them."""
        if isinstance(value, Mapping):
            parts = {as_typed(key): self._node(value[key], where, keep_origins=keep_origins) for key in value}
            return Map({key if isinstance(key, str) else str(key): part for key, part in parts.items()}, where=where)
        if OmegaConf.is_list(value) or (keep_origins and isinstance(value, list)):
            return Seq(tuple(self._node(item, where, keep_origins=keep_origins) for item in value), where=where)
        if keep_origins:
            for given, origin in self._handed_out[::-1]:
                if given is value:
                    return origin
        return from_python(value, where)


def _key_in(data: Any, name: str) -> Any:
    if isinstance(data, list):
        return int(name) if name.isdecimal() and int(name) < len(data) else None
    return _typed_key(name) if _typed_key(name) in data else None


def _typed_key(name: str) -> object:
    """A mapping's key as OmegaConf holds it: numbers as numbers, but never `None`."""
    return str(name) if guess(name) is None else guess(name)


def _as_omegaconf_reads(value: object) -> object:
    """`value` as a resolver expects it from OmegaConf, where an unquoted `off` or `yes` is a truth value."""
    if isinstance(value, Plain) and value.lower() in ("yes", "no", "on", "off"):
        return as_bool(value)
    return guess(value)


def is_secret(node: Node) -> bool:
    return any(isinstance(part, Scalar) and part.pieces for part in node.walk())


def _concealed(node: Node, call: str, keys: tuple[str, ...] = ()) -> Node:
    """`node`, whose values depend on the environment, with `call` as what may be written and shown of them."""
    if isinstance(node, Map):
        return replace(node, entries={key: _concealed(part, call, (*keys, key)) for key, part in node.children()})
    if isinstance(node, Seq):
        return replace(node, items=tuple(_concealed(part, call, (*keys, key)) for key, part in node.children()))
    assert isinstance(node, Scalar)
    shown = f"${{{ITEM}:{call},{','.join(quoted([key]) for key in keys)}}}" if keys else call
    return replace(node, pieces=(Variable(shown),))


def _written(node: Node) -> str:
    """A resolved value as a resolver's argument, with what came from the environment left unexpanded."""
    if isinstance(node, Map):
        return f"{{{','.join(f'{key}:{_written(part)}' for key, part in node.children())}}}"
    if isinstance(node, Seq):
        return f"[{','.join(map(_written, node.items))}]"
    assert isinstance(node, Scalar)
    match node.pieces, guess(node.value):
        case (Variable(text),), _:
            return text
        case (), None:
            return "null"
        case (), bool() | int() | float() as number:
            return str(number)
    return quoted(node.pieces or [str(node.value)])
