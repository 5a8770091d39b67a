"""Distillation in the precisions of a GPU, alone and on shards. `--rehearse` uses the CPU."""

import pytest

from harness_plugins.video import PromptData
from tests.gpu.test_one_gpu import on
from tests.plugins.video import tiny
from tests.plugins.video.test_distill_runs import Linear
from tests.support import pipeline, read_metrics, run_ok, target

pytestmark = [pytest.mark.ranks, pytest.mark.gpu]


def test_distillation_in_16_bits_follows_fp32(tmp_path, device):
    wan, prompts = tiny.save_wan(tmp_path / "wan", "2.1"), tmp_path / "prompts.txt"
    prompts.write_text("a red wave | a blue wave\na green wave\n")
    lengths = {"block_frames": 2, "scored_frames": 13, "longest_rollout": 21, "critic_updates": 1}
    rollout = {"frames": 13, "steps": 2, "window": 1, "preview_prompts": ["a grey wave"]}

    def losses(precision, ranks, mesh, base_dtype="float32"):
        folder, lora = tmp_path / precision, {"rank": 2, "base_dtype": base_dtype}
        model = target(
            Linear, pretrained=str(wan), **lengths, lora=lora, rollout=rollout, activation_checkpointing=True
        )
        data = target(PromptData, source=str(prompts), height=16, width=16, shot_frames=8, batch_size=2 // ranks)
        trainer = on(device, ranks) | {"precision": precision, "max_steps": 2, "check_val_every_n_epoch": 2}
        run_ok(pipeline(folder, model=model, data=data, plugins={"mesh": mesh, "video": {}}, trainer=trainer))
        assert (folder / "run/fit/previews/step-2/prompt-1.mp4").exists()
        lines = [line for line in read_metrics(folder / "run/fit") if "loss" in line]
        return [line[name] for line in lines for name in ("loss", "critic_loss")]

    expected = losses("32-true", 1, {})
    assert len(expected) == 4
    for found in (
        losses("16-mixed", 1, {}),
        losses("bf16-mixed", 2, {"fsdp": 2, "param_dtype": "bfloat16"}, "bfloat16"),
    ):
        assert found == pytest.approx(expected, rel=0.05)
        assert found != expected
