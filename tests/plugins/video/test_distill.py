"""The parts of distillation, against closed forms, diffusers, and plain autograd."""

import itertools
import math
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch.distributions import Normal, kl_divergence
from torch.utils._python_dispatch import TorchDispatchMode

import harness
from harness_plugins.video.distill.matching import Matching, Noised
from harness_plugins.video.distill.roles import CRITIC, Role, add_critic
from harness_plugins.video.distill.self_forcing import SelfForcing
from harness_plugins.video.distill.settings import StudentRollout
from harness_plugins.video.distill.update import Update
from harness_plugins.video.rollout.renoising import RenoisingSampler
from harness_plugins.video.wan.adapters import LoRA
from harness_plugins.video.wan.attention import TeacherForcing
from harness_plugins.video.wan.flow import Flow
from tests.plugins.video import tiny

SIZE = 2
BLOCK = (1, 4, SIZE, 4, 4)


def drawn(*key, shape=BLOCK):
    return torch.randn(shape, generator=seeded(*key))


def seeded(*key):
    return torch.Generator().manual_seed(sum(map(ord, repr(key))))


def caption(position):
    return drawn("caption", position, shape=(1, 3, 8))


def student_of(network, steps=2, given=0, cuts=(), shape=BLOCK, text=caption, **settings):
    rollout = StudentRollout(steps=steps, **settings)
    fresh = (drawn("fresh", number, shape=shape) for number in itertools.count())
    sampler = RenoisingSampler(network, rollout, SIZE, 3.0, levels=rollout.levels(3.0), fresh_noise=fresh)
    first = drawn("given", shape=(*shape[:2], given, *shape[3:]))
    return SelfForcing(sampler, first, lambda position: drawn("block", position, shape=shape), text, [cuts])


def update_of(student, matching, scored, causal=True, negative=None, flow=None):
    batch, alone = harness.Batch([0], 1, 0, 1, 1.0), harness.Group([0], 0)
    return Update(student, matching, scored, causal, True, negative, flow or Flow(), batch, alone, seeded)


def gaussian(deviation):
    """The exact velocity for data that is normal around the number that stands in for the caption."""

    def velocity(sample, text):
        level, mean = sample.levels[:, None, :, None, None], text.mean()
        gain = (1 - level) * deviation**2 / (((1 - level) * deviation) ** 2 + level**2)
        return (sample.noisy - mean - gain * (sample.noisy - (1 - level) * mean)) / level

    return velocity


@pytest.mark.parametrize("level", [0.3, 0.8])
def test_on_gaussians_the_students_gradient_is_that_of_the_kl_divergence(level):
    mean, deviation = (torch.tensor(each, requires_grad=True) for each in (-0.5, 1.5))
    prompted, unprompted, guidance, true_deviation = 0.6, 0.4, 3.0, 0.7
    student = student_of(
        lambda noise, *_: noise - (mean + deviation * noise),
        steps=1,
        shape=(1, 4, SIZE, 256, 256),
        text=lambda position: torch.full((1, 1, 1), prompted),
    )
    matching = Matching(
        gaussian(true_deviation), lambda sample, _: gaussian(1.5)(sample, mean.detach()), guidance, SIZE
    )
    flow = SimpleNamespace(levels=lambda timesteps: torch.full(timesteps.shape, level))
    update = update_of(student, matching, range(2), negative=torch.full((1, 1, 1), unprompted), flow=flow)
    for losses in update.student_losses():
        losses.sum().backward()

    true_mean, kept = unprompted + guidance * (prompted - unprompted), 1 - level
    made = Normal(kept * mean, ((kept * deviation) ** 2 + level**2) ** 0.5)
    true = Normal(kept * true_mean, math.hypot(kept * true_deviation, level))
    # The teacher's error is normal as well, so the mean of its absolute value is that of a folded normal.
    gain = kept * true_deviation**2 / true.variance.item()
    centre, spread = (1 - gain * kept) * (-0.5 - true_mean), math.hypot((1 - gain * kept) * 1.5, gain * level)
    error = spread * math.sqrt(2 / math.pi) * math.exp(-((centre / spread) ** 2) / 2)
    error += centre * math.erf(centre / spread / math.sqrt(2))
    expected = torch.autograd.grad(kl_divergence(made, true) * (level / kept) ** 2 / error, (mean, deviation))
    torch.testing.assert_close((mean.grad, deviation.grad), expected, rtol=0.01, atol=0)


@torch.no_grad()
def test_the_sampler_steps_as_diffusers_stochastic_scheduler_does():
    network, settings = tiny.transformer(), {"steps": 3, "timesteps": (1000, 700, 200)}
    source = torch.Generator().manual_seed(5)
    sampler = student_of(network, **settings).sampler
    sampler = replace(sampler, fresh_noise=(torch.randn(BLOCK, generator=source) for _ in itertools.count()))
    ours = next(sampler.blocks(drawn(shape=(1, 4, 0, 4, 4)), drawn, caption, None))

    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0, stochastic_sampling=True)
    scheduler.set_timesteps(sigmas=[1, 0.7, 0.2])
    stock, block = tiny.stock_transformer(), drawn(0)
    source.manual_seed(5)
    torch.manual_seed(5)  # Older versions of the scheduler draw from the global generator.
    for timestep in scheduler.timesteps:
        velocity = stock(block, timestep[None], caption(0)).sample
        block = scheduler.step(velocity, timestep, block, generator=source).prev_sample
    torch.testing.assert_close(ours, block, atol=1e-5, rtol=0)


