"""The user's modules that this process has imported, each with a digest of its file."""

import hashlib
import importlib.util
import sys
from collections.abc import Collection
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, all_suffixes
from pathlib import Path
from types import ModuleType

from harness.distributed.guard.stacks import is_bundled, is_users


@dataclass(frozen=True)
class Module:
    file: str
    sha256: str

    @classmethod
    def read(cls, file: str) -> "Module | None":
        try:
            return cls(file, hashlib.sha256(Path(file).read_bytes()).hexdigest())
        except OSError:
            return None


_seen: dict[tuple[str, str], tuple[object, Module | None]] = {}
"""By name and file: what identifies one import, and the digest then. A file that is edited later is not what runs."""


def imported(packages: Collection[str] = ()) -> dict[str, Module]:
    """The user's imported modules by name. Installed packages count as libraries, unless they are among `packages`."""
    found = {}
    for name, module in sys.modules.copy().items():
        # Asking a lazy module for an attribute in the usual way would import it.
        attributes = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        file = attributes.get("__file__")
        if not isinstance(file, str) or not _is_users(file, may_be_installed=name.partition(".")[0] in packages):
            continue
        this_import = attributes.get("__spec__") or module  # a reload keeps the module, and gives it a new spec
        if (name, file) not in _seen or _seen[name, file][0] is not this_import:
            _seen[name, file] = this_import, Module.read(file)
        if source := _seen[name, file][1]:
            found["__main__" if name == "__mp_main__" else name] = source  # the script's name in a spawned process
    return found


def on_disk(name: str, last_file: str) -> Module | None:
    """What importing `name` would read, as in `setup` or in a step. The project may have moved since `last_file`."""
    spec = None if name == "__main__" else _find(name)
    return Module.read(spec.origin if spec and spec.origin else last_file)


def _find(name: str) -> ModuleSpec | None:
    """As `importlib.util.find_spec`, but without running the packages above the module."""
    first, *rest = name.split(".")
    try:
        spec = importlib.util.find_spec(first)
    except ValueError:  # it was put into `sys.modules` by hand
        return None
    for part in rest:
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations or ())) if spec else None
    return spec


def _is_users(file: str, *, may_be_installed: bool) -> bool:
    if "-packages/" in file and not may_be_installed:
        return False
    # A console script, such as `harness` itself, has no suffix.
    return file.startswith("/") and file.endswith(tuple(all_suffixes())) and is_users(file) and not is_bundled(file)
