"""Reading one rank's stream, so that it can be taken up again at any batch. Nothing here communicates."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from harness.compat import loaders
from harness.training.data.digests import digest
from harness.training.data.loader import set_epoch
from harness.training.data.stateful import forget_loaded_state, has_state
from harness.training.data.stream_workers import ShowDataset, WorkerStream
from harness.training.plain import mark
from harness.training.seeding import reseed
from harness.training.state import Bookmark

DRY = object()
"""What a stream gives that has no batch left."""
_DEEPEST_STATE = 32


class Pass(NamedTuple):
    epoch: int
    number: int
    seed: Callable[..., int]
    """Without an argument for the start of the pass, and with a batch's number for that batch."""


class Place(NamedTuple):
    """A moment between two batches."""

    within: Pass
    batches: int
    state: Any
    """Pickled, unless it is from workers. That is the quickest way to a copy, and it never leaves this process so."""
    generator: Any


class Fetch(NamedTuple):
    """A batch, or `DRY`, with the place before it."""

    place: Place
    data: Any


class StreamReader:
    """Iterates the user's loader for a `StreamLoader`.

    Lightning fetches a batch ahead where it knows no length, and a checkpoint may be asked for after any step. So in a
    run that saves, the loader's state is noted before every fetch.
    """

    def __init__(self, loader: Any, *, saves: bool) -> None:
        self._original = self._inner = loader
        self._saves, self._usual = saves, loaders.streams_as_usual(loader)
        self._copied: dict[str, Any] = {}
        self._batches: Iterator[Any] = iter(())
        self._notes_state = self._may_stand_at_its_end = self._is_held = False
        self._loaded: Any = None
        self._state_after: Any = None
        self._generator_at_start: Any = None
        self.current: Pass | None = None
        self.count = 0
        """The batches that this pass has given."""
        self.last: Fetch | None = None

    @property
    def knows_its_place(self) -> bool:
        """Whether it can go to the middle of a pass without a permission to read up to there."""
        return has_state(self._original) or (self._usual and has_state(self._original.dataset))

    @property
    def shape(self) -> dict[str, int | None]:
        names = ("batch_size", "num_workers") if isinstance(self._original, DataLoader) else ()
        return {name: getattr(self._original, name) for name in names}

    @property
    def _in_workers(self) -> bool:
        return self._usual and self._original.num_workers > 0

    def start(self, new: Pass) -> None:
        self._follow_original()
        self.current, self.count, self._is_held = new, 0, False
        self._generator_at_start = self._generator()
        forget_loaded_state(self._original.dataset if self._usual else self._original)
        self._open()

    def read(self) -> Fetch:
        """The next batch, which `peek` or `restore` may have fetched already."""
        fetch = self.peek()
        self._is_held = False
        return fetch

    def peek(self) -> Fetch:
        if not self._is_held:
            self._fetch()
            assert self.current is not None
            assert self.last is not None
            if self.last.data is DRY and not self.count and self._may_stand_at_its_end:
                self.start(self.current)  # it was left on its last batch, and has only finished its old pass
                self._fetch()
            self._may_stand_at_its_end = self.knows_its_place and self.last.data is not DRY
            self._is_held = True
        assert self.last is not None
        return self.last

    def here(self) -> Place:
        assert self.current is not None
        return Place(self.current, self.count, self._state(), self._generator_at_start)

    def is_steered(self) -> bool:
        """Whether something has changed the loader's state since the last fetch."""
        if not isinstance(self._state_after, bytes):
            return False
        return mark(self.thaw(self._state_after), _DEEPEST_STATE) != mark(self.thaw(self._state()), _DEEPEST_STATE)

    def bookmark(self, place: Place, following: Any, *, over: bool, steered: bool = False) -> Bookmark:
        """`following` is the batch after `place`, `DRY`, or `None` if it has not been fetched."""
        return Bookmark(
            epoch=place.within.epoch,
            passes=place.within.number,
            batches=place.batches,
            state=self.thaw(place.state),
            generator=(place.generator, self._generator()),
            ended=following is DRY,
            over=over,
            digest=digest(following),
            steered=steered,
            shape=self.shape,
        )

    def restore(self, bookmark: Bookmark, within: Pass) -> bool:
        """Go to a bookmark. Returns whether the batch there is the one that it had been, as far as that is known."""
        self._follow_original()
        self.current, self.count, self._generator_at_start = within, bookmark["batches"], bookmark["generator"][0]
        state = bookmark["state"] if has_state(self._inner) else None
        self._set_generator(self._generator_at_start)
        # Between two passes, workers that do not persist have nothing to remember.
        forgets = state is None or (self._in_workers and not self._original.persistent_workers)
        same = True
        if bookmark["ended"] or (bookmark["over"] and forgets):
            self._end_pass(None if forgets else state)
        else:
            self._go_to(state)
            if bookmark["digest"] is not None or bookmark["over"]:
                found = self.peek().data
                same = bookmark["digest"] is None or digest(found) == bookmark["digest"]
        self._set_generator(bookmark["generator"][1])
        return same

    def leave(self, left: Pass | None) -> None:
        """Drop the iterator of a pass that is not read any further, which ends workers that do not persist."""
        if left is self.current:
            self._batches = iter(())

    def close(self) -> None:
        self.leave(self.current)
        loaders.stop_workers(self._inner)

    @staticmethod
    def thaw(state: Any) -> Any:
        return pickle.loads(state) if isinstance(state, bytes) else state

    def _end_pass(self, state: Any) -> None:
        if state is not None:
            self._load(state)
            if self._usual and not self._in_workers:
                iter(self._inner)  # torchdata hands the state to the dataset only now
        self._may_stand_at_its_end = state is not None
        self.last, self._is_held = Fetch(self.here(), DRY), True

    def _go_to(self, state: Any) -> None:
        assert self.current is not None
        if state is None:
            batches = self.count
            self.start(self.current)
            while self.count < batches and self.read().data is not DRY:
                pass
        else:
            self._load(state)
            self._open()

    def _load(self, state: Any) -> None:
        """Until the first fetch, a generator function has not taken the state up, and would tell an older one."""
        self._loaded = pickle.dumps(state)
        self._inner.load_state_dict(state)

    def _open(self) -> None:
        assert self.current is not None
        inner = self._inner
        set_epoch(self._original, self.current.epoch)
        reseed(self.current.seed())
        self._notes_state = self._saves and has_state(inner)
        if self._notes_state and self._in_workers:
            changes = {"dataset": WorkerStream(inner.dataset), "worker_init_fn": ShowDataset(inner.worker_init_fn)}
            self._batches = loaders.iterate_with(inner, **changes)
            return
        self._batches = iter(inner)
        if self._notes_state and self._usual and not has_state(inner.dataset):
            # torchdata would read up to its place under other seeds, and count those batches twice.
            self._notes_state = has_state(loaders.samples_of(self._batches))

    def _fetch(self) -> None:
        place = self.here()
        reseed(place.within.seed(self.count))
        self.last, self._loaded = Fetch(place, next(self._batches, DRY)), None
        self.count += self.last.data is not DRY
        self._state_after = self._state()

    def _state(self) -> Any:
        if self._loaded is not None or not self._notes_state:
            return self._loaded
        state = self._inner.state_dict()
        return state if self._in_workers else pickle.dumps(state)

    def _follow_original(self) -> None:
        """Read through torchdata's loader where there is a state to keep: the dataset's, or that of lasting workers."""
        loader = self._original
        if self._saves and self._usual and not has_state(loader) and loaders.changed_settings(loader, self._copied):
            self.close()
            needed = has_state(loader.dataset) or loader.persistent_workers
            self._inner, self._copied = loaders.with_state(loader) if needed else loader, dict(vars(loader))

    def _generator(self) -> Any:
        """A `DataLoader` draws its workers' seeds from this."""
        generator = self._original.generator if self._usual else None
        return None if generator is None else generator.get_state()

    def _set_generator(self, state: Any) -> None:
        if state is not None and self._generator() is not None:
            self._original.generator.set_state(state)
