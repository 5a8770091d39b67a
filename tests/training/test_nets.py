"""`guard.replicas` and `guard.non_finite`: what no other check has caught ends the run, with its place."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

import harness
from harness.testing import load_weights
from harness.training.checkpoints.folder import listed
from harness.training.fingerprints import fingerprints
from tests.manual import blocks
from tests.models import Data, Net
from tests.support import harness_cli, pipeline, target

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
IN_ORDER = target(Data, shuffle=False)


class Nudge(Callback):
    def __init__(self, step: int, rank: int):
        self.step, self.rank = step, rank

    def on_train_batch_end(self, trainer, module, *_):
        if (trainer.global_step, trainer.global_rank) == (self.step, self.rank):
            weight = module.net[1].layers[0].weight.data
            values = weight.to_local() if hasattr(weight, "to_local") else weight
            values[0, 0] = values[0, 0].nextafter(torch.tensor(9.0))


def nudged(folder, devices, step, **sections):
    trainer = {"max_steps": 8, "callbacks": [target(Nudge, step=step, rank=devices - 1)]}
    return harness_cli("run", pipeline(folder, devices, trainer=trainer, checkpoint={"every_n_steps": 2}, **sections))


@pytest.mark.ranks
@pytest.mark.compat
@pytest.mark.parametrize(
    ("devices", "fsdp", "step", "saved", "words"),
    [
        (3, 1, 1, [], "after 1 step: net.1.layers.0.weight on rank 2 is not what it is on ranks 0, 1"),
        (4, 2, 6, [2, 4], "after 6 steps: net.1.layers.0.weight on rank 3 is not what it is on rank 1"),
    ],
)
def test_replicas_that_differ_by_one_bit_end_the_run_and_are_not_saved(tmp_path, devices, fsdp, step, saved, words):
    result = nudged(tmp_path, devices, step, plugins={"mesh": {"fsdp": fsdp}})
    assert result.status == 1
    assert words in result.output
    assert "Likely causes" in result.output
    assert [int(path.name[5:]) for path in listed(tmp_path / "run/fit")] == saved


@pytest.mark.ranks
@pytest.mark.parametrize(("setting", "warnings"), [("warn", 1), ("ignore", 0)])
def test_replicas_may_differ_where_that_is_meant(tmp_path, setting, warnings):
    result = nudged(tmp_path, 2, 1, guard={"replicas": setting})
    assert (result.status, result.output.count("weights differ")) == (0, warnings)


class Poisoned(Net):
    """Goes wrong for the samples in `bad`."""

    def __init__(self, bad: list[int], where: str = "loss"):
        super().__init__()
        self.bad, self.where = bad, where
        self.net.insert(0, nn.BatchNorm1d(4))

    def training_step(self, batch, batch_idx):
        hit = any(index in self.bad for index in batch["index"].tolist())
        if hit and self.where == "loss":
            batch["x"][0, 0] = torch.nan
        loss = super().training_step(batch, batch_idx)
        return loss + (loss * 0).sqrt() if hit and self.where == "gradient" else loss


@pytest.mark.ranks
@pytest.mark.parametrize(("where", "fsdp"), [("loss", 1), ("gradient", 1), ("gradient", 2)])
def test_the_step_the_rank_and_the_samples_are_named(tmp_path, where, fsdp):
    sections = {"model": target(Poisoned, bad=[19], where=where), "plugins": {"mesh": {"fsdp": fsdp}}}
    trainer = {"max_epochs": 1, "accumulate_grad_batches": 2}
    path = pipeline(tmp_path, data=IN_ORDER, trainer=trainer, checkpoint={"every_n_steps": 1, "keep": 1}, **sections)
    result = harness_cli("run", path)
    assert result.status == 1
    assert blocks("failures.md", "text")[1].strip().replace("loss", where) in result.output
    assert [path.name for path in listed(tmp_path / "run/fit")] == ["step-00000002"]


def fit(module, data=None, *, callbacks=(), precision=None, **pipeline):
    trainer = harness.Trainer(
        max_epochs=1,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        plugins=precision,
        **QUIET,
        pipeline=pipeline,
    )
    trainer.fit(module, data or Data(shuffle=False))
    return trainer


class LeavesOut(Poisoned):
    """What skipping a step should come to, in Lightning's own terms."""

    def training_step(self, batch, batch_idx):
        return None if batch_idx == 2 else Net.training_step(self, batch, batch_idx)


