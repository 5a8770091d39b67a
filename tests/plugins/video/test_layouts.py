"""`harness verify` on a tiny Wan model, with recycling in warm-up, padded frames and a padded last batch."""

import pytest

from tests.plugins.video.tiny import assert_verified, settings
from tests.support import harness_cli

pytestmark = pytest.mark.ranks

PIPELINE = """
plugins:
  mesh: {}
  gather_buffer: {buckets: 2, capacity: 8}
  video: {}
model:
  _target_: harness_plugins.video.VideoDiffusion
  block_frames: 1
  activation_checkpointing: true
  image_share: 0.5
  caption_dropout: 0.3
  recycling: {noise: 0.5, store_clean: 0.5}
  optimizer: {lr: 1e-4}
data: {_target_: harness_plugins.video.VideoData, frames: 13, min_frames: 5, height: 32, width: 16, batch_size: 1}
trainer: {accelerator: cpu, gradient_clip_val: 0.5}
"""
BY_POSITION = {"plugins__gather_buffer__by_position": True}
LAYOUTS = {
    "dp 2": (2, {"trainer__accumulate_grad_batches": 2}),
    "sp 2, split VAE": (2, {"plugins__mesh__sp": 2, "plugins__distvae": {}}),
    "sp 4": (4, {"plugins__mesh__sp": 4, **BY_POSITION}),
    "dp 2 x sp 2, VAE split across replicas": (
        4,
        {"plugins__mesh__sp": 2, "plugins__distvae": {"ranks": [[0, 2], [1, 3]]}, **BY_POSITION},
    ),
    "fsdp 2, LoRA, sharded text encoder": (
        2,
        {"plugins__mesh": {"fsdp": 2, "wrap": ["WanTransformerBlock", "UMT5Block"]}, "model__lora": {"rank": 2}},
    ),
    "hybrid 2 x 2": (4, {"plugins__mesh": {"sp": 2, "fsdp": 2}, "plugins__gather_buffer__share": "node"}),
}


@pytest.mark.parametrize(("devices", "overrides"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_layout_agrees_with_one_process(tmp_path, wan21, clips, devices, overrides):
    (tmp_path / "video.yaml").write_text(PIPELINE)
    two_addends = "model__lora" in overrides
    overrides = settings(model__pretrained=wan21, data__root=clips, trainer__devices=devices, **overrides)
    result = harness_cli("verify", "video.yaml", *overrides, "--steps", 3, "--tolerance", 1e-5, cwd=tmp_path)
    assert_verified(result, steps=3, two_addends=two_addends)
