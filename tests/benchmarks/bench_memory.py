"""By how much a rank's anonymous memory grows for 1 GB of weights on 4 ranks, built on `meta` and built for real."""

import json
import multiprocessing
import tempfile
import threading
import time
from pathlib import Path

import safetensors.torch
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader

from tests.benchmarks.timing import parser, report
from tests.support import Command, harness_cli, pipeline, target

WIDTH, LAYERS, RANKS, FILES = 2048, 60, 4, 4
BYTES = 4 * LAYERS * WIDTH * (WIDTH + 1)
TARGET = 0.45


def anonymous(pid="self"):
    """Pages that are mapped from files are left out, since the kernel can drop them and the ranks share them."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon")), 0)


class Large(LightningModule):
    """Writes its peak growth from before it is built until its first batch, and until the end of the stage."""

    def __init__(self, out: str, device: str = "meta"):
        super().__init__()
        self._out, self._before, self._peak, self._found = out, anonymous(), 0, {}
        threading.Thread(target=self._watch, daemon=True).start()
        with torch.device(device):
            self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))

    def _watch(self):
        while True:
            self._peak = max(self._peak, anonymous() - self._before)
            time.sleep(0.002)

    def train_dataloader(self):
        return DataLoader(torch.ones(2 * RANKS, WIDTH))

    val_dataloader = train_dataloader

    def training_step(self, batch):
        self._found.setdefault("loaded", self._peak)
        return self.layers(batch).square().mean()

    validation_step = training_step

    def teardown(self, stage):
        Path(f"{self._out}-{self.global_rank}").write_text(json.dumps(self._found | {"ended": self._peak}))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def save_shards(folder):
    folder.mkdir()
    files = {}
    for first in range(FILES):
        layers = nn.ModuleDict({str(number): nn.Linear(WIDTH, WIDTH) for number in range(first, LAYERS, FILES)})
        safetensors.torch.save_file(layers.state_dict(prefix="layers."), folder / f"{first}.safetensors")
        files |= dict.fromkeys(layers.state_dict(prefix="layers."), f"{first}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def growth(folder, action, device="meta", **sections):
    """The largest of the ranks' figures, as shares of the model's size."""
    from tests.benchmarks import bench_memory  # the ranks import the class by this name, not as `__main__`

    model = target(bench_memory.Large, out=str(folder / "peak"), device=device)
    stages = {"stage": {"action": action, **sections}}
    common = {
        "data": None,
        "plugins": {"mesh": {"fsdp": RANKS}},
        "trainer": {"max_steps": 1, "num_sanity_val_steps": 0},
    }
    result = harness_cli("run", pipeline(folder, RANKS, model=model, stages=stages, **common))
    assert result.status == 0, result.output
    ranks = [json.loads(file.read_text()) for file in folder.glob("peak-*")]
    return {name: max(each[name] for each in ranks) / BYTES for name in ("loaded", "ended")}


def export_growth(run, out):
    command, sizes = Command("export", run, out), []
    while any(each.pid == command.pid for each in multiprocessing.active_children()):
        sizes.append(anonymous(command.pid))
        time.sleep(0.002)
    assert command.wait().status == 0, command.output
    return (max(sizes) - sizes[0]) / BYTES


def main():
    parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        saving = multiprocessing.get_context("fork").Process(target=save_shards, args=[scratch / "shards"])
        saving.start()
        saving.join()
        trained = growth(scratch / "trained", "fit")
        shards, run = str(scratch / "shards"), str(scratch / "trained/run")
        for number, (label, source) in enumerate({"sharded safetensors": shards, "a checkpoint": run}.items()):
            share = growth(scratch / str(number), "validate", weights_from=source)["ended"]
            report(f"loading {label}, and evaluating", f"{share:.2f}", TARGET, share <= TARGET)
        report("initialising", f"{trained['loaded']:.2f}", TARGET, trained["loaded"] <= TARGET)
        report("  then a step of SGD and a checkpoint", f"{trained['ended']:.2f}")
        report("exporting, in one process", f"{export_growth(run, scratch / 'out.safetensors'):.2f}")
        real = growth(scratch / "real", "validate", "cpu", weights_from=shards)["ended"]
        report("the first row, for a model that is built on the CPU", f"{real:.2f}")


if __name__ == "__main__":
    main()
