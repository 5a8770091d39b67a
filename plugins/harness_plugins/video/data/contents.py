"""Digests of files, by which a copy is known to be the same. They are remembered outside the files' folder."""

import hashlib
import json
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness_plugins.video.data.probes import cache_folder, reading_threads, recall, remember

_SETTLED_NS = 2 * 10**9
"""File systems keep coarse times, so a file this new could be written again without its times changing."""


def digests(root: Path, files: Iterable[Path]) -> dict[Path, str]:
    """The SHA-256 of `files`, remembered for `root`. Only those that were touched since the last call are read."""
    path = cache_folder(root) / "digests.json"
    known, fresh = recall(path, fields=2), dict[str, list[str]]()

    def digest(file: Path) -> str:
        status = file.stat()
        stamp = f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
        entry = known.get(str(file))
        if entry and entry[0] == stamp:
            return str(entry[1])
        settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
        with file.open("rb") as stream:
            found = hashlib.file_digest(stream, "sha256").hexdigest()
        if settled:
            fresh[str(file)] = [stamp, found]
        return found

    files = list(dict.fromkeys(files))
    pool = ThreadPoolExecutor(reading_threads())
    try:
        return dict(zip(files, pool.map(digest, files), strict=True))
    finally:  # an interrupted call continues where it stopped
        pool.shutdown(cancel_futures=True)
        if fresh:
            remember(path, json.dumps(known | fresh))
