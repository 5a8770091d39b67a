"""Saving and resuming 4,000 parameters with Adam and EMA on 2 ranks, against `torch.distributed.checkpoint` by hand.

These are CPU-seconds of all threads of both ranks, so the writing in the background counts. Our resume is what a
start from a checkpoint takes beyond a fresh start, up to the first step.
"""

import json
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch import LightningModule
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.data import DataLoader

import harness
from tests.benchmarks.timing import parser, report

BLOCKS, WIDTH = 20, 16

laps = [0.0]
"""The first begins with the rank's process. They are no attribute of the module, since a resume would restore that."""


class Many(LightningModule):
    """A fresh run saves after its first step, both ways. A resumed one also loads what was saved by hand."""

    def __init__(self, folder: Path, tensors: int):
        super().__init__()
        self.folder = folder
        layers = tensors // 2 // BLOCKS
        blocks = (nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers))) for _ in range(BLOCKS))
        self.net = nn.Sequential(*blocks)

    def on_train_batch_start(self, *_):
        if self.global_step == 0:
            self.note("fresh start")
        elif self.trainer.ckpt_path:
            self.note("resumed start")
            self.load_by_hand()
            self.note("peer's resume")
        else:
            for thread in threading.enumerate():
                if thread.name == "harness-checkpoint":
                    thread.join()
            self.note("our save")
            dcp.save(self.by_hand(self.trainer.optimizers[0]), checkpoint_id=self.folder / "by-hand")
            self.note("peer's save")

    def on_train_batch_end(self, *_):
        laps.append(time.process_time())

    def note(self, name):
        own = time.process_time() - laps[-1]
        total = sum(harness.context(self.trainer).groups["world"].all_gather_object(own))
        if self.global_rank == 0:
            (self.folder / f"{name}.json").write_text(json.dumps(total))
        laps.append(time.process_time())

    def by_hand(self, optimizer):
        model, optimizer = get_state_dict(self, optimizer)
        (average,) = (each for each in self.trainer.callbacks if each.state_key == "ema")
        return {"model": model, "optimizer": optimizer, "ema": average.state_dict()}

    def load_by_hand(self):
        optimizer = self.trainer.optimizers[0]  # it has its state already, which spares the peer a step to make that
        state = self.by_hand(optimizer)
        dcp.load(state, checkpoint_id=self.folder / "by-hand")
        set_state_dict(self, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def train_dataloader(self):
        return DataLoader(torch.randn(100, WIDTH))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def bench(options, layout, mesh):
    with tempfile.TemporaryDirectory() as scratch:
        for steps in (2, 3):
            trainer = {"accelerator": options.device, "devices": 2, "max_steps": steps, "enable_progress_bar": False}
            model = {"_target_": Many, "folder": scratch, "tensors": options.tensors}
            sections = {"plugins": {"ema": {}, "mesh": mesh}, "checkpoint": {"every_n_steps": 1}}
            harness.run({"output_dir": f"{scratch}/run", "model": model, "trainer": trainer, **sections})
        seconds = {path.stem: json.loads(path.read_text()) for path in Path(scratch).glob("*.json")}
    seconds["our resume"] = seconds["resumed start"] - seconds["fresh start"]
    for work in ("save", "resume"):
        ours, peer = seconds[f"our {work}"], seconds[f"peer's {work}"]
        result = f"{ours / peer:.2f}; {ours:.1f} CPU-seconds against {peer:.1f}"
        report(f"{work} of {options.tensors} tensors, {layout}: times as long", result, 1.1, ours <= 1.1 * peer)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--tensors", type=int, default=4000)
    arguments.add_argument("--only", choices=["DDP", "FSDP2"])
    options = arguments.parse_args()
    for layout, mesh in (("DDP", {}), ("FSDP2", {"fsdp": 2})):
        if options.only in (None, layout):
            bench(options, layout, mesh)


if __name__ == "__main__":
    main()
