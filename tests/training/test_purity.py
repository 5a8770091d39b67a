"""A dataset that cannot draw is seeded once a batch, and every draw stays what seeding each sample gives."""

import random
from functools import cached_property, partial
from random import gauss
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset, default_collate

from harness.training import seeding
from harness.training.data import fetching, sharded
from harness.training.data.purity import cannot_draw
from tests.training.test_loaders import Keeping, fit

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.compat]
SIZE, RARE = 48, 37


def draw(value=0.0):
    return value + random.random() + np.random.rand() + torch.rand(()).item()


def double(value):
    return 2 * value


ADJUST = double


class Table(Dataset):
    transform = None

    def __init__(self, transform=None, size=SIZE):
        self.rows, self.labels = np.arange(2.0 * size).reshape(size, 2), list(range(size))
        self.steps, self.by_sample = [], [[double] for _ in range(2)]
        if transform:
            self.transform = transform

    def __len__(self):
        return len(self.labels)

    @property
    def scale(self):
        return 0.5

    def __getitem__(self, index):
        row = ADJUST(torch.from_numpy(self.rows[index]).float() * self.scale)
        for step in [*self.steps, *self.by_sample[index % 2]]:
            row = step(row)
        return {"row": self.transform(row) if self.transform else row, "label": self.labels[index]}


class Shift:
    def __init__(self, by):
        self.by = by

    def __call__(self, row):
        return row + self.by


class Noise:
    def __radd__(self, value):
        return draw(value)


class Made:
    def __init__(self):
        self.by = draw()

    def __call__(self, row):
        return row + Made().by


class Fetching:
    """Calls `fetch` with itself and the index, for one sample alone."""

    def __init__(self, fetch, **attributes):
        self.fetch, self.calls = fetch, 0
        vars(self).update(attributes)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return float(self.fetch(self, index) if index == RARE else 0)


def imports(self, index):
    from random import random as fetch

    return fetch()


def hidden(self, index):
    with torch.random.fork_rng([]):
        return torch.rand(())


def counts(self, index):
    self.calls += 1
    return draw(self.calls)


def enclosing(function):
    return lambda self, index: function()


class AtOnce(TensorDataset):
    def __getitems__(self, indices):
        return [0.0] * len(indices)


class Doubled(Table):
    def __getitem__(self, index):
        return double(super().__getitem__(index)["row"])


class Jittered(Table):
    def __getitem__(self, index):
        return {"row": draw()}


class DoubledJitter(Jittered):
    def __getitem__(self, index):
        return double(super().__getitem__(index)["row"])


class RandomScale(Table):
    scale = property(lambda self: draw())


class LazyScale(Table):
    scale = cached_property(lambda self: draw())


class MadeOnFirstUse(Table):
    def __getitem__(self, index):
        if self.transform is None:
            self.transform = draw
        return super().__getitem__(index)


class Compose:
    def __init__(self, *steps):
        self.steps = steps

    def __call__(self, row):
        for step in self.steps:
            row = step(row)
        return row


class Convertible:
    def __array__(self, *_, **__):
        return np.full(1, draw())


class Reading:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return [draw()][index]


class Settings(dict):
    __getattr__ = dict.__getitem__


class Slotted:
    __slots__ = ("fetch",)

    def __getattr__(self, name):
        return {"fetch": draw}[name]


def from_the_seed(self, index):
    return torch.rand((), generator=torch.Generator().manual_seed(torch.initial_seed()))


class DrawnOnce:
    by = None

    def __call__(self, row):
        self.by = self.by or draw()
        return row + self.by


def many_parts(transform):
    return ConcatDataset([Table(transform if part == RARE else None, size=1) for part in range(SIZE)])


def frame():
    return pytest.importorskip("pandas").DataFrame({"value": np.arange(100.0)})


PURE = {
    "tensors": lambda: TensorDataset(torch.arange(SIZE)),
    "a table": Table,
    "a function": lambda: Table(double),
    "an object": lambda: Table(Shift(1.0)),
    "composed": lambda: Table(Compose(double, Shift(1.0))),
    "a subclass": Doubled,
    "a list": lambda: [{"row": (float(index), np.ones(2)), "name": "a"} for index in range(SIZE)],
    "parts": lambda: Subset(ConcatDataset([Table(), Table(double)]), list(range(0, 2 * SIZE, 2))),
}
IMPURE = {
    "torch": lambda: Fetching(lambda self, index: torch.rand(())),
    "numpy": lambda: Fetching(lambda self, index: np.random.random(), random=True),
    "python": lambda: Fetching(lambda self, index: gauss(0, 1)),
    "a method": lambda: Fetching(lambda self, index: torch.zeros(()).normal_(), normal_=True),
    "the seed": lambda: Fetching(lambda self, index: torch.initial_seed() % 1000),
    "a comprehension": lambda: Fetching(lambda self, index: sum([draw() for _ in range(2)])),
    "a default": lambda: Fetching(lambda self, index, source=random.random: source()),
    "a closure": lambda: Fetching(enclosing(draw)),
    "an import": lambda: Fetching(imports),
    "a draw that is undone": lambda: Fetching(hidden),
    "a side effect": lambda: Fetching(counts),
    "getattr": lambda: Fetching(lambda self, index: getattr(torch, self.name)(()), name="rand"),
    "a namespace": lambda: Fetching(lambda self, index: self.box.get(), box=SimpleNamespace(get=draw)),
    "a long list": lambda: Fetching(lambda self, index: 0 + self.rows[index], rows=[0] * RARE + [Noise()]),
    "an object array": lambda: Fetching(lambda self, index: 0 + self.rows[0], rows=np.array([Noise()])),
    "an operator": lambda: Table(Shift(Noise())),
    "a constructor": lambda: Table(Made()),
    "a module": lambda: Table(torch.nn.Dropout()),
    "a base class": DoubledJitter,
    "a property": RandomScale,
    "a cached property": LazyScale,
    "an attribute that is set on first use": MadeOnFirstUse,
    "composed": lambda: Table(Compose(double, Compose(Shift(1.0), draw))),
    "a partial": lambda: Table(partial(draw)),
    "a bound method": lambda: Table(Noise().__radd__),
    "a dict": lambda: Fetching(lambda self, index: self.by_name["b"](1), by_name={"a": double, "b": draw}),
    "a subclass of dict": lambda: Fetching(lambda self, index: self.config.get("a")(), config=Settings(a=draw)),
    "slots": lambda: Fetching(lambda self, index: self.box.fetch(), box=Slotted()),
    "as an array": lambda: Fetching(lambda self, index: np.asarray(self.box)[0], box=Convertible()),
    "as a tensor": lambda: Fetching(lambda self, index: torch.as_tensor(self.box)[0], box=Reading()),
    "a generator from the seed": lambda: Fetching(from_the_seed),
    "pandas": lambda: Fetching(lambda self, index: self.frame.sample().to_numpy().item(), frame=frame(), sample=True),
    "a subset": lambda: Subset(Table(draw), range(SIZE)),
    "one part": lambda: Subset(ConcatDataset([Table(), Table(draw)]), range(0, 2 * SIZE, 2)),
    "one of many parts": lambda: many_parts(lambda row: row + from_the_seed(None, 0)),
    "one of many parts, which draws once": lambda: many_parts(DrawnOnce()),
    "all at once": lambda: AtOnce(torch.arange(SIZE)),
}


