"""Mixed footage through the recipes and the latent cache."""

import json
import os
import shutil
import stat

import numpy as np
import pytest
import torch
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from lightning.pytorch import Callback
from PIL import Image

import harness
from harness_plugins.video.recipes.recycling import fitted
from harness_plugins.video.wan.sources import Sources
from harness_plugins.video.wan.text import clean, embed
from tests.plugins.video import tiny
from tests.plugins.video.data.videos import write
from tests.support import harness_cli, read_metrics, run_ok

PIPELINE = """
output_dir: run
plugins: {video: {}, gather_buffer: {buckets: 1}}
model:
  _target_: harness_plugins.video.VideoDiffusion
  pretrained: wan
  optimizer: {lr: 0.001}
  rollout: {frames: 5, steps: 1}
data:
  _target_: harness_plugins.video.VideoData
  root: clips
  frames: 9
  height: 16
  width: 32
  random_crop: false
  buckets:
    ratios: [1:2]
    frames: [1, 5]
trainer: {accelerator: cpu, devices: 1, max_epochs: 1, log_every_n_steps: 1, num_sanity_val_steps: 0}
stages:
  encode:
    action: predict
    model: {_target_: harness_plugins.video.LatentEncoder, pretrained: wan}
    data: {_target_: harness_plugins.video.LatentCache, videos: "${data}", folder: latents}
  train: {data: "${stages.encode.data}"}
"""
FOOTAGE = [(21, 16, 32), (9, 32, 64), (12, 16, 32), (9, 32, 16), (6, 32, 16), (5, 32, 16), (1, 32, 16), (1, 16, 32)]


@pytest.fixture
def project(tmp_path, wan21):
    shutil.copytree(wan21, tmp_path / "wan")
    (tmp_path / "clips").mkdir()
    for number, shape in enumerate(FOOTAGE):
        pictures = np.random.default_rng(number).integers(256, size=(*shape, 3), dtype=np.uint8)
        if len(pictures) == 1:
            Image.fromarray(pictures[0]).save(tmp_path / f"clips/{number}.png")
        else:
            write(tmp_path / f"clips/{number}.mp4", pictures)
        (tmp_path / f"clips/{number}.txt").write_text(f"a {tiny.WORDS[4 + number % 4]} wave")
    (tmp_path / "cached.yaml").write_text(PIPELINE)
    (tmp_path / "online.yaml").write_text(PIPELINE.partition("stages:")[0] + "stages: {train: {action: fit}}")
    return tmp_path


def logged(project, name):
    return [line[name] for line in read_metrics(project / "run/train") if name in line]


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [("VideoDiffusion", ["model.block_frames=1"]), ("VideoFinetune", ["model.recycling.clean=0"])],
)
def test_two_ranks_on_the_cache_train_as_one_does_on_the_videos(project, recipe, settings):
    (project / "online.yaml").write_text((project / "online.yaml").read_text().replace("VideoDiffusion", recipe))
    (project / "cached.yaml").write_text(PIPELINE.replace("VideoDiffusion", recipe))
    settings = [*settings, "data.val_share=0.25", "--fresh"]
    output = run_ok("online.yaml", "data.batch_size=2", *settings, cwd=project)
    assert "5 x 32 x 16: 2 samples" in output
    alone = logged(project, "loss"), logged(project, "val_loss")
    assert max(logged(project, "gather_buffer/entries")) > 0
    run_ok("cached.yaml", "trainer.devices=2", "plugins.mesh.fsdp=2", *settings, cwd=project)
    assert len(alone[0]) >= 4
    assert logged(project, "loss") == pytest.approx(alone[0], rel=1e-4)
    assert logged(project, "val_loss") == pytest.approx(alone[1], rel=1e-4)


