"""The checks of the file system that the run folder is on. They work in a scratch folder, which they remove."""

import errno
import fcntl
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

from harness.commands.doctor.findings import Finding, size_text
from harness.training.files import flush

_TOO_LITTLE_SPACE, _LITTLE_SPACE = 2**27, 10 * 2**30
_SHARING_PATIENCE = 10.0
_ELSEWHERE = "choose another `output_dir`"


def scratch_folder(run_folder: Path, attempt: str) -> Path:
    """Name a scratch folder in the run folder or, if that is still to be made, in the nearest folder above it."""
    existing = next(folder for folder in (run_folder, *run_folder.parents) if folder.exists())
    return existing / f".harness-doctor-{attempt}"


def check_first(scratch: Path, held: ExitStack) -> list[Finding]:
    """On the first node: write and rename as a checkpoint does, and take a lock until `held` closes."""
    try:
        scratch.mkdir()
        held.callback(shutil.rmtree, scratch, ignore_errors=True)
        (scratch / "partial").mkdir()
        (scratch / "partial/file").write_bytes(bytes(4096))
        flush([scratch / "partial/file"])
    except OSError as error:
        return [Finding("run folder", "fatal", f"cannot write to {scratch.parent} ({error.strerror})", _ELSEWHERE)]
    writable = Finding("run folder", "ok", f"{scratch.parent} is writable")
    return [writable, _space(scratch), _renames(scratch), _lock(scratch, held)]


def check_other(scratch: Path) -> list[Finding]:
    """On any other node: does it see the first node's files, and its lock?"""
    deadline = time.monotonic() + _SHARING_PATIENCE
    while not (scratch / "lock").exists():
        if time.monotonic() > deadline:
            text = f"what node 0 wrote to {scratch.parent} is not there"
            return [Finding("shared folder", "fatal", text, "put `output_dir` on a file system that all nodes share")]
        time.sleep(0.2)
    shared = Finding("shared folder", "ok", "what node 0 wrote is there")
    try:
        with (scratch / "lock").open("a") as file:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno == errno.EROFS:
            return [Finding("shared folder", "fatal", f"{scratch.parent} is read-only", _ELSEWHERE)]
        return [shared]
    remedy = "mount it with locks that span nodes (`flock` on Lustre), or never start two jobs in one run folder"
    return [shared, Finding("locks", "warning", "node 0's lock is not seen", remedy)]


def _space(scratch: Path) -> Finding:
    free = shutil.disk_usage(scratch).free
    if free >= _LITTLE_SPACE:
        return Finding("free space", "ok", size_text(free))
    remedy = f"a run holds `checkpoint.keep` checkpoints and one more while it saves; free some space, or {_ELSEWHERE}"
    return Finding("free space", "fatal" if free < _TOO_LITTLE_SPACE else "warning", size_text(free), remedy)


def _renames(scratch: Path) -> Finding:
    try:
        (scratch / "partial").rename(scratch / "whole")
        flush([scratch / "whole/file", scratch])
    except OSError as error:
        remedy = f"a checkpoint becomes whole by a rename, which mounted object storage lacks; {_ELSEWHERE}"
        return Finding("renames", "fatal", f"a folder cannot be renamed ({error.strerror})", remedy)
    return Finding("renames", "ok", "a folder can be renamed")


def _lock(scratch: Path, held: ExitStack) -> Finding:
    try:
        fcntl.lockf(held.enter_context((scratch / "lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        remedy = (
            "mount it with locks (`flock` on Lustre, no `nolock` on NFS), or never start two jobs in one run folder"
        )
        return Finding("locks", "warning", f"a file cannot be locked ({error.strerror})", remedy)
    return Finding("locks", "ok", "a file can be locked")
