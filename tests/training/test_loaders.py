"""What users do with their loaders: independent draws, changes on the way, and ways of iterating."""

import lightning.pytorch as lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    WeightedRandomSampler,
)

import harness
from harness.training.seeding import derive
from tests.support import pipeline, read_metrics, run_ok, target

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


class Drawing:
    """Each sample is its index, and what an augmentation drew for it."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index, torch.rand((), dtype=torch.float64)


class Keeping(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.validated = torch.nn.Parameter(torch.zeros(1)), [], []

    def training_step(self, batch):
        self.seen.append(batch)
        return self.weight.sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.validated.append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(train, val=None, *, cls=harness.Trainer, module=None, **arguments):
    module = module or Keeping()
    cls(accelerator="cpu", **{"max_epochs": 1, "num_sanity_val_steps": 0} | QUIET | arguments).fit(module, train, val)
    return module


def column(batches, number):
    return torch.cat([batch[number] for batch in batches]).tolist()


def test_a_first_loaders_first_pass_keeps_the_draws_of_the_first_release():
    seen = fit([DataLoader(Drawing(4), 4) for _ in range(2)], pipeline={"seed": 3}).seen
    generators = [torch.Generator().manual_seed(derive(derive(3, "fit", "train", "sample", 0), i)) for i in range(4)]
    assert seen[0][0][1].tolist() == [torch.rand((), dtype=torch.float64, generator=each).item() for each in generators]


def test_loaders_and_passes_have_their_own_orders_and_draws():
    short = [
        DataLoader(Drawing(12), 12, shuffle=True),
        DataLoader(Drawing(12), 12, sampler=WeightedRandomSampler([1] * 12, 12)),
    ]
    seen = fit([DataLoader(Drawing(36), 12), DataLoader(Drawing(12), 12, shuffle=True), *short]).seen
    batches = [part for batch in seen for part in batch]
    assert len({tuple(indices.tolist()) for indices, _ in batches}) == 12
    assert len(set(column(batches, 1))) == 12 * 12


def test_each_validation_and_each_of_its_loaders_draws_anew():
    validation = [DataLoader(Drawing(3), 3) for _ in range(2)]
    validated = fit(DataLoader(Drawing(4)), validation, val_check_interval=2).validated
    assert len(set(column(validated, 1))) == 2 * 2 * 3


class Endless(Sampler):
    def __iter__(self):
        while True:
            yield from range(4)


@pytest.mark.parametrize(
    "sampler", [WeightedRandomSampler([9, 1, 1, 1], 32), RandomSampler(range(4), True, 32), Endless()], ids=type
)
def test_each_repeat_of_a_sample_is_augmented_anew(sampler):
    seen = fit(DataLoader(Drawing(4), 4, sampler=sampler), limit_train_batches=8).seen
    assert len(set(column(seen, 1))) == 32


@pytest.mark.parametrize("stop", [12, 13], ids=["between epochs", "within one"])
@pytest.mark.parametrize("own_generator", [False, True])
def test_a_weighted_sampler_resumes_without_drawing_the_earlier_epochs(tmp_path, monkeypatch, own_generator, stop):
    def seen(folder, steps):
        generator = torch.Generator().manual_seed(5) if own_generator else None
        loader = DataLoader(Drawing(4), 4, sampler=WeightedRandomSampler([4, 3, 2, 1], 8, generator=generator))
        settings = {"output_dir": str(tmp_path / folder), "seed": 0}
        last = fit(loader, max_epochs=-1, max_steps=steps, pipeline=settings).seen[-3:]
        return column(last, 0), column(last, 1)

    unbroken, draws, multinomial = seen("a", 16), [], torch.multinomial
    seen("b", stop)
    monkeypatch.setattr(torch, "multinomial", lambda *a, **k: draws.append(a) or multinomial(*a, **k))
    assert seen("b", 16) == unbroken
    assert len(draws) == 2


class Repeated(DistributedSampler):
    """As repeated augmentation does, it gives all replicas the same samples."""

    def __iter__(self):
        return iter(range(len(self)))


class Jittered(Drawing):
    def __getitem__(self, index):
        return index, self.generator.random()


def seed_worker(_):
    worker = torch.utils.data.get_worker_info()
    worker.dataset.generator = np.random.default_rng(worker.seed)


class Echoing(DataLoader):
    def __iter__(self):
        return (batch for batch in super().__iter__() for _ in range(2))

    def __len__(self):
        return 2 * super().__len__()


class Saving(Keeping):
    def __init__(self, kind: str, batch_size: int = 2):
        super().__init__()
        self.kind, self.batch_size = kind, batch_size

    def train_dataloader(self):
        data = Drawing(8)
        if self.kind == "shared":
            return DataLoader(data, 2, sampler=Repeated(data, **self.trainer.distributed_sampler_kwargs))
        if self.kind == "workers":
            return DataLoader(Jittered(8), 2, num_workers=1, worker_init_fn=seed_worker)
        if self.kind == "by rank":
            torch.manual_seed(self.global_rank)
        sampler = WeightedRandomSampler([9] + [1] * 7, 16)
        return Echoing(data, 2) if self.kind == "echo" else DataLoader(data, self.batch_size, sampler=sampler)

    def setup(self, stage):
        if self.kind == "by rank":
            torch.manual_seed(self.global_rank)

    def on_train_end(self):
        torch.save(self.seen, f"{self.trainer.default_root_dir}/seen-{self.global_rank}")


def seen_by_ranks(folder, devices, *overrides, **arguments):
    run_ok(
        pipeline(folder, devices, model=target(Saving, **arguments), data=None, trainer={"max_epochs": 2}), *overrides
    )
    return [torch.load(folder / f"run/fit/seen-{rank}") for rank in range(devices)]


@pytest.mark.ranks
@pytest.mark.parametrize("kind", ["shared", "workers"])
def test_replicas_epochs_and_seeds_draw_apart(tmp_path, kind):
    runs = [seen_by_ranks(tmp_path / str(seed), 2, f"seed={seed}", kind=kind) for seed in (1, 2)]
    assert len({draw for run in runs for seen in run for draw in column(seen, 1)}) == 2 * 2 * 8


@pytest.mark.ranks
def test_repeats_draw_the_same_on_any_layout(tmp_path):
    (alone,) = seen_by_ranks(tmp_path / "a", 1, kind="weighted", batch_size=4)
    first, second = seen_by_ranks(tmp_path / "b", 2, kind="weighted")
    assert column([batch for pair in zip(first, second, strict=True) for batch in pair], 1) == column(alone, 1)


@pytest.mark.ranks
def test_ranks_that_the_user_has_seeded_apart_sample_apart(tmp_path):
    first, second = seen_by_ranks(tmp_path, 2, "trainer.use_distributed_sampler=false", kind="by rank")
    assert column(first, 0) != column(second, 0)


@pytest.mark.ranks
def test_a_loader_that_iterates_its_own_way_is_sharded_as_lightning_would(tmp_path):
    first, second = seen_by_ranks(tmp_path, 2, kind="echo")
    assert (column(first, 0), column(second, 0)) == ([0, 2, 0, 2, 4, 6, 4, 6] * 2, [1, 3, 1, 3, 5, 7, 5, 7] * 2)


class KeepsItsWorkers(DataLoader):
    """As in timm and YOLO: one iterator, made in the constructor, over a sampler that repeats for ever."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.batches = list(self.batch_sampler)
        vars(self)["batch_sampler"] = self.batches * 100
        self.iterator = super().__iter__()

    def __iter__(self):
        return (next(self.iterator) for _ in self.batches)

    def __len__(self):
        return len(self.batches)


