"""A module that commits one fault on rank 1. Each line that a report should name is tagged."""

import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import harness
from tests.models import Data, Net, Points

STEP = 3


def line(tag):
    number = next(n for n, text in enumerate(Path(__file__).read_text().splitlines(), 1) if text.endswith(f"# {tag}"))
    return f"faults.py:{number}"


class Faulty(Net):
    def __init__(self, fault: str = "", wait: str = "backward"):
        super().__init__()
        self.fault, self.wait = fault, wait

    def prepare_data(self):
        time.sleep({"slow_prepare": 5, "stuck_prepare": 600}.get(self.fault, 0))  # prepare

    def on_fit_start(self):
        (Path(self.trainer.default_root_dir) / f"pid-{self.global_rank}").write_text(str(os.getpid()))

    def training_step(self, batch, batch_idx):
        group = harness.context(self.trainer).groups["world"]
        fault = self.fault if self.global_step == STEP and self.global_rank == 1 else ""
        if fault:
            (Path(self.trainer.default_root_dir) / "struck").touch()
        if fault == "raise":
            raise ArithmeticError("the loss is cursed")  # raise
        if fault == "exit":
            sys.exit(0)  # exit
        if fault == "kill":
            time.sleep(2) or os.kill(os.getpid(), signal.SIGKILL)  # kill
        if fault == "segfault":
            ctypes.string_at(0)  # segfault
        if fault == "stall":
            time.sleep(600)  # stall
        if fault == "lock":
            # The loop is in C, so the lock is not given up when the signal that asks for a stack ends a pause.
            list(iter(ctypes.PyDLL(None).pause, None))  # lock
        if self.global_step == STEP and self.fault == "lock_together":
            ctypes.PyDLL(None).sleep(600), ctypes.PyDLL(None).sleep(600)  # all locked
        if self.global_step == STEP:
            time.sleep({"slow_together": 5, "stuck_together": 600}.get(self.fault, 0))  # together
        if self.wait == "group" and fault == "other":
            group.broadcast(torch.ones(2, 3), src=0)  # other
        elif self.wait == "group" and fault != "skip":
            shape, dtype = (3, 2) if fault == "shape" else (2, 3), torch.bfloat16 if fault == "dtype" else torch.half
            group.all_gather(torch.ones(shape, dtype=dtype, device="meta" if fault == "device" else "cpu"))  # group
            if self.global_step == STEP:
                (Path(self.trainer.default_root_dir) / "used").touch()
        if self.wait == "raw" and fault == "other":
            dist.broadcast(torch.ones(2), src=0)  # raw other
        elif self.wait == "raw" and fault != "skip":
            dist.all_reduce(torch.ones(2))  # raw
        if self.wait == "p2p":
            peers = [0, 2] if self.global_rank == 1 else []
            for request in [dist.isend(torch.ones(1), peer) for peer in peers] or [dist.irecv(torch.ones(1), 1)]:
                request.wait()  # p2p
        if self.wait == "log":
            for name in {"order": "ba", "name": "ac"}.get(fault, "ab"):
                self.log(name, 1.0 if name == "a" else 100.0, sync_dist=True)  # log
        if self.wait == "thread":  # a Group call that no other thread shows
            thread = threading.Thread(target=lambda: group.all_gather(torch.ones(self.global_step + 1)))  # thread
            thread.start(), thread.join()
        loss = self.errors(batch).mean()
        if fault == "backward":
            loss.register_hook(lambda _: time.sleep(600))  # backward
        if fault == "autograd":
            in_autograds_thread(lambda: time.sleep(600))  # autograd
        if self.wait == "autograd":
            in_autograds_thread(lambda: group.all_gather(torch.ones(self.global_step + 1)))  # in autograd
        return loss


def in_autograds_thread(work, depth=62):
    """As a backward pass of CUDA tensors is run. On the CPU, autograd uses such a thread beyond 60 nested passes."""
    if not depth:
        assert threading.current_thread() is not threading.main_thread()
        work()
        return
    with torch.enable_grad():
        value = torch.ones((), requires_grad=True) * 2
        value.register_hook(lambda _: in_autograds_thread(work, depth - 1))
        value.backward()


class StuckPoints(Points):
    def __getitem__(self, index):
        if os.environ["RANK"] == "1" and index >= 2 * int(os.environ["WORLD_SIZE"]) * STEP:
            time.sleep(600)  # loader
        return super().__getitem__(index)


class StuckData(Data):
    def train_dataloader(self):
        return DataLoader(StuckPoints(48), 2, num_workers=self.num_workers)


class Forgetful(Net):
    """In validation, each rank leaves out one call, in a batch of its own."""

    def validation_step(self, batch, batch_idx):
        self.log("one", 1.0, on_step=True, sync_dist=True)
        if batch_idx != (2 if self.global_rank else 4):
            self.log("hundred", 100.0, on_step=True, sync_dist=True)  # forgotten
