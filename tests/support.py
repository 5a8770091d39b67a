"""Running the command line in tests. It runs in a fork of the test process, which has the slow imports behind it."""

import fcntl
import json
import multiprocessing
import os
import secrets
import socket
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

import harness.commands.run.job  # noqa: F401 - imported once, before the forks
from harness.cli import main
from harness.testing import load_weights


@dataclass
class Result:
    status: int
    output: str


class Command:
    """`harness ARGUMENTS`, started in the background."""

    main = staticmethod(main)

    def __init__(self, *arguments, cwd=None, env=None):
        self._output = tempfile.TemporaryFile("w+", buffering=1)  # noqa: SIM115
        fcntl.fcntl(self._output, fcntl.F_SETFL, os.O_APPEND)
        self._process = multiprocessing.get_context("fork").Process(target=self._main, args=(arguments, cwd, env))
        self._process.start()
        self.pid = self._process.pid

    def _main(self, arguments, cwd, env):
        os.dup2(self._output.fileno(), 1)
        os.dup2(self._output.fileno(), 2)
        sys.stdout = sys.stderr = self._output
        os.environ.update({"COLUMNS": "200"} | {name: str(value) for name, value in (env or {}).items()})
        os.chdir(cwd or ".")
        sys.argv = ["harness", *map(str, arguments)]
        self.main()

    @property
    def output(self):
        return os.pread(self._output.fileno(), 2**26, 0).decode(errors="replace")

    def wait(self, timeout=240):
        deadline = time.monotonic() + timeout
        while self._process.exitcode is None and time.monotonic() < deadline:
            self._process.join(0.1)
        if self._process.exitcode is None:
            self._process.kill()
            raise TimeoutError(self.output)
        return Result(self._process.exitcode, self.output)


def harness_cli(*arguments, cwd=None, env=None, timeout=240):
    return Command(*arguments, cwd=cwd, env=env).wait(timeout)


def signal_family(command, number):
    """As a terminal or a scheduler does."""
    launcher = psutil.Process(command.pid)
    for each in [launcher, *launcher.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            each.send_signal(number)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def steps(run):
    """Those of the whole checkpoints of the stage `fit`."""
    return [
        int(path.name[5:]) for path in sorted((run / "fit/checkpoints").glob("step-*[0-9]")) if "." not in path.name
    ]


def read_metrics(stage_folder):
    return [json.loads(line) for line in (Path(stage_folder) / "metrics.jsonl").read_text().splitlines()]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def target(cls, **arguments):
    return {"_target_": f"{cls.__module__}.{cls.__qualname__}", **arguments}


def pipeline(folder, devices=2, *, trainer=None, **sections):
    """Write a pipeline for the models of `tests.models`, with its run folder at `folder / "run"`."""
    content = {
        "output_dir": str(folder / "run"),
        "model": {"_target_": "tests.models.Net"},
        "data": {"_target_": "tests.models.Data"},
        "trainer": {"accelerator": "cpu", "devices": devices, "log_every_n_steps": 1, "logger": False}
        | (trainer or {}),
        **sections,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "job.yaml").write_text(json.dumps(content, indent=1))
    return folder / "job.yaml"


def run_ok(*arguments, **options):
    result = harness_cli("run", *arguments, **options)
    assert result.status == 0, result.output
    return result.output


def assert_same_weights(first, second, pick="last", atol=0.0):
    torch.testing.assert_close(load_weights(first, pick), load_weights(second, pick), rtol=0, atol=atol)


def free_port():
    """One below those that the kernel hands out, which another test's connection could take in the meantime."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", 10_000 + secrets.randbelow(20_000))) as listener:
            return listener.getsockname()[1]
