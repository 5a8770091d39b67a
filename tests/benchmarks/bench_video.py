"""The video model's attention, rollout, split VAE and sequence parallelism, each against the plain way to do it.

Every rank has one thread, and computes in fp32.
Memory is the peak of the tensors that a call allocates, so without weights and inputs.
A row on two ranks also gives the machine's ceiling: what two processes gain that each do half the work and never talk.
"""

import itertools
import os
import time
from collections import deque
from contextlib import ExitStack
from functools import partial

import torch
from diffusers import AutoencoderKLWan
from lightning.pytorch import LightningDataModule
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.data import DataLoader

from harness.testing import run_ranks
from harness_plugins.video import VideoDiffusion
from harness_plugins.video.rollout.sampler import Rollout, Sampler
from harness_plugins.video.wan.attention import Attention, TeacherForcing
from harness_plugins.video.wan.codec import Codec
from harness_plugins.video.wan.flow import TIMESTEPS
from harness_plugins.video.wan.rotary import Rotary, rotate
from tests.benchmarks import pacing
from tests.benchmarks.timing import Comparison, compare, in_turns, parser, report
from tests.plugins.video import tiny
from tests.support import target

BLOCK, HEADS, HEAD_DIM = 2, 4, 64
NETWORK = {"num_attention_heads": HEADS, "attention_head_dim": HEAD_DIM, "ffn_dim": 1024}
WINDOW, DENOISING_STEPS = 6, 4


def seconds(function, device):
    start = time.perf_counter()
    function()
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def report_two_ranks(label, ours, alone, independent, goal):
    result = Comparison(ours, alone)
    report(f"{label}: times as fast", result, f"{goal}", result.speedup >= goal)
    report("the machine's ceiling for it", Comparison(independent, alone))


def peak_bytes(function, device):
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def attention(device, blocks=12, side=8):
    """Both sides rotate their queries and keys. The peer's mask and turns are built ahead of the clock."""
    tokens, rotary = side * side, Rotary(HEAD_DIM, side, side, torch.device(device))
    index = torch.arange(2 * blocks * BLOCK, device=device)
    copy, block = index // BLOCK, index // (2 * BLOCK)
    sees = (copy[:, None] == copy) | ((copy % 2 == 0) & (block < block[:, None]))
    mask = torch.where(sees, 0, -torch.inf).repeat_interleave(tokens, 0).repeat_interleave(tokens, 1)
    turns = rotary.at(range(blocks * BLOCK))[block * BLOCK + index % BLOCK]
    inputs = [torch.randn(1, len(index), tokens, HEADS, HEAD_DIM, device=device, requires_grad=True) for _ in range(3)]

    def dense(query, key, value):
        flat = (x.flatten(1, 2).transpose(1, 2) for x in (rotate(query, turns), rotate(key, turns), value))
        return scaled_dot_product_attention(*flat, attn_mask=mask).transpose(1, 2).reshape(query.shape)

    upstream = torch.randn_like(inputs[0])
    upstream[:, -2 * BLOCK : -BLOCK] = 0  # nothing reads the last block's context

    def gradients(attend):
        return torch.autograd.grad(attend(*inputs), inputs, upstream)

    ours, peer = (partial(gradients, each) for each in (partial(TeacherForcing(BLOCK), 0, rotary), dense))
    torch.testing.assert_close(ours(), peer(), atol=1e-3, rtol=0)
    result = compare(ours, peer, repeats=9, device=device)
    report(f"attention, {blocks} blocks, {len(mask):,} tokens: times as fast", result, "2.5", result.speedup >= 2.5)


class BlockCausal(Attention):
    """For the peer: one copy of each block, and no work on keys that are masked."""

    def attend(self, layer, rotary, query, key, value):
        turns, size = self.turns(rotary, range(query.shape[1])), BLOCK * query.shape[2]
        q, k, v = (x.flatten(1, 2).transpose(1, 2) for x in (rotate(query, turns), rotate(key, turns), value))
        outputs = [
            scaled_dot_product_attention(q[:, :, end - size : end], k[:, :, :end], v[:, :, :end])
            for end in range(size, q.shape[2] + 1, size)
        ]
        return torch.cat(outputs, dim=2).transpose(1, 2).reshape(query.shape)


