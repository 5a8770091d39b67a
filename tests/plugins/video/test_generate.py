"""Previews of fixed prompts, and all the ways to sample from a finished run."""

import json
import re
import shutil

import av
import pytest
import torch
from PIL import Image

from harness_plugins.video.data import read_clip
from harness_plugins.video.generate.request import Request
from harness_plugins.video.rollout.film import Film
from harness_plugins.video.rollout.sampler import Rollout
from harness_plugins.video.wan.geometry import Geometry
from tests.plugins.video import tiny
from tests.support import harness_cli, read_metrics

PIPELINE = """
output_dir: run
plugins: {video: {}, ema: {decay: 0.5}, harness_plugins.video.QualityDrift: {}}
model:
  _target_: harness_plugins.video.VideoDiffusion
  pretrained: wan
  block_frames: 1
  lora: {rank: 2}
  optimizer: {lr: 0.05}
  rollout:
    frames: 9
    steps: 2
    guidance: 2
    negative_prompt: blurred
    cut_prefix: "grey "
    preview_prompts: [a red wave | a blue wave, a green wave, a grey wave]
    preview_source: red.png
data: {_target_: harness_plugins.video.VideoData, root: clips, frames: 5, height: 16, width: 32, random_crop: false}
trainer: {accelerator: cpu, devices: 1, max_steps: 2, check_val_every_n_epoch: null, val_check_interval: 2}
stages:
  encode:
    action: predict
    plugins: {ema: false}
    model: {_target_: harness_plugins.video.LatentEncoder, pretrained: wan}
    data:
      _target_: harness_plugins.video.LatentCache
      videos: ${data}
      folder: latents
      prompts: ["${model.rollout.negative_prompt}"]
  train: {data: "${stages.encode.data}"}
  sample: {action: predict, plugins: {ema: false}, weights_from: train, trainer: {limit_predict_batches: 1}}
"""
SMALL = ("data.height=16", "data.width=32")


def cli(cwd, *arguments, status=0):
    result = harness_cli(*arguments, cwd=cwd)
    assert result.status == status, result.output
    return " ".join(result.output.split())


def frames(path):
    return read_clip(path, None, 16, 32)


def difference(first, second):
    return (frames(first) - frames(second)).abs().mean()


@pytest.fixture(scope="module")
def project(tmp_path_factory, wan21, clips):
    """A finished run from the latent cache, on two replicas and with no clips held out. All its paths are relative."""
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(wan21, folder / "wan")
    shutil.copytree(clips, folder / "clips")
    Image.new("RGB", (40, 30), "red").save(folder / "red.png")
    (folder / "train.yaml").write_text(PIPELINE)
    cli(folder, "run", "train.yaml", "trainer.devices=2")
    return folder


@pytest.mark.ranks
def test_fixed_prompts_are_previewed_from_the_cache_as_by_one_process_with_its_encoders(project):
    online = ("stages.encode=false", "stages.sample=false", "stages.train.data=${data}", "data.batch_size=2")
    cli(project, "run", "train.yaml", "output_dir=online", *online)
    cached, alone = (project / run / "train/previews/step-2" for run in ("run", "online"))
    names = ["prompt-1.mp4", "prompt-2.mp4", "prompt-3.mp4", "red-png.mp4"]
    assert sorted(path.name for path in cached.glob("*.mp4")) == names
    assert max(difference(cached / name, alone / name) for name in names) < 0.01
    assert difference(cached / "prompt-2.mp4", cached / "prompt-3.mp4") > 0.02
    assert sorted(json.loads((cached / "scores.json").read_text())) == ["prompt-2", "prompt-3", "red-png"]
    logged = {name for line in read_metrics(project / "run/train") for name in line}
    assert logged & {"val_loss", "score/colour_drift"} == {"score/colour_drift"}


@pytest.mark.ranks
def test_new_rollout_settings_and_new_videos_do_not_block_sampling(project, tmp_path):
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    checkpoints = sorted(tmp_path.glob("run/train/checkpoints/*"))
    again = ("run", "train.yaml", "trainer.devices=2", "model.rollout.negative_prompt=red")
    cli(tmp_path, *again, "model.rollout.frames=5")
    assert {frames(path).shape[1] for path in tmp_path.glob("run/sample/*.mp4")} == {5}

    shutil.copy(tmp_path / "clips/clip-0.mp4", tmp_path / "clips/added.mp4")
    (tmp_path / "clips/added.txt").write_text("a wave")
    assert "Stage train is finished and keeps its weights" in cli(tmp_path, *again, "model.rollout.frames=3")
    assert frames(tmp_path / "run/sample/added.mp4").shape[1] == 3
    assert sorted(tmp_path.glob("run/train/checkpoints/*")) == checkpoints
    assert "this changed since: the data's files" in cli(tmp_path, *again, "trainer.max_steps=4", status=2)


