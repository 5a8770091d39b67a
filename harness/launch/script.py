"""A script's process as a rank: alone, or joining the others that Lightning, torchrun or srun has started."""

import atexit
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from subprocess import Popen
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from harness.compat import system
from harness.distributed.world import World
from harness.errors import RunError
from harness.launch import dumps
from harness.launch.cluster import Cluster
from harness.launch.peer_guard import PeerGuard
from harness.launch.rank import Job
from harness.launch.rendezvous import Rendezvous
from harness.pipeline import GuardSettings
from harness.training.lightning.launchers import PARENT_VARIABLE
from harness.training.lightning.trainer import SearchEnded
from harness.training.stopping import Stopped


@contextmanager
def alone(device: torch.device, *, with_process_group: bool) -> Iterator[World]:
    """The world of one call on one device. Code that asks for DDP may use `torch.distributed` even so."""
    if not with_process_group or dist.is_initialized():
        yield World.alone(device)
        return
    with system.environment(dict.fromkeys(system.INTERFACE_VARIABLES, system.LOOPBACK_INTERFACE)):
        try:
            yield World.alone(device, dist.HashStore())
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()


class Membership:
    """This process's place in a job of several ranks. As under Lightning, it lasts until the script ends."""

    current: ClassVar["Membership | None"] = None

    def __init__(
        self, cluster: Cluster, settings: GuardSettings, facts: Mapping[str, Any], children: Mapping[int, Popen[bytes]]
    ) -> None:
        parent = int(os.environ.pop(PARENT_VARIABLE, 0)) or None
        if parent:
            system.die_soon_after_parent(parent)
        if cluster.on_loopback:
            for name in system.INTERFACE_VARIABLES:
                os.environ.setdefault(name, system.LOOPBACK_INTERFACE)
        self._rendezvous = Rendezvous(cluster, settings.setup_timeout, facts, lambda: _refuse_exits(children))
        try:
            self._rendezvous.__enter__()  # never left, since the store must last as long as this process
        except BaseException:
            for child in children.values():
                child.kill()
                child.wait()
            raise
        self.cluster, self._pid = cluster, os.getpid()
        address, places = self._rendezvous.address, self._rendezvous.places
        self._scratch = Path(tempfile.gettempdir()) / f"harness-{address.prefix[:12]}"
        self._job = Job(None, address, places, settings, self._scratch, cluster.on_loopback)
        self._world: World | None = None
        self._default_group: dist.ProcessGroup | None = None
        dumps.offer()
        self._guard = PeerGuard(self._job, cluster.ranks.start, children, parent)
        self._guard.start()
        atexit.register(self.leave)
        Membership.current = self

    @contextmanager
    def call(
        self, stage: str, settings: GuardSettings, logs: Path | None, device: torch.device, *, nccl: bool
    ) -> Iterator[World]:
        """The world for one call of a Trainer. Without `logs`, a failure's traces go to a temporary folder."""
        if self._guard.failed:
            raise RunError("this job has failed, and its other ranks are gone; start the script again")
        self._guard.enter_call(stage, settings, logs or self._scratch)
        try:
            if self._world is None or dist.group.WORLD is not self._default_group or self._world.device != device:
                self._world = World.join(self._job.address, self._job.places, device, self._guard, nccl=nccl)
                self._default_group = dist.group.WORLD
            yield self._world
            self._guard.begin("ending the stage", patient=True)
            self._world.control.barrier()  # or rank 0 could exit, and the store with it, while others are in the call
        except (Stopped, SearchEnded):  # all ranks have agreed on these
            raise
        except BaseException as error:
            self._world = None  # the ranks may have stopped at different collectives
            self._guard.handle(error)
            raise
        finally:
            self._guard.leave_call()

    def report_to(self, record: Callable[[int, str], None]) -> None:
        """Until the next call, `record` is given the exit status and the report if the guard ends the job."""
        self._guard.on_end = record

    def leave(self) -> None:
        if os.getpid() != self._pid or Membership.current is not self:
            return
        Membership.current = None
        status = self._guard.leave()
        if self._guard.failed and torch.cuda.is_initialized():  # NCCL's destructors wait for peers that are gone
            status = 1
        if status and not hasattr(sys, "last_value"):  # an exit handler has no other way to set the status
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)
        if dist.is_initialized() and self._world is not None and not self._guard.failed:
            dist.destroy_process_group()


def _refuse_exits(children: Mapping[int, Popen[bytes]]) -> None:
    for rank, child in children.items():
        if (code := child.poll()) is not None:
            raise RunError(f"rank {rank} exited with status {code} before it reached the Trainer; its output says why")
