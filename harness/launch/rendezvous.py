"""The launchers of a job find each other, and make sure that they are about to run the same thing."""

import hashlib
import json
import logging
import socket
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from typing import Any

from torch.distributed import DistError, PrefixStore, Store, TCPStore

from harness.distributed.guard.board import Address, Board, poll_interval
from harness.errors import PipelineError, RunError
from harness.launch.cluster import Cluster
from harness.launch.limits import allow_open_files
from harness.layout import Place, format_ranks, name_ranks

_GRACE = 10.0
"""Seconds for stragglers to hear an answer, or to be counted in a refusal that is certain already."""
_REGROUPING = 60.0
"""Seconds that launchers wait for each other after a failure, which includes the time that their ranks take to die."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Arrival:
    ranks: list[int]
    node: int | None
    host: str
    facts: str
    """Their key in the store, which launchers with the same facts share."""
    agent: str | None
    """What identifies the torchrun that started this launcher, if one did."""


class Rendezvous:
    """On entry, opens or joins the job's store and waits for all launchers. `facts` must be the same on each."""

    def __init__(
        self, cluster: Cluster, timeout: float, facts: Mapping[str, Any], check: Callable[[], None] = lambda: None
    ) -> None:
        """`check` is called during each wait, and may end it with an exception."""
        self.cluster, self._timeout, self._facts, self._check = cluster, timeout, facts, check
        self.agents: set[str] = set()
        """The torchrun agents of the whole job. Only the first launcher learns them."""
        self._rounds = self._others = 0
        self._poll = poll_interval(cluster.launchers, 0.4) / 8

    def __enter__(self) -> "Rendezvous":
        allow_open_files(self.cluster.world_size)
        self._deadline = time.monotonic() + self._timeout
        self._server = self._serve() if self.cluster.hosts_store else None
        try:
            self.address = Address(self.cluster.address, self._server.port if self._server else self.cluster.port)
            store = self._store = self._join()
            # torchrun's store outlives a restart, so each attempt works under a prefix of its own.
            prefix = uuid.uuid4().hex if self.cluster.leads else self._ask_for_prefix(store)
            self.address = replace(self.address, prefix=prefix)
            self.board = Board(PrefixStore(prefix, store))
            self._arrive(json.dumps(self._facts, sort_keys=True))
            self.places = [Place(*place) for place in self.decide(lambda: self._welcome(store))]
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        """Ends the store now: a traceback could keep it, and its port, for long."""
        self._server = None

    def decide(self, decision: Callable[[], Any]) -> Any:
        """Have the first launcher make a decision, a JSON value, and return it on all. Its refusal is everyone's."""
        self._rounds += 1
        key = f"decision/{self._rounds}"
        if self.cluster.leads:
            try:
                value = decision()
            except Exception as error:
                self._announce(key, {"mistake": isinstance(error, PipelineError), "error": str(error)})
                raise
            self._announce(key, {"value": value})
            return value
        answer = json.loads(self._await(self.board, key, time.monotonic() + self._timeout + _GRACE))
        self.board.append(f"{key}/heard", "")  # asks for no reply, which the store may not live to give
        if "error" in answer:
            raise (PipelineError if answer["mistake"] else RunError)(answer["error"])
        return answer["value"]

    def next_attempt(self, objection: str | None) -> str | None:
        """After a failure, move on to keys that no rank has written. If any launcher objects, all get its reason.

        A launcher calls this once its own ranks are gone, so no rank of the old attempt still writes when a new starts.
        """
        prefix = hashlib.sha256(self.address.prefix.encode()).hexdigest()[:32]
        board = Board(PrefixStore(prefix, self._store))
        self.board.append("objections", json.dumps(objection))
        if self.cluster.leads:
            objection = self._collect_objections()
            board.prepare(self.cluster.world_size)
            self._announce("next-attempt", {"objection": objection})
        else:
            try:
                answer = self._await(self.board, "next-attempt", time.monotonic() + 2 * _REGROUPING)
            except RunError:
                return "node 0 has left"
            self.board.append("next-attempt/heard", "")
            objection = json.loads(answer)["objection"]
        if objection is None:
            self.address, self.board = replace(self.address, prefix=prefix), board
        return objection

    def _collect_objections(self) -> str | None:
        deadline = time.monotonic() + _REGROUPING
        while True:
            answers = [json.loads(row) for row in self.board.store.get("objections").splitlines()]
            if any(answers) or len(answers) == self.cluster.launchers:
                return next(filter(None, answers), None)
            if time.monotonic() > deadline:
                return f"a node was not ready for it within {_REGROUPING:g} s"
            self._pause()

    def _announce(self, key: str, answer: Mapping[str, Any]) -> None:
        """Publish an answer, and wait until the others have heard it, since the store may end with this process."""
        self.board.store.set(key, json.dumps(answer))
        deadline = time.monotonic() + _GRACE
        while (self.board.read(f"{key}/heard") or "").count("\n") < self._others and time.monotonic() < deadline:
            time.sleep(self._poll)

    def _pause(self, polls: int = 1) -> None:
        self._check()
        time.sleep(polls * self._poll)

    def _arrive(self, facts: str) -> None:
        key = f"facts/{hashlib.sha256(facts.encode()).hexdigest()[:16]}"
        self.board.store.set(key, facts)
        me = Arrival(list(self.cluster.ranks), self.cluster.node, self.cluster.host, key, self.cluster.agent)
        self.board.append("arrivals", json.dumps(asdict(me)))

    def _serve(self) -> TCPStore:
        # Left to itself the store listens on every interface, whatever address it is given.
        cluster = self.cluster
        try:
            if cluster.on_loopback:
                listener = socket.create_server((cluster.address, cluster.port), backlog=4096)
            else:
                both = socket.has_dualstack_ipv6()
                family = socket.AF_INET6 if both else socket.AF_INET
                listener = socket.create_server(("", cluster.port), family=family, backlog=4096, dualstack_ipv6=both)
        except OSError as error:
            raise PipelineError(
                f"cannot listen on port {cluster.port} ({error.strerror}); set MASTER_PORT to a free one"
            ) from None
        port = listener.getsockname()[1]
        return TCPStore(
            cluster.address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )

    def _join(self) -> Store:
        notice = time.monotonic() + _GRACE
        while True:
            try:  # probed by hand, since the store logs a page for each failed attempt
                if self._server is None:
                    socket.create_connection((self.address.host, self.address.port), timeout=5).close()
                return TCPStore(self.address.host, self.address.port, timeout=timedelta(seconds=self._timeout))
            except OSError as error:
                if time.monotonic() > self._deadline:
                    raise RunError(f"{self._leader_is_missing()} ({error})") from None
                if time.monotonic() > notice:
                    log.info("Waiting for node 0 at %s:%d (%s).", self.address.host, self.address.port, error)
                    notice += 6 * _GRACE
                self._pause(4)

    def _ask_for_prefix(self, store: Store) -> str:
        ticket = uuid.uuid4().hex
        Board(store).append("harness/tickets", ticket)
        return self._await(Board(store), f"harness/{ticket}", self._deadline)

    def _await(self, board: Board, key: str, deadline: float) -> str:
        try:
            while (value := board.read(key)) is None:
                if time.monotonic() > deadline:
                    raise RunError(self._leader_is_missing())
                self._pause()
        except DistError:
            raise RunError("node 0 left during start-up; its output says why") from None
        return value

    def _leader_is_missing(self) -> str:
        return (
            f"node 0 did not answer at {self.address.host}:{self.address.port} within guard.setup_timeout of "
            f"{self._timeout:g} s; check that it was started, and MASTER_ADDR and MASTER_PORT"
        )

    def _welcome(self, store: Store) -> list[Place]:
        arrivals = self._receive(store)
        self.agents = {arrival.agent for arrival in arrivals if arrival.agent}
        self._refuse_differences(arrivals)
        if missing := self._missing(arrivals):
            if len(arrivals) == self.cluster.launchers:
                raise PipelineError(f"two launchers claim the same ranks, and none {missing}; check each NODE_RANK")
            raise RunError(
                f"{missing} did not arrive within guard.setup_timeout of {self._timeout:g} s; "
                "check that it was started, with this MASTER_ADDR and MASTER_PORT"
            )
        self.board.prepare(self.cluster.world_size)
        return _places(self.cluster, arrivals)

    def _receive(self, store: Store) -> list[Arrival]:
        answered: set[str] = set()
        deadline, notice = self._deadline, time.monotonic() + _GRACE
        while True:
            for ticket in set((Board(store).read("harness/tickets") or "").split()) - answered:
                store.set(f"harness/{ticket}", self.address.prefix)
                answered.add(ticket)
            arrivals = [Arrival(**json.loads(row)) for row in self.board.store.get("arrivals").splitlines()]
            self._others, now = len(arrivals) - 1, time.monotonic()
            if len({arrival.facts for arrival in arrivals}) > 1:
                deadline = min(deadline, now + _GRACE)
            if len(arrivals) >= self.cluster.launchers or now > deadline:
                return sorted(arrivals, key=lambda arrival: arrival.ranks)
            if now > notice:
                log.info("Waiting for %s.", self._missing(arrivals))
                notice = now + 6 * _GRACE
            self._pause()

    def _missing(self, arrivals: list[Arrival]) -> str | None:
        ranks = sorted(set(range(self.cluster.world_size)).difference(*(arrival.ranks for arrival in arrivals)))
        nodes = sorted({rank // self.cluster.devices for rank in ranks})
        return f"node {format_ranks(nodes)} ({name_ranks(ranks)})" if ranks else None

    def _refuse_differences(self, arrivals: list[Arrival]) -> None:
        facts = {key: json.loads(self.board.store.get(key)) for key in dict.fromkeys(each.facts for each in arrivals)}
        lines = []
        for name in dict.fromkeys(name for each in facts.values() for name in each):
            sides: dict[str, list[int]] = {}
            for arrival in arrivals:
                own = facts[arrival.facts]
                sides.setdefault(json.dumps(own[name]) if name in own else "not set", []).extend(arrival.ranks)
            if len(sides) > 1:
                shown = (f"{value} on {name_ranks(ranks)}" for value, ranks in sides.items())
                lines.append(f"  {name}: {'; '.join(shown)}")
        if lines:
            heading = "the ranks differ; start the same pipeline, with the same packages, everywhere:"
            more = [f"  and {len(lines) - 20} more"] if lines[20:] else []
            raise RunError("\n".join([heading, *lines[:20], *more]))


def _places(cluster: Cluster, arrivals: list[Arrival]) -> list[Place]:
    by_rank = [arrival for _, arrival in sorted((rank, each) for each in arrivals for rank in each.ranks)]
    if cluster.kind == "local":
        return [Place(*divmod(rank, cluster.devices), cluster.host) for rank in cluster.ranks]
    # Some launchers call each rank a node of its own, or name no node at all: then hosts tell.
    keys: list[object] = [(arrival.node, arrival.host) for arrival in by_rank]
    if len(set(keys)) != cluster.num_nodes:
        keys = [arrival.host for arrival in by_rank]
    nodes: dict[object, list[int]] = {}
    for rank, key in enumerate(keys):
        nodes.setdefault(key, []).append(rank)
    if (sizes := [len(ranks) for ranks in nodes.values()]) != [cluster.devices] * cluster.num_nodes:
        raise PipelineError(
            f"the launcher put {sizes} ranks on {len(sizes)} nodes, but the pipeline asks for "
            f"devices={cluster.devices} on each of num_nodes={cluster.num_nodes}; make them agree"
        )
    numbers = {key: node for node, key in enumerate(nodes)}
    return [Place(numbers[key], nodes[key].index(rank), by_rank[rank].host) for rank, key in enumerate(keys)]
