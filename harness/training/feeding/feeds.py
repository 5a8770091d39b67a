"""The loaders of a stage, and the batch that is being worked on."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from harness.distributed.world import World
from harness.pipeline import PipelineError
from harness.training.context import Context
from harness.training.feeding.dealt import Dealing, DealtLoader
from harness.training.feeding.loader import Loader, Position
from harness.training.feeding.stream import StreamLoader
from harness.training.seeding import derive, reseed

log = logging.getLogger(__name__)


class Feeds:
    def __init__(self, context: Context, world: World, dealing: Dealing) -> None:
        self._context, self._world, self._dealing = context, world, dealing
        self.device = world.device
        self.filler = False
        self.in_batch = False
        self._earlier: tuple[tuple[int, int], ...] = ()
        self._shape: dict[str, Any] = {}

    def wrap(self, loader: Any, loop: str) -> Loader:
        if isinstance(loader, Loader):  # Lightning writes its loaders back into a user's CombinedLoader
            loader = loader.original
        if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
            dealt = DealtLoader(loader, self._context, self._world.control, loop, self._dealing)
            if self._dealing.stands_for == 1 or not dealt.sharded_by_user:
                return dealt
        if self._dealing.stands_for > 1:
            raise PipelineError(
                "a loader that shards itself cannot give one process the batches of several replicas; "
                "verify with a map-style dataset and a sampler that is not distributed"
            )
        return StreamLoader(loader, self._context, self._world.control, loop)

    def begin_training(self, loaders: Sequence[Loader], start: Position, saved: Any, *, used_up: bool) -> bool:
        """Start an epoch or, given a `position()`, go on with it. Returns whether it goes on.

        An epoch whose batches are `used_up`, and which has only its validation left, goes on in any case.
        """
        before, self._shape = saved or {}, self._describe(loaders, start.accumulation)
        consumed = tuple((size, rounds) for size, rounds in before.get("consumed", ()))
        if consumed and not used_up and (reason := self._why_restart(loaders, before)):
            log.warning("Epoch %d starts again from its first batch: %s.", start.epoch, reason)
            consumed = ()
        if (old := before.get("global_batch")) and old != self._shape["global_batch"]:
            log.warning("The global batch changes from %s to %s.", old, self._shape["global_batch"])
        replicas = self._context.groups["dp"].size
        self._earlier = consumed[:-1] if consumed and consumed[-1][0] == replicas else consumed
        for loader in loaders:
            loader.begin(replace(start, consumed=consumed))
        return bool(consumed)

    def position(self, batches: int) -> dict[str, Any]:
        """What a checkpoint needs to go on after this epoch's first `batches`."""
        rounds = batches - sum(rounds for _, rounds in self._earlier)
        consumed = [*self._earlier, (self._context.groups["dp"].size, rounds)] if batches else []
        return self._shape | {"consumed": consumed}

    def take(self, loaders: Sequence[Loader], *key: object) -> None:
        """Make the batch that `loaders` yielded the current one, and seed the global generators for it."""
        turns = [loader.turns.popleft() for loader in loaders if loader.turns]
        self._context._batch = turns[0].batch if turns else None
        self.filler, self.in_batch = bool(turns) and all(turn.filler for turn in turns), True
        self.reseed(*key, self._context.groups["dp"].rank)

    def release(self) -> None:
        self._context._batch = None
        self.filler = self.in_batch = False

    def reseed(self, *key: object) -> None:
        reseed(derive(self._context.stage.seed, self._context.stage.name, *key), self.device)

    def _describe(self, loaders: Sequence[Loader], accumulation: int) -> dict[str, Any]:
        dealt = [loader for loader in loaders if isinstance(loader, DealtLoader)]
        stage, dealers = self._context.stage, list(self._context.hook.each("harness_batch_sampler"))
        prefixes = tuple(f"plugins.{name}." for name in dealers)
        return {
            "batch_sizes": [loader.batch_size for loader in dealt],
            "global_batch": dealt[0].global_batch(accumulation) if dealt else None,
            "dealers": [dealers, {key: value for key, value in stage.settings.items() if key.startswith(prefixes)}],
        }

    def _why_restart(self, loaders: Sequence[Loader], before: dict[str, Any]) -> str | None:
        dealt = [loader for loader in loaders if isinstance(loader, DealtLoader)]
        if len(dealt) < len(loaders):
            return "an IterableDataset cannot be resumed in the middle"
        if (old := before.get("batch_sizes", self._shape["batch_sizes"])) != (new := self._shape["batch_sizes"]):
            return f"the loader's batch size changed from {', '.join(map(str, old))} to {', '.join(map(str, new))}"
        if before.get("dealers", self._shape["dealers"]) != self._shape["dealers"]:
            return "the settings of the plugin that deals the batches changed"
        moved = before["consumed"][-1][0] != self._context.groups["dp"].size
        if moved and (len(dealt) > 1 or dealt[0].sharded_by_user):
            return "several loaders, or one that shards itself, cannot be resumed on another number of replicas"
        return None
