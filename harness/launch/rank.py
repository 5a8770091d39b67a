"""The life of one rank's process."""

import atexit
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import torch
from lightning.fabric.utilities import rank_zero_only as fabric_rank_zero_only
from lightning.pytorch.utilities import rank_zero_only

from harness.compat import system
from harness.distributed.guard import Guard
from harness.distributed.guard.board import Address
from harness.distributed.guard.stacks import rank_root
from harness.distributed.world import World
from harness.launch import dumps, output
from harness.layout import Place
from harness.pipeline import GuardSettings
from harness.training.reporting import experiments
from harness.training.stopping import STOP_SIGNALS, Stopped, StopRequest


@dataclass(frozen=True)
class Job:
    """What all ranks of a job are given."""

    work: Callable[[World, StopRequest], None] | None
    """`None` where each rank runs a script of the user's."""
    address: Address
    places: Sequence[Place]
    guard: GuardSettings
    logs: Path
    on_loopback: bool
    gpus: Sequence[int] | None = None
    """The device index for each local rank; `None` on the CPU."""
    quiet: bool = False
    """Whether rank 0 too writes only to its log."""

    @property
    def uses_nccl(self) -> bool:
        """NCCL refuses ranks that share a GPU, so those send their CUDA tensors through gloo."""
        return self.gpus is not None and len(set(self.gpus)) == len(self.gpus)

    def log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"


@rank_root
def run_rank(job: Job, rank: int, parent: int, start_method: str | None) -> NoReturn:
    """Join the job, do its work, and exit. `parent` is a process id, and `start_method` the launcher's."""
    system.die_with_parent(parent)
    multiprocessing.set_start_method(start_method, force=True)  # or a spawned rank would spawn its loaders' workers
    log = output.to_log(job.log(rank), keep_terminal=rank == 0 and not job.quiet)
    dumps.offer()
    _set_environment(job, rank)
    guard = Guard(job.address, rank, len(job.places), job.guard, log, job.logs)
    guard.start()
    stop = StopRequest(guard)
    stop.listen()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    status, inherited_run = 0, experiments.current_run()
    try:
        world = World.join(job.address, job.places, _take_device(job, rank), guard, nccl=job.uses_nccl)
        try:
            assert job.work is not None
            job.work(world, stop)
        except Stopped:
            guard.board.store.set("stopped", "")
            experiments.abandon(inherited_run, preempted=True)
        guard.begin("shutting down", patient=True)
        world.control.barrier()
    except BaseException as error:  # noqa: BLE001 - reported in full; sys.exit() in one rank is a fault too
        guard.report(error)
        status = 1
        experiments.abandon(inherited_run, preempted=False)
    guard.board.store.add(f"done/{rank}", 1)  # unlike `set`, this returns only once the store has it
    _leave(status)


def _leave(status: int) -> NoReturn:
    """Exit without unwinding threads and process groups, which can hang once a peer is gone."""
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _set_environment(job: Job, rank: int) -> None:
    place = job.places[rank]
    neighbours = sum(other.node == place.node for other in job.places)
    numbers = {"RANK": rank, "WORLD_SIZE": len(job.places), "LOCAL_RANK": place.local_rank}
    numbers |= {"LOCAL_WORLD_SIZE": neighbours, "NODE_RANK": place.node}
    os.environ.update({name: str(number) for name, number in numbers.items()})
    rank_zero_only.rank = fabric_rank_zero_only.rank = rank  # type: ignore[attr-defined]
    if job.on_loopback:
        for name in system.INTERFACE_VARIABLES:
            os.environ[name] = system.LOOPBACK_INTERFACE
    share = _threads(sum(other.host == place.host for other in job.places))
    # Even an unchanged number is set. That renews a fork's thread pool now, before gloo's or autograd's threads
    # could try to do so at the same time, which ends in torch's "Invalid thread pool!".
    torch.set_num_threads(torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else share)


def _threads(ranks_on_host: int) -> int:
    """This rank's share of the cores. Where Slurm runs a task for each rank, it has done the sharing."""
    one_task_a_rank = os.environ.get("SLURM_STEP_NUM_TASKS") == os.environ["WORLD_SIZE"]
    if one_task_a_rank and "SLURM_CPUS_PER_TASK" in os.environ:
        return min(int(os.environ["SLURM_CPUS_PER_TASK"]), system.usable_cores())
    return max(system.usable_cores() // ranks_on_host, 1)


def _take_device(job: Job, rank: int) -> torch.device:
    if job.gpus is None:
        return torch.device("cpu")
    device = torch.device("cuda", job.gpus[job.places[rank].local_rank] if torch.cuda.device_count() > 1 else 0)
    torch.cuda.set_device(device)
    return device
