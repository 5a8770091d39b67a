"""The processes of one launcher's ranks."""

import atexit
import gc
import multiprocessing
import os
import pickle
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import connection, resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any, Literal

import cloudpickle
import psutil

from harness.compat import cuda, system
from harness.errors import PipelineError
from harness.launch.rank import Job, run_rank
from harness.training.stopping import STOP_SIGNALS


@contextmanager
def _fit_to_fork() -> Iterator[None]:
    """A fork would wait for threads that it does not have: OpenMP's, and those of objects that are garbage by now."""
    system.stop_openmp_threads()
    frozen = gc.get_freeze_count()
    gc.freeze()
    try:
        yield
    finally:
        if not frozen:
            gc.unfreeze()


def start_method(job: Job) -> Literal["fork", "spawn"]:
    """Forking spares each rank seconds of imports, but a fork cannot use a CUDA driver that its parent has started."""
    can_fork = system.LINUX and job.gpus is None and not cuda.driver_is_started()
    return "fork" if can_fork else "spawn"


def _run_forked(job: Job, *arguments: Any) -> None:
    atexit._clear()  # these are the launcher's
    run_rank(job, *arguments)


def _run_spawned(pickled_job: bytes, *arguments: Any) -> None:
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

    def __init__(self, job: Job, ranks: Iterable[int]) -> None:
        context: Any = multiprocessing.get_context(start_method(job))
        spawns = context.get_start_method() == "spawn"
        if spawns:
            resource_tracker.ensure_running()  # or the first spawn starts it, which unblocks the signals below
        target, payload = (_run_spawned, _pickled(job)) if spawns else (_run_forked, job)
        launcher = os.getpid(), multiprocessing.get_start_method(allow_none=True)
        self._by_rank: dict[int, BaseProcess] = {
            rank: context.Process(target=target, args=(payload, rank, *launcher), name=f"rank-{rank}") for rank in ranks
        }

    def __enter__(self) -> "Processes":
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until each rank has its handlers
        try:
            with _fit_to_fork():
                for process in self._by_rank.values():
                    process.start()
        except BaseException:
            self.__exit__()
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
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
        connection.wait([each.sentinel for each in self._by_rank.values() if each.exitcode is None], timeout)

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
