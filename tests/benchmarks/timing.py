"""Times a function against a peer in one run, so that the result says little about the machine's mood."""

import argparse
import statistics
import time
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Comparison:
    """Seconds a call, for each repeat."""

    ours: list[float]
    peer: list[float]
    inverted: bool = False

    @property
    def speedup(self):
        """How many times as fast ours is: the median over the repeats."""
        return statistics.median(self._ratios)

    @property
    def spread(self):
        """The lower and the upper quartile of that ratio."""
        low, _, high = statistics.quantiles(self._ratios, n=4)
        return low, high

    def inverse(self):
        """With `speedup` saying how many times as long ours takes."""
        return Comparison(self.ours, self.peer, not self.inverted)

    @property
    def _ratios(self):
        return [ours / peer if self.inverted else peer / ours for ours, peer in zip(self.ours, self.peer, strict=True)]

    def __str__(self):
        ours, peer = (statistics.median(times) * 1e3 for times in (self.ours, self.peer))
        return "{:.2f} ({:.2f} to {:.2f}); {:.5g} ms against {:.5g} ms".format(self.speedup, *self.spread, ours, peer)


def compare(ours, peer, *, repeats=21, calls=1, device="cpu", clock=time.perf_counter):
    """Time `calls` calls of each function, `repeats` times, after one round that is not counted.

    On a busy machine, `clock=time.thread_time` steadies single-threaded work.
    """

    def measure(function):
        _synchronize(device)
        start = clock()
        for _ in range(calls):
            function()
        _synchronize(device)
        return (clock() - start) / calls

    measure(peer), measure(ours)
    return alternate(lambda is_ours: measure(ours if is_ours else peer), repeats=repeats)


def alternate(measure, *, repeats):
    """Collect `measure(True)`, our seconds, and `measure(False)`, the peer's. They take turns in going first."""
    times = {True: [], False: []}
    for repeat in range(repeats):
        for is_ours in (False, True) if repeat % 2 else (True, False):
            times[is_ours].append(measure(is_ours))
    return Comparison(times[True], times[False])


def in_turns(*measures, repeats):
    """The seconds that each of `measures` returns, `repeats` times. They take turns in going first."""
    times = [[] for _ in measures]
    for repeat in range(repeats):
        for turn in range(len(measures)):
            index = (repeat + turn) % len(measures)
            times[index].append(measures[index]())
    return times


def parser(description):
    """The command line that all benchmarks share."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--device", default="cpu", help="where the tensors live: cpu or cuda")
    return result


def report(label, result, target=None, met=None):
    verdict = "" if target is None else f"  [target {target}: {'met' if met else 'MISSED'}]"
    print(f"{label:<56} {result}{verdict}", flush=True)


def _synchronize(device):
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)
