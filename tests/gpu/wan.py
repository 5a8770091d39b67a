"""Train and roll out the `wan-1.3b-lora` pipeline on one device with random weights, and print memory and FLOP rate.

On a GPU the architecture and the clips have their full size. There is no text encoder, so a caption is one token.
"""

import argparse
import json
import resource
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import harness
from harness_plugins.video.data import VideoWriter

FULL = {
    "model.transformer": {"num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960, "num_layers": 30},
    "model.vae": {"_class_name": "AutoencoderKLWan"},
    "data.height": 480,
    "data.width": 832,
}
SMALL = {
    "model.transformer": {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 32, "num_layers": 2},
    "model.vae": {"_class_name": "AutoencoderKLWan", "base_dim": 4, "num_res_blocks": 1},
    "data.height": 32,
    "data.width": 32,
}
FRAMES = 81
# torch has no formulas for attention on the CPU.
CPU_ATTENTION = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: (
        lambda query, key, value, *_, **__: sdpa_flop_count(query, key, value)
    ),
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        lambda gradient, query, key, value, *_, **__: sdpa_backward_flop_count(gradient, query, key, value)
    ),
}


class Meter(Callback):
    """Counts the FLOPs of a stage's first batch, which also warms up, and times the others.

    A compiled model needs `count=False`, since torch compiles nothing while it counts.
    """

    def __init__(self, count=True):
        self.count, self.seconds = count, []
        self.counter = FlopCounterMode(display=False, custom_mapping=CPU_ATTENTION)

    def start(self, trainer, module, *_, **__):
        if self.count and not self.seconds:
            self.counter.__enter__()
        self.started = self.now(module)

    def stop(self, trainer, module, *_, **__):
        if self.count and not self.seconds:
            self.counter.__exit__(None, None, None)
        self.seconds.append(self.now(module) - self.started)

    def write(self, trainer, module):
        if module.device.type == "cuda":
            peak = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        flops = self.counter.get_total_flops() if self.count else None
        figures = {"flops": flops, "seconds": statistics.median(self.seconds[1:]), "peak": peak}
        (harness.context(trainer).folder / "meter.json").write_text(json.dumps(figures))

    def now(self, module):
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    on_train_batch_start = on_predict_batch_start = start
    on_train_batch_end = on_predict_batch_end = stop
    on_train_end = on_predict_end = write


def write_clips(folder, height, width):
    folder.mkdir(parents=True)
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    with VideoWriter(folder / "0.mp4", fps=16) as writer:
        for frame in range(FRAMES):
            writer.write(torch.stack([torch.sin(0.2 * frame + 0.03 * (rows + c * columns)) for c in range(3)])[:, None])
    for number in range(6):
        if number:
            shutil.copy(folder / "0.mp4", folder / f"{number}.mp4")
        (folder / f"{number}.txt").write_text("a wave")


def estimate(overrides):
    """Starts `harness estimate`, which needs no GPU and so runs beside the job."""
    settings = [f"{key}={json.dumps(value)}" for key, value in overrides.items()]
    command = [sys.executable, "-m", "harness", "estimate", "wan-1.3b-lora", "--json", *settings]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def parse_arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--device", default="cuda", help="cuda, or cpu for a tiny model")
    return parser.parse_args()


def small_run(options):
    """Writes six clips, and returns the overrides for four steps on them with random weights."""
    size = FULL if options.device == "cuda" else SMALL
    write_clips(options.scratch / "clips", size["data.height"], size["data.width"])
    return size | {
        "output_dir": str(options.scratch / "wan"),
        "model.pretrained": None,
        "data": {"root": str(options.scratch / "clips"), "val_share": 0.34, "num_workers": 1},
        "trainer": {"accelerator": options.device, "devices": 1, "max_steps": 4, "limit_val_batches": 0},
        "trainer.val_check_interval": None,
    }


def main():
    options = parse_arguments(__doc__)
    overrides = small_run(options) | {
        "model.rollout": {"frames": FRAMES, "steps": 4},
        "trainer.callbacks": [{"_target_": "tests.gpu.wan.Meter"}],
    }
    estimates = estimate(overrides | {"trainer.callbacks": []})
    folder = harness.run("wan-1.3b-lora", overrides)
    estimated = json.loads(estimates.communicate()[0])["stages"]
    print(f"{'Full size' if options.device == 'cuda' else 'Tiny'}, on {options.device}; both include the VAE:")
    for stage, work in (("train", "a training step"), ("sample", f"a rollout of {FRAMES} frames, 4 guided steps")):
        figures = json.loads((folder / stage / "meter.json").read_text())
        flops, seconds = figures["flops"] / 1e12, figures["seconds"]
        rate, peak = flops / seconds, figures["peak"] / 2**30
        print(f"{work}: {seconds:.3g} s, {flops:.4g} TFLOP, {rate:.4g} TFLOP/s, peak memory {peak:.1f} GiB")
        shares = estimated[stage]["step_flops"] / figures["flops"], estimated[stage]["device_bytes"] / figures["peak"]
        print("  `harness estimate` gives {:.3f} of those FLOPs and {:.3f} of that memory".format(*shares))


if __name__ == "__main__":
    main()