class Slicing(DataLoader):
    def __iter__(self):
        return ((torch.arange(start, start + 2),) for start in reversed(range(0, len(self.dataset), 2)))


class Halved(DataLoader):
    def __len__(self):
        return super().__len__() // 2


@pytest.mark.parametrize("kind", [Echoing, KeepsItsWorkers, Slicing, Halved])
def test_subclasses_yield_what_they_yield_under_lightning(kind):
    ours, stock = (fit(kind(Drawing(8), 2), cls=cls, max_epochs=2).seen for cls in (harness.Trainer, lightning.Trainer))
    assert column(ours, 0) == column(stock, 0)


class Changing(Keeping):
    def on_train_epoch_end(self):
        loader = self.trainer.train_dataloader
        loader.collate_fn = lambda samples: [torch.tensor([-index for index, _ in samples])]
        loader.batch_sampler.sampler = [5, 3, 1, 0, 2, 4, 6, 7]


def test_changes_to_a_loader_count_from_the_next_epoch_as_under_lightning():
    classes = (harness.Trainer, lightning.Trainer)
    ours, stock = (fit(DataLoader(Drawing(8), 2), cls=cls, module=Changing(), max_epochs=2).seen for cls in classes)
    assert column(ours, 0) == column(stock, 0) == [*range(8), -5, -3, -1, 0, -2, -4, -6, -7]


