"""The processes of one launcher's ranks."""

import atexit
import multiprocessing
import os
import pickle
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing import connection, resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any, Literal

import cloudpickle
import psutil

from harness.compat import cuda, system
from harness.errors import PipelineError
from harness.launch.fork_server import ForkServer, Served, fit_to_fork
from harness.launch.rank import Job, run_rank


def start_method(job: Job, server: ForkServer) -> Literal["fork", "server", "spawn"]:
    """Forking spares each rank seconds of imports, but a fork cannot use a CUDA driver that its parent has started."""
    if system.LINUX and job.gpus is None and not cuda.driver_is_started():
        return "fork"
    return "server" if server.can_serve() else "spawn"


def _run_forked(job: Job, *arguments: Any) -> None:
    atexit._clear()  # these are the launcher's
    run_rank(job, *arguments)


def _run_pickled(pickled_job: bytes, *arguments: Any) -> None:
    run_rank(pickle.loads(pickled_job), *arguments)


def _pickled(job: Job) -> bytes:
    """With cloudpickle, so that local functions and classes work whether ranks are forked or spawned."""
    try:
        pickled: bytes = cloudpickle.dumps(job)
    except (pickle.PicklingError, TypeError) as error:
        raise PipelineError(
            f"ranks are spawned where CUDA is in use, and what they are given does not pickle ({error}); "
            "open files, locks and connections in a hook, not in a plugin's constructor"
        ) from error
    return pickled


class Processes:
    """Starts ranks on entry, and leaves none of them, nor any of their children, on exit."""

    def __init__(self, job: Job, ranks: Iterable[int], server: ForkServer | None = None) -> None:
        server = server or ForkServer()
        method = start_method(job, server)
        if method != "server":
            server.close()
        if method == "spawn":
            resource_tracker.ensure_running()  # or the first spawn starts it, which unblocks the stop signals
        context: Any = server if method == "server" else multiprocessing.get_context(method)
        target, payload = (_run_forked, job) if method == "fork" else (_run_pickled, _pickled(job))
        parent = server.pid or os.getpid(), multiprocessing.get_start_method(allow_none=True)
        self._by_rank: dict[int, BaseProcess | Served] = {
            rank: context.Process(target=target, args=(payload, rank, *parent), name=f"rank-{rank}") for rank in ranks
        }

    def __enter__(self) -> "Processes":
        try:
            with fit_to_fork():
                for process in self._by_rank.values():
                    process.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        started = {rank: process for rank, process in self._by_rank.items() if process.pid is not None}
        for rank in started:
            for member in self.family(rank):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        for process in started.values():
            process.join()

    def exits(self) -> dict[int, int]:
        """The exit status of each rank that has ended; a signal's is negative."""
        return {rank: code for rank, process in self._by_rank.items() if (code := process.exitcode) is not None}

    def wait(self, timeout: float) -> None:
        """Until a rank ends, at most for `timeout` seconds."""
        connection.wait({each.sentinel for each in self._by_rank.values() if each.exitcode is None}, timeout)

    def send(self, number: int, rank: int) -> None:
        for process in self.family(rank)[:1]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def family(self, rank: int) -> list[psutil.Process]:
        """A running rank's process, and then its descendants."""
        if self._by_rank[rank].exitcode is None:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(self._by_rank[rank].pid)
                return [process, *process.children(recursive=True)]
        return []
