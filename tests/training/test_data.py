import json
import os
import random
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler

import harness
from harness.testing import load_weights
from tests.models import Data, Interrupt, Net, Points, Trace, read_trace
from tests.support import assert_same_weights, harness_cli, pipeline, read_metrics, run_ok, target

pytestmark = pytest.mark.ranks


class Shuffler(Sampler):
    """A batch sampler that shuffles in place, with the global generator or with an unseeded one of its own."""

    def __init__(self, own):
        self.indices, self.random = list(range(24)), random.Random() if own else random

    def __iter__(self):
        self.random.shuffle(self.indices)
        return (tuple(self.indices[start : start + 2]) for start in range(0, 24, 2))

    def __len__(self):
        return 12


class OwnShards(DistributedSampler):
    pass


class Sampled(Data):
    def __init__(self, kind: str):
        super().__init__()
        self.kind = kind

    def train_dataloader(self):
        points = Points(24, augment=True)
        if self.kind in ("global", "unseeded"):
            return DataLoader(points, batch_sampler=Shuffler(self.kind == "unseeded"))
        if self.kind == "generator":
            return DataLoader(
                points, 2, shuffle=True, generator=torch.Generator(), num_workers=1, persistent_workers=True
            )
        if self.kind == "stock":
            return DataLoader(points, 2, shuffle=True, num_workers=1)
        if self.kind == "distributed":
            return DataLoader(points, 2, sampler=DistributedSampler(points))
        return DataLoader(points, 2, sampler=OwnShards(points, **self.trainer.distributed_sampler_kwargs))


@pytest.mark.parametrize("kind", ["stock", "global", "unseeded", "generator", "distributed", "subclass"])
def test_each_epoch_is_one_new_permutation_and_sequence_peers_agree(tmp_path, kind):
    trainer = {"max_epochs": 2, "callbacks": [target(Trace)], "limit_val_batches": 0}
    run_ok(pipeline(tmp_path, 4, data=target(Sampled, kind=kind), plugins={"mesh": {"sp": 2}}, trainer=trainer))
    traces = [read_trace(tmp_path / "run/fit", rank) for rank in range(4)]
    assert traces[0] == traces[1]
    assert traces[2] == traces[3]
    assert len({row["draw"] for row in traces[0] + traces[2]}) == 24
    epochs = [[i for row in traces[0] + traces[2] if row["epoch"] == e for i in row["indices"]] for e in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(24))
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize("kind", ["global", "generator", "subclass"])
def test_samplers_with_state_resume_exactly(tmp_path, kind):
    run_ok(pipeline(tmp_path / "a", data=target(Sampled, kind=kind), trainer={"max_steps": 20}))
    path = pipeline(tmp_path / "b", data=target(Sampled, kind=kind), trainer={"max_steps": 20})
    run_ok(path, "trainer.max_steps=9")
    run_ok(path)
    assert_same_weights(tmp_path / "a/run", tmp_path / "b/run")


def test_workers_and_validation_do_not_change_training(tmp_path):
    sections = {"model": target(Net, dropout=0.3), "data": target(Data, augment=True), "trainer": {"max_steps": 9}}
    run_ok(pipeline(tmp_path / "a", **sections), "trainer.limit_val_batches=0")
    run_ok(pipeline(tmp_path / "b", **sections), "data.num_workers=2", "trainer.val_check_interval=2")
    assert_same_weights(tmp_path / "a/run", tmp_path / "b/run")


class Masked(Net):
    def training_step(self, batch, batch_idx):
        current = harness.context(self.trainer).batch
        assert current.places[current.real].tolist() == batch["index"][current.real].tolist()
        return (self.errors(batch) * current.real).sum() * current.scale

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


@pytest.mark.parametrize(
    ("batch_size", "settings"),
    [(2, {}), (2, {"remainder": "uneven"}), (6, {"split": True}), (6, {"split": True, "remainder": "uneven"})],
    ids=str,
)
def test_the_mask_gives_the_gradient_of_the_real_samples(tmp_path, batch_size, settings):
    data, trainer = target(Data, size=7, batch_size=batch_size, shuffle=False), {"accumulate_grad_batches": 3}
    path = pipeline(tmp_path, 3, model=target(Masked), data=data, plugins={"shard_padding": settings}, trainer=trainer)
    output = run_ok(path, "trainer.max_steps=1")
    assert ("Padding repeats 5 samples" in output) == ("remainder" not in settings)
    torch.manual_seed(0)
    model = Net()
    model.errors(next(iter(DataLoader(Points(7), 7)))).mean().backward()
    torch.testing.assert_close(load_weights(tmp_path / "run"), {n: p - p.grad for n, p in model.named_parameters()})


