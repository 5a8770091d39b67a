"""`VideoFinetune` against stock diffusers: a plain training loop, and the pipelines' own sampling."""

import json
import shutil
from functools import partial

import pytest
import torch
from diffusers import WanImageToVideoPipeline, WanPipeline
from lightning.pytorch import Callback
from peft import LoraConfig
from PIL import Image
from torch.utils.data import DataLoader

import harness
from harness_plugins.video import VideoDiffusion, VideoFinetune
from harness_plugins.video.data import collate
from harness_plugins.video.recipes.chance import Chance
from harness_plugins.video.recipes.recycling import Recycling
from harness_plugins.video.rollout.chained import ClipRollout
from harness_plugins.video.wan.adapters import LoRA
from harness_plugins.video.wan.flow import Flow

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
HEIGHT, WIDTH = 32, 64
PIXELS = 5e-5
"""Guidance and the decoder enlarge the rounding of a pass to about 1e-5."""
CAPTIONS = ["a red wave", "a blue blurred wave"]


def loader(frames, lengths=None):
    """Two clips whose pixels are whole bytes, as those of a file are."""
    pixels = torch.randint(256, (2, 3, frames, HEIGHT, WIDTH), generator=torch.Generator().manual_seed(0))
    items = [
        {
            "video": video / 127.5 - 1,
            "valid": torch.arange(frames) < length,
            "shot": torch.zeros(max(frames, 1), dtype=torch.int64),
            "captions": [caption],
            "name": caption,
        }
        for video, caption, length in zip(pixels, CAPTIONS, lengths or (frames, frames), strict=True)
    ]
    return DataLoader(items, 2, collate_fn=collate)


def picture(frame):
    return Image.fromarray(frame.add(1).mul(127.5).round().byte().permute(1, 2, 0).numpy())


def stock_pipeline(folder, from_image):
    pipeline = (WanImageToVideoPipeline if from_image else WanPipeline).from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


class Steps(Callback):
    """Records each step's loss, gradients and transformer call, and leaves the weights as they are."""

    def __init__(self):
        self.calls, self.losses, self.gradients = [], [], []

    def on_fit_start(self, trainer, module):
        for part in module.trained:
            module.get_submodule(part).register_forward_hook(partial(self.record, part))

    def record(self, part, transformer, arguments, velocity):
        self.calls.append((part, *arguments[:2], velocity.detach()))

    def on_before_backward(self, trainer, module, loss):
        self.losses.append(loss.item())

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradients.append({name: each.grad for name, each in module.named_parameters() if each.grad is not None})
        optimizer.zero_grad()


def train(module, data, steps, **plugins):
    record = Steps()
    pipeline = {"seed": 3, "plugins": plugins}
    trainer = harness.Trainer(
        max_steps=steps, callbacks=[record], enable_checkpointing=False, pipeline=pipeline, **QUIET
    )
    trainer.fit(module, data)
    return record, harness.context(trainer)


def noise_of(context, step, shape):
    generator = partial(context.generator, "train", step)
    return Chance.draw(generator, torch.arange(2), range(1), torch.empty(shape)).noise[:, 0]


