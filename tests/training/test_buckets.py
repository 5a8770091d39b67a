import json
import signal
from collections import Counter

import pytest
import torch
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

import harness
from tests.support import assert_same_weights, harness_cli, pipeline, read_metrics, run_ok, target

WIDTHS = [2] * 9 + [3] * 5 + [5]
"""With a global batch of 4, each bucket ends with a step of one sample."""


class Rows(LightningModule):
    """Learns from rows of several widths, which could not be stacked, and writes down what it is given."""

    def __init__(self, batch_size: int):
        super().__init__()
        self.batch_size, self.weight = batch_size, torch.nn.Parameter(torch.ones(()))

    def loader(self, shuffle):
        rows = [torch.full((width,), index / 10) for index, width in enumerate(WIDTHS)]
        return DataLoader(rows, batch_sampler=harness.BucketSampler(WIDTHS, self.batch_size, shuffle))

    def train_dataloader(self):
        return self.loader(shuffle=True)

    def val_dataloader(self):
        return self.loader(shuffle=False)

    def note(self, step, rows):
        context = harness.context(self.trainer)
        real = list(zip(context.batch.places.tolist(), context.batch.indices[: context.batch.count], strict=False))
        with (context.folder / f"seen-{self.global_rank}").open("a") as seen:
            print(json.dumps({"step": step, "width": rows.shape[1], "real": real}), file=seen)
        return context.batch

    def on_train_start(self):
        assert self.trainer.estimated_stepping_batches == 12

    def training_step(self, rows):
        batch = self.note(f"train {self.global_step}", rows)
        losses = (self.weight * rows - batch.places[:, None]).square().mean(dim=1) * batch.real
        self.log("loss", losses.sum() / max(batch.count, 1), batch_size=batch.count, sync_dist=True)
        return losses.sum() * batch.scale

    def validation_step(self, rows, batch_idx):
        self.note(f"validate {self.current_epoch} {batch_idx}", rows)
        self.log("mean", rows.mean(), batch_size=len(rows))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def job(folder, devices, batch_size, accumulation, split=False, **trainer):
    trainer = {"max_epochs": 2, "accumulate_grad_batches": accumulation, "num_sanity_val_steps": 0, **trainer}
    model, plugins = target(Rows, batch_size=batch_size), {"shard_padding": {"split": split}}
    return pipeline(folder, devices, trainer=trainer, model=model, data=None, plugins=plugins)


def steps_of(folder):
    """For each step, its real samples by their places. Fails unless all of its batches have one width."""
    steps, widths = {}, {}
    for file in (folder / "run/fit").glob("seen-*"):
        for line in map(json.loads, file.read_text().splitlines()):
            assert widths.setdefault(line["step"], line["width"]) == line["width"]
            steps.setdefault(line["step"], []).extend(map(tuple, line["real"]))
    return {step: sorted(real) for step, real in steps.items()}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    run_ok(job(folder, 1, 4, 1))
    return folder


def test_by_itself_it_gives_each_sample_once_in_batches_of_one_bucket():
    sampler = harness.BucketSampler(WIDTHS, 4, shuffle=True)
    batches = list(sampler)
    assert len(batches) == len(sampler) == 6
    assert sorted(index for batch in batches for index in batch) == list(range(15))
    assert all(len({WIDTHS[index] for index in batch}) == 1 for batch in batches)


@pytest.mark.ranks
@pytest.mark.parametrize("layout", [(1, 1, 4), (2, 1, 2), (2, 2, 2, True)], ids=["accumulated", "both", "split"])
def test_a_step_has_one_bucket_and_the_same_samples_on_any_layout(alone, tmp_path, layout):
    run_ok(job(tmp_path, *layout))
    steps, expected = steps_of(tmp_path), steps_of(alone)
    for step in range(12):
        assert steps[f"train {step}"] == expected[f"train {step}"]
    first, second = (
        [index for step in epoch for _, index in steps[f"train {step}"]] for epoch in (range(6), range(6, 12))
    )
    assert Counter(first) == Counter(second) == Counter(range(15))
    assert first != second
    validated = sorted(pair for step, real in steps.items() if step.startswith("validate 0") for pair in real)
    assert validated == [(index, index) for index in range(15)]
    metrics = read_metrics(tmp_path / "run/fit")
    assert [line["mean"] for line in metrics if "mean" in line] == pytest.approx([0.7, 0.7])
    assert sum(line.get("loss", -1) >= 0 for line in metrics) == 12
    assert_same_weights(tmp_path / "run/fit", alone / "run/fit", atol=1e-6)


@pytest.mark.ranks
def test_a_killed_run_continues_exactly_and_another_layout_says_that_it_starts_the_epoch_again(tmp_path):
    run_ok(job(tmp_path / "whole", 2, 1, 2))
    killer = [{"_target_": "tests.models.Interrupt", "step": 9}]
    for name in ("same", "moved"):
        path = job(tmp_path / name, 2, 1, 2, callbacks=killer)
        assert harness_cli("run", path, "checkpoint.every_n_steps=1").status == -signal.SIGKILL
    assert "starts again" not in run_ok(tmp_path / "same/job.yaml", "checkpoint.every_n_steps=1")
    assert_same_weights(tmp_path / "same/run/fit", tmp_path / "whole/run/fit")
    output = run_ok(tmp_path / "moved/job.yaml", "trainer.devices=1", "trainer.accumulate_grad_batches=4")
    assert "Epoch 1 starts again from its first batch: buckets are drawn in whole steps" in output


@pytest.mark.ranks
@pytest.mark.parametrize("layout", [(2, 1, 2), (2, 2, 2, True)], ids=["whole", "split"])
def test_verify_gives_one_process_the_same_steps(tmp_path, layout):
    path = job(tmp_path, *layout)
    path.write_text(path.read_text().replace(".Rows", ".AnyLength"))
    result = harness_cli("verify", path, "--steps", 6, cwd=tmp_path)
    assert result.status == 0, result.output


class AnyLength(Rows):
    def on_train_start(self):
        pass
