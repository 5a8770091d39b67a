"""Resolving `${...}`. OmegaConf parses it and calls the resolvers, and this module walks the tree for it.

A value that arrives through a reference keeps the text as it was typed, the line that set it, and which parts of it
came from the environment. A config of OmegaConf's would lose all three.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import PurePath
from typing import Any

from harness.errors import PipelineError, ProblemList, refusal, suggest
from harness.pipeline.document import grammar, quoting
from harness.pipeline.document.grammar import Reference, ResolverCall, Text
from harness.pipeline.document.merging import merge
from harness.pipeline.document.nodes import (
    Extent,
    KeyPath,
    Map,
    Node,
    Scalar,
    Seq,
    Variable,
    describe,
    from_python,
    is_null,
    require_value,
    text_of,
)
from harness.pipeline.document.resolvers import ITEM, Resolvers, is_secret
from harness.pipeline.document.scalars import as_typed
from harness.pipeline.document.sections import child, descend, flattened

MAX_CHAIN = 100
_TOO_DEEP = f"references nest more than {MAX_CHAIN} levels deep; shorten the chain"

_FIRST_KEY = re.compile(r"\$\{\s*(?:oc\.(?:select|deprecated|dict\.\w+)\s*:\s*['\"]?)?[.\[]*([^\s.,'\"\[\]{}:]+)")


def mentioned(root: Node) -> set[str]:
    """The top-level keys that references in `root` start with."""
    return {name for node in root.walk() for name in _FIRST_KEY.findall(text_of(node) or "")}


class _TooLargeError(Exception):
    """Ends the whole resolution, where another problem would only be noted."""


class Interpolator:
    """Resolves a merged pipeline for `load`, each value once and only when it is needed.

    A broken reference is reported and leaves its problem as the value, so that checking can go on.
    """

    def __init__(
        self, root: Map, report: ProblemList, resolvers: Mapping[str, Callable[..., Any]], now: datetime
    ) -> None:
        self._root, self._report, self._now = root, report, now
        self._resolvers = Resolvers(root, self._take, resolvers)
        self._done: dict[KeyPath, Node] = {}
        self._active: list[KeyPath] = []
        self._nesting = 0
        self._copied = Extent()
        self.used: set[str] = set()
        """Where the values were set that references took."""
        self.used_keys: set[str] = set()
        """The top-level keys that these lie under."""
        self.uses_now: str | None = None
        """Where the first `${now:...}` stands that was resolved."""

    def resolve(self, *path: str) -> Node:
        try:
            return self._lookup(path)
        except _TooLargeError as error:
            raise error.args[0] from None

    def settle(self, key: str, node: Node) -> None:
        """Make `node` the resolved value of the top-level `key`."""
        self._done = {(key,): node}
        self._copied = Extent()

    def _within_limits(self, extent: Extent, where: str) -> None:
        try:
            extent.check(where)
        except PipelineError as error:
            raise _TooLargeError(error) from None

    def _lookup(self, wanted: KeyPath) -> Node:
        node: Node = self._root
        path: KeyPath = ()
        resolved = False
        for name in wanted:
            if not resolved and isinstance(node, Scalar):
                node, resolved = self._node(node, path), True
                require_value(node, ".".join(path))
            if isinstance(node, Seq) and re.fullmatch(r"-\d{1,9}", name) and -int(name) <= len(node.items):
                name = str(len(node.items) + int(name))
            found = child(node, "seed" if (path, name) == ((), "seed_everything") else name)
            if found is None:
                remedy = suggest(name, flattened(node)) if isinstance(node, Map) else f"it is {describe(node)}"
                raise PipelineError(f"{'.'.join(path) or 'the pipeline'} has no {name!r}; {remedy}")
            node, path = found, (*path, name)
        return node if resolved else self._node(node, path)

    def _node(self, node: Node, path: KeyPath) -> Node:
        if path in self._done:
            return self._done[path]
        if path in self._active:
            circle = " -> ".join(".".join(step) for step in (*self._active[self._active.index(path) :], path))
            raise PipelineError(f"the references go in a circle ({circle}); give one of them a value")
        self._active.append(path)
        try:
            if isinstance(node, Map):
                node = replace(node, entries={key: self._node(part, (*path, key)) for key, part in node.children()})
            elif isinstance(node, Seq):
                node = replace(node, items=tuple(self._node(part, (*path, key)) for key, part in node.children()))
            elif isinstance(node, Scalar) and isinstance(node.value, str) and "${" in node.value:
                node = self._scalar(node, node.value, path)
        finally:
            self._active.pop()
        self._within_limits(node.extent, node.where)
        self._done[path] = node
        return node

    def _scalar(self, node: Scalar, text: str, path: KeyPath) -> Node:
        try:
            with node.blamed(".".join(path)):
                value = self._text(grammar.parse(text), path, node.where)
                for number, patch in enumerate(node.patches):
                    value = merge(value, self._node(patch, (*path[:-1], f"{path[-1]} ({number})")))
        except PipelineError as error:
            self._report.extend(error.problems)
            return Scalar(error.problems[0], where=node.where)
        except RecursionError:  # OmegaConf's parser recurses once for each `${` inside another
            raise _TooLargeError(refusal(_TOO_DEEP, node.where)) from None
        return replace(value, where=node.where, source=value.source or value.where)

    def _text(self, text: Text, path: KeyPath, where: str) -> Node:
        self._nesting += 1
        try:
            if self._nesting + len(self._active) > MAX_CHAIN:
                raise _TooLargeError(refusal(_TOO_DEEP, where))
            parts = [self._part(part, path, where) for part in text.parts]
        finally:
            self._nesting -= 1
        return parts[0] if len(parts) == 1 and not text.quoted else _concatenate(parts, where)

    def _part(self, part: str | Reference | ResolverCall, path: KeyPath, where: str) -> Node:
        if isinstance(part, str):
            return Scalar(part, where=where)
        if isinstance(part, ResolverCall):
            return self._call(part, path, where)
        key = self._name(part.key, path, where)
        dots = len(key) - len(key.lstrip("."))
        start = path[:-dots] if dots else ()
        names = [re.sub(r"\\(.)", r"\1", name) for name in re.findall(r"(?:\\.|[^.\[\]])+", key)]
        return self._take((*start, *names), where)

    def _take(self, path: KeyPath, where: str | None = None) -> Node:
        """The resolved value at `path`, counted as a copy of it."""
        found = self._lookup(path)
        values, characters, _ = found.extent
        self._copied = Extent(self._copied.values + values, self._copied.characters + characters)
        self._within_limits(self._copied, where or found.where)
        self.used.update(node.where for node in found.walk())
        self.used_keys.update(path[:1])
        return found

    def _name(self, text: Text, path: KeyPath, where: str) -> str:
        """A key or a resolver's name, which may itself hold references."""
        name = _concatenate([self._text(text, path, where)], where)
        if name.pieces:  # our files would have to name the key, and so give the variable away
            raise PipelineError("${...} must hold a key that does not come from the environment; use an override")
        return str(name.value).strip()

    def _call(self, call: ResolverCall, path: KeyPath, where: str) -> Node:
        name = self._name(call.name, path, where)
        arguments = [self._argument(each, path, where) for each in call.arguments]
        if name == "oc.env":
            return _variable(arguments, where)
        if name == "now":
            if len(arguments) != 1 or not text_of(arguments[0]):
                raise PipelineError("expected one format, like ${now:%Y-%m-%d}; put quotes around one with a comma")
            self.uses_now = self.uses_now or where
            return Scalar(self._now.strftime(text_of(arguments[0]) or ""), where=where)
        if name == ITEM:
            keys = tuple(text_of(key) or "" for key in arguments[1:])
            if keys and (found := descend(arguments[0], keys)):
                return found
            raise PipelineError("the environment no longer gives a list or a mapping of this form; set it as it was")
        in_place = [not isinstance(each, Text) for each in call.arguments]
        return self._resolvers.call(name, list(zip(arguments, in_place, strict=True)), path, where)

    def _argument(self, value: object, path: KeyPath, where: str) -> Node:
        if isinstance(value, list):
            return Seq(tuple(self._argument(item, path, where) for item in value), where=where)
        if isinstance(value, dict):
            return Map({str(as_typed(k)): self._argument(v, path, where) for k, v in value.items()}, where=where)
        return self._text(value, path, where) if isinstance(value, Text) else from_python(value, where)


