"""A table of videos and captions, whichever way it is stored."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from harness_plugins.video.data.columns import Columns, matching
from harness_plugins.video.data.csv_table import csv_records
from harness_plugins.video.data.json_table import json_records
from harness_plugins.video.data.text import Location, TextReader, mistake
from harness_plugins.video.data.tree import is_video

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")
PROMPT_FILES = ("prompt.txt", "prompts.txt")


class Row(NamedTuple):
    """One video of a table, with its path as the table writes it."""

    line: Location
    path: str
    caption: str | None
    """`None` where the cell is empty; empty in a table that lists nothing but paths."""


def read_table(path: Path, reader: TextReader, columns: Columns, *, captions: bool = True) -> list[Row]:
    """The rows of a table in any of the formats. Without `captions`, it need only list paths."""
    text = reader.read(path)
    if path.suffix.lower() == ".txt" and path.stem.lower() in ("video", "videos"):
        rows = _paired_lines(path, text, reader, captions)
    elif path.suffix.lower() in (".json", ".jsonl"):
        rows = _rows(path, *json_records(path, text, columns), columns, captions)
    else:
        rows = _rows(path, *csv_records(path, text, columns), columns, captions)
    if not rows:
        raise mistake(path, None, "lists no videos; add rows, or remove the file")
    return rows


def _rows(
    path: Path,
    headers: Sequence[str],
    records: Sequence[tuple[Location, Sequence[object]]],
    columns: Columns,
    captions: bool,
) -> list[Row]:
    if not records:
        return []

    def column(place: int) -> list[str]:
        return [cell_text(path, line, cells[place]) if place < len(cells) else "" for line, cells in records]

    places = matching(headers, columns.path_names)
    for line, cells in records:
        if any(isinstance(cell, list) and cell[1:] for place in places for cell in cells[place : place + 1]):
            raise mistake(path, line, "has several paths in one record; write one object a video")
    paths = [(headers[place], column(place)) for place in places]
    paths = [(header, cells) for header, cells in paths if any(map(is_video, cells))] or paths
    files = _only(path, headers, paths, columns.path_names, "path_column")
    if not captions or (len(places) == sum(map(bool, headers)) == 1 and not columns.caption):
        return [Row(line, file, "") for (line, _), file in zip(records, files, strict=True)]
    found = [(headers[place], column(place)) for place in matching(headers, columns.caption_names)]
    texts = _only(path, headers, found, columns.caption_names, "caption_column")
    return [Row(line, file, text or None) for (line, _), file, text in zip(records, files, texts, strict=True)]


def _only(
    path: Path, headers: Sequence[str], found: Sequence[tuple[str, list[str]]], names: Sequence[str], setting: str
) -> list[str]:
    """The cells of the one column among `found`. Columns that agree wherever both are filled count as one."""
    if not found:
        have, wanted = ", ".join(repr(header) for header in headers[:20] if header), " or ".join(map(repr, names))
        remedy = f"set `data.{setting}` to the one to use"
        if setting == "caption_column":
            remedy += ", or `data.captions: false` to train without captions"
        raise mistake(path, None, f"has the columns {have}, but no {wanted}; {remedy}", setting)
    if len(found) == 1:
        return found[0][1]
    filled = [set(cells) - {""} for cells in zip(*(cells for _, cells in found), strict=True)]
    if any(len(values) > 1 for values in filled):
        both = " and ".join(repr(header) for header, _ in found)
        raise mistake(path, None, f"has the columns {both}, which differ; set `data.{setting}`, or remove one", setting)
    return [max(values, default="") for values in filled]


def cell_text(path: Path, line: Location, value: object) -> str:
    if isinstance(value, list):  # FastVideo keeps alternative captions in a list
        value = value[0] if value else None
    if value is None:
        return ""
    if not isinstance(value, str):
        raise mistake(path, line, f"has {str(value)[:40]} where a path or a caption belongs; write text there")
    if not value.isascii() and any("\ud800" <= character <= "\udfff" for character in value):
        raise mistake(path, line, f"has half of a \\u escape pair in {value[:40]!r}; complete it or remove it")
    return value.strip()


def _paired_lines(path: Path, text: str, reader: TextReader, captions: bool) -> list[Row]:
    """Read finetrainers' layout, in which line n of `prompt.txt` is the caption for line n of `videos.txt`."""
    videos = [(line, video.strip()) for line, video in enumerate(text.rstrip().split("\n"), 1)]
    beside = sorted(other for other in path.parent.iterdir() if other.name.lower() in PROMPT_FILES)
    if not beside or not captions:
        return [Row(line, video, "") for line, video in videos if video]
    prompt_text, *others = (reader.read(other).rstrip() for other in beside)
    if any(other != prompt_text for other in others):
        raise mistake(beside[0], None, f"differs from {beside[1].name}; remove one of them")
    prompts = [prompt.strip() for prompt in prompt_text.split("\n")]
    if len(videos) != len(prompts):
        remedy = "give each video the same line in both files"
        for (line, video), prompt in zip(videos, prompts, strict=False):
            if bool(video) != bool(prompt):
                blank, other = (beside[0], path) if video else (path, beside[0])
                raise mistake(
                    blank, line, f"is blank, unlike that line of {other.name}, and the two differ in length; {remedy}"
                )
        counts = f"{sum(bool(video) for _, video in videos)} videos, but {beside[0].name} has {sum(map(bool, prompts))}"
        raise mistake(path, None, f"lists {counts} captions; {remedy}")
    return [
        Row(line, video, text or None) for (line, video), text in zip(videos, prompts, strict=True) if video or text
    ]
