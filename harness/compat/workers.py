"""How torch's and torchdata's loaders start their worker processes, for which neither has a hook."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from multiprocessing import forkserver, util
from multiprocessing.process import BaseProcess
from typing import Any
from unittest import mock

from harness.compat.loaders import WORKER_FUNCTION


def starting_through(wrapper: Callable[[BaseProcess, Callable[[], None]], None]) -> AbstractContextManager[object]:
    """Meanwhile, a worker is started by `wrapper(worker, start)`. Other processes start as ever."""
    original = BaseProcess.start

    def start(process: Any) -> None:
        if getattr(getattr(process, "_target", None), "__name__", None) == WORKER_FUNCTION:
            wrapper(process, partial(original, process))
        else:
            original(process)

    return mock.patch.object(BaseProcess, "start", start)


def run_first(worker: Any, function: Callable[[], None]) -> None:
    """Have a worker that has not started yet call `function` before torch's loop."""
    worker._target = partial(_work, function, worker._target)


def _work(first: Callable[[], None], loop: Callable[..., None], *args: Any) -> None:
    first()
    loop(*args)


def terminate_with(worker: Any, function: Callable[[], None]) -> None:
    """Replace a started worker's `terminate`, at the level that multiprocessing calls as the interpreter exits."""
    worker._popen.terminate = function


@contextmanager
def creating_within(worker: Any, setting: Callable[[], Any]) -> Iterator[None]:
    """Around a worker's `start`, so that its process is created within `setting()`, a `contextmanager`.

    Unless the worker is forked, that is only a moment of `start`, which then waits for the worker to read its dataset.
    A forkserver hands its own setting on to all its children, so workers get a server that the user's do not share.
    """
    if (worker._start_method or multiprocessing.get_start_method()) == "fork":
        with setting():
            yield
        return
    server = _workers_forkserver(os.getpid())
    server.set_forkserver_preload(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]
    with (
        mock.patch.object(util, "spawnv_passfds", setting()(util.spawnv_passfds)),
        mock.patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process),
    ):
        yield


@cache
def _workers_forkserver(pid: int) -> forkserver.ForkServer:
    """One for each process, since only its parent can use a server. It starts with its first worker."""
    return forkserver.ForkServer()
