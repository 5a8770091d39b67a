"""Running a pipeline: from its checks, through its ranks, to its summary."""

import logging
import os
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from torch.distributed import DistError

from harness.commands import planning
from harness.commands.run.stages import StageRunner
from harness.commands.run.summary import summary
from harness.compat.versions import untested_torch
from harness.errors import PipelineError, RunError, one_line
from harness.launch import cluster as clusters
from harness.launch.fork_server import ForkServer
from harness.launch.output import to_terminal
from harness.launch.rank import Job
from harness.launch.rendezvous import Rendezvous
from harness.launch.restarts import supervise
from harness.launch.supervisor import Outcome
from harness.layout import Layout
from harness.manager import Hooks, build_plugins, lay_out
from harness.pipeline import Pipeline, Stage
from harness.records import run_folder, schedule, stage_record
from harness.records.code_record import Code
from harness.records.job_record import JobRecord
from harness.records.packages import versions
from harness.training.checkpoints import weights
from harness.training.checkpoints.folder import listed

_ANY_TIME = datetime(2000, 1, 1, tzinfo=UTC)
"""What launchers take for `${now:...}` while they compare their pipelines."""

log = logging.getLogger(__name__)


def run(
    pipeline: planning.Source,
    overrides: planning.Overrides = (),
    *,
    plugins: Mapping[str, object] | None = None,
    fresh: bool = False,
) -> Path:
    """Run or continue a pipeline as `harness run` does, and return its run folder.

    `pipeline` is a path, a bundled name or a mapping; `plugins` adds plugin instances by name, of which each rank works
    on its own copy. Raises `PipelineError` for a mistake, `RuntimeError` with the report if the run fails, and
    `SystemExit` with 128 + signal if it is stopped.
    """
    # Lets the libraries that the pipeline imports ask whether CUDA is there without starting it.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    read = partial(planning.read, pipeline, overrides, plugins)
    checked = read()
    outcome = launch(checked, fresh=fresh, read_again=read)
    if outcome.status > 128:
        raise SystemExit(outcome.status)
    if outcome.status:
        raise (PipelineError if outcome.status == 2 else RuntimeError)(outcome.report)
    return checked.output_dir


def launch(
    pipeline: Pipeline,
    *,
    fresh: bool = False,
    restarts: int = 0,
    stands_for: Layout | None = None,
    quiet: bool = False,
    read_again: Callable[..., Pipeline] | None = None,
    server: ForkServer | None = None,
) -> Outcome:
    """Run this launcher's ranks. Mistakes that are found before they start are raised.

    `read_again(now=...)` gives the pipeline for another value of `${now:...}`. That is the time at which the run was
    first started, which is known only once the first launcher has the run folder. Without a `server`, ranks that
    cannot be forked from this process are spawned.
    """

    def at(time: datetime) -> Pipeline:
        return read_again(now=time) if read_again and pipeline.uses_now else pipeline

    started = time.monotonic()
    with to_terminal(quiet), pipeline.locating(), ExitStack() as held:
        cluster = clusters.detect(pipeline)
        if not stands_for:
            planning.plan(pipeline)
        held.enter_context(run_folder.announce(pipeline.output_dir))
        code = Code(pipeline.stages, pipeline.import_paths) if cluster.leads else None
        record = JobRecord(pipeline.output_dir)
        try:
            facts = _facts(at(_ANY_TIME)) | {"--restarts": restarts}
            rendezvous = held.enter_context(Rendezvous(cluster, pipeline.guard.setup_timeout, facts))
            was_empty = not run_folder.holds_a_run(pipeline.output_dir)
            first_start = rendezvous.decide(lambda: _claim(pipeline, rendezvous, held, record, fresh))
            pipeline = at(datetime.fromisoformat(first_start))
            data = rendezvous.decide(lambda: _check_stages(pipeline, rendezvous, first_start, stands_for, was_empty))
            names = [stage.name for stage in pipeline.stages]
            if data is not None:
                record.begin(names, cluster.devices, cluster.num_nodes)
                _check_sharing(pipeline, rendezvous)
        except (RunError, DistError) as error:
            cause = error if isinstance(error, RunError) else f"a node left, or node 0 cannot be reached ({error})"
            outcome = Outcome(1, f"The run failed at start-up: {cause}")
            record.end(outcome.status, outcome.report)
            return outcome
        if data is None:
            record.confirm_finished(names)
            outcome, headline = Outcome(0), f"{one_line(pipeline.name)} is finished; nothing is left to do."
        else:
            job = Job(
                StageRunner(pipeline, data, stands_for),
                rendezvous.address,
                rendezvous.places,
                pipeline.guard,
                pipeline.output_dir / "logs",
                cluster.on_loopback,
                clusters.gpus(pipeline, cluster),
                quiet,
            )
            if cluster.leads and job.gpus is not None and not job.uses_nccl:
                log.warning("The ranks share GPU %d and talk through gloo, which is slow.", job.gpus[0])
            outcome = supervise(job, rendezvous, restarts, record.note_restart, server)
            record.end(outcome.status, outcome.report)
            headline = f"{one_line(pipeline.name)} finished in {time.monotonic() - started:.0f} s."
        if outcome.status == 128 + signal.SIGUSR1 and "SLURM_JOB_ID" in os.environ:
            with suppress(RunError, DistError):  # all stay for it, since Slurm may end the job when one task exits
                rendezvous.decide(clusters.requeue)
        if code and outcome.status == 0:
            log.info("%s", "\n".join(["", headline, *summary(pipeline)]))
            _warn_of_old_results(pipeline, code)
    return outcome


