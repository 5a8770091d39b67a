"""A loader's batch sampler, and stand-ins for it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from harness.errors import PipelineError
from harness.training.data.order import Batches


class UnsizedIterable:
    def __init__(self, iterate: Callable[[], Iterator[Any]]) -> None:
        self._iterate = iterate

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()


class SizedIterable(UnsizedIterable):
    def __init__(self, iterate: Callable[[], Iterator[Any]], length: Callable[[], int], like: object = None) -> None:
        super().__init__(iterate)
        self._length, self._like = length, like

    def __len__(self) -> int:
        return self._length()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_like"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A hook that sets `trainer.train_dataloader.batch_sampler.batch_size` means the user's batch sampler."""
        if name.startswith("_"):
            vars(self)[name] = value
        else:
            setattr(self._like, name, value)


@dataclass(frozen=True)
class Single:
    """Collates for a loader with `batch_size=None`, whose samples are its batches."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: list[Any]) -> Any:
        return self.collate(samples[0])


def batch_sampler_of(loader: DataLoader[Any], keep_last: bool) -> Batches:
    batches = loader.batch_sampler
    if batches is None:
        batches = BatchSampler(loader.sampler, 1, drop_last=False)
    if type(batches) is not BatchSampler:
        return batches
    sampler: Any = batches.sampler
    if type(sampler) is DistributedSampler:  # its order is kept and its sharding undone, since it pads unmarked
        sampler = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
    return BatchSampler(sampler, batches.batch_size, batches.drop_last and not keep_last)


def shards_itself(batches: Batches, replicas: int) -> bool:
    for sampler in (batches, getattr(batches, "sampler", None)):
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            if sampler.num_replicas != replicas:
                raise PipelineError(
                    f"{type(sampler).__name__} shards over {sampler.num_replicas} ranks, but {replicas} get different "
                    "batches; give it the size and rank of `harness.context(trainer).groups['dp']`"
                )
            return True
    return False