class DetachedContext(TeacherForcing):
    """Teacher forcing, in which no gradient reaches the keys and values of the context."""

    def for_layer(self, layer, rotary, frames):
        attend, noisy = super().for_layer(layer, rotary, frames), torch.arange(frames) // SIZE % 2 == 1
        return lambda query, *rest: attend(query, *(x.where(noisy[:, None, None, None], x.detach()) for x in rest))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_replay_has_the_gradient_of_one_pass_over_all_last_steps(checkpointing):
    network = tiny.transformer()
    network.gradient_checkpointing = checkpointing
    student, weights = student_of(network, steps=3, given=1, window=None), drawn("weights", shape=(3, *BLOCK))
    recording = student.roll_out(range(3), range(3))
    for position, made, _ in student.replay(recording):
        (made * weights[position]).sum().backward()

    steps = recording.steps.values()
    frames = torch.cat([each for step in steps for each in (step.clean, step.noisy)], dim=2)
    levels = torch.cat([each for step in steps for each in (torch.zeros(SIZE), step.levels)])
    text = torch.stack([caption(position) for position in range(3)], dim=1)
    clean = frames - levels[:, None, None] * network(frames, 1000 * levels[None], text, DetachedContext(SIZE))
    loss = (torch.stack(clean.split(SIZE, dim=2)[1::2]) * weights).sum()
    expected = torch.autograd.grad(loss, list(network.parameters()))
    torch.testing.assert_close(tuple(each.grad for each in network.parameters()), expected, atol=1e-4, rtol=1e-4)


def test_a_long_rollout_is_what_sampling_makes_and_its_replay_gives_it_again():
    network, settings = tiny.transformer(), {"given": 3, "cuts": [2, 5], "window": 1, "sinks": 1, "shot_offset": 2.0}
    student, other = student_of(network, **settings), student_of(network, **settings)
    with torch.no_grad():
        sampled = list(itertools.islice(other.sampler.blocks(other.given, other.noise, caption, None, other.cuts), 7))
    recording = student.roll_out(range(4, 7), range(5, 7))
    assert torch.equal(recording.latents, torch.cat(sampled[4:], dim=2))
    replayed = {position: made.detach() for position, made, _ in student.replay(recording)}
    torch.testing.assert_close(replayed, {5: sampled[5], 6: sampled[6]}, atol=1e-6, rtol=0)


class Peak(TorchDispatchMode):
    """The most bytes that the results of operators take at one time."""

    def __init__(self):
        super().__init__()
        self.most, self._alive = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, torch.Tensor) and each.untyped_storage() not in self._alive:
                self._alive[each.untyped_storage()] = each.untyped_storage().nbytes()
                self.most = max(self.most, sum(self._alive.values()))
        return result


def test_memory_grows_neither_with_the_steps_nor_with_the_blocks_before_the_scored_ones():
    def peak(steps, blocks):
        network, scorer = tiny.transformer(), Role(tiny.transformer(), None, True, SIZE)
        student = student_of(network, steps=steps, window=1)
        update = update_of(student, Matching(scorer, scorer, 1.0, SIZE), range(blocks - 2, blocks))
        with Peak() as memory:
            for losses in update.student_losses():
                losses.sum().backward()
        return memory.most

    assert 0 < peak(steps=2, blocks=4) == peak(steps=4, blocks=8)


@pytest.mark.parametrize(("causal", "judged"), [(True, [3, 4, 5]), (False, [4, 5])])
def test_across_a_cut_each_block_is_judged_under_its_own_caption_or_not_at_all(causal, judged):
    seen = []

    def teacher(sample, text):
        seen.append(text)
        return sample.noise

    matching = Matching(teacher, lambda sample, text: sample.clean, 1.0, SIZE)
    update = update_of(student_of(tiny.transformer(), steps=1, cuts=[4]), matching, range(2, 6), causal)
    assert [position for position, losses in enumerate(update.student_losses(), start=3) if losses > 0] == judged
    assert torch.equal(seen[0][0], torch.cat([caption(each) for each in (range(2, 6) if causal else [5])]))


def test_one_network_is_the_stock_teacher_the_critic_and_the_student_by_turns():
    network, lora = tiny.transformer(), LoRA(rank=2)
    network.add_lora(lora.rank, lora.alpha, lora.targets)
    add_critic(network, lora)
    adapters = {name: each for name, each in network.named_parameters() if ".lora_" in name}
    for each in adapters.values():
        torch.nn.init.normal_(each, std=0.1)
    sample = Noised(drawn("clean"), drawn("noise"), torch.full((1, SIZE), 0.5))
    teacher, critic = (Role(network, each, False, SIZE)(sample, caption(0)[None]) for each in (None, CRITIC))
    stock = tiny.stock_transformer()(sample.noisy, torch.tensor([500.0]), caption(0)).sample
    torch.testing.assert_close(teacher, stock, atol=1e-5, rtol=0)

    def reached(output):
        network.zero_grad()
        output.sum().backward()
        return {name.split(".")[-2] for name, each in adapters.items() if each.grad is not None}

    assert reached(critic) == {CRITIC}
    student = student_of(network)
    assert reached(next(student.replay(student.roll_out(range(1), range(1))))[1]) == {"default"}
    assert all(each.requires_grad for each in adapters.values())
