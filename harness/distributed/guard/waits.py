"""Whether a rank waits for its peers, in what, and for how long.

There are two witnesses. A thread's stack shows a call that blocks the host. The flight recorder shows a collective that
has not finished, which is all there is to see of DDP's backward, and of NCCL, whose host runs ahead of its GPU.
"""

import logging
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

import torch.distributed.utils
from torch.distributed import distributed_c10d

from harness.compat import recorder
from harness.distributed.guard import stacks
from harness.distributed.guard.calls import CallChecker
from harness.distributed.guard.stacks import Line

BACKGROUND = "checkpoint writer"
"""The purpose of the process group that training does not wait on."""

# DDP's constructor makes its collectives from the second of these.
_TORCHS_COLLECTIVES = (distributed_c10d.__file__, torch.distributed.utils.__file__)

log = logging.getLogger(__name__)


class Location(NamedTuple):
    """The fields of a `Status` that say where a rank stands."""

    stack: list[Line]
    waits_in: str | None = None
    gpu_behind: str | None = None


class Waits:
    """Times the waits of one rank. The watchdog calls it at every tick."""

    def __init__(self, main_thread: int, *, has_peers: bool = True) -> None:
        self._main_thread = main_thread
        self._blocked: dict[FrameType, float] = {}
        self._suspects: set[tuple[str, int]] = set()
        self._since_reading = float("inf")
        self._may_warn = has_peers  # a rank on its own has no collectives to record

    def frames(self) -> list[FrameType]:
        """The innermost frame of the main thread, and then of each other thread that does the rank's work.

        Those are autograd's, which run the backward pass of CUDA tensors, and any that is in a `Group` call.
        """
        others = sys._current_frames()
        main = others.pop(self._main_thread)
        # This very frame would close a reference cycle, which keeps every tensor of the other frames alive. Older
        # versions of torch even empty a DTensor that is collected with such a cycle while it is still in use.
        others.pop(threading.get_ident(), None)
        working = [each for each in others.values() if _in_group_call(each) or _is_autograds(each)]
        return [main, *working]

    def stack(self) -> list[Line]:
        return _joined(self.frames())

    def overdue(self, tick: float, idle: float, limit: float, background_limit: float) -> float | None:
        """The limit that this rank has waited beyond, if any. `idle` is the time since it last began a batch.

        Time is counted in ticks, so that a job that was suspended as a whole does not look stalled.
        """
        blocked = [frame for frame in self.frames() if is_collective(frame)]
        self._blocked = {frame: self._blocked.get(frame, -tick) + tick for frame in blocked}
        if max(self._blocked.values(), default=0) >= limit:
            return limit
        # Reading the recorder holds the interpreter's lock, so it is left alone while the rank makes progress.
        self._since_reading += tick
        if idle < limit or (self._since_reading < limit / 100 and not self._suspects):
            return None
        self._since_reading = 0
        limits = {
            (each.backend, each.number): own
            for each in self.pending(self.dump())
            for own in [background_limit if each.purpose == BACKGROUND else limit]
            if not each.queued and min(idle, time.time() - each.issued) >= own
        }
        # One that was issued long ago may have started just now, so it must still be there a tick later.
        confirmed = [limits[key] for key in self._suspects & limits.keys()]
        self._suspects = set(limits)
        return min(confirmed, default=None)

    def dump(self, *, with_stacks: bool = False) -> dict[str, recorder.Dump]:
        try:
            return recorder.dump(stacks=with_stacks)
        except recorder.Unreadable as error:
            self._warn(error)
            return {}

    def pending(self, dumps: dict[str, recorder.Dump]) -> list[recorder.Pending]:
        try:
            return recorder.pending(dumps)
        except recorder.Unreadable as error:
            self._warn(error)
            return []

    def _warn(self, error: recorder.Unreadable) -> None:
        if self._may_warn:
            self._may_warn = False
            log.warning(
                "torch's flight recorder cannot be read (%s). The guard still sees calls that block the host, "
                "but leaves a wait in DDP's backward or on a GPU to the backend's own timeout.",
                error,
            )


def location_of(frames: Sequence[FrameType], pending: Sequence[recorder.Pending]) -> Location:
    """Where a rank stands, given `Waits.frames` and what the recorder shows to be unfinished."""
    stack = _joined(frames)
    pending = [each for each in pending if each.purpose != BACKGROUND]
    # A host runs ahead of its GPU and blocks somewhere later, so what the GPU does says more.
    if on_gpu := [each for each in pending if each.backend == "nccl"]:
        running = [each for each in on_gpu if not each.queued]
        first = (running or on_gpu)[0]
        issued_at = stacks.within_rank(map(Line._make, first.stack)) or stack
        described = _describe(first, issued_at)
        return Location(issued_at, waits_in=described) if running else Location(issued_at, gpu_behind=described)
    for frame in frames:
        if is_collective(frame) and (call := _blocking_call(frame)):
            return Location(stack, call)
    if pending:
        return Location(stack, _describe(pending[0], stack))
    return Location(stack, "a send or a receive" if any(map(is_collective, frames)) else None)


def is_collective(frame: FrameType) -> bool:
    """Whether a thread's innermost frame is a call that waits for other ranks.

    Our modules that make such calls say so with a global `__collective__`. A `.wait(` in a line of the user's is on
    the handle of a raw call, since other things to wait for have Python frames of their own.
    """
    line = Line(frame.f_code.co_filename, frame.f_lineno or 0, "")
    if "__collective__" in frame.f_globals or line.file in _TORCHS_COLLECTIVES:
        return True
    return stacks.is_users(line.file) and ".wait(" in line.source


def _joined(frames: Sequence[FrameType]) -> list[Line]:
    """One stack for several threads, as if the main thread had called what the others do."""
    return [line for frame in frames for line in stacks.stack(frame)]


def _in_group_call(frame: FrameType) -> bool:
    return any("__group_call__" in each.f_globals for each, _ in traceback.walk_stack(frame))


def _is_autograds(frame: FrameType) -> bool:
    return stacks.in_native_thread(stacks.stack(frame))


def _blocking_call(innermost: FrameType) -> str | None:
    """The `Group` call or the raw call that a thread is in. The wait on a handle does not say what it is for."""
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    for frame in frames:
        if "__group_call__" in frame.f_globals:
            for attribute in getattr(frame.f_locals.get("self"), "__dict__", {}).copy().values():
                if isinstance(attribute, CallChecker) and attribute.latest:
                    return str(attribute.latest)
    if raw := [frame for frame in frames if frame.f_code.co_filename in _TORCHS_COLLECTIVES]:
        return f"torch.distributed.{raw[-1].f_code.co_name}"
    return None


def _describe(pending: recorder.Pending, stack: Sequence[Line]) -> str:
    in_backward = any(line.function == "backward" for line in stack)
    return f"{pending.name} of {pending.purpose}{', in backward' if in_backward else ''}"
