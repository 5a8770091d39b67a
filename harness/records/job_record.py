"""What the last job in a run folder is doing, or how it ended. `harness status` reads this, so it imports no torch."""

import os
import signal
import socket
import threading
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from harness.errors import PipelineError, RunError, printable
from harness.records.repeating import repeating
from harness.training import files

JOB_RECORD = ".job.json"
REPORT = "failure-report.txt"
"""A file apart, since any rank of a script may have to write it while rank 0 still writes the record."""
FORMAT = 1

HEARTBEAT = 15.0
"""Seconds between two updates of `seen`, by which a host that cannot see the folder's lock knows the job is alive."""


class JobRecord:
    """The record of one job. Every launcher and every rank of a script has one, but only one is `kept`.

    The others write nothing. Until `begin`, the record of the job before stays as it is: a command that is refused does
    not make a finished run a failed one.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._content: dict[str, Any] = {}
        self._heartbeat: ExitStack | None = None
        self._has_begun = False
        self._writing = threading.Lock()

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Have this process write the record, for as long as it holds the folder's lock. An exception ends the job."""
        self._content = files.read_json(self._folder / JOB_RECORD) or {}
        try:
            with ExitStack() as self._heartbeat:
                yield
        except BaseException as error:
            self._end_with(error)
            raise
        finally:
            self._heartbeat = None

    def stages_up_to(self, name: str) -> list[str]:
        """The stages to record as a script begins `name`: those recorded before it, and then that one."""
        earlier = self._content.get("stages")
        names = [*(earlier if isinstance(earlier, list) else ()), name]
        return names[: names.index(name) + 1]

    def begin(self, stages: Sequence[str], devices: int, num_nodes: int) -> None:
        """Record that the job has passed its checks and is running, and start the heartbeat."""
        if self._heartbeat is None:
            return
        (self._folder / REPORT).unlink(missing_ok=True)
        self._has_begun, self._content = True, {}
        process = {"host": socket.gethostname(), "pid": os.getpid(), "folder": str(self._folder.absolute())}
        layout = {"devices": devices, "num_nodes": num_nodes}
        self._update({"state": "running", "stages": list(stages), "restarts": 0, **process, **layout})
        self._heartbeat.enter_context(repeating(lambda: self._update({}), HEARTBEAT))

    def note_restart(self) -> None:
        if self._has_begun:
            with suppress(OSError):
                self._update({"restarts": self._content["restarts"] + 1})

    def confirm_finished(self, stages: Sequence[str]) -> None:
        """Record the run as finished if nothing is left to do. The last job may have been killed before it could."""
        finished = {"state": "finished", "status": 0, "stages": list(stages)}
        if self._heartbeat is not None:
            (self._folder / REPORT).unlink(missing_ok=True)
            if self._content | finished != self._content:
                self._update(finished)

    def end(self, status: int, report: str = "") -> None:
        """Record the job's exit status, and its report if it has failed."""
        if self._heartbeat is None or not (self._has_begun or self._is_first()):
            return
        state = "finished" if status == 0 else "stopped" if status > 128 else "failed"
        with suppress(OSError):  # the failure may be a full disk, and then the report on the terminal matters more
            self._update({"state": state, "status": status})
            if state != "failed" or not self._has_begun:
                (self._folder / REPORT).unlink(missing_ok=True)
            if state == "failed":
                # The guard of a script may have been first. Its report names the cause, and this only an effect.
                with (self._folder / REPORT).open("x", encoding="utf-8") as file:
                    file.write(f"{printable(report)}\n")

    def end_by_guard(self, status: int, report: str) -> None:
        """Record that a script's guard has ended the job. Any rank may call this, since rank 0 may be gone."""
        with suppress(OSError):
            if report:
                files.write_text(self._folder / REPORT, f"{printable(report)}\n")
        self.end(status, report)

    def _is_first(self) -> bool:
        """Whether no stage has run in the folder, so that a refusal is all there is to say of it."""
        return not any(self._folder.glob("*/stage.json"))

    def _end_with(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.end(128 + signal.SIGINT)
        elif isinstance(error, SystemExit) and isinstance(error.code, int) and error.code > 128:
            self.end(error.code)
        elif isinstance(error, PipelineError | RunError):
            self.end(2 if isinstance(error, PipelineError) else 1, str(error))
        else:
            self.end(1, "".join(traceback.format_exception(error, limit=-5, chain=False)).rstrip())

    def _update(self, changes: Mapping[str, Any]) -> None:
        with self._writing:
            self._content |= {"format": FORMAT, **changes, "seen": time.time()}
            files.write_json(self._folder / JOB_RECORD, self._content)
