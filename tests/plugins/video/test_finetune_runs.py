"""`VideoFinetune` on several ranks, and in the shipped pipeline."""

import os
import stat

import pytest
import torch
from safetensors.torch import load_file

from harness.testing import load_weights, run_ranks
from harness_plugins.video.data import read_clip
from harness_plugins.video.wan.bidirectional import BidirectionalWanTransformer
from tests.graphs import counted
from tests.plugins.video import tiny
from tests.plugins.video.test_compiled import compiled
from tests.plugins.video.tiny import assert_verified, settings
from tests.support import assert_same_weights, harness_cli, read_metrics

pytestmark = pytest.mark.ranks

PIPELINE = """
output_dir: run
plugins: {mesh: {}, video: {}}
model:
  _target_: harness_plugins.video.VideoFinetune
  activation_checkpointing: true
  optimizer: {lr: 0.01}
data: {_target_: harness_plugins.video.VideoData, frames: 9, min_frames: 5, height: 16, width: 16, batch_size: 1}
trainer: {accelerator: cpu, logger: false, log_every_n_steps: 1}
"""
SHORT = {
    "output_dir": "run",
    "trainer": {
        "accelerator": "cpu",
        "max_steps": 3,
        "log_every_n_steps": 1,
        "val_check_interval": 3,
        "precision": "32-true",
    },
    "data": {"frames": 9, "min_frames": 5, "height": 16, "width": 16, "num_workers": 0, "random_crop": False},
    "model": {
        "motion_frames": 5,
        "motion_share": 0.5,
        "lora": {"rank": 2},
        "optimizer": {"lr": 0.02, "warmup_steps": 0},
    },
    "data__buckets": {"ratios": [], "frames": [1, 5]},
    "model__rollout": {"frames": 12, "clip_frames": 9, "given": 1, "steps": 2},
    "plugins__gather_buffer": {"buckets": 1, "capacity": 4},
}


def succeed(cwd, *arguments, **overrides):
    (cwd / "video.yaml").write_text(PIPELINE)
    result = harness_cli(*arguments, *settings(**overrides), cwd=cwd)
    assert result.status == 0, result.output
    return result


def logged(stage, name):
    return [row[name] for row in read_metrics(stage) if name in row]


def split_and_compiled(context):
    """Fifteen tokens and then a single one, on two ranks."""
    peers, results = context.groups["sp"], []
    with counted() as graphs:
        stock, ours = tiny.stock_transformer(), compiled(BidirectionalWanTransformer.adopt(tiny.stock_transformer()))
        ours.gradient_checkpointing = True
        for size in ((5, 2, 6), (1, 2, 2)):
            inputs = torch.randn(2, 4, *size), torch.tensor([100.0, 900.0]), torch.randn(2, 3, 8)
            outputs = stock(*inputs).sample, ours(*inputs, peers=peers)
            for output in outputs:
                output.square().mean().backward()
            results.append([each.detach() for each in outputs])
        for each in ours.parameters():
            peers.all_reduce(each.grad)
        results.append([[each.grad for each in stock.parameters()], [each.grad / 2 for each in ours.parameters()]])
        return len(graphs), results


@pytest.mark.compat
def test_peers_split_any_number_of_tokens_in_one_graph_for_each_shape():
    for graphs, results in run_ranks(split_and_compiled, 2, plugins={"mesh": {"sp": 2}}):
        assert graphs == 2
        for expected, found in results:
            torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("model", "devices", "overrides"),
    [
        ("a14b_i2v", 4, {"plugins__mesh": {"sp": 2, "fsdp": 2}, "model__rollout__given": 1}),
        ("wan22", 2, {"plugins__mesh__sp": 2, "model__image_share": 0.6, "data__height": 32, "data__width": 32}),
    ],
)
def test_the_layout_agrees_with_one_process(request, tmp_path, clips, model, devices, overrides):
    result = succeed(
        tmp_path,
        *("verify", "video.yaml", "--steps", 4, "--tolerance", 1e-5),
        model={"pretrained": request.getfixturevalue(model), "motion_frames": 5, "optimizer": {"lr": 1e-4}},
        data__root=clips,
        trainer__devices=devices,
        plugins__gather_buffer={"buckets": 1, "capacity": 8},
        **overrides,
    )
    assert_verified(result, steps=4)