def noisy_collate(samples):
    return default_collate(samples), draw()


def batches(make, module=Keeping):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    sampler = torch.utils.data.RandomSampler(range(SIZE), num_samples=SIZE + 12)
    loader = DataLoader(make(), 12, sampler=sampler, collate_fn=noisy_collate)
    return repr(fit(loader, module=module(), max_epochs=2, pipeline={"seed": 1}).seen)


def assert_as_if_each_were_seeded(monkeypatch, make, module=Keeping):
    """Returns how many times as often the generators are seeded when that is done for each sample."""
    seeds = []
    monkeypatch.setattr(fetching, "reseed", lambda seed: (seeds.append(seed), seeding.reseed(seed)))
    ours, seeded = batches(make, module), len(seeds)
    monkeypatch.setattr(sharded, "cannot_draw", lambda *_: False)
    assert ours == batches(make, module)
    return (len(seeds) - seeded) / seeded


@pytest.mark.parametrize("make", PURE.values(), ids=PURE)
def test_a_dataset_that_cannot_draw_is_seeded_once_a_batch(monkeypatch, make):
    assert assert_as_if_each_were_seeded(monkeypatch, make) > 5


@pytest.mark.parametrize("make", IMPURE.values(), ids=IMPURE)
def test_a_dataset_that_may_draw_is_seeded_for_each_sample(monkeypatch, make):
    assert not cannot_draw(make())
    assert assert_as_if_each_were_seeded(monkeypatch, make) == 1


CHANGES = {
    "an attribute": lambda patch, table: patch.setattr(table, "transform", draw),
    "its class's attribute": lambda patch, table: patch.setattr(Table, "transform", staticmethod(draw)),
    "its method": lambda patch, table: patch.setattr(Table, "__getitem__", Jittered.__getitem__),
    "its class": lambda patch, table: patch.setattr(table, "__class__", Jittered),
    "a global": lambda patch, table: patch.setitem(globals(), "ADJUST", draw),
    "a reader of the seed": lambda patch, table: patch.setattr(table, "transform", lambda _: torch.initial_seed()),
    "a list's length": lambda patch, table: table.steps.append(draw),
    "a list's item": lambda patch, table: table.by_sample[1].__setitem__(0, draw),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_hook_can_turn_augmentation_on_within_an_epoch(monkeypatch, change):
    class Changing(Keeping):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if self.global_step == 2:
                change(patch, self.trainer.train_dataloader.dataset)

        def on_train_end(self):
            patch.undo()

    with pytest.MonkeyPatch.context() as patch:
        assert assert_as_if_each_were_seeded(monkeypatch, Table, Changing) > 1


@pytest.mark.parametrize(
    "source", [random.random, np.random.randn, partial(torch.rand, ())], ids=["python", "numpy", "torch"]
)
def test_a_draw_from_the_middle_of_a_long_list_is_noticed_and_made_again(monkeypatch, source):
    class Hidden:
        def __radd__(self, value):
            return float(source())

    def make():
        rows = [Hidden() if index == RARE else 0 for index in range(SIZE)]
        return Fetching(lambda self, index: 0 + self.rows[index], rows=rows)

    assert cannot_draw(make())
    assert_as_if_each_were_seeded(monkeypatch, make)


def test_an_index_can_draw_too():
    assert not cannot_draw(Table(), [Noise()])


class Noisy(Table):
    def __getitem__(self, index):
        return draw(10 * index)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_subset_of_a_subset_draws_the_same_in_batches_of_any_size(workers):
    def seen(dataset, batch_size):
        loader = DataLoader(dataset, batch_size, num_workers=workers, collate_fn=list)
        return [each for batch in fit(loader, max_epochs=1, pipeline={"seed": 1}).seen for each in batch]

    table = Noisy()
    nested = Subset(Subset(table, range(0, SIZE, 2)), range(1, SIZE // 2, 2))
    assert seen(nested, 2) == seen(nested, 6) == seen(Subset(table, range(2, SIZE, 4)), 1)
