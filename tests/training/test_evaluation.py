"""Unchanged modules give the values of one process, whatever the layout."""

from collections import UserDict
from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import BasePredictionWriter
from torch.utils.data import DataLoader, DistributedSampler

from tests.models import Data, Net, Points
from tests.support import harness_cli, pipeline, read_metrics, run_ok, target

pytestmark = pytest.mark.ranks


class Measured(Net):
    def __init__(self):
        super().__init__()
        kinds = {"sum": torchmetrics.SumMetric, "mean": torchmetrics.MeanMetric, "rank": torchmetrics.SpearmanCorrCoef}
        self.metrics = torch.nn.ModuleDict({f"{n}{i}": kind() for n, kind in kinds.items() for i in range(2)})
        self.indices = torchmetrics.CatMetric()

    def test_step(self, batch, batch_idx, dataloader_idx):
        errors, index = self.errors(batch), batch["index"].float()
        self.log("error", errors.mean())
        self.log("index", index.mean(), sync_dist=True)
        self.log("count", float(len(index)), reduce_fx="sum")
        self.log("largest", index.max(), reduce_fx="max", sync_dist=True)
        self.log("one", 1.0, on_step=True, on_epoch=True, sync_dist=True)
        if 6 in batch["index"]:
            self.log("only some ranks", 6.0)
        self.metrics[f"sum{dataloader_idx}"].update(index + 1)
        self.metrics[f"mean{dataloader_idx}"](errors)
        self.metrics[f"rank{dataloader_idx}"].update(errors, index)
        self.indices.update(index)
        for name in ("sum", "mean", "rank"):
            self.log(f"metric {name}", self.metrics[f"{name}{dataloader_idx}"])

    def on_test_epoch_end(self):
        self.log("samples", float(self.indices.compute().numel()), sync_dist=True)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return super().predict_step(batch, batch_idx)


class TwoLoaders(Data):
    def test_dataloader(self):
        return [DataLoader(Points(size), batch_size=self.batch_size) for size in (7, 1)]

    predict_dataloader = test_dataloader


class Writer(BasePredictionWriter):
    def __init__(self):
        super().__init__("batch_and_epoch")

    def write_on_batch_end(self, trainer, module, prediction, batch_indices, batch, batch_idx, dataloader_idx):
        assert prediction[0].tolist() == batch_indices
        for index in batch_indices:
            (Path(trainer.default_root_dir) / f"sample-{dataloader_idx}-{index}").touch(exist_ok=False)

    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        assert [[each[0].tolist() for each in loader] for loader in predictions] == batch_indices


def one_process():
    seed_everything(0, verbose=False)
    return Trainer(accelerator="cpu", logger=False, enable_progress_bar=False), Measured()


@pytest.mark.parametrize(
    ("devices", "plugins"),
    [
        (2, {}),
        (3, {"shard_padding": {"remainder": "drop"}}),
        (4, {"mesh": {"fsdp": 2}}),
        (3, {"mesh": {"fsdp": 3}, "shard_padding": {"split": True}}),
        (4, {"mesh": {"sp": 2, "fsdp": 4}}),
        (2, {"mesh": {"sp": 2}}),
    ],
    ids=str,
)
def test_values_and_predictions_equal_those_of_one_process(tmp_path, devices, plugins):
    stages = {
        "test": {"action": "test"},
        "predict": {"action": "predict"},
        "write": {"action": "predict", "trainer": {"callbacks": [target(Writer)]}},
    }
    run_ok(pipeline(tmp_path, devices, model=target(Measured), data=target(TwoLoaders), plugins=plugins, stages=stages))

    trainer, model = one_process()
    first, second = trainer.test(model, TwoLoaders(), verbose=False)
    (row,) = read_metrics(tmp_path / "run/test")
    assert row["index/dataloader_idx_0"] == 3
    assert {name: row[name] for name in first | second} == pytest.approx(first | second, rel=1e-5)

    predictions = torch.load(tmp_path / "run/predict/predictions.pt")
    for ours, theirs in zip(predictions, trainer.predict(model, TwoLoaders()), strict=True):
        torch.testing.assert_close(*([torch.cat(part) for part in zip(*each, strict=True)] for each in (ours, theirs)))
    written = sorted(path.name for path in (tmp_path / "run/write").glob("sample-*"))
    assert written == [*(f"sample-0-{index}" for index in range(7)), "sample-1-0"]


