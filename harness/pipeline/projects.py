"""Making a pipeline's own modules importable, without handing it those of a pipeline that was loaded before."""

import importlib
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})

_added: list[Path] = []
"""The folders that are on `sys.path` only because the last pipeline needed them."""


def enter_project(folders: Sequence[Path]) -> None:
    """Put `folders` first on `sys.path`, and forget the modules that would be found in place of theirs."""
    left = [folder for folder in _added if folder not in folders]
    _added[:] = [folder for folder in folders if folder in _added or str(folder) not in sys.path]
    first = list(map(str, folders))
    replaced = {*first, *map(str, left)}
    sys.path[:] = [*first, *(entry for entry in sys.path if entry not in replaced)]

    for folder in (*folders, *left):
        for name in _modules_in(folder):
            home = _home(name)
            if home is not None and home not in folders and (home in left or _is_shadowed(name, home, folders)):
                _forget(name)
    importlib.invalidate_caches()


def _forget(package: str) -> None:
    for name in list(sys.modules):
        if name.partition(".")[0] == package:
            del sys.modules[name]


def _modules_in(folder: Path) -> list[str]:
    """The names in `folder` under which something has been imported, from there or from elsewhere."""
    return [path.stem for path in folder.glob("*") if path.stem in sys.modules and path.suffix in (".py", "")]


def _home(name: str) -> Path | None:
    """The folder on `sys.path` from which a top-level module or package was imported."""
    module = sys.modules.get(name)
    if file := getattr(module, "__file__", None):
        return Path(file).parents[1 if Path(file).stem == "__init__" else 0]
    # A package without `__init__.py` has no file, and its path follows `sys.path`. Its submodules tell.
    for loaded, submodule in list(sys.modules.items()):
        if loaded.startswith(f"{name}.") and (file := getattr(submodule, "__file__", None)):
            return next((each.parent for each in Path(file).parents if each.name == name), None)
    return None


def _is_shadowed(name: str, home: Path, folders: Sequence[Path]) -> bool:
    """Whether the calling script has imported a namesake of a module in `folders`. Libraries are never replaced."""
    if (
        name in ("__main__", "harness", "harness_plugins")
        or str(home).startswith(_LIBRARIES)
        or "-packages" in home.name
    ):
        return False
    if any(home.resolve() == folder.resolve() for folder in folders):
        return False
    return any((folder / f"{name}.py").is_file() or (folder / name / "__init__.py").is_file() for folder in folders)
