"""The thread that talks to the store, so that training never does."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from harness_plugins.mirror.copying import Copy

_RETRY_SECONDS = 30

log = logging.getLogger(__name__)


class Uploader:
    """Updates a copy whenever it is woken. Checkpoints that come faster than the store takes them are skipped."""

    def __init__(self, folder: Path, url: str, also: tuple[str, ...]) -> None:
        self.new_copy = partial(Copy, folder, url, also)
        self.is_reachable = True
        """False from a failure until the next update that succeeds."""
        self.was_refused = False
        """Whether the present job has been told that the copy is not for it to write to."""
        self._url = url
        self._copy: Copy | None = None
        self._woken, self._busy, self._starting = threading.Event(), threading.Lock(), threading.Lock()
        self._thread: threading.Thread | None = None

    def wake(self) -> None:
        with self._starting:
            self._woken.set()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="harness-mirror", daemon=True)
                self._thread.start()

    def finish(self, seconds: float) -> None:
        """Bring the copy up to date, or raise the reason why that could not be done in time."""
        with self._starting:
            self._thread = None  # the thread ends when it sees this, since the run folder is about to be let go
            self._woken.set()
        within(seconds, lambda: self._update(is_overtaken=lambda: False))

    def _run(self) -> None:
        while True:
            self._woken.wait(None if self.is_reachable else _RETRY_SECONDS)
            with self._starting:
                if self._thread is not threading.current_thread():
                    return
                self._woken.clear()
            try:
                self._update(self._woken.is_set)
            except Exception as error:  # noqa: BLE001 - each store's library has exceptions of its own
                if self.is_reachable and not (isinstance(error, FileNotFoundError) and self._woken.is_set()):
                    log.warning(
                        "The mirror %s is behind (%s). Training goes on, and it keeps trying.", self._url, error
                    )
                    self.is_reachable = False

    def _update(self, is_overtaken: Callable[[], bool]) -> None:
        with self._busy:
            self._copy = self._copy or self.new_copy()
            self._copy.update(is_overtaken)
        if not self.is_reachable:
            log.info("The mirror %s has caught up.", self._url)
        self.is_reachable = True


uploader = cache(Uploader)
"""One for each run in a process, so that the next stage does not wait for the last one's files, nor race with them."""
os.register_at_fork(after_in_child=uploader.cache_clear)


def within(seconds: float, work: Callable[[], None]) -> None:
    """Do `work`, but stop waiting for it after `seconds`. A store's own timeouts and retries can take many minutes."""
    done: Future[None] = Future()

    def run() -> None:
        try:
            work()
            done.set_result(None)
        except Exception as error:  # noqa: BLE001 - it is raised below
            done.set_exception(error)

    threading.Thread(target=run, name="harness-mirror", daemon=True).start()
    with suppress(TimeoutError):
        done.exception(seconds)
    if not done.done():
        raise TimeoutError(f"not done after {seconds:g} s")
    done.result()
