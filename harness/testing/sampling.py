"""The contract of `harness_batch_sampler`, as a check."""

import copy
from collections import Counter
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from itertools import accumulate, cycle, islice, product

from harness.errors import PipelineError
from harness.hookspecs import Share
from harness.manager import Hooks


def check_sampler(plugin: object, *, samples: int = 25, replicas: int = 4) -> None:
    """Raise an `AssertionError` that shows the smallest case in which a plugin breaks `harness_batch_sampler`.

    It shards epochs of up to `samples` samples, numbered from 0, to up to `replicas` replicas: in training and in
    evaluation, in fixed and in varying batches, with and without a length. The plugin may pass on a case, by returning
    `None`, or refuse it with a `PipelineError`, but not all of them. No process is started.
    """
    hooks, answered = Hooks({type(plugin).__name__: plugin}), 0
    ways = range(1, samples + 1), range(1, replicas + 1), (1, 2, 3, 4, None), (True, False), (True, False)
    for count, size, batch_size, training, sized in product(*ways):
        case = _Case(_batches(count, batch_size), batch_size, size, training, sized)
        try:
            answered += case.check(hooks)
        except Exception as error:
            error.add_note(f"in {case}")
            raise
    _require(answered > 0, f"{type(plugin).__name__} sharded no epoch at all; have harness_batch_sampler return shares")


def _batches(count: int, batch_size: int | None) -> list[list[int]]:
    order, sizes = reversed(range(count)), cycle([batch_size] if batch_size else [2, 1, 3])
    return list(iter(lambda: list(islice(order, next(sizes))), []))


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


@dataclass(frozen=True)
class _Unsized:
    batches: list[list[int]]

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.batches)


@dataclass(frozen=True)
class _Case:
    batches: list[list[int]]
    batch_size: int | None
    size: int
    training: bool
    has_length: bool

    def check(self, hooks: Hooks) -> bool:
        """Whether the plugin answered."""
        answers = [self._shard(hooks, rank) for rank in range(self.size)]
        again = [self._shard(hooks, rank) for rank in reversed(range(self.size))]
        _require(answers == again[::-1], "a second call gave other shares; the hook must be pure")
        by_replica = [shares for shares in answers if shares is not None]
        if not by_replica:
            return False
        _require(len(by_replica) == self.size, "only some replicas got an answer")
        counts = [len(shares) for shares in by_replica]
        _require(len(set(counts)) == 1, f"the replicas got {counts} shares; give an empty one where there is nothing")
        epoch = Counter(index for batch in self.batches for index in batch)
        for shares in zip(*by_replica, strict=True):
            _require(all(set(share.indices) <= epoch.keys() for share in shares), f"{shares} hold unknown samples")
            _require(all(0 <= share.real <= len(share.indices) for share in shares), f"`real` is wrong in {shares}")
            *starts, total = accumulate((share.real for share in shares), initial=0)
            _require([share.start for share in shares] == starts, f"`start` should be {starts} in {shares}")
            _require(all(share.total == total for share in shares), f"`total` should be {total} in {shares}")
        real = Counter(index for shares in by_replica for share in shares for index in share.indices[: share.real])
        _require(
            self.training or real == epoch,
            f"evaluation must count each sample once, but misses {list(epoch - real)} and repeats {list(real - epoch)}",
        )
        _require(real <= epoch, f"training repeats {list(real - epoch)} as real; mark what is repeated as padding")
        return True

    def _shard(self, hooks: Hooks, rank: int) -> list[Share] | None:
        given = copy.deepcopy(self.batches)
        try:
            answer = hooks.harness_batch_sampler(
                batches=given if self.has_length else _Unsized(given),
                batch_size=self.batch_size,
                rank=rank,
                size=self.size,
                training=self.training,
            )
            if answer is None:
                return None
            shares = list(answer)
        except PipelineError:
            return None
        _require(given == self.batches, "the hook changed the batches that it was given")
        _require(all(isinstance(share, Share) for share in shares), "the hook must return `harness.Share`s")
        if self.has_length:
            _require(isinstance(answer, Sized), "the batches have a length, so the shares need one; return a list")
            _require(len(answer) == len(shares), f"the length is {len(answer)}, but there are {len(shares)} shares")
        return [share._replace(indices=list(share.indices)) for share in shares]
