"""Making sure that the members of a group call the same collective, at no cost while every step looks alike.

1. Each member expects a batch to make the calls that the last batch of its loop made. Members that have agreed so far
   have the same expectation, so a call that meets it goes ahead with no communication.
2. Any other call is held back, and counted in the store under its digest. The member that completes the count releases
   all of them.
3. If a call stays held, its members either disagree or are slow. Its watchdog asks the group, and each member's
   watchdog publishes that call in full once the member has made it. The last to do so compares them.

Each of these costs the store a fixed number of requests for each member.
"""

import hashlib
import json
import sys
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
from torch.distributed import Store

from harness.distributed.guard.board import Board
from harness.distributed.guard.stacks import Line, call_site
from harness.layout import name_ranks

__collective__ = True  # see `waits.is_collective`

_REMEMBERED_CALLS = 100_000
_UNTIL_THE_GUARD_ENDS_IT = timedelta(days=20)


class Mismatch(RuntimeError):
    """The members of a group called different collectives, or passed tensors that do not fit together."""


class Call(NamedTuple):
    """What must be the same for all members of a collective."""

    name: str
    shape: tuple[int | None, ...] | None = None
    dtype: torch.dtype | None = None
    device: str = "cpu"
    """The kind of device, which chooses the backend: a gloo call and an NCCL call would wait for each other."""
    detail: str = ""

    def __str__(self) -> str:
        text = f"{self.name}({self.detail})" if self.detail else self.name
        if self.shape is None:
            return text
        shape = ", ".join("any" if size is None else str(size) for size in self.shape)
        text += f" of shape [{shape}], {str(self.dtype).removeprefix('torch.')}"
        return text if self.device == "cpu" else f"{text} on {self.device}"


class CallRecord(NamedTuple):
    """A call that this rank made."""

    number: int
    call: Call
    site: Line | None
    batch: int = 0

    def encode(self, rank: int) -> str:
        return json.dumps([rank, str(self.call), self.site and str(self.site), self.batch])


class CallChecker:
    """Checks the calls of one rank on one process group. A `Group` calls `check`, and the watchdog `answer`."""

    def __init__(self, board: Board, blocking: Store, name: str, ranks: Sequence[int], rank: int) -> None:
        """`blocking` is a connection for waiting, so that `board` stays free for other threads."""
        self.question_key = f"question/{name}"
        """Holds the number of a call that some member has been held in for a while."""
        self.latest: Call | None = None
        self._board, self._blocking = board, blocking
        self._name, self._size, self._rank = name, len(ranks), rank
        self._recent: deque[CallRecord] = deque(maxlen=4096)
        self._count = 0
        self._expected: dict[Hashable, list[Call]] = {}
        self._script: list[Call] = []
        self._position = self._batch = 0
        self._doubtful = False
        self._held: int | None = None
        self._held_at_last_poll: int | None = None
        self._last_released: int | None = None
        self._answered: deque[int] = deque(maxlen=64)
        board.store.append(self.question_key, "")  # type: ignore[attr-defined]

    def restart(self, loop: Hashable) -> None:
        """A batch of `loop` begins."""
        if self._position < len(self._script):  # if only this rank left calls out, its next one pairs with one of those
            del self._script[self._position :]
            self._doubtful = True
        self._script = self._expected.setdefault(loop, [])
        self._position = 0
        self._batch += 1

    def check(self, call: Call) -> None:
        """Return once `call` is known or expected to be what all members call."""
        record = CallRecord(self._count, call, call_site(sys._getframe()), self._batch)
        self._recent.append(record)
        self.latest = call
        self._count += 1
        position = self._position
        self._position += 1
        if not self._doubtful and position < len(self._script) and self._script[position] == call:
            return
        self._hold(record)
        self._doubtful = False
        if position < _REMEMBERED_CALLS:
            self._script[position : position + 1] = [call]

    def header(self, call: Call) -> str:
        """The record of a send or a receive. The sender passes its own along, for the receiver to `compare`."""
        self.latest = call
        return CallRecord(0, call, call_site(sys._getframe())).encode(self._rank)

    def answer(self, question: str) -> None:
        """Called at each poll of the watchdog with the value of `question_key`. Raises `Mismatch`."""
        held, before = self._held, self._held_at_last_poll
        self._held_at_last_poll = held
        if held is not None and held == before:
            self._board.store.set(self.question_key, str(held))
            self._publish(held)
        if question:
            self._publish(int(question))

    def _hold(self, record: CallRecord) -> None:
        store = self._board.store
        digest = hashlib.blake2b(f"{record.call} {record.batch}".encode(), digest_size=8).hexdigest()
        counter = self._key(record.number, digest)
        self._held = record.number
        if store.add(counter, 1) == self._size:
            store.set(self._key(record.number, "released"), "")
            store.delete_key(counter)
            if self._last_released is not None:  # all members are past it, or they could not have been counted
                for leftover in ("released", "calls", "published"):
                    store.delete_key(self._key(self._last_released, leftover))
        else:
            self._blocking.wait([self._key(record.number, "released")], _UNTIL_THE_GUARD_ENDS_IT)
        self._held, self._last_released = None, record.number

    def _publish(self, number: int) -> None:
        """Publish a call once, if this rank has made it and has not been released from it since."""
        if number in self._answered or number >= self._count:
            return
        self._answered.append(number)
        record = next((each for each in list(self._recent) if each.number == number), None)
        if record is None or number == self._last_released:
            return
        self._board.append(self._key(number, "calls"), record.encode(self._rank))
        if self._board.store.add(self._key(number, "published"), 1) == self._size:
            compare((self._board.read(self._key(number, "calls")) or "").splitlines())
            self._board.store.set(self._key(number, "released"), "")

    def _key(self, number: int, name: str) -> str:
        return f"call/{self._name}/{number}/{name}"


def compare(records: Sequence[str]) -> None:
    """Raise `Mismatch` unless the encoded `records` show one call, made in one batch."""
    decoded = sorted(map(json.loads, records))
    earliest = min((batch for *_, batch in decoded), default=0)
    sides: dict[str, dict[int, str | None]] = {}
    for rank, call, site, batch in decoded:
        side = call if batch == earliest else f"{call}, having gone on to a later batch"
        sides.setdefault(side, {})[rank] = site
    if len(sides) > 1:
        raise Mismatch(_describe(sides))


def _describe(sides: Mapping[str, Mapping[int, str | None]]) -> str:
    largest = max(sides.values(), key=len)
    odd = sorted(rank for sites in sides.values() for rank in sites if rank not in largest)
    has_majority = len(largest) > len(odd)
    lines = [f"{name_ranks(odd)} did not call what the others did:" if has_majority else "the ranks disagree:"]
    for call, sites in sorted(sides.items(), key=lambda side: len(side[1])):
        lines.append(f"  {name_ranks(list(sites))}: {call}")
        if site := next(iter(sites.values())):
            lines.append(f"    {site}")
    return "\n".join(lines)
