"""The files of a folder, without the litter, and the ways in which their names may be written."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from harness_plugins.video.data.text import mistake

VIDEO_SUFFIXES = (
    *(".mp4", ".mov", ".mkv", ".webm", ".avi", ".gif", ".m4v"),
    *(".3gp", ".flv", ".wmv", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg"),
)
UNREAD_SUFFIXES = (".3g2", ".asf", ".divx", ".dv", ".f4v", ".m2v", ".mxf", ".ogv", ".rm", ".rmvb", ".vob", ".y4m")
"""Videos that are pointed out, but not used."""
LITTER = frozenset(
    {"__macosx", "$recycle.bin", "#recycle", "@eadir", "system volume information", "lost+found"}
    | {"thumbs.db", "desktop.ini"}
)


def is_video(path: str) -> bool:
    return path.lower().endswith(VIDEO_SUFFIXES)


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in LITTER


def stem(path: str) -> str:
    """`path`, which has an extension, without it."""
    return path.rpartition(".")[0]


def natural(path: str) -> tuple[list[str], str]:
    """A key that sorts `2.mp4` before `10.mp4`, and is the same on every machine."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), path).split("/"), path


class Tree:
    """The files under `root`, from one walk, in which `Listing` and `Locator` look up videos and captions.

    Paths are strings relative to `root`, since `Path` objects are slow for a folder of 100,000 files.
    """

    def __init__(self, root: Path, suffixes: tuple[str, ...] = VIDEO_SUFFIXES) -> None:
        if not root.exists():
            raise mistake(root, None, "does not exist; name a folder of videos")
        if not root.is_dir():
            raise mistake(root, None, "is a file; name the folder of videos here, and a table in `data.table`")
        self.root, self.suffixes = root, suffixes
        folders = list(_walk(str(root), "", frozenset()))
        self.files = sorted(prefix + name for _, prefix, names in folders for name in names)
        self.videos = [file for file in self.files if file.lower().endswith(suffixes)]
        """The files that can be samples. A still image counts as a video of one frame."""
        self._known = set(self.files)
        top = folders[0][0]
        self._prefixes: dict[str, str] = {}
        for real, prefix, _ in sorted(folders, key=lambda folder: (f"{folder[0]}/" != f"{top}/{folder[1]}", folder[1])):
            self._prefixes.setdefault(real, prefix)
        self._originals = {prefix: self._prefixes[real] for real, prefix, _ in folders}

    def find(self, path: str) -> str | None:
        """The file at `path`, or the only one that Windows or macOS would open for it."""
        return path if path in self._known else self._folded.get(_fold_path(path))

    def find_video(self, path: str) -> str | None:
        """Like `find`, but the extension may be missing, and the file hidden or outside the folder."""
        if path in self._known or os.path.isfile(f"{self.root}/{path}"):  # noqa: PTH113
            return self.find(path) or path
        return self.find(path) or self._by_stem.get(_fold_path(path))

    def original(self, path: str) -> str:
        """The one name for a file whose folder has several through links: that without a link, or else the first."""
        name = posixpath.basename(path)
        prefix = path.removesuffix(name)
        if prefix not in self._originals and "\0" not in prefix:
            self._originals[prefix] = self._prefixes.get(os.path.realpath(self.root / prefix), prefix)
        return self._originals.get(prefix, prefix) + name

    @cached_property
    def _folded(self) -> dict[str, str | None]:
        return _unambiguous((_fold_path(file), file) for file in self.files)

    @cached_property
    def _by_stem(self) -> dict[str, str | None]:
        return _unambiguous((_fold_path(stem(video)), video) for video in self.videos)


def _fold_path(path: str) -> str:
    return unicodedata.normalize("NFKC", path).casefold()


def _unambiguous(pairs: Iterator[tuple[str, str]]) -> dict[str, str | None]:
    index: dict[str, str | None] = {}
    for key, file in pairs:
        index[key] = None if key in index else file
    return index


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, str, list[str]]]:
    """Each folder's real path, its prefix in the tree, and the names of its files."""
    real = os.path.realpath(folder)
    if real in above:  # a link to a folder above
        return
    try:
        with os.scandir(folder) as listing:
            entries = {entry.name: entry.is_dir() for entry in listing if not is_litter(entry.name)}
    except OSError as error:
        raise mistake(folder, None, f"cannot be listed ({error.strerror}); check its permissions") from None
    if prefix and "pipeline.yaml" in entries and "logs" in entries:  # a run folder, whose videos are rollouts
        return
    yield real, prefix, [name for name, is_folder in entries.items() if not is_folder]
    for name, is_folder in entries.items():
        if is_folder:
            yield from _walk(f"{folder}/{name}", f"{prefix}{name}/", above | {real})
