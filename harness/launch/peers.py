"""The processes of the ranks on this machine, as one of those ranks sees them."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from subprocess import Popen

import psutil

from harness.distributed.guard.board import Board
from harness.layout import Place


class Peers:
    """Knows which local ranks have ended, and can end them. `children` are the ranks that this one has started."""

    def __init__(self, board: Board, places: Sequence[Place], rank: int, children: Mapping[int, Popen[bytes]]) -> None:
        self.children = children
        self.ranks = [other for other, place in enumerate(places) if place.node == places[rank].node]
        self._board, self._rank = board, rank
        self._processes = {rank: psutil.Process()}
        board.store.set(f"process/{rank}", json.dumps(_identity(self._processes[rank])))

    def discover(self) -> None:
        """Find the ranks that have introduced themselves since the last call."""
        for rank in [rank for rank in self.ranks if rank not in self._processes]:
            if introduction := self._board.read(f"process/{rank}"):
                identity = json.loads(introduction)
                # In another container the same number may belong to an unrelated process, which we must not touch.
                with suppress(psutil.Error):
                    if _identity(process := psutil.Process(identity[0])) == identity:
                        self._processes[rank] = process

    def ended(self) -> dict[int, int | None]:
        """The ranks that have ended, each with its exit status if it is a child."""
        ended: dict[int, int | None] = {rank: None for rank, each in self._processes.items() if not _is_alive(each)}
        codes = {rank: child.poll() for rank, child in self.children.items()}
        others = {rank: None for rank in ended if rank not in codes}
        return others | {rank: code for rank, code in codes.items() if code is not None}

    def reaped(self) -> set[int]:
        """The ranks whose parent has seen them end, which it does only once the last of their threads has exited."""
        return {rank for rank in self.ended() if rank in self.children or not self._processes[rank].is_running()}

    def family(self, rank: int) -> list[psutil.Process]:
        """A rank's process and its descendants, less the other ranks and theirs."""
        others = {each.pid for other, each in self._processes.items() if other != rank}
        family = [self._processes[rank]] if rank in self._processes else []
        for member in family:
            with suppress(psutil.Error):
                family += [child for child in member.children() if child.pid not in others]
        return family

    def kill(self, rank: int) -> None:
        """Kill a rank with all that it has started. Of this rank, kill only what it has started."""
        for member in self.family(rank)[rank == self._rank :]:
            with suppress(psutil.Error):
                member.kill()
        if rank in self.children:
            self.children[rank].kill()
            self.children[rank].wait()


def _identity(process: psutil.Process) -> list[float]:
    return [process.pid, round(process.create_time(), 2)]


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
