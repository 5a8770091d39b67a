"""A loader without indices, such as one over an `IterableDataset`. It is passed through, and shards itself."""

import logging
from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader

from harness.distributed.group import Group
from harness.errors import PipelineError
from harness.training.context import Batch, Context
from harness.training.data.loader import EpochStart, Loader, QueuedBatch, WorkerStart, count_samples, set_epoch
from harness.training.fingerprints import fingerprints
from harness.training.seeding import derive, reseed

_DRY = object()
_CAUSES = "have its `__len__` count what one replica gets, with its workers and `drop_last`, or remove `__len__`"

log = logging.getLogger(__name__)


class StreamLoader(Loader):
    """Training ends with the first replica that runs dry; evaluation goes on, with dummy, until the last does."""

    def __init__(self, original: Any, context: Context, control: Group, loop: str) -> None:
        super().__init__(original, context, control, loop)
        lengths = control.all_gather_object(sized_len(original), label="the loader's length")
        known = [length for length in lengths if length is not None]
        self._length = (min if self.training else max)(known) if known == lengths else None
        self._inner = original
        if isinstance(original, DataLoader):
            original.worker_init_fn = WorkerStart(original.worker_init_fn)
        self._resumes = self._compared = False

    def close(self) -> Any:
        if isinstance(start := getattr(self.original, "worker_init_fn", None), WorkerStart):
            self.original.worker_init_fn = start.users
        return super().close()

    def _state(self) -> dict[str, Any]:
        return self.original.state_dict()  # type: ignore[no-any-return]

    def _load_state(self, state: dict[str, Any]) -> None:
        self.original.load_state_dict(state)
        self._resumes = True

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("this loader has no length")
        return self._length

    def view(self) -> Any:
        return self.original

    def batches(self, position: EpochStart) -> Iterator[Any]:
        set_epoch(self._inner, position.epoch)
        passes, self._passes = self._passes, self._passes + 1
        resumes, self._resumes = self._resumes, False
        reseed(self.seed(position, "stream", self.dp.rank, passes=passes))
        source = iter(self._inner)
        last, place = _DRY, 0
        for number in count(0 if passes else sum(batches for _, batches in position.consumed)):
            reseed(self.seed(position, "stream", self.dp.rank, number, passes=passes))
            data = next(source, _DRY)
            sizes = self._sizes(0 if data is _DRY else count_samples(data, 1))
            if not (all if self.training else any)(sizes):
                if self._length is not None and number < self._length and not resumes:
                    raise self.ended_short(number, self._length, _CAUSES)
                return
            if not self._compared and self.dp.size > 1:
                self._warn_if_unsharded(data)
            if data is not _DRY:
                last = data
            if last is _DRY:
                raise PipelineError(
                    f"the {self.loop} loader of replica {self.dp.rank} is empty while others' are not; "
                    "give each replica at least one batch, or use a map-style dataset"
                )
            if self.training and number % position.accumulation == 0:
                place = 0
            total = sum(sizes) * position.accumulation  # later batches of the step are taken to be of this size
            start, scale = place + sum(sizes[: self.dp.rank]), self.dp.size / sum(sizes)
            batch = Batch(range(count_samples(last, 1)), sizes[self.dp.rank or 0], start, total, scale)
            place += sum(sizes)
            yield self.queue(QueuedBatch(batch, data is _DRY, indexed=False), last)

    def _warn_if_unsharded(self, data: Any) -> None:
        """Compare the replicas' first batches. Collective."""
        self._compared = True
        found: list[Any] = []

        def note(value: Any) -> Any:
            found.append(value)
            return value  # the batch is built again from these, and its class may check them

        apply_to_collection(data, (Tensor, str, int, float), note, allow_frozen=True)
        arrays = {str(number): each for number, each in enumerate(found) if isinstance(each, Tensor)}
        digest = derive(*fingerprints(arrays).values(), *(each for each in found if not isinstance(each, Tensor)))
        if len(set(self.dp.all_gather_object(digest))) == 1 and found:
            log.warning(
                "All %d replicas got the same first batch from the %s loader, which has no indices for harness to "
                "shard. Have it take every `trainer.world_size`-th sample, starting at `trainer.global_rank`.",
                *(self.dp.size, self.loop),
            )

    def _sizes(self, mine: int) -> list[int]:
        """Each replica's batch size: the least among its sequence peers, so that all ranks decide alike."""
        sizes = torch.zeros(self.dp.size, dtype=torch.int64, device="cpu").fill_(torch.iinfo(torch.int64).max)
        sizes[self.dp.rank] = mine
        self.control.all_reduce(sizes, "min", label="the next batch")
        return sizes.tolist()
