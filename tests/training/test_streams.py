"""A run over a stream that is interrupted, even after every step, ends on the unbroken run's weights."""

import itertools
import random

import lightning.pytorch
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import harness
from harness.testing import load_weights
from tests.models import Interrupt
from tests.support import assert_same_weights, harness_cli, pipeline, run_ok, target
from tests.training.streams import (
    ByReplica,
    Endless,
    Follower,
    FromTheManual,
    Positional,
    Restarting,
    Sized,
    Stateless,
    from_files,
    noisy,
    write_files,
)

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
WORKERS, PERSISTENT = {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}


class Crash(Callback):
    """Fails as the step begins that follows the first `steps` of this start."""

    def __init__(self, steps):
        self.steps = steps

    def on_train_start(self, trainer, module):
        trainer.crashes_at = trainer.global_step + self.steps

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == trainer.crashes_at:
            raise ZeroDivisionError


def fit(folder, loader, *callbacks, fast_forward=False, ckpt_path=None, **arguments):
    settings = {"output_dir": folder, "seed": 0, "checkpoint": {"every_n_steps": 1, "fast_forward": fast_forward}}
    arguments = {"max_epochs": 2, "num_sanity_val_steps": 0, "enable_checkpointing": False} | QUIET | arguments
    model = Follower()
    harness.Trainer(pipeline=settings, callbacks=list(callbacks), **arguments).fit(model, loader, ckpt_path=ckpt_path)
    return model.weight.item()


def crash(folder, loader, steps, *callbacks, **arguments):
    with pytest.raises(ZeroDivisionError):
        fit(folder, loader, Crash(steps), *callbacks, **arguments)


def assert_resumes_exactly(folder, make, *callbacks, every=1, **arguments):
    whole = fit(folder / "whole", make(), *callbacks, **arguments)
    for starts in itertools.count(1):
        assert starts < 30
        try:
            broken = fit(folder / "broken", make(), Crash(every), *callbacks, **arguments)
            break
        except ZeroDivisionError:
            pass
    assert starts > 2
    assert broken == whole


def beside(mode, *more):
    return CombinedLoader([DataLoader(Restarting(3), 2), DataLoader(Positional(11, 50), 2), *more], mode)


def own_generator():
    return DataLoader(Stateless(), 2, generator=torch.Generator().manual_seed(1), **WORKERS)


SKIPS = {"fast_forward": True}
CASES = {
    "positional": (lambda: DataLoader(Positional(), 2), {}),
    "restarting": (lambda: DataLoader(Restarting(6), 2), {}),
    "no loader": (lambda: Positional(3), {}),
    "sized": (lambda: DataLoader(Sized(6), 2), {}),
    "endless": (lambda: DataLoader(Endless(), 2), {"max_epochs": -1, "max_steps": 6}),
    "accumulated": (lambda: DataLoader(Positional(9), 2), {"accumulate_grad_batches": 2, "val_check_interval": 3}),
    "epochs cut from a positional one": (lambda: DataLoader(Endless(), 2), {"limit_train_batches": 2}),
    "epochs cut from a restarting one": (lambda: DataLoader(Restarting(9), 2), {"limit_train_batches": 2}),
    "reloaded": (lambda: DataLoader(Positional(), 2), {"reload_dataloaders_every_n_epochs": 1}),
    "workers": (lambda: DataLoader(Positional(2), 2, **WORKERS), {}),
    "persistent, positional": (lambda: DataLoader(Positional(2), 2, **PERSISTENT), {}),
    "persistent, restarting": (lambda: StatefulDataLoader(Restarting(2), 2, **PERSISTENT), {}),
    "persistent, cut": (lambda: DataLoader(Endless(), 2, **PERSISTENT), {"limit_train_batches": 2}),
    "torchdata": (lambda: StatefulDataLoader(Restarting(6), 2), {}),
    "torchdata without a state": (lambda: StatefulDataLoader(Stateless(), 2), {}),
    "torchdata with indices": (lambda: StatefulDataLoader(torch.arange(6.0), 2, shuffle=True), {}),
    "skipped": (lambda: DataLoader(Stateless(), 2), SKIPS),
    "skipped, workers": (own_generator, SKIPS | {"every": 3}),
    "skipped, persistent": (lambda: DataLoader(Stateless(2), 2, **PERSISTENT), SKIPS),
    "cycled": (lambda: beside("max_size_cycle", DataLoader(torch.arange(3.0), 2)), {}),
    "the longest": (lambda: beside("max_size"), {"every": 3}),
    "the shortest": (lambda: beside("min_size"), {}),
}


@pytest.mark.parametrize("case", [pytest.param(name, marks=[pytest.mark.compat] * ("," in name)) for name in CASES])
def test_a_stream_goes_on_exactly(tmp_path, said, case):
    def make():
        torch.manual_seed(0)
        return CASES[case][0]()

    assert_resumes_exactly(tmp_path, make, **CASES[case][1])
    assert said == []


