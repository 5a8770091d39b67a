"""How much memory a store takes, in plain arithmetic."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace

from harness import PipelineError
from harness_plugins.gather_buffer.blocks import Blocks
from harness_plugins.gather_buffer.settings import Settings
from harness_plugins.gather_buffer.slab import slab_type


@dataclass(frozen=True)
class Budget:
    """Works out the memory and the traffic of a store. `GatherBuffer` uses it for `harness plan`, and to refuse a run
    that would not fit.

    Sizes are in bytes and for one store, a rank's or a node's, unless they say otherwise.
    """

    settings: Settings
    blocks: Blocks
    steps: int | None
    """The step at which the run ends, if that is known."""
    world: int
    node: int
    """The ranks of a node."""
    rank_positions: int
    node_positions: int
    exchange: int | None
    """The ranks in the group that gathers; `None` if another plugin does the exchange."""
    start: int = 0
    """The step at which the run starts, with `loaded` entries."""
    loaded: int = 0

    @property
    def full(self) -> int:
        return self._entry_bytes * self._most_entries

    @property
    def reach(self) -> int:
        """The most that this run's steps can fill."""
        if self.steps is None or (self.blocks.per_step is None and self.steps > 0):
            return self.full
        warm = max(0, min(self.steps, self.settings.warmup_steps) - self.start)
        later = max(0, self.steps - self.start - warm)
        entries = self.loaded + warm * self._arrivals(warm=True) + later * self._arrivals(warm=False)
        return self._entry_bytes * min(entries, self._most_entries)

    def on_node(self, size: int) -> int:
        return size if self.settings.share == "node" else size * self.node

    def lines(self) -> list[str]:
        settings, blocks = self.settings, self.blocks
        reach = "in this run" if self.steps is None else f"within {self.steps} steps"
        if self.steps is None or blocks.per_step is None:
            unknown = "`trainer.max_steps` is" if self.steps is None else "entries a step are"
            reach += f" (at most: {unknown} not known)"
        cells = f"{settings.buckets} buckets" + (f" x {blocks.positions} positions" if settings.by_position else "")
        storage = "int8" if settings.storage == "int8" else str(blocks.dtype).removeprefix("torch.")
        return [
            f"{len(blocks.names)} x {cells} x {settings.cell_capacity(blocks.positions)} blocks "
            f"of {'x'.join(map(str, blocks.shape))} {storage}, {format_bytes(self._slot_bytes)} each",
            f"memory when full: {self._rank_and_node(self.full)}",
            f"memory {reach}: {self._rank_and_node(self.reach)}",
            f"received a step: {self._received()}",
        ]

    def check(self, limit: int, what: str) -> None:
        """Refuse a run that can take more than `limit` on a node."""
        if self._fits(limit):
            return
        changes = [{"share": "node"}, {"storage": "int8"}, {"share": "node", "storage": "int8"}]
        fitting = [change for change in changes if self._with(**change)._fits(limit)]
        if len(fitting) > 1:
            fitting.pop()  # One change is enough, so there is no need to suggest both together.
        remedies = [" with ".join(f"`{key}: {value}`" for key, value in change.items()) for change in fitting]
        capacities = range(1, self.settings.capacity)
        # Capacities count from 1, so the number of those that fit is also the largest that fits.
        capacity = bisect_right(capacities, False, key=lambda tried: not self._with(capacity=tried)._fits(limit))
        if capacity:
            remedies.append(f"`capacity: {capacity}`")
        needed = format_bytes(self.on_node(self.reach))
        raise PipelineError(
            f"the gather buffer can grow to {needed} a node, but {what} is {format_bytes(limit)}; "
            + (f"it fits with {', or '.join(remedies)}" if remedies else "use fewer `buckets` or smaller blocks"),
            key="plugins.gather_buffer.capacity",
        )

    def _fits(self, limit: int) -> bool:
        return self.on_node(self.reach) <= limit

    def _with(self, **changes: object) -> "Budget":
        return replace(self, settings=replace(self.settings, **changes))  # type: ignore[arg-type]

    @property
    def _slot_bytes(self) -> int:
        return slab_type(self.settings.storage).bytes_for(self.blocks)

    @property
    def _entry_bytes(self) -> int:
        return len(self.blocks.names) * self._slot_bytes

    @property
    def _positions(self) -> int:
        return self.node_positions if self.settings.share == "node" else self.rank_positions

    @property
    def _most_entries(self) -> int:
        """Full cells, and one step's entries that wait to replace others."""
        cells = self.settings.buckets * (self._positions if self.settings.by_position else 1)
        waiting = self._arrivals(warm=self.settings.warmup_steps > 0)
        return cells * self.settings.cell_capacity(self.blocks.positions) + waiting

    def _arrivals(self, *, warm: bool) -> int:
        per_step = self.blocks.per_step or 0
        if not warm and self.exchange is not None:
            return self._own * (self.node if self.settings.share == "node" else 1)
        return math.ceil(per_step * self._positions / self.blocks.positions) if self.settings.by_position else per_step

    @property
    def _own(self) -> int:
        return math.ceil((self.blocks.per_step or 0) / self.world)

    def _received(self) -> str:
        if self.exchange is None:
            return "unknown, since another plugin does the exchange"
        if self.exchange == 1 or self.settings.warmup_steps == 0:
            return "nothing"
        if self.blocks.per_step is None:
            return "unknown, since entries a step are not known"
        size = (self.exchange - 1) * self._own * len(self.blocks.names) * self.blocks.numel * self.blocks.dtype.itemsize
        per_rank, per_node = format_bytes(size), format_bytes(size * self.node)
        return f"{per_rank} a rank, {per_node} a node, for {self.settings.warmup_steps} steps"

    def _rank_and_node(self, size: int) -> str:
        total = self.on_node(size)
        shared = " (shared)" if self.settings.share == "node" else ""
        return f"{format_bytes(total / self.node)} a rank, {format_bytes(total)} a node{shared}"


def format_bytes(size: float) -> str:
    for unit, name in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size:.0f} B"