def check(pipeline: Pipeline, *, fresh: bool) -> None:
    """Raise the mistakes for which `launch` would refuse, as far as they show without taking the run folder."""
    with pipeline.locating():
        planning.plan(pipeline)
    for number, stage in enumerate(pipeline.stages):
        stage_folder = pipeline.output_dir / stage.name
        with pipeline.locating(stage):
            if listed(stage_folder) and not fresh and not planning.is_trial(pipeline):
                schedule.judge(stage, schedule.StageRecord.of(stage, number, [], pipeline.output_dir), stage_folder)
            elif fresh or not stage_folder.exists():
                _check_sources(stage, pipeline.output_dir)


def _warn_of_old_results(pipeline: Pipeline, code: Code) -> None:
    """Warn of stages that older code has finished, since the summary shows their results too."""
    stages: dict[str, list[str]] = {}
    for stage in pipeline.stages:
        if changes := code.changes(pipeline.output_dir / stage.name):
            stages.setdefault(changes, []).append(stage.name)
    for changes, names in stages.items():
        log.warning(
            "The results of %s are those of earlier code, which has changed since: %s. "
            "For the results of the present code, add --fresh or give output_dir=NEW_FOLDER.",
            ", ".join(names),
            changes,
        )


def _facts(pipeline: Pipeline) -> dict[str, Any]:
    """What must be the same for all launchers."""
    facts: dict[str, Any] = {f"version of {name}": each for name, each in versions(pipeline).items()}
    facts |= {"output_dir": str(pipeline.output_dir), "stages": [stage.name for stage in pipeline.stages]}
    facts |= {"trainer.devices": clusters.count_devices(pipeline), "trainer.num_nodes": pipeline.num_nodes}
    facts |= {"runs on GPUs": clusters.uses_gpus(pipeline), "guard": str(pipeline.guard)}
    for stage in pipeline.stages:
        facts[f"{stage.name}: plugin order"] = list(stage.plugins)
        facts |= {f"{stage.name}: {key}": value for key, value in stage.settings.items()}
    return facts


def _claim(pipeline: Pipeline, rendezvous: Rendezvous, held: ExitStack, record: JobRecord, fresh: bool) -> str:
    """On the first launcher: take the run folder, and return the time at which its run was first started."""
    if rendezvous.cluster.num_nodes > 1:
        plans = planning.plan(pipeline, lambda: Layout(rendezvous.places))
        for warning in dict.fromkeys(warning for plan in plans for warning in plan.warnings):
            log.warning("%s", warning)
    if untested := untested_torch():
        log.warning("%s", untested)
    fresh = fresh or planning.is_trial(pipeline)
    held.enter_context(run_folder.claim(pipeline.output_dir, fresh, rendezvous.agents, pipeline))
    held.enter_context(record.kept())
    return run_folder.first_start(pipeline.output_dir)


