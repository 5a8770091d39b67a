import copy
import os

import pytest
import torch
from diffusers import AutoencoderTiny
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import harness
from harness.testing import run_ranks
from harness_plugins.distvae import SplitVAE
from harness_plugins.video.wan.codec import decode_next
from tests.plugins.distvae.vaes import STRIDES, assert_equals_unsplit, assert_same, build, noise, pictures, split

pytestmark = pytest.mark.ranks


def run(function, *args, size=2):
    return run_ranks(function, size, plugins={"distvae": {"size": size}}, args=args)


def same_input(context, kind):
    os.environ["LOCAL_RANK"] = "7"
    vae = build(kind)
    stand_in = split(context, vae)
    for rows in (3, 5):
        assert_equals_unsplit(stand_in, vae, pictures(kind, rows))


@pytest.mark.parametrize("kind", STRIDES)
def test_equals_the_unsplit_vae_with_uneven_rows(kind):
    run(same_input, kind, size=3 if kind == "wan2.1" else 2)


def rows_seen(context):
    vae, seen = build("wan2.1"), []
    vae.decoder.nonlinearity.register_forward_hook(lambda _, x, y: seen.append(y.shape[-2]))
    split(context, vae).decode(noise(1, 4, 1, 3, 2))
    return seen


def test_members_share_one_pass_and_the_first_takes_the_odd_row():
    assert run_ranks(rows_seen, 2, plugins={"distvae": {"ranks": [[1, 0]]}}) == [[8], [16]]


def several_vaes(context):
    rank = context.groups["world"].rank
    video, image = build("wan2.2"), build("image")
    by_pair = split(context, video)
    by_world = context.hook.harness_parallelize_vae(vae=image, group=context.groups["world"])
    assert_equals_unsplit(by_pair, video, pictures("wan2.2", 3, seed=rank % 2))
    rows, seed = [(4, 0), (5, 0), (4, 0), (4, 1)][rank]
    assert_equals_unsplit(by_world, image, pictures("image", rows, seed))


def test_several_vaes_on_scattered_groups_with_different_inputs():
    run_ranks(several_vaes, 4, plugins={"distvae": {"ranks": [[0, 2], [3, 1]]}})


def streams(context, kind):
    vae, rank = build(kind), context.groups["vae"].rank
    stand_in = split(context, vae)
    start, middle, end = (noise(1, 4, frames, 3, 2, seed=frames) for frames in (2, 1, 3))
    # The members agree, part, get equal pieces again after different pasts, and end at different times.
    pieces = [[start, middle, middle], [start, -middle, middle, end]][rank]
    found = list(stand_in.decode_stream(iter(pieces), decode_next))
    assert [frames.shape[2] for frames in found] == [5, 4, 4, 12][: len(pieces)]
    assert_same(torch.cat(found, dim=2), vae.decode(torch.cat(pieces, dim=2)).sample)

    image = build("image")
    batches = [noise(2, 4, 3, 2)] * rank
    for frames, batch in zip(split(context, image).decode_stream(batches, decode_next), batches, strict=True):
        assert_same(frames, image.decode(batch).sample.clamp(-1, 1))


@pytest.mark.parametrize("kind", ["wan2.1", "wan2.2"])
def test_decoding_in_pieces_equals_decoding_at_once(kind):
    run(streams, kind)


def test_pieces_of_another_video_vae_are_refused():
    with pytest.raises(harness.PipelineError, match="cannot decode a video in pieces"):
        decode_next(build("image"), noise(1, 4, 2, 3, 2), None)


def samples(context):
    stand_in, rank = split(context, build("image")), context.groups["vae"].rank
    posterior = stand_in.encode(pictures("image", 4 if rank == 1 else 3)).latent_dist
    torch.manual_seed(rank)
    shared = posterior.sample()
    own = posterior.sample(torch.Generator().manual_seed(rank))
    return torch.equal(shared, own), shared


def test_members_with_one_input_draw_one_sample():
    own, drawn = zip(*run(samples, size=3), strict=True)
    assert own == (True, True, False)
    assert torch.equal(drawn[0], drawn[2])


