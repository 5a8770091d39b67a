"""What Lightning iterates in place of a user's loader."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from harness.compat.loaders import stop_workers
from harness.distributed.group import Group
from harness.errors import PipelineError
from harness.training.context import Batch, Context
from harness.training.data.stateful import has_state
from harness.training.seeding import derive
from harness.training.stopwatch import Stopwatch

_ENDED = object()


class QueuedBatch(NamedTuple):
    """The description of a batch that a loader has yielded."""

    batch: Batch
    dummy: bool
    """Run only to keep pace with the other replicas: nothing that comes of it counts."""
    indexed: bool = True
    """Whether `batch.indices` are those of a dataset."""


@dataclass(frozen=True)
class EpochStart:
    """Where an epoch starts."""

    epoch: int
    accumulation: int = 1
    consumed: tuple[tuple[int, int], ...] = ()
    """The epoch's earlier part, as (replicas, micro_batches) for each layout that it ran on."""
    turn: int = 0
    """Tells apart the validations in the middle of an epoch."""
    mode: str = "sequential"
    """How Lightning combines the loaders. A single one is always `sequential`."""
    number: int = 0
    """This loader's place among them."""
    lengths: tuple[int, ...] | None = None
    """The batches that one process would get from each of them, if all are known."""
    spreads: bool = True
    """Whether evaluation may regroup its last samples, which would pair them otherwise with another loader's."""

    @property
    def cycles(self) -> bool:
        """Whether Lightning starts a loader again that ends before the others."""
        return self.mode == "max_size_cycle"


@dataclass(frozen=True)
class Dummy:
    """A loader's dummy batch, which has to go if a loader beside it has a real one."""

    data: Any


class Loader(ABC):
    """Yields nothing until `begin`, since Lightning starts iterating before it knows the epoch."""

    _inner: Any
    """What is really iterated."""

    def __init__(self, original: Any, context: Context, control: Group, loop: str, watch: Stopwatch) -> None:
        self.original, self.watch = original, watch
        self.queued: deque[QueuedBatch] = deque()
        """One for each batch that was yielded and is not yet worked on."""
        self.context, self.control, self.loop = context, control, loop
        self.training = loop == "train"
        self.dp = context.groups["dp"]
        self.position: EpochStart | None = None
        self._passes = 0
        if has_state(original):  # Lightning saves the loaders that have these two, and matches them up by their order
            self.state_dict, self.load_state_dict = self._state, self._load_state

    @property
    def dataset(self) -> Any:
        """Lightning reads its length, to warn of it and to bound a search for the batch size."""
        return getattr(self.original, "dataset", None)

    def _state(self) -> dict[str, Any]:
        """Nothing, unless a subclass depends on the user's loader to know where it stands."""
        return {}

    def _load_state(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take up what `_state` returned."""

    def begin(self, position: EpochStart) -> None:
        """Get ready for an epoch. All ranks call this together."""
        self.position, self._passes = position, 0
        self.queued.clear()

    def __iter__(self) -> Iterator[Any]:
        return iter(()) if self.position is None else self._timed(self.batches(self.position))

    def _timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self.watch.loading:
                data = next(batches, _ENDED)
            if data is _ENDED:
                return
            yield data

    def close(self) -> Any:
        """End the workers, and return the user's loader."""
        stop_workers(self._inner)
        return self.original

    def seed(self, position: EpochStart, purpose: str, *key: object, passes: int = 0) -> int:
        """For one pass over this loader in an epoch. The first pass of the first loader has the shortest key."""
        which = (position.number, position.turn, passes)
        stage = self.context.stage
        return derive(stage.seed, stage.name, self.loop, purpose, position.epoch, *key, *(which if any(which) else ()))

    def queue(self, queued: QueuedBatch, data: Any) -> Any:
        """Note a batch that is about to be yielded, and return what to yield."""
        assert self.position is not None
        self.queued.append(queued)
        return Dummy(data) if queued.dummy and self.position.mode == "max_size" else data

    def ended_short(self, got: int, length: int, causes: str) -> PipelineError:
        return PipelineError(
            f"the {self.loop} loader ended after {got} of the {length} batches that its length promises, so Lightning "
            f"would skip what is due at its end, or evaluate less; {causes}",
            key="data",
        )

    @abstractmethod
    def batches(self, position: EpochStart) -> Iterator[Any]: ...

    @abstractmethod
    def view(self) -> Any:
        """What `trainer.train_dataloader` and the like show. Iterating it does not disturb the run."""

    @abstractmethod
    def __len__(self) -> int:
        """Raises `TypeError` if the length is not known."""


def count_samples(data: Any, otherwise: int) -> int:
    """The size of a batch, as Lightning infers it from the first tensor, or else `otherwise`."""
    try:
        return extract_batch_size(data) or otherwise
    except MisconfigurationException:
        return otherwise


def set_epoch(batch_sampler: Any, epoch: int) -> None:
    for sampler in (batch_sampler, getattr(batch_sampler, "sampler", None)):
        if callable(announce := getattr(sampler, "set_epoch", None)):
            announce(epoch)
