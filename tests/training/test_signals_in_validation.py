"""A signal does not wait for a validation, and the run still continues to the same weights and metrics."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import MeanMetric

import harness
from tests.models import Data, Net, Points, Trace, read_trace
from tests.support import assert_same_weights, harness_cli, pipeline, read_metrics, run_ok, target

pytestmark = pytest.mark.ranks


class Learner(Net):
    """What a validation finds changes the training after it, and so does every batch of one."""

    def __init__(self):
        super().__init__(dropout=0.1)
        self.register_buffer("validated", torch.zeros(()))
        self.train_error = MeanMetric()

    def on_train_epoch_start(self):
        self.log("validated_before", self.validated.clone())

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.train_error.update(loss)
        self.log("train_error", self.train_error, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.validated += 1
        super().validation_step(batch, batch_idx)

    def errors(self, batch):
        return super().errors(batch) * (1 + self.validated)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}


class CountsValidation(Callback):
    """A plugin whose own state changes in a validation."""

    batches, unwritten = 0, None

    @harness.hookimpl
    def harness_callbacks(self):
        return [self]

    @harness.hookimpl
    def harness_save_state(self, folder, groups):
        assert self.unwritten is None, "each save is finished or dropped before the next"
        self.unwritten = str(groups["world"].rank), str(self.batches)

    @harness.hookimpl
    def harness_defer_state(self, folder):
        def finish(wanted):
            (name, text), self.unwritten = self.unwritten, None
            if wanted:
                (folder / name).write_text(text)

        return finish

    @harness.hookimpl
    def harness_load_state(self, folder, groups):
        self.batches = int((folder / str(groups["world"].rank)).read_text())

    def on_validation_batch_start(self, trainer, module, *_):
        self.batches += not trainer.sanity_checking
        module.log("batches", float(self.batches))


class EndlessBatch(Callback):
    """In the first run, rank 1 gets SIGTERM in the second batch of a validation, which then never ends."""

    def __init__(self, validation: int):
        self.left = validation

    def on_validation_batch_start(self, trainer, module, batch, batch_idx):
        marker = Path(trainer.default_root_dir) / "signalled"
        if batch_idx == 1 and trainer.global_rank == 1 and not trainer.sanity_checking and not marker.exists():
            self.left -= 1
            if not self.left:
                marker.touch()
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(600)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(Points(12))


class Streamed(Data):
    def train_dataloader(self):
        return DataLoader(Stream(), 2)


CASES = {
    "at the end of an epoch": ({"max_epochs": 3}, 2, 12),
    "after the last step": ({"max_steps": 4, "val_check_interval": 2}, 2, 4),
    "within an epoch": ({"max_epochs": 2, "val_check_interval": 2}, 1, 2),
    "within an accumulated step": ({"max_epochs": 2, "val_check_interval": 3, "accumulate_grad_batches": 2}, 1, 1),
    "at the end of a stream": ({"max_epochs": 2}, 1, 6),
}


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[pytest.mark.compat] * ("an epoch" in name)) for name in CASES]
)
def test_a_signal_ends_a_validation_at_once_and_the_run_continues_exactly(tmp_path, monkeypatch, case):
    monkeypatch.setattr("harness.training.checkpoints.checkpointer._is_reserve_needless", lambda *_: False)
    limits, validation, saved_step = CASES[case]

    def job(folder, *more):
        callbacks = [target(Trace), target(ModelCheckpoint, monitor="val_loss"), *more]
        plugins = {"ema": {"decay": 0.5, "evaluate": True}, f"{__name__}.CountsValidation": {}}
        data = target(Streamed if "stream" in case else Data)
        return pipeline(
            folder, model=target(Learner), data=data, plugins=plugins, trainer=limits | {"callbacks": callbacks}
        )

    run_ok(job(tmp_path / "straight"))
    path = job(tmp_path / "stopped", target(EndlessBatch, validation=validation))
    stopped = harness_cli("run", path, timeout=100)
    assert stopped.status == 143, stopped.output
    assert f"Saved step {saved_step}." in stopped.output
    assert f"Resuming from step {saved_step}." in run_ok(path)

    straight, stopped = tmp_path / "straight/run", tmp_path / "stopped/run"
    for pick in ("last", "ema", "best"):
        assert_same_weights(straight, stopped, pick)
    assert read_metrics(stopped / "fit") == read_metrics(straight / "fit")
    assert read_trace(stopped / "fit", 0, "hook") == read_trace(straight / "fit", 0, "hook")
    if "accumulated" not in case:  # there, the batches since the last optimizer step are trained again
        assert read_trace(stopped / "fit", 0) == read_trace(straight / "fit", 0)
    assert len(list(straight.glob("fit/checkpoints/step-*"))) == 1


class CountsSaves(Net):
    def on_save_checkpoint(self, checkpoint):
        print(f"copied at step {self.global_step}")


def test_copies_stop_where_validations_are_brief_and_frequent(tmp_path):
    trainer = {"max_epochs": 1, "val_check_interval": 1}
    copies = re.findall(
        r"copied at step (\d+)", run_ok(pipeline(tmp_path, 1, model=target(CountsSaves), trainer=trainer))
    )
    assert copies[0] == "1"
    assert len(copies) < 8  # of 12 validations and the final checkpoint


class RunningMean(Net):
    """Optimizes by hand, with a buffer that follows its own rank's batches and feeds back into the loss."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.register_buffer("mean", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.mean.lerp_(batch["y"].mean(), 0.5)
        self.optimizers().zero_grad()
        self.manual_backward(self.errors(batch).mean() * (2 + self.mean.item()))
        self.optimizers().step()


def test_buffers_resume_exactly_under_manual_optimization(tmp_path):
    run_ok(pipeline(tmp_path / "straight", model=target(RunningMean), trainer={"max_steps": 5}))
    path = pipeline(tmp_path / "stopped", model=target(RunningMean), trainer={"max_steps": 5})
    run_ok(path, "trainer.max_steps=2")
    run_ok(path)
    assert_same_weights(tmp_path / "straight/run", tmp_path / "stopped/run")
