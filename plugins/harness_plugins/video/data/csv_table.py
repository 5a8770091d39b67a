"""CSV as spreadsheets save it and people type it."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from harness_plugins.video.data.columns import Columns, matching
from harness_plugins.video.data.text import mistake

DELIMITERS = ",;\t|"
HEADER_WITHIN = 50
"""The header is looked for in this many lines, since titles and notes may come before it."""


def csv_records(path: Path, text: str, columns: Columns) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header, and each row below it with the line on which it starts."""
    lines = io.StringIO(text).readlines()
    start, delimiter, headers = _find_header(path, lines, columns)
    while not headers[-1]:
        headers.pop()
    records = []
    for line, cells in _parse(path, lines, start + 1, delimiter):
        if any(cells[len(headers) :]):
            counts = f"has {len(cells)} cells, but the header has {len(headers)}"
            raise mistake(path, line, f"{counts}; put double quotes around text that contains {delimiter!r}")
        if any(cells) and cells[: len(headers)] != headers:  # tables that were joined repeat their header
            records.append((line, cells))
    return headers, records


def _find_header(path: Path, lines: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """The first line, and the delimiter, that give the columns that are wanted, or else the most columns."""
    best, best_score = None, (False, False, 0)
    for index, line in enumerate(lines[:HEADER_WITHIN]):
        for delimiter in DELIMITERS:
            cells = [cell.strip() for cell in next(csv.reader([line[:10_000]], delimiter=delimiter), [])]
            paths, captions = matching(cells, columns.path_names), matching(cells, columns.caption_names)
            if paths and captions:
                return index, delimiter, cells
            score = (bool(paths), bool(captions), sum(map(bool, cells)))
            if score > best_score:
                best, best_score = (index, delimiter, cells), score
    if best is None:
        raise mistake(path, None, "lists no videos; add rows, or remove the file")
    if not best_score[0]:
        have, wanted = ", ".join(repr(cell[:40]) for cell in best[2][:20]), " or ".join(map(repr, columns.path_names))
        remedy = "set `data.path_column`, or add a header such as 'file_name,caption'"
        raise mistake(path, best[0] + 1, f"has {have}, but no column {wanted}; {remedy}", "path_column")
    return best


def _parse(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Rows from `lines[start]` on. Strict about quotes, since one that is left open swallows the rows below it."""
    cell = rf' *"(?:[^"]|"")*+" *|(?! *")[^{re.escape(delimiter)}\n]*'
    well_formed = re.compile(rf"(?:{cell})(?:{re.escape(delimiter)}(?:{cell}))*+\n?")
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    first = start
    try:
        for cells in reader:
            source = "".join(lines[first : start + reader.line_num])
            if '"' in source and not well_formed.fullmatch(source):
                break
            yield first + 1, [cell.strip() for cell in cells]
            first = start + reader.line_num
        else:
            return
    except csv.Error:
        # In a long table, an open quote makes a cell that exceeds the reader's limit of 131,072 characters.
        pass
    raise mistake(path, first + 1, 'has a quote that does not end with its cell; close it, and write "" for a " inside')
