"""A resolved tree back to YAML that reads as the same tree."""

import io
from collections.abc import Collection, Iterator
from datetime import date, timedelta
from enum import Enum
from pathlib import PurePath

from ruamel.yaml import YAML, events
from ruamel.yaml.tag import Tag

from harness.pipeline.arguments.annotations import is_group
from harness.pipeline.document.nodes import MISSING, Map, Node, Scalar, Seq, from_python
from harness.pipeline.document.quoting import escaped, template
from harness.pipeline.document.scalars import NULLS, Plain, as_bool, as_float, as_number
from harness.pipeline.imports import import_path
from harness.pipeline.settings import fields_of


def write(root: Map, taken_as_text: Collection[str]) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.width = 2**30
    yaml.indent(sequence=4, offset=2)
    stream = io.StringIO()
    opening = [events.StreamStartEvent(), events.DocumentStartEvent()]
    closing = [events.DocumentEndEvent(), events.StreamEndEvent()]
    yaml.emit([*opening, *_events(root, taken_as_text, optional=False), *closing], stream)
    return stream.getvalue()


def _events(node: Node, taken_as_text: Collection[str], optional: bool) -> Iterator[events.Event]:
    """The YAML events that spell `node`.

    An object from Python that YAML cannot spell is left out under `trainer`, and written as `???` elsewhere.
    """
    if node.typed is not None and (node.source or node.where) in taken_as_text:
        yield _scalar(escaped(node.typed), plain=False)
    elif isinstance(node, Scalar):
        yield from _scalar_events(node, taken_as_text)
    else:
        parts = [(key, part) for key, part in node.children() if not (optional and _is_opaque(part))]
        short = len(parts) <= 12 and all(isinstance(part, Scalar) and _is_number(part) for _, part in parts)
        if isinstance(node, Seq):
            yield events.SequenceStartEvent(None, None, True, flow_style=short)
        else:
            yield events.MappingStartEvent(None, None, True, flow_style=False)
        for key, part in parts:
            if isinstance(node, Map):
                yield _scalar(key, plain=isinstance(key, Plain))
            yield from _events(part, taken_as_text, optional or key == "trainer")
        yield events.SequenceEndEvent() if isinstance(node, Seq) else events.MappingEndEvent()


def _scalar_events(node: Scalar, taken_as_text: Collection[str]) -> Iterator[events.Event]:
    value = node.value
    if node.pieces:
        yield _scalar(template(node.pieces), plain=False)
    elif isinstance(value, str) and not isinstance(value, Enum):
        yield _scalar(escaped(value), plain=isinstance(value, Plain))
    elif value is None or _is_opaque(node):
        yield _scalar("null" if value is None else MISSING, plain=True)
    else:
        yield from _events(from_python(_spelling(value), node.where), taken_as_text, optional=False)


def _spelling(value: object) -> object:
    """Plain data that converts to `value` again, if there is any."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if hasattr(value, "__qualname__"):
        return import_path(value)
    if is_group(type(value)):
        return fields_of(value)
    return str(value) if isinstance(value, PurePath | date) or import_path(value) == "torch.dtype" else None


def _is_opaque(node: Node) -> bool:
    return isinstance(node, Scalar) and not isinstance(node.value, str | None) and _spelling(node.value) is None


def _is_number(node: Scalar) -> bool:
    return isinstance(node.value, Plain) and as_number(node.value) is not None


def _scalar(text: str, *, plain: bool) -> events.ScalarEvent:
    has_other_meaning = text in (*NULLS, "<<") or as_bool(text) is not None or as_float(text) is not None
    style = '"' if (has_other_meaning and not plain) or not text.isprintable() else None
    return events.ScalarEvent(None, Tag(), (True, True, True), str(text), style=style)
