"""The loss and the recycled errors, against the formulas, for a model whose velocity is half its input."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch

from harness import Batch, Context, Group
from harness.discovery import find_plugin
from harness.manager import Hooks
from harness.pipeline import load
from harness_plugins.gather_buffer import GatherBuffer
from harness_plugins.video.recipes.chance import Chance
from harness_plugins.video.recipes.objective import Objective
from harness_plugins.video.recipes.recycling import Recycler, Recycling, error_blocks
from harness_plugins.video.wan.clips import Clips
from harness_plugins.video.wan.flow import Flow
from harness_plugins.video.wan.text import Texts
from tests.plugins.video import tiny

ALWAYS = {"context": 1, "latent": 1, "noise": 1, "clean": 0, "jitter": 0}
EMBEDDINGS = {caption: torch.full((1, 8), value) for caption, value in {"": 0.0, "first": 1.0, "second": 2.0}.items()}


class Half:
    def __call__(self, frames, timesteps, text, attention):
        self.context, self.noisy = frames.unflatten(2, (-1, 2, 2)).permute(3, 0, 2, 1, 4, 5, 6)
        self.context_timesteps, self.timesteps = timesteps.unflatten(1, (-1, 2, 2)).unbind(2)
        self.text = text
        return frames / 2


@dataclass
class Step:
    """Two samples of three blocks of two frames. Tensors are [samples, blocks, C, frames, H, W]."""

    loss: torch.Tensor
    model: Half
    latents: torch.Tensor
    noise: torch.Tensor
    timesteps: torch.Tensor

    @property
    def levels(self):
        return (self.model.timesteps / 1000)[:, :, None, :, None, None]


@pytest.fixture
def context(tmp_path):
    (stage,) = load({"model": {"_target_": "lightning.pytorch.LightningModule"}}, find_plugin=find_plugin).stages
    plugins = {"gather_buffer": GatherBuffer(buckets=1, capacity=30, by_position=True)}
    groups = dict.fromkeys(("world", "node", "dp", "sp"), Group([0], 0))
    return Context(stage, tmp_path, groups, plugins, Hooks(plugins))


@pytest.fixture
def store(context):
    return context.plugins["gather_buffer"].open(context, error_blocks((4, 2, 2, 2), 3, 2, "32-true"))


def step(context, *, lengths=(6, 6), count=2, padding=0.0, model=None, **settings):
    valid = torch.arange(6) < torch.tensor(lengths)[:, None]
    latents = torch.randn(2, 4, 6, 2, 2, generator=context.generator("latents"))
    latents = latents.where(valid[:, None, :, None, None], padding)
    shot = torch.tensor([[0, 0, 0, 1, 1, 1], [0] * 6])
    clips = Clips(latents, valid, shot, [["first", "second"], ["second"]], Texts(EMBEDDINGS, 8, latents.device))
    model, generator = model or Half(), partial(context.generator, "train")
    loss = Objective(model, 2, Flow(), context.groups["sp"], **settings)(
        clips, Batch([0, 1], count, 0, count, 1), generator
    )
    chance = Chance.draw(generator, torch.arange(2), range(3), latents[0, :, :2])
    return Step(loss, model, latents.unflatten(2, (3, 2)).transpose(1, 2), chance.noise, chance.timesteps)


def stored(store, name):
    store.advance(store.step + 1)
    return [[block for block, _, position in store.items(name) if position == wanted] for wanted in range(3)]


def seed_errors(store):
    """One latent and one noise error for each position: 1, 2, 3 and 10, 20, 30."""
    errors = torch.arange(1.0, 4).view(1, 3, 1, 1, 1, 1).expand(1, 3, 4, 2, 2, 2)
    store.add({"latent": errors, "noise": 10 * errors}, timesteps=0, places=0, positions=torch.arange(3))
    store.advance(1)
    return errors


@pytest.mark.parametrize("latent_error", ["step", "total"])
def test_inputs_target_and_stored_errors_follow_the_formulas(context, store, latent_error):
    errors = seed_errors(store)
    done = step(context, recycler=Recycler(Recycling(**ALWAYS, latent_error=latent_error), store))
    x, e, s = done.latents, done.noise + 10 * errors, done.levels
    even = (done.timesteps + 1) / 1000
    torch.testing.assert_close(s[:, :, 0, 0, 0, 0], 5 * even / (1 + 4 * even))
    torch.testing.assert_close(done.model.context, x + errors)
    torch.testing.assert_close(done.model.noisy, (1 - s) * (x + errors) + s * e)
    assert not done.model.context_timesteps.any()

    miss = done.model.noisy / 2 - (e - x)
    torch.testing.assert_close(done.loss, (Flow().weights(done.timesteps) * miss.square().mean((2, 3, 4, 5))).mean(1))
    latent = -s * miss if latent_error == "step" else (done.model.noisy - s * done.model.noisy / 2) - x
    for name, expected in (("latent", latent), ("noise", (1 - s) * miss)):
        found = torch.stack([torch.stack(blocks[1:]) for blocks in stored(store, name)], dim=1)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)


def test_a_given_first_frame_is_clean_at_timestep_zero_without_loss_and_stored_as_zero(context, store):
    errors = seed_errors(store)
    done = step(context, image_share=1, recycler=Recycler(Recycling(**ALWAYS, latent_error="total"), store))
    for copy in (done.model.context, done.model.noisy):
        assert torch.equal(copy[:, 0, :, 0], done.latents[:, 0, :, 0])
    assert (done.model.timesteps.flatten(1) == 0).tolist() == [[True] + [False] * 5] * 2
    miss = done.model.noisy / 2 - (done.noise + 10 * errors - done.latents)
    frames = (Flow().weights(done.timesteps)[..., None] * miss.square().mean((2, 4, 5))).flatten(1)
    torch.testing.assert_close(done.loss, frames[:, 1:].mean(1))
    for name in ("latent", "noise"):
        first_blocks = torch.stack(stored(store, name)[0][1:])
        assert not first_blocks[:, :, 0].any()
        assert first_blocks[:, :, 1].all()


@pytest.mark.parametrize(
    ("batch", "recycling", "expected"),
    [
        ({}, {}, [2, 2, 2]),
        ({"count": 1}, {}, [1, 1, 1]),
        ({"count": 0}, {}, [0, 0, 0]),
        ({"lengths": (3, 5)}, {}, [2, 1, 0]),
        ({}, {"store_first_block": False}, [0, 2, 2]),
        ({}, {"clean": 1, "store_clean": 0}, [0, 0, 0]),
        ({}, {"clean": 1, "store_clean": 1}, [2, 2, 2]),
        ({"model": lambda frames, *_: frames * torch.inf}, {}, [0, 0, 0]),
    ],
)
def test_which_errors_are_stored(context, store, batch, recycling, expected):
    step(context, **batch, recycler=Recycler(Recycling(**ALWAYS | recycling), store))
    assert list(map(len, stored(store, "latent"))) == expected


def test_a_clean_sample_gets_no_errors(context, store):
    seed_errors(store)
    recycled = step(context, recycler=Recycler(Recycling(**ALWAYS | {"clean": 1}), store))
    assert torch.equal(recycled.model.context, recycled.latents)
    assert torch.equal(recycled.loss, step(context).loss)


def test_gaussian_noise_goes_to_the_context_alone(context):
    plain, noised = step(context), step(context, context_noise=0.5)
    assert (noised.model.context - plain.model.context).std() == pytest.approx(0.5, rel=0.2)
    assert torch.equal(noised.model.noisy, plain.model.noisy)


def test_what_padded_frames_hold_does_not_matter(context):
    losses = [step(context, lengths=(3, 5), padding=value, model=tiny.transformer()).loss for value in (0.0, 7.0)]
    assert torch.equal(*losses)


@pytest.mark.parametrize(("dropout", "expected"), [(0, [[1, 2, 2], [2, 2, 2]]), (1, [[0, 0, 0], [0, 0, 0]])])
def test_each_block_has_the_caption_of_its_shot_unless_dropped(context, dropout, expected):
    assert step(context, caption_dropout=dropout).model.text[:, :, 0, 0].tolist() == expected


def test_events_happen_as_often_as_set_and_apart(context):
    chance = Chance.draw(context.generator, torch.arange(2000), range(1), torch.zeros(1))
    clean, latent = chance.happens("clean", 0.2), chance.happens("latent", 0.9)
    shares = [each.float().mean().item() for each in (clean, latent, clean & latent)]
    assert shares == pytest.approx([0.2, 0.9, 0.18], abs=0.03)


def test_the_loss_weight_is_a_bell_over_noise_levels_with_mean_one():
    timesteps = torch.arange(1000)
    weights = Flow().weights(timesteps)
    assert weights.mean() == pytest.approx(1)
    assert Flow().levels(weights.argmax()) == pytest.approx(0.5, abs=0.005)
    assert weights[-1] == 0
