"""Fused attention, bf16 and the exchanges between ranks. Each runs on the CPU too, and on GPUs where there are any."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.testing import run_ranks
from harness_plugins.video import VideoData, VideoDiffusion
from harness_plugins.video.data import read_clip
from harness_plugins.video.wan.attention import TeacherForcing
from harness_plugins.video.wan.rotary import Rotary
from tests.plugins.video.tiny import assert_verified
from tests.support import harness_cli, pipeline, read_metrics, run_ok, target

pytestmark = [
    pytest.mark.ranks,
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]),
]


def fused_and_plain(context, device):
    inputs = torch.randn(4, 2, 12, 16, 2, 128, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    results = []
    fused = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]  # torch chooses
    for backend, dtype in ((fused, torch.bfloat16), (SDPBackend.MATH, torch.float32)):
        *heads, upstream = (each.to(dtype).requires_grad_() for each in inputs)
        with sdpa_kernel(backend):
            output = TeacherForcing(2)(0, Rotary(128, 4, 4, inputs.device), *heads)
            results.append(
                [each.detach().float().cpu() for each in (output, *torch.autograd.grad(output, heads, upstream))]
            )
    return results


def test_attention_runs_on_a_fused_kernel_alone(device):
    # In a rank of its own, since other tests fork this process.
    ((fused, plain),) = run_ranks(fused_and_plain, 1, args=[device], accelerator=device)
    torch.testing.assert_close(fused, plain, atol=0.03, rtol=0.03)


def test_bf16_training_follows_fp32(tmp_path, wan21, clips, device):
    model = target(VideoDiffusion, pretrained=str(wan21), block_frames=2, optimizer={"lr": 1e-3})
    data = target(VideoData, root=str(clips), frames=13, min_frames=5, height=16, width=16, batch_size=2)
    plugins = {"gather_buffer": {"buckets": 2, "capacity": 8}, "video": {}}
    losses = []
    for precision in ("bf16-mixed", "32-true"):
        trainer = {"accelerator": device, "precision": precision, "max_steps": 3, "gradient_clip_val": 1.0}
        run_ok(pipeline(tmp_path / precision, 1, model=model, data=data, plugins=plugins, trainer=trainer))
        metrics = read_metrics(tmp_path / precision / "run/fit")
        assert metrics[-1]["gather_buffer/entries"] > 0
        losses.append([line["loss"] for line in metrics])
    assert losses[0] == pytest.approx(losses[1], rel=0.03)
    assert losses[0] != losses[1]


@pytest.mark.compat
def test_two_ranks_share_the_sequence_and_the_vae_in_training_and_in_a_rollout(tmp_path, wan21, clips, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    model = target(
        VideoDiffusion, pretrained=str(wan21), block_frames=2, rollout={"frames": 21, "steps": 1, "window": 1}
    )
    data = target(VideoData, root=str(clips), frames=13, min_frames=5, height=32, width=16)
    trainer, plugins = (
        {"accelerator": device, "limit_predict_batches": 1},
        {"mesh": {"sp": 2}, "distvae": {}, "video": {}},
    )
    path = pipeline(tmp_path, 2, model=model, data=data, plugins=plugins, trainer=trainer)
    assert_verified(harness_cli("verify", path, "--steps", 1), steps=1)

    rollout = "stages={predict: {}}"
    run_ok(path, rollout, f"output_dir={tmp_path / 'split'}")
    run_ok(path, rollout, f"output_dir={tmp_path / 'alone'}", "trainer.devices=1", "plugins.mesh.sp=1")
    (split,), (alone,) = ((tmp_path / name).glob("predict/*.mp4") for name in ("split", "alone"))
    assert (read_clip(split, None, 32, 16) - read_clip(alone, None, 32, 16)).abs().mean() < 0.02
