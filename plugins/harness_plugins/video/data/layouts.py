"""Recognises how a folder pairs its videos with captions."""

import posixpath
from collections.abc import Iterable, Sequence
from pathlib import Path

from harness_plugins.video.data.columns import Columns
from harness_plugins.video.data.discovery import find_tables
from harness_plugins.video.data.locate import Locator
from harness_plugins.video.data.samples import Listed
from harness_plugins.video.data.shots import shot_caption, shot_folders
from harness_plugins.video.data.table import read_table
from harness_plugins.video.data.text import TextReader, mistake
from harness_plugins.video.data.tree import Tree, natural, stem

ALONE = "videos alone"


class Listing:
    """The samples of a folder, in an order that depends on their paths alone.

    A caption comes from a table if one has it, and else from the text file beside it.
    """

    def __init__(self, tree: Tree, reader: TextReader, columns: Columns, table: Path | None, captions: bool) -> None:
        self._tree, self._reader, self._columns, self._captions = tree, reader, columns, captions
        self.layout = ALONE
        """Where the captions come from, in words."""
        self.locator = Locator(tree, from_root=table is not None)
        if table is not None:
            samples = self._from_tables([posixpath.normpath(table.expanduser()).removeprefix(f"{tree.root}/")])
        elif folders := shot_folders(tree):
            self.layout = "shots in video/ with captions from caption/"
            samples = [Listed(name, files, tuple(map(self._shot_caption, files))) for name, files in folders.items()]
        else:
            samples = self._from_tables(find_tables(tree, reader.encoding, columns) if captions else [])
            listed = {sample.source for sample in samples}
            unlisted = [video for video in tree.videos if video not in listed and tree.original(video) == video]
            samples += [self._with_sidecar(Listed(video, (video,), (None,))) for video in unlisted]
        self.captioned = captions and any(any(sample.captions) for sample in samples)
        if not captions or (not self.captioned and self.layout == ALONE):
            samples = [sample._replace(captions=("",) * len(sample.files)) for sample in samples]
        self.samples = sorted(samples, key=lambda sample: natural(sample.source))

    def unused(self) -> list[str]:
        """The files that are neither part of a sample nor were read for its captions."""
        tree = self._tree
        read = (file.removeprefix(f"{tree.root}/") for file in self._reader.files)
        used = {*map(tree.original, read), *(file for sample in self.samples for file in sample.files)}
        return [file for file in tree.files if file not in used and tree.original(file) == file]

    def _from_tables(self, tables: Sequence[str]) -> list[Listed]:
        """The rows of all `tables`. Two of them may list one video only if they agree on its caption."""
        nameless: list[Listed] = []
        earlier: dict[str, list[Listed]] = {}
        for table in tables:
            path = self._tree.root / table
            current: dict[str, list[Listed]] = {}
            entries = read_table(path, self._reader, self._columns, captions=self._captions)
            files = self.locator.locate(table, (entry.path for entry in entries if entry.path))
            for line, written, caption in entries:
                where = f"{table}:{line}" if line else table
                if written:
                    file = files[written]
                    current.setdefault(file, []).append(Listed(file, (file,), (caption,), where))
                else:
                    nameless.append(Listed("", (), (), where))
            for file, rows in current.items():
                known = earlier.get(file)
                if known is None or _captions(known) == {""}:
                    earlier[file] = rows
                elif _captions(rows) not in ({""}, _captions(known)):
                    message = f"gives {file} another caption than {known[0].where} does; set `data.table` to one table"
                    raise mistake(f"{self._tree.root}/{rows[0].where}", None, message, "table")
        samples = [sample for rows in earlier.values() for sample in rows]
        if any(sample.captions != ("",) for sample in samples):
            self.layout = f"captions from {tables[0]}" + (f" and {len(tables) - 1} more tables" if tables[1:] else "")
        return [self._with_sidecar(sample) if sample.captions == ("",) else sample for sample in samples] + nameless

    def _with_sidecar(self, sample: Listed) -> Listed:
        text = self._sidecar(sample.source) if self._captions else None
        if text is None:
            return sample._replace(captions=(None,))
        if self.layout == ALONE:
            self.layout = "captions from text files beside the videos"
        return sample._replace(captions=(self._text(text) or None,))

    def _sidecar(self, video: str) -> str | None:
        tree = self._tree
        own, shared = tree.find(f"{video}.txt"), tree.find(f"{stem(video)}.txt")
        if own and shared and self._text(own) != self._text(shared):
            namesakes = filter(None, (tree.find(stem(video) + suffix) for suffix in tree.suffixes))
            if all(tree.find(f"{namesake}.txt") for namesake in namesakes):
                raise mistake(tree.root / own, 1, f"gives {video} another caption than {shared} does; remove one")
        return own or shared

    def _text(self, file: str) -> str:
        return self._reader.read(self._tree.root / file).strip()

    def _shot_caption(self, video: str) -> str | None:
        return shot_caption(self._tree, video, self._reader, self._columns) if self._captions else None


def _captions(rows: Iterable[Listed]) -> set[str | None]:
    return {row.captions[0] for row in rows}
