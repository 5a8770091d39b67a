"""A process for each dry run, which replaces parts of torch and has a process group of its own."""

import gc
import io
import multiprocessing
import os
import pickle
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle

from harness.commands.estimate.dry_run import dry_run
from harness.commands.estimate.figures import Figures, Request
from harness.compat import cuda, system
from harness.errors import PipelineError, Problem


def run_apart(request: Request) -> Figures:
    """Make the dry run in a new process. Raises the stage's `PipelineError`, if it has one."""
    context: Any = multiprocessing.get_context("fork" if system.LINUX and not cuda.driver_is_started() else "spawn")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="harness-estimate-") as scratch, receiver:
        folder = Path(scratch, request.stage.name)
        folder.mkdir()
        process = context.Process(target=_main, args=(cloudpickle.dumps(request), folder, sender, os.getpid()))
        system.stop_openmp_threads()
        with sender:
            process.start()
        try:
            answer: Figures | list[Problem] = receiver.recv()
        except EOFError:
            process.join()
            problem = (
                f"the process that ran the step ended with status {process.exitcode}. Native code may have read a "
                "tensor that has no values, or the data may not fit this machine's memory"
            )
            return Figures(problem=problem, crash=f"status {process.exitcode}")
        finally:
            process.kill()
            process.join()
    if isinstance(answer, Figures):
        return answer
    raise PipelineError(answer)


def _main(request: bytes, folder: Path, sender: Connection, parent: int) -> None:
    def finish(answer: Figures | list[Problem]) -> NoReturn:
        sender.send(answer)
        os._exit(0)

    system.die_with_parent(parent)
    gc.freeze()  # or each collection would walk through all that the imports have made
    # What the stage prints is about values that mean nothing, and would get between the figures.
    sys.stdout = sys.stderr = io.StringIO()
    with system.silenced(1), system.silenced(2):
        try:
            dry_run(pickle.loads(request), folder, finish)
        except PipelineError as error:
            finish(list(error.problems))