class Priorities(Sampler):
    favourite = 0

    def __len__(self):
        return 4

    def __iter__(self):
        for _ in range(4):
            yield self.favourite


def test_a_sampler_that_is_steered_within_an_epoch_is_told_when_that_shows(said):
    class Steering(Keeping):
        def on_train_batch_end(self, *_):
            self.trainer.train_dataloader.sampler.favourite += 1

    fit(DataLoader(Drawing(8), sampler=Priorities()))
    assert "sampler was changed" not in "".join(said)
    fit(DataLoader(Drawing(8), sampler=Priorities()), module=Steering())
    assert "sampler was changed during the epoch" in "".join(said)


class Exhausted(Drawing):
    def __getitem__(self, index):
        return next(iter([super().__getitem__(index)] * (index < 4)))


class Overstated(IterableDataset):
    def __len__(self):
        return 8

    def __iter__(self):
        return iter(range(4))


@pytest.mark.parametrize("dataset", [Exhausted(8), Overstated()], ids=type)
@pytest.mark.parametrize("loop", ["train", "val"])
def test_a_pass_that_ends_short_of_its_length_is_an_error(dataset, loop):
    loaders = [DataLoader(Drawing(2)), DataLoader(dataset, 2)]
    with pytest.raises(harness.PipelineError, match=f"the {loop} loader ended after 2 of the 4 batches"):
        fit(*(reversed(loaders) if loop == "train" else loaders))


class Combining(lightning.LightningModule):
    def __init__(self, mode: str):
        super().__init__()
        self.mode = mode

    def val_dataloader(self):
        return CombinedLoader({"long": DataLoader(range(13), 2), "short": DataLoader(range(5), 2)}, self.mode)

    def validation_step(self, batch):
        for name, indices in batch.items():
            if indices is not None:
                self.log(f"{name} mean", indices.float().mean(), batch_size=len(indices))
                self.log(f"{name} count", float(len(indices)), reduce_fx="sum")
        if batch["short"] is not None:
            self.log("pairs", (batch["long"][0] * batch["short"][0]).float(), reduce_fx="sum")


@pytest.mark.ranks
@pytest.mark.parametrize("mode", ["min_size", "max_size", "max_size_cycle"])
def test_combined_loaders_evaluate_as_in_one_process(tmp_path, mode):
    run_ok(pipeline(tmp_path, 2, model=target(Combining, mode=mode), data=None, stages={"validate": {}}))
    (expected,) = lightning.Trainer(accelerator="cpu", **QUIET).validate(Combining(mode), verbose=False)
    (row,) = read_metrics(tmp_path / "run/validate")
    assert {name: row[name] for name in expected} == pytest.approx(expected)


class Gathering(lightning.LightningModule):
    """Keeps its outputs, and gathers them at the end."""

    def __init__(self, size: int):
        super().__init__()
        self.size, self.outputs = size, []

    def val_dataloader(self):
        return DataLoader(range(self.size), 8)

    def validation_step(self, batch):
        self.outputs.append(batch)

    def on_validation_epoch_end(self):
        torch.save(self.all_gather(torch.cat(self.outputs)), f"{self.trainer.default_root_dir}/{self.global_rank}")

    def on_predict_epoch_end(self):
        torch.save(self.outputs, f"{self.trainer.default_root_dir}/{self.global_rank}")

    predict_dataloader, predict_step = val_dataloader, validation_step


@pytest.mark.ranks
@pytest.mark.parametrize(("size", "as_under_lightning"), [(30, 30), (25, 27)])
def test_outputs_that_a_module_keeps_repeat_no_more_samples_than_under_lightning(tmp_path, size, as_under_lightning):
    run_ok(pipeline(tmp_path, 3, model=target(Gathering, size=size), data=None, stages={"validate": {}, "predict": {}}))
    gathered = torch.load(tmp_path / "run/validate/0").flatten().tolist()
    assert (len(gathered), set(gathered)) == (as_under_lightning, set(range(size)))
    predicted = [batch for rank in range(3) for batch in torch.load(tmp_path / f"run/predict/{rank}")]
    assert sorted(torch.cat(predicted).tolist()) == list(range(size))
