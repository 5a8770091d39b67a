"""`weights_from`, and the other paths that are fixed to the working directory of the first run."""

import hashlib
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path, PurePath
from urllib.parse import urlsplit

from harness.errors import ProblemList, suggest
from harness.pipeline.document.nodes import (
    MISSING,
    Map,
    Node,
    Scalar,
    describe,
    is_null,
    is_unset,
    join,
    require_value,
    text_of,
)
from harness.pipeline.document.scalars import is_url
from harness.pipeline.document.sources import absolute
from harness.pipeline.stages import Weights

DOWNLOADS = ".downloads"
"""Where in the run folder the weights from a URL are kept."""


def anchored(node: Node) -> Node:
    """A path made absolute. Anything else is left for the checks to refuse."""
    if not isinstance(node, Scalar) or not isinstance(node.value, str | PurePath) or not (text := str(node.value)):
        return replace(node, typed=None)
    if is_null(node) or text == MISSING or "\0" in text or "://" in text or is_url(text):
        return node
    pieces = node.pieces
    if pieces and not text.startswith(("/", "~")):
        pieces = (f"{Path.cwd()}/", *pieces)
    return replace(node, value=str(absolute(text)), pieces=pieces)


def with_anchored_start(section: Map, stages: Collection[str]) -> Map:
    """A stage, or the top level, with the paths in `ckpt_path` and `weights_from` made absolute."""
    if (node := section.entries.get("ckpt_path")) and not is_null(node):
        section = section.updated({"ckpt_path": anchored(node)})
    if node := section.entries.get("weights_from"):
        section = section.updated({"weights_from": _anchored_weights(node, stages)})
    return section


def _anchored_weights(node: Node, stages: Collection[str]) -> Node:
    """`weights_from` with its paths made absolute. A bare word is a path only if it exists and is not a stage."""
    if isinstance(node, Map):
        return replace(node, entries={name: _anchored_weights(part, stages) for name, part in node.entries.items()})
    source, _ = _split(text_of(node) or "")
    if is_null(node) or source in stages or (re.fullmatch(r"[\w-]+", source) and not os.path.exists(source)):  # noqa: PTH110
        return node
    if not isinstance(node, Scalar) or not source or node.pieces:
        return anchored(node)
    return replace(node, value=f"{text_of(anchored(replace(node, value=source)))}{str(node.value)[len(source) :]}")


def weights(node: Node | None, earlier: Collection[str], stages: Collection[str]) -> tuple[Weights, ...]:
    """The sources in an anchored `weights_from`."""
    report = ProblemList()
    found = [report.attempt(_source, part, submodule, earlier, stages) for submodule, part in _by_submodule(node, "")]
    report.raise_any()
    return tuple(filter(None, found))


def _by_submodule(node: Node | None, submodule: str) -> Iterator[tuple[str, Node]]:
    if isinstance(node, Map):
        for name, part in node.entries.items():
            yield from _by_submodule(part, join(submodule, name))
    elif node and not is_unset(node):
        yield submodule, node


def _split(text: str) -> tuple[str, str]:
    """Split `source:pick` in two. A name such as `12:30` or `a:b.ckpt` has no pick, which then is `last`."""
    match = re.fullmatch(r"(.+):([A-Za-z_]\w*)", text)
    return (match[1], match[2]) if match else (text, "last")


def _source(node: Node, submodule: str, earlier: Collection[str], stages: Collection[str]) -> Weights:
    key = f"weights_from.{submodule}".rstrip(".")
    require_value(node, key)
    source, pick = _split(text_of(node) or "")
    if source in earlier:
        return Weights(submodule, str(source), pick)
    if source.startswith("/"):
        return Weights(submodule, Path(source), pick)
    if source in stages:
        raise node.error(f"the stage {source!r} has not run by then; name an earlier stage, or reorder them", key)
    if re.match(r"[A-Za-z][\w+.-]+://.", source):
        return _download(node, submodule, source.rstrip("/"), pick, key)
    if not source or "://" in source or is_url(source):
        raise node.error(f"expected an earlier stage, a path or a URL, not {describe(node)}", key)
    remedy = suggest(source, earlier) if earlier else "give the path of a run folder or a checkpoint"
    raise node.error(f"{describe(node)} is neither an earlier stage nor a file; {remedy}", key)


def _download(node: Node, submodule: str, url: str, pick: str, key: str) -> Weights:
    parts = urlsplit(url)
    if parts.password or parts.query:
        message = "a password or a query in a URL would be recorded with the run; put credentials in the environment"
        raise node.error(message, key)
    name = f"{hashlib.sha256(url.encode()).hexdigest()[:12]}-{url.rpartition('/')[2][-100:]}"
    return Weights(submodule, f"{DOWNLOADS}/{name}", pick, url)
