import gc
import itertools

import pytest
import torch

from harness.testing import run_ranks
from harness_plugins.video.rollout.sampler import Rollout, Sampler
from tests.plugins.video import tiny
from tests.plugins.video.references import Windowed


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def noise(block):
    return normal(block, 2, 4, 2, 4, 4)


def text(block):
    return normal(100 + block, 2, 3, 8)


def given(frames):
    return normal(200, 2, 4, frames, 4, 4)


NEGATIVE = normal(300, 2, 3, 8)


def sample(model, settings, frames, blocks, peers=None):
    negative = None if settings.guidance == 1 else NEGATIVE
    with torch.no_grad():
        rollout = Sampler(model, settings, 2, 3.0, peers).blocks(given(frames), noise, text, negative)
        return torch.cat(list(itertools.islice(rollout, blocks)), dim=2)


@pytest.mark.parametrize(("window", "sinks", "guidance"), [(None, 0, 1), (2, 0, 1), (1, 1, 1), (2, 3, 4)])
def test_a_cached_rollout_equals_one_uncached_pass_under_the_same_mask(window, sinks, guidance):
    """One Euler step from pure noise gives noise minus velocity, so one teacher-forced pass checks every block."""
    model = tiny.transformer()
    blocks = sample(model, Rollout(window=window, sinks=sinks, steps=1, guidance=guidance), 0, 7).split(2, dim=2)
    frames = torch.cat([part for index, block in enumerate(blocks) for part in (block, noise(index))], dim=2)
    timesteps = torch.tensor([0.0, 0.0, 1000.0, 1000.0]).repeat(2, 7)
    attention = Windowed(window, sinks)
    positive = model(frames, timesteps, torch.stack([text(index) for index in range(7)], dim=1), attention)
    negative = model(frames, timesteps, NEGATIVE[:, None], attention)
    predicted = (frames - negative - guidance * (positive - negative)).split(2, dim=2)[1::2]
    torch.testing.assert_close(blocks, predicted, atol=2e-5, rtol=0)


@pytest.mark.parametrize("scheduler", ["euler", "unipc"])
@pytest.mark.parametrize("frames", [0, 1, 3])
def test_a_model_that_knows_the_answer_arrives_there_and_keeps_the_given_frames(scheduler, frames):
    seen = []

    def towards_half(latents, timesteps, text, cache):
        seen.append(timesteps)
        return (latents - 0.5) / (timesteps / 1000).clamp(min=1e-6)[:, None, :, None, None]

    video = sample(towards_half, Rollout(scheduler=scheduler, steps=8), frames, 3)
    assert torch.equal(video[:, :, :frames], given(frames))
    torch.testing.assert_close(video[:, :, frames:], torch.full_like(video[:, :, frames:], 0.5), atol=0.01, rtol=0)
    first_noisy = next(timesteps for timesteps in seen if timesteps.any())
    assert (first_noisy[0] == 0).tolist() == [frames % 2 == 1, False]


def test_a_rollout_passes_the_end_of_the_rope_table_at_constant_memory():
    def held():
        tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor and not each.is_meta)
        return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())

    sampler = Sampler(tiny.transformer(rope_max_seq_len=8), Rollout(window=2, sinks=1, steps=1), 2, 3.0)
    with torch.no_grad():
        rollout = sampler.blocks(given(0), noise, text, None)
        assert next(itertools.islice(rollout, 5, None)).isfinite().all()
        gc.collect()
        early = held()
        assert next(itertools.islice(rollout, 30, None)).isfinite().all()
        assert held() <= early


GUIDED = Rollout(window=1, sinks=1, steps=2, guidance=2, scheduler="unipc")


def sample_with_peers(context):
    return sample(tiny.transformer(), GUIDED, 1, 4, context.groups["sp"])


@pytest.mark.ranks
@pytest.mark.parametrize("sp", [2, 4], ids=["splitting the block", "more peers than frames"])
def test_sequence_peers_roll_out_what_one_process_does(sp):
    alone = sample(tiny.transformer(), GUIDED, 1, 4)
    torch.testing.assert_close(run_ranks(sample_with_peers, sp, plugins={"mesh": {"sp": sp}}), [alone] * sp)
