"""A copy of the launcher from before it imported the pipeline's modules, from which GPU ranks are forked.

A fork cannot use a CUDA driver that its parent has started, and importing a library may start it. The launcher has
imported whatever the pipeline names, so it cannot fork GPU ranks itself, and spawning them would repeat the import of
torch and Lightning in each. This copy has those two behind it and nothing of the user's.

multiprocessing's own fork server would import them a second time, and its ranks would outlive a killed launcher.
"""

import atexit
import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness.compat import cuda, system
from harness.training.stopping import stop_signals_blocked

_POLL = 0.02


@contextmanager
def fit_to_fork() -> Iterator[None]:
    """Around starting processes. They begin with the stop signals blocked, until they have handlers for them.

    A fork would wait for threads that it does not have: OpenMP's, and those of objects that are garbage by now.
    """
    system.stop_openmp_threads()
    frozen = gc.get_freeze_count()
    gc.freeze()
    try:
        with stop_signals_blocked():
            yield
    finally:
        if not frozen:
            gc.unfreeze()


class _Request(NamedTuple):
    """A process to start, with what a spawned one would take over from the launcher."""

    target: Callable[..., None]
    args: tuple[Any, ...]
    name: str
    path: list[str]
    directory: Path
    environment: dict[str, str]


class ForkServer:
    """The launcher's side of the server. `harness run` enters it before it reads the pipeline."""

    def __init__(self) -> None:
        self._process: BaseProcess | None = None
        self._environment = _libraries_environment()
        self._codes: dict[int, int] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> "ForkServer":
        if not system.LINUX or torch.version.hip or cuda.driver_is_started():  # we cannot ask that of ROCm's driver
            return self
        self._requests, requests = multiprocessing.Pipe()
        self.exits, exits = multiprocessing.Pipe(duplex=False)
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(requests, exits, os.getpid()), name="fork-server"
        )
        with requests, exits, fit_to_fork():
            self._process.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None
            self._requests.close()
            self.exits.close()

    @property
    def pid(self) -> int | None:
        return None if self._process is None else self._process.pid

    def can_serve(self) -> bool:
        """Whether a fork of it would be as good as a spawned process.

        It is not once the pipeline's modules have changed the environment, which libraries read on import.
        """
        if self._process is None or _libraries_environment() != self._environment:
            return False
        with suppress(EOFError, OSError):  # it was killed, or has found that its forks cannot use CUDA
            self._requests.send(None)
            return bool(self._requests.recv())
        return False

    def Process(self, target: Callable[..., None], args: tuple[Any, ...], name: str) -> "Served":
        """As on a context of multiprocessing."""
        return Served(self, _Request(target, args, name, list(sys.path), Path.cwd(), dict(os.environ)))

    def fork(self, request: _Request) -> int:
        self._requests.send(request)
        pid: int = self._requests.recv()
        return pid

    def exit_code(self, pid: int) -> int | None:
        with self._lock:
            try:
                while self.exits.poll():
                    self._codes.update([self.exits.recv()])
            except (EOFError, OSError):  # the server is gone, and the kernel has killed its ranks with it
                self._codes.setdefault(pid, -signal.SIGKILL)
            return self._codes.pop(pid, None)


class Served:
    """A child of the server, with as much of `multiprocessing.Process` as the launcher uses."""

    def __init__(self, server: ForkServer, request: _Request) -> None:
        self._server, self._request = server, request
        self._code: int | None = None
        self._lock = threading.Lock()
        self.pid: int | None = None
        self.sentinel = server.exits.fileno()

    def start(self) -> None:
        self.pid = self._server.fork(self._request)

    @property
    def exitcode(self) -> int | None:
        with self._lock:
            if self._code is None and self.pid is not None:
                self._code = self._server.exit_code(self.pid)
            return self._code

    def join(self) -> None:
        while self.exitcode is None:
            wait([self.sentinel], _POLL)


def _libraries_environment() -> dict[str, str]:
    """Without our own variables, which the launcher sets and nothing reads on import."""
    return {name: value for name, value in os.environ.items() if not name.startswith("HARNESS_")}


def _serve(requests: Connection, exits: Connection, launcher: int) -> None:
    """The server's life, which the launcher ends. It never unblocks the stop signals."""
    system.die_with_parent(launcher)
    atexit._clear()  # these are the launcher's
    if cuda.driver_is_started():  # only in a fork does torch tell that the parent has counted the GPUs
        return
    system.raise_open_file_limit()  # as the launcher is about to
    running: list[BaseProcess] = []
    while True:
        # A loader's workers hold their rank's sentinel too, so a rank's end may not wake us.
        ready = wait([requests, *(each.sentinel for each in running)], _POLL if running else None)
        for process in [each for each in running if each.exitcode is not None]:
            running.remove(process)
            exits.send((process.pid, process.exitcode))
        if requests not in ready:
            continue
        request: _Request | None = requests.recv()
        if request is None:
            requests.send(True)
            continue
        context = multiprocessing.get_context("fork")
        running.append(context.Process(target=_begin, args=(request, requests, exits), name=request.name))
        running[-1].start()
        requests.send(running[-1].pid)


def _begin(request: _Request, *servers_pipes: Connection) -> None:
    for pipe in servers_pipes:
        pipe.close()
    sys.path[:] = request.path
    os.chdir(request.directory)
    os.environ.clear()
    os.environ.update(request.environment)
    request.target(*request.args)
