"""Fetching a batch's samples, with the global generators seeded for each."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import Subset

from harness.training.data.purity import cannot_draw
from harness.training.seeding import derive, has_drawn_since, reseed

_FEW_SAMPLES = 8
"""Seeding so many takes no longer than finding out that it is needless."""


class SeededIndices(list[Any]):
    """A batch's indices, which seed the global generators for each sample as the loader takes them one by one.

    So the dataset needs no wrapper, and persistent workers learn the epoch. A dataset that takes all indices at once
    finds the generators seeded for the batch.
    """

    def __init__(self, indices: Sequence[Any], seed: int, repeats: Mapping[int, int]) -> None:
        """`repeats` has the place in the epoch of each sample, by its number here, that the epoch has had before."""
        super().__init__(indices)
        self._seed, self._repeats = seed, repeats
        reseed(self.seed_of(0) if len(indices) else derive(seed))

    def seed_of(self, number: int) -> int:
        if number in self._repeats:
            return derive(self._seed, self[number], "again", self._repeats[number])
        return derive(self._seed, self[number])

    def __iter__(self) -> Iterator[Any]:
        for number, index in enumerate(super().__iter__()):
            reseed(self.seed_of(number))
            yield index

    def __reduce__(self) -> tuple[type, tuple[list[Any], int, Mapping[int, int]]]:
        return SeededIndices, (self.copy(), self._seed, self._repeats)


class SeededOnce:
    """Stands in for a dataset that cannot draw, since seeding takes several times as long as fetching a table's row.

    Only a batch's last sample is seeded, so that `collate_fn` finds the generators as it otherwise would. A hook can
    turn augmentation on at any time, so the dataset is looked at again for each batch.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._may_draw = dataset, False

    def __getitems__(self, indices: SeededIndices) -> Any:
        if len(indices) > _FEW_SAMPLES and not self._may_draw:
            plain = indices.copy()
            if cannot_draw(self._dataset, plain):
                seed = indices.seed_of(len(plain) - 1)
                reseed(seed)
                samples = self._fetch(plain)
                # Should something have drawn that `cannot_draw` did not see, these samples are dropped.
                if not has_drawn_since(seed):
                    return samples
            self._may_draw = True
            reseed(indices.seed_of(0))
        return self._fetch(indices)

    def _fetch(self, indices: list[Any]) -> Any:
        """As torch's loader does."""
        if at_once := getattr(one_by_one(self._dataset), "__getitems__", None):
            return at_once(indices)
        return [self._dataset[index] for index in indices]


class _SubsetOneByOne(Subset[Any]):
    __getitems__ = None  # type: ignore[assignment]


def one_by_one(dataset: Any) -> Any:
    """The dataset itself or, for a `Subset` of a `Subset`, one with the same attributes that takes a single index.

    The outer one would go through all of a batch's indices before the inner one fetches a sample. The samples would
    then share one seed, and their draws would depend on what else is in the batch.
    """
    depth, innermost = 0, dataset
    while type(innermost) is Subset:
        depth, innermost = depth + 1, innermost.dataset
    if depth < 2 or getattr(innermost, "__getitems__", None):
        return dataset
    view = object.__new__(_SubsetOneByOne)
    view.__dict__ = vars(dataset)
    return view
