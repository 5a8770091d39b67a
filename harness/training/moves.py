"""Following the absolute paths that a run has stored, once its folder has been moved, copied or set aside."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.pipeline import Target


@dataclass(frozen=True)
class Move:
    """Where folders were when a path was stored, each with where it is now. Inner ones come first."""

    folders: tuple[tuple[Path, Path], ...] = ()

    @classmethod
    def of(cls, old: str | Path | None, new: Path) -> "Move":
        """The move of one folder, whose old place may not be known."""
        return cls(((Path(old), new),) if old else ())

    def within(self, path: Path) -> Path | None:
        """The new place of what was inside one of the folders, whether it exists or not."""
        for old, new in self.folders:
            if path.is_relative_to(old):
                return new / path.relative_to(old)
        return None

    def beside(self, path: Path) -> Path | None:
        """The new place of a path if it exists there, as after the move of a whole project with its runs."""
        if not self.folders:
            return None
        old, new = self.folders[-1]
        while not path.is_relative_to(old) and old.name == new.name and old.name:
            old, new = old.parent, new.parent
        if not path.is_relative_to(old):
            return None
        moved = new / path.relative_to(old)
        return moved if os.path.exists(moved) else None  # noqa: PTH110 (`Path.exists` raises for a name too long)

    def find(self, path: Path) -> Path:
        """Where to look for an input, which may have come along or have stayed behind."""
        inside = self.within(path)
        if inside is not None and os.path.exists(inside):  # noqa: PTH110
            return inside
        return path if os.path.exists(path) else self.beside(path) or path  # noqa: PTH110


def map_paths(value: Any, function: Callable[[Path], Path | None]) -> Any:
    """`value` with `function` applied to each absolute path in it, be that text or a `Path`. `None` leaves one."""
    if isinstance(value, str | Path) and str(value).startswith("/"):
        mapped = function(Path(value))
        if mapped is None or mapped == Path(value):
            return value
        if isinstance(value, Path):
            return mapped
        return f"{mapped}/" if value.endswith("/") else str(mapped)
    if isinstance(value, Target):
        return replace(
            value, arguments=map_paths(dict(value.arguments), function), args=map_paths(value.args, function)
        )
    if type(value) is dict:
        return {map_paths(key, function): map_paths(item, function) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_paths(item, function) for item in value)
    return value