def _variable(arguments: Sequence[Node], where: str) -> Scalar:
    """`oc.env`, with a result that remembers where it came from."""
    name = text_of(arguments[0]) if 1 <= len(arguments) <= 2 else None
    if name is None or not re.fullmatch(r"[\w.-]+", name) or is_secret(arguments[0]):
        raise PipelineError("expected the name of a variable, like ${oc.env:HOME} or ${oc.env:NAME,default}")
    fallback, written = None, ""
    if len(arguments) == 1 and name not in os.environ:
        remedy = f"set it, or give a default: ${{oc.env:{name},DEFAULT}}"
        raise PipelineError(f"the environment variable {name} is not set; {remedy}")
    for default in arguments[1:]:
        if not is_null(default):
            text = _concatenate([default], where)
            fallback, written = text.value, f",{quoting.quoted(text.pieces or [str(text.value)])}"
        else:  # perhaps only for as long as another variable is not set
            written = f",{quoting.template(getattr(default, 'pieces', ())) or 'null'}"
    return Scalar(os.environ.get(name, fallback), (Variable(f"${{oc.env:{name}{written}}}"),), where=where)


def _concatenate(parts: list[Node], where: str) -> Scalar:
    texts: list[str] = []
    pieces: list[str | Variable] = []
    for part in parts:
        require_value(part, "")
        if not isinstance(part, Scalar) or is_null(part) or not isinstance(part.value, str | PurePath):
            raise PipelineError(f"{describe(part)} cannot be part of a text; refer to a word or a number")
        texts.append(str(part.value))
        pieces.extend(part.pieces or texts[-1:])
    secret = any(isinstance(piece, Variable) for piece in pieces)
    return Scalar("".join(texts), tuple(pieces) if secret else (), where=where)
