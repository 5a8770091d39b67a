"""A loader without indices, such as one over an `IterableDataset`. It is passed through, and shards itself."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DataLoader, IterableDataset

from harness.distributed.group import Group
from harness.errors import PipelineError
from harness.training.context import Batch, Context
from harness.training.data.digests import digest
from harness.training.data.loader import EpochStart, Loader, QueuedBatch, count_samples
from harness.training.data.stateful import has_state
from harness.training.data.stream_reader import DRY, Fetch, Pass, StreamReader
from harness.training.data.stream_workers import for_stock_loader, have_drawn
from harness.training.holders import is_local
from harness.training.state import Bookmark
from harness.training.stopwatch import Stopwatch

Moment = Literal["fetched ahead", "about to fetch", "within the epoch", "after the epoch"]
"""Where the training loop stands as it is saved."""

_CAUSES = "have its `__len__` count what one replica gets, with its workers and `drop_last`, or remove `__len__`"
_BY_REPLICA = (
    "With `dp = harness.context(trainer).groups['dp']`, have it take every `dp.size`-th file or sample from `dp.rank` "
    "on; for Hugging Face, `split_dataset_by_node(dataset, dp.rank, dp.size)`."
)
_NO_STATE = (
    "an IterableDataset, or a loader of a kind of its own, needs `state_dict` and `load_state_dict` to resume in the "
    "middle, or else `checkpoint.fast_forward: true`, which reads up to there again"
)
_NO_PLACE = "the checkpoint does not hold the stream's state; `checkpoint.fast_forward: true` reads up to its place"
_OTHER_BATCH = (
    "the stream gives another batch than it did at this place before. Its `state_dict` may leave out a shuffle buffer "
    "(as Hugging Face's `shuffle` does), a generator of its own or an order that it draws as it starts; or its data "
    "has changed"
)
_STEERED = "a hook changed the stream's state after the next batch had been fetched, and that change is lost"
_OF_RANK_0 = "the checkpoint holds only rank 0's place in the stream, and all replicas go on from there"
_RESHAPED = "the stream's state holds only for the `batch_size` and `num_workers` that it had, so it starts anew"
_ITERATOR = "the loader is an iterator, which went on from epoch to epoch and now starts anew; give it a `state_dict`"
_WORKERS_DREW = (
    "the stream's persistent workers had drawn random numbers, and start anew. Give the dataset a `state_dict`, or set "
    "`checkpoint.fast_forward: true`"
)

log = logging.getLogger(__name__)


class StreamLoader(Loader):
    """Training ends with the first replica that runs dry; evaluation goes on, with dummies, until the last does."""

    def __init__(
        self, original: Any, context: Context, control: Group, loop: str, watch: Stopwatch, *, saves: bool
    ) -> None:
        super().__init__(original, context, control, loop, watch)
        self.measure()
        self._inner = original
        self._reader = StreamReader(original, saves=saves and self.training)
        self.ordinary_state: Any = None
        """From a checkpoint in Lightning's form, which holds only rank 0's."""
        self._restored: Bookmark | None = None
        self._ahead: Fetch | None = None
        """The first fetch that the latest of Lightning's own has made. Going round takes it two."""
        self._yielded = 0
        self._compared = self._is_over = False

    def measure(self) -> None:
        """Agree on the length. Collective."""
        lengths = self.control.all_gather_object(sized_len(self.original), label="the loader's length")
        known = [length for length in lengths if length is not None]
        self._length = (min if self.training else max)(known) if known == lengths else None
        self.position = None

    def close(self) -> Any:
        self._reader.close()
        return super().close()

    def _state(self) -> dict[str, Any]:
        # torchdata would start a pass of its own if it were asked before its first batch.
        state = (self._restored["state"] or {}) if self._restored else self.original.state_dict()
        return for_stock_loader(state)  # type: ignore[no-any-return]

    def _load_state(self, state: dict[str, Any]) -> None:
        self.ordinary_state = state

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("this loader has no length")
        return self._length

    def view(self) -> Any:
        return self.original

    def stream(self) -> object:
        """The user's object whose attributes decide what is read, if there is one."""
        source = self.dataset if isinstance(self.original, DataLoader) else self.original
        is_users_loader = source is self.original and is_local(source) and hasattr(source, "__dict__")
        return source if isinstance(source, IterableDataset) or is_users_loader else None

    def bookmark(self, moment: Moment) -> Bookmark | None:
        """Where the batches that were trained on end. `None` if the loader has not been read."""
        reader, last = self._reader, self._reader.last
        if last is None:
            return self._restored
        if moment == "after the epoch" or self._is_over:
            if last.data is DRY or reader.is_steered():
                return reader.bookmark(reader.here(), DRY, over=True)
            return reader.bookmark(last.place, None, over=True)
        following = self._ahead if moment == "fetched ahead" else None
        if moment == "about to fetch":
            following = reader.peek()
        if following is None:
            return reader.bookmark(reader.here(), None, over=False)
        return reader.bookmark(following.place, following.data, over=False, steered=reader.is_steered())

    @property
    def knows_its_place(self) -> bool:
        return self._reader.knows_its_place

    def obstacle(self, bookmark: Bookmark | None, start: EpochStart) -> str | None:
        """Why an epoch cannot go on from its middle."""
        may_read_again = self.context.stage.checkpoint.fast_forward
        if not (self._reader.knows_its_place or may_read_again):
            return _NO_STATE
        if bookmark is None:
            return None if self.ordinary_state is not None or (may_read_again and not start.cycles) else _NO_PLACE
        if bookmark["state"] is None and not (may_read_again or has_state(self.original)):
            return _NO_PLACE
        for name, now in self._reader.shape.items():
            if (old := bookmark["shape"].get(name, now)) != now:
                return f"the stream's place holds only for `{name}` of {old}, which is now {now}"
        return None

    def restore(self, bookmark: Bookmark | None, start: EpochStart) -> str | None:
        """Go to where the checkpoint stood. Returns why that may not be exact.

        For the middle of an epoch, this follows `begin`. Otherwise it comes before the next epoch's hooks.
        """
        ordinary, self.ordinary_state = self.ordinary_state, None
        doubt = None
        if bookmark is None:
            if ordinary is None and not start.consumed:
                return None
            bookmark = self._ordinary_bookmark(ordinary, start)
            doubt = _OF_RANK_0 if ordinary is not None and start.consumed and self.dp.size > 1 else None
        elif bookmark["over"] and (loss := self._loss_between_epochs(bookmark)) is not None:
            bookmark, doubt = bookmark | {"state": None}, loss
        self._restored, self._passes, self._is_over = bookmark, bookmark["passes"], bookmark["over"]
        if not self._reader.restore(bookmark, self._pass(replace(start, epoch=bookmark["epoch"]))):
            return _OTHER_BATCH
        return _STEERED if bookmark["steered"] else doubt

    def forgets_unnoticed(self, bookmark: Bookmark | None) -> bool:
        """Whether persistent workers lose what their dataset holds, with no batch for `restore` to tell it by."""
        persists = getattr(self.original, "persistent_workers", False)
        return persists and not has_state(self.dataset) and (bookmark is None or bookmark["digest"] is None)

    def begin(self, position: EpochStart) -> None:
        super().begin(position)
        self._restored, self._ahead, self._is_over = None, None, False
        self._yielded = sum(batches for _, batches in position.consumed)

    def end_epoch(self) -> None:
        """Give no more batches until the next `begin`."""
        self._is_over = True

    def batches(self, position: EpochStart) -> Iterator[Any]:
        if self._is_over:
            return
        resumed = self._restored is not None
        if self._restored and self._restored["passes"] and all(self._sizes(self._reader.peek())):
            # Lightning ends the epoch once each loader has run dry, and has to learn again that this one did.
            self._restored = self._restored | {"passes": 0}
            return
        self._restored = None
        if not resumed:
            self._reader.start(self._pass(position))
        goes_round = not resumed and self._passes > 0
        self._passes += 1
        current = self._reader.current
        try:
            yield from self._rest_of_pass(position, resumed=resumed, goes_round=goes_round)
        finally:
            self._reader.leave(current)

    def _rest_of_pass(self, position: EpochStart, *, resumed: bool, goes_round: bool) -> Iterator[Any]:
        last, place = DRY, 0
        while True:
            fetch = self._reader.read()
            self._ahead, goes_round = self._ahead if goes_round else fetch, False
            sizes = self._sizes(fetch)
            if not (all if self.training else any)(sizes):
                got = fetch.place.batches if self.training else self._yielded
                if self._length is not None and got < self._length and not resumed:
                    raise self.ended_short(got, self._length, _CAUSES)
                self._is_over = self.training and not position.cycles
                return
            if not self._compared and self.control.size > 1:
                self._compare_ranks(fetch.data)
            last = last if fetch.data is DRY else fetch.data
            if last is DRY:
                raise PipelineError(
                    f"the {self.loop} loader of replica {self.dp.rank} is empty while others' are not; "
                    "give each replica at least one batch, or use a map-style dataset"
                )
            if self.training and self._yielded % position.accumulation == 0:
                place = 0
            total = sum(sizes) * position.accumulation  # later batches of the step are taken to be of this size
            start, scale = place + sum(sizes[: self.dp.rank]), self.dp.size / sum(sizes)
            batch = Batch(range(count_samples(last, 1)), sizes[self.dp.rank or 0], start, total, scale)
            place, self._yielded = place + sum(sizes), self._yielded + 1
            yield self.queue(QueuedBatch(batch, fetch.data is DRY, indexed=False), last)

    def _pass(self, position: EpochStart) -> Pass:
        seed = partial(self.seed, position, "stream", self.dp.rank, passes=self._passes)
        return Pass(position.epoch, self._passes, seed)

    def _loss_between_epochs(self, bookmark: Bookmark) -> str | None:
        """If the last epoch's state cannot be taken up: what the next one misses of it, which may be nothing."""
        if bookmark["shape"] != self._reader.shape:
            return _RESHAPED if bookmark["state"] is not None else ""
        if bookmark["ended"] or self.knows_its_place:
            return None
        if isinstance(self.original, Iterator):
            return _ITERATOR
        if self.context.stage.checkpoint.fast_forward:
            return None
        return _WORKERS_DREW if have_drawn(bookmark["state"]) else ""

    def _ordinary_bookmark(self, state: Any, start: EpochStart) -> Bookmark:
        over = self._is_over or not start.consumed
        return Bookmark(
            epoch=start.epoch,
            passes=0,
            batches=sum(batches for _, batches in start.consumed),
            state=state,
            generator=(None, None),
            ended=over,
            over=over,
            digest=None,
            steered=False,
            shape=self._reader.shape,
        )

    def _compare_ranks(self, data: Any) -> None:
        """Replicas must get different first batches, and the ranks of one replica the same. Collective."""
        self._compared = True
        found = set(self.control.all_gather_object((self.dp.rank, digest(data)), label="the first batch"))
        digests = {each for _, each in found}
        if len(found) > self.dp.size:
            log.warning(
                "The ranks of an `sp` or `tp` group got different first batches from the %s loader, though they work "
                "on one batch together. %s",
                *(self.loop, _BY_REPLICA),
            )
        elif self.dp.size > 1 and len(digests) == 1 and digests != {None}:
            log.warning(
                "All %d replicas got the same first batch from the %s loader, which has no indices for harness to "
                "shard. %s",
                *(self.dp.size, self.loop, _BY_REPLICA),
            )

    def _sizes(self, fetch: Fetch) -> list[int]:
        """Each replica's batch size: the least among its sequence peers, so that all ranks decide alike."""
        sizes = torch.zeros(self.dp.size, dtype=torch.int64, device="cpu").fill_(torch.iinfo(torch.int64).max)
        sizes[self.dp.rank] = 0 if fetch.data is DRY else count_samples(fetch.data, 1)
        with self.watch.among_ranks:
            self.control.all_reduce(sizes, "min", label="the next batch")
        return sizes.tolist()
