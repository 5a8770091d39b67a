"""One rank's clocks, which the loops and the loaders run. They are the host's, so no device is waited for."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch


@dataclass
class Tally:
    """What a stretch of steps has taken and done."""

    seconds: float = 0.0
    """In steps, without validation, saving and the hooks around an epoch."""
    data: float = 0.0
    """The part of that spent in loaders."""
    waiting: float = 0.0
    """The part of that spent waiting for other ranks."""
    samples: int = 0
    flops: float = 0.0
    began: float = field(default_factory=time.perf_counter)


class _Span:
    """A context that hands the time that passed on its clock to `add`. Within itself, it counts once."""

    def __init__(self, clock: Callable[[], float], add: Callable[[float], None]) -> None:
        self._clock, self._add = clock, add
        self._began, self.depth = 0.0, 0

    def start(self) -> None:
        self.depth += 1
        if self.depth == 1:
            self._began = self._clock()

    def lap(self) -> None:
        """Hand over the time so far, and run on."""
        began, self._began = self._began, self._clock()
        self._add(self._began - began)

    __enter__ = start

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        if not self.depth:
            self.lap()


def _idle_time() -> float:
    return time.perf_counter() - time.thread_time()


class Stopwatch:
    """Adds up a `Tally`, which `Timing` takes now and then. `loading` and `among_ranks` count only while `stepping`."""

    def __init__(self, device: torch.device) -> None:
        self.tally = Tally()
        self.stepping = _Span(time.perf_counter, self._add_step)
        self.loading = _Span(time.perf_counter, self._add_data)
        # A CPU rank sleeps while it waits, so what it computes in between can be told apart. CUDA waits by spinning.
        self.among_ranks = _Span(_idle_time if device.type == "cpu" else time.perf_counter, self._add_wait)
        """Around code that may wait for other ranks."""

    def _add_step(self, seconds: float) -> None:
        self.tally.seconds += seconds

    def _add_data(self, seconds: float) -> None:
        self.tally.data += seconds if self.stepping.depth else 0.0

    def _add_wait(self, seconds: float) -> None:
        self.tally.waiting += seconds if self.stepping.depth else 0.0
