"""torch's flight recorder, which logs the collectives of DDP, FSDP2 and raw calls alike.

Its functions and its format are private to torch, so any function here may raise `Unreadable`.
"""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch._C import _distributed_c10d as c10d

Dump = dict[str, Any]
"""One backend's recorder, in the form that torch's `torchfrtrace` reads."""

_DUMP_FUNCTIONS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}


class Unreadable(RuntimeError):
    """The recorder is turned off, or this version of torch has changed it."""


class Pending(NamedTuple):
    """A collective, send or receive that this rank has issued and that has not finished."""

    backend: str
    number: int
    """Its place in its backend's recorder."""
    name: str
    purpose: str
    """The description of its process group."""
    issued: float
    """When the host issued it, as `time.time` counts."""
    queued: bool
    """Whether it is known that the GPU has not reached it yet. It then waits for earlier kernels, not for peers."""
    stack: list[tuple[str, int, str]]
    """The file, line and function of each call that led to it, outermost first, if stacks were asked for."""


def enable() -> None:
    """Turn the recorder on, unless the user's settings say otherwise. Call this before any group is made."""
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ:  # the older name of the next one
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # the default from torch 2.11 on, and 0 before
    # Only with timing does NCCL record when a collective starts, which tells a hung GPU from one that waits for it.
    os.environ.setdefault("TORCH_NCCL_ENABLE_TIMING", "1")


def dump(*, stacks: bool = False) -> dict[str, Dump]:
    """The recorder of each backend that has entries. This takes tens of milliseconds."""
    dumps, reason = {}, "it has no entries; is TORCH_FR_BUFFER_SIZE 0?"
    for backend, name in _DUMP_FUNCTIONS.items():
        try:
            if hasattr(c10d, name):  # a CPU build has none for NCCL
                dumps[backend] = _read(getattr(c10d, name), stacks)
        except Unreadable as error:  # after a CUDA error NCCL's may fail, and gloo's is still worth having
            reason = str(error)
    dumps = {backend: whole for backend, whole in dumps.items() if whole["entries"]}
    if not dumps:
        raise Unreadable(reason)
    return dumps


def _read(function: Callable[[bool, bool, bool], bytes], stacks: bool) -> Dump:
    """Call one of torch's dump functions, whose arguments are: with entries, with stacks, unfinished only."""
    with _reading():
        whole: Dump = pickle.loads(function(True, False, False))
        whole["entries"] = list(whole["entries"])
        if stacks:  # for all entries they would take seconds
            unfinished = pickle.loads(function(True, True, True))["entries"]
            frames = {entry["record_id"]: entry["frames"] for entry in unfinished}
            for entry in whole["entries"]:
                entry["frames"] = frames.get(entry["record_id"], [])
    return whole


def pending(dumps: dict[str, Dump]) -> list[Pending]:
    """What `dumps` show to be unfinished, oldest first."""
    with _reading():
        found = [each for backend, whole in dumps.items() for each in _pending(backend, whole["entries"])]
    return sorted(found, key=lambda each: each.issued)


def _pending(backend: str, entries: list[dict[str, Any]]) -> Iterator[Pending]:
    timed = backend == "nccl" and any(entry["time_discovered_started_ns"] for entry in entries)
    batched = _batched(entries)
    for entry in entries:
        if entry["retired"] or entry["state"] == "completed" or entry["record_id"] in batched:
            continue
        if backend == "gloo" and entry["is_p2p"]:  # only newer versions record these, and the host's stack shows them
            continue
        name = entry["profiling_name"].partition(":")[2]
        yield Pending(
            backend,
            entry["record_id"],
            "batch_isend_irecv" if name == "coalesced" else name,
            entry["process_group"][1],
            entry["time_created_ns"] / 1e9,
            queued=timed and entry["state"] == "scheduled",
            stack=[(each["filename"], each["line"], each["name"]) for each in reversed(entry.get("frames", []))],
        )


def _batched(entries: list[dict[str, Any]]) -> set[int]:
    """The sends and receives of `batch_isend_irecv`, which NCCL never marks as finished (pytorch#137969).

    The `coalesced` entry that follows them in their process group stands for the batch, and is kept up to date.
    """
    batched, in_batch = set(), {}
    for entry in reversed(entries):
        group = entry["process_group"]
        if entry["profiling_name"] == "nccl:coalesced":
            in_batch[group] = True
        elif in_batch.get(group) and entry["is_p2p"] and entry["state"] == "scheduled":
            batched.add(entry["record_id"])
        else:
            in_batch[group] = False
    return batched


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a private interface can change in any way
        raise Unreadable(f"{type(error).__name__}: {error}") from error
