import shutil
import signal

import pytest

from harness_plugins.video import VideoDiffusion
from tests.plugins.video import tiny
from tests.support import harness_cli, read_metrics, run_ok

pytestmark = pytest.mark.ranks

PIPELINE = """
output_dir: run
plugins: {video: {}, gather_buffer: {buckets: 1}}
model: {_target_: harness_plugins.video.VideoDiffusion, pretrained: wan, block_frames: 1, caption_dropout: 0.5}
data:
  _target_: harness_plugins.video.VideoData
  root: clips
  frames: 9
  min_frames: 5
  height: 16
  width: 16
  batch_size: 2
  random_crop: false
trainer: {accelerator: cpu, devices: 1, max_steps: 3, log_every_n_steps: 1}
stages:
  encode:
    action: predict
    model: {_target_: harness_plugins.video.LatentEncoder, pretrained: wan}
    data: {_target_: harness_plugins.video.LatentCache, videos: "${data}", folder: latents}
  train: {data: "${stages.encode.data}"}
"""


class WithoutEncoders(VideoDiffusion):
    def on_train_start(self):
        assert [name for name, _ in self.named_children()] == ["transformer"]


@pytest.fixture
def run(tmp_path, wan21, clips):
    shutil.copytree(wan21, tmp_path / "wan")
    shutil.copytree(clips, tmp_path / "clips")
    (tmp_path / "cached.yaml").write_text(PIPELINE)
    (tmp_path / "online.yaml").write_text(PIPELINE.partition("stages:")[0] + "stages: {train: {action: fit}}")

    def run(*overrides, status=0):
        result = harness_cli("run", "cached.yaml", "--fresh", *overrides, cwd=tmp_path)
        assert result.status == status, result.output
        return " ".join(result.output.split())

    return run


def files(tmp_path):
    return {(path.name, path.stat().st_ino) for path in (tmp_path / "latents").iterdir()}


def losses(tmp_path):
    return [line["loss"] for line in read_metrics(tmp_path / "run" / "train") if "loss" in line]


def test_training_from_the_cache_loads_no_encoder_and_gives_the_online_losses_and_weights(run, tmp_path):
    def final_loss():
        (line,) = read_metrics(tmp_path / "run" / "test")
        return line["test_loss"]

    # The test stage has its encoders again. The learning rate is high enough for its loss to depend on the training.
    common = ("trainer.devices=2", "stages.test={weights_from: train}", "model.optimizer.lr=0.001")
    run_ok("online.yaml", *common, cwd=tmp_path)
    online, online_final = losses(tmp_path), final_loss()
    model = f"{{_target_: {__name__}.WithoutEncoders, pretrained: wan, block_frames: 1, caption_dropout: 0.5}}"
    run(f"model={model}", *common)
    assert len(online) == 3
    assert losses(tmp_path) == pytest.approx(online, abs=1e-5)
    assert final_loss() == pytest.approx(online_final, abs=1e-5)


@pytest.mark.usefixtures("run")
def test_a_continued_run_logs_the_losses_of_an_unbroken_one(tmp_path):
    def train(steps, *options):
        overrides = ("model.lora.rank=2", "model.optimizer.lr=0.01", f"trainer.max_steps={steps}")
        result = harness_cli("run", "online.yaml", *overrides, *options, cwd=tmp_path)
        assert result.status == 0, result.output
        return losses(tmp_path)

    train(2)
    assert train(4, "model.activation_checkpointing=true", "model.rollout.steps=2") == train(4, "--fresh")


def test_only_what_is_missing_or_changed_is_encoded(run, tmp_path):
    def encoded(*overrides):
        before = files(tmp_path)
        run("stages.train=false", *overrides)
        return sorted(name.partition(".")[0] for name, _ in files(tmp_path) - before)

    (tmp_path / "latents").mkdir()
    everything = [f"clip-{number}" for number in range(5)]
    assert encoded() == everything
    assert encoded() == []

    next((tmp_path / "latents").glob("clip-4.*")).unlink()
    tiny.save_clips(tmp_path / "clips", [12])
    (tmp_path / "clips" / "clip-2.txt").write_text("a blurred wave")
    assert "3 of 5 clips are not in" in run("stages.encode.trainer.limit_predict_batches=0", status=2)
    assert encoded() == ["clip-0", "clip-2", "clip-4"]

    assert encoded("data.width=32") == everything
    for file in (*(tmp_path / "clips").iterdir(), *(tmp_path / "wan" / "vae").iterdir()):
        file.write_bytes(file.read_bytes())  # as a copy does
    assert encoded() == []
    vae = tiny.wan_vae("2.1")
    next(vae.parameters()).data += 1
    vae.save_pretrained(tmp_path / "wan" / "vae")
    assert encoded() == everything


@pytest.mark.usefixtures("run")
def test_a_killed_fill_goes_on_and_a_changed_file_is_noticed(tmp_path):
    def run(*overrides):
        return harness_cli("run", "cached.yaml", *overrides, cwd=tmp_path)

    killer = "stages.encode.trainer.callbacks=[{_target_: tests.models.Interrupt, step: 0, hook: on_predict_batch_end}]"
    assert run(killer).status == -signal.SIGKILL
    before = files(tmp_path)
    assert len(before) == 2
    assert run(killer).status == 0
    assert len(files(tmp_path) - before) == 3

    before = files(tmp_path)
    (tmp_path / "clips" / "clip-2.txt").write_text("a blurred wave")
    assert "the data's files" in run(killer).output
    assert run(killer, "stages.train=false").status == 0
    assert [name.partition(".")[0] for name, _ in files(tmp_path) - before] == ["clip-2"]
