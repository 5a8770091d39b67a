"""The tree of a pipeline as it was typed, each value with the place that set it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from harness.errors import PipelineError, Problem, refusal
from harness.pipeline.document.scalars import NULLS, Plain, as_bool, as_typed

MAX_DEPTH = 50
MAX_VALUES = 20_000
MAX_CHARACTERS = 2_000_000
MISSING = "???"

KeyPath = tuple[str, ...]


class Extent(NamedTuple):
    """The size of a node with its aliases and references written out."""

    values: int = 1
    characters: int = 0
    depth: int = 0

    def check(self, where: str) -> None:
        if self.depth > MAX_DEPTH:
            raise refusal(f"nested more than {MAX_DEPTH} levels deep; flatten it", where)
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            message = (
                f"the pipeline expands to more than {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters; "
                "repeat less, and keep long lists in files of their own"
            )
            raise refusal(message, where)


class Variable(NamedTuple):
    """An `${oc.env:...}`, or a resolver call that depends on one, as it is written to our files."""

    text: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    """A value of the pipeline: a `Scalar`, a `Seq` or a `Map`."""

    where: str
    """The `file:line` of its key, or the override."""
    source: str | None = None
    """Where the value was set, if it came here by a reference."""
    typed: str | None = None
    """The text of an override that reads as a list or a mapping, in case text is what its parameter wants."""

    @cached_property
    def extent(self) -> Extent:
        parts = [child.extent for _, child in self.children()]
        values, characters, depths = zip(Extent(), *parts, strict=True)
        return Extent(sum(values), sum(characters), max(depths) + 1)

    def children(self) -> Iterable[tuple[str, "Node"]]:
        return ()

    def walk(self) -> Iterator["Node"]:
        yield self
        for _, child in self.children():
            yield from child.walk()

    def error(self, message: str, key: str | None) -> PipelineError:
        """A complaint about this value."""
        return PipelineError([Problem(message, key or None, self.source or self.where)])

    @contextmanager
    def blamed(self, key: str) -> Iterator[None]:
        """Point the problems that have no place yet to this value."""
        try:
            yield
        except PipelineError as error:
            placed = (p if p.where else Problem(p.message, key, self.source or self.where) for p in error.problems)
            raise PipelineError(placed) from error.__cause__


@dataclass(frozen=True, eq=False)
class Scalar(Node):
    value: object
    """`Plain` or quoted text, an object that was passed from Python, or the `Problem` of a broken reference."""
    pieces: tuple[str | Variable, ...] = ()
    """What the value was put together from, if the environment had a part in it. Only these may be shown."""
    patches: tuple["Map", ...] = ()
    """Keys to merge into the section that this value refers to, once that is known."""

    @cached_property
    def extent(self) -> Extent:
        characters = len(self.value) if isinstance(self.value, str) else 0
        return Extent(characters=characters + sum(len(str(piece)) for piece in self.pieces))


@dataclass(frozen=True, eq=False)
class Seq(Node):
    items: tuple[Node, ...]

    def children(self) -> Iterable[tuple[str, Node]]:
        return ((str(index), item) for index, item in enumerate(self.items))


@dataclass(frozen=True, eq=False)
class Map(Node):
    entries: Mapping[str, Node] = field(default_factory=dict)

    def children(self) -> Iterable[tuple[str, Node]]:
        return self.entries.items()

    def updated(self, entries: Mapping[str, Node]) -> "Map":
        return replace(self, entries={**self.entries, **entries})

    def only(self, keys: Collection[str]) -> "Map":
        return replace(self, entries={key: node for key, node in self.entries.items() if key in keys})


def from_python(value: object, where: str) -> Node:
    count = 0

    def build(value: object, depth: int) -> Node:
        nonlocal count
        count += 1
        Extent(values=count, depth=depth).check(where)
        if isinstance(value, Mapping):
            keys = (key if isinstance(key, str) else Plain(as_typed(key)) for key in value)
            return Map({k: build(v, depth + 1) for k, v in zip(keys, value.values(), strict=True)}, where=where)
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return Seq(tuple(build(item, depth + 1) for item in value), where=where)
        return Scalar(as_typed(value), where=where)

    return build(value, 1)


def text_of(node: Node | None) -> str | None:
    return node.value if isinstance(node, Scalar) and isinstance(node.value, str) else None


def is_null(node: Node | None) -> bool:
    """Whether a key is absent or null."""
    if isinstance(node, Scalar):
        return node.value is None or (isinstance(node.value, Plain) and node.value in NULLS)
    return node is None


def is_blank(node: Node) -> bool:
    """Whether nothing at all follows the key."""
    return is_null(node) and text_of(node) == ""


def is_unset(node: Node | None) -> bool:
    """Whether a key asks for the default: it is absent, or null in so many words."""
    return node is None or (is_null(node) and not is_blank(node))


def switch_of(node: Node) -> bool | None:
    return as_bool(text_of(node) or "")


def require_value(node: Node, key: str) -> None:
    if isinstance(node, Scalar) and isinstance(node.value, Problem):
        raise PipelineError([node.value])
    if text_of(node) == MISSING:
        raise node.error(f"has no value yet; replace the {MISSING}, or add {key or 'KEY'}=VALUE to the command", key)


def entries_of(node: Node | None, key: str) -> Mapping[str, Node]:
    """The entries of a section that may be left out."""
    if node is None or is_null(node):
        return {}
    require_value(node, key)
    if not isinstance(node, Map):
        raise node.error(f"expected a mapping (`key: value`), not {describe(node)}", key)
    return node.entries


def describe(node: Node) -> str:
    """A value for a message."""
    if not isinstance(node, Scalar):
        return "a mapping" if isinstance(node, Map) else "a list"
    if node.pieces:
        return "the value of " + "".join(piece if isinstance(piece, str) else piece.text for piece in node.pieces)
    if is_null(node):
        return "an empty value" if is_blank(node) else "null"
    shown = repr(node.value)
    return shown if len(shown) <= 80 else shown[:77] + "..."


def join(key: str, name: str) -> str:
    return f"{key}.{name}" if key else str(name)
