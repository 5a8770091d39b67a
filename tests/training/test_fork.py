"""Milestones, checkpoints by the clock, and new runs from the checkpoints of old ones."""

from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim import SGD, Adam, lr_scheduler

import harness
from harness.testing import load_weights
from tests.models import Data, Net
from tests.support import assert_same_weights, harness_cli, pipeline, read_metrics, run_ok, target

pytestmark = pytest.mark.filterwarnings("ignore")


def steps(stage):
    return sorted(int(each.name[5:]) for each in stage.glob("checkpoints/step-*"))


class Taught(Net):
    def __init__(self, lr: float = 0.01):
        super().__init__(dropout=0.2, lr=lr)
        self.teacher, self.fixed = (torch.nn.Linear(4, 1).requires_grad_(False) for _ in range(2))

    def errors(self, batch):
        return super().errors(batch | {"y": (self.teacher(batch["x"]) + self.fixed(batch["x"]))[:, 0]})


@pytest.mark.ranks
@pytest.mark.compat
def test_a_fork_from_a_milestone_ends_as_the_first_run_did_and_can_itself_be_resumed(tmp_path):
    torch.save(torch.nn.Linear(4, 1).state_dict(), tmp_path / "teacher.pt")
    common = {"model": target(Taught), "data": target(Data, augment=True)}
    common |= {"plugins": {"mesh": {"fsdp": 2}, "ema": {"decay": 0.5}}}
    common |= {"checkpoint": {"every_n_steps": 3, "keep": 1, "keep_every": 4}, "trainer": {"max_steps": 10}}
    run_ok(pipeline(tmp_path / "a", weights_from={"teacher": str(tmp_path / "teacher.pt")}, **common))
    first, fork = tmp_path / "a/run", tmp_path / "b/run"
    assert steps(first / "fit") == [4, 8, 10]

    job = pipeline(tmp_path / "b", ckpt_path=str(first / "fit/checkpoints/step-00000004"), **common)
    assert "warning" not in run_ok(job, "trainer.max_steps=5")
    (tmp_path / "teacher.pt").rename(tmp_path / "gone.pt")
    assert "Resuming from step 5" in run_ok(job)
    (tmp_path / "gone.pt").rename(tmp_path / "teacher.pt")
    for pick in ("last", "ema"):
        assert_same_weights(first, fork, pick)
    assert [row["loss_step"] for row in read_metrics(fork / "fit") if "loss_step" in row] == [
        row["loss_step"] for row in read_metrics(first / "fit") if "loss_step" in row
    ][4:]
    assert steps(fork / "fit") == [8, 10]

    result = harness_cli("run", job, f"output_dir={first}", "--fresh")
    assert (result.status, "give the new run output_dir=NEW_FOLDER" in result.output) == (2, True)


SCHEDULES = {
    "none": lambda optimizer, length: None,
    "cosine": lambda optimizer, length: lr_scheduler.CosineAnnealingLR(optimizer, length, eta_min=1e-3),
    "one cycle": lambda optimizer, length: lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], length + 1),
    "lambda": lambda optimizer, length: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (length + 1)),
    "warm-up, then steps": lambda optimizer, length: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.StepLR(optimizer, length // 4)], [2]
    ),
}


class Scheduled(Net):
    def __init__(self, schedule, lr, length, weight_decay):
        super().__init__()
        self.save_hyperparameters()

    def configure_optimizers(self):
        settings = self.hparams
        optimizer = torch.optim.AdamW(self.parameters(), settings.lr, weight_decay=settings.weight_decay)
        if settings.schedule == "plateau":  # nothing is ever better, so it halves the rate at every step but the first
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=1 - 1e-9)
            return [optimizer], [{"scheduler": scheduler, "interval": "step", "monitor": "loss"}]
        scheduler = SCHEDULES[settings.schedule](optimizer, settings.length)
        return ([optimizer], [{"scheduler": scheduler, "interval": "step"}]) if scheduler else optimizer


