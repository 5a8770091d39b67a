"""Probes many videos in parallel, and remembers the results outside the data folder."""

import json
import logging
import os
import stat
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from harness_plugins.video.data.container import UnreadableVideo
from harness_plugins.video.data.names import digest
from harness_plugins.video.data.timeline import Timeline, probe

logger = logging.getLogger(__name__)

VERSION = 4
"""Goes up whenever `probe` would give another result for the same file."""

Probed = Timeline | UnreadableVideo | None
"""`None` for a file that is not there."""


def cache_folder(root: Path) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser())
    return home / "harness" / "video-scans" / digest(str(root.resolve()))[:16]


def remember(path: Path, text: str) -> bool:
    """Write a file of the cache atomically, if it can be written at all."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        logger.warning("Cannot write %s (%s); set XDG_CACHE_HOME to a folder for scans", path, error.strerror)
        return False
    return True


def recall(path: Path, fields: int) -> dict[str, list[Any]]:
    """The entries in a file of the cache that have so many `fields`."""
    try:
        return {file: entry for file, entry in json.loads(path.read_bytes()).items() if len(entry) == fields}
    except (OSError, ValueError, TypeError, AttributeError):  # a cache that is absent or damaged is made again
        return {}


def reading_threads() -> int:
    return min(32, 2 * len(os.sched_getaffinity(0)))


def probe_all(root: Path, files: Sequence[str]) -> dict[str, Probed]:
    """Probe those of `files` whose size or time has changed since the last scan. No thread outlives the call."""
    path = cache_folder(root) / f"timelines-{VERSION}.json"
    known = recall(path, fields=2 + len(Timeline._fields))
    fresh: dict[str, list[Any]] = {}

    def look(file: str) -> Probed:
        absolute = file if file.startswith("/") else f"{root}/{file}"
        try:
            status = os.stat(absolute)  # noqa: PTH116
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        except OSError as error:
            return UnreadableVideo(absolute, str(error.strerror))
        if not stat.S_ISREG(status.st_mode):
            return UnreadableVideo(absolute, "it is not a regular file")
        stamp = [status.st_size, status.st_mtime_ns]
        entry = known.get(file)
        if entry and entry[:2] == stamp:
            return Timeline(*entry[2:])
        try:
            timeline = probe(absolute)
        except UnreadableVideo as error:
            return error
        fresh[file] = [*stamp, *timeline]
        return timeline

    workers = reading_threads()
    size = min(64, max(1, len(files) // (8 * workers)))
    chunks = [files[start : start + size] for start in range(0, len(files), size)]
    found: dict[str, Probed] = {}
    pool = ThreadPoolExecutor(workers)
    try:
        with _progress() as progress:
            task = progress.add_task("Scanning videos", total=len(files))
            for chunk, results in zip(chunks, pool.map(lambda chunk: list(map(look, chunk)), chunks), strict=True):
                found.update(zip(chunk, results, strict=True))
                # Redrawing is slow, so a scan of any size does it at most about 500 times.
                chunks_done, redraw_every = len(found) // size, len(chunks) // 500 + 1
                progress.update(task, completed=len(found), refresh=chunks_done % redraw_every == 0)
    finally:  # an interrupted scan continues where it stopped
        pool.shutdown(cancel_futures=True)
        if fresh:
            remember(path, json.dumps(known | fresh))
    return found


def _progress() -> Progress:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
