"""File names and captions come from anywhere; these keep them plain text in the terminal and in output paths."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

LONGEST = 120
"""Bytes in a name, which leaves room for a prefix and a suffix within a file system's 255."""
TAKEN = ("loss-and-drift",)
"""The pictures that a stage writes beside those of its rollouts."""


def printable(text: str) -> str:
    """`text` on one line, with control characters escaped."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def first_few(items: Sequence[str]) -> str:
    """The first three of `items` and how many more there are, for a message."""
    return ", ".join(items[:3]) + (f" and {len(items) - 3:,} more" if len(items) > 3 else "")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def safe_names(paths: Sequence[str]) -> list[str]:
    """A name for each relative path, safe as part of a file name, and unique even where case is ignored."""
    return unique_names(paths, _plain)


def unique_names(paths: Sequence[str], name_of: Callable[[str], str]) -> list[str]:
    """The name of each path, with a hash after those that would name one file."""
    plain = [name_of(path) for path in paths]
    counts = Counter(map(_as_on_disk, [*plain, *TAKEN]))
    repeats: Counter[str] = Counter()
    names = []
    for path, name in zip(paths, plain, strict=True):
        if counts[_as_on_disk(name)] > 1:
            repeats[path] += 1
            name += "+" + digest(f"{path}/{repeats[path]}")[:12]
        names.append(name)
    return names


def _as_on_disk(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _plain(path: str) -> str:
    stem = re.sub(r"\.\w{3,4}$", "", unicodedata.normalize("NFC", path))
    name = re.sub(r"[^\w.-]+", "_", stem.replace("/", "-"))
    return name.encode()[-LONGEST:].decode(errors="ignore").strip(".-") or "video"
