"""Which files of a folder are its tables."""

import re
from pathlib import Path

import harness
from harness_plugins.video.data.columns import CAPTION_NAMES, PATH_NAMES, Columns, matching
from harness_plugins.video.data.table import TABLE_SUFFIXES, read_table
from harness_plugins.video.data.text import TextReader, mistake
from harness_plugins.video.data.tree import Tree, stem

TABLE_NAMES = frozenset({"videos2caption.json", "videos.txt", "video.txt", *(f"metadata{s}" for s in TABLE_SUFFIXES)})
BETWEEN_NAMES = re.compile(r"""[\r\n\t,;|"'/\\]""")
NOT_ASCII = re.compile(r"\\u[0-9a-f]{4}|[^\x01-\x7f]")


def find_tables(tree: Tree, encoding: str | None, columns: Columns) -> list[str]:
    """The tables with a usual name, or else those at the top that have captions."""
    candidates = [file for file in tree.files if file.lower().endswith((".txt", *TABLE_SUFFIXES))]
    stems = set(map(stem, tree.videos))
    tables = []
    for file in candidates:
        *_, folder, name = f"{tree.root.name}/{file}".lower().split("/")
        if name == f"{folder}.csv" or (name in TABLE_NAMES and not (name.endswith(".txt") and stem(file) in stems)):
            tables.append(file)
    if not tables:
        others = [file for file in candidates if "/" not in file and not _belongs_to_one_video(file, stems)]
        tables = [file for file in others if _counts(tree, file, encoding, columns)]
    if not tables and any(columns):
        setting = "caption_column" if columns.caption else "path_column"
        raise mistake(tree.root, None, "has no table at its top; name one in `data.table`, or unset this", setting)
    return list(dict.fromkeys(map(tree.original, tables)))


def _belongs_to_one_video(file: str, stems: set[str]) -> bool:
    """Whether `file` is a video's sidecar, such as `a.txt`, `a.json`, `a.mp4.json` or `a.info.json`."""
    name = file.lower()
    return name.endswith(".txt") or stem(file) in stems or (name.endswith(".json") and stem(stem(file)) in stems)


def _counts(tree: Tree, file: str, encoding: str | None, columns: Columns) -> bool:
    """Whether `file`, which has no usual name, is a table of captions. Raises if it is a broken one."""
    try:
        rows = read_table(tree.root / file, TextReader(encoding), columns)
    except harness.PipelineError as error:
        if any(columns) or _names_videos(tree.root / file, tree):
            (problem,) = error.problems
            remedy = "If it is not the table of captions, move it, or set `data.table`"
            raise harness.PipelineError(f"{problem.message}. {remedy}", problem.key) from None
        return False
    return any(columns) or rows[0].caption != ""


def _names_videos(path: Path, tree: Tree) -> bool:
    """Whether a file that cannot be read as a table lists videos of `tree`. One that cannot be opened may."""
    try:
        cells = set(_pieces(path.read_bytes().decode("latin-1"))) - {""}
    except OSError:
        return True
    names = {_pieces(video)[-1] for video in tree.videos}
    # A name without its extension, such as `1`, says little by itself.
    return bool(cells & names or (cells & set(map(stem, names)) and matching(cells, PATH_NAMES + CAPTION_NAMES)))


def _pieces(text: str) -> list[str]:
    """Cells and parts of paths, in ASCII alone, which reads alike whatever the encoding is."""
    return [piece.strip() for piece in BETWEEN_NAMES.split(NOT_ASCII.sub("", text).lower())]
