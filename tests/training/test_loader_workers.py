"""Schedulers and terminals signal every process of a job. A loader's workers have to last until the run has saved."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
from lightning.pytorch import Callback, LightningDataModule, Trainer
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import harness
from tests.models import Data, Net, Points
from tests.support import Command, alive, pipeline, run_ok, signal_family, steps, target, wait_until

pytestmark = [pytest.mark.ranks, pytest.mark.compat]

START_METHODS = ["fork", "spawn", "forkserver"]


class Slow(Callback):
    def on_train_batch_start(self, trainer, *_):
        (Path(trainer.default_root_dir) / "running").touch()
        time.sleep(0.1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_spares_the_workers(tmp_path, number):
    trainer = {"max_steps": 5000, "callbacks": [target(Slow)], "accumulate_grad_batches": 6}
    command = Command("run", pipeline(tmp_path, data=target(Data, size=4000, num_workers=1), trainer=trainer))
    wait_until((tmp_path / "run/fit/running").exists)
    signal_family(command, number)
    result = command.wait()
    assert result.status == 128 + number, result.output
    assert len(steps(tmp_path / "run")) == 1


class Gate:
    """Holds up the workers of the second epoch before any code of the loader's has run in them."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def wait(self):
        if (self.folder / "run/fit/running").exists():
            (self.folder / "held").touch()
            wait_until((self.folder / "open").exists)

    def __setstate__(self, state):
        vars(self).update(state)
        self.wait()


class Stream(IterableDataset):
    def __iter__(self):
        return iter([Points(4)[index] for index in range(4)])


class Gated(LightningDataModule):
    def __init__(self, folder: str, start_method: str, stream: bool = False):
        super().__init__()
        self.folder, self.start_method, self.stream = folder, start_method, stream

    def train_dataloader(self):
        dataset = Stream() if self.stream else Points(4)
        dataset.gate = Gate(self.folder)
        os.register_at_fork(after_in_child=dataset.gate.wait)
        return DataLoader(dataset, 2, num_workers=1, multiprocessing_context=self.start_method)


@pytest.mark.parametrize(("start_method", "stream"), [*((each, False) for each in START_METHODS), ("fork", True)])
def test_a_signal_spares_a_worker_that_is_only_starting(tmp_path, start_method, stream):
    data = target(Gated, folder=str(tmp_path), start_method=start_method, stream=stream)
    trainer = {"max_steps": 5000, "callbacks": [target(Slow)], "limit_val_batches": 0}
    command = Command("run", pipeline(tmp_path, 1, data=data, trainer=trainer))
    wait_until((tmp_path / "held").exists)
    signal_family(command, signal.SIGTERM)
    (tmp_path / "open").touch()
    result = command.wait()
    assert result.status == 128 + signal.SIGTERM, result.output
    assert len(steps(tmp_path / "run")) == 1


class Stuck(Points):
    """Answers for one batch, then notes its worker's process id and never returns."""

    def __init__(self, note):
        super().__init__(8)
        self.note = Path(note)

    def __getitem__(self, index):
        if index >= 2:
            self.note.with_suffix(".part").write_text(str(os.getpid()))
            self.note.with_suffix(".part").rename(self.note)
            time.sleep(600)
        return super().__getitem__(index)


class StuckData(LightningDataModule):
    def __init__(self, note: str, start_method: str):
        super().__init__()
        self.note, self.start_method = note, start_method

    def train_dataloader(self):
        return DataLoader(Stuck(self.note), 2, num_workers=1, multiprocessing_context=self.start_method)


def sleep(started):
    started.set()
    time.sleep(600)


class Terminate(Callback):
    """Ends the stuck worker as torch would, and a process of the user's own that was started in the same way."""

    def __init__(self, start_method: str):
        self.start_method = start_method

    def on_train_batch_end(self, *_):
        context = multiprocessing.get_context(self.start_method)
        started = context.Event()
        context.Process(target=sleep, args=(started,)).start()
        started.wait()
        children = multiprocessing.active_children()
        assert len(children) == 2
        for child in children:
            child.terminate()
            child.join(60)
            assert not child.is_alive()


@pytest.mark.parametrize("start_method", START_METHODS)
def test_a_rank_can_still_end_its_workers_and_its_other_processes(tmp_path, start_method):
    data = target(StuckData, note=str(tmp_path / "worker"), start_method=start_method)
    trainer = {"max_steps": 1, "callbacks": [target(Terminate, start_method=start_method)], "limit_val_batches": 0}
    run_ok(pipeline(tmp_path, 1, data=data, trainer=trainer))


@pytest.mark.parametrize("start_method", START_METHODS)
def test_a_stuck_worker_does_not_outlast_a_killed_job(tmp_path, start_method):
    data = target(StuckData, note=str(tmp_path / "worker"), start_method=start_method)
    command = Command("run", pipeline(tmp_path, 1, data=data, trainer={"max_steps": 4, "limit_val_batches": 0}))
    wait_until((tmp_path / "worker").exists)
    worker = int((tmp_path / "worker").read_text())
    os.kill(command.pid, signal.SIGKILL)
    command.wait()
    try:
        wait_until(lambda: not alive(worker), timeout=30)
    finally:
        if alive(worker):
            os.kill(worker, signal.SIGKILL)


class Telling(IterableDataset):
    """Its samples say whether a worker made them."""

    def __iter__(self):
        point = Points(1)[0]
        return iter([point | {"index": int(get_worker_info() is not None)} for _ in range(2)])

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class SwitchesWorkers(Net):
    def __init__(self, loader):
        super().__init__()
        self.loader, self.in_worker = loader, []

    def training_step(self, batch, batch_idx):
        self.in_worker.append(batch["index"][0].item())
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.loader.num_workers = 1 - self.loader.num_workers


def in_worker_by_epoch(trainer_class, **settings):
    loader = DataLoader(Telling(), 2, num_workers=1)
    model = SwitchesWorkers(loader)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    trainer_class(accelerator="cpu", max_epochs=3, **quiet, **settings).fit(model, loader)
    assert loader.multiprocessing_context is None
    return model.in_worker


def test_a_hook_can_take_a_streams_workers_away_and_give_them_back(tmp_path):
    ours = in_worker_by_epoch(harness.Trainer, pipeline={"output_dir": str(tmp_path)})
    assert ours == in_worker_by_epoch(Trainer) == [1, 0, 1]