def _check_stages(
    pipeline: Pipeline, rendezvous: Rendezvous, first_start: str, stands_for: Layout | None, was_empty: bool
) -> dict[str, list[str]] | None:
    """On the first launcher: check each stage's inputs and folder. Returns their fingerprints if work is left."""
    data, decisions = {}, {}
    for number, stage in enumerate(pipeline.stages):
        stage_folder = pipeline.output_dir / stage.name
        with pipeline.locating(stage):
            layout = Layout(stands_for.places if stands_for else rendezvous.places)
            data[stage.name] = _check_inputs(stage, stage_folder, layout)
            record = schedule.StageRecord.of(stage, number, data[stage.name], pipeline.output_dir)
            decisions[stage.name] = schedule.judge(stage, record, stage_folder, is_last=stage is pipeline.stages[-1])
            if decisions[stage.name].verdict != "skip" and not listed(stage_folder):
                _check_sources(stage, pipeline.output_dir)
    finished = {name: each.record for name, each in decisions.items() if each.verdict == "skip"}
    for warning in filter(None, (decisions[name].warning for name in finished)):
        log.warning("%s", warning)
    is_done = _settle_finished(pipeline, finished)
    if was_empty:  # so whatever is finished has been restored from elsewhere
        schedule.reopen_left_behind(pipeline, finished)
    if not is_done or not run_folder.is_recorded(pipeline.output_dir):
        stage_record.complete_first_release(pipeline.output_dir)
        run_folder.record(pipeline, rendezvous.address.prefix, first_start)
    return None if is_done else data


def _settle_finished(pipeline: Pipeline, finished: Mapping[str, schedule.StageRecord]) -> bool:
    """Update the records of finished stages, and reopen those whose result is damaged. Returns whether all are done."""
    pending = [stage for stage in pipeline.stages if stage.name not in finished]
    needed = {pipeline.output_dir / each.source for stage in pending for each in stage.weights_from}
    needed |= {stage.ckpt_path for stage in pending if stage.ckpt_path}
    is_done = not pending
    for name, record in finished.items():
        stage_folder = pipeline.output_dir / name
        record.refresh(stage_folder)
        # Checking means reading the whole checkpoint, which a job that continues other work is spared.
        matters = not pending or stage_folder in needed or pipeline.output_dir in needed
        if matters and schedule.reopen_if_damaged(stage_folder, record):
            is_done = False
    return is_done


def _check_inputs(stage: Stage, stage_folder: Path, layout: Layout) -> list[str]:
    plugins = build_plugins(stage.plugins)
    hooks = Hooks(plugins)
    lay_out(layout, hooks)
    fingerprints: list[str] = hooks.harness_check_inputs(
        stage=stage, folder=stage_folder, layout=layout, plugins=plugins
    )
    return fingerprints


def _check_sources(stage: Stage, output_dir: Path) -> None:
    """Look at the weights from outside of the run now, and not when the stages before this one have trained."""
    for key, each in schedule.StageRecord.sources(stage).items():
        source = each.source
        if not isinstance(source, Path) or source.is_relative_to(output_dir):
            continue
        if not source.exists():
            raise PipelineError(f"{source} does not exist; relative paths start at the working directory", key=key)
        # A file that may hold pickles cannot be opened without reading all of it.
        if key != "ckpt_path" and not stage.checkpoint.allow_pickle:
            weights.Reader(allow_pickle=False).check(weights.locate(source, output_dir), each.pick)


def _check_sharing(pipeline: Pipeline, rendezvous: Rendezvous) -> None:
    cluster, store = rendezvous.cluster, rendezvous.board.store
    patience = run_folder.sharing_patience(pipeline.guard)
    shared = run_folder.is_shared(pipeline.output_dir, rendezvous.address.prefix, patience)
    store.set(f"shared/{cluster.ranks[0]}", "yes" if shared else "no")

    def verdict() -> None:
        firsts = range(0, cluster.world_size, len(cluster.ranks))
        apart = {rendezvous.places[rank] for rank in firsts if store.get(f"shared/{rank}") != b"yes"}
        run_folder.refuse_unshared(pipeline.output_dir, apart)

    rendezvous.decide(verdict)
