"""Reading files that a live run may be writing, and that a crash or a copy may have left in any state."""

import json
import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_TAIL = 2**16
_KEY = re.compile(rb'"[^"\n]*":')


def content(path: Path, last: int | None = None) -> bytes:
    """A file's bytes, or only its `last` ones. One that cannot be read has none."""
    try:
        with path.open("rb") as file:
            if last:
                file.seek(max(file.seek(0, os.SEEK_END) - last, 0))
            return file.read()
    except OSError:
        return b""


def mapping(text: bytes) -> dict[str, Any]:
    """The JSON object in `text`, or an empty one."""
    try:
        found = _DECODER.decode(text.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _finite(text: str) -> float | None:
    return float(text) if math.isfinite(float(text)) else None


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def field(record: dict[str, Any], key: str, kind: type[T]) -> T | None:
    """The value at `key`, if it is of the kind that belongs there."""
    value = record.get(key)
    if kind is float and type(value) is int:
        with suppress(OverflowError):
            value = float(value)
    return value if type(value) is kind else None


def folders_in(folder: Path) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entry.name for entry in entries if _is_folder(entry))
    except OSError:
        return []


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link in a circle, or into a folder that is closed to us
        return False


def last_row(path: Path) -> dict[str, Any]:
    """The last whole line of a file of JSON lines."""
    *lines, _unfinished = content(path, _TAIL // 8).split(b"\n")
    return next(filter(None, map(mapping, reversed(lines))), {})


def last_values(path: Path) -> dict[str, Any]:
    """The latest value of each key near the end of a file of JSON lines.

    Only the last line that has a key is parsed, since parsing them all would take most of the command's time.
    """
    text = content(path, _TAIL)
    text = text[: text.rfind(b"\n") + 1]
    rows: dict[int, dict[str, Any]] = {}
    for key in set(_KEY.findall(text)):
        end = len(text)
        while (position := text.rfind(key, 0, end)) >= 0:
            start = text.rfind(b"\n", 0, position) + 1
            if start not in rows:
                rows[start] = mapping(text[start : text.index(b"\n", position)])
            if rows[start]:
                break
            end = start  # this line is damaged, so the one before it counts
    return {key: value for start in sorted(rows) for key, value in rows[start].items()}
