import pytest
import torch
from diffusers import WanPipeline

from harness.testing import run_ranks
from harness_plugins.video.wan.codec import Codec
from harness_plugins.video.wan.sources import Sources
from harness_plugins.video.wan.text import Texts, embed
from tests.plugins.video import tiny

KINDS = ["2.1", "2.2", "frames"]


def vae_of(kind):
    torch.manual_seed(0)
    return Sources(None, vae=tiny.FRAME_VAE).load_vae() if kind == "frames" else tiny.wan_vae(kind)


def video(seed=0):
    return torch.rand(2, 3, 13, 32, 16, generator=torch.Generator().manual_seed(seed)) * 2 - 1


@pytest.mark.parametrize("kind", ["2.1", "2.2"])
def test_wan_latents_are_normalised_means_and_decode_in_pieces_to_the_whole(kind):
    vae = vae_of(kind)
    means = vae.encode(video()).latent_dist.mean
    mean, std = (torch.tensor(vae.config[name]).view(4, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    latents = Codec(vae).encode(video())
    torch.testing.assert_close(latents, (means - mean) / std)
    pieces = list(Codec(vae).decode(latents.split([1, 2, 1], dim=2)))
    assert [piece.shape[2] for piece in pieces] == [1, 8, 4]
    torch.testing.assert_close(torch.cat(pieces, dim=2), vae.decode(means).sample, atol=1e-4, rtol=0)


def test_a_frame_vae_is_shifted_and_scaled_as_diffusers_pipelines_do():
    vae = vae_of("frames")
    means = vae.encode(video()[:, :, 3]).latent_dist.mean
    latents = Codec(vae).encode(video())
    torch.testing.assert_close(latents[:, :, 3], (means - 0.1) * 2)
    torch.testing.assert_close(next(Codec(vae).decode([latents]))[:, :, 3], vae.decode(means).sample.clamp(-1, 1))


def there_and_back(codec, seed):
    latents = codec.encode(video(seed)[:1, :, :5])
    return latents, torch.cat(list(codec.decode(latents.split(1, dim=2))), dim=2)


def through_the_group(context):
    return [there_and_back(Codec.shared(vae_of(kind), context), context.groups["world"].rank) for kind in KINDS]


@pytest.mark.ranks
def test_a_vae_group_gives_each_member_its_own_result():
    expected = [[there_and_back(Codec(vae_of(kind)), rank) for kind in KINDS] for rank in range(2)]
    found = run_ranks(through_the_group, 2, plugins={"distvae": {"size": 2}})
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_captions_are_embedded_as_the_stock_pipeline_does(wan21):
    captions = ["a  red\nwave", "", "blurred " * 600, "a red &amp; blue wave"]
    expected, _ = WanPipeline.from_pretrained(wan21).encode_prompt(captions, max_sequence_length=512)
    cpu = torch.device("cpu")
    embeddings = embed(*Sources(str(wan21)).load_text_encoder(torch.float32), captions, cpu)
    torch.testing.assert_close(Texts(embeddings, 8, cpu)(captions), expected)
