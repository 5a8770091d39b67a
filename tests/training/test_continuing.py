"""A run that goes on with a higher limit or with other data ends as one run would, or says why it cannot."""

import time

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import BackboneFinetuning, EarlyStopping, LambdaCallback, ModelPruning
from torch.utils.data import DataLoader

import harness
from harness.testing import load_weights
from tests.models import Net, Points

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


def fit(folder, cls=Net, *, size=8, plugins=None, seed=0, **arguments):
    torch.manual_seed(seed)
    module, pipeline = cls(), {"output_dir": folder, "plugins": plugins or {}}
    trainer = harness.Trainer(accelerator="cpu", pipeline=pipeline, **QUIET, **arguments)
    trainer.fit(module, DataLoader(Points(size), 2, shuffle=True))
    return module


class Annealing(Net):
    weight = 1.0

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.weight

    def on_train_epoch_end(self):
        self.weight /= 2

    def on_train_end(self):
        self.weight = 0.0


def test_what_the_last_hooks_of_a_shorter_run_did_is_not_carried_on(tmp_path, said):
    def patience():
        return [EarlyStopping("loss_epoch", min_delta=1e9, patience=3)]

    whole = fit(tmp_path / "a", Annealing, max_steps=99, callbacks=patience())
    for limit in (6, 7, 8, 14, 99):
        parts = fit(tmp_path / "b", Annealing, max_steps=limit, callbacks=patience())
    assert parts.global_step == whole.global_step == 16
    torch.testing.assert_close(parts.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert not said


class Cosine(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


def test_a_scheduler_that_was_sized_by_the_old_limit_refuses_a_higher_one(tmp_path):
    finished = fit(tmp_path, Cosine, max_epochs=2)
    with pytest.raises(harness.PipelineError, match=r"max_epochs=2 \(CosineAnnealingLR.T_max was 2 and would now be 4"):
        fit(tmp_path, Cosine, max_epochs=4)
    torch.testing.assert_close(fit(tmp_path, Cosine, max_epochs=2).state_dict(), finished.state_dict())


class WarmsUp(Net):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.global_step / self.trainer.max_steps


class Rounds(Net):
    def on_train_end(self):
        self.net[0].bias.data.round_()


@pytest.mark.parametrize(
    ("cls", "words"),
    [(WarmsUp, "max_steps was 4, which test_continuing.py:"), (Rounds, "A hook changed net.0.bias as training ended")],
)
def test_a_higher_limit_says_what_else_keeps_it_from_being_one_run(tmp_path, said, cls, words):
    for limit in (4, 4):
        fit(tmp_path, cls, max_steps=limit)
    assert words not in "".join(said)
    fit(tmp_path, cls, max_steps=6)
    assert words in "".join(said)


@pytest.mark.parametrize(
    ("stop", "words"), [(2, "Epoch 0 starts again from its first batch: the"), (4, "checkpoint, the")]
)
def test_data_of_another_length_is_noticed(tmp_path, said, stop, words):
    fit(tmp_path, max_steps=stop)
    fit(tmp_path, max_steps=6, size=10)
    assert f"{words} dataset's length changed from 8 to 10" in "".join(said)


class SwitchesLoss(Net):
    def __init__(self):
        super().__init__()
        self.transform, self.switched = torch.abs, False

    def on_train_batch_end(self, *_):
        if not self.switched:
            self.transform, self.switched = torch.square, True


def test_a_change_that_cannot_be_saved_is_named_and_its_flag_is_not_restored_without_it(tmp_path, said):
    fit(tmp_path, SwitchesLoss, max_steps=2)
    assert fit(tmp_path, SwitchesLoss, max_steps=4).transform is torch.square
    assert "may not be exact: module.transform changed in training" in "".join(said)


class Timed(Net):
    def on_train_start(self):
        self.began = time.time()


def test_a_timestamp_does_not_count_the_time_for_which_the_run_was_stopped(tmp_path, monkeypatch):
    clock = [time.time()]
    monkeypatch.setattr(time, "time", lambda: clock[0])
    later = LambdaCallback(on_train_batch_end=lambda *_: clock.append(clock.pop() + 10))
    fit(tmp_path, Timed, max_steps=2, callbacks=[later])
    clock[0] += 1000
    assert fit(tmp_path, Timed, max_steps=4, callbacks=[later]).began == pytest.approx(clock[0] - 40, abs=1e-3, rel=0)


def test_pruning_is_said_not_to_resume(tmp_path, said):
    for limit in (1, 2):
        fit(tmp_path, max_epochs=limit, callbacks=[ModelPruning("l1_unstructured", amount=0.2)])
    assert "may not be exact: module.net.0" in "".join(said)


class ActsOnResume(Net):
    resumed, acted = False, False

    def on_load_checkpoint(self, checkpoint):
        self.resumed, self.acted = True, False

    def on_train_batch_start(self, *_):
        if self.resumed:
            self.resumed, self.acted = False, True


def test_what_the_users_loading_hook_sets_is_left_to_it(tmp_path):
    assert [fit(tmp_path, ActsOnResume, max_steps=limit).acted for limit in (1, 2, 3)] == [False, True, True]


def test_a_script_that_is_not_seeded_is_told_that_its_own_draws_differ(tmp_path, said):
    for limit in (1, 2):
        fit(tmp_path, max_steps=limit)
    assert "seed_everything" not in "".join(said)
    fit(tmp_path, max_steps=3, seed=1)
    assert "seed_everything" in "".join(said)


class Thawing(Net):
    def __init__(self):
        super().__init__()
        self.backbone = self.net[0]

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.01)


class Averaging(Callback):
    def on_train_start(self, trainer, module):
        self.average = module.backbone.weight.detach().clone()

    def on_train_batch_end(self, trainer, module, *_):
        self.average = 0.9 * self.average + 0.1 * module.backbone.weight.detach()


def test_the_average_covers_a_parameter_from_when_it_is_unfrozen(tmp_path):
    for limit in (2, 6, 9):
        by_hand = Averaging()
        callbacks = [BackboneFinetuning(1, backbone_initial_ratio_lr=1.0), by_hand]
        module = fit(tmp_path, Thawing, max_steps=limit, callbacks=callbacks, plugins={"ema": {"decay": 0.9}})
    torch.testing.assert_close(load_weights(tmp_path, "ema")["backbone.weight"], by_hand.average)
    assert not torch.allclose(by_hand.average, module.backbone.weight)
