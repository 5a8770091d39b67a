"""A closed pipe or terminal loses no checkpoint."""

import os
import signal
import sys
from pathlib import Path

import pytest
from lightning.pytorch import Callback

import harness
from harness.cli import main
from harness.training.checkpoints.folder import listed
from tests.models import Data, Net
from tests.support import Command, pipeline, target, wait_until

pytestmark = pytest.mark.ranks


class Talks(Callback):
    """Prints at every step, and at the third has a signal sent to the job."""

    def __init__(self, name=""):
        self.name = name

    def on_train_batch_start(self, trainer, *_):
        print("out", flush=True)
        print("err", file=sys.stderr, flush=True)
        if trainer.global_step == 2 and self.name:
            os.killpg(0, signal.Signals[self.name])
            if signal.getsignal(signal.Signals[self.name]) != signal.SIG_IGN:
                wait_until(lambda: trainer.stop.requested)


def script():
    arguments = {"accelerator": "cpu", "max_steps": 5, "logger": False, "enable_model_summary": False}
    trainer = harness.Trainer(callbacks=[Talks(os.environ["NAME"])], pipeline={"output_dir": "run"}, **arguments)
    trainer.fit(Net(), Data())


class Unheard(Command):
    @staticmethod
    def main():
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_IGN if os.environ["HOW"] == "nohup" else signal.SIG_DFL)
        reader, writer = os.openpty() if os.environ["HOW"] == "terminal" else os.pipe()
        os.close(reader)
        for number, name in ((1, "stdout"), (2, "stderr")):
            os.dup2(writer, number)
            setattr(sys, name, open(number, "w", closefd=False))  # noqa: SIM115
            if os.environ["HOW"] == "closed":
                os.close(number)
                setattr(sys, name, None)
        (script if sys.argv[1] == "script" else main)()


@pytest.mark.parametrize(
    ("command", "how", "name", "status", "step"),
    [
        ("run", "pipe", "SIGINT", 130, 3),
        ("run", "terminal", "SIGHUP", 129, 3),
        ("run", "nohup", "SIGHUP", 0, 5),
        ("run", "closed", "", 0, 5),
        ("script", "pipe", "SIGINT", 130, 3),
        ("script", "terminal", "SIGHUP", 129, 3),
    ],
)
def test_the_job_saves_and_exits_with_its_status(tmp_path: Path, command, how, name, status, step):
    path = pipeline(tmp_path, 1, trainer={"max_steps": 5, "callbacks": [target(Talks, name=name)]})
    result = Unheard(command, path, cwd=tmp_path, env={"HOW": how, "NAME": name}).wait()
    assert (result.status, [each.name for each in listed(tmp_path / "run/fit")]) == (status, [f"step-{step:08d}"])