class Counting(Net):
    def __init__(self):
        super().__init__()
        self.samples = torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        index = batch["index"].float()
        self.samples.update(len(index))
        self.log("samples", self.samples, on_step=False, on_epoch=True)
        self.log("index", index.mean(), on_step=True, on_epoch=True, sync_dist=True)
        self.log("count", float(len(index)), on_step=True, on_epoch=True, reduce_fx="sum", sync_dist=True)
        return self.errors(batch).mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_index", batch["index"].float().mean())


@pytest.mark.parametrize(("devices", "sp"), [(2, 1), (4, 2)])
def test_synced_values_in_training_are_right_over_unequal_counts(tmp_path, devices, sp):
    plugins = {"mesh": {"sp": sp}, "shard_padding": {"remainder": "uneven"}}
    sections = {"model": target(Counting), "data": target(Data, size=7, shuffle=False), "plugins": plugins}
    run_ok(pipeline(tmp_path, devices, trainer={"max_epochs": 1}, **sections))
    first, last = read_metrics(tmp_path / "run/fit")
    assert (first["index_step"], first["count_step"], last["index_step"], last["count_step"]) == (1.5, 4, 5, 3)
    assert (last["index_epoch"], last["count_epoch"], last["val_index"]) == (3, 7, 3)


class CountsSamples(Callback):
    def __init__(self, name):
        self.name, self.samples = name, torchmetrics.SumMetric()

    def on_validation_batch_end(self, trainer, module, outputs, batch, *_):
        self.samples.update(len(batch["index"]))

    def on_validation_epoch_end(self, trainer, module):
        module.log(self.name, self.samples.compute())


def test_two_callbacks_of_one_class_both_count_each_sample_once(tmp_path):
    trainer = {"callbacks": [target(CountsSamples, name=name) for name in ("first", "second")]}
    sections = {"model": target(Counting), "data": target(Data), "stages": {"check": {"action": "validate"}}}
    run_ok(pipeline(tmp_path, 2, trainer=trainer, plugins={"mesh": {"sp": 2}}, **sections))
    (row,) = read_metrics(tmp_path / "run/check")
    assert (row["first"], row["second"]) == (7, 7)


def test_filler_in_training_counts_for_nothing(tmp_path):
    sections = {"data": target(Data, size=8), "plugins": {"shard_padding": {"remainder": "uneven"}}}
    run_ok(pipeline(tmp_path, 3, model=target(Counting), trainer={"max_epochs": 1}, **sections))
    last = read_metrics(tmp_path / "run/fit")[-1]
    assert (last["samples"], last["count_epoch"], last["index_epoch"]) == (8, 8, 3.5)


class Inconsistent(Net):
    def validation_step(self, batch, batch_idx):
        self.log("value", 1.0)
        self.log("value", 1.0, reduce_fx=torch.mean)
        self.log("value", 2.0, reduce_fx="max")


def test_one_name_with_other_arguments_is_refused_at_the_call(tmp_path):
    result = harness_cli("run", pipeline(tmp_path, 1, model=target(Inconsistent), stages={"validate": {}}))
    assert result.status == 1
    assert "twice in `validation_step`, with another `reduce_fx`" in result.output
    assert 'self.log("value", 2.0, reduce_fx="max")' in result.output


class Gathering(Net):
    def on_validation_start(self):
        self.outputs = []

    def validation_step(self, batch, batch_idx):
        self.outputs.append(batch["index"])

    def on_validation_epoch_end(self):
        gathered = self.all_gather(torch.cat(self.outputs))
        assert gathered.shape == (2, 4)
        self.log("distinct", float(len(gathered.unique())))


