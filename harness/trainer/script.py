"""Running each of a script's calls, such as `fit` or `test`, as a stage."""

import logging
import os
import signal
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from harness.compat.versions import untested_torch
from harness.discovery import find_plugin
from harness.distributed.world import World
from harness.errors import PipelineError
from harness.launch import cluster as clusters
from harness.launch import script as ranks
from harness.launch.output import to_terminal
from harness.layout import Layout
from harness.manager import Hooks, build_plugins, lay_out
from harness.pipeline import Stage
from harness.pipeline.script import ScriptSettings
from harness.records import modules
from harness.records.code_record import Code
from harness.records.job_record import JobRecord
from harness.records.packages import versions
from harness.trainer import checks
from harness.trainer.folder import StageFolder, is_outdated, stage_name
from harness.training import seeding
from harness.training.checkpoints.checkpointer import Checkpointer
from harness.training.checkpoints.folder import listed
from harness.training.checkpoints.restorer import Restorer
from harness.training.checkpoints.weights import trained_stages
from harness.training.context import on_ranks
from harness.training.data.sharded import BatchSharding
from harness.training.data.stage_data import StageData
from harness.training.lightning.mesh_strategy import MeshStrategy
from harness.training.lightning.trainer import StageTrainer
from harness.training.prepare import prepare_model
from harness.training.runtime import Runtime, Saves
from harness.training.stopping import STOP_SIGNALS, Stopped, StopRequest

_UNSEEDED = (
    "The script has not drawn the same random numbers as at its first start. The Trainer's own draws continue, but a "
    "random split of the data, say, is another one now. Call `seed_everything` at the top of the script, and give "
    "each seed an `output_dir` of its own."
)
_NOTHING_TRAINED = (
    "Nothing was trained: %s had finished already, and the module now has the weights that it ended with. For another "
    "fold, other data or other starting weights, give the Trainer another `output_dir`."
)

log = logging.getLogger(__name__)


