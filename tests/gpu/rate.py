"""Time a step of `wan-finetune` on cached latents, eager and compiled, against the device's rate of matrix products.

On a GPU the architecture and the clips have their full size. The weights are random, and the FLOPs are those that
ran, recomputation included.
"""

import json
import time

import torch

import harness
from tests.gpu import wan


def matrix_rate(device):
    """FLOPs a second in large bfloat16 products, kept up for long enough that the clock has settled."""
    size, repeats = (8192, 1000) if device == "cuda" else (256, 10)
    left, right = torch.randn(2, size, size, device=device, dtype=torch.bfloat16)
    for _ in ("warm-up", "timed"):
        started = time.perf_counter()
        for _ in range(repeats):
            product = left @ right
        product[0, 0].item()
    return 2 * size**3 * repeats / (time.perf_counter() - started)


def main():
    options = wan.parse_arguments(__doc__)
    meter = {"_target_": "tests.gpu.wan.Meter"}
    overrides = wan.small_run(options) | {
        "data.buckets": None,
        "stages.encode.data.folder": str(options.scratch / "latents"),
        "stages.encode.model.vae": "${model.vae}",
        "stages.sample": False,
        "stages.train.trainer.callbacks": [meter],
        "stages.compiled": {
            "action": "fit",
            "data": "${stages.encode.data}",
            "plugins": {"compile": {}},
            "trainer": {"callbacks": [meter | {"count": False}]},
        },
    }
    folder = harness.run("wan-finetune", overrides)
    eager, compiled = (json.loads((folder / stage / "meter.json").read_text()) for stage in ("train", "compiled"))
    ceiling = matrix_rate(options.device)
    print(f"bfloat16 products: {ceiling / 1e12:.4g} TFLOP/s. A step: {eager['flops'] / 1e12:.4g} TFLOP")
    for name, figures in (("eager", eager), ("compiled", compiled)):
        share = eager["flops"] / figures["seconds"] / ceiling
        print(f"{name}: {figures['seconds']:.3g} s, {share:.1%} of that rate, peak {figures['peak'] / 2**30:.1f} GiB")
    print(f"`compile` gains {eager['seconds'] / compiled['seconds'] - 1:.1%}. The targets are 45% and 15%.")


if __name__ == "__main__":
    main()