def test_the_pipeline_trains_i2v_from_its_cache_as_from_pixels_and_chains_clips(tmp_path, i2v, clips):
    arguments = ("run", "wan-finetune", *settings(**SHORT, model__pretrained=i2v, data__root=clips))
    succeed(tmp_path, *arguments)
    (preview,), (sample,) = tmp_path.glob("run/train/previews/step-3/*.mp4"), tmp_path.glob("run/sample/*.mp4")
    assert read_clip(preview, None, 16, 16).shape[1] == read_clip(sample, None, 16, 16).shape[1] == 12
    online = {"stages": {"encode": False, "sample": False, "train": {"data": "${data}"}}, "model__rollout__previews": 0}
    succeed(tmp_path, *arguments, **online, output_dir="online")
    for name in ("loss", "val_loss"):
        assert logged(tmp_path / "run/train", name) == pytest.approx(logged(tmp_path / "online/train", name), rel=1e-5)

    usual = os.umask(0o027)
    try:
        succeed(
            tmp_path, "export", "run", "out", "--weights", "ema", plugins__video={"names": "wan", "dtype": "bfloat16"}
        )
    finally:
        os.umask(usual)
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "out").iterdir()} == {0o640}
    average = load_weights(tmp_path / "run/train", "ema")["transformer.blocks.0.attn1.to_q.lora_B.default.weight"]
    exported = load_file(tmp_path / "out/lora.safetensors")["diffusion_model.blocks.0.self_attn.q.lora_up.weight"]
    assert torch.equal(exported, average.bfloat16())


def test_sharded_experts_get_adapters_after_a_stage_without_and_continue_exactly(tmp_path, a14b, clips):
    shared = settings(model__pretrained=a14b, data__root=clips, trainer__devices=2, plugins__mesh__fsdp=2)

    def run(folder, steps):
        adapters = {
            "action": "fit",
            "weights_from": "whole",
            "model": {"lora": {"rank": 2}},
            "trainer": {"max_steps": steps},
        }
        stages = {"whole": {"action": "fit", "trainer": {"max_steps": 3}}, "adapters": adapters}
        succeed(tmp_path, "run", "video.yaml", *shared, stages=stages, output_dir=folder)

    run("unbroken", 5)
    run("run", 1)  # By then only one expert has an optimizer state.
    run("run", 5)
    assert_same_weights(tmp_path / "run/adapters", tmp_path / "unbroken/adapters")
    whole, adapted = (load_weights(tmp_path / "run" / stage) for stage in ("whole", "adapters"))
    base = {name.replace(".base_layer", ""): each for name, each in adapted.items() if "lora_" not in name}
    torch.testing.assert_close(base, whole, atol=0, rtol=0)
    assert all(each.any() for name, each in adapted.items() if "lora_B" in name)

    # The merged export, mapped into the shards, has the loss of the run that it came from.
    succeed(tmp_path, "export", "run", "out", plugins__video__merge_lora=True)
    shared += settings(trainer__limit_test_batches=1)
    succeed(tmp_path, "run", "video.yaml", *shared, stages={"test": {}}, model__start_from="out", output_dir="exported")
    stages = {"test": {"weights_from": "run/adapters"}}
    succeed(tmp_path, "run", "video.yaml", *shared, stages=stages, model__lora__rank=2, output_dir="trained")
    (loss,) = logged(tmp_path / "exported/test", "test_loss")
    assert [loss] == pytest.approx(logged(tmp_path / "trained/test", "test_loss"), rel=1e-5)
