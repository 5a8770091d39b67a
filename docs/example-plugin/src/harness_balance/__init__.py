"""Length-balanced batching."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence, Sized
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import harness


class Balance:
    """Shards each global batch so that the replicas get about the same total length.

    Args:
        lengths: A text file with the length of each training sample, one a line.
    """

    def __init__(self, lengths: Path) -> None:
        self.path = lengths

    @harness.hookimpl
    def harness_plan(self, layout: harness.Layout) -> list[str]:
        return [f"evens out lengths over {len(layout['dp'][0])} replica(s)"]

    @harness.hookimpl
    def harness_check_inputs(self) -> str:
        return hashlib.sha256(repr(self._lengths).encode()).hexdigest()

    @harness.hookimpl
    def harness_batch_sampler(
        self, batches: Iterable[Sequence[int]], rank: int, size: int, training: bool
    ) -> Iterable[harness.Share] | None:
        if not training:
            return None
        shares = self._shares(iter(batches), rank, size)
        return list(shares) if isinstance(batches, Sized) else shares

    def _shares(self, batches: Iterator[Sequence[int]], rank: int, size: int) -> Iterator[harness.Share]:
        while samples := list(chain.from_iterable(islice(batches, size))):
            hands = self._deal(samples, size)
            yield harness.Share(hands[rank], len(hands[rank]), sum(map(len, hands[:rank])), len(samples))

    def _deal(self, samples: list[int], size: int) -> list[list[int]]:
        """The longest first, each to the lightest replica that has room. Equal counts keep a mean loss the same."""
        if max(samples) >= len(self._lengths):
            raise harness.PipelineError(f"{self.path} has no line for sample {max(samples)}; write one for each")
        hands: list[list[int]] = [[] for _ in range(size)]
        loads, room = [0] * size, -(-len(samples) // size)
        for sample in sorted(samples, key=self._lengths.__getitem__, reverse=True):
            lightest = min((rank for rank in range(size) if len(hands[rank]) < room), key=loads.__getitem__)
            hands[lightest].append(sample)
            loads[lightest] += self._lengths[sample]
        return hands

    @cached_property
    def _lengths(self) -> list[int]:
        try:
            return [int(line) for line in self.path.read_text().split()]
        except (OSError, ValueError) as error:
            raise harness.PipelineError(f"cannot read {self.path} ({error}); give one whole number a line") from None