class Seen(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        with (harness.context(trainer).folder / "seen").open("a") as seen:
            for name, latents in zip(batch["name"], batch["latents"], strict=True):
                print(json.dumps([trainer.current_epoch, name, round(latents.sum().item(), 4)]), file=seen)


@pytest.mark.ranks
def test_each_epoch_draws_one_window_of_each_video_from_files_that_others_can_read(project):
    for file in (project / "clips").glob("[2-7].*"):
        file.unlink()
    settings = ["model.block_frames=1", "data.batch_size=2", "trainer.max_epochs=8", "stages.encode.data.windows=4"]
    before = os.umask(0o027)
    try:
        run_ok("cached.yaml", *settings, f"stages.train.trainer.callbacks=[{{_target_: {__name__}.Seen}}]", cwd=project)
    finally:
        os.umask(before)
    files = sorted((project / "latents").iterdir())
    assert [file.name.rsplit(".", 2)[0] for file in files] == ["0.0", "0.at12", "0.at6", "1.0"]
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o640}
    seen = list(map(json.loads, (project / "run/train/seen").read_text().splitlines()))
    assert sorted((epoch, name) for epoch, name, _ in seen) == [(epoch, name) for epoch in range(8) for name in "01"]
    assert [len({total for _, name, total in seen if name == wanted}) for wanted in "01"] == [3, 1]


@pytest.mark.ranks
def test_captions_that_were_embedded_uncleaned_serve_until_the_next_fill(project, monkeypatch):
    for file in (project / "clips").glob("[2-7].*"):
        file.unlink()
    (project / "clips/0.txt").write_text("a \u201cred\u201d wave", "utf-8")
    with monkeypatch.context() as first_release:
        first_release.setattr("ftfy.fix_text", str)
        run_ok("cached.yaml", "model.block_frames=1", cwd=project)
    output = run_ok("cached.yaml", "model.block_frames=1", "stages.train.trainer.max_epochs=2", cwd=project)
    assert "The texts of 0.mp4 may have been embedded without" in output
    assert "may have been" not in run_ok("cached.yaml", "model.block_frames=1", "--fresh", cwd=project)
    assert sorted(file.name[0] for file in (project / "latents").iterdir()) == [*"001"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.block_frames=3", "data.buckets.frames: a still fills no block"),
        ("model.block_frames=3 data.buckets.frames=[5]", "data.buckets.frames: 5 frames are 2 latent frames"),
        ("model.block_frames=1 data.buckets.ratios=[1] data.buckets.multiple=8", "24 x 24 does not divide"),
        ("model.block_frames=1 data.align_cuts=1", "data.align_cuts: a block of 1 latent frames has 4 video frames"),
        (
            "model.block_frames=1 data.frames=13 data.buckets.frames=[5] trainer.devices=2 plugins.mesh.sp=2 "
            "plugins.gather_buffer.by_position=true",
            "plugins.gather_buffer.by_position: each of the sp=2 ranks",
        ),
    ],
)
def test_the_plan_refuses_buckets_that_do_not_fit_the_model(project, settings, message):
    result = harness_cli("plan", "online.yaml", *settings.split(), cwd=project)
    assert result.status == 2, result.output
    assert message in " ".join(result.output.split())


def test_errors_are_cropped_or_mirrored_to_another_buckets_shape():
    errors = torch.randn(2, 1, 3, 8)
    expected = np.pad(errors[..., :5].numpy(), [(0, 0), (0, 1), (0, 5), (0, 0)], mode="symmetric")
    assert np.array_equal(fitted(errors, (2, 8, 5)), expected)


def test_captions_are_cleaned_as_wan_cleans_them_and_a_cut_one_is_named(wan21, caplog):
    typeset = " a cat\u2019s toy\uff0cred &amp;amp;\n\u201cblue\u201d "
    assert clean(typeset) == prompt_clean(typeset) == 'a cat\'s toy,red & "blue"'
    captions = ["red " * 511, "blue " * 512]
    embeddings = embed(*Sources(str(wan21)).load_text_encoder(torch.float32), captions, torch.device("cpu"))
    assert [len(embeddings[caption]) for caption in captions] == [512, 512]
    (message,) = [message for message in caplog.messages if "is cut" in message]
    assert "513 tokens" in message
