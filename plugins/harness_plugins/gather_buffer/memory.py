"""Address space that costs memory only where it has been written, for one process or for a node."""

import contextlib
import ctypes
import mmap
import os
import secrets
import sys
from pathlib import Path

import torch
from torch import Tensor

from harness import Group, PipelineError

# Linux's values, which the mmap module does not export.
_MAP_NORESERVE = 0x4000
_MADV_WIPEONFORK = 18
_MFD_CLOEXEC = 1


def reserve(size: int, sharers: Group | None) -> Tensor:
    """`size` zero bytes. With `sharers` this is a collective, and they all get the same bytes."""
    return torch.frombuffer(_private(size) if sharers is None else _shared(size, sharers), dtype=torch.uint8)


def _private(size: int) -> mmap.mmap:
    if sys.platform != "linux":
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    # Without the first advice, forked loader workers would keep the old copy of each page that is written later.
    for advice in (_MADV_WIPEONFORK, mmap.MADV_HUGEPAGE):
        with contextlib.suppress(OSError):
            memory.madvise(advice)
    return memory


def _shared(size: int, sharers: Group) -> mmap.mmap:
    """Map a memfd: it is on no file system, /dev/shm included, and the kernel frees it with its last process."""
    with contextlib.ExitStack() as stack:
        offer = ("", Path())
        if sharers.rank == 0:
            name = f"gather_buffer-{secrets.token_hex(8)}"
            descriptor = _memory_file(name)
            stack.callback(os.close, descriptor)
            os.ftruncate(descriptor, size)
            offer = (name, Path(f"/proc/{os.getpid()}/fd/{descriptor}"))
        name, path = sharers.all_gather_object(offer)[0]
        outcome = _attach(name, path, size)
        failures = sharers.all_gather_object(outcome if isinstance(outcome, str) else None)
    if isinstance(outcome, str) or any(failures):
        raise PipelineError(
            f"the ranks of this node cannot share memory ({next(filter(None, failures))}); "
            "run them as one user in one container, or set `share: rank`",
            key="plugins.gather_buffer.share",
        )
    return outcome


def _memory_file(name: str) -> int:
    """`os.memfd_create`, which conda-forge's Python is built without."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _attach(name: str, path: Path, size: int) -> mmap.mmap | str:
    """The mapping, or why there is none."""
    try:
        # In another pid namespace, the same path can lead to some other file.
        if name not in str(path.readlink()):
            return f"{path} belongs to another process"
        with path.open("r+b") as file:
            return mmap.mmap(file.fileno(), size)
    except OSError as error:
        return str(error)
