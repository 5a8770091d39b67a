"""Keeping a record up to date while the main thread does other work."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def repeating(update: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `update` in a thread, with `seconds` between the calls, for the length of the block."""
    over = threading.Event()

    def repeat() -> None:
        while not over.wait(seconds):
            with suppress(OSError):  # a disk that is full or away for a moment is no reason to end a run
                update()

    thread = threading.Thread(target=repeat, name="harness-records", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
