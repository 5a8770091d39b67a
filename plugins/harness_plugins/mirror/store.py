"""The files under a URL."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import fsspec

PARTIAL = ".partial"
"""Ends the name of a file while it is being written, where the store is a file system. A kill leaves it behind."""


class Store:
    """Reads and writes by names that are relative to the URL. A file appears whole or not at all."""

    def __init__(self, url: str) -> None:
        # An instance from fsspec's cache might be one of the parent process, or remember an old listing.
        self._files: Any
        self._files, self._root = fsspec.url_to_fs(url, skip_instance_cache=True)

    def overlaps(self, folder: Path) -> bool:
        """Whether the URL is that folder of this machine, holds it or lies in it."""
        if not isinstance(self._files, fsspec.get_filesystem_class("file")):
            return False
        root, folder = Path(self._root).resolve(), folder.resolve()
        return root.is_relative_to(folder) or folder.is_relative_to(root)

    def names(self, under: str = "") -> set[str]:
        self._files.invalidate_cache()
        prefix = f"{self._path(under)}/"
        return {name.removeprefix(f"{self._root}/") for name in self._files.find(prefix) if name.startswith(prefix)}

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._files.cat_file(self._path(name)))
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        self._create(self._path(name), lambda path: self._files.pipe_file(path, content))

    def upload(self, name: str, file: str) -> None:
        self._create(self._path(name), partial(self._files.put_file, file))

    def remove(self, names: Iterable[str]) -> None:
        for name in names:  # one by one, since `rm` would take a name such as `loss[0].png` for a pattern
            self._files.rm_file(self._path(name))

    def remove_folder(self, name: str) -> None:
        if self._files.exists(self._path(name)):
            self._files.rm(self._path(name), recursive=True)

    def copy_aside(self, name: str = "") -> str:
        """Copy a folder, or all, to a free name beside it. Returns the suffix, such as `.old-1`."""
        path = self._path(name)
        suffix = next(f".old-{number}" for number in count(1) if not self._files.exists(f"{path}.old-{number}"))
        for source in map(self._path, self.names(name)):
            self._create(path + suffix + source.removeprefix(path), partial(self._files.cp_file, source))
        return suffix

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def _create(self, path: str, write: Callable[[str], object]) -> None:
        if self._files.async_impl:  # these are the object stores, which have no folders and show no half-written file
            write(path)
        else:
            self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
            write(path + PARTIAL)
            self._files.mv(path + PARTIAL, path)
