"""Finding the user's own lines in a stack."""

import linecache
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib.util import find_spec
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from harness.compat import dynamo

F = TypeVar("F", bound=Callable[..., Any])


def _folders(packages: Iterable[str]) -> tuple[str, ...]:
    specs = filter(None, map(find_spec, packages))
    return tuple(f"{folder}/" for spec in specs for folder in spec.submodule_search_locations or ())


_PACKAGES = ("harness", "torch", "lightning", "pytorch_lightning", "lightning_utilities", "torchmetrics", "pluggy")
_MACHINERY = ("<", *_folders(_PACKAGES))
_BUNDLED = _folders(["harness_plugins"])
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_ROOTS: set[tuple[str, str]] = set()


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number} in {self.function}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.number).strip()


def rank_root(function: F) -> F:
    """Mark the function in which a rank's life begins. What lies above it was inherited from the launcher's stack."""
    _ROOTS.add((function.__code__.co_filename, function.__name__))
    return function


def is_rank_root(line: Line) -> bool:
    return (line.file, line.function) in _ROOTS


def in_native_thread(lines: Sequence[Line]) -> bool:
    """Whether a stack is of a thread that Python did not start, such as the one in which autograd runs a backward."""
    return lines[0].file != threading.__file__ and not any(map(is_rank_root, lines))


@cache  # every `Group` call asks this of each of its frames
def is_users(file: str) -> bool:
    """Whether `file` is none of Python's, torch's, Lightning's, pluggy's and the core's, nor written by inductor."""
    standard = file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
    return not standard and not file.startswith(_MACHINERY) and not dynamo.is_generated(file)


@cache
def is_bundled(file: str) -> bool:
    """Whether `file` is of a plugin that comes with this package. Its lines are shown only for want of the user's."""
    return file.startswith(_BUNDLED)


def users_lines(lines: Iterable[Line]) -> list[Line]:
    """The user's among `lines`, or else those of bundled plugins, as when a pipeline runs only these."""
    lines = [line for line in lines if is_users(line.file)]
    return [line for line in lines if not is_bundled(line.file)] or lines


def _line(frame: FrameType, number: int) -> Line:
    return Line(frame.f_code.co_filename, number, frame.f_code.co_name)


def call_site(frame: FrameType | None) -> Line | None:
    """The innermost line of the user's at or above `frame`, or else of a bundled plugin."""
    bundled = None
    while frame is not None and (frame.f_code.co_filename, frame.f_code.co_name) not in _ROOTS:
        if is_bundled(frame.f_code.co_filename):
            bundled = bundled or _line(frame, frame.f_lineno)
        elif is_users(frame.f_code.co_filename):
            return _line(frame, frame.f_lineno)
        frame = frame.f_back
    return bundled


def stack(frame: FrameType) -> list[Line]:
    """The lines that led to `frame`, outermost first."""
    return within_rank(reversed([_line(*entry) for entry in traceback.walk_stack(frame)]))


def raised_at(error: BaseException) -> list[Line]:
    return [_line(*entry) for entry in traceback.walk_tb(error.__traceback__)]


def within_rank(lines: Iterable[Line]) -> list[Line]:
    """`lines` without those that a forked rank inherited from its launcher."""
    lines = list(lines)
    start = max((i for i, line in enumerate(lines) if is_rank_root(line)), default=0)
    return lines[start:]
