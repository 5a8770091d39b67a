"""Wan's networks built on `meta`, and its base held in bf16, against loading them whole in fp32."""

import pytest
import torch

import harness
from tests.plugins.video.test_layouts import PIPELINE
from tests.plugins.video.tiny import settings
from tests.support import harness_cli, read_metrics

pytestmark = pytest.mark.ranks


class Inspecting:
    def __init__(self, dtype: str):
        self.dtype = getattr(torch, dtype)

    @harness.hookimpl
    def harness_transform_model(self, module, context):
        layer = module.transformer.blocks[0].attn1.to_q
        assert layer.weight.dtype == self.dtype
        assert layer.weight.is_meta == (context.groups["fsdp"].size > 1)
        assert not module.in_a_stage or module.text_encoder.shared.weight.is_meta == layer.weight.is_meta


def test_a_sharded_base_in_bf16_trains_as_a_whole_one_in_fp32_does_and_is_exported(tmp_path, wan21, clips):
    (tmp_path / "video.yaml").write_text(PIPELINE)
    losses = []
    for fsdp, dtype in ((1, "float32"), (2, "bfloat16")):
        overrides = settings(
            output_dir=dtype,
            model__pretrained=wan21,
            model__lora={"rank": 2, "base_dtype": dtype},
            model__optimizer__lr=0.01,
            data__root=clips,
            trainer={"devices": 2, "max_steps": 3, "precision": "bf16-mixed", "log_every_n_steps": 1},
            plugins={"mesh": {"fsdp": fsdp}, f"{__name__}.Inspecting": {"dtype": dtype}},
        )
        result = harness_cli("run", "video.yaml", *overrides, cwd=tmp_path)
        assert result.status == 0, result.output
        losses.append([row["loss"] for row in read_metrics(tmp_path / dtype / "fit") if "loss" in row])
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    overrides = ("plugins.video.merge_lora=true", f"plugins.{__name__}.Inspecting.dtype=float32")
    result = harness_cli("export", "bfloat16", "out", *overrides, cwd=tmp_path)
    assert result.status == 0, result.output
