"""Tables in JSON and JSON Lines."""

import json
import re
from pathlib import Path
from typing import Any

from harness_plugins.video.data.columns import Columns, matching
from harness_plugins.video.data.text import Location, mistake
from harness_plugins.video.data.tree import is_video

_START_OF_VALUE = re.compile(r"[^\s,]")
"""Lines that were cut out of an array still end with their commas."""


def json_records(path: Path, text: str, columns: Columns) -> tuple[list[str], list[tuple[Location, list[object]]]]:
    """The keys in use, and each record's location and values.

    Records are an array's objects, one object a line, the only array in an object, `{"a.mp4": "caption"}`,
    or the rows of an object that has an array for each column.
    """
    found = json_values(path, text)
    if len(found) == 1 and isinstance(found[0][1], dict):
        found = _numbered(_unwrap(path, *found[0], columns)) or found
    records = []
    for line, record in found:
        if isinstance(record, str) and is_video(record):
            record = {columns.path_names[0]: record}
        if not isinstance(record, dict):
            example = '{"file_name": "a.mp4", "caption": "..."}'
            raise mistake(path, line, f"has {str(record)[:40]!r} where an object such as {example} belongs")
        records.append((line, record))
    headers = list({key: None for _, record in records for key in record})
    wanted = matching(headers, columns.path_names + columns.caption_names)
    used = [headers[place] for place in wanted]
    headers = used + [header for header in headers if header not in used]
    return headers, [(line, [record.get(header) for header in used]) for line, record in records]


def _unwrap(path: Path, line: Location, outer: dict[str, Any], columns: Columns) -> list[Any]:
    """The records inside a file's only object, or none if that object is itself a record."""
    if outer and all(map(is_video, outer)):
        return [
            {columns.path_names[0]: file, **(value if isinstance(value, dict) else {columns.caption_names[0]: value})}
            for file, value in outer.items()
        ]
    keys = list(outer)
    for key in (keys[place] for place in matching(keys, columns.path_names)):
        files = outer[key]
        if isinstance(files, list):
            for other in (keys[place] for place in matching(keys, columns.path_names + columns.caption_names)):
                if not isinstance(outer[other], list) or len(outer[other]) != len(files):
                    message = f"has {len(files)} paths in {key!r}, but not as many in {other!r}; write one for each"
                    raise mistake(path, line, message)
            full = {
                name: cells for name, cells in outer.items() if isinstance(cells, list) and len(cells) == len(files)
            }
            return [dict(zip(full, row, strict=True)) for row in zip(*full.values(), strict=True)]
    arrays = [value for value in outer.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if matching(outer, columns.path_names):
        return []
    if not arrays and any(map(is_video, outer)):
        stray = next(key for key in outer if not is_video(key))
        raise mistake(path, line, f"has the key {stray[:40]!r} among its videos; remove it, or add its extension")
    return arrays[0] if len(arrays) == 1 else []


def json_values(path: Path, text: str) -> list[tuple[Location, Any]]:
    """The elements of the array that `text` is, or the values that follow one another in it, each with its location.

    The content decides between JSON and JSON Lines, since other trainers use both extensions for both.
    """
    # People who edit an array leave a comma after its last record, and that can mean only one thing.
    text = re.sub(r",(\s*\]\s*)\Z", r"\1", text)
    values: list[tuple[Location, Any]] = []
    line, start, end = 1, 0, 0
    while found := _START_OF_VALUE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        if values and isinstance(values[0][1], list):
            raise mistake(path, line, "goes on after its array has closed; join the arrays into one")
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise mistake(path, error.lineno, f"is not JSON at column {error.colno}{_advice(error)}") from None
        except _RepeatedKey as error:
            raise mistake(path, line, str(error)) from None
        except RecursionError:
            raise mistake(path, line, "is nested too deeply to be a table; write one flat object a video") from None
        values.append((line, value))
    return _numbered(values[0][1]) if values and isinstance(values[0][1], list) else values


def _numbered(records: list[Any]) -> list[tuple[Location, Any]]:
    return [(f"record {number}", record) for number, record in enumerate(records, start=1)]


def _advice(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if rest.startswith("```"):
        return "; remove the Markdown fence"
    if rest.startswith(("//", "/*", "#")):
        return "; remove the comment"
    if rest.startswith("'"):
        return "; write double quotes for single ones"
    if re.match(r",\s*[]}]", rest) or (before.endswith(",") and rest.startswith(("]", "}"))):
        return "; remove the comma before the closing bracket"
    if not rest:
        return "; it ends before its closing bracket, so it may be cut short"
    return f" ({error.msg}); check its quotes, commas and brackets"


class _RepeatedKey(Exception):
    """An object gives one key two values, of which `json` would silently keep the last."""


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise _RepeatedKey(f"has the key {key!r} twice in one object, once with {str(value)[:40]!r}; keep one")
        found[key] = value
    return found


_DECODER = json.JSONDecoder(
    object_pairs_hook=_unique_keys, parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
)
"""Keeps numbers as they were typed, and reads NaN, which is how pandas writes an empty cell, as `None`."""
