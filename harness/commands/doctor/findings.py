"""The result of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """What one check found. Every finding that is not `ok` has a remedy."""

    check: str
    state: Literal["ok", "warning", "fatal"]
    text: str
    remedy: str = ""
    nodes: tuple[str, ...] = ()
    """The nodes that it holds for, unless it holds for all."""


def size_text(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
