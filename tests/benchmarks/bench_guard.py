"""What the guard costs while shapes are steady, and how long each fault takes to end a job."""

import statistics
import tempfile
import threading
import time
from pathlib import Path

import torch

import harness
from harness.testing import run_ranks
from tests.benchmarks.timing import compare, parser, report
from tests.launch.faults import Faulty
from tests.models import Data
from tests.support import harness_cli, pipeline, target

CALLS, STEP, TIMEOUT = 20, 0.05, 5


def cost(context):
    """Checked against unchecked calls in CPU time, which waiting does not blur, and the watchdog's share."""
    group, tensor = context.groups["world"], torch.zeros(16)
    unguarded = harness.Group(group.ranks, group.rank, group.process_group)
    watchdog = next(thread for thread in threading.enumerate() if thread.name == "harness-guard")
    clock = time.pthread_getcpuclockid(watchdog.ident)

    def checked():
        group._checker.restart("step")
        for _ in range(CALLS):
            group.all_reduce(tensor)

    def unchecked():
        for _ in range(CALLS):
            unguarded.all_reduce(tensor)

    started, used = time.perf_counter(), time.clock_gettime(clock)
    result = compare(checked, unchecked, repeats=301, clock=time.thread_time)
    return result, (time.clock_gettime(clock) - used) / (time.perf_counter() - started)


def main():
    parser(__doc__).parse_args()
    (result, watchdog), _ = run_ranks(cost, 2)
    extra = statistics.median(ours - peer for ours, peer in zip(result.ours, result.peer, strict=True))
    share = extra / STEP + watchdog
    report(f"{CALLS} checked collectives: times the CPU of unchecked", result.inverse())
    report(f"with the watchdog ({watchdog:.2%}), of a 50 ms step", f"{share:.2%}", "2%", share <= 0.02)
    for fault, wait, waits in [
        *(
            ("raise", "backward", False),
            ("kill", "backward", False),
            ("shape", "group", False),
            ("order", "log", False),
        ),
        *(("stall", "backward", True), ("lock", "backward", True), ("skip", "raw", True)),
    ]:
        with tempfile.TemporaryDirectory() as scratch:
            model, guard = target(Faulty, fault=fault, wait=wait), {"timeout": TIMEOUT}
            path = pipeline(Path(scratch), 3, model=model, data=target(Data, size=48), guard=guard)
            assert harness_cli("run", path).status == 1
            seconds = time.time() - (Path(scratch) / "run/fit/struck").stat().st_mtime - TIMEOUT * waits
        report(f"{fault}: seconds to the end{', beyond the timeout' * waits}", f"{seconds:.1f}", "10", seconds <= 10)


if __name__ == "__main__":
    main()
