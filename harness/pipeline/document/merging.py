"""One tree laid over another: a file over those it extends, an override over the file, a stage over the top level."""

from collections.abc import Mapping
from dataclasses import replace

from harness.errors import PipelineError
from harness.pipeline.document.nodes import Map, Node, Scalar, Seq, is_blank, text_of
from harness.pipeline.document.sections import flattened, is_index, names_class, respelled
from harness.pipeline.imports import import_object

# A heading whose lines are all commented out must not wipe what it was meant to add to.
_HEADINGS = ("plugins", "model", "data", "trainer", "checkpoint", "guard", "stages", "init_args")


def merge(base: Node | None, over: Node) -> Node:
    """Lay `over` over `base`. Mappings merge key by key unless they name different classes; all else replaces."""
    if not isinstance(over, Map):
        return over
    if isinstance(base, Map):
        return merge_maps(base, over)
    if isinstance(base, Seq) and over.entries and all(key.isdecimal() for key in over.entries):
        return _merge_items(base, over)
    if isinstance(base, Scalar) and (text_of(base) or "").startswith("${") and over.typed is None:
        return replace(base, patches=(*base.patches, over))
    return over


def merge_maps(base: Map, over: Map) -> Map:
    if not names_class(base) and not names_class(over):
        return replace(base, entries=_merge_entries(base.entries, over.entries), typed=None)
    old, new = flattened(base), flattened(over)
    if "_target_" in old and "_target_" in new and not _same_class(old["_target_"], new["_target_"]):
        return over
    return respelled(base if names_class(base) else over, _merge_entries(old, new))


def merge_files(base: Map, over: Map) -> Map:
    """As `merge_maps`, but put each new stage before the next inherited one that its file lists, or last."""
    merged = merge_maps(base, over)
    old, new, stages = (each.entries.get("stages") for each in (base, over, merged))
    if not (isinstance(old, Map) and isinstance(new, Map) and isinstance(stages, Map)):
        return merged
    order, at = list(old.entries), len(old.entries)
    for name in reversed(list(new.entries)):
        if name in old.entries:
            at = order.index(name)
        else:
            order.insert(at, name)
    return merged.updated({"stages": replace(stages, entries={name: stages.entries[name] for name in order})})


def _merge_entries(base: Mapping[str, Node], over: Mapping[str, Node]) -> dict[str, Node]:
    entries = dict(base)
    for key, node in over.items():
        if not (key in _HEADINGS and is_blank(node) and isinstance(base.get(key), Map)):
            entries[key] = merge(base.get(key), node)
    return entries


def _merge_items(base: Seq, over: Map) -> Seq:
    items = list(base.items)
    for index, node in over.entries.items():
        if not is_index(index, base):
            raise node.error(f"the list has {len(items)} items, counted from 0; to add one, give the whole list", None)
        items[int(index)] = merge(items[int(index)], node)
    return replace(base, items=tuple(items), typed=None)


def _same_class(*nodes: Node) -> bool:
    first, second = (node.value if isinstance(node, Scalar) else node for node in nodes)
    if first == second:
        return True
    # Only namesakes are imported: a class that is being replaced need not be installed.
    names = [value if isinstance(value, str) else getattr(value, "__name__", "") for value in (first, second)]
    if len({name.replace(":", ".").rpartition(".")[2] for name in names}) > 1:
        return False
    if any(isinstance(value, str) and value.isidentifier() for value in (first, second)):
        return True
    try:
        first, second = (import_object(value) if isinstance(value, str) else value for value in (first, second))
    except PipelineError:
        return False
    return first == second
