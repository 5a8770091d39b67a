"""Ranks to named groups, in plain arithmetic."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from harness.errors import PipelineError

Ranks = tuple[int, ...]


class Place(NamedTuple):
    """Where a rank runs."""

    node: int
    local_rank: int
    host: str


class Layout(Mapping[str, tuple[Ranks, ...]]):
    """The groups of a stage: `layout["sp"]` is `((0, 1), (2, 3))`. It starts with `world` and `node`."""

    def __init__(self, places: Sequence[Place]) -> None:
        self.places = tuple(places)
        """Each rank's `node`, `local_rank` and `host`."""
        self._groups: dict[str, tuple[Ranks, ...]] = {}
        nodes: dict[int, list[int]] = {}
        for rank, place in enumerate(self.places):
            nodes.setdefault(place.node, []).append(rank)
        self.add("world", [range(self.world_size)])
        self.add("node", nodes.values())

    @classmethod
    def uniform(cls, devices: int, num_nodes: int = 1) -> "Layout":
        """`devices` ranks on each of `num_nodes` nodes, with placeholders for hosts."""
        return cls([Place(node, local, f"node-{node}") for node in range(num_nodes) for local in range(devices)])

    @property
    def world_size(self) -> int:
        return len(self.places)

    def add(self, name: str, groups: Iterable[Iterable[int]]) -> None:
        """Declare `name`. Each group keeps its order, and a rank may be in one of them or in none."""
        if name in self._groups:
            remedy = "set `mesh: false` to declare it yourself" if name in ("dp", "sp", "fsdp") else "use another name"
            raise PipelineError(f"the group {name!r} is declared already; {remedy}")
        try:
            declared = tuple(tuple(group) for group in groups)
        except TypeError:
            raise PipelineError(f"the group {name!r} must be a list of lists of ranks, like [[0, 1], [2, 3]]") from None
        if not declared or not all(declared):
            raise PipelineError(f"the group {name!r} has an empty list of ranks; leave it out")
        members = [rank for group in declared for rank in group]
        if outside := [rank for rank in members if type(rank) is not int or not 0 <= rank < self.world_size]:
            raise PipelineError(
                f"the group {name!r} names {outside}, but this run has the ranks 0 to {self.world_size - 1}; "
                "use those, or change `trainer.devices`"
            )
        if repeated := [rank for rank, count in Counter(members).items() if count > 1]:
            raise PipelineError(f"the group {name!r} names {repeated} more than once; give each rank one place in it")
        self._groups[name] = declared

    def members(self, name: str, rank: int) -> Ranks | None:
        """The ranks that are in `name` together with `rank`, or `None` if `name` leaves it out."""
        return next((group for group in self[name] if rank in group), None)

    def __deepcopy__(self, memo: object) -> "Layout":
        """Places and groups cannot change, and copying them rank by rank would take most of a large job's plan."""
        copied = copy.copy(self)
        copied._groups = dict(self._groups)
        return copied

    def __getitem__(self, name: str) -> tuple[Ranks, ...]:
        return self._groups[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)


def complete(layout: Layout) -> None:
    """Add the core's groups that no plugin declared, and check that they fit together."""
    alone = [[rank] for rank in range(layout.world_size)]
    for name in ("dp", "sp", "fsdp", "vae"):
        if name in layout and sum(map(len, layout[name])) != layout.world_size:
            raise PipelineError(f"the group {name!r} leaves ranks out; give each of the {layout.world_size} a place")
    for name in ("dp", "sp", "fsdp"):
        if name in layout and len(sizes := {len(group) for group in layout[name]}) > 1:
            raise PipelineError(f"the {name!r} groups have the sizes {sorted(sizes)}; make them equal")
    if "sp" not in layout:
        layout.add("sp", zip(*layout["dp"], strict=True) if "dp" in layout else alone)
    if "dp" not in layout:
        layout.add("dp", zip(*layout["sp"], strict=True))
    if not _same(replicas(layout), layout["sp"]) and not _same(replicas(layout), _joined(layout)):
        raise PipelineError(
            "the ranks of an 'sp' group must all have the same place in their 'dp' groups, since they share a batch; "
            "declare only one of the two, and the other follows"
        )
    for name in ("fsdp", "vae", "tp"):
        if name not in layout:
            layout.add(name, alone)


def replicas(layout: Layout) -> list[Ranks]:
    """The ranks that get the same batch, for each place in a `dp` group."""
    return list(zip(*layout["dp"], strict=True))


def tensor_parallel(layout: Layout) -> Sequence[Ranks]:
    """The groups `tp` if they are a dimension of the replicas. A plugin may have given that name to something else."""
    if _same(replicas(layout), layout["sp"]):
        return [(rank,) for rank in range(layout.world_size)]
    return layout["tp"]


def _same(first: Iterable[Iterable[int]], second: Iterable[Iterable[int]]) -> bool:
    return set(map(frozenset, first)) == set(map(frozenset, second))


def _joined(layout: Layout) -> list[list[int]]:
    """Each `sp` group together with the `tp` groups of its members."""
    group_of = {rank: group for group in layout.get("tp", ()) for rank in group}
    return [[peer for rank in group for peer in group_of.get(rank, ())] for group in layout["sp"]]


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {format_ranks(ranks)}"


def format_ranks(ranks: Sequence[int]) -> str:
    """Ranks for people, in their order and short at any size: `0-3, 7`, or `0, 4, ..., 1020`."""
    steps = {after - before for before, after in pairwise(ranks)}
    if len(ranks) > 4 and len(steps) == 1 and steps != {1}:
        return f"{ranks[0]}, {ranks[1]}, ..., {ranks[-1]}"
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return ", ".join(parts if len(parts) <= 12 else [*parts[:10], "...", parts[-1]])