@pytest.mark.ranks
def test_a_run_and_its_export_make_the_same_video_from_anywhere(project, tmp_path):
    prompt = r"a red ${wave} \${x} | a blue wave"
    output = cli(tmp_path, "generate", project / "run", prompt, "-o", "out/ema.mp4", "--weights", "ema")
    assert "6/6" in output
    assert ".generate-" not in output
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["ema.mp4"]
    assert frames(tmp_path / "out/ema.mp4").shape[1] == 9

    cli(tmp_path, "export", project / "run", "adapter", "--weights", "ema")
    cli(tmp_path, "generate", "adapter", prompt, "-o", "export.mp4", *SMALL)
    cli(tmp_path, "generate", project / "run", prompt, "-o", "last.mp4")
    assert difference(tmp_path / "out/ema.mp4", tmp_path / "export.mp4") < 0.001
    assert difference(tmp_path / "out/ema.mp4", tmp_path / "last.mp4") > 0.005

    other = ("-o", "other.mp4", f"model.start_from={project}/wan/transformer")
    assert "the place of the export's own weights" in cli(tmp_path, "generate", "adapter", prompt, *other, status=2)


@pytest.mark.ranks
def test_a_pretrained_pipeline_makes_a_video_from_an_image(wan22, project, tmp_path):
    short = ("data.height=32", "data.width=64", "model.rollout={frames: 5, steps: 3}")
    output = cli(
        tmp_path,
        "generate",
        wan22,
        "a wave [9 frames] | a late wave",
        "--image",
        project / "red.png",
        "-o",
        "a.mp4",
        *short,
    )
    assert "Making 5 frames of 64 x 32, 1 of them given" in output
    assert "leave out shot 2 of video" in output
    assert "3/3" in output
    with av.open(tmp_path / "a.mp4") as video:
        stream = video.streams.video[0]
        assert (stream.frames, stream.width, stream.height, stream.average_rate) == (5, 64, 32, 24)


@pytest.mark.ranks
def test_a_clip_is_continued_as_a_predict_stage_would(project, tmp_path):
    """A clip of five frames is given whole, so its first frames, which `VideoData` takes, are its last."""
    (tmp_path / "clips").mkdir()
    tiny.save_clips(tmp_path / "clips", [5])
    for file in list((tmp_path / "clips").iterdir()):
        file.rename(file.with_stem("video"))
    (tmp_path / "stage.yaml").write_text(
        PIPELINE.partition("stages:")[0].replace("pretrained: wan", f"pretrained: {project}/wan")
        + f"stages: {{generate: {{action: predict, plugins: {{ema: false}}, weights_from: {project}/run}}}}"
    )
    cli(tmp_path, "run", "stage.yaml", "model.rollout.given=5")
    cli(tmp_path, "generate", project / "run", "a red wave", "--clip", "clips/video.mp4", "-o", "a.mp4")
    assert torch.equal(frames(tmp_path / "a.mp4"), frames(tmp_path / "run/generate/video.mp4"))


@pytest.mark.ranks
def test_a_finetuned_image_model_previews_and_continues_a_clip_on_any_layout(i2v, project, tmp_path):
    sizes = {"data__frames": 9, "data__min_frames": 5, "data__height": 16, "data__width": 32, "data__num_workers": 0}
    sizes["data__buckets"] = None
    short = {"trainer__max_steps": 1, "trainer__val_check_interval": 1, "trainer__precision": "32-true"}
    rollout = {"frames": 13, "steps": 2, "given": 1, "preview_source": project / "red.png"}
    model = {"pretrained": i2v, "motion_frames": 5, "rollout": rollout}
    own = tiny.settings(**sizes, **short, model=model, data__root=project / "clips", data__val_share=0)
    cli(
        tmp_path,
        "run",
        "wan-finetune",
        "output_dir=run",
        "stages.sample=false",
        "trainer.accelerator=cpu",
        "data.buckets=null",
        *own,
    )
    assert frames(tmp_path / "run/train/previews/step-1/red-png.mp4").shape[1] == 13

    command = ("generate", "run", "a wave", "--clip", project / "clips/clip-0.mp4", "trainer.accelerator=cpu")
    assert "5 of them given" in cli(tmp_path, *command, "-o", "alone.mp4")
    cli(tmp_path, *command, "-o", "split.mp4", "trainer.devices=2", "plugins.mesh.sp=2")
    assert difference(tmp_path / "alone.mp4", tmp_path / "split.mp4") < 0.01


