"""A user's training script, and ways to start it. `python -m tests.trainer.scripts SETTINGS` runs it for real."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

import harness
from tests.models import Data, Net
from tests.support import Command

STEP = 3


class Fault(Callback):
    """Strikes once in a folder, on one rank or on all."""

    def __init__(self, kind="", rank=1):
        self.kind, self.rank = kind, rank

    def setup(self, trainer, module, stage):
        Path(f"pid-{os.getpid()}").touch()

    def on_train_batch_start(self, trainer, *_):
        marker = Path(f"struck-{trainer.global_rank}")
        if trainer.global_step != STEP or self.rank not in (trainer.global_rank, "all") or marker.exists():
            return
        marker.touch()
        if self.kind == "raise":
            raise ArithmeticError("the loss is cursed")
        if self.kind == "sleep":
            time.sleep(1000)
        if self.kind.startswith("SIG"):
            os.kill(os.getpid(), signal.Signals[self.kind])

    def teardown(self, trainer, module, stage):
        if self.kind == "raise last" and self.rank == trainer.global_rank:
            raise ArithmeticError("the logger is cursed")


def train(fault=(), leaves=None, attempts=1, dropout=0.0, batch_size=2, **arguments):
    """Writes what each rank ends with to `result-RANK.pt`."""
    for attempt in range(attempts):
        seed_everything(0, verbose=False)
        model, data = Net(dropout=dropout), Data(batch_size=batch_size, augment=True)
        callbacks = [Fault(*fault), ModelCheckpoint(monitor="val_loss", mode="max")]
        defaults = {"accelerator": "cpu", "max_steps": 14, "logger": False, "enable_progress_bar": False}
        trainer = harness.Trainer(callbacks=callbacks, enable_model_summary=False, **defaults | arguments)
        try:
            trainer.fit(model, data)
        except ArithmeticError:
            if attempt == attempts - 1:
                raise
    if trainer.global_rank == leaves:
        return
    weights = {name: getattr(each, "full_tensor", each.clone)() for name, each in model.state_dict().items()}
    result = {"weights": weights, "last": trainer.validate(model, data, verbose=False), "draw": torch.rand(())}
    result["best"] = trainer.validate(model, data, ckpt_path="best", verbose=False)
    predictions = trainer.predict(model, data) or []
    result["predicted"] = [index for indices, _ in predictions for index in indices.tolist()]
    torch.save(result, f"result-{trainer.global_rank}.pt")


def main():
    train(**json.loads(sys.argv[1]))


class Forked(Command):
    """The script in a fork of the test process, which spares it the imports. It cannot start itself again."""

    @staticmethod
    def main():
        try:
            main()
        finally:
            if harness.launch.script.Membership.current:  # a fork runs no exit handlers
                harness.launch.script.Membership.current.leave()


class Python(Command):
    """The script as `python` runs it."""

    @staticmethod
    def main():
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])


if __name__ == "__main__":
    main()