@torch.no_grad()
def latents_of(pipeline, video):
    mean, std = (torch.tensor(pipeline.vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    return (pipeline.vae.encode(video).latent_dist.mode() - mean) / std


def plain_loss(pipeline, model, video, caption, noise, timestep):
    """One sample's loss, with the inputs that the stock pipeline gives its transformer."""
    latents, level, image = latents_of(pipeline, video), timestep / 1000, None
    noise = noise[:, :, : latents.shape[2]]
    inputs, timesteps, first = (1 - level) * latents + level * noise, timestep[None], 0
    with torch.no_grad():
        text, _ = pipeline.encode_prompt(caption, do_classifier_free_guidance=False, max_sequence_length=512)
        if isinstance(pipeline, WanImageToVideoPipeline):
            _, condition, *mask = pipeline.prepare_latents(
                video[:, :, 0], 1, 4, HEIGHT, WIDTH, video.shape[2], torch.float32
            )
            if mask:
                inputs, first = (1 - mask[0]) * condition + mask[0] * inputs, 1
                timesteps = (mask[0][0, 0, :, ::2, ::2] * timestep).flatten()[None]
            else:
                inputs = torch.cat([inputs, condition], dim=1)
            if model.config.image_dim:
                image = pipeline.encode_image(picture(video[0, :, 0]))
    velocity = model(inputs, timesteps, text, image).sample
    return torch.nn.functional.mse_loss(velocity[:, :, first:], (noise - latents)[:, :, first:])


@pytest.mark.parametrize(
    ("model", "from_image", "settings"),
    [
        ("wan21", False, {"lora": LoRA(rank=2, alpha=6)}),
        ("i2v", True, {"activation_checkpointing": True}),
        ("wan22", True, {"image_share": 1.0}),
        ("a14b", False, {}),
        ("a14b_i2v", True, {"experts": "high"}),
        ("a14b_i2v", True, {"experts": "low"}),
    ],
)
def test_the_loss_and_its_gradients_are_those_of_a_plain_diffusers_loop(request, model, from_image, settings):
    folder, lengths = request.getfixturevalue(model), (9, 5)
    rollout = ClipRollout(given=int(from_image), previews=0)
    module = VideoFinetune(str(folder), caption_dropout=0, flow=Flow(weighting="uniform"), rollout=rollout, **settings)
    data = loader(9, lengths)
    record, context = train(module, data, steps=4 if model == "a14b" else 1)

    pipeline, (batch,) = stock_pipeline(folder, from_image), data
    if module.lora:
        pipeline.transformer.add_adapter(LoraConfig(r=2, lora_alpha=6, target_modules=list(module.lora.targets)))
        adapters = {name: each for name, each in module.transformer.state_dict().items() if "lora_" in name}
        pipeline.transformer.load_state_dict(adapters, strict=False)
    for step, (part, _, timesteps, velocity) in enumerate(record.calls):
        timesteps, noise = timesteps.view(2, -1)[:, -1], noise_of(context, step, velocity.shape[1:])
        if pipeline.config.boundary_ratio:
            assert (timesteps >= 875).tolist() == [part == "transformer"] * 2
        stock = getattr(pipeline, part)
        stock.zero_grad()
        # A padded clip must count as the shorter clip that it is.
        loss = (
            sum(
                plain_loss(
                    pipeline, stock, batch["video"][None, n, :, :length], CAPTIONS[n], noise[None, n], timesteps[n]
                )
                for n, length in enumerate(lengths)
            )
            / 2
        )
        loss.backward()
        assert record.losses[step] == pytest.approx(loss.item(), rel=1e-5)
        expected = {f"{part}.{name}": each.grad for name, each in stock.named_parameters() if each.requires_grad}
        assert record.gradients[step].keys() == expected.keys()
        ours, theirs = (
            torch.cat([each[name].flatten() for name in expected]) for each in (record.gradients[step], expected)
        )
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()
    assert {call[0] for call in record.calls} == set(module.trained)


class Keeping(VideoFinetune):
    """Keeps the frames and the noise of its videos, and writes none."""

    writes_rollouts = False

    def make_frames(self, start):
        self.noise, self.pieces = start.noise, list(super().make_frames(start))
        return iter(self.pieces)


def sample(folder, rollout, **settings):
    module, data = Keeping(str(folder), rollout=rollout, **settings), loader(rollout.given)
    harness.Trainer(**QUIET).predict(module, data)
    return module, next(iter(data))["video"]


def stock_video(pipeline, index, noise, first_frame=None, **settings):
    """[3, T, H, W] in -1..1."""
    image = {} if first_frame is None else {"image": first_frame}
    size = {"height": HEIGHT, "width": WIDTH, "num_frames": 4 * noise.shape[2] - 3, "latents": noise[None, index]}
    made = pipeline(
        prompt=CAPTIONS[index],
        negative_prompt="grey",
        num_inference_steps=4,
        output_type="pt",
        **size,
        **image,
        **settings,
    )
    return made.frames[0].transpose(0, 1) * 2 - 1


@pytest.mark.parametrize(
    ("model", "given", "experts"),
    [
        ("wan21", 0, "both"),
        ("i2v", 1, "both"),
        ("wan22", 0, "both"),
        ("wan22", 1, "both"),
        ("a14b", 0, "both"),
        ("a14b_i2v", 1, "low"),
    ],
)
def test_samples_are_the_stock_pipelines_for_the_same_noise(request, model, given, experts):
    folder, second = request.getfixturevalue(model), 2.0 if "a14b" in model else None
    rollout = ClipRollout(frames=9, given=given, steps=4, negative_prompt="grey", low_noise_guidance=second)
    module, images = sample(folder, rollout, experts=experts)
    first_frame = picture(images[1, :, 0]) if given else None
    expected = stock_video(stock_pipeline(folder, given), 1, module.noise(0, 3), first_frame, guidance_scale_2=second)
    torch.testing.assert_close(module.pieces[0][1], expected, atol=PIXELS, rtol=0)


@pytest.mark.parametrize("model", ["wan22", "a14b_i2v"])
def test_a_chained_clip_is_the_stock_pipelines_from_the_last_frame_before_it(request, model):
    folder = request.getfixturevalue(model)
    module, images = sample(folder, ClipRollout(frames=8, clip_frames=5, given=1, steps=4, negative_prompt="grey"))
    pipeline = stock_pipeline(folder, from_image=True)
    first = stock_video(pipeline, 0, module.noise(0, 2), picture(images[0, :, 0]))
    second = stock_video(pipeline, 0, module.noise(1, 2), first[None, :, -1] / 2 + 0.5)
    expected = torch.cat([first[:, :-1], second], dim=1)
    torch.testing.assert_close(torch.cat(module.pieces, dim=2)[0], expected, atol=PIXELS, rtol=0)
    assert module.denoising_steps() == 8


@pytest.mark.parametrize("model", ["i2v", "wan22"])
def test_the_errors_of_one_step_corrupt_the_latents_the_noise_and_the_given_frames_of_the_next(request, model):
    folder, always = request.getfixturevalue(model), Recycling(context=1, latent=1, noise=1, clean=0, jitter=0)
    settings = {"image_share": 1, "motion_frames": 5, "motion_share": 1, "error_frames": 2, "recycling": always}
    module = VideoFinetune(str(folder), flow=Flow(weighting="uniform"), rollout=ClipRollout(given=1), **settings)
    data = loader(13, (13, 9))  # The second clip is padded, so the buffer gets only the first one's errors.
    record, context = train(module, data, steps=2, gather_buffer={"buckets": 1, "capacity": 4})

    pipeline, video = stock_pipeline(folder, from_image=True), next(iter(data))["video"][:1]
    (_, _, before, predicted), (_, inputs, timesteps, velocity) = record.calls
    old_level, level = before.view(2, -1)[0, -1] / 1000, timesteps.view(2, -1)[:, -1].view(2, 1, 1, 1, 1) / 1000
    latents, (old_noise, noise) = (
        latents_of(pipeline, video)[0],
        (noise_of(context, n, velocity.shape[1:]) for n in (0, 1)),
    )
    miss = predicted[0] - (old_noise[0] - latents)
    made = slice(2 if model == "wan22" else 0, None)
    miss[:, : made.start] = 0
    latent_error, noise = -old_level * miss, noise + (1 - old_level) * miss
    noisy = (1 - level[0]) * (latents + latent_error) + level[0] * noise[0]
    torch.testing.assert_close(inputs[0, :4, made], noisy[:, made])

    targets = noise - latents_of(pipeline, next(iter(data))["video"])
    squares = (velocity - targets).square()
    loss = (squares[0, :, made].mean() + squares[1, :, made.start : 3].mean()) / 2
    assert record.losses[1] == pytest.approx(loss.item(), rel=1e-5)

    clean = latents_of(pipeline, video * (torch.arange(13) < 5)[:, None, None])[0]
    added = (inputs[0, 8:] - clean) if model == "i2v" else (inputs[0, :, :2] - clean[:, :2])
    assert any(torch.allclose(added[:, :2], latent_error[:, start : start + 2], atol=1e-5) for start in range(3))
    assert added[:, :2].any()
    assert torch.allclose(added[:, 2:], torch.zeros(()), atol=1e-6)


@pytest.mark.parametrize(
    ("model", "recipe", "settings", "message"),
    [
        ("a14b", VideoDiffusion, {}, "VideoDiffusion cannot use the second expert `transformer_2`"),
        ("i2v", VideoDiffusion, {}, "cannot use the `image_encoder` or I2V's input channels"),
        ("wan21", VideoFinetune, {"experts": "low"}, "model.experts: .* no second expert"),
        ("wan21", VideoFinetune, {"image_share": 0.5}, "model.image_share: a T2V model"),
        ("wan21", VideoFinetune, {"rollout": ClipRollout(clip_frames=9)}, "clip_frames: a T2V model"),
        ("wan21", VideoFinetune, {"rollout": ClipRollout(sinks=1)}, "model.rollout.sinks: .* no blocks"),
        ("i2v", VideoFinetune, {}, "model.rollout.given: an I2V model"),
        ("wan22", VideoFinetune, {"motion_frames": 4}, "model.motion_frames: .* use 1 or 5"),
        ("wan22", VideoFinetune, {"motion_frames": 5, "rollout": ClipRollout(clip_frames=5)}, "must be longer"),
    ],
)
def test_what_a_recipe_cannot_use_is_refused_by_name(request, model, recipe, settings, message):
    with pytest.raises(harness.PipelineError, match=message):
        recipe(str(request.getfixturevalue(model)), **settings).configure_model()


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model_index.json", {"controlnet": ["diffusers", "Any"]}, "the pipeline's `controlnet`"),
        (
            "model_index.json",
            {"transformer_2": [None, None], "boundary_ratio": None},
            "`transformer_2` and a `boundary",
        ),
        ("transformer/config.json", {"_class_name": "WanVACETransformer3DModel"}, "a WanVACETransformer3DModel"),
        ("transformer/config.json", {"pos_embed_seq_len": 514}, "FLF2V"),
    ],
)
def test_a_part_that_no_recipe_knows_is_refused_by_name(tmp_path, a14b, file, change, message):
    path = shutil.copytree(a14b, tmp_path / "wan") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(harness.PipelineError, match=message):
        VideoFinetune(str(tmp_path / "wan")).configure_model()
