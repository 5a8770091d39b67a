"""The run folder: claiming it, and recording the run in it."""

import errno
import fcntl
import logging
import os
import socket
import time
import uuid
from collections.abc import Iterable, Iterator, Set
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from harness.compat.system import environment
from harness.errors import PipelineError, first_few
from harness.layout import Place
from harness.pipeline import GuardSettings, Pipeline
from harness.records import ownership
from harness.records.downloads import download_weights
from harness.records.mirrors import Mirrors
from harness.records.ownership import LOCK, LOGS, PIPELINE, RUN_RECORD, STARTERS, VERSIONS
from harness.records.packages import versions
from harness.training import files
from harness.training.checkpoints.sources import STAGE_RECORD

FORMAT = 1
ENVIRONMENT_VARIABLE = "HARNESS_RUN_FOLDER"

log = logging.getLogger(__name__)


@contextmanager
def claim(folder: Path, fresh: bool, agents: Set[str], pipeline: Pipeline | None = None) -> Iterator[None]:
    """Hold `folder` for this process; the kernel lets go of it however the process ends.

    The plugins of `pipeline` may fill the folder first, and see it last.

    `agents` are the torchrun agents of this job. A restart repeats the command, `--fresh` included, but must continue.
    """
    ours = holds_a_run(folder)
    for name in (PIPELINE, RUN_RECORD, VERSIONS):
        if not ours and os.path.exists(folder / name):  # noqa: PTH110 (`Path.exists` raises for a name too long)
            raise PipelineError(f"{folder} holds a {name} but is no run folder; choose another", key="output_dir")
    mirrors = Mirrors(pipeline)
    with _lock(folder):
        if not ours:
            mirrors.fetch(folder)
            ours = holds_a_run(folder)
        record = folder / STARTERS
        earlier = set(record.read_text(errors="replace").splitlines()) if record.exists() else None
        slurm_job = {f"Slurm job {os.environ['SLURM_JOB_ID']}"} if "SLURM_JOB_ID" in os.environ else set()
        restarted = _is_restart(earlier, agents, slurm_job)
        if fresh and ours and restarted:
            log.info("This job was restarted, so it continues its run in spite of --fresh.")
        elif fresh and ours:
            aside, left = ownership.set_run_aside(folder, pipeline)
            log.info("The old run is now %s.", aside)
            if left:
                log.info("What it did not write stays in %s: %s.", folder, first_few(left, 5))
        starters = {*agents, *slurm_job, *(earlier if earlier and restarted else ())}
        files.write_text(record, "".join(f"{each}\n" for each in sorted(starters)))
        try:
            with ownership.watching(folder, pipeline):
                (folder / LOGS).mkdir(exist_ok=True)
                if pipeline:
                    download_weights(pipeline)
                yield
        except KeyboardInterrupt:
            mirrors = Mirrors(None)  # whoever presses Ctrl-C wants no wait for a store
            raise
        finally:
            mirrors.release(folder)


def holds_a_run(folder: Path) -> bool:
    """Whether `folder` is a run's. Where `run.json` is missing or damaged, the run's other files tell."""
    if not os.path.isdir(folder) or not os.access(folder, os.X_OK):  # noqa: PTH112
        return False
    record = folder / RUN_RECORD
    if "attempt" in read(folder) or (record.is_file() and not record.stat().st_size):
        return True
    has_stages = any(folder.glob(f"*/{STAGE_RECORD}"))
    was_claimed = (folder / LOCK).exists() and any((folder / name).exists() for name in (RUN_RECORD, VERSIONS))
    return has_stages or was_claimed


def read(folder: Path) -> dict[str, Any]:
    """The run's `run.json`, or nothing if that is missing or damaged. The next start writes it anew."""
    return files.read_json(folder / RUN_RECORD) or {}


def is_recorded(folder: Path) -> bool:
    """Whether the run's records can be read, and are of the place where it is now."""
    has_pipeline = bool(recorded_folder(folder / PIPELINE))
    return has_pipeline and read(folder).get("folder") == str(folder) and bool(files.read_json(folder / VERSIONS))


def recorded_folder(pipeline_file: Path) -> str | None:
    """The `output_dir` in a run's copy of its pipeline. The first release left no other trace of its place."""
    return _read_pipeline(pipeline_file).get("output_dir")


