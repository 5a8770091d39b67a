"""YAML text to nodes. The parser's events are used, since its loaders would guess types and forget lines."""

import json
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from harness.errors import PipelineError, Problem, ProblemList, refusal
from harness.pipeline.document.nodes import Extent, Map, Node, Scalar, Seq, describe, is_blank, text_of
from harness.pipeline.document.scalars import Plain

MAX_BYTES = 1_000_000

_STANDARD_TAG = "tag:yaml.org,2002:"
_HARMLESS_TAGS = ("str", "int", "float", "bool", "null", "map", "seq", "python/tuple")
# The parser may notice a line that is not `key: value` only on the next.
_LINE_REMEDIES = (
    (r"^ *\xa0|:\xa0", "replace the no-break space with an ordinary one"),
    (r"^```", "remove the Markdown fence"),
    (r"^\s*[\w.-]+:[^\s:]", "put a space after the colon"),
    (r"^\s*[\w.-]+\s*=", "write `key: value`"),
)
_REMEDIES = (
    *_LINE_REMEDIES,
    (r"^[^#'\"]*[\[{][^#'\"]*\$\{", 'inside [...] and {...}, put quotes around a reference: "${name}"'),
    (r'"[^"]*\\', "inside double quotes a backslash starts an escape; use single quotes"),
    (r":\s+[*&!%@`{]|:\s.*:\s", "put quotes around the value if it is text"),
)


@dataclass(frozen=True)
class Document:
    """One file of a pipeline, or a mapping that stands for one, before any merging."""

    root: Map
    anchored: frozenset[str] = frozenset()
    """The top-level keys that hold an anchor which is used."""


def read_file(path: Path, label: str, report: ProblemList) -> Document:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise refusal(f"cannot be read: {error.strerror}; check the path and its permissions", label) from None
    if len(data) > MAX_BYTES:
        raise refusal(f"is larger than {MAX_BYTES:,} bytes; keep long lists in files of their own", label)
    parser = _Parser(_decode(data, label), lambda line: f"{label}:{line + 1}", report)
    root = parser.parse()
    if root is None:
        raise refusal("is empty; a pipeline needs at least `model: {_target_: my_module.Net}`", label)
    if not isinstance(root, Map):
        raise root.error(f"a pipeline is a mapping with keys such as `model:`, not {describe(root)}", None)
    anchored = (key for key, value in root.entries.items() if any(n.where in parser.aliased for n in value.walk()))
    return Document(replace(root, where=label), frozenset(anchored))


def read_value(text: str, where: str, report: ProblemList) -> Node | None:
    return _Parser(text, lambda _: where, report).parse()


def _decode(data: bytes, label: str) -> str:
    encoding = json.detect_encoding(data)  # YAML and JSON tell their encodings apart by the same first bytes
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise refusal("this is not UTF-8 or UTF-16 text; save the file as UTF-8", f"{label}:{line}") from None
    return re.sub(r"\r\n?", "\n", text)


