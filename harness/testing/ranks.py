"""Running a function on real ranks."""

import pickle
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from harness.discovery import find_plugin
from harness.distributed.guard.board import Alarm, Board
from harness.distributed.world import World
from harness.launch.cluster import Cluster
from harness.launch.rank import Job
from harness.launch.rendezvous import Rendezvous
from harness.launch.supervisor import Supervisor
from harness.layout import Layout
from harness.manager import Hooks, build_plugins, lay_out
from harness.pipeline import GuardSettings, Stage, load
from harness.training.context import on_ranks
from harness.training.stopping import StopRequest

T = TypeVar("T")


def run_ranks(
    function: Callable[..., T],
    devices: int,
    *,
    num_nodes: int = 1,
    plugins: Mapping[str, Any] | None = None,
    args: Sequence[Any] = (),
    timeout: float = 120,
    accelerator: str = "cpu",
) -> list[T]:
    """Run `function(context, *args)` on `devices` x `num_nodes` processes of this machine, and return their results.

    `plugins` is a pipeline's section of that name, and may hold plugin instances too. The context has no Trainer, and
    so no batch. A rank's exception is raised here; any other failure, and taking longer than `timeout` seconds, raises
    a `RuntimeError` with the guard's report.
    """
    listed = {name: each for name, each in (plugins or {}).items() if isinstance(each, Mapping | bool | None)}
    instances = {name: each for name, each in (plugins or {}).items() if name not in listed}
    source = {"model": {"_target_": "lightning.pytorch.LightningModule"}, "plugins": listed}
    (stage,) = load(source, find_plugin=find_plugin, instances=instances).stages
    cluster = Cluster.local(devices, num_nodes)
    lay_out(Layout.uniform(devices, num_nodes), Hooks(build_plugins(stage.plugins)))
    with tempfile.TemporaryDirectory() as scratch, Rendezvous(cluster, timeout, {}) as rendezvous:
        work = _Work(function, args, stage, Path(scratch))
        gpus = None if accelerator == "cpu" else range(devices)
        settings = GuardSettings(timeout, timeout)
        job = Job(work, rendezvous.address, rendezvous.places, settings, work.folder, True, gpus, quiet=True)
        alarm = Alarm("stall", 0, f"the timeout of {timeout:g} s")
        timer = threading.Timer(timeout, lambda: Board(rendezvous.address.connect(timeout)).raise_alarm(alarm))
        timer.start()
        try:
            outcome = Supervisor(job, rendezvous).run()
        finally:
            timer.cancel()
        if outcome.status == 0:
            return [pickle.loads(work.result(rank).read_bytes()) for rank in cluster.ranks]
        rank = outcome.rank or 0
        error: BaseException = RuntimeError(outcome.report)
        with suppress(Exception):  # there is none, or it does not unpickle
            error = pickle.loads(work.error(rank).read_bytes())
        error.add_note(f"The log of rank {rank}:\n{job.log(rank).read_text()}")
        raise error


@dataclass(frozen=True)
class _Work:
    function: Callable[..., Any]
    args: Sequence[Any]
    stage: Stage
    folder: Path

    def result(self, rank: int) -> Path:
        return self.folder / f"result-{rank}"

    def error(self, rank: int) -> Path:
        return self.folder / f"error-{rank}"

    def __call__(self, world: World, stop: StopRequest) -> None:
        plugins = build_plugins(self.stage.plugins)
        hooks = Hooks(plugins)
        layout = lay_out(Layout(world.places), hooks)
        context = on_ranks(self.stage, self.folder / self.stage.name, world, layout, plugins, hooks)
        context.folder.mkdir(exist_ok=True)
        try:
            result = self.function(context, *self.args)
        except BaseException as error:
            with suppress(Exception):  # the report has it in words
                self.error(world.rank).write_bytes(pickle.dumps(error))
            raise
        self.result(world.rank).write_bytes(pickle.dumps(result))
