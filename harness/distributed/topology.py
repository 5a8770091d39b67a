"""A stage's groups as torch's device meshes, and the groups that follow from tensor parallelism."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from harness.distributed.world import World
from harness.errors import PipelineError
from harness.layout import Layout, replicas, tensor_parallel

_REST = "replicate"
"""A root mesh's first dimension, which runs over whatever its named groups leave."""


class Topology:
    """One stage's layout on this rank. All ranks make it together, and make the same calls of it."""

    def __init__(self, world: World, layout: Layout) -> None:
        self._world, self._layout = world, layout
        self._roots: dict[tuple[str, ...], DeviceMesh] = {}
        splitting = tensor_parallel(layout)
        self.tensor_peers = world.group(splitting)
        """The ranks that compute each layer together."""
        self.batch_peers = world.group(replicas(layout) if self.tensor_peers.size > 1 else layout["sp"])
        """The ranks that get the same batch. The first speaks for them."""
        self.same_part = world.group(list(zip(*splitting, strict=True)))
        """The ranks that hold the same part of a layer as this one."""

    def mesh(self, names: tuple[str, ...]) -> DeviceMesh:
        if not names or len(set(names)) < len(names) or not set(names) <= set(self._layout):
            raise PipelineError(f"a mesh needs different groups out of {', '.join(self._layout)}, and got {names}")
        # torch combines two ways of sharding one tensor only if their meshes were cut from the same root.
        shared = [("fsdp", "tp")] * (len(self._layout["fsdp"][0]) > 1) + [("dp", "sp", "tp")]
        for root in shared:
            if names == tuple(name for name in root if name in names) and _grid(self._layout, root) is not None:
                return self._root(root)[names]
        return self._root(names)[names]

    def parameter_mesh(self) -> DeviceMesh:
        """What FSDP2 shards over: the group `fsdp`, after a dimension of copies if there are several."""
        groups = self._layout["fsdp"]
        if self.tensor_peers.size > 1:
            root = self._root(("fsdp", "tp"))
        else:
            root = self._world.device_mesh([sorted(ranks) for ranks in groups], (_REST, "fsdp"))
        return root[_REST, "fsdp"] if root.size(0) > 1 else root["fsdp"]

    def _root(self, names: tuple[str, ...]) -> DeviceMesh:
        if names not in self._roots:
            grid = _grid(self._layout, names)
            if grid is None:
                raise PipelineError(
                    f"the groups {', '.join(names)} form no mesh: each must cover all ranks in groups of one size, "
                    "and any two must cross like the rows and the columns of a table"
                )
            self._roots[names] = self._world.device_mesh(grid.tolist(), (_REST, *names))
        return self._roots[names]


def _grid(layout: Layout, names: Sequence[str]) -> Tensor | None:
    """All ranks, arranged so that dimension i + 1 runs along the groups of `names[i]`, if they can be."""
    sizes = [len(layout[name][0]) for name in names]
    group_of = [{rank: group for group in layout[name] for rank in group} for name in names]
    if any(len(each) < layout.world_size for each in group_of):
        return None
    ranks = [rank for rank in range(layout.world_size) if all(each[rank][0] == rank for each in group_of)]
    for each in group_of:
        ranks = [member for rank in ranks for member in each[rank]]
    if sorted(ranks) != list(range(layout.world_size)) or layout.world_size % prod(sizes):
        return None
    grid = torch.tensor(ranks, device="cpu").view(-1, *sizes)
    for dimension, (name, size) in enumerate(zip(names, sizes, strict=True), 1):
        if set(map(tuple, grid.movedim(dimension, -1).reshape(-1, size).tolist())) != set(layout[name]):
            return None
    return grid
