"""`timing.jsonl`: where a stage's time goes. The loggers get the same figures, and `metrics.jsonl` none."""

import json
import resource
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from harness.distributed.world import World
from harness.training.reporting.loggers import MetricsFile
from harness.training.stopwatch import Stopwatch, Tally

TIMING = "timing.jsonl"
_SHORTEST, _LONGEST = 1.0, 10.0
"""Seconds between two lines. They grow with the time that the stage has run."""
_NOT_LOGGED = ("step", "total_steps", "steps", "time", "provisional")
_MICROSECONDS = 10**6


class Timing:
    """Turns the ranks' tallies into lines, which rank 0 writes. Without a `folder` it records nothing.

    The ranks compare their figures by one maximum: all of them `offer` integers, and `take` the largest of each. In
    training these ride on the all-reduce that ends every step.
    """

    def __init__(self, watch: Stopwatch, world: World, replicas: int, folder: Path | None) -> None:
        self._watch, self._world, self._replicas = watch, world, replicas
        self._path = folder / TIMING if folder else None
        self._began = self._written = time.perf_counter()
        self._step = self._line_step = 0
        self._memory = [0, 0]
        self._is_due = self._warms_up = True
        self._total: Callable[[], int | None] = lambda: None

    @property
    def records(self) -> bool:
        return self._path is not None

    def start(self, step: int, total: Callable[[], int | None]) -> None:
        self._step = self._line_step = step
        self._total, self._watch.tally, self._began = total, Tally(), time.perf_counter()

    def count(self, module: LightningModule, samples: int) -> None:
        """A batch is done, and with it `samples` on all replicas together."""
        if self.records:
            tally, flops = self._watch.tally, getattr(module, "flops_per_batch", None)
            tally.samples += samples
            if flops is not None and getattr(flops, "is_cpu", True):  # reading a device's tensor would wait for it
                tally.flops += float(flops)

    def offer(self) -> list[int]:
        if not self.records:
            return []
        tally, world, now = self._watch.tally, self._world, time.perf_counter()
        if self._is_due:  # asking CUDA's allocator takes too long for every step
            self._memory = _peak_memory(world.device)
        interval = min(max(tally.began - self._began, _SHORTEST), _LONGEST)
        own, data = (max(int(each * _MICROSECONDS), 0) for each in (tally.seconds - tally.waiting, tally.data))
        # The rank sits in the lowest digits, so that the maximum also tells whose it is.
        return [now - tally.began >= interval, own * world.size + world.rank, -own, data, *self._memory]

    def take(self, trainer: Trainer, step: int, largest: Sequence[int], *, last: bool = False) -> None:
        """A line is written one step after the time for it has come, so that all ranks have read their memory."""
        self._step = step
        if not self.records:
            return
        writes, self._is_due = self._is_due or last, bool(largest[0]) and not self._is_due
        if writes and step > self._line_step:
            tally, self._watch.tally = self._watch.tally, Tally()
            if self._world.rank == 0:
                self._write(trainer, self._line(tally, largest[1:], provisional=self._warms_up))
            self._line_step, self._warms_up = step, False

    def after_evaluating(self, trainer: Trainer, samples: int) -> None:
        """Evaluation has no collective to ride on, so until `finish` the lines hold rank 0's figures alone."""
        self.count(trainer.lightning_module, samples)
        self._step += 1
        now = time.perf_counter()
        if self.records and self._world.rank == 0 and (self._step == 1 or now - self._written >= _LONGEST):
            line = self._line(self._watch.tally, self.offer()[1:], provisional=True)
            self._write(trainer, {name: value for name, value in line.items() if "rank" not in name})
            self._written = now

    def finish(self, trainer: Trainer) -> None:
        """Write the last line. Collective."""
        if self.records:
            self._is_due, self._warms_up = True, False
            largest = torch.tensor(self.offer(), dtype=torch.int64, device="cpu")
            self._world.guard.begin("ending the stage", patient=True)
            self._world.control.all_reduce(largest, "max", label="the stage's timing")
            self.take(trainer, self._step, largest.tolist(), last=True)

    def _line(self, tally: Tally, largest: Sequence[int], *, provisional: bool) -> dict[str, Any]:
        slowest, fastest, data, host, device = largest
        own, rank = divmod(slowest, self._world.size)
        steps, seconds = self._step - self._line_step, max(tally.seconds, 1 / _MICROSECONDS)
        line: dict[str, Any] = {
            "step": self._step,
            "total_steps": self._total(),
            "time": round(time.time(), 3),
            "steps": steps,
            "provisional": provisional,
            "step_seconds": seconds / steps,
            "other_seconds": max(time.perf_counter() - tally.began - seconds, 0.0) / steps,
            "samples_per_second": tally.samples / seconds,
            "data_share": min(data / _MICROSECONDS / seconds, 1.0),
            "peak_host_bytes": host,
        }
        if self._world.device.type == "cuda":
            line["peak_device_bytes"] = device
        if tally.flops:
            line["flops_per_second"] = tally.flops * self._replicas / seconds
        if self._world.size > 1:
            line["slowest_rank"] = rank
            line["slowest_rank_share"] = min((own + fastest) / _MICROSECONDS / seconds, 1.0)
        return {name: _rounded(value) if name != "time" else value for name, value in line.items()}

    def _write(self, trainer: Any, line: dict[str, Any]) -> None:
        assert self._path is not None
        with self._path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            torn = file.read(1) not in (b"", b"\n")  # a machine may have crashed in the middle of a line
            file.write(b"\n" * torn + json.dumps(line).encode() + b"\n")
        figures = {f"timing/{name}": value for name, value in line.items() if name not in _NOT_LOGGED}
        for logger in trainer.loggers if trainer.log_every_n_steps else ():
            if not isinstance(logger, MetricsFile):
                logger.log_metrics(figures, step=trainer.logged_step)


def _rounded(value: Any) -> Any:
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _peak_memory(device: torch.device) -> list[int]:
    """In bytes: of this process, and of the tensors on its GPU."""
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [host, torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0]