@pytest.mark.ranks
def test_a_portrait_keeps_its_shape_if_the_run_had_buckets_and_else_its_crop_is_named(project, tmp_path):
    Image.new("RGB", (30, 60)).save(tmp_path / "tall.png")
    start = (
        "a wave",
        "--image",
        tmp_path / "tall.png",
        "-o",
        tmp_path / "a.mp4",
        "--overwrite",
        "model.rollout.steps=1",
    )
    assert "A video of 32 x 16 crops 75% of" in cli(project, "generate", "run", *start)
    online = ("stages.encode=false", "stages.sample=false", "stages.train.data=${data}", "trainer.limit_val_batches=0")
    footage = ("data.buckets={}", "data.fps=12", "data.val_share=0.1")
    output = cli(project, "run", "train.yaml", f"output_dir={tmp_path}/run", *online, *footage)
    assert "taken at 12 fps, but rollouts play at 16" in output
    assert re.search(r"Held out of training by `val_share`: clip-\d\.mp4", output)
    assert "Making 9 frames of 16 x 32" in cli(project, "generate", tmp_path / "run", *start)


def test_a_mistyped_lora_target_is_refused_before_the_cache_is_filled(wan21, clips, tmp_path):
    own = tiny.settings(
        model__pretrained=wan21, model__lora__targets=["to_q", "k"], data__root=clips, data__min_frames=5
    )
    output = cli(tmp_path, "run", "wan-finetune", *own, status=2)
    assert "no linear layer's name ends in 'k'" in output
    assert "Stage encode" not in output


def test_a_rollout_that_is_not_finite_is_named_once(tmp_path, caplog):
    films = [Film(tmp_path, name, Rollout(frames=4), None) for name in ("sound", "diverged")]
    piece = torch.stack([torch.zeros(3, 2, 16, 16), torch.full((3, 2, 16, 16), torch.nan)])
    Film.record(films, [piece, piece], 4)
    assert re.findall(r"(\w+)\.mp4 has pixels that are no numbers", caplog.text) == ["diverged"]


def test_a_setting_is_not_taken_for_a_forgotten_prompt(tmp_path):
    assert "is a setting, and no prompt" in cli(tmp_path, "generate", "run", "-o", "a.mp4", "seed=1", status=2)


def test_a_request_takes_the_end_of_a_clip_and_the_shape_of_a_portrait(clips, tmp_path):
    geometry = Geometry(channels=4, stride=8, time_stride=4, patch=(2, 2), heads=1, text_dim=8)
    item = Request("a | b | c", clip=clips / "clip-4.mp4", height=16, width=32).item(
        geometry, Rollout(frames=9, given=5)
    )
    assert torch.equal(item["video"], frames(clips / "clip-4.mp4")[:, -5:])
    assert item["shot"].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    Image.new("RGB", (30, 52)).save(tmp_path / "tall.png")
    assert Request("", image=tmp_path / "tall.png").item(geometry, Rollout())["video"].shape == (3, 1, 832, 480)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run -o train.yaml --overwrite", "name one such as video.mp4"),
        ("run -o clips/clip-0.mp4", "exists; name another file, or add --overwrite"),
        ("clips -o a.mp4", "is no run folder, no export"),
        ("run -o a.mp4 --stage encode", "use --stage with one of train"),
        ("wan -o a.mp4 --weights ema", "choose within a run folder"),
        ("wan -o a.mp4 --image red.png", "a T2V model cannot start from given frames"),
        ("run -o a.mp4 --clip train.yaml", "name a file that a player can show"),
        ("run -o a.mp4 --clip clips/clip-0.mp4 data.clip_frames=9", "none would be made"),
        ("run -o a.mp4 data.height=20", "use 16 or 32"),
        ("run -o a.mp4 model.start_from=wan/transformer", "trained weights would replace wan/transformer"),
    ],
)
@pytest.mark.ranks
def test_a_mistake_is_named_and_leaves_nothing_behind(project, arguments, message):
    before = sorted(project.iterdir())
    source, *rest = arguments.split()
    output = cli(project, "generate", source, "a wave", *rest, status=2)
    assert message in output
    assert "the mapping" not in output
    assert sorted(project.iterdir()) == before