class SetEpoch(Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.train_dataloader.dataset.set_epoch(trainer.current_epoch)


@pytest.mark.parametrize(("workers", "callbacks"), [({}, []), ({}, [SetEpoch()]), (PERSISTENT, [])])
def test_a_hugging_face_stream_over_files_goes_on_exactly(tmp_path, said, workers, callbacks):
    files = write_files(tmp_path / "files", [2, 5])
    assert_resumes_exactly(tmp_path, lambda: DataLoader(from_files(files), 2, **workers), *callbacks)
    assert said == []


def test_a_shuffle_buffer_that_the_state_leaves_out_is_named(tmp_path, said):
    files = write_files(tmp_path / "files", [20, 20])
    crash(tmp_path / "run", DataLoader(from_files(files).shuffle(seed=0, buffer_size=8), 2), 3)
    fit(tmp_path / "run", DataLoader(from_files(files).shuffle(seed=0, buffer_size=8), 2), max_epochs=1)
    (warning,) = said
    assert warning.startswith("This resume may not be exact: the stream gives another batch")


class Reshuffled(Sized):
    def values(self):
        return random.sample(range(self.size), self.size)


class Steer(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2:
            trainer.train_dataloader.dataset.rounds += 1


@pytest.mark.parametrize(
    ("first", "second", "callbacks", "told"),
    [
        (lambda: DataLoader(Reshuffled(12), 2), None, [], "the stream gives another batch"),
        (lambda: DataLoader(Positional(8), 2), None, [Steer()], "a hook changed the stream's state"),
        (lambda: DataLoader(Stateless(8), 2), None, [], "or else `checkpoint.fast_forward: true`"),
        (lambda: DataLoader(Stateless(8), 2), lambda: DataLoader(Positional(8), 2), [], "does not hold the stream's"),
        (
            lambda: DataLoader(Positional(8), 2),
            lambda: DataLoader(Positional(8), 2, **WORKERS),
            [],
            "`num_workers` of 0",
        ),
    ],
)
def test_a_resume_that_is_not_exact_says_why(tmp_path, said, first, second, callbacks, told):
    crash(tmp_path, first(), 2, *callbacks)
    fit(tmp_path, (second or first)(), *callbacks, max_epochs=1)
    (warning,) = said
    assert told in warning


@pytest.mark.parametrize(
    ("make", "told"),
    [
        (lambda size: DataLoader(Endless(), size), "holds only for the `batch_size`"),
        (lambda _: iter(Endless()), "the loader is an iterator"),
        (lambda _: DataLoader(Stateless(8), 2, **PERSISTENT), "persistent workers had drawn"),
    ],
)
def test_so_does_one_between_two_epochs(tmp_path, said, make, told):
    fit(tmp_path, make(2), limit_train_batches=2, max_epochs=1)
    fit(tmp_path, make(3), limit_train_batches=2)
    (warning,) = said
    assert told in warning


def test_an_epoch_that_starts_again_does_so_at_the_first_sample(tmp_path):
    class Note(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            seen.extend(batch.flatten().int().tolist())

    seen = []
    crash(tmp_path, DataLoader(Positional(8), 2), 2)
    fit(tmp_path, DataLoader(Positional(8), 4), Note(), max_epochs=1)
    assert seen == list(range(8))


def test_a_higher_limit_goes_on_in_an_endless_stream(tmp_path):
    def run(name, steps):
        return fit(tmp_path / name, DataLoader(Endless(), 2), max_epochs=-1, max_steps=steps)

    run("twice", 3)
    assert run("twice", 6) == run("once", 6)


def test_a_fork_goes_on_from_the_place_of_its_checkpoint(tmp_path):
    def run(name, **arguments):
        return fit(tmp_path / name, DataLoader(Endless(), 2), max_epochs=-1, max_steps=6, **arguments)

    assert run("first") == run("fork", ckpt_path=tmp_path / "first/fit/checkpoints/step-00000004")


def test_a_reload_of_the_same_loader_keeps_its_workers(tmp_path):
    def run(name, every):
        loader = DataLoader(Positional(2), 2, **PERSISTENT)
        return fit(tmp_path / name, loader, reload_dataloaders_every_n_epochs=every)

    assert run("reloaded", 1) == run("kept", 0)


def give_each_worker_its_values(worker):
    get_worker_info().dataset.first = 1000 * worker


class Steady(Restarting):
    def __iter__(self):
        return (value.floor() for value in super().__iter__())

    def __len__(self):
        return 12


def test_workers_and_ordinary_checkpoints_are_as_under_lightning(tmp_path):
    """Either Trainer takes up the other's checkpoint from the middle of an epoch."""

    def loader():
        return StatefulDataLoader(Steady(4), 2, worker_init_fn=give_each_worker_its_values, **WORKERS)

    def saver(name):
        return ModelCheckpoint(tmp_path / name, "{step}", every_n_train_steps=2, save_top_k=-1)

    def train(cls, *callbacks, path=None, **arguments):
        model = Follower()
        cls(max_epochs=1, callbacks=list(callbacks), **QUIET, **arguments).fit(model, loader(), ckpt_path=path)
        return model.weight.item()

    stock, ours = lightning.pytorch.Trainer, harness.Trainer
    whole = train(stock, saver("stock"))
    assert train(ours, saver("ours"), pipeline={"output_dir": tmp_path / "a"}) == whole
    assert train(stock, saver("ours"), path=tmp_path / "ours/step=2.ckpt") == whole
    assert (
        train(ours, saver("stock"), path=tmp_path / "stock/step=2.ckpt", pipeline={"output_dir": tmp_path / "b"})
        == whole
    )


class Holding(Positional):
    def state_dict(self):
        return super().state_dict() | {"code": noisy}


def test_a_state_that_would_run_code_is_not_loaded(tmp_path, said):
    crash(tmp_path, DataLoader(Holding(), 2), 1)
    assert "Resuming will be refused" in said[0]
    with pytest.raises(harness.PipelineError, match="allow_pickle"):
        fit(tmp_path, DataLoader(Holding(), 2))


def job(folder, *callbacks, devices=2, sp=1, **data):
    trainer = {"max_epochs": 2, "num_sanity_val_steps": 0, "callbacks": list(callbacks)}
    sections = {"model": target(Follower), "data": target(ByReplica, **data), "plugins": {"mesh": {"sp": sp}}}
    return pipeline(folder, devices, trainer=trainer, checkpoint={"every_n_steps": 1}, **sections)


@pytest.mark.ranks
def test_each_replica_goes_on_from_its_own_place_whatever_its_peers(tmp_path, monkeypatch):
    """Killed, then stopped before the validation that follows an epoch's last batch, and continued with peers."""
    monkeypatch.setattr("harness.training.checkpoints.checkpointer._is_reserve_needless", lambda *_: False)
    run_ok(job(tmp_path / "whole", num_workers=1))
    strikes = [
        target(Interrupt, step=2, target=1),
        target(Interrupt, step=4, hook="on_train_batch_end", name="SIGTERM", target=0),
        target(Interrupt, step=6, hook="on_train_batch_end", name="SIGTERM", target=0),
    ]
    outputs = []
    for sp, status in [(1, 1), (1, 143), (2, 143), (2, 0)]:
        result = harness_cli("run", job(tmp_path / "broken", *strikes, devices=2 * sp, sp=sp, num_workers=1))
        assert bool(result.status) == bool(status), result.output
        outputs.append(result.output)
    assert "Resuming from step 4." in outputs[2]
    assert "stream" not in "".join(outputs[1:]).replace("streams.py", "").replace(str(tmp_path), "")
    assert_same_weights(tmp_path / "whole/run", tmp_path / "broken/run")


@pytest.mark.ranks
def test_another_number_of_replicas_and_peers_that_differ_are_told(tmp_path):
    strike = target(Interrupt, step=2, hook="on_train_batch_end", name="SIGTERM", target=0)
    assert harness_cli("run", job(tmp_path, strike, by_rank=True)).status == 143
    output = run_ok(job(tmp_path, strike, sp=2, by_rank=True))
    assert "Epoch 0 starts again from its first batch: a stream shards itself, so its state for 2 replicas" in output
    assert "The ranks of an `sp` or `tp` group got different first batches from the train loader" in output
    assert load_weights(tmp_path / "run")["weight"] > 0


@pytest.mark.ranks
def test_a_hugging_face_stream_that_is_split_over_replicas_survives_a_kill(tmp_path):
    write_files(tmp_path / "corpus", [6, 8, 4, 7])
    where = {"cwd": tmp_path, "env": {"HF_HOME": tmp_path / "cache"}}

    def split(name, *callbacks):
        trainer = {"max_epochs": 2, "accumulate_grad_batches": 2, "callbacks": list(callbacks)}
        sections = {"model": target(Follower), "data": target(FromTheManual)}
        return pipeline(tmp_path / name, trainer=trainer, checkpoint={"every_n_steps": 1}, **sections)

    run_ok(split("whole"), **where)
    path = split("killed", target(Interrupt, step=2, target=1))
    assert harness_cli("run", path, **where).status
    output = run_ok(path, **where)
    assert "Resuming from step" in output
    assert "not be exact" not in output
    assert_same_weights(tmp_path / "whole/run", tmp_path / "killed/run")
