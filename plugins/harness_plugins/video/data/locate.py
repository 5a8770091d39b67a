"""Which videos a table means by its paths.

All its rows share one starting point. Were each looked for alone, a missing video's caption would go to a namesake.
"""

import os
import posixpath
from collections.abc import Iterable, Sequence
from pathlib import Path

from harness_plugins.video.data.tree import Tree


class Locator:
    """Resolves the paths in a table to the folder's videos, for `Listing`.

    `from_root` is for a table that the user has named, which may lie apart from its videos.
    """

    def __init__(self, tree: Tree, from_root: bool) -> None:
        self._tree, self._from_root = tree, from_root
        self.guesses: list[str] = []
        """For each table whose absolute paths were taken to have moved, from where."""

    def locate(self, table: str, written: Iterable[str]) -> dict[str, str]:
        """The video for each path that `table` has; where there is none, the place where it should be."""
        paths = {text: _normal(text) for text in written}
        absolute = [path for path in paths.values() if _is_absolute(path)]
        relative = [path for path in paths.values() if not _is_absolute(path)]
        folder = posixpath.dirname(table) or "."
        found = self._relative(relative, folder) | self._absolute(absolute, folder, table)
        return {text: self._tree.original(found[path]) for text, path in paths.items()}

    def _relative(self, paths: Sequence[str], folder: str) -> dict[str, str]:
        for base in (folder, f"{folder}/videos", *(["."] if self._may_start_at_root(paths, folder) else [])):
            if found := _below(self._tree, base, paths, 0):
                return found
        return {path: posixpath.normpath(f"{folder}/{path}") for path in paths}

    def _may_start_at_root(self, paths: Sequence[str], folder: str) -> bool:
        """Whether a table's relative paths may start at the root, rather than in the table's `folder`.

        If that were always tried, a table whose videos are all missing would pass for one of the root's videos.
        """
        if not self._from_root:
            return any(path.casefold().startswith(f"{folder}/".casefold()) for path in paths)
        beside = any(video.startswith(f"{folder}/") for video in self._tree.videos)
        return not beside or any("/" in path for path in paths)

    def _absolute(self, paths: Sequence[str], folder: str, table: str) -> dict[str, str]:
        tree = self._tree
        if any(path.startswith(f"{tree.root}/") or os.path.isfile(path) for path in paths):  # noqa: PTH113
            return {path: _inside(tree, path, folder) for path in paths}
        # The folder has moved since the table was written.
        shared = os.path.commonprefix(list(paths))  # noqa: RUF071 (`commonpath` refuses to mix `C:/` and `/`)
        for cut in (place + 1 for place, character in enumerate(shared) if character == "/"):
            if found := _below(tree, folder, paths, cut):
                self.guesses.append(f"{shared[:cut]} in {table}")
                return found
            rest = posixpath.dirname(shared[cut:])
            if rest and os.path.isdir(tree.root / folder / rest):  # noqa: PTH112
                break  # their folder is here, without them
        return {path: path for path in paths}


def _normal(written: str) -> str:
    path = written.replace("\\", "/")
    return posixpath.normpath(f"{Path.home()}{path[1:]}" if path.startswith("~/") else path)


def _is_absolute(path: str) -> bool:
    return path.startswith("/") or path[1:3] == ":/"


def _below(tree: Tree, base: str, paths: Sequence[str], cut: int) -> dict[str, str]:
    """Each of `paths` with `base` in place of its first `cut` characters, or nothing if none of them is there."""
    places = [posixpath.normpath(f"{base}/{path[cut:]}") for path in paths]
    files = list(map(tree.find_video, places))
    if not any(files):
        return {}
    return {path: file or place for path, file, place in zip(paths, files, places, strict=True)}


def _inside(tree: Tree, path: str, folder: str) -> str:
    """The folder's own name for the very file at the absolute `path`, if it has one."""
    if path.startswith(f"{tree.root}/"):
        name = path.removeprefix(f"{tree.root}/")
        return tree.find_video(name) or name
    parts = path.split("/")
    for cut in range(1, len(parts)):
        file = tree.find(posixpath.normpath(f"{folder}/{'/'.join(parts[cut:])}"))
        if file and os.path.realpath(f"{tree.root}/{file}") == os.path.realpath(path):
            return file
    return path