class _Parser:
    """Builds the nodes of one file or override from the events of the YAML parser, within the limits."""

    def __init__(self, text: str, place: Callable[[int], str], report: ProblemList) -> None:
        self._text = text
        self._place = place
        self._report = report
        self._events: Iterator[events.Event] = YAML(typ="safe", pure=True).parse(text)
        self._anchors: dict[str, Node] = {}
        self._values = 0
        self.aliased: set[str] = set()
        """Where the anchors are that an alias has used."""

    def parse(self) -> Node | None:
        documents = []
        try:
            with warnings.catch_warnings(action="ignore"):
                for event in self._events:
                    if isinstance(event, events.NodeEvent) and not is_blank(node := self._node(event, 1)):
                        documents.append(node)
        except PipelineError:
            raise
        except MarkedYAMLError as error:
            raise PipelineError(self._syntax_problems(error)) from None
        except ReaderError as error:
            where = self._place(self._text.count("\n", 0, error.position))
            raise refusal(f"holds the control character U+{error.character:04X}; remove it", where) from None
        except (AssertionError, ValueError, OverflowError) as error:  # a bad %YAML version or \U escape
            raise refusal(f"not valid YAML: {error}", self._place(0)) from None
        if len(documents) > 1:
            raise documents[1].error("a second YAML document starts here; remove the `---` above it", None)
        return documents[0] if documents else None

    def _syntax_problems(self, error: MarkedYAMLError) -> list[Problem]:
        lines = self._text.split("\n")
        line = min(error.problem_mark.line, len(lines) - 1)
        if "'\\t'" in error.problem or re.match(r" *\t", lines[line]):
            tabs = (n for n, text in enumerate(lines) if n == line or (n > line and re.match(r" *\t", text)))
            return [Problem("YAML allows no tab here; use spaces", where=self._place(n)) for n in tabs][:20]
        start = min(error.context_mark.line, line) if error.context_mark else line
        cause = f"not valid YAML: {error.problem}"
        if error.context and start != line:
            cause += f" {error.context} that starts on line {start + 1}"
        for suspect, remedies in ((line, _REMEDIES), (max(line - 1, 0), _LINE_REMEDIES)):
            for pattern, remedy in remedies:
                if re.search(pattern, lines[suspect][:200]):
                    return [Problem(f"{cause}; {remedy}", where=self._place(suspect))]
        return [Problem(f"{cause}; check the indentation, brackets and quotes", where=self._place(line))]

    def _node(self, event: events.Event, depth: int, key_at: str | None = None) -> Node:
        assert isinstance(event, events.NodeEvent)
        where = key_at or self._place(event.start_mark.line)
        self._values += 1
        Extent(values=self._values, depth=depth).check(where)
        if isinstance(event, events.AliasEvent):
            return self._alias(event.anchor, where)
        assert isinstance(event, events.ScalarEvent | events.CollectionStartEvent)
        tag = event.tag and event.tag.removeprefix(_STANDARD_TAG)
        if tag and tag not in _HARMLESS_TAGS:
            message = f"the YAML tag {tag!r} is not supported; use `_target_` for a class, `extends` for another file"
            self._report.add(Problem(f"{message}, and quotes for text", where=where))
        node: Node
        if isinstance(event, events.ScalarEvent):
            quoted = tag == "str" if tag else bool(event.style)
            text = f"{event.value}.0" if tag == "float" and event.value.lstrip("+-").isdecimal() else event.value
            node = Scalar(text if quoted else Plain(text), where=where)
        elif isinstance(event, events.SequenceStartEvent):
            node = Seq(tuple(self._node(item, depth + 1) for item in self._members()), where=where)
        else:
            node = Map(self._entries(depth + 1), where=where)
        node.extent.check(where)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _members(self) -> Iterator[events.Event]:
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            yield event

    def _alias(self, anchor: str, where: str) -> Node:
        if anchor not in self._anchors:
            message = f"no anchor &{anchor} is complete above this line; define it first, or put quotes around text"
            raise refusal(message, where)
        node = self._anchors[anchor]
        self.aliased.add(node.where)
        self._values += node.extent.values
        return replace(node, where=where, source=node.source or node.where)

    def _entries(self, depth: int) -> dict[str, Node]:
        inherited: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for event in self._members():
            key = self._node(event, depth)
            value = self._node(next(self._events), depth, key.where)
            name = text_of(key)
            if name is None:
                message = f"a key must be text, not {describe(key)}; put quotes around a value that starts with {{ or ["
                self._report.add(Problem(message, where=key.where))
            elif name == "<<" and isinstance(name, Plain):
                for base in value.items if isinstance(value, Seq) else [value]:
                    if not isinstance(base, Map):
                        raise refusal(f"`<<` merges mappings, not {describe(base)}; write `<<: *anchor`", key.where)
                    inherited |= {name: node for name, node in base.entries.items() if name not in inherited}
            elif isinstance(name, Plain) and re.search(":[^A-Z]", name) and is_blank(value):  # `module:Class` is a key
                self._report.add(
                    Problem(f"{name!r} is a key without a value; put a space after the colon", where=key.where)
                )
            elif name in own:
                self._report.add(Problem(f"is set at {own[name].where} too; remove one of them", name, key.where))
            else:
                own[name] = value
        return inherited | own
