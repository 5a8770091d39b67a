"""Finding a pipeline and the files that it extends."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.errors import PipelineError, ProblemList, near_match
from harness.pipeline.document.nodes import Map, Node, Scalar, Seq, describe, from_python, is_null, text_of
from harness.pipeline.document.reader import Document, read_file
from harness.pipeline.document.scalars import is_url

MAX_FILES = 100


def bundled() -> dict[str, Path]:
    """The pipelines that ship with the package, by name."""
    package = Path(__file__).parents[2]
    installed = package / "pipelines"
    folder = installed if installed.is_dir() else package.parent / "pipelines"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def absolute(path: str | Path, folder: Path | None = None) -> Path:
    """`path` from `folder` or the working directory, with `~` expanded and links left as they are."""
    # pathlib has no `normpath`, and its `expanduser` raises for an unknown user.
    return Path(os.path.normpath((folder or Path.cwd()) / os.path.expanduser(path)))  # noqa: PTH111


class Documents:
    """A pipeline's documents in the order in which they merge. A file that is extended twice counts the first time."""

    def __init__(self, source: str | Path | Mapping[str, Any], report: ProblemList) -> None:
        self.documents: list[Document] = []
        self._report = report
        self._bundled = bundled()
        self._seen: set[Path] = set()
        self.folders: list[Path] = []
        """What the pipeline may import from, its own folder first."""
        if isinstance(source, Mapping):
            root = from_python(source, "the mapping")
            assert isinstance(root, Map)
            self.name = "pipeline"
            self.folders.append(Path.cwd())
            self._add(Document(root), Path.cwd(), ())
        else:
            path = self._find(str(source), Path.cwd())
            self.name = path.stem
            if path in self._bundled.values():
                self.folders.append(Path.cwd())
            self._read(path, ())

    def _find(self, name: str, folder: Path) -> Path:
        path = absolute(name, folder)
        if os.path.exists(path) and not path.is_dir():  # noqa: PTH110 (`Path.exists` raises for a name too long)
            return path
        if name in self._bundled:
            return self._bundled[name]
        if is_url(name):
            raise PipelineError(f"{name} is a URL, and a pipeline must be a local file; download it")
        if os.path.isdir(path):  # noqa: PTH112
            raise PipelineError(f"{_label(path)} is a folder; name a YAML file, like {_label(path / 'pipeline.yaml')}")
        nearby = [str(Path(name).parent / file.name) for file in path.parent.glob("*.y*ml")]
        match = near_match(name, [*self._bundled, *nearby])
        remedy = f"did you mean `{match}`?" if match else f"the bundled ones are: {', '.join(self._bundled)}"
        raise PipelineError(f"there is no file {_label(path)} and no bundled pipeline {name!r}; {remedy}")

    def _read(self, path: Path, chain: tuple[Path, ...]) -> None:
        real = path.resolve()
        if real in chain:
            circle = " -> ".join(map(_label, (*chain[chain.index(real) :], real)))
            raise PipelineError(f"the files extend each other ({circle}); remove one of these links")
        if real in self._seen:
            return
        self._seen.add(real)
        if len(self._seen) > MAX_FILES:
            raise PipelineError(f"the pipeline extends more than {MAX_FILES} files; join some of them")
        if path not in self._bundled.values() and path.parent not in self.folders:
            self.folders.append(path.parent)
        self._add(read_file(path, _label(path), self._report), path.parent, (*chain, real))

    def _add(self, document: Document, folder: Path, chain: tuple[Path, ...]) -> None:
        entries = dict(document.root.entries)
        extends = entries.pop("extends", None)
        if extends and not is_null(extends):
            unread = ProblemList()
            for base in extends.items if isinstance(extends, Seq) else [extends]:
                unread.attempt(self._extend, base, folder, chain)
            unread.raise_any()
        self.documents.append(replace(document, root=replace(document.root, entries=entries)))

    def _extend(self, base: Node, folder: Path, chain: tuple[Path, ...]) -> None:
        name = text_of(base) or (str(base.value) if isinstance(base, Scalar) and isinstance(base.value, Path) else None)
        if not name or "\0" in name:
            raise base.error(f"expected a path or the name of a bundled pipeline, not {describe(base)}", "extends")
        with base.blamed("extends"):
            self._read(self._find(name, folder), chain)


def _label(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
