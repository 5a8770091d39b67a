"""The commit that the user's code is checked out at."""

import os
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_PATIENCE = 20.0


@dataclass(frozen=True)
class Checkout:
    repository: str
    commit: str
    uncommitted: list[str]
    """Those of the files that were asked about which differ from the commit, or are not in it."""


def checkout(folders: Iterable[Path], files: Iterable[str]) -> Checkout | None:
    """The checkout of the first of `folders` that lies in a repository. `None` if none does, or git is missing."""
    for folder in folders:
        try:
            top, commit = _git(folder, "rev-parse", "--show-toplevel", "HEAD").rstrip("\n").rsplit("\n", 1)
            within = [str(path) for path in (Path(file).resolve() for file in files) if path.is_relative_to(top)]
            options = ("--porcelain", "-z", "--no-renames", "--untracked-files=all")
            listed = _git(folder, "status", *options, "--", *within) if within else ""
        except (OSError, subprocess.SubprocessError):
            continue
        return Checkout(top, commit, sorted(entry[len("XY ") :] for entry in listed.split("\0") if entry))
    return None


def _git(folder: Path, *arguments: str) -> str:
    # Left to itself `git status` locks the index, which would fail a commit that the user makes at that moment.
    command = ["git", "--no-optional-locks", "--literal-pathspecs", *arguments]
    result = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_PATIENCE
    )
    return os.fsdecode(result.stdout)
