"""`VideoDistillation` in whole runs of a tiny Wan model: across layouts, killed, and exported."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision
from safetensors.torch import load_file, save_file

from harness.testing import load_weights
from harness_plugins.video import LatentCache, LatentEncoder, VideoData, VideoDistillation
from tests.plugins.video import tiny
from tests.plugins.video.tiny import assert_verified, settings
from tests.support import assert_same_weights, harness_cli, read_metrics, run_ok, target

pytestmark = pytest.mark.ranks

RECIPE = "harness_plugins.video.VideoDistillation"
PIPELINE = """
output_dir: run
plugins: {mesh: {}, ema: {decay: 0.5}, video: {}}
model:
  _target_: harness_plugins.video.VideoDistillation
  block_frames: 2
  scored_frames: 13
  longest_rollout: 29
  critic_updates: 2
  activation_checkpointing: true
  max_grad_norm: 0.1
  teacher: {negative_prompt: blurred}
  optimizer: {lr: 1e-4, warmup_steps: 3}
  critic_optimizer: {lr: 1e-4, warmup_steps: 3}
  rollout: {frames: 13, steps: 2, timesteps: [1000, 400], window: 1, sinks: 1}
data: {_target_: harness_plugins.video.PromptData, source: prompts.txt, height: 32, width: 16, shot_frames: 12}
trainer: {accelerator: cpu, devices: 1, max_steps: 3, log_every_n_steps: 1, logger: false}
checkpoint: {every_n_steps: 1}
"""
LORA = {"model__lora": {"rank": 2}}
BIDIRECTIONAL = {"model__teacher__attention": "bidirectional"}
BRIEF = {"trainer__max_steps": 1, "model__critic_updates": 1, "model__longest_rollout": None, "data__height": 16}
SMALL = settings(data__height=32, data__width=16, trainer__precision="32-true")
LAYOUTS = {
    "dp 2": (2, {}),
    "sp 2, bidirectional teacher": (2, {"plugins__mesh__sp": 2, **BIDIRECTIONAL}),
    "fsdp 2, LoRA": (2, {"plugins__mesh__fsdp": 2, **LORA}),
    "dp 2 x sp 2, LoRA, own teacher, blocks that peers cannot split": (
        4,
        {"plugins__mesh__sp": 2, "model__teacher__start_from": [], "model__block_frames": 1, **LORA},
    ),
}


class Parted(VideoDistillation):
    """The student's gradient is the gap between critic and teacher, so at the real start it is mostly rounding."""

    def configure_model(self):
        super().configure_model()
        with self.same_on_all_ranks():
            for name, each in self.named_parameters():
                if ".lora_B.critic." in name:
                    torch.nn.init.normal_(each, std=0.05)

    @torch.no_grad()
    def on_train_start(self):
        super().on_train_start()
        for each in self.critic.parameters() if self.lora is None else ():
            each.mul_(0.7).add_(0.05)


class Linear(Parted):
    """With SGD, equal weights mean equal gradients. AdamW would hide a wrong factor, and magnify rounding."""

    def configure_optimizers(self):
        optimizers = [
            torch.optim.SGD(each.param_groups[0]["params"], 0.1) for each in super().configure_optimizers()[0]
        ]
        return optimizers, [torch.optim.lr_scheduler.ConstantLR(each, 1.0) for each in optimizers]

    def on_train_start(self):
        super().on_train_start()
        self.max_grad_norm = None


