"""The check that the ranks make together: an all-reduce on the backend that a run would use."""

import json
import time
from collections import Counter
from dataclasses import asdict
from typing import cast

import torch
import torch.distributed as dist

from harness.commands.doctor.findings import Finding, size_text
from harness.distributed.guard import Guard
from harness.distributed.world import World
from harness.errors import RunError
from harness.layout import name_ranks
from harness.training.stopping import StopRequest

RESULT_KEY = "doctor/network"

_ELEMENTS = {"cpu": 2**22, "cuda": 2**26}
_REPEATS = 3
_SLOW_FOR_NCCL = 2e9
"""Bytes a second. Below this, NCCL has most likely fallen back on plain sockets."""


def check_network(world: World, stop: StopRequest) -> None:
    """The work of each rank. Rank 0 leaves the findings in the store."""
    findings = _gpus(world) if world.device.type == "cuda" else []
    world.guard.begin("an all-reduce")
    # Small whole numbers, whose sum is exact in any order.
    pattern = (torch.arange(_ELEMENTS[world.device.type], device=world.device) % 7).float()
    data = pattern + world.rank
    dist.all_reduce(data, group=world.replication)
    if not torch.equal(data, world.size * pattern + sum(range(world.size))):
        raise RunError("an all-reduce gave a wrong sum")
    world.control.barrier()
    started = time.perf_counter()
    for _ in range(_REPEATS):
        dist.all_reduce(data, group=world.replication)
    data[0].item()  # waits for the device
    findings.append(_bandwidth(world, data.nbytes, (time.perf_counter() - started) / _REPEATS))
    if world.rank == 0:
        cast(Guard, world.guard).board.store.set(RESULT_KEY, json.dumps(list(map(asdict, findings))))


def _bandwidth(world: World, size: int, seconds: float) -> Finding:
    text = f"the sum is right on {world.size} rank(s) over {'NCCL' if world.uses_nccl else 'gloo'}"
    if world.size == 1:
        return Finding("all-reduce", "ok", text)
    # What each link carries in a ring, which is the figure that nccl-tests call bus bandwidth.
    rate = 2 * (world.size - 1) / world.size * size / seconds
    text += f"; {rate / 1e9:.2f} GB/s of bus bandwidth for {size_text(size)}"
    if world.uses_nccl and rate < _SLOW_FOR_NCCL:
        remedy = "see with NCCL_DEBUG=INFO whether NCCL found InfiniBand and NVLink; check NCCL_IB_HCA"
        return Finding("all-reduce", "warning", text, remedy)
    return Finding("all-reduce", "ok", text)


def _gpus(world: World) -> list[Finding]:
    free, total = torch.cuda.mem_get_info(world.device)
    name = f"{torch.cuda.get_device_name(world.device)} of {size_text(total)}"
    everyone = world.control.all_gather_object((name, free / total))
    kinds = Counter(name for name, _ in everyone)
    findings = [Finding("GPUs", "ok", ", ".join(f"{count} x {name}" for name, count in kinds.items()))]
    if busy := [rank for rank, (_, share) in enumerate(everyone) if share < 0.75]:
        text = f"over a quarter of the memory of {name_ranks(busy)} is taken"
        findings.append(Finding("GPUs", "warning", text, "find the other processes with `nvidia-smi`"))
    return findings