def _read_pipeline(file: Path) -> dict[str, Any]:
    """The top-level keys of a pipeline file, unresolved. There are none if it is missing or damaged."""
    try:
        content = YAML(typ="base").load(file)
    except (OSError, ValueError, YAMLError):
        return {}
    return content if isinstance(content, dict) else {}


def _is_restart(earlier: Set[str] | None, agents: Set[str], slurm_job: Set[str]) -> bool:
    """Whether the job that last ran in the folder, started by `earlier`, is this one.

    The counts of restarts cannot tell. torchrun's stays 0 when a node joins or leaves, and either count rises even if
    the first attempt never got as far as the folder.
    """
    requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    rerun = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    if earlier is None:  # the first release kept no such record
        return requeued or rerun
    return bool(earlier & agents) or (requeued and bool(earlier & slurm_job)) or (rerun and not agents)


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    try:
        folder.resolve().mkdir(parents=True, exist_ok=True)  # it may be a link to a folder that is yet to be made
        file = (folder / LOCK).open("a+", errors="replace")
    except OSError as error:
        raise PipelineError(f"cannot write to {folder} ({error.strerror}); choose another", key="output_dir") from None
    with file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                log.warning("%s cannot be locked (%s), so start only one run in it at a time.", folder, error.strerror)
            else:
                file.seek(0)
                raise PipelineError(
                    f"{folder} is held by a live run ({file.read().strip()}); stop that, or give output_dir=NEW_FOLDER"
                ) from None
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}\n")
        file.flush()
        yield


def announce(folder: Path) -> AbstractContextManager[None]:
    """Name the run folder in the environment, for code that runs without a Trainer. Ranks inherit it."""
    return environment({ENVIRONMENT_VARIABLE: str(folder.absolute())})


def first_start(folder: Path) -> str:
    """The time at which the run in `folder` was first started, in ISO format. For a new run, that is now."""
    if (folder / RUN_RECORD).exists() and "attempt" not in read(folder):
        log.warning("%s is damaged, and is written anew.", folder / RUN_RECORD)
    with suppress(ValueError):
        return datetime.fromisoformat(str(read(folder).get("started"))).isoformat()
    return datetime.now().astimezone().isoformat()


def record(pipeline: Pipeline, attempt: str, started: str, **more: object) -> None:
    folder = pipeline.output_dir
    record = {"format": FORMAT, "attempt": attempt, "import_paths": list(map(str, pipeline.import_paths))}
    record |= {"working_directory": str(Path.cwd()), "folder": str(folder), "started": started}
    files.write_json(folder / RUN_RECORD, record | more)
    files.write_json(folder / VERSIONS, versions(pipeline))
    files.write_text(folder / PIPELINE, pipeline.text)


def record_script(pipeline: Pipeline) -> str:
    """Record a call of `harness.Trainer`, whose `pipeline` has no model. Returns the name of this attempt."""
    attempt = uuid.uuid4().hex
    record(pipeline, attempt, first_start(pipeline.output_dir), script=True)
    return attempt


def is_of_a_script(folder: Path) -> bool:
    if "attempt" in (record := read(folder)):
        return bool(record.get("script"))
    # The record is damaged, but a script's pipeline can be told by having no model.
    copies = (folder / PIPELINE, *folder.glob(f"*/{PIPELINE}"))
    return not any(_read_pipeline(file).keys() & {"model", "stages"} for file in copies)


def sharing_patience(guard: GuardSettings) -> float:
    return min(60, guard.setup_timeout / 2)


def refuse_unshared(folder: Path, apart: Iterable[Place]) -> None:
    if nodes := sorted({f"{place.node} ({place.host})" for place in apart}):
        raise PipelineError(
            f"node {', '.join(nodes)} does not see what node 0 wrote to {folder}; "
            "put it on a file system that all nodes share",
            key="output_dir",
        )


def is_shared(folder: Path, attempt: str, patience: float) -> bool:
    """Whether this node sees what the first one wrote. A network file system can take a while to show it."""
    deadline = time.monotonic() + patience
    while True:
        if read(folder).get("attempt") == attempt:
            return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
