"""A loader's workers outlast the signal that asks their rank to finish a step, but do not outlast the rank.

Terminals and schedulers send that signal to every process of a job. A `worker_init_fn` would come too late for it: a
spawned worker imports torch for seconds before it gets there, and does so in every epoch. So a worker starts with the
stop signals blocked. The programs that its dataset runs inherit the block, or a decoder would end in the middle of a
sample that the last step still trains on.
"""

import multiprocessing
import os
import signal
import subprocess
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from multiprocessing.process import BaseProcess

from harness.compat import system, workers
from harness.training.stopping import stop_signals_blocked

_SECONDS_TO_END = 2


def shielding_workers() -> AbstractContextManager[object]:
    """Shield the workers that any `DataLoader` starts meanwhile, even one that is hidden in another loader."""
    return workers.starting_through(_start) if system.LINUX else nullcontext()


def _start(worker: BaseProcess, start: Callable[[], None]) -> None:
    workers.run_first(worker, _shield)
    with workers.creating_within(worker, stop_signals_blocked):
        start()
    workers.terminate_with(worker, partial(_terminate, weakref.proxy(worker)))


def _terminate(worker: BaseProcess) -> None:
    """Stands in for `worker.terminate`, whose SIGTERM would do nothing. torch reports a killed worker as a failure."""
    if worker.is_alive() and worker.pid is not None:
        os.kill(worker.pid, signal.SIGRTMIN)
        worker.join(_SECONDS_TO_END)
        worker.kill()


def _shield() -> None:
    """Runs in the worker."""
    signal.signal(signal.SIGRTMIN, lambda *_: os._exit(0))
    # A dataset that terminates one of its programs would otherwise wait for it for ever.
    subprocess.Popen.terminate = subprocess.Popen.kill  # type: ignore[method-assign]
    threading.Thread(target=_follow_rank, args=(os.getppid(),), daemon=True).start()


def _follow_rank(parent: int) -> None:
    """End the worker once its rank is gone.

    A forked worker's siblings keep its rank's sentinel open, so its `parent` is watched too. Under `forkserver` that
    is the server and not the rank.
    """
    rank = multiprocessing.parent_process()
    assert rank is not None
    while os.getppid() == parent and rank.is_alive():
        rank.join(0.5)
    os._exit(0)
