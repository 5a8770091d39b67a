"""Noticing launchers that have gone silent, and ranks that have stopped reporting."""

from collections.abc import Iterable, Sequence

from harness.distributed.guard.board import Alarm, Board, poll_interval
from harness.distributed.guard.watchdog import TICK
from harness.layout import Place, name_ranks

POLL = 0.2
"""Seconds between two looks of a launcher at its own ranks."""

_SILENCE = (5.0, 60.0)
"""A launcher does nothing but poll, so one that is silent for `guard.timeout`, held within these seconds, is gone."""
_SILENCE_AFTER_ALARM = 2.4


class Heartbeats:
    """One launcher's heartbeat, and its watch over those of others. A launcher is known by its ranks.

    The first launcher watches all the others, and they watch only the first. Silence is the sum of the seconds that the
    caller says it has waited, so that a job that was suspended as a whole loses no launcher.
    """

    def __init__(self, board: Board, places: Sequence[Place], own: range, timeout: float, setup_timeout: float) -> None:
        self._board, self._places, self._own, self._setup_timeout = board, places, own, setup_timeout
        self.interval = poll_interval(len(places), POLL)
        """Seconds between two beats."""
        self.patience = max(min(max(timeout, _SILENCE[0]), _SILENCE[1]), 3 * self.interval)
        """The silence after which a launcher is given up."""
        self.launchers = [range(first, first + len(own)) for first in range(0, len(places), len(own))]
        self.watched: dict[range, tuple[str, float]] = {}
        """For each launcher that is watched, its last beat and how long ago that was."""
        self.watch(self.launchers if own.start == 0 else self.launchers[:1])
        self._beats = 0

    def watch(self, launchers: Iterable[range]) -> None:
        for ranks in launchers:
            if ranks != self._own:
                self.watched.setdefault(ranks, ("", 0))

    def beat(self, waited: float, *, alarmed: bool = False) -> str:
        """Beat, and raise the alarm for launchers that are silent. Returns the kind of the job's first alarm."""
        self._beats += 1
        self._board.store.set(f"beat/{self._own.start}", str(self._beats))
        news = self._board.poll(*(f"beat/{ranks.start}" for ranks in self.watched))
        patience = _SILENCE_AFTER_ALARM + 2 * (self.interval - POLL) if alarmed else self.patience
        for (ranks, (last, silence)), beat in zip(list(self.watched.items()), news.values, strict=True):
            silence = silence + waited if beat == last else 0
            self.watched[ranks] = beat, silence
            time_to_start = 0 if beat or alarmed else self._setup_timeout
            if beat == "left":
                del self.watched[ranks]
            elif silence > patience + time_to_start:
                del self.watched[ranks]
                self._report_lost(ranks)
        return news.alarm

    def leave(self) -> None:
        """Tell the others that the silence from here on is no fault."""
        self._board.store.set(f"beat/{self._own.start}", "left")

    def any_is_lost(self) -> bool:
        """Whether any launcher has given another up."""
        return self._board.store.check(["lost"])

    def _report_lost(self, ranks: range) -> None:
        # Every launcher watches the first, and one alarm for it is enough.
        if self._board.store.add(f"lost/{ranks.start}", 1) == 1:
            place = self._places[ranks.start]
            text = f"{name_ranks(ranks)} on node {place.node} ({place.host}) went silent: killed, or cut off"
            self._board.store.set("lost", "")
            self._board.raise_alarm(Alarm("lost", ranks.start, text))


class RankSilence:
    """Notices that no rank's watchdog runs any more, which leaves no rank to say so. The first launcher keeps one."""

    def __init__(self, board: Board, world_size: int, timeout: float) -> None:
        self._board, self._ranks = board, range(world_size)
        self.timeout = max(timeout, 4 * poll_interval(world_size, TICK))
        self._ticks: dict[int, int] = {}
        self._since_reading = self._silence = 0.0

    def has_just_begun(self, waited: float) -> bool:
        """Whether, after `waited` more seconds, all ranks have been silent for `timeout`. True once for a silence."""
        self._since_reading += waited
        if self._since_reading < self.timeout / 4:
            return False
        ticks = {rank: status.tick for rank, status in self._board.statuses(self._ranks).items()}
        before = self._silence
        self._silence = before + self._since_reading if ticks and ticks == self._ticks else 0
        self._ticks, self._since_reading = ticks, 0
        return before < self.timeout <= self._silence