class Script:
    """Gives a `harness.Trainer` in a user's script what `harness run` gives it for a stage.

    The plugins and their callbacks last as long as the Trainer, as the user's callbacks do.
    """

    supervised = False

    def __init__(self, pipeline: str | Path | Mapping[str, Any] | None) -> None:
        self.settings = ScriptSettings.read(pipeline, find_plugin)
        with self.settings.pipeline.locating():
            self._plugins = build_plugins(self.settings.pipeline.stages[0].plugins)
            self.callbacks: Sequence[Callback] = checks.plugins_callbacks(Hooks(self._plugins))
        self._calls: Counter[str] = Counter()
        self._last_fit: str | None = None
        self._code: Code | None = None
        if self.settings.output_dir:
            modules.imported()  # takes the files' digests now, before they can be edited while the script prepares

    def check_layout(self, devices: int, num_nodes: int) -> None:
        """Refuse groups that do not fit the ranks, before any rank starts."""
        with self.settings.pipeline.locating():
            lay_out(Layout.uniform(devices, num_nodes), Hooks(self._plugins))

    def last_checkpoint(self) -> Path | None:
        """The newest checkpoint in `output_dir`: of this Trainer's last `fit`, or else of an earlier start."""
        output_dir = self.settings.output_dir
        if output_dir is None:
            return None
        if self._last_fit:
            stages = [output_dir / self._last_fit]
        else:
            stages = list(takewhile(lambda stage: not is_outdated(stage), trained_stages(output_dir)))
        return next(reversed([checkpoint for stage in stages for checkpoint in listed(stage)]), None)

    @contextmanager
    def stage(self, trainer: StageTrainer, ckpt_path: Any) -> Iterator[Runtime]:
        action, seed = trainer.action, self.settings.seed
        name = stage_name(action, self._calls[action] + 1)
        seed = seeding.next_seed() if seed is None else seed
        output_dir = None if trainer.is_trial else self.settings.output_dir
        unfinished = False
        try:
            with (
                self._world(trainer, name, output_dir) as world,
                self.settings.pipeline.locating(),
                ExitStack() as held,
            ):
                held.enter_context(to_terminal(quiet=False, speaks=world.rank == 0))
                if untested := untested_torch():
                    log.warning("%s", untested)
                seed, output_dir = world.control.broadcast_object((seed, output_dir), src=0)
                folder = held.enter_context(StageFolder(self.settings, output_dir, name, world)) if output_dir else None
                record = JobRecord(folder.path.parent) if folder else None
                if record and world.rank == 0:
                    held.enter_context(record.kept())
                stage = self._describe(trainer, name, folder.seed(seed) if folder else seed, ckpt_path)
                if stage.seed != seed and action == "fit":
                    log.warning("%s", _UNSEEDED)
                runtime = self._set_up(trainer, stage, world, folder, held)
                if folder and record:
                    self._begin(trainer, runtime, folder, record, held)
                unfinished = folder is not None and action == "fit"
                ended_with = listed(folder.path)[-1:] if folder and folder.had_finished else []
                with self._stopping(trainer, runtime, saves=folder is not None):
                    yield runtime
                unfinished = False
                if folder and record:
                    folder.finish()
                    record.end(0)
                if folder and ended_with and ended_with == listed(folder.path)[-1:]:
                    log.warning(_NOTHING_TRAINED, folder.path)
        finally:
            if unfinished:  # calling `fit` again continues this stage, as starting the script again would
                self._last_fit = name
            else:
                self.count_call(trainer)

    def count_call(self, trainer: StageTrainer) -> None:
        """Note that a call is over, whether it ran in this process or in ranks that were spawned for it."""
        if not trainer.is_trial:
            self._calls[trainer.action] += 1
            seeding.advance()
            if trainer.action == "fit":
                self._last_fit = stage_name("fit", self._calls["fit"])

    def leave(self) -> None:
        """Leave the job. A spawned rank calls this when the one call that it was started for is over."""
        if ranks.Membership.current:
            ranks.Membership.current.leave()

    @contextmanager
    def _world(self, trainer: StageTrainer, name: str, output_dir: Path | None) -> Iterator[World]:
        strategy, pipeline = trainer.strategy, self.settings.pipeline
        if isinstance(strategy, MeshStrategy):
            strategy.set_world_ranks()  # a spawned rank has learnt its number only now
        device = strategy.root_device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not isinstance(strategy, MeshStrategy) or strategy.world_size == 1:
            with ranks.alone(device, with_process_group=isinstance(strategy, MeshStrategy)) as world:
                world.guard.settings = pipeline.guard
                yield world
            return
        guard = checks.guard_settings(pipeline, strategy)
        membership = ranks.Membership.current
        if membership is None:
            cluster = clusters.of_script(trainer.cluster_environment, strategy.num_processes, strategy.num_nodes)
            facts = {f"version of {package}": each for package, each in versions(pipeline).items()}
            facts |= {key: value for key, value in pipeline.stages[0].settings.items() if key.startswith("plugins.")}
            membership = ranks.Membership(cluster, guard, facts, strategy.children())
        if membership.cluster.world_size != strategy.world_size:
            raise PipelineError(
                f"this script runs as {membership.cluster.world_size} ranks already, and cannot change to "
                f'{strategy.world_size}; keep the number, or use strategy="ddp_spawn" for all its Trainers',
                key="devices",
            )
        logs = output_dir / "logs" if output_dir else None
        nccl = device.type == "cuda" and strategy.process_group_backend != "gloo"
        with membership.call(name, guard, logs, device, nccl=nccl) as world:
            yield world

    def _describe(self, trainer: StageTrainer, name: str, seed: int, ckpt_path: Any) -> Stage:
        is_local = isinstance(ckpt_path, str | Path) and os.path.exists(ckpt_path)  # noqa: PTH110 - it may be a URL
        path = Path(ckpt_path).absolute() if is_local else None
        module, arguments = trainer.lightning_module, checks.trainer_arguments(trainer)
        stage = self.settings.stage(name, trainer.action, seed, module, trainer.datamodule, arguments, path)
        return replace(stage, scratch=trainer.is_trial)

    def _set_up(
        self, trainer: StageTrainer, stage: Stage, world: World, folder: StageFolder | None, held: ExitStack
    ) -> Runtime:
        plugins, hooks = self._plugins, Hooks(self._plugins)
        layout = lay_out(Layout(world.places), hooks)
        hooks.reviewed("harness_plan", lambda _, lines: list(lines or ()), stage=stage, layout=layout, plugins=plugins)
        checks.check_call(trainer, stage, layout, hooks, saves=folder is not None)
        path = folder.path if folder else Path(trainer.default_root_dir)
        inputs = {"stage": stage, "folder": path, "layout": layout, "plugins": plugins}
        fingerprints = world.decide(partial(hooks.harness_check_inputs, **inputs))
        if folder:
            folder.open(stage, self._calls.total(), fingerprints)

        context = on_ranks(stage, path, world, layout, plugins, hooks)
        sharding = BatchSharding(trainer.shards_loaders, replays=not trainer.reload_dataloaders_every_n_epochs)
        stop, restorer = StopRequest(world.guard), Restorer(context, world, has_folder=folder is not None)
        checkpointer = None
        if restorer.metrics_file:
            held.enter_context(restorer.metrics_file.attached(trainer))
            checkpointer = Checkpointer(context, world, stop, restorer.metrics_file)
        prepare = partial(prepare_model, restorer=restorer, checkpointer=checkpointer)
        data = StageData(context, world, sharding)
        return Runtime(context, world, layout, data, stop, prepare, checkpointer or Saves())

    def _begin(
        self, trainer: StageTrainer, runtime: Runtime, folder: StageFolder, record: JobRecord, held: ExitStack
    ) -> None:
        """Have the run folder say that this call is under way, with which code, and later how it has ended."""
        stage, world = runtime.context.stage, runtime.world
        record.begin(record.stages_up_to(stage.name), trainer.num_devices, trainer.num_nodes)
        if world.size > 1 and ranks.Membership.current:
            ranks.Membership.current.report_to(record.end_by_guard)
        if world.rank == 0:
            self._code = self._code or Code([stage], self.settings.pipeline.import_paths)
            held.enter_context(self._code.recording(folder.path))

    @contextmanager
    def _stopping(self, trainer: StageTrainer, runtime: Runtime, *, saves: bool) -> Iterator[None]:
        """Handle the signals that Lightning's handlers cannot, and exit for one with its status rather than with 0."""
        environment, world, stop = trainer.cluster_environment, runtime.world, runtime.stop
        requeues = isinstance(environment, SLURMEnvironment) and environment.auto_requeue
        numbers = set(STOP_SIGNALS) if saves else {signal.SIGTERM}
        numbers |= {environment.requeue_signal} if requeues else set()
        with ExitStack() as listening:
            if saves or world.size > 1:
                listening.enter_context(stop.listening(numbers))
            try:
                yield
            except SIGTERMException as stopped:
                number: int = signal.SIGTERM
                if isinstance(stopped, Stopped):
                    runtime.saves.close()
                    number = max(world.control.all_gather_object(stop.number))
                    world.guard.forget_signal()
                if requeues and number == environment.requeue_signal:
                    if not saves:  # Lightning looks for this file when the job starts again
                        trainer.save_checkpoint(trainer.checkpoint_connector.hpc_save_path(trainer.default_root_dir))
                    world.decide(clusters.requeue)
                stopped.code = 128 + number
                raise
            finally:
                if world.size == 1:  # among several, the writer may be waiting for a rank that is gone
                    runtime.saves.close()
