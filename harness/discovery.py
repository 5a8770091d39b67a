"""Finding the plugins that are installed or named by an import path."""

import inspect
import pkgutil
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from harness.errors import PipelineError, near_match_hint
from harness.pipeline.imports import DISTRIBUTION
from harness.pipeline.plugins import ENTRY_POINTS, is_import_path


def installed() -> dict[str, list[metadata.EntryPoint]]:
    """The entry points of all installed plugins by name, none of them imported."""
    found: dict[str, list[metadata.EntryPoint]] = {}
    for entry in sorted(metadata.entry_points(group=ENTRY_POINTS), key=lambda entry: (entry.name, entry.value)):
        found.setdefault(entry.name, []).append(entry)
    return found


def find_plugin(name: str) -> type:
    """The class of a plugin, given by its entry point's name or by its import path."""
    known = installed()
    entries = known.get(name, [])
    if len(entries) > 1:
        sides = " and ".join(f"{entry.dist and entry.dist.name} ({entry.value})" for entry in entries)
        raise PipelineError(f"{sides} both offer the plugin {name!r}; list one by its import path, or uninstall one")
    if not entries and not is_import_path(name):
        raise PipelineError(
            f"no plugin {name!r} is installed{near_match_hint(name, known)}; `harness plugins` lists those that are, "
            "and any other can be given by its import path"
        )
    try:
        cls = pkgutil.resolve_name(entries[0].value if entries else name)
    except Exception as error:  # a plugin's import can raise anything
        ours = bool(entries and entries[0].dist and entries[0].dist.name == DISTRIBUTION)
        missing_extra = ours and isinstance(error, ModuleNotFoundError)
        remedy = f"run `pip install '{DISTRIBUTION}[video]'`" if missing_extra else "fix it, or take it off the list"
        raise PipelineError(
            f"the plugin {name!r} does not import ({type(error).__name__}: {error}); {remedy}"
        ) from error
    if not isinstance(cls, type):
        raise PipelineError(f"{name!r} is not a class; name the plugin's class, as in my_module.MyPlugin")
    hooks_of(cls)
    return cls


def hooks_of(cls: type) -> list[str]:
    """The names of the hooks that `cls` implements. Refuses a class that implements none."""
    hooks = [hook for _, hook, _ in marked_methods(cls)]
    if not hooks:
        raise PipelineError(f"{cls.__name__} implements no hook; mark its hook methods with @harness.hookimpl")
    return hooks


def marked_methods(cls: type) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The name, the hook and the options of each method that is marked `@harness.hookimpl`.

    It looks at the class, since reading every attribute of an instance would run its properties.
    """
    for attribute, method in inspect.getmembers(cls, inspect.isroutine):
        if (options := getattr(method, "harness_impl", None)) is not None:
            yield attribute, options.get("specname") or attribute, dict(options)
        elif attribute.startswith("harness_"):  # pluggy would pass over it in silence
            raise PipelineError(f"{cls.__name__}.{attribute} would never be called; mark it with @harness.hookimpl")
