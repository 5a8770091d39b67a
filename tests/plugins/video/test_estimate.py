"""`harness estimate` on the Wan pipelines, from their configs alone."""

import pytest

from tests.cli.measured import estimated
from tests.plugins.video.full_size import save_configs
from tests.plugins.video.tiny import settings

pytestmark = pytest.mark.ranks


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("name", "nodes", "billions"), [("wan-1.3b-lora", 1, 1.4), ("wan-5b", 4, 5.0)])
def test_every_stage_fits_80_gb(tmp_path, name, nodes, billions):
    overrides = (f"model.pretrained={save_configs(tmp_path, name)}", f"trainer.num_nodes={nodes}")
    stages = estimated(name, *overrides, "--gpu-memory", "80GB")
    assert {(stage["fits"], stage["problem"]) for stage in stages.values()} == {(True, None)}
    assert stages["train"]["parameters"] > billions * 0.99e9
    assert stages["train"]["by_kind"]["step_flops"]["attention"] > 1e14


@pytest.mark.timeout(600)
def test_distillation_fits_8_gpus_of_80_gb_before_there_is_a_causal_run_or_a_prompt(tmp_path):
    stages = estimated("wan-distill", f"model.pretrained={save_configs(tmp_path, 'wan-5b')}", "--gpu-memory", "80GB")
    assert {(stage["fits"], stage["problem"]) for stage in stages.values()} == {(True, None)}
    assert stages["distill"]["by_kind"]["step_flops"]["attention"] > 1e16


def test_fine_tuning_counts_both_experts_and_every_step_of_every_clip(a14b_i2v, i2v):
    def stage(name, model, **rollout):
        sizes = {"height": 16, "width": 16, "frames": 5, "min_frames": 5, "buckets": None}
        rollout = {"given": 1, "frames": 5, "clip_frames": 5, "steps": 2} | rollout
        overrides = settings(model__pretrained=model, data=sizes, model__rollout=rollout)
        return estimated("wan-finetune", *overrides, "--stage", name)[name]["by_kind"]

    adapters = 2 * 2 * 32 * (8 * (48 + 48) + 2 * (48 + 32))  # experts x blocks x rank x the layers' two sides
    assert stage("train", a14b_i2v)["device_bytes"]["optimizer"] == pytest.approx(8 * adapters, rel=0.01)
    one, long = (stage("sample", i2v, **each)["step_flops"] for each in ({}, {"frames": 13, "steps": 4}))
    # Three clips in place of one, with twice the steps each. The image is encoded only once.
    assert 2.5 < long["convolutions"] / one["convolutions"] < 3.1
    assert 5 < long["matrix products"] / one["matrix products"] <= 6
