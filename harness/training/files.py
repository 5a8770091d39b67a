"""Writing and renaming files so that a kill at any moment loses nothing."""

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


def set_aside(path: Path, reason: str = "old") -> Path:
    """Rename `path` to the first free name like `train.old-1`."""
    number = 1
    while (target := path.with_name(f"{path.name}.{reason}-{number}")).exists():
        number += 1
    return path.rename(target)
