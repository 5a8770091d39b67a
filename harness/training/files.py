"""Reading records, and writing and renaming files so that a kill at any moment loses nothing."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def flush(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


def write_text(path: Path, text: str) -> None:
    """Write atomically, so that a kill leaves either the old file or the new one."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    flush([partial])
    partial.replace(path)


def read_json(path: Path) -> dict[str, Any] | None:
    """The mapping in a file, or `None` if the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return content if isinstance(content, dict) else None


def free_name(path: Path, reason: str = "old") -> Path:
    """The first name like `train.old-1` that nothing has, not even a broken link."""
    number = 1
    while os.path.lexists(target := path.with_name(f"{path.name}.{reason}-{number}")):
        number += 1
    return target


def set_aside(path: Path, reason: str = "old") -> Path:
    """Rename `path` to its first free name."""
    return path.rename(free_name(path, reason))
