"""A step of `VideoFinetune` under `harness run`, against diffusers' Wan model in a plain LightningModule.

Both train the same random model on one cached clip, with one thread and fused AdamW.
"""

import logging
import time
from contextlib import ExitStack
from functools import partial

import torch
from diffusers import WanTransformer3DModel
from lightning.pytorch import LightningDataModule, LightningModule
from torch.nn.functional import mse_loss, pad
from torch.utils.data import DataLoader

from harness_plugins.video import VideoFinetune
from harness_plugins.video.wan.text import TOKENS
from tests.benchmarks import pacing
from tests.benchmarks.timing import Comparison, in_turns, parser, report
from tests.plugins.video import tiny
from tests.support import target

NETWORK = tiny.TRANSFORMER | {"attention_head_dim": 64, "ffn_dim": 1024, "text_dim": 256, "num_layers": 4}
FRAMES, SIDE, CAPTION = 5, 12, "a wave"
SHIFT, REPEATS = 5.0, 21


class Clip(LightningDataModule):
    """One batch in the form that a latent cache gives, again and again."""

    def train_dataloader(self):
        normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        batch = {
            "latents": normal(1, NETWORK["in_channels"], FRAMES, 2 * SIDE, 2 * SIDE),
            "valid": torch.ones(1, FRAMES, dtype=torch.bool),
            "shot": torch.zeros(1, FRAMES, dtype=torch.long),
            "captions": [[CAPTION]],
            "name": ["clip"],
            "embeddings": {CAPTION: normal(40, NETWORK["text_dim"]), "": normal(1, NETWORK["text_dim"])},
        }
        return DataLoader(range(1000), collate_fn=lambda _: batch)


class Plain(LightningModule):
    """Flow matching as a user of diffusers would write it."""

    def __init__(self):
        super().__init__()
        self.transformer = WanTransformer3DModel(**NETWORK)

    def training_step(self, batch):
        latents, text = batch["latents"], batch["embeddings"][CAPTION]
        noise, even = torch.randn_like(latents), torch.rand(1, device=self.device)
        level = SHIFT * even / (1 + (SHIFT - 1) * even)
        text = pad(text, (0, 0, 0, TOKENS - len(text)))[None]
        velocity = self.transformer(torch.lerp(latents, noise, level), level * 1000, text).sample
        loss = mse_loss(velocity.float(), noise - latents)
        self.log("loss", loss, batch_size=1)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-5, fused=True)


def finetune(device, precision, *, compiled):
    from tests.benchmarks import bench_finetune  # the ranks import the class by this name, not as `__main__`

    trainer = {"accelerator": device, "precision": precision}
    model = target(VideoFinetune, transformer=NETWORK, vae=tiny.FRAME_VAE)
    ours = partial(pacing.run, trainer, [0], model=model, data=target(bench_finetune.Clip))
    with ExitStack() as stack:
        jobs = [stack.enter_context(pacing.plain(trainer, Plain(), Clip()))]
        jobs.append(stack.enter_context(ours(plugins={"video": {}})))
        if compiled:
            began = time.perf_counter()
            jobs.append(stack.enter_context(ours(plugins={"video": {}, "compile": {}})))
            start_up = time.perf_counter() - began
        steps = [partial(pacing.step, job) for job in jobs]
        in_turns(*steps, repeats=3)  # the first steps make the optimizer's state, and compare the replicas
        peer, eager, *others = in_turns(*steps, repeats=REPEATS)
    result = Comparison(eager, peer).inverse()
    report(f"step of {FRAMES * SIDE**2} tokens, {precision}: times as long", result, "1.0", result.speedup <= 1)
    if compiled:
        report("  compiled by inductor", Comparison(others[0], peer).inverse())
        report("  compiled, against our eager step", Comparison(others[0], eager).inverse())
        report("  compiled, seconds to the first step", f"{start_up:.0f}")


def main():
    device = parser(__doc__).parse_args().device
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    finetune(device, "32-true", compiled=False)
    finetune(device, "bf16-mixed", compiled=True)


if __name__ == "__main__":
    main()
