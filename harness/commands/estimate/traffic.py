"""Collectives without peers: what they would send, and what they return if every peer does as this rank does."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.commands.estimate.memory import Kind, Ledger
from harness.commands.estimate.shapes import signature
from harness.compat import fake
from harness.compat.collectives import new_group
from harness.distributed.group import Group
from harness.distributed.guard import Tracker
from harness.distributed.world import World
from harness.layout import Layout, Ranks
from harness.pipeline import GuardSettings

_SENT: dict[str, tuple[str, Callable[[int], float]]] = {
    "allreduce": ("all-reduce", lambda ranks: 2 * (ranks - 1) / ranks),
    "allgather": ("all-gather", lambda ranks: ranks - 1),
    "reducescatter": ("reduce-scatter", lambda ranks: (ranks - 1) / ranks),
    "alltoall": ("all-to-all", lambda ranks: (ranks - 1) / ranks),
    "scatter": ("scatter", lambda ranks: (ranks - 1) / ranks),
    "broadcast": ("broadcast", lambda ranks: ranks > 1),
    "gather": ("gather", lambda ranks: ranks > 1),
    "reduce": ("reduce", lambda ranks: ranks > 1),
    "send": ("point to point", lambda ranks: 1),
    "recv": ("point to point", lambda ranks: 0),
    "barrier": ("barrier", lambda ranks: 0),
}
"""For a word in an operator's name: its kind, and how many times a rank of a ring sends the size of its input."""
_INPUTS = ("input_tensors", "input_tensor", "input_list", "inputs", "input", "tensors", "tensor")
_OUTPUTS = ("output_tensors", "output_tensor", "output_lists", "outputs", "output", "tensors")


class FakeWorld(World):
    """Rank 0 of a job whose other ranks do not exist. Its groups are the real ones, but no guard checks their calls."""

    def __init__(self, layout: Layout, guard: GuardSettings) -> None:
        fake.start_fake_group(layout.world_size)
        self._made: dict[tuple[str, Ranks], dist.ProcessGroup] = {}
        super().__init__(layout.places, torch.device("cpu"), Tracker(0, guard), None, nccl=False)

    def process_group(self, purpose: str, ranks: Ranks) -> dist.ProcessGroup:
        if (purpose, ranks) not in self._made:
            self._made[purpose, ranks] = new_group(ranks, timedelta(minutes=1), "fake", purpose)
        return self._made[purpose, ranks]

    def _group(self, purpose: str, ranks: Ranks) -> Group:
        communicates = len(ranks) > 1 and self.rank in ranks
        return Group(ranks, self.rank, self.process_group(purpose, ranks) if communicates else None)


def is_collective(operator: fake.Operator) -> bool:
    if operator.name.startswith("fsdp::"):  # in torch 2.8, one of these copies takes a group only to allocate from it
        return False
    return "group_name" in operator.arguments or "process_group" in operator.arguments or "wait_tensor" in operator.name


class Traffic:
    """Takes the place of the backend."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def sent(self, operator: fake.Operator, arguments: dict[str, Any]) -> tuple[str, float]:
        """The kind of a collective, and the bytes that this rank sends for it."""
        group, inputs = fake.group_of(arguments), _tensors(arguments, _INPUTS)
        kind, times = _SENT[_word(operator)]
        if group.group_desc == "control":  # a few bytes from host to host, by which the ranks agree
            return kind, 0
        if group.group_desc in ("DDP", "parameters") and "process_group" in arguments:
            for allocation in map(self._ledger.note, inputs + _tensors(arguments, _OUTPUTS)):
                if allocation.kind in (Kind.ACTIVATIONS, Kind.OTHER):
                    allocation.kind = Kind.EXCHANGE
        return kind, times(group.size()) * sum(each.nbytes for each in inputs)

    def answer(self, operator: fake.Operator, arguments: dict[str, Any]) -> Any:
        """Complete a collective that works in place, and return what its operator returns."""
        word, inputs, outputs = _word(operator), _tensors(arguments, _INPUTS), _tensors(arguments, _OUTPUTS)
        known = all(map(self._ledger.is_known, inputs))
        if known and word in ("allgather", "gather") and len(inputs) == 1:
            for output in outputs:
                copies = output.numel() // max(inputs[0].numel(), 1)
                output.copy_(inputs[0].flatten().repeat(copies).view(output.shape))
        elif known and word in ("allreduce", "reduce"):
            if fake.is_summing():
                for output in outputs:
                    output.copy_(output * fake.group_of(arguments).size())
        elif word not in ("broadcast", "send"):
            known = False
        for output in outputs:
            self._ledger.note(output).known = known
        if not operator.results:
            return None
        work = fake.finished_work(outputs)
        return work if len(operator.results) == 1 else (arguments[operator.arguments[0]], work)


def _word(operator: fake.Operator) -> str:
    name = operator.name.partition("::")[2].replace("_", "")
    return next((word for word in _SENT if word in name), "send")


def _tensors(arguments: dict[str, Any], names: tuple[str, ...]) -> list[Tensor]:
    found: list[Tensor] = []
    signature([next((arguments[name] for name in names if name in arguments), None)], found)
    return found
