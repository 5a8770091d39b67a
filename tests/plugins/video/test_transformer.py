import warnings

import pytest
import torch

from harness.testing import run_ranks
from harness_plugins.video.wan.attention import TeacherForcing
from harness_plugins.video.wan.rotary import Rotary, rotate
from tests.plugins.video import tiny
from tests.plugins.video.references import Bidirectional, DenseMask


def inputs(frames, captions=1):
    chance = torch.Generator().manual_seed(0)
    return (
        torch.randn(2, 4, frames, 4, 6, generator=chance),
        torch.rand(2, frames, generator=chance) * 1000,
        torch.randn(2, captions, 5, 8, generator=chance),
    )


def noisy_copies(frames):
    return frames.unflatten(2, (-1, 2, 2))[:, :, :, 1]


def test_without_the_causal_structure_it_is_the_stock_model():
    latents, timesteps, text = inputs(5)
    stock, ours = tiny.stock_transformer(), tiny.transformer()
    assert list(ours.state_dict()) == list(stock.state_dict())
    expected = stock(latents, timesteps.repeat_interleave(6, dim=1), text[:, 0]).sample
    torch.testing.assert_close(ours(latents, timesteps, text, Bidirectional()), expected, atol=1e-5, rtol=0)


def test_teacher_forcing_equals_a_dense_mask():
    model, arguments = tiny.transformer(), inputs(16, captions=4)
    results = []
    for attention in (TeacherForcing(2), DenseMask()):
        output = noisy_copies(model(*arguments, attention))
        results.append((output, *torch.autograd.grad(output.square().mean(), model.parameters())))
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


def test_a_caption_reaches_its_own_block_and_no_earlier_one():
    model, (latents, timesteps, text) = tiny.transformer(), inputs(12, captions=3)
    other = text.clone()
    other[0, 1] += 1
    first, second = (noisy_copies(model(latents, timesteps, each, TeacherForcing(2))) for each in (text, other))
    assert (first != second).any(dim=(1, 3, 4, 5)).tolist() == [[False, True, True], [False, False, False]]


def test_attention_between_frames_is_the_same_far_beyond_the_rope_table():
    rotary, heads = Rotary(12, 2, 2, torch.device("cpu")), torch.randn(3, 4, 1, 12)
    near, far = (rotate(heads, rotary.at(range(start, start + 3))).flatten(0, 2) for start in (0, 10_000_000))
    torch.testing.assert_close(near @ near.T, far @ far.T, atol=1e-4, rtol=0)


def test_autocast_keeps_timesteps_apart():
    model, (latents, _, text) = tiny.transformer(), inputs(4)
    with torch.autocast("cpu", torch.bfloat16):
        first, second = (model(latents, torch.full((2, 4), t), text, TeacherForcing(2)) for t in (999.0, 1000.0))
    assert first.dtype == torch.float32
    assert not torch.equal(first, second)


@pytest.mark.compat
def test_under_autocast_norms_get_their_weights_dtype_and_give_the_stock_result(monkeypatch):
    stock, ours = (model.blocks[0].attn2.norm_k for model in (tiny.stock_transformer(), tiny.transformer()))
    stock.weight = ours.weight = torch.nn.Parameter(torch.randn(48))
    keys = torch.randn(5, 48, dtype=torch.bfloat16, requires_grad=True)
    with warnings.catch_warnings(action="ignore"), torch.autocast("cpu", torch.bfloat16):
        expected, found = (
            (y := norm(keys), *torch.autograd.grad(y.sum(), (keys, norm.weight))) for norm in (stock, ours)
        )
    torch.testing.assert_close(found, expected, atol=0, rtol=0)

    dtypes, rms_norm = set(), torch.rms_norm  # torch warns only once in a process, so look at the calls
    monkeypatch.setattr(torch, "rms_norm", lambda x, *others: dtypes.add(x.dtype) or rms_norm(x, *others))
    with torch.autocast("cpu", torch.bfloat16):
        tiny.transformer()(*inputs(4), TeacherForcing(2))
    assert dtypes == {torch.float32}


def own_part(context):
    model, peers = tiny.transformer(), context.groups["sp"]
    model.gradient_checkpointing = True
    latents, timesteps, text = (x.chunk(2, dim)[peers.rank] for x, dim in zip(inputs(16, 4), (2, 1, 1), strict=True))
    output = noisy_copies(model(latents, timesteps, text, TeacherForcing(2, peers)))
    return output.detach(), torch.autograd.grad(output.square().sum() / 100, model.parameters())


@pytest.mark.ranks
def test_sequence_peers_that_recompute_their_layers_equal_one_process():
    outputs, gradients = zip(*run_ranks(own_part, 2, plugins={"mesh": {"sp": 2}}), strict=True)
    model = tiny.transformer()
    whole = noisy_copies(model(*inputs(16, 4), TeacherForcing(2)))
    torch.testing.assert_close(torch.cat(outputs, dim=2), whole, atol=1e-5, rtol=0)
    summed = [first + second for first, second in zip(*gradients, strict=True)]
    torch.testing.assert_close(summed, torch.autograd.grad(whole.square().sum() / 100, model.parameters()))