class Kill(Callback):
    """Kills its rank in the third step, between the critic's updates and the student's, unless that has happened."""

    def on_before_backward(self, trainer, module, loss):
        if trainer.global_step == 2 and not Path("killed").exists():
            self.passes = getattr(self, "passes", 0) + 1
            if self.passes > module.critic_updates and trainer.is_global_zero:
                Path("killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def job(tmp_path, wan21):
    """Three prompts, so that two replicas pad their last batch."""
    (tmp_path / "prompts.txt").write_text("a red wave | a blue wave\na green wave\na grey wave [20 frames] | a wave\n")
    (tmp_path / "distill.yaml").write_text(PIPELINE)
    return ["distill.yaml", *settings(model__pretrained=wan21)]


@pytest.mark.parametrize(("devices", "overrides"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_layout_agrees_with_one_process(tmp_path, job, devices, overrides):
    (tmp_path / "distill.yaml").write_text(PIPELINE.replace(RECIPE, target(Parted)["_target_"]))
    overrides = settings(trainer__devices=devices, **overrides)
    result = harness_cli("verify", *job, *overrides, "--steps", 2, "--tolerance", 1e-5, cwd=tmp_path)
    assert_verified(result, steps=2 * 3)  # Each update of the critic is compared too.


@pytest.mark.parametrize(
    "overrides",
    [{"trainer__devices": 2, "plugins__mesh__fsdp": 2, **LORA}, {"trainer__devices": 4, "plugins__mesh__sp": 2}],
    ids=["fsdp 2, LoRA", "dp 2 x sp 2"],
)
def test_in_64_bits_the_layout_agrees_from_the_real_start(tmp_path, job, overrides):
    overrides = settings(**BRIEF, **overrides, trainer__precision="64-true")
    assert_verified(harness_cli("verify", *job, *overrides, "--steps", 1, cwd=tmp_path), steps=2)


def test_in_64_bits_it_trains_and_previews_from_given_frames(tmp_path, job, clips):
    data = target(VideoData, root=clips, frames=9, min_frames=9, skip=["short"], height=16, width=16, val_share=0.4)
    changes = BRIEF | {"model__rollout__given": 9, "trainer__val_check_interval": 1}
    for precision in ("32-true", "64-true"):
        run_ok(*job, *settings(data=data, **changes, trainer__precision=precision, output_dir=precision), cwd=tmp_path)
    found, expected = (read_metrics(tmp_path / name / "fit")[0]["critic_loss"] for name in ("64-true", "32-true"))
    assert found == pytest.approx(expected, rel=1e-5)
    assert list(tmp_path.glob("64-true/fit/previews/step-1/*.mp4"))


def test_micro_batches_add_up_to_the_whole_batch(tmp_path, job):
    (tmp_path / "distill.yaml").write_text(PIPELINE.replace(RECIPE, target(Linear)["_target_"]))
    whole = BRIEF | {"data__batch_size": 3}
    run_ok(*job, *settings(**whole), cwd=tmp_path)
    (expected,) = read_metrics(tmp_path / "run/fit")
    # Without padding, one of the two ranks has a sample less than the other.
    uneven = {"trainer__devices": 2, "plugins__mesh__fsdp": 2, "data__batch_size": 2}
    uneven |= {"plugins__shard_padding": {"remainder": "uneven"}}
    for size, changes in ((2, {}), (1, uneven)):
        folder = tmp_path / f"by-{size}"
        run_ok(*job, *settings(**whole | changes, model__micro_batch_size=size, output_dir=folder), cwd=tmp_path)
        assert_same_weights(folder, tmp_path / "run", atol=1e-6)
        assert read_metrics(folder / "fit") == [pytest.approx(expected, rel=1e-5)]
    moved = load_weights(tmp_path / "run")["transformer.proj_out.weight"] - tiny.transformer().proj_out.weight
    assert moved.abs().max() > 1e-4


def test_compiled_blocks_follow_the_adapter_that_is_on(tmp_path, job):
    (tmp_path / "distill.yaml").write_text(PIPELINE.replace(RECIPE, target(Linear)["_target_"]))
    job += settings(**BRIEF | {"trainer__max_steps": 2}, **LORA)
    run_ok(*job, cwd=tmp_path)
    run_ok(*job, *settings(output_dir="compiled", plugins__compile={"backend": "eager"}), cwd=tmp_path)
    assert_same_weights(tmp_path / "compiled", tmp_path / "run", atol=1e-6)


def test_in_fp16_both_updates_are_unscaled(tmp_path, job):
    (tmp_path / "distill.yaml").write_text(PIPELINE.replace(RECIPE, target(Linear)["_target_"]))
    job += settings(**BRIEF)
    run_ok(*job, cwd=tmp_path)
    scaler = target(torch.amp.GradScaler, device="cpu", init_scale=256)
    fp16 = target(MixedPrecision, precision="16-mixed", device="cpu", scaler=scaler)
    run_ok(*job, *settings(output_dir="fp16", trainer__plugins=[fp16]), cwd=tmp_path)
    found, expected = load_weights(tmp_path / "fp16"), load_weights(tmp_path / "run")
    base = tiny.transformer().proj_out.weight
    for role, start in (("transformer", base), ("critic", 0.7 * base + 0.05)):
        name = f"{role}.proj_out.weight"
        assert 0 < (found[name] - expected[name]).norm() < 0.02 * (expected[name] - start).norm()


def test_the_latent_cache_trains_as_its_clips_do(tmp_path, job, wan21):
    """Its training clips come without the teacher's negative prompt, and with the data's own prefix at cuts."""
    video, caption = tmp_path / "clips/video/film", tmp_path / "clips/caption/film"
    video.mkdir(parents=True)
    caption.mkdir(parents=True)
    tiny.save_clips(tmp_path, [5, 8])
    for number, text in enumerate(["a red wave", "a blue wave"]):
        (tmp_path / f"clip-{number}.mp4").rename(video / f"{number}.mp4")
        (caption / f"{number}.json").write_text(json.dumps({"caption": text}))
    sizes = {"frames": 13, "height": 16, "width": 16, "val_share": 0, "random_crop": False, "num_workers": 0}
    videos = target(VideoData, root="clips", cut_prefix="grey ", **sizes)
    changes = {"model__rollout__given": 1, "model__rollout__cut_prefix": "grey "}
    job += settings(trainer__max_steps=1, model__critic_updates=1, **changes)
    run_ok(*job, *settings(data=videos), cwd=tmp_path)

    encode = {"action": "predict", "model": target(LatentEncoder, pretrained=wan21), "plugins": {"ema": False}}
    cache = target(LatentCache, videos=videos, folder="latents")
    job += settings(output_dir="cached", data=cache, stages={"encode": encode, "fit": {"action": "fit"}})
    run_ok(*job, cwd=tmp_path)
    (expected,) = read_metrics(tmp_path / "run/fit")
    assert read_metrics(tmp_path / "cached/fit") == [pytest.approx(expected, rel=1e-3)]

    result = harness_cli("plan", *job, "data.videos.cut_prefix=blue", cwd=tmp_path)
    assert result.status == 2
    assert "set `data.videos.cut_prefix` to the same" in result.output


def test_a_teacher_that_an_export_shows_to_be_unfit_is_pointed_out(tmp_path, job):
    job += settings(**BRIEF, model__start_from="base")
    (tmp_path / "base").mkdir()
    save_file(tiny.stock_transformer().state_dict(), tmp_path / "base/weights.safetensors")
    outputs = {}
    for recipe in ("VideoDiffusion", "VideoFinetune", "VideoDistillation"):
        section = {"_target_": f"harness_plugins.video.{recipe}", "start_from": []}
        (tmp_path / "base/recipe.json").write_text(json.dumps(section))
        outputs[recipe] = run_ok(*job, cwd=tmp_path)
    assert "warning: The teacher" not in outputs["VideoDiffusion"]
    assert "Set `model.teacher.attention: bidirectional`" in outputs["VideoFinetune"]
    assert "which is itself distilled" in outputs["VideoDistillation"]

    result = harness_cli("run", *job, "output_dir=next", "model.teacher.start_from=run", cwd=tmp_path)
    assert result.status == 2
    assert "run is the folder of a run or a stage; name it in `weights_from`" in result.output


def test_a_teacher_from_a_file_starts_the_critic_and_sampling_does_without_it(tmp_path, job):
    weights = {name: 0.5 * each for name, each in tiny.stock_transformer().state_dict().items()}
    save_file(weights, tmp_path / "teacher.safetensors")
    changes = {"model__teacher__start_from": "teacher.safetensors", "model__critic_optimizer__lr": 1e-9}
    assert "stock Wan models" not in run_ok(*job, *settings(**BRIEF, **changes), cwd=tmp_path)
    trained, name = load_weights(tmp_path / "run"), "blocks.0.attn1.to_q.weight"
    torch.testing.assert_close(trained[f"critic.{name}"], weights[name], atol=1e-7, rtol=0)
    torch.testing.assert_close(trained[f"transformer.{name}"], 2 * weights[name], atol=1e-4, rtol=0)

    assert harness_cli("export", "run", "out", cwd=tmp_path).status == 0
    (tmp_path / "teacher.safetensors").unlink()
    for source in ("run", "out"):
        result = harness_cli("generate", source, "a red wave", "-o", f"{source}.mp4", *SMALL, cwd=tmp_path)
        assert result.status == 0, result.output
    assert (tmp_path / "run.mp4").read_bytes() == (tmp_path / "out.mp4").read_bytes()


def test_a_run_on_prompts_previews_without_changing_its_training(tmp_path, job):
    job += settings(**BRIEF | {"trainer__max_steps": 2})
    output = run_ok(*job, cwd=tmp_path)
    assert "set `model.teacher.attention: bidirectional`" in output
    assert "across ranks is zero" not in output
    previews = {"model__rollout__preview_prompts": ["a red wave"], "trainer__val_check_interval": 1}
    run_ok(*job, *settings(**previews, output_dir="watched"), cwd=tmp_path)
    assert sorted(each.parent.name for each in tmp_path.glob("watched/fit/previews/*/*.mp4")) == ["step-1", "step-2"]
    assert_same_weights(tmp_path / "watched", tmp_path / "run")


@pytest.mark.parametrize("overrides", [LORA, {"plugins__mesh__fsdp": 2}], ids=["dp 2, LoRA", "fsdp 2"])
def test_a_killed_run_ends_on_the_same_weights(tmp_path, job, overrides):
    job += settings(trainer__devices=2, trainer__callbacks=[target(Kill)], **overrides)
    assert harness_cli("run", *job, cwd=tmp_path).status == 1
    assert (tmp_path / "killed").exists()
    run_ok(*job, cwd=tmp_path)
    run_ok(*job, "output_dir=unbroken", cwd=tmp_path)
    for pick in ("last", "ema"):
        assert_same_weights(tmp_path / "run", tmp_path / "unbroken", pick)

    last, averaged = (load_weights(tmp_path / "run", pick) for pick in ("last", "ema"))
    assert {name.partition(".")[0] for name in last} <= {"transformer", "critic"}
    lags = {name for name in last if not torch.equal(last[name], averaged[name])}
    assert lags
    assert not any("critic" in name for name in lags)
    assert any("critic" in name for name in last)


def test_an_export_is_the_student_and_samples_as_its_run_does(tmp_path, job, clips):
    data = {"_target_": "harness_plugins.video.VideoData", "root": clips, "frames": 5, "height": 32, "width": 16}
    changes = {"model__rollout__given": 1, "model__optimizer__lr": 0.05, "trainer__precision": "bf16-mixed"}
    run_ok(*job, *settings(data=data | {"val_share": 0.4}, **changes, **LORA), cwd=tmp_path)
    (stage,) = (tmp_path / "run").glob("*/checkpoints")
    assert [line["step"] for line in read_metrics(stage.parent) if "critic_loss" in line] == [0, 1, 2]
    assert min(line["val_loss"] for line in read_metrics(stage.parent) if "val_loss" in line) > 0

    assert harness_cli("export", "run", "out", cwd=tmp_path).status == 0
    trained = {name: each for name, each in load_weights(tmp_path / "run").items() if ".default." in name}
    exported = load_file(tmp_path / "out" / "pytorch_lora_weights.safetensors")
    torch.testing.assert_close(exported, {name.replace(".default", ""): each for name, each in trained.items()})
    assert all(each.any() for each in exported.values())
    assert json.loads((tmp_path / "out" / "recipe.json").read_text())["rollout"]["timesteps"] == [1000, 400]
    for source in ("run", "out"):
        result = harness_cli("generate", source, "a red wave", "-o", f"{source}.mp4", *SMALL, cwd=tmp_path)
        assert result.status == 0, result.output
    assert (tmp_path / "run.mp4").read_bytes() == (tmp_path / "out.mp4").read_bytes()


def test_the_quickstart_starts_its_critic_as_the_teachers_stage_and_writes_its_table(tmp_path):
    short = {f"stages__{name}__trainer__max_steps": 2 for name in ("vae", "train", "teacher", "distill")}
    short |= {"trainer__devices": 1, "data__eval_frames": 8, "stages__encode__data__min_clips": 8}
    short |= {"stages__distill__model__critic_optimizer__lr": 1e-9, "videos": 4}
    run_ok("quickstart-distill", *settings(output_dir="run", **short), cwd=tmp_path)
    # Continuing reads the teacher from its stage again, and a length for the videos is no change to the training.
    short |= {"stages__distill__trainer__max_steps": 3, "stages__distill__model__rollout__frames": 8}
    run_ok("quickstart-distill", *settings(output_dir="run", **short), cwd=tmp_path)
    run = tmp_path / "run"
    distilled, teacher, base = (load_weights(run / name) for name in ("distill", "teacher", "train"))
    name = "blocks.0.attn1.to_q.weight"
    torch.testing.assert_close(distilled[f"critic.{name}"], teacher[f"transformer.{name}"], atol=1e-7, rtol=0)
    assert not torch.allclose(distilled[f"critic.{name}"], base[f"transformer.{name}"], atol=1e-5)
    rows = [line.split(" | ")[0] for line in (run / "few-steps.md").read_text().splitlines()[2:]]
    assert rows == ["| base, 1 step", "| base, 4 steps", "| base, 16 steps", "| student, 1 step"]
    assert (run / "few-steps.png").exists()


SHORT_CLIPS = target(VideoData, root=".", frames=13, min_frames=5, height=32, width=16)
REFUSED = {
    "model.rollout.guidance": {"model__rollout__guidance": 5},
    "model.rollout.timesteps": {"model__rollout__steps": 3},
    "model.scored_frames": {"model__scored_frames": 17},
    "model.longest_rollout": {"model__longest_rollout": 5},
    "model.teacher.start_from": {"model__teacher__start_from": "nowhere.pt"},
    "trainer.accumulate_grad_batches": {"trainer__accumulate_grad_batches": 2},
    "trainer.gradient_clip_val": {"trainer__gradient_clip_val": 1},
    "model.rollout.given": {"model__rollout__given": 9, "data": SHORT_CLIPS},
    "add `teacher:`": {"weights_from": {"transformer": "other.safetensors"}},
}


@pytest.mark.parametrize(("blamed", "overrides"), REFUSED.items(), ids=REFUSED)
def test_what_would_train_another_model_is_refused(tmp_path, job, blamed, overrides):
    result = harness_cli("run", *job, *settings(**overrides), cwd=tmp_path)
    assert result.status == 2
    assert f"{blamed}{':' * ('.' in blamed)} " in " ".join(result.output.split())


def test_wan_distill_goes_from_a_causal_run_to_a_whole_model_and_to_videos(tmp_path, job, wan22, clips):
    small = {"model__pretrained": wan22, "model__block_frames": 2, "data__height": 32, "data__width": 32}
    small |= {"trainer__accelerator": "cpu", "trainer__max_steps": 1, "model__rollout__frames": 13}
    small |= {"trainer__devices": 1, "plugins__mesh": {"sp": 1, "fsdp": 1}}
    causal = {"data__root": clips, "data__frames": 13, "data__min_frames": 5, "data__fps": 16, "data__num_workers": 0}
    run_ok("wan-5b", *settings(**small, **causal, plugins__gather_buffer=False, stages__sample=False), cwd=tmp_path)
    small |= {"trainer__devices": 2, "plugins__mesh": {"fsdp": 2}, "model__scored_frames": 13, "data__shot_frames": 8}
    run_ok("wan-distill", *settings(**small, model__lora={"rank": 2}, model__optimizer__lr=0.01), cwd=tmp_path)
    assert len(list(tmp_path.glob("runs/wan-distill/sample/*.mp4"))) == 2

    assert harness_cli("export", "runs/wan-distill", "out", "--weights", "ema", cwd=tmp_path).status == 0
    layer, exported = "blocks.0.attn1.to_q", load_file(tmp_path / "out" / "diffusion_pytorch_model.safetensors")
    base = load_weights(tmp_path / "runs/wan-5b", "ema")[f"transformer.{layer}.weight"]
    trained = load_weights(tmp_path / "runs/wan-distill", "ema")
    down, up = (trained[f"transformer.{layer}.lora_{each}.default.weight"] for each in "AB")
    assert up.any()
    torch.testing.assert_close(exported[f"{layer}.weight"], base + 128 / 2 * up @ down)