class Stream(IterableDataset):
    def __iter__(self):
        rank = int(os.environ["RANK"])
        return (Points(20)[index] for index in range(10 * rank, 10 * rank + 6 + 3 * rank))


class Streams(Data):
    def train_dataloader(self):
        return DataLoader(Stream(), 2)

    val_dataloader = train_dataloader


class Indexed(Net):
    def validation_step(self, batch, batch_idx):
        self.log("count", float(len(batch["x"])), reduce_fx="sum")


def test_streams_end_together_and_restart_their_epoch(tmp_path):
    trainer = {"max_epochs": 2, "callbacks": [target(Trace), target(Interrupt, step=3, name="SIGTERM", target=0)]}
    path = pipeline(tmp_path, model=target(Indexed), data=target(Streams), trainer=trainer)
    assert harness_cli("run", path).status == 143
    assert "Epoch 1 starts again from its first batch: an IterableDataset" in run_ok(path)
    assert [row["indices"][0] for row in read_trace(tmp_path / "run/fit", 1)] == [10, 12, 14, 10, 10, 12, 14]
    assert read_metrics(tmp_path / "run/fit")[-1]["count"] == 6 + 9


class Unsharded(IterableDataset):
    def __iter__(self):
        return (Points(8)[index] for index in range(8))


class SameStreams(Data):
    def train_dataloader(self):
        return DataLoader(Unsharded(), 2)


@pytest.mark.parametrize(("data", "warnings"), [(SameStreams, 1), (Streams, 0)])
def test_replicas_that_read_the_same_stream_are_told(tmp_path, data, warnings):
    output = run_ok(pipeline(tmp_path, data=target(data), trainer={"max_epochs": 2}))
    assert output.count("All 2 replicas got the same first batch from the") == warnings


class Several(Data):
    def __init__(self, mode: str):
        super().__init__()
        self.mode = mode

    def train_dataloader(self):
        return CombinedLoader([DataLoader(Points(size), 2, shuffle=True) for size in (40, 12)], self.mode)


class Both(Net):
    def training_step(self, batch, batch_idx):
        return sum(self.errors(each).mean() for each in batch if each is not None)


@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size"])
def test_several_training_loaders_resume_exactly(tmp_path, mode):
    sections = {"model": target(Both), "data": target(Several, mode=mode), "trainer": {"max_steps": 13}}
    run_ok(pipeline(tmp_path / "a", **sections))
    for limit in (4, 6, 13):
        run_ok(pipeline(tmp_path / "b", **sections), f"trainer.max_steps={limit}")
    assert_same_weights(tmp_path / "a/run", tmp_path / "b/run")


class Prebatched(Data):
    def train_dataloader(self):
        return DataLoader(list(DataLoader(Points(24), 2)), batch_size=None)


def test_a_dataset_of_batches_is_dealt_like_batches(tmp_path):
    run_ok(pipeline(tmp_path / "a", data=target(Data, shuffle=False), trainer={"max_epochs": 1}))
    run_ok(pipeline(tmp_path / "b", data=target(Prebatched), trainer={"max_epochs": 1}))
    assert_same_weights(tmp_path / "a/run", tmp_path / "b/run")


def test_without_a_dealer_replicas_are_not_left_with_the_same_batches(tmp_path):
    result = harness_cli("run", pipeline(tmp_path, plugins={"shard_padding": False}, trainer={"max_steps": 1}))
    assert result.status == 2
    assert "turn `shard_padding` on" in result.output


def test_a_loader_without_batches_is_refused(tmp_path):
    path = pipeline(tmp_path, data=target(Data, size=3), plugins={"shard_padding": {"remainder": "drop"}})
    result = harness_cli("run", path, "trainer.max_steps=1")
    assert result.status == 2
    assert "gives the replicas no batch" in result.output


class Draws(Callback):
    def on_fit_start(self, trainer, module):
        context = harness.context(trainer)
        draws = [torch.rand((), generator=context.generator("noise", key)).item() for key in (1, torch.tensor(1), 2)]
        (Path(context.folder) / f"draws-{trainer.global_rank}").write_text(str(draws))


def test_generators_depend_on_seed_stage_and_key_alone(tmp_path):
    stages = {"a": {"action": "fit"}, "b": {"action": "fit"}}
    run_ok(pipeline(tmp_path, trainer={"max_steps": 1, "callbacks": [target(Draws)]}, stages=stages))
    (a0, a1), (b0, _) = ([json.loads((tmp_path / f"run/{s}/draws-{r}").read_text()) for r in range(2)] for s in "ab")
    assert a0 == a1
    assert a0[0] == a0[1] != a0[2]
    assert a0[0] != b0[0]
