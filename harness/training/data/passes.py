"""The batches of each pass over a map-style loader in an epoch, as one process would get them."""

import logging
from collections.abc import Callable
from dataclasses import replace
from inspect import isgeneratorfunction
from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from harness.distributed.group import Group
from harness.training.data.loader import EpochStart, set_epoch
from harness.training.data.order import Batches, agree, order
from harness.training.plain import mark

_WITHOUT_STATE = (list, tuple, range, SequentialSampler, DistributedSampler)
_WITH_A_GENERATOR = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)

log = logging.getLogger(__name__)


class Passes:
    """Draws from the user's sampler for a `ShardedLoader`. Beside a longer loader, it is passed over several times."""

    def __init__(self, seed: Callable[[EpochStart, int], int], peers: Group, *, replays: bool) -> None:
        """`peers` must all get the same order. With `replays`, the sampler lives through every epoch."""
        self._seed, self._peers, self.replays = seed, peers, replays
        self._epochs = 0
        self._drawn: list[Batches] = []
        self._marks: object = None
        self._warned = False

    def catch_up(self, source: Batches, position: EpochStart, *, generator_is_saved: bool = False) -> None:
        """A sampler that shuffles in place, or owns a generator, gets its state by living through the epochs again."""
        if self.replays and _may_have_state(source, generator_is_saved):
            for epoch in range(self._epochs, position.epoch):
                self._draw(source, replace(position, epoch=epoch))
        self._epochs = position.epoch

    def begin(self, source: Batches, position: EpochStart) -> None:
        self.catch_up(source, position)
        self._source, self._position, self._epochs = source, position, position.epoch + 1
        self._drawn = [agree(each, self._peers) for each in self._draw(source, position)]
        self._marks = self._mark_lazy_samplers()

    def __getitem__(self, number: int) -> Batches:
        if number and not isinstance(self._drawn[0], list):
            return order(self._source, self._seed(self._position, number))
        return self._drawn[number % len(self._drawn)]

    def warn_if_changed(self) -> None:
        """Under Lightning, a sampler that yields index by index would have followed a change within the epoch."""
        if not self._warned and self._marks != self._mark_lazy_samplers():
            self._warned = True
            log.warning(
                "A sampler was changed during the epoch. An epoch's order is drawn as it starts, so that all ranks and "
                "a resume agree on it, and such a change shows only in the next."
            )

    def _draw(self, source: Batches, position: EpochStart) -> list[Batches]:
        """All passes at once for a sampler with a state, so that this does not depend on how far the epoch gets."""
        set_epoch(source, position.epoch)
        first = order(source, self._seed(position, 0))
        if not (position.cycles and position.lengths and isinstance(first, list) and first):
            return [first]
        passes = -(-max(position.lengths) // len(first))
        return [first, *(order(source, self._seed(position, number)) for number in range(1, passes))]

    def _mark_lazy_samplers(self) -> object:
        if sized_len(self._source) is None:
            return None
        samplers = [self._source, getattr(self._source, "sampler", self._source)]
        users = [each for each in samplers if not type(each).__module__.startswith("torch.")]
        lazy = [each for each in users if isgeneratorfunction(type(each).__iter__)]
        return [mark(getattr(each, "__dict__", None)) for each in lazy]


def _may_have_state(source: Batches, generator_is_saved: bool) -> bool:
    """torch's own samplers keep nothing from one epoch to the next, except in a generator that they were given."""
    if type(source) is not BatchSampler:
        return True
    sampler: Any = source.sampler
    if type(sampler) in _WITH_A_GENERATOR:
        return sampler.generator is not None and not generator_is_saved
    return type(sampler) not in _WITHOUT_STATE
