"""`key=value` from the command line, or a mapping of the same from Python."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness.errors import ProblemList, refusal, suggest
from harness.pipeline.document.merging import merge_maps
from harness.pipeline.document.nodes import (
    Extent,
    KeyPath,
    Map,
    Node,
    Scalar,
    Seq,
    describe,
    from_python,
    is_null,
    switch_of,
    text_of,
)
from harness.pipeline.document.reader import MAX_BYTES, read_value
from harness.pipeline.document.scalars import Plain
from harness.pipeline.document.sections import CLASS_KEYS, child, descend, flattened, names_class, respelled

# Hydra takes `[${a}, 2]`, where YAML wants quotes.
_BARE_REFERENCE = re.compile(r"(?<=[\[,\s])\$\{[^{}]*\}(?=\s*[,\]}])")


@dataclass(frozen=True)
class Override:
    """One `key=value`, or `~key`, which `deletes` the key."""

    key: str
    value: Node
    deletes: bool = False

    def path_in(self, root: Map) -> KeyPath:
        """The key's parts. A dot separates them, unless it is part of a key such as a plugin's import path."""
        words = re.sub(r"\[(\d+)\]", r".\1", self.key).split(".")
        Extent(depth=len(words) + self.value.extent.depth).check(self.value.where)
        path: list[str] = []
        node: Node | None = root
        while words:
            names = [".".join(words[:count]) for count in range(len(words), 0, -1)]
            name = next((name for name in names if node and child(node, name)), None)
            if name is None and path[-1:] == ["plugins"] and len(path) == (3 if path[0] == "stages" else 1):
                name = next((name for name in reversed(names) if name.rpartition(".")[2][:1].isupper()), None)
            name = name or words[0]
            path.append(Plain(name))
            words = words[name.count(".") + 1 :]
            node = node and child(node, name)
        return tuple(path)

    def apply(self, root: Map) -> Map:
        first, *rest = self.path_in(root)
        if first == "extends":
            raise self.value.error("cannot be overridden; set it in the file", "extends")
        if self.deletes:
            without = self._without(root, (first, *rest))
            assert isinstance(without, Map)
            return without
        self._refuse_dropping_nothing(root, (first, *rest))
        node = self.value
        for name in reversed(rest):
            node = Map({name: node}, where=node.where)
        return merge_maps(root, Map({first: node}, where=node.where))

    def _refuse_dropping_nothing(self, root: Map, path: KeyPath) -> None:
        """Refuse `trainer.callbacks.NAME=null` with a misspelt name, which would leave the callback on."""
        is_off = is_null(self.value) or switch_of(self.value) is False
        if not is_off or path[-3:-1] not in (("trainer", "callbacks"), ("trainer", "logger")):
            return
        sections = [descend(root, path[:-1]), descend(root, path[-3:-1])]  # a stage inherits those of the top level
        mappings = [section for section in sections if isinstance(section, Map)]
        names = [name for section in mappings for name in section.entries]
        if names and path[-1] not in names and not any(map(names_class, mappings)):
            raise self.value.error(f"there is no {path[-1]!r} to drop; {suggest(path[-1], names)}", self.key)

    def _without(self, node: Node, path: KeyPath) -> Node:
        name, *rest = path
        found = child(node, name)
        if found is None:
            remedy = suggest(name, flattened(node)) if isinstance(node, Map) else f"it would lie in {describe(node)}"
            raise self.value.error(f"there is no {name!r} to delete; {remedy}", self.key)
        if found is node:  # `init_args`, in a section that is written without
            return self._without(node, tuple(rest)) if rest else node
        if not rest and not is_null(self.value) and text_of(found) != text_of(self.value):
            raise self.value.error(
                f"is {describe(found)}, so it is not deleted; leave out the `=` and the value", self.key
            )
        kept = {name: self._without(found, tuple(rest))} if rest else {}
        written = isinstance(node, Map) and name in node.entries
        entries = flattened(node) if isinstance(node, Map) and not written else dict(node.children())
        entries = {key: kept.get(key, part) for key, part in entries.items() if key != name or rest}
        if isinstance(node, Seq):
            return replace(node, items=tuple(entries.values()), typed=None)
        assert isinstance(node, Map)
        return (
            replace(node, entries=entries, typed=None)
            if written or "_target_" not in entries
            else respelled(node, entries)
        )


def parse_overrides(overrides: Sequence[str] | Mapping[str, Any], report: ProblemList) -> list[Override]:
    if isinstance(overrides, Mapping):
        parsed = [report.attempt(_from_python, key, value) for key, value in overrides.items()]
    else:
        texts = [overrides] if isinstance(overrides, str) else overrides
        parsed = [report.attempt(_from_text, text) for text in texts]
    # Naming another class drops the arguments so far, which must not be those of the same command.
    return sorted(filter(None, parsed), key=lambda override: override.key.rpartition(".")[2] not in CLASS_KEYS)


def _from_python(key: str, value: object) -> Override:
    where = f"override {key}"
    return Override(_checked(key.removeprefix("~"), where), from_python(value, where), deletes=key.startswith("~"))


def _from_text(override: str) -> Override:
    key, equals, text = override.partition("=")
    where = f"override {override if len(override) <= 60 else override[:57] + '...'}"
    if key.startswith("~"):
        expected = _value(text, where) if equals else Scalar(None, where=where)
        return Override(_checked(key[1:].strip(), where), expected, deletes=True)
    if not equals:
        raise refusal("write KEY=VALUE without spaces, like trainer.max_steps=100", where)
    if len(text) > MAX_BYTES:
        raise refusal(f"is longer than {MAX_BYTES:,} characters; put it in a file", where)
    return Override(_checked(key.strip().lstrip("+"), where), _value(text, where))


def _checked(key: str, where: str) -> str:
    if key.endswith("+"):
        raise refusal("lists cannot be appended to; give the whole list", where)
    if not all(key.split(".")):
        raise refusal("the key has an empty part; write it like trainer.max_steps", where)
    return key


def _value(text: str, where: str) -> Node:
    """An override's value. Only brackets and quotes make it YAML, so that a prompt may hold `#` or `: `."""
    if not text:
        return Scalar("", where=where)
    if text[0] not in "[{\"'":
        return Scalar(Plain(text), where=where)
    for spelling in (text, _BARE_REFERENCE.sub(r'"\g<0>"', text)):
        objections = ProblemList()
        node = objections.attempt(read_value, spelling, where, objections)
        if node and not objections.problems:
            return node if isinstance(node, Scalar) or "${" in text else replace(node, typed=text)
    return Scalar(Plain(text), where=where)