def leaves_no_trace(context):
    vae = build("wan2.1").train()
    holder = torch.nn.ModuleDict({"vae": vae})
    keys, layers, state = list(holder.state_dict()), list(vae.modules()), torch.get_rng_state()
    holder["split"] = stand_in = split(context, vae)
    assert torch.equal(torch.get_rng_state(), state)
    assert (list(holder.state_dict()), list(vae.modules())) == (keys, layers)
    assert all(layer.training for layer in layers)
    assert (stand_in.config, stand_in.dtype, stand_in.device) == (vae.config, vae.dtype, vae.device)

    x = pictures("wan2.1", 2)
    twin = copy.deepcopy(holder)
    assert isinstance(twin["split"], SplitVAE)
    assert twin["split"].whole is twin["vae"] is not vae
    for again in (twin["split"], split(context, vae), split(context, stand_in)):
        assert_same(again.encode(x).latent_dist.mean, vae.encode(x).latent_dist.mean)


def test_the_vae_and_the_generator_are_left_as_they_were():
    run(leaves_no_trace)


def follows(context):
    vae, x = build("wan2.1"), pictures("wan2.1", 2)
    for layer in vae.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.5
    stand_in = split(context, vae.train()).train()
    vae.eval()
    with torch.inference_mode():
        assert_equals_unsplit(stand_in, vae, x)
    for seed, assign in [(2, False), (0, True)]:  # with seed 1, the unsplit VAE itself rounds by more than 1e-5
        vae.load_state_dict(build("wan2.1", seed).state_dict(), assign=assign)
        assert_equals_unsplit(stand_in, vae, x)
    vae.bfloat16()
    assert stand_in.encode(x.bfloat16(), return_dict=False)[0].mean.dtype == torch.bfloat16


def test_the_stand_in_follows_the_weights_and_never_trains():
    run(follows)


def tiles(context):
    vae = build("wan2.1")
    stand_in = split(context, vae)
    vae.enable_tiling(32, 32, 24, 24)
    vae.enable_slicing()
    assert_equals_unsplit(stand_in, vae, pictures("wan2.1", 5)[:, :, :1])
    for call, x in [(stand_in.encode, pictures("wan2.1", 7)), (stand_in.decode, noise(1, 4, 1, 7, 2))]:
        with pytest.raises(harness.PipelineError, match=r"a tile has too few latent rows, 1,.*disable_tiling"):
            call(x)


def test_tiles_are_split_too_unless_they_are_too_low():
    run(tiles)


def refusals(context):
    rank = context.groups["vae"].rank

    def refused(message):
        return pytest.raises(harness.PipelineError, match=message)

    for unsupported in (torch.nn.Linear(1, 1), AutoencoderTiny()):
        with refused(f"cannot split a {type(unsupported).__name__}.*distvae: false"):
            split(context, unsupported.requires_grad_(False))
    with refused("being trained.*requires_grad_"):
        split(context, build("image").requires_grad_())
    with refused("meta device"):
        split(context, build("image").to("meta"))
    with refused("FSDP2 has sharded"):
        split(context, fully_shard(build("image"), mesh=init_device_mesh("cpu", (2,))))
    with refused("ranks 0 and 1 share a VAE but hold different weights"):
        split(context, build("image", seed=rank))

    vae = build("wan2.2")
    stand_in = split(context, vae)
    # One member's mistake stops both, so neither is left waiting.
    with refused("too few latent rows, 1, for a VAE group of 2.*`distvae.size` to at most 1"):
        stand_in.encode(pictures("wan2.2", 2 - rank))
    with refused("40 rows.*stride of 16.*32 or 48"):
        stand_in.encode(noise(1, 3, 1, 40, 16))
    with refused("needs gradients"):
        stand_in.decode(noise(1, 4, 1, 2, 2).requires_grad_(rank == 1))
    with pytest.raises(RuntimeError, match="rank 0 is in `encode`, rank 1 is in `decode`"):
        [stand_in.encode, stand_in.decode][rank](noise(1, 4, 1, 2, 2))
    assert_equals_unsplit(stand_in, vae, pictures("wan2.2", 2))
    vae.requires_grad_()
    with refused("being trained"):
        stand_in.encode(pictures("wan2.2", 2))


def test_what_cannot_work_is_refused_on_all_members():
    run(refusals)