def test_a_skipped_step_leaves_weights_momentum_and_statistics_as_they_were():
    torch.manual_seed(0)
    fit(skipping := Poisoned([4]), guard={"non_finite": "skip"})
    torch.manual_seed(0)
    fit(expected := LeavesOut([]))
    for each in (skipping, expected):
        each.net[0].num_batches_tracked.zero_()
    torch.testing.assert_close(skipping.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.ranks
@pytest.mark.parametrize("fsdp", [1, 2])
def test_all_ranks_skip_for_one(tmp_path, fsdp):
    sections = {
        "model": target(Poisoned, bad=[6]),
        "plugins": {"mesh": {"fsdp": fsdp}},
        "guard": {"non_finite": "skip"},
    }
    result = harness_cli("run", pipeline(tmp_path, data=IN_ORDER, trainer={"max_epochs": 1}, **sections))
    assert result.status == 0
    assert result.output.count("The loss of step 1 is not finite on rank 1 for the samples 6, 7. It is skipped.") == 1
    assert all(each.isfinite().all() for each in load_weights(tmp_path / "run").values())


def test_skipping_stops_after_ten_in_a_row_and_not_for_ten_in_all():
    fit(Poisoned(list(range(0, 48, 4))), Data(size=48, shuffle=False), guard={"non_finite": "skip"})
    with pytest.raises(RuntimeError, match=r"step 11 is not finite.* The 10 steps before it were skipped too"):
        fit(Poisoned(list(range(2, 24))), guard={"non_finite": "skip"})


def test_the_scaler_of_fp16_keeps_its_own_skips():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    fit(Net(), Data(size=64), precision=MixedPrecision("16-mixed", "cpu", scaler))
    assert scaler.get_scale() < 2.0**19  # more than ten were skipped


class Repairs(Poisoned):
    def on_after_backward(self):
        if not all(each.grad.isfinite().all() for each in self.parameters()):
            self.zero_grad()


def test_a_module_that_drops_such_gradients_itself_goes_on():
    assert fit(Repairs([4], "gradient")).global_step == 12


def test_a_module_that_drops_the_step_of_such_a_loss_itself_goes_on():
    module = Repairs([4])
    module.net[0] = nn.Identity()  # or the running statistics would keep the NaN
    assert fit(module).global_step == 12


def test_a_fingerprint_notices_values_that_change_places():
    weight = torch.arange(6000.0).view(60, 100)
    found = fingerprints({"": weight, "rolled": weight.roll(1, 0), "swapped": weight.flip(1), "same": weight.clone()})
    assert found[""] == found["same"]
    assert len(set(found.values())) == 3


class Overwrites(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 5:
            module.spare.data.fill_(torch.inf)


class Spare(Net):
    """Has a weight that no loss depends on, and a mask that is infinite by design."""

    def __init__(self):
        super().__init__()
        self.spare = nn.Parameter(torch.zeros(1))
        self.register_buffer("mask", torch.full((2,), -torch.inf))


@pytest.mark.parametrize("setting", ["stop", "ignore"])
def test_weights_that_are_not_finite_are_not_saved_and_push_out_no_checkpoint(tmp_path, setting, said):
    callbacks = [Overwrites(), ModelCheckpoint(tmp_path / "users", every_n_train_steps=2)]
    settings = {"output_dir": tmp_path, "checkpoint": {"every_n_steps": 2, "keep": 1}, "guard": {"non_finite": setting}}
    words = "After 6 steps, spare is not finite on rank 0, so these weights are not saved."
    if setting == "stop":
        with pytest.raises(RuntimeError, match=words):
            fit(Spare(), callbacks=callbacks, **settings)
    else:
        fit(Spare(), callbacks=callbacks, **settings)
        assert words in "".join(said)
    assert [path.name for path in listed(tmp_path / "fit")] == ["step-00000004"]
    assert [path.name for path in (tmp_path / "users").iterdir()] == ["epoch=0-step=4.ckpt"]


def test_a_script_that_saves_nothing_is_checked_at_its_end():
    with pytest.raises(RuntimeError, match="After 12 steps, spare is not finite"):
        fit(Spare(), callbacks=[Overwrites(), ModelCheckpoint(save_top_k=0)])


@pytest.mark.ranks
def test_the_summary_does_not_show_the_last_finite_loss_instead(tmp_path):
    sections = {"model": target(Poisoned, bad=[4]), "data": IN_ORDER, "guard": {"non_finite": "ignore"}}
    result = harness_cli("run", pipeline(tmp_path, 1, trainer={"max_epochs": 1}, **sections))
    assert result.status == 0
    assert "fit: loss_step nan" in result.output


@pytest.mark.gpu
def test_a_steady_step_does_not_wait_for_the_gpu():
    class Strict(Callback):
        def on_train_batch_start(self, trainer, *_):
            torch.cuda.set_sync_debug_mode("error" if 3 <= trainer.global_step < 8 else "default")

    class Resident(Net):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return {name: each.pin_memory().to(device, non_blocking=True) for name, each in batch.items()}

        def training_step(self, batch, batch_idx):
            return self.errors(batch).mean()

    arguments = QUIET | {"accelerator": "cuda", "devices": 1, "enable_checkpointing": False, "limit_val_batches": 0}
    trainer = harness.Trainer(max_epochs=1, callbacks=[Strict()], **arguments)
    trainer.fit(Resident(), Data())
    assert trainer.global_step == 12
