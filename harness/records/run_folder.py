"""The run folder: claiming it, and recording the run in it."""

import errno
import fcntl
import json
import logging
import os
import socket
import time
import uuid
from collections.abc import Iterable, Iterator, Set
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from pathlib import Path

from harness.compat.system import environment
from harness.errors import PipelineError
from harness.layout import Place
from harness.pipeline import GuardSettings, Pipeline
from harness.records.packages import versions
from harness.training import files

FORMAT = 1
RUN_RECORD = "run.json"
PIPELINE = "pipeline.yaml"
ENVIRONMENT_VARIABLE = "HARNESS_RUN_FOLDER"
_STARTERS = ".started-by"

log = logging.getLogger(__name__)


@contextmanager
def claim(folder: Path, fresh: bool, agents: Set[str]) -> Iterator[None]:
    """Hold `folder` for this process; the kernel lets go of it however the process ends.

    `agents` are the torchrun agents of this job. A restart repeats the command, `--fresh` included, but must continue.
    """
    ours = (folder / RUN_RECORD).exists()
    if not ours and (folder / PIPELINE).exists():
        raise PipelineError(f"{folder} holds a pipeline.yaml but is no run folder; choose another", key="output_dir")
    earlier = set((folder / _STARTERS).read_text().splitlines()) if (folder / _STARTERS).exists() else None
    slurm_job = {f"Slurm job {os.environ['SLURM_JOB_ID']}"} if "SLURM_JOB_ID" in os.environ else set()
    restarted = _is_restart(earlier, agents, slurm_job)
    if fresh and ours and restarted:
        log.info("This job was restarted, so it continues its run in spite of --fresh.")
    elif fresh and ours:
        with _lock(folder):
            log.info("The old run is now %s.", files.set_aside(folder))
    with _lock(folder):
        starters = {*agents, *slurm_job, *(earlier if earlier and restarted else ())}
        files.write_text(folder / _STARTERS, "".join(f"{each}\n" for each in sorted(starters)))
        yield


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
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a+")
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
    record = json.loads((folder / RUN_RECORD).read_text()) if (folder / RUN_RECORD).exists() else {}
    return str(record.get("started") or datetime.now().astimezone().isoformat())


def record(pipeline: Pipeline, attempt: str, started: str, **more: object) -> None:
    folder = pipeline.output_dir
    record = {"format": FORMAT, "attempt": attempt, "import_paths": list(map(str, pipeline.import_paths))}
    files.write_json(folder / RUN_RECORD, record | {"working_directory": str(Path.cwd()), "started": started} | more)
    files.write_json(folder / "versions.json", versions(pipeline))
    (folder / PIPELINE).write_text(pipeline.text, encoding="utf-8")


def record_script(pipeline: Pipeline) -> str:
    """Record a call of `harness.Trainer`, whose `pipeline` has no model. Returns the name of this attempt."""
    attempt = uuid.uuid4().hex
    record(pipeline, attempt, first_start(pipeline.output_dir), script=True)
    return attempt


def is_of_a_script(folder: Path) -> bool:
    return (folder / RUN_RECORD).exists() and bool(json.loads((folder / RUN_RECORD).read_text()).get("script"))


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
        record = folder / RUN_RECORD
        if record.exists() and json.loads(record.read_text())["attempt"] == attempt:
            return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
