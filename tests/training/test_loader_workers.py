"""Schedulers and terminals signal every process of a job. A loader's workers have to last until the run has saved."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from lightning.pytorch import Callback, LightningDataModule, Trainer
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import harness
from harness.testing import run_ranks
from harness.training.data.workers import shielding_workers
from tests.models import Data, Net, Points
from tests.support import Command, alive, harness_cli, pipeline, run_ok, signal_family, steps, target, wait_until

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


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


class Gated(LightningDataModule):
    def __init__(self, folder: str, start_method: str, kind: str):
        super().__init__()
        self.folder, self.start_method, self.kind = folder, start_method, kind

    def train_dataloader(self):
        dataset = Stream() if self.kind == "stream" else Points(4)
        dataset.gate = Gate(self.folder)
        os.register_at_fork(after_in_child=dataset.gate.wait)
        loader = DataLoader(dataset, 2, num_workers=1, multiprocessing_context=self.start_method)
        return Wrapper(loader) if self.kind == "wrapped" else loader


@pytest.mark.parametrize(
    ("start_method", "kind"), [*((each, "map") for each in START_METHODS), ("fork", "stream"), ("fork", "wrapped")]
)
def test_a_signal_spares_a_worker_that_is_only_starting(tmp_path, start_method, kind):
    data = target(Gated, folder=str(tmp_path), start_method=start_method, kind=kind)
    trainer = {"max_steps": 5000, "callbacks": [target(Slow)], "limit_val_batches": 0}
    command = Command("run", pipeline(tmp_path, 1, data=data, trainer=trainer))
    wait_until((tmp_path / "held").exists)
    signal_family(command, signal.SIGTERM)
    (tmp_path / "open").touch()
    result = command.wait()
    assert result.status == 128 + signal.SIGTERM, result.output
    assert len(steps(tmp_path / "run")) == 1


def outlasts_its_loader(context, folder):
    dataset = Points(4)
    dataset.gate = Gate(folder)
    with shielding_workers():
        batches = iter(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))
    wait_until((folder / "held").exists)
    (worker,) = batches._workers
    batches._shutdown_workers()
    return worker.is_alive()


def test_a_worker_that_is_stuck_as_it_starts_can_be_terminated(tmp_path):
    (tmp_path / "run/fit").mkdir(parents=True)
    (tmp_path / "run/fit/running").touch()
    assert run_ranks(outlasts_its_loader, 1, args=[tmp_path]) == [False]


LEAVES_A_WORKER = """
import harness
from torch.utils.data import DataLoader
from tests.models import Data, Net, Points

class Peeks(Net):
    def on_train_start(self):
        self.batches = iter(DataLoader(Points(64), num_workers=1))
        next(self.batches)

model = Peeks()
harness.Trainer(accelerator="cpu", fast_dev_run=True).fit(model, Data())
"""


def test_a_script_exits_quietly_while_a_worker_is_still_running():
    command = [sys.executable, "-c", LEAVES_A_WORKER]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120, check=True
    )
    assert "Traceback" not in result.stderr


class LargeData(LightningDataModule):
    """Its dataset does not fit a pipe, so the rank waits in `start` for as long as its worker is at the gate."""

    def __init__(self, folder: str):
        super().__init__()
        self.folder = folder

    def train_dataloader(self):
        dataset = Points(4)
        dataset.gate, dataset.ballast = Gate(self.folder), bytes(2**22)
        return DataLoader(dataset, 2, num_workers=1, multiprocessing_context="spawn")


def test_a_rank_takes_signals_while_it_waits_for_a_worker_to_start(tmp_path):
    trainer = {"max_steps": 5000, "callbacks": [target(Slow)], "limit_val_batches": 0}
    command = Command("run", pipeline(tmp_path, 1, data=target(LargeData, folder=str(tmp_path)), trainer=trainer))
    wait_until((tmp_path / "held").exists)
    ranks = [each for each in psutil.Process(command.pid).children() if each.children()]
    masks = [re.search(r"SigBlk:\s+(\w+)", Path(f"/proc/{rank.pid}/status").read_text())[1] for rank in ranks]
    signal_family(command, signal.SIGTERM)
    (tmp_path / "open").touch()
    assert command.wait().status == 128 + signal.SIGTERM
    assert [int(mask, 16) for mask in masks] == [0]


class Decoding(Points):
    """Ends a program once it has read enough, as one does with ffmpeg."""

    def __getitem__(self, index):
        with subprocess.Popen(["/bin/sleep", "60"]) as program:
            program.terminate()
            assert program.wait() == -signal.SIGKILL
        return super().__getitem__(index)


class DecodedData(LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Decoding(2), 2, num_workers=1)


def test_a_dataset_can_terminate_a_program_that_it_runs(tmp_path):
    run_ok(pipeline(tmp_path, 1, data=target(DecodedData), trainer={"max_steps": 1, "limit_val_batches": 0}))


class Piped(Points):
    """Reads each sample from a program without looking at its exit status. The second program waits for `open`."""

    def __init__(self, folder):
        super().__init__(8)
        self.folder = Path(folder)

    def __getitem__(self, index):
        with subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
            if index == 1:
                wait_until((self.folder / "run/fit/running").exists)
                (self.folder / "held").touch()
                wait_until((self.folder / "open").exists)
            return super().__getitem__(index) | {"read": len(program.communicate(b"whole")[0])}


class ReadsWholeSamples(Net):
    def __init__(self, folder: str):
        super().__init__()
        self.folder = folder

    def train_dataloader(self):
        return DataLoader(Piped(self.folder), num_workers=1)

    def training_step(self, batch, batch_idx):
        assert batch["read"].item() == len(b"whole")
        return super().training_step(batch, batch_idx)


def test_a_signal_to_every_process_does_not_cut_short_a_sample_that_a_program_decodes(tmp_path):
    trainer = {"max_steps": 5, "callbacks": [target(Slow)], "accumulate_grad_batches": 2, "limit_val_batches": 0}
    model = target(ReadsWholeSamples, folder=str(tmp_path))
    command = Command("run", pipeline(tmp_path, 1, model=model, data=None, trainer=trainer))
    wait_until((tmp_path / "held").exists)
    signal_family(command, signal.SIGTERM)
    (tmp_path / "open").touch()
    result = command.wait()
    assert result.status == 128 + signal.SIGTERM, result.output
    assert steps(tmp_path / "run") == [1]


class SignalsItsWorkers(Callback):
    """As `os.killpg` would."""

    def on_train_batch_start(self, *_):
        for process in [*multiprocessing.active_children(), multiprocessing.current_process()]:
            os.kill(process.pid, signal.SIGTERM)


def test_a_ranks_own_sigterm_spares_its_workers_too(tmp_path):
    trainer = {"max_steps": 5, "callbacks": [target(SignalsItsWorkers)], "accumulate_grad_batches": 6}
    result = harness_cli("run", pipeline(tmp_path, 1, data=target(Data, num_workers=1), trainer=trainer))
    assert result.status == 128 + signal.SIGTERM, result.output
    assert steps(tmp_path / "run") == [1]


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
    return model.in_worker


def test_a_hook_can_take_a_streams_workers_away_and_give_them_back(tmp_path):
    ours = in_worker_by_epoch(harness.Trainer, pipeline={"output_dir": str(tmp_path)})
    assert ours == in_worker_by_epoch(Trainer) == [1, 0, 1]