def test_all_gather_keeps_lightnings_shape(tmp_path):
    run_ok(pipeline(tmp_path, model=target(Gathering), stages={"validate": {}}))
    assert read_metrics(tmp_path / "run/validate")[0]["distinct"] == 7


class SelfSharding(Data):
    def val_dataloader(self):
        return DataLoader(points := Points(7), 2, sampler=DistributedSampler(points, shuffle=False))


def test_a_users_distributed_sampler_is_exact_too(tmp_path):
    stages = {"check": {"action": "validate"}}
    run_ok(pipeline(tmp_path, 2, model=target(Counting), data=target(SelfSharding), stages=stages))
    assert read_metrics(tmp_path / "run/check")[0]["val_index"] == 3


class Peeking(Callback):
    def on_validation_batch_start(self, trainer, *_):
        if trainer.is_global_zero:
            assert isinstance(trainer.val_dataloaders, DataLoader)
            assert (len(trainer.val_dataloaders), trainer.val_dataloaders.batch_size) == (2, 2)
            assert next(iter(trainer.val_dataloaders))["index"].tolist() == [0, 1]


def test_one_rank_may_look_into_a_loader(tmp_path):
    run_ok(pipeline(tmp_path, model=target(Counting), trainer={"max_epochs": 1, "callbacks": [target(Peeking)]}))
    assert read_metrics(tmp_path / "run/fit")[-1]["val_index"] == 3


class FirstTokens(Net):
    def predict_step(self, batch, batch_idx):
        hidden = batch["x"][:, None].repeat(1, 10_000, 1)
        return {"tensor": hidden[:, 0], "array": hidden.numpy()[:, 0], "names": [f"{each}" for each in batch["index"]]}


@pytest.mark.parametrize("devices", [1, 3])
def test_predictions_that_are_views_leave_the_rest_of_their_storage_behind(tmp_path, devices):
    run_ok(
        pipeline(tmp_path, devices, model=target(FirstTokens), data=target(Data, val_size=6), stages={"predict": {}})
    )
    (file,) = (tmp_path / "run/predict").glob("predictions*")
    assert file.stat().st_size < 10_000
    expected = one_process()[0].predict(FirstTokens(), Data(val_size=6).predict_dataloader())
    for ours, theirs in zip(torch.load(file, weights_only=False), expected, strict=True):
        assert ours.pop("names") == theirs.pop("names")
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


class Encoding(UserDict):
    """As a tokenizer returns: it moves itself, and has more than its items."""

    def to(self, device):
        return self


class Arrays(Net):
    def predict_step(self, batch, batch_idx):
        values = np.arange(10_000).reshape(100, 100) + int(batch["index"][0])
        kinds = ("bool", "uint8", "int64", "float16", "float64", ">f4", "U5", "datetime64[s]")
        encoding = Encoding(ids=batch["x"])
        encoding.words = ["a"]
        return [values.astype(kind) for kind in kinds] + [
            values.T,
            values[::-1],
            np.ma.masked_less(values, 5),
        ], encoding


def test_predictions_come_back_as_the_arrays_and_objects_that_they_were(tmp_path):
    run_ok(pipeline(tmp_path, 2, model=target(Arrays), data=target(Data, val_size=4), stages={"predict": {}}))
    saved = torch.load(tmp_path / "run/predict/predictions.pt", weights_only=False)
    expected = one_process()[0].predict(Arrays(), Data(val_size=4).predict_dataloader())
    for (arrays, encoding), (wanted, _) in zip(saved, expected, strict=True):
        assert encoding.words == ["a"]
        for ours, theirs in zip(arrays, wanted, strict=True):
            assert (type(ours), ours.dtype.name, ours.tolist()) == (type(theirs), theirs.dtype.name, theirs.tolist())
