"""A loader's workers outlast the signal that asks their rank to finish a step, but do not outlast the rank.

Terminals and schedulers send that signal to every process of a job. A `worker_init_fn` would come too late to block
it: a spawned worker imports torch for seconds before it gets there, and does so in every epoch. So a worker inherits
the block from the thread that starts it.
"""

import copy
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from harness.compat import loaders, system
from harness.training.stopping import STOP_SIGNALS, stop_signals_blocked


def shield_workers(loader: DataLoader[Any]) -> None:
    """Give the loader a copy of its `multiprocessing_context` that starts shielded workers, unless it has one."""
    if not loader.num_workers:
        unshield_workers(loader)  # torch refuses a context where there are no workers
    elif system.LINUX and _shield_of(loader) is None:
        users = loader.multiprocessing_context
        context: Any = copy.copy(users or multiprocessing.get_context())
        context.Process = _ShieldedProcess(users)
        loader.multiprocessing_context = context


def unshield_workers(loader: DataLoader[Any]) -> None:
    """Give the loader back the context that the user gave it."""
    shield = _shield_of(loader)
    if shield is not None:
        loader.multiprocessing_context = shield.users if loader.num_workers else None


@dataclass(frozen=True)
class _ShieldedProcess:
    """Stands in for a context's `Process`."""

    users: Any

    def __call__(self, target: Callable[..., None], args: tuple[Any, ...]) -> Any:
        process: Any = (self.users or multiprocessing).Process(target=_work, args=(target, *args))
        process.start = partial(_start, process)
        return process


def _shield_of(loader: DataLoader[Any]) -> _ShieldedProcess | None:
    process = getattr(loader.multiprocessing_context, "Process", None)
    return process if isinstance(process, _ShieldedProcess) else None


def _start(process: Any) -> None:
    del process.start  # which uncovers the method
    with stop_signals_blocked(), loaders.separate_forkserver():
        process.start()


def _work(loop: Callable[..., None], *args: Any) -> None:
    threading.Thread(target=_follow_rank, args=(os.getppid(),), daemon=True).start()
    loop(*args)


def _follow_rank(parent: int) -> None:
    """End the worker once its rank signals it or is gone.

    A forked worker's siblings keep its rank's sentinel open, so its `parent` is watched too. Under `forkserver` that
    is the server and not the rank.
    """
    rank = multiprocessing.parent_process()
    assert rank is not None
    while os.getppid() == parent and rank.is_alive():
        received = signal.sigtimedwait(STOP_SIGNALS, 0.5)
        if received is not None and received.si_pid == rank.pid:
            break
    os._exit(0)
