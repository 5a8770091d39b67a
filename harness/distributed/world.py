"""This rank among all ranks: the one place where process groups are made."""

import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from harness.compat import recorder
from harness.compat.collectives import creating_groups, new_group
from harness.distributed.group import Group
from harness.distributed.guard import Guard, Tracker
from harness.distributed.guard.board import Address
from harness.distributed.guard.calls import Call
from harness.distributed.guard.waits import BACKGROUND
from harness.errors import PipelineError
from harness.layout import Layout, Place, Ranks
from harness.pipeline import GuardSettings

T = TypeVar("T")

CONNECTING = "connecting the ranks"
"""The activity in which the backend sets up its first connections."""


def _last_resort(settings: GuardSettings) -> timedelta:
    """The backend's own timeout. The guard ends a stalled job well before it, with a report."""
    return timedelta(seconds=max(settings.timeout, settings.setup_timeout) * 2 + 60)


class World:
    """All ranks of a job, with their process groups, which are kept apart by purpose.

    A rank that skips a collective then waits where it can be seen, instead of pairing its gradients with a peer's
    metrics. The default group is left to the user's raw calls. All ranks must call these methods in the same order.
    """

    def __init__(
        self, places: Sequence[Place], device: torch.device, guard: Tracker, store: dist.Store | None, *, nccl: bool
    ) -> None:
        """Makes the default process group from `store`, unless there is no store or that group exists."""
        self.places, self.device, self.guard = tuple(places), device, guard
        self.rank, self.size = guard.rank, len(places)
        self.uses_nccl = nccl
        self._backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
        self._timeout = _last_resort(guard.settings)
        self._process_groups: dict[tuple[str, Ranks], dist.ProcessGroup] = {}
        self._groups: dict[tuple[str, Ranks], Group] = {}
        if store is not None and not dist.is_initialized():
            with creating_groups():
                dist.init_process_group(self._backend, None, self._timeout, self.size, self.rank, store)
        self.everyone = tuple(range(self.size))
        self.control = self._group("control", self.everyone)
        """For the core's and Lightning's agreements between hosts."""

    @classmethod
    def alone(cls, device: torch.device, store: dist.Store | None = None) -> "World":
        """A script's only process, which has no watchdog."""
        place = Place(0, 0, socket.gethostname())
        return cls([place], device, Tracker(0, GuardSettings()), store, nccl=device.type == "cuda")

    @classmethod
    def join(
        cls, address: Address, places: Sequence[Place], device: torch.device, guard: Guard, *, nccl: bool
    ) -> "World":
        """Connect to the other ranks of a job."""
        store = address.connect(_last_resort(guard.settings).total_seconds())
        recorder.enable()
        world = cls(places, device, guard, dist.PrefixStore(f"torch/{next(guard.numbers)}", store), nccl=nccl)
        if nccl:
            world._refuse_shared_gpus(str(torch.cuda.get_device_properties(device).uuid))
        if world.size > 1:
            world._connect()
            guard.check_recorder()
        return world

    @property
    def replication(self) -> dist.ProcessGroup:
        """The group of all ranks over which DDP averages gradients, and buffers are broadcast."""
        return self.process_group("DDP", self.everyone)

    def decide(self, decision: Callable[[], T]) -> T:
        """Have rank 0 make a decision, and return it on all ranks. Its refusal is raised on all, too."""
        answer: Any = None
        try:
            answer = decision() if self.rank == 0 else None
        except PipelineError as refusal:
            self.control.broadcast_object((None, refusal.problems), src=0)
            raise
        answer, problems = self.control.broadcast_object((answer, ()), src=0)
        if problems:
            raise PipelineError(problems)
        return answer  # type: ignore[no-any-return]

    def expect(self, call: str) -> None:
        """Have the guard check a collective that all ranks are about to make outside of a `Group`."""
        if self.control._checker:
            self.control._checker.check(Call(call))

    def groups(self, layout: Layout) -> dict[str, Group]:
        """This rank's group of each name. One that leaves it out is represented by the first that is declared."""
        return {name: self.group(declared) for name, declared in layout.items()}

    def group(self, declared: Sequence[Ranks]) -> Group:
        made = [self._group("groups", ranks) for ranks in declared]
        return next((group for group in made if group.rank is not None), made[0])

    def process_group(self, purpose: str, ranks: Ranks) -> dist.ProcessGroup:
        if (purpose, ranks) not in self._process_groups:
            backend = "gloo" if purpose in ("control", BACKGROUND) else self._backend
            with creating_groups():
                self._process_groups[purpose, ranks] = new_group(ranks, self._timeout, backend, purpose)
        return self._process_groups[purpose, ranks]

    def device_mesh(self, ranks: Sequence[Any], names: tuple[str, ...]) -> DeviceMesh:
        """`ranks` holds all ranks, in lists that are nested once for each of `names`."""
        grid, mine = torch.tensor(ranks, device="cpu"), []
        for dimension, size in enumerate(grid.shape):
            lines = map(tuple, grid.movedim(dimension, -1).reshape(-1, size).tolist())
            made = {line: self.process_group("parameters", line) for line in lines}
            mine += [group for line, group in made.items() if self.rank in line]
        return DeviceMesh.from_group(mine, self.device.type, grid, mesh_dim_names=names)

    def _group(self, purpose: str, ranks: Ranks) -> Group:
        if (purpose, ranks) not in self._groups:
            process_group = self.process_group(purpose, ranks) if len(ranks) > 1 else None
            number = next(self.guard.numbers)
            if process_group is None or self.rank not in ranks:
                self._groups[purpose, ranks] = Group(ranks, self.rank)
            else:
                assert isinstance(self.guard, Guard)
                checker = self.guard.watch_group(purpose, ranks, number)
                self._groups[purpose, ranks] = Group(ranks, self.rank, process_group, checker)
        return self._groups[purpose, ranks]

    def _connect(self) -> None:
        """Make a first collective on the device, where the guard can name it and need not be patient.

        NCCL connects lazily, so a wrong network interface would otherwise hang somewhere in the model's setup.
        """
        group, one = self.replication, torch.ones(1, device=self.device)
        self.control.barrier()
        self.guard.begin(CONNECTING)
        dist.all_reduce(one, group=group)
        one.item()
        self.guard.begin("start-up", patient=True)

    def _refuse_shared_gpus(self, uuid: str) -> None:
        uuids = self.control.all_gather_object(uuid)
        if len(sharing := [rank for rank, other in enumerate(uuids) if other == uuid]) > 1:
            raise PipelineError(
                f"the ranks {sharing} share the GPU {uuid} on {self.places[self.rank].host}; "
                "start one rank for each GPU, or give each its own CUDA_VISIBLE_DEVICES"
            )
