"""Training jobs that take one step when told to, so that several can take turns on the machine."""

import multiprocessing
import socket
import struct
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import torch
from lightning.pytorch import Callback, Trainer

from tests.support import Command, pipeline, target

_MOST_STEPS, _PATIENCE = 1000, 300


class Paced(Callback):
    """After each step, a rank tells the benchmark how long it has run and waits to be let on. Hanging up stops it."""

    def __init__(self, address: str):
        self.address = address

    def on_train_start(self, trainer, module):
        self.line = socket.socket(socket.AF_UNIX)
        self.line.connect(self.address)
        self.start = time.perf_counter()

    def on_train_batch_end(self, trainer, module, *_):
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        self.line.sendall(struct.pack("d", time.perf_counter() - self.start))
        trainer.should_stop = not self.line.recv(1)
        self.start = time.perf_counter()


@contextmanager
def run(trainer, devices, **sections):
    """Start `harness run`, and give a line to each of its ranks once it has taken its first step."""
    with _listening() as listener:
        address, ranks = listener.getsockname(), len(devices)
        trainer = trainer | {"max_steps": _MOST_STEPS, "callbacks": [target(Paced, address=address)]}
        devices = ranks if trainer["accelerator"] == "cpu" else devices
        job = pipeline(Path(address).parent, devices, trainer=trainer, **sections)
        command = Command("run", job, env={"OMP_NUM_THREADS": 1})
        try:
            with _lines(listener, ranks) as lines:
                yield lines
        finally:
            result = command.wait()
            assert result.status == 0, result.output


@contextmanager
def plain(trainer, module, data):
    """The same for stock Lightning, on one device."""

    def fit():
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        callbacks = [Paced(listener.getsockname())]
        settings = trainer | quiet | {"devices": 1, "max_steps": _MOST_STEPS, "enable_model_summary": False}
        Trainer(**settings, callbacks=callbacks).fit(module, data)

    with _listening() as listener:
        process = multiprocessing.get_context("fork").Process(target=fit, daemon=True)
        process.start()
        with _lines(listener, 1) as lines:
            yield lines
        process.join()
        assert process.exitcode == 0


def step(lines):
    """Let each rank take a step, and return the seconds of the slowest."""
    for line in lines:
        line.sendall(b".")
    return _slowest(lines)


@contextmanager
def _listening():
    with tempfile.TemporaryDirectory() as scratch, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{scratch}/pace")
        listener.listen()
        listener.settimeout(_PATIENCE)
        yield listener


@contextmanager
def _lines(listener, ranks):
    lines = []
    try:
        lines += (listener.accept()[0] for _ in range(ranks))
        _slowest(lines)
        yield lines
    finally:
        for line in lines:
            line.shutdown(socket.SHUT_RDWR)  # closing is not enough, since later forks hold it too
            line.close()


def _slowest(lines):
    return max(struct.unpack("d", line.recv(8))[0] for line in lines)
