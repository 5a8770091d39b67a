"""`harness run` and `harness.Trainer` against a plain Lightning DDP script: the start, and the steady step."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch

from tests.benchmarks import workload
from tests.benchmarks.timing import Comparison, in_turns, parser, report

WARM_UP, LAUNCHES, TURNS, TURN_SECONDS = 20, 3, 12, 0.5
SHORT, WIDTH, STEP = {"width": 8, "repeats": 1}, 256, 0.05
PLAIN, SCRIPT, RUN, AS_ON_GPUS = "Lightning", "harness.Trainer", "harness run", "harness run as on GPUs"


class Job:
    def __init__(self, process, out):
        self.process, self.out, self.started = process, out, time.monotonic()

    def ends(self, at_least=0):
        """When each step so far ended."""
        while len(lines := self.out.read_text().split("\n")[:-1]) < at_least:
            assert self.process.poll() is None, self.out.with_name("log").read_text()
            time.sleep(0.1)
        return list(map(float, lines))

    def send(self, number):
        os.killpg(self.process.pid, number)

    def step(self):
        """Let the suspended job run for a turn, and return its mean step, without the one that was interrupted."""
        before = len(self.ends())
        self.send(signal.SIGCONT)
        time.sleep(TURN_SECONDS)
        ends = self.ends(before + 4)[before + 1 :]
        self.send(signal.SIGSTOP)
        return (ends[-1] - ends[0]) / (len(ends) - 1)


@contextmanager
def running(way, size, **trainer):
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        (out := Path(scratch, "ends")).touch()
        model, trainer = {"out": str(out), **size}, {"max_epochs": 1000, **trainer}
        if way in (PLAIN, SCRIPT):
            package = "lightning.pytorch" if way == PLAIN else "harness"
            command = [workload.__file__, package, json.dumps(model), json.dumps(trainer)]
        else:
            model["_target_"] = "workload.Workload" if way == RUN else "with_driver.Workload"
            pipeline = {"model": model, "data": {"_target_": "workload.Rows"}, "trainer": trainer}
            Path(scratch, "job.yaml").write_text(json.dumps(pipeline))
            command = ["-m", "harness", "run", "job.yaml"]
        paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths}
        command = [sys.executable, *command]
        with subprocess.Popen(command, cwd=scratch, env=env, stdout=log, stderr=log, process_group=0) as process:
            job = Job(process, out)
            try:
                yield job
            finally:
                job.send(signal.SIGKILL)


def report_all(label, targets, peer, times):
    for (way, target), ours in zip(targets.items(), times, strict=True):
        result = Comparison(ours, peer).inverse()
        report(f"{label}, {way}: times as long", result, f"{target:.2f}", result.speedup <= target)


def first_step(devices, targets):
    def seconds(way):
        with running(way, SHORT, accelerator="cpu", devices=devices) as job:
            return job.ends(1)[0] - job.started

    peer, *ours = in_turns(*(partial(seconds, way) for way in (PLAIN, *targets)), repeats=5)
    report_all(f"first step, {devices} ranks", targets, peer, ours)


def steady_turns(ways, size, trainer):
    """The jobs stay alive and take turns, the others suspended while one runs, so all meet the same machine."""
    with ExitStack() as stack:
        jobs = [stack.enter_context(running(way, size, devices=2, **trainer)) for way in ways]
        for job in jobs:
            job.ends(1)
        for job in jobs:
            job.send(signal.SIGSTOP)
        for job in jobs:
            while len(job.ends()) < WARM_UP:
                job.step()
        return in_turns(*(job.step for job in jobs), repeats=TURNS)


def steady_step(label, size, targets, **trainer):
    launches = [steady_turns((PLAIN, *targets), size, trainer) for _ in range(LAUNCHES)]
    peer, *ours = ([seconds for turns in way for seconds in turns] for way in zip(*launches, strict=True))
    report_all(label, targets, peer, ours)


def lasting(seconds, device):
    """The size of a net whose forward and backward passes take about that long on this machine."""
    net, repeats = workload.Workload("", WIDTH, 1).net.to(device), 50

    def passes():
        x = y = torch.randn(32, 128, device=device)
        for _ in range(repeats):
            y = x + net(y)
        y.square().mean().backward()

    return {"width": WIDTH, "repeats": round(repeats * seconds / min(timeit.repeat(passes, number=1, repeat=20)))}


def fifty_ms(device, batches):
    """A tenth of the step is left for the loop, the all-reduce and the optimizer."""
    size, label = lasting(0.9 * STEP / batches, device), f"50 ms step of {batches} batch{'es' * (batches > 1)}"
    steady_step(label, size, {RUN: 1.0, SCRIPT: 1.0}, accelerator=device, accumulate_grad_batches=batches)


def main():
    command = parser(__doc__)
    command.add_argument("--only", choices=("start", "short", "steady"), help="measure one kind of row")
    arguments = command.parse_args()
    torch.set_num_threads(1)
    if arguments.only in (None, "start"):
        first_step(2, {RUN: 0.6})
        first_step(4, {RUN: 0.6, AS_ON_GPUS: 0.75})
    if arguments.only in (None, "short"):
        steady_step("shortest step", SHORT, {RUN: 1.10}, accelerator=arguments.device)
    if arguments.only in (None, "steady"):
        for batches in (1, 4):
            fifty_ms(arguments.device, batches)


if __name__ == "__main__":
    main()
