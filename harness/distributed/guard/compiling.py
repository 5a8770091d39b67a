"""What the ranks tell each other of `torch.compile`: that one is compiling, and that one has given up on it."""

import logging
from collections.abc import Iterable
from types import FrameType

from harness.compat import dynamo
from harness.distributed.guard.board import COMPILING, RECOMPILE_LIMIT, Board

log = logging.getLogger(__name__)


class Compiling:
    """One rank's view of compilation in the whole job. The watchdog calls `post` and `hear` at each poll.

    A rank compiles when it meets a new shape or lacks a peer's cache, so its peers may wait minutes for it in the
    middle of training. They cannot see why, unless it tells them.
    """

    KEYS = (COMPILING, RECOMPILE_LIMIT)
    """The keys of the store whose values `hear` takes."""

    def __init__(self, board: Board, rank: int) -> None:
        self.since = float("inf")
        """Seconds since any rank was last heard to be compiling. The watchdog counts them up."""
        self._board, self._rank = board, rank
        self._sign = ""
        self._unposted = ""
        self._warned = False

    def start(self) -> None:
        # A `Group` call in compiled code must reach the guard's check each time, and the backend with its own memory.
        dynamo.never_trace("harness.distributed")
        dynamo.never_trace("harness.compat.views")
        dynamo.on_recompile_limit(self._give_up)

    def post(self, frames: Iterable[FrameType], tick: int) -> None:
        """Tell the others if this rank compiles or has given up. `frames` are its working threads' innermost."""
        if any(map(dynamo.is_compiling, frames)):
            self._board.store.set(COMPILING, f"{self._rank}/{tick}")
        if self._unposted:
            self._board.store.compare_set(RECOMPILE_LIMIT, "", self._unposted)
            self._unposted = ""

    def hear(self, sign: str, warning: str) -> None:
        if sign != self._sign:
            self._sign, self.since = sign, 0.0
        # Only rank 0 writes to the terminal, so it repeats the warning of whichever rank was first.
        if warning and self._rank == 0 and not self._warned:
            self._warned = True
            log.warning("%s", warning)

    def _give_up(self, function: str, reason: str) -> None:
        self._warned = True
        self._unposted = (
            f"Rank {self._rank} has reached torch's recompile limit for {function}, last because of: {reason}. "
            "Calls that fit none of its graphs now run uncompiled, which is slower, and a resumed run may differ in "
            "its last bits. If shapes vary, compile with `dynamic: true`; otherwise compile other blocks."
        )
        log.warning("%s", self._unposted)
