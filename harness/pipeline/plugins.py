"""The `plugins` section: which plugins are on, in which order, with which settings."""

from collections.abc import Callable, Mapping
from importlib import metadata

from harness.errors import ProblemList
from harness.pipeline.arguments.conversion import Converter
from harness.pipeline.arguments.signatures import signature
from harness.pipeline.arguments.target import Target
from harness.pipeline.document.nodes import Map, Node, Seq, describe, entries_of, is_null, require_value, switch_of

DEFAULT_PLUGINS = ("mesh", "shard_padding")
ENTRY_POINTS = "harness.plugins"


def active_plugins(
    section: Node | None,
    where: str,
    find_plugin: Callable[[str], type],
    instances: Mapping[str, object],
    converter: Converter,
) -> dict[str, object]:
    if isinstance(section, Seq):
        raise section.error(
            "expected a mapping, not a list; write `name:` for each plugin, without the dash", "plugins"
        )
    listed = {**dict.fromkeys(DEFAULT_PLUGINS, Map(where=where)), **entries_of(section, "plugins")}
    report = ProblemList()
    plugins: dict[str, object] = {}
    for name, node in listed.items():
        if name in instances:
            plugins[str(name)] = instances[name]
        elif switch_of(node) is not False:
            plugins[str(name)] = report.attempt(_plugin, name, node, find_plugin, converter)
        elif not _is_plausible(name):
            report.attempt(_find, name, node, find_plugin)
    report.raise_any()
    return plugins | dict(instances)


def is_import_path(name: str) -> bool:
    return "." in name or ":" in name


def _is_plausible(name: str) -> bool:
    """Whether `name` is a plugin's, without importing it. Turning off a misspelt one would leave the real one on."""
    return name in DEFAULT_PLUGINS or is_import_path(name) or name in metadata.entry_points(group=ENTRY_POINTS).names


def _find(name: str, node: Node, find_plugin: Callable[[str], type]) -> type:
    with node.blamed(f"plugins.{name}"):
        return find_plugin(str(name))


def _plugin(name: str, node: Node, find_plugin: Callable[[str], type], converter: Converter) -> Target:
    key = f"plugins.{name}"
    cls = _find(name, node, find_plugin)
    require_value(node, key)
    if is_null(node) or switch_of(node):
        node = Map(where=node.where)
    if not isinstance(node, Map):
        raise node.error(f"expected a mapping of settings, `true` or `false`, not {describe(node)}", key)
    return Target(cls, converter.arguments(node, signature(cls), key))
