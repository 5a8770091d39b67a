"""The plugin: its settings, its hooks, and the way to its store."""

import hashlib
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from pydantic import ByteSize, NonNegativeInt, PositiveInt

from harness import Context, DryRun, Group, Layout, PipelineError, Stage, hookimpl
from harness_plugins.gather_buffer import checkpoint
from harness_plugins.gather_buffer.blocks import Blocks
from harness_plugins.gather_buffer.budget import Budget
from harness_plugins.gather_buffer.contents import Contents
from harness_plugins.gather_buffer.entries import Entries
from harness_plugins.gather_buffer.host import host_memory
from harness_plugins.gather_buffer.lanes import lanes, sequence_parts
from harness_plugins.gather_buffer.settings import LANES, Expected, Replacement, Settings, Sharing, Storage
from harness_plugins.gather_buffer.snapshot import Snapshot
from harness_plugins.gather_buffer.store import Store


@dataclass(frozen=True)
class _Opened:
    """The parts of the buffer that exist once a module has said what it will store."""

    store: Store
    contents: Contents
    budget: Budget
    host: int
    sharers: Sequence[int]
    arrangement: str


class GatherBuffer:
    """Keeps tensors from earlier steps by timestep bucket, and fills all ranks' buffers together during warm-up.

    Args:
        buckets: Into how many equal ranges the timesteps are divided.
        capacity: The entries of one bucket. By position it is divided among the positions, at least one each.
        by_position: Key entries by their block's position as well, and gather over `dp` instead of `world`.
        warmup_steps: For how many optimizer steps ranks exchange their entries.
        replacement: Which entry of a full cell a new one replaces.
        share: One store for each rank, or one in shared memory for each node.
        storage: Keep blocks in their own dtype, or as int8 with scales.
        memory_limit: Refuse a run whose stores can outgrow this on a node: `200GB`.
        expect: The blocks that `harness plan` is to assume, where no other plugin tells it.
    """

    def __init__(
        self,
        buckets: PositiveInt = 50,
        capacity: PositiveInt = 500,
        by_position: bool = False,
        warmup_steps: NonNegativeInt = 50,
        replacement: Replacement = "random",
        share: Sharing = "rank",
        storage: Storage = "native",
        memory_limit: ByteSize | None = None,
        expect: Expected | None = None,
    ) -> None:
        self.settings = Settings(
            buckets, capacity, by_position, warmup_steps, replacement, share, storage, memory_limit
        )
        self._expect = expect
        self._planned = False
        self._opened: _Opened | None = None
        self._saved: Path | None = None
        self._deferred: Path | None = None
        self._snapshot: Snapshot | None = None
        self._step = 0
        self._dry_run: DryRun | None = None

    def plan(self, stage: Stage, layout: Layout, plugins: Mapping[str, object], blocks: Blocks) -> list[str]:
        """Lines on the memory that `blocks` will take, for another plugin to return from its `harness_plan`.

        Raises `PipelineError` if they can outgrow `memory_limit`. Positions are taken to be split evenly over `sp`.
        """
        self._planned = True
        return self._plan(stage, layout, plugins, blocks)

    def open(self, context: Context, blocks: Blocks, *, held: Collection[int] | None = None) -> Store:
        """This stage's store. All ranks call this together, best in `on_fit_start`; later calls return the same store.

        `held` are the positions that this rank adds and draws: by default all, under sp its own. Raises `PipelineError`
        if the run can outgrow `memory_limit` or the host. What a checkpoint holds is loaded before the first draw.
        """
        if self._opened is None:
            self._opened = self._open(context, blocks, range(blocks.positions) if held is None else held)
            self._load(self._opened)
            self._opened.store.step = self._step
        if self._opened.store.blocks != blocks:
            raise ValueError(f"a stage has one gather buffer, and it is open for {self._opened.store.blocks}")
        return self._opened.store

    @hookimpl(trylast=True)
    def harness_setup_groups(self, layout: Layout) -> None:
        if self.settings.share == "node":
            layout.add(LANES, lanes(layout, by_position=self.settings.by_position))

    @hookimpl(trylast=True)
    def harness_plan(self, stage: Stage, layout: Layout, plugins: Mapping[str, object]) -> list[str] | None:
        other = self._other_exchange(plugins)
        if other and self.settings.share == "node":
            raise PipelineError(
                f"the plugin {other!r} replaces the exchange, or wraps it, but only ranks that have a store each "
                "exchange entries; set `share: rank`",
                key="plugins.gather_buffer.share",
            )
        planned, self._planned = self._planned, False
        if planned or stage.action != "fit":
            return None
        if self._expect is None:
            return ["memory and bytes received: unknown; to see them, set `expect: {shape: [...]}`"]
        return self._plan(stage, layout, plugins, self._expect.blocks())

    @hookimpl(trylast=True)
    def harness_gather_buffer(self, entries: Entries, step: int, groups: Mapping[str, Group]) -> Entries:
        return entries.all_gather(groups[self.settings.group]) if step < self.settings.warmup_steps else entries

    @hookimpl
    def harness_callbacks(self) -> list[Callback]:
        self._opened, self._saved, self._step = None, None, 0  # an instance given to `harness.run` serves every stage
        self._snapshot = None
        return [_Steps(self)]

    @hookimpl
    def harness_save_state(self, folder: Path, groups: Mapping[str, Group]) -> None:
        opened = self._opened
        if opened is not None:
            rank, world, step = _rank(groups), groups["world"].size, opened.store.step
            snapshot = checkpoint.save(
                opened.contents, folder, rank=rank, world=world, arrangement=opened.arrangement, step=step
            )
            if folder == self._deferred:
                self._snapshot = opened.contents.snapshot = snapshot
            else:
                snapshot.write()

    @hookimpl
    def harness_defer_state(self, folder: Path) -> Callable[[bool], None]:
        self._deferred = folder
        return self._finish_saving

    def _finish_saving(self, wanted: bool) -> None:
        snapshot, self._snapshot, self._deferred = self._snapshot, None, None
        if snapshot is None:
            return
        if wanted:
            snapshot.write()
        else:
            snapshot.drop()

    @hookimpl
    def harness_load_state(self, folder: Path) -> None:
        self._saved = folder if any(folder.glob("rank-*")) else None
        if self._opened is not None:
            self._load(self._opened)

    @hookimpl
    def harness_estimate(self, dry_run: DryRun) -> None:
        self._dry_run = dry_run

    def _plan(self, stage: Stage, layout: Layout, plugins: Mapping[str, object], blocks: Blocks) -> list[str]:
        each = math.ceil(blocks.positions / len(layout["sp"][0]))
        budget = Budget(
            self.settings,
            blocks,
            steps=_steps(stage),
            world=layout.world_size,
            node=max(map(len, layout["node"])),
            rank_positions=each,
            node_positions=min(blocks.positions, each * max(map(len, sequence_parts(layout)))),
            exchange=None if self._other_exchange(plugins) else max(map(len, layout[self.settings.group])),
        )
        self._check(budget)
        return budget.lines()

    def _open(self, context: Context, blocks: Blocks, held: Collection[int]) -> _Opened:
        settings, groups = self.settings, context.groups
        if not set(held) <= set(range(blocks.positions)):
            raise ValueError(f"`held` is {sorted(held)}, but the positions of {blocks} end at {blocks.positions - 1}")
        own = (blocks, sorted(held), tuple(groups["node"].ranks), host_memory())
        described, positions, nodes, hosts = zip(*groups["world"].all_gather_object(own), strict=True)
        if odd := [rank for rank, other in enumerate(described) if other != described[0]]:
            raise ValueError(
                f"all ranks must open the gather buffer alike, but rank 0 has {described[0]} "
                f"and rank {odd[0]} has {described[odd[0]]}"
            )
        on_node = {node: set[int]().union(*(positions[rank] for rank in node)) for node in set(nodes)}
        budget = Budget(
            settings,
            blocks,
            steps=_steps(context.stage),
            world=len(nodes),
            node=max(map(len, nodes)),
            rank_positions=max(map(len, positions)),
            node_positions=max(map(len, on_node.values())),
            exchange=None if self._other_exchange(context.plugins) else groups[settings.group].size,
        )
        if self._dry_run is not None:
            return self._open_empty(context, budget, held, self._dry_run)
        self._check(budget, min(hosts))

        shared = settings.share == "node" and groups["node"].size > 1
        sharers = tuple(groups["node"].ranks) if shared else (_rank(groups),)
        seed = context.generator("gather_buffer").initial_seed()
        contents = Contents(
            settings, blocks, on_node[sharers] if shared else held, seed, groups["node"] if shared else None
        )

        def gather(entries: Entries, step: int) -> Entries:
            gathered: Entries = context.hook.harness_gather_buffer(entries=entries, step=step, groups=groups)
            return gathered

        arrangement = repr((positions, settings.by_position, nodes if settings.share == "node" else None))
        digest = hashlib.sha256(arrangement.encode()).hexdigest()
        return _Opened(Store(contents, held, gather), contents, budget, min(hosts), sharers, digest)

    def _open_empty(self, context: Context, budget: Budget, held: Collection[int], dry_run: DryRun) -> _Opened:
        """An estimate has no values to store. It is told how large the store will grow, and sees its exchange."""
        settings, blocks, groups = self.settings, budget.blocks, context.groups
        # There all ranks have answered as this one, but its sequence peers on the node hold other positions.
        peers = set(groups["node"].ranks) & set(groups["sp"].ranks)
        budget = replace(budget, node_positions=min(blocks.positions, len(held) * len(peers)))
        on_node = budget.on_node(budget.reach)
        dry_run.host_bytes += on_node // budget.node
        dry_run.checkpoint_bytes += on_node * budget.world // budget.node
        dry_run.notes.append(
            "the gather buffer counts as full as this run can make it, and exchanges as in its warm-up"
        )
        if budget.exchange is None:
            dry_run.notes.append("the bytes sent leave out the gather buffer's exchange, which another plugin does")

        def gather(entries: Entries, step: int) -> Entries:
            if step < settings.warmup_steps and budget.exchange is not None:
                rows = torch.cat([each.flatten(1) for each in entries.blocks.values()], dim=1)
                torch.cat(groups[settings.group].all_gather(rows))
            return entries.select(torch.zeros(0, dtype=torch.int64))

        contents = Contents(settings, blocks, held, 0, None)
        return _Opened(Store(contents, held, gather), contents, budget, 0, (0,), "")

    def _load(self, opened: _Opened) -> None:
        folder = self._saved
        if folder is None:
            return
        found = checkpoint.select(opened.contents, folder, sharers=opened.sharers, arrangement=opened.arrangement)
        if found.header.arrangement != opened.arrangement:
            loaded = len(found.records) // len(opened.store.blocks.names)
            self._check(replace(opened.budget, start=found.header.step, loaded=loaded), opened.host)
        checkpoint.load(opened.contents, folder, found)
        opened.store.step = self._step = max(self._step, found.header.step)
        self._saved = None

    def _check(self, budget: Budget, host: int | None = None) -> None:
        if self.settings.memory_limit is not None:
            budget.check(self.settings.memory_limit, "`memory_limit`")
        if host is not None:
            budget.check(host, "the host's memory")

    def _other_exchange(self, plugins: Mapping[str, object]) -> str | None:
        """The first other plugin that answers or wraps `harness_gather_buffer`, under whatever method name."""
        for name, plugin in plugins.items():
            for attribute, method in inspect.getmembers(type(plugin), inspect.isroutine):
                hook = getattr(method, "harness_impl", {}).get("specname") or attribute
                if hook == "harness_gather_buffer" and plugin is not self:
                    return name
        return None

    def _advance(self, step: int) -> Store | None:
        """Returns the store if it is open and `step` is news."""
        moved, self._step = step != self._step, step
        if self._opened is None:
            return None
        self._opened.store.advance(step)
        return self._opened.store if moved else None


class _Steps(Callback):
    """Tells the store when the optimizer has stepped, and logs what it holds."""

    def __init__(self, plugin: GatherBuffer) -> None:
        self._plugin = plugin

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        self._plugin._advance(trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        store = self._plugin._advance(trainer.global_step)
        every: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if store is not None and every and trainer.global_step % every == 0:
            pl_module.log_dict({f"gather_buffer/{name}": float(value) for name, value in store.stats().items()})


def _rank(groups: Mapping[str, Group]) -> int:
    return groups["world"].rank or 0


def _steps(stage: Stage) -> int | None:
    steps = stage.trainer.get("max_steps", -1) if stage.action == "fit" else 0
    return steps if steps is not None and steps >= 0 else None
