"""What ranks and launchers tell each other through the store, which keeps working when collectives do not."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from typing import Literal, NamedTuple

from torch.distributed import PrefixStore, Store, TCPStore

from harness.distributed.guard.stacks import Line

Kind = Literal["mistake", "died", "raised", "mismatch", "lost", "aborted", "stall", "disconnected", "stopped"]
"""Why a job ends. An earlier kind is likelier to be the cause, and a later one to be an effect of another alarm."""

COMPILING, RECOMPILE_LIMIT = "compiling", "recompile-limit"
"""Keys of the store. The first changes while any rank compiles, and the second holds a warning for the terminal."""

_POLLS_A_SECOND = 64


def poll_interval(world_size: int, shortest: float) -> float:
    """Seconds between two polls of the store. It grows with the job, so that the store's load does not."""
    return max(shortest, world_size / _POLLS_A_SECOND)


@dataclass(frozen=True)
class Address:
    """Where a job's store listens, and the prefix of this attempt's keys."""

    host: str
    port: int
    prefix: str = ""

    def connect(self, timeout: float) -> Store:
        """A new connection. A call that blocks on one holds up every thread that shares it."""
        return PrefixStore(self.prefix, TCPStore(self.host, self.port, timeout=timedelta(seconds=timeout)))


@dataclass(frozen=True)
class Alarm:
    """A reason to end the job."""

    kind: Kind
    rank: int
    text: str = ""
    stack: list[Line] = field(default_factory=list)
    step: int | None = None


@dataclass(frozen=True)
class Status:
    """Where a rank stands."""

    rank: int
    stage: str
    step: int | None
    activity: str
    stack: list[Line]
    final: bool
    """Whether this was taken after an alarm. Only then are the next two known."""
    waits_in: str | None = None
    """The collective in which it waits for peers."""
    gpu_behind: str | None = None
    """A collective that its host has issued, but that its GPU has not reached."""
    tick: int = 0
    """Rises for as long as the rank's watchdog runs."""


class News(NamedTuple):
    """What one poll learns."""

    alarm: str
    """The kind of the first alarm, or nothing."""
    signal: int
    """The signal that asks the job to stop, or 0."""
    values: list[str]
    """Those of the further keys that were asked for."""


class Board:
    """Alarms, signals, heartbeats and each rank's status, over one connection to the store.

    The store has no read of several keys that may be missing, so `prepare` creates the keys that are polled.
    """

    def __init__(self, store: Store) -> None:
        self.store = store

    def prepare(self, world_size: int) -> None:
        """Called once for a job, before any rank starts."""
        keys = ["alarm", "signal", COMPILING, RECOMPILE_LIMIT]
        keys += [f"{name}/{rank}" for name in ("status", "beat") for rank in range(world_size)]
        self.store.multi_set(keys, [""] * len(keys))  # type: ignore[attr-defined]

    def poll(self, *keys: str) -> News:
        alarm, signal, *values = self.read_all(["alarm", "signal", *keys])
        return News(alarm, int(signal or 0), values)

    def raise_alarm(self, alarm: Alarm) -> None:
        self.append("alarms", json.dumps(asdict(alarm)))
        self.store.compare_set("alarm", "", alarm.kind)

    def alarms(self) -> list[Alarm]:
        """All alarms in the order in which they were raised. Every rank may raise one, so few should read them."""
        rows = map(json.loads, (self.read("alarms") or "").splitlines())
        return [Alarm(**row | {"stack": _lines(row["stack"])}) for row in rows]

    def post(self, status: Status) -> None:
        self.store.set(f"status/{status.rank}", json.dumps(vars(status)))

    def statuses(self, ranks: Iterable[int]) -> dict[int, Status]:
        """The latest status of those of `ranks` that have posted any."""
        rows = map(json.loads, filter(None, self.read_all([f"status/{rank}" for rank in ranks])))
        return {row["rank"]: Status(**row | {"stack": _lines(row["stack"])}) for row in rows}

    def note_signal(self, number: int) -> None:
        """Record the signal that stops the job. The first one counts."""
        self.store.compare_set("signal", "", str(number))

    def append(self, key: str, line: str) -> None:
        self.store.append(key, f"{line}\n")  # type: ignore[attr-defined]

    def read(self, key: str) -> str | None:
        return self.store.get(key).decode() if self.store.check([key]) else None

    def read_all(self, keys: Sequence[str]) -> list[str]:
        """The values of keys that are known to exist."""
        return [value.decode() for value in self.store.multi_get(list(keys))] if keys else []


def _lines(rows: list[tuple[str, int, str]]) -> list[Line]:
    return [Line(*row) for row in rows]