class Settings(Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        (group,) = optimizer.param_groups
        self.seen += [group["lr"], group["betas"][0], group["weight_decay"]]

    def state_dict(self):
        return {"own": True}

    def load_state_dict(self, state):
        self.seen = []


def fit(module, max_steps, *callbacks, ckpt_path=None, **settings):
    arguments = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    arguments |= {"enable_checkpointing": any(isinstance(each, ModelCheckpoint) for each in callbacks)}
    trainer = harness.Trainer(
        max_steps=max_steps, callbacks=list(callbacks), pipeline={"seed": 0, **settings}, **arguments
    )
    trainer.fit(module, Data(), ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize("schedule", [*SCHEDULES, "plateau"])
@pytest.mark.parametrize("change", [{"lr": 0.03}, {"length": 16}, {"weight_decay": 0.1}], ids=str)
def test_a_fork_has_the_rates_of_a_run_that_had_its_settings_from_the_start(tmp_path, schedule, change):
    old = {"schedule": schedule, "lr": 0.01, "length": 8, "weight_decay": 0}
    fit(Scheduled(**old), 5, output_dir=tmp_path / "old")
    fork, whole = Settings(), Settings()
    trainer = fit(Scheduled(**old | change), 8, fork, ckpt_path=tmp_path / "old", output_dir=tmp_path / "new")
    fit(Scheduled(**old | change), 8, whole)
    assert fork.seen == pytest.approx(whole.seen[3 * 5 :], rel=1e-9)
    assert {int(each["step"]) for each in trainer.optimizers[0].state.values()} == {8}


def whole(net):
    return torch.optim.AdamW([each for each in net.parameters() if each.requires_grad], 0.01)


def halves(net):
    return torch.optim.AdamW([{"params": net[1:].parameters()}, {"params": net[0].parameters(), "lr": 0.03}], 0.01)


def cosine(optimizer):
    return lr_scheduler.CosineAnnealingLR(optimizer, 9)


def cool_down(optimizer):
    parts = [lr_scheduler.ConstantLR(optimizer, 1.0, 1), lr_scheduler.LinearLR(optimizer, 1.0, 0.1, 6)]
    return lr_scheduler.SequentialLR(optimizer, parts, [1])


class Built(Net):
    """Its optimizer and scheduler come from code, so no setting shows that they are others."""

    def __init__(self, optimizer=whole, scheduler=None, interval="step", frozen=False, width=4):
        torch.manual_seed(0)
        super().__init__(width)
        self.hparams.clear()
        self.net[0].requires_grad_(not frozen)
        self.recipe = optimizer, scheduler, interval

    def configure_optimizers(self):
        build, scheduler, interval = self.recipe
        optimizer = build(self.net)
        return ([optimizer], [{"scheduler": scheduler(optimizer), "interval": interval}]) if scheduler else optimizer


def ending(trainer):
    (optimizer,) = trainer.optimizers
    return [[float(each["lr"]), each.get("nesterov"), len(each["params"])] for each in optimizer.param_groups]


@pytest.mark.compat
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"scheduler": cosine}, {"scheduler": cool_down}),
        ({"scheduler": cosine}, {}),
        ({}, {"scheduler": cosine}),
        ({"scheduler": cosine}, {"scheduler": cosine, "interval": "epoch"}),
        ({"scheduler": cosine}, {"scheduler": cosine, "optimizer": halves}),
        ({"frozen": True}, {}),
        [{"optimizer": partial(lambda net, lr: Adam(net.parameters(), torch.tensor(lr)), lr=x)} for x in (0.1, 0.2)],
        [{"optimizer": partial(lambda net, on: SGD(net.parameters(), 0.01, 0.9, nesterov=on), on=x)} for x in (0, 1)],
    ],
)
def test_a_fork_takes_another_scheduler_and_other_parameter_groups(tmp_path, old, new):
    fit(Built(**old), 12, output_dir=tmp_path)  # the epoch's last step
    fork, unbroken = fit(Built(**new), 14, ckpt_path=tmp_path), fit(Built(**new), 14)
    assert ending(fork) == ending(unbroken)


def test_each_parameter_keeps_its_moments_in_another_group(tmp_path):
    def reordered(net):
        return torch.optim.AdamW([{"params": net[1:].parameters()}, {"params": net[0].parameters()}], 0.01)

    fit(Built(), 3, output_dir=tmp_path)
    fork, unbroken = fit(Built(reordered), 6, ckpt_path=tmp_path), fit(Built(), 6)
    torch.testing.assert_close(fork.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
    with pytest.raises(harness.PipelineError, match=r"does not fit the model \(size mismatch for net.0.weight"):
        fit(Built(width=5), 6, ckpt_path=tmp_path)
    with pytest.raises(harness.PipelineError, match="had no `amsgrad`"):
        fit(Built(lambda net: torch.optim.AdamW(net.parameters(), amsgrad=True)), 6, ckpt_path=tmp_path)


def test_a_fork_leaves_the_first_runs_files_alone_and_says_that_its_order_is_another(tmp_path, said):
    def saver():
        return ModelCheckpoint(tmp_path / "shared", monitor="step", mode="max", every_n_train_steps=1)

    best = fit(Net(), 3, saver(), output_dir=tmp_path / "old").checkpoint_callback.best_model_path
    fit(Net(), 5, saver(), ckpt_path=tmp_path / "old", output_dir=tmp_path / "new", seed=1)
    torch.testing.assert_close(dict(torch.load(best)["state_dict"]), load_weights(tmp_path / "old"))
    assert [line for line in said if "since its seed was 0" in line]


class SlowOnRankZero(Callback):
    """Moves the clock of rank 0 on by an hour, in steps 3 and 5."""

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_global_zero and trainer.global_step in (3, 5):
            trainer.checkpointer._saved_at -= 3600


@pytest.mark.ranks
def test_all_ranks_save_by_one_clock(tmp_path):
    checkpoint = {"every_n_steps": None, "every_n_minutes": 30}
    run_ok(pipeline(tmp_path, checkpoint=checkpoint, trainer={"max_steps": 8, "callbacks": [target(SlowOnRankZero)]}))
    assert steps(tmp_path / "run/fit") == [3, 5, 8]
