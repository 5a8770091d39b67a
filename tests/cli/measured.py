"""Real runs, measured by torch's own tools, for `harness estimate` to be held against."""

import json
import math
from contextlib import ExitStack
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from tests.support import harness_cli, pipeline, run_ok, target

WIDTH, TOKENS = 128, 64


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return x + self.down(nn.functional.gelu(self.up(x)))


class Transformer(LightningModule):
    def __init__(self, activation_checkpointing: bool = False):
        super().__init__()
        self.activation_checkpointing = activation_checkpointing
        self.embed, self.layers = nn.Conv1d(8, WIDTH, 3, padding=1), nn.ModuleList(Layer() for _ in range(4))

    def training_step(self, batch):
        x = self.embed(batch[0]).mT
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.activation_checkpointing else layer(x)
        self.log("loss", loss := x.float().square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Sequences(LightningDataModule):
    def __init__(self, batch_size: int = 8, size: int = 128):
        super().__init__()
        self.batch_size, self.size = batch_size, size

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.randn(self.size, 8, TOKENS)), self.batch_size)


_ATTENTION = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda *shapes, **_: sdpa_flop_count(*shapes[:3]),
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda *shapes, **_: sdpa_backward_flop_count(
        *shapes[:4]
    ),
}
_SIZES = {"float": 4, "c10::BFloat16": 2, "unsigned char": 1, "int": 4, "long int": 8, "double": 8}


class Measuring(Callback):
    """Follows the memory through two optimizer steps, the third's collectives, and the fourth's FLOPs."""

    def __init__(self):
        self._scope = ExitStack()

    def setup(self, trainer, module, stage):
        self._found = {"built": sum(each.nbytes for each in module.parameters()), "events": []}
        self._profile = self._scope.enter_context(profile(profile_memory=True))

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 2 * trainer.accumulate_grad_batches:
            self._end_profile(trainer)
            self._profile = self._scope.enter_context(profile(record_shapes=True))
        if batch_idx == 3 * trainer.accumulate_grad_batches:
            self._end_profile(trainer)
            self._flops = self._scope.enter_context(FlopCounterMode(display=False, custom_mapping=_ATTENTION))

    def _end_profile(self, trainer):
        self._scope.close()
        trace = Path(trainer.default_root_dir, f"trace-{trainer.global_rank}.json")
        vars(self).pop("_profile").export_chrome_trace(str(trace))
        self._found["events"].append(json.loads(trace.read_text())["traceEvents"])

    def on_train_epoch_end(self, trainer, module):
        self._scope.close()
        found = vars(self).pop("_found") | {"step_flops": vars(self).pop("_flops").get_total_flops()}
        if trainer.is_global_zero:
            Path(trainer.default_root_dir, "measured.json").write_text(json.dumps(found))


def _peak(events, built):
    """A block that was allocated before the profile began is not reported when it is freed."""
    return max(each["args"]["Total Allocated"] for each in events if each["name"] == "[memory]") + built


def _sent(events, ranks):
    """What a ring would send for the collectives among `events`."""
    share, total = (ranks - 1) / ranks, 0
    for each in (each for each in events if each["name"].startswith("c10d::")):
        shapes, types = each["args"]["Input Dims"], each["args"]["Input type"]
        if each["name"] == "c10d::allreduce_":
            total += 2 * share * 4 * sum(map(math.prod, shapes[0]))
        elif "allgather_base" in each["name"] or "reduce_scatter_base" in each["name"]:
            total += share * max(map(math.prod, shapes[:2])) * _SIZES[types[0]]
    return total


def job(folder, devices, mesh, *, model=None, trainer=None, **sections):
    plugins = {"mesh": mesh | ({"wrap": ["Layer"]} if "fsdp" in mesh else {})}
    sections = {"model": target(Transformer, **model or {}), "data": target(Sequences), "plugins": plugins} | sections
    return pipeline(folder, devices, trainer={"max_steps": 4} | (trainer or {}), **sections)


def estimated(path, *options, status=0):
    result = harness_cli("estimate", path, "--json", *options, timeout=600)
    assert result.status == status, result.output
    return json.loads(result.output.splitlines()[0])["stages"]


def measured(folder, devices, mesh, *, trainer=None, **sections):
    trainer = (trainer or {}) | {"callbacks": [target(Measuring)]}
    run_ok(job(folder, devices, mesh, trainer=trainer, **sections))
    found = json.loads((folder / "run/fit/measured.json").read_text())
    stored = (folder / "run/fit/checkpoints").glob("*/tensors/*.distcp")
    return {
        "step_flops": found["step_flops"],
        "sent_bytes": _sent(found["events"][1], devices),
        "device_bytes": _peak(found["events"][0], 0 if "fsdp" in mesh else found["built"]),
        "checkpoint_bytes": sum(each.stat().st_size for each in stored),
    }


CASES = {
    "one rank": (1, {}, {}),
    "DDP, accumulating": (2, {}, {"trainer": {"accumulate_grad_batches": 2}}),
    "FSDP2": (2, {"fsdp": 2}, {}),
    "FSDP2 in bf16, checkpointed": (
        2,
        {"fsdp": 2, "param_dtype": "bfloat16"},
        {"trainer": {"precision": "bf16-mixed"}, "model": {"activation_checkpointing": True}},
    ),
}
