"""Calls to the operating system that Python does not offer, or not in every build."""

import ctypes
import os
import resource
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

LINUX = sys.platform == "linux"
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
LOOPBACK_INTERFACE = "lo" if LINUX else "lo0"

_M_MMAP_THRESHOLD = -3
_MFD_CLOEXEC = 1
_PR_SET_PDEATHSIG = 1
_OMP_PAUSE_SOFT = 1


def memory_file(name: str) -> int:
    """The descriptor of a new file in memory. Linux only; conda-forge's Python is built without `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def give_back_freed_tensors() -> None:
    """Have glibc return blocks of 1 MiB and more to the kernel as they are freed, at the price of page faults.

    By default it keeps those of up to 32 MiB, and seldom reuses them for torch's aligned requests. A rank that gathers
    layer after layer on the CPU then comes to hold twice the whole model.
    """
    if LINUX and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 2**20)


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when `parent` ends, and exit now if it has ended already."""
    if LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def die_soon_after_parent(parent: int) -> None:
    """As `die_with_parent`, but leaving this process some seconds to say what happened.

    The kernel can only send a signal at once. Its handler is libc's `alarm`, which takes the signal's number, 16, for
    seconds, and then has the kernel end the process even if the interpreter never runs again.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGSTKFLT, libc.alarm)
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGSTKFLT)
    if not psutil.pid_exists(parent):
        os._exit(1)


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for a while."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def stop_openmp_threads() -> None:
    """End OpenMP's threads before a fork, since the child would wait for threads that it does not have."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def raise_open_file_limit() -> int:
    """Raise this process's limit on open files as far as it is allowed to, and return it. Children inherit it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):  # macOS reports no hard limit, but has one
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


@contextmanager
def silenced(descriptor: int) -> Iterator[None]:
    """Drop what is written to a file descriptor meanwhile, by native code too."""
    original = os.dup(descriptor)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)
            yield
    finally:
        os.dup2(original, descriptor)
        os.close(original)


@contextmanager
def starting_batch_threads() -> Iterator[None]:
    """Threads that start meanwhile do not take the core from a running thread as they wake.

    gloo's socket thread spins on a lock that its workers hold. Where all cores are busy, it would push the holder off
    its core and spin until the scheduler's next tick, which makes a small collective take two to three times as long.
    """
    changed = False
    with suppress(OSError):  # some sandboxes refuse
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
