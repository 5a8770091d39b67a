"""The open files and the memory that a job needs. Sockets count as files, and their number grows with the ranks."""

import psutil

from harness.compat.system import raise_open_file_limit
from harness.errors import PipelineError

_SOCKETS_A_PEER = 5
"""A rank is connected to each peer once for every gloo group that spans the job. The store has fewer for a rank."""
_OTHER_FILES = 50
_LEAST_MEMORY = 50 * 2**20

OPEN_FILES_REMEDY = "raise `ulimit -Hn`, which is `LimitNOFILE` in slurmd's service and `--ulimit nofile` in Docker"


def open_files_needed(world_size: int) -> int:
    """The least that a rank needs. Further groups and a loader's workers add to it."""
    return _SOCKETS_A_PEER * (world_size - 1) + _OTHER_FILES


def refuse_crowding(ranks: int) -> None:
    """Refuse more ranks on this machine than its memory could hold even if they did nothing."""
    memory = psutil.virtual_memory().total
    if ranks * _LEAST_MEMORY > memory:
        raise PipelineError(
            f"{ranks} ranks on this machine need at least {ranks * _LEAST_MEMORY / 2**30:.0f} GiB, and it has "
            f"{memory / 2**30:.0f}; use fewer, on more nodes",
            key="trainer.devices",
        )


def allow_open_files(world_size: int) -> None:
    """Raise the limit of this process and its ranks. Without enough, the job would wait for ranks that cannot join."""
    limit, needed = raise_open_file_limit(), open_files_needed(world_size)
    if limit < needed:
        raise PipelineError(
            f"{world_size} ranks need at least {needed} open files each, but the hard limit here is {limit}; "
            f"{OPEN_FILES_REMEDY}"
        )
