"""Starting a job's ranks again after a failure, for `harness run --restarts`."""

import logging
from collections.abc import Callable
from dataclasses import replace

from torch.distributed import DistError

from harness.launch.fork_server import ForkServer
from harness.launch.rank import Job
from harness.launch.rendezvous import Rendezvous
from harness.launch.supervisor import Outcome, Supervisor, catching_signals

log = logging.getLogger(__name__)


def supervise(
    job: Job, rendezvous: Rendezvous, restarts: int, on_restart: Callable[[], None], server: ForkServer | None
) -> Outcome:
    """Run this launcher's ranks to the job's end, starting them again up to `restarts` times.

    The launchers stay, with their store and their hold on the run folder, so a restart is the same job: it does not
    apply `--fresh` again, and no other job can come between two attempts.
    """
    exceptions: set[str] = set()
    signals: list[int] = []
    made = 0
    with catching_signals(signals):  # between two attempts too, and the next then stops at once
        while True:
            outcome = Supervisor(replace(job, address=rendezvous.address), rendezvous, signals, server).run()
            if outcome.status != 1 or not restarts:
                break
            if obstacle := _obstacle(outcome, rendezvous, exceptions, signals, restarts - made):
                outcome = replace(outcome, report=f"{outcome.report}\nIt is not restarted, since {obstacle}.")
                break
            made += 1
            exceptions.add(outcome.exception)
            on_restart()
            if not outcome.echo:
                log.info("\n%s\n", outcome.report)
                log.warning("Restart %d of %d: the run continues from its last checkpoint.", made, restarts)
    return replace(outcome, signal=signals[0] if signals else outcome.signal)


def _obstacle(
    outcome: Outcome, rendezvous: Rendezvous, exceptions: set[str], signals: list[int], left: int
) -> str | None:
    """Why the job ends here. If there is no reason, all launchers have moved on to the next attempt."""
    # All launchers have the same outcome, so they come to these three alike.
    if outcome.lacks_launcher:
        return "a node is gone; have torchrun or Slurm start the job again"
    if outcome.exception and outcome.exception in exceptions:
        return "the same exception has now been raised twice"
    if not left:
        return "no restart is left"
    try:
        return rendezvous.next_attempt("it was asked to stop" if signals or outcome.signal else None)
    except DistError:
        return "node 0 has left"
