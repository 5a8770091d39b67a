"""Tables in JSON and JSON Lines."""

import json
import re
from pathlib import Path
from typing import Any

from harness_plugins.video.data.columns import Columns, matching
from harness_plugins.video.data.text import Location, mistake
from harness_plugins.video.data.tree import is_video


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
    """The elements of the array that `text` is, its only value, or its value on each line, each with its location.

    The content decides between JSON and JSON Lines, since other trainers use both extensions for both.
    """
    document = text.strip()
    if not document:
        return []
    first_line = text.count("\n", 0, text.index(document[0])) + 1
    # People who edit an array leave a comma after its last record, and that can mean only one thing.
    document = re.sub(r",(\s*\])\Z", r"\1", document)
    try:
        value = _loads(path, document, first_line)
    except json.JSONDecodeError as error:
        first_value = document[: error.pos].rstrip()
        if error.msg == "Extra data" and "\n" not in first_value and not first_value.startswith("["):
            return _json_lines(path, text)
        raise mistake(path, first_line + error.lineno - 1, _syntax_message(error)) from None
    return _numbered(value) if isinstance(value, list) else [(first_line, value)]


def _json_lines(path: Path, text: str) -> list[tuple[Location, Any]]:
    values: list[tuple[Location, Any]] = []
    # `splitlines` would also split at characters such as U+2028, which a caption may contain.
    for number, line in enumerate(text.split("\n"), start=1):
        # Lines that were cut out of an array still end with their commas.
        document = line.strip().strip(",")
        if not document:
            continue
        try:
            values.append((number, _loads(path, document, number)))
        except json.JSONDecodeError as error:
            raise mistake(path, number, _syntax_message(error)) from None
    return values


def _loads(path: Path, document: str, first_line: int) -> Any:
    """`json.loads`, which here keeps numbers as they were typed and reads NaN, pandas' empty cell, as `None`."""
    try:
        return json.loads(
            document,
            object_pairs_hook=_unique_keys,
            parse_int=str,
            parse_float=str,
            parse_constant=lambda _: None,
            strict=False,
        )
    except _RepeatedKey as error:
        message = str(error)
    except RecursionError:
        message = "is nested too deeply to be a table; write one flat object a video"
    # The parser gives no position for these two, so the line is known only if there is just one.
    raise mistake(path, None if "\n" in document else first_line, message)


def _numbered(records: list[Any]) -> list[tuple[Location, Any]]:
    return [(f"record {number}", record) for number, record in enumerate(records, start=1)]


def _syntax_message(error: json.JSONDecodeError) -> str:
    return f"is not JSON at column {error.colno}{_advice(error)}"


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
    if error.msg == "Extra data":
        return "; it goes on after its first value, so write one array, or one whole object on each line"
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
