"""Sections that name a class, in Hydra's spelling (`_target_`) or in LightningCLI's (`class_path`, `init_args`)."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from harness.errors import UnknownKey, suggest
from harness.pipeline.document.nodes import KeyPath, Map, Node, Seq, is_null, join

CLASS_KEYS = ("_target_", "class_path")
ARGUMENT_KEYS = ("init_args", "dict_kwargs")


def names_class(node: Node | None) -> bool:
    return isinstance(node, Map) and any(key in node.entries for key in CLASS_KEYS)


def flattened(section: Map) -> dict[str, Node]:
    """The entries of a section in Hydra's spelling."""
    if "_target_" in section.entries:
        return dict(section.entries)
    entries: dict[str, Node] = {}
    for key, node in section.entries.items():
        if key in ARGUMENT_KEYS and isinstance(node, Map):
            entries |= node.entries
        elif key not in ARGUMENT_KEYS or not is_null(node):
            entries["_target_" if key == "class_path" else key] = node
    return entries


def respelled(section: Map, entries: Mapping[str, Node]) -> Map:
    """`section` with other `entries`, which are in Hydra's spelling, in the spelling that it had."""
    if "class_path" not in section.entries:
        return replace(section, entries=entries, typed=None)
    arguments = Map({key: node for key, node in entries.items() if key != "_target_"}, where=section.where)
    return replace(section, entries={"class_path": entries["_target_"], "init_args": arguments}, typed=None)


def child(node: Node, name: str) -> Node | None:
    """The part of `node` that `name` stands for in a dotted key, in either spelling."""
    if isinstance(node, Seq):
        return node.items[int(name)] if is_index(name, node) else None
    if not isinstance(node, Map):
        return None
    if name in node.entries or not names_class(node):
        return node.entries.get(name)
    return node if name in ARGUMENT_KEYS else flattened(node).get("_target_" if name in CLASS_KEYS else name)


def is_index(name: str, node: Seq) -> bool:
    return name.isdecimal() and len(name) < 10 and int(name) < len(node.items)


def descend(node: Node | None, path: KeyPath) -> Node | None:
    for name in path:
        node = node and child(node, name)
    return node


def by_key(node: Node, key: str = "") -> Iterator[tuple[str, Node]]:
    """Every node with its dotted key in Hydra's spelling."""
    yield key, node
    for name, part in flattened(node).items() if isinstance(node, Map) and names_class(node) else node.children():
        yield from by_key(part, join(key, name))


def unknown_key(name: str, node: Node, known: Collection[str], key: str) -> UnknownKey:
    if name.partition(".")[0] in known:
        remedy = "in a file, nest the parts of a dotted key"
    elif "\xa0" in name:
        remedy = "replace the no-break space with an ordinary one"
    elif name.partition(":")[0] in known:
        remedy = "put a space after the colon"
    else:
        remedy = suggest(name, known)
    shown = name if name.isprintable() else ascii(name)
    return UnknownKey(f"unknown key; {remedy}", join(key, shown), node.where, name)