@torch.no_grad()
def rollout(device, side, blocks=32, repeats=5):
    """A frame has `side` x `side` tokens. Real blocks have thousands, so there a pass's fixed cost counts for less."""
    model = tiny.transformer(**NETWORK).to(device).eval()
    noise, text = torch.randn(1, 4, BLOCK, 2 * side, 2 * side, device=device), torch.randn(1, 8, 8, device=device)

    def cached():
        sampler = Sampler(model, Rollout(window=WINDOW, steps=DENOISING_STEPS), BLOCK, shift=1)
        return sampler.blocks(noise[:, :, :0], lambda _: noise, lambda _: text, None)

    def recomputed():
        window, causal = deque(maxlen=WINDOW), BlockCausal()
        while True:
            block = noise
            for step in range(DENOISING_STEPS):
                frames = torch.cat([*window, block], dim=2)
                timesteps = frames.new_zeros(1, frames.shape[2])
                timesteps[:, -BLOCK:] = TIMESTEPS * (1 - step / DENOISING_STEPS)
                block = block - model(frames, timesteps, text[:, None], causal)[:, :, -BLOCK:] / DENOISING_STEPS
            window.append(block)
            yield block

    def last(source, count):
        return deque(itertools.islice(source(), count), maxlen=1).pop()

    def both():
        """The two take turns block by block, so that they meet the machine in one mood."""
        steps = (partial(seconds, partial(next, source()), device) for source in (cached, recomputed))
        return map(sum, in_turns(*steps, repeats=blocks))

    # Also the warm-up. They differ by design once a block has left the window.
    torch.testing.assert_close(last(cached, WINDOW + 1), last(recomputed, WINDOW + 1), atol=1e-3, rtol=0)
    result = Comparison(*zip(*(both() for _ in range(repeats)), strict=True))
    label = f"rollout, {blocks} blocks of {BLOCK * side**2} tokens, window {WINDOW}"
    report(f"{label}: times as fast", result, "3", result.speedup >= 3)
    short, long = (peak_bytes(partial(last, cached, count), device) for count in (blocks // 2, blocks))
    figure = f"{long / short:.2f}; {long / 1e6:.2f} MB against {short / 1e6:.2f} MB"
    report(f"its peak memory, against {blocks // 2} blocks", figure, "flat", long <= 1.01 * short)


def encode_on_rank(context, device, config, size, repeats):
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    group = context.groups["vae"]
    torch.manual_seed(0)
    model = AutoencoderKLWan(**config).requires_grad_(False).eval().to(device)
    video = torch.rand(1, 3, 5, *size).to(device) * 2 - 1
    whole, split = Codec(model), Codec.shared(model, context)

    def measure(codec, pixels, ranks):
        group.barrier()
        return max(group.all_gather_object(seconds(lambda: group.rank < ranks and codec.encode(pixels), device)))

    results = []  # also the warm-up
    peaks = [peak_bytes(lambda c=codec: results.append(c.encode(video)), device) for codec in (split, whole)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)
    ways = (split, video, 2), (whole, video, 1), (whole, video.chunk(2, dim=3)[group.rank], 2)
    return in_turns(*(partial(measure, *way) for way in ways), repeats=repeats), *peaks


def vae(device, width, size, repeats=5):
    """Wan 2.1's VAE has a `width` of 96. For much smaller ones PyTorch picks another kernel."""
    plugins, arguments = {"distvae": {"size": 2}}, [device, {"base_dim": width}, size, repeats]
    ranks = run_ranks(encode_on_rank, 2, plugins=plugins, args=arguments, timeout=600, accelerator=device)
    (times, _, whole), split = ranks[0], max(peak for _, peak, _ in ranks)
    report_two_ranks(f"Wan VAE of width {width}, {size[0]} x {size[1]}, 2 ranks", *times, goal=1.5)
    figure = f"{split / whole:.2f}; {split / 1e6:.0f} MB against {whole / 1e6:.0f} MB"
    report("its peak memory a rank", figure, "0.7", split <= 0.7 * whole)


class Latents(LightningDataModule):
    """One batch in the form that a latent cache gives, again and again."""

    def __init__(self, blocks: int, side: int):
        super().__init__()
        self.frames, self.side = blocks * BLOCK, side

    def train_dataloader(self):
        shape = (1, 4, self.frames, 2 * self.side, 2 * self.side)
        batch = {
            "latents": torch.randn(shape, generator=torch.Generator().manual_seed(0)),
            "valid": torch.ones(1, self.frames, dtype=torch.bool),
            "shot": torch.zeros(1, self.frames, dtype=torch.long),
            "captions": [[""]],
            "name": ["clip"],
            "embeddings": {},
        }
        return DataLoader(range(100), collate_fn=lambda _: batch)


def paced_run(device, devices, data):
    model = target(VideoDiffusion, transformer=tiny.TRANSFORMER | NETWORK, vae=tiny.FRAME_VAE, block_frames=BLOCK)
    plugins = {"mesh": {"sp": len(devices)}, "gather_buffer": {"buckets": 10, "capacity": 16}, "video": {}}
    return pacing.run({"accelerator": device}, devices, model=model, data=data, plugins=plugins)


def training(device, blocks, side, repeats=15):
    """Whole steps of `harness run`, with recycling, the gradients' all-reduce and the optimizer.

    For the ceiling, two runs on one rank each take a step at the same time, which makes two steps.
    """
    data = target(Latents, blocks=blocks, side=side)
    with ExitStack() as runs:
        pair, first, second = (runs.enter_context(paced_run(device, each, data)) for each in ([0, 1], [0], [1]))
        pacing.step(pair), pacing.step(first + second)  # the second step is the first with the optimizer's state
        times = in_turns(
            lambda: pacing.step(pair),
            lambda: pacing.step(first),
            lambda: pacing.step(first + second) / 2,
            repeats=repeats,
        )
    report_two_ranks(f"training step, {2 * blocks * BLOCK * side**2:,} tokens, sp 2", *times, goal=1.6)


def main():
    rows = {  # in this order, since nothing can fork once CUDA has started
        "training": [partial(training, blocks=4, side=12), partial(training, blocks=6, side=16)],
        "vae": [partial(vae, width=16, size=(160, 160)), partial(vae, width=96, size=(480, 16))],
        "attention": [attention],
        "rollout": [partial(rollout, side=6), partial(rollout, side=8)],
    }
    command = parser(__doc__)
    command.add_argument("--only", choices=rows, help="measure one row")
    arguments = command.parse_args()
    torch.set_num_threads(1)
    for name in [arguments.only] if arguments.only else rows:
        if name in ("training", "vae") and arguments.device != "cpu" and torch.cuda.device_count() < 2:
            report(name, "skipped: needs two CUDA devices")
        else:
            for row in rows[name]:
                row(arguments.device)


if __name__ == "__main__":
    main()
