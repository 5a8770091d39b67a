"""Telling by content whether a source of weights is the one that a stage started from."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

from harness.training import files
from harness.training.checkpoints import folder, shards, sources

DIGESTS = ".digests.json"
"""In the run folder. It spares reading a file of many GB again for as long as the file system says it is untouched."""

_SETTLED_NS = 2 * 10**9
"""File systems keep coarse times, so a file this new could be written again without its times changing."""


def stamp(source: str | Path, run_folder: Path) -> str | None:
    """An id of a source of weights, which any copy of it has too.

    It is `None` if the source cannot be read, which is reported when its weights are needed.
    """
    try:
        path = sources.locate(source, run_folder)
        if not path.is_file():
            return folder.Manifest.read(path).id
        return "+".join(_digest(file, run_folder) for file in shards.files(path))
    except (OSError, ValueError):
        return None


def first_release_stamp(source: str | Path, run_folder: Path) -> str | None:
    """The stamp that the first release gave a file: its size and its time."""
    path = run_folder / source
    return f"{path.stat().st_size}-{path.stat().st_mtime_ns}" if path.is_file() else None


def is_by_content(known: str | None) -> bool:
    """Whether a stamp is there, and is none of the first release's, which a mere copy changes."""
    return known is not None and "-" not in known


def _digest(file: Path, run_folder: Path) -> str:
    status = file.stat()
    # Tools can set the time of modification back, but not that of the last change to the inode.
    key = f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    known = files.read_json(run_folder / DIGESTS) or {}
    if key in known:
        return str(known[key])
    settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
    with file.open("rb") as stream:
        digest = f"sha256:{hashlib.file_digest(stream, 'sha256').hexdigest()}"
    if settled:
        with suppress(OSError):  # it only saves time
            files.write_json(run_folder / DIGESTS, known | {key: digest})
    return digest
