"""Padding counts for nothing: the gradient and the logged loss of real runs, against arithmetic done by hand."""

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

import harness
from harness_plugins.video import VideoDiffusion
from tests.plugins.video import tiny
from tests.support import read_metrics

pytestmark = pytest.mark.ranks

LENGTHS = [4, 1, 3]
LATENTS = torch.randn(3, 4, 4, 2, 2, generator=torch.Generator().manual_seed(0))
GAIN = 0.5


class Gain(torch.nn.Module):
    """Its velocity is its input times one parameter."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(GAIN))

    def forward(self, frames, timesteps, text, attention):
        self.saw = (
            frames.unflatten(2, (-1, 2, 2))[:, :, :, 1].flatten(2, 3),
            timesteps.unflatten(1, (-1, 2, 2))[:, :, 1],
        )
        return self.gain * frames


class Recorded(VideoDiffusion):
    def configure_model(self):
        if not hasattr(self, "transformer"):
            self.transformer = Gain()

    def on_before_optimizer_step(self, optimizer):
        context = harness.context(self.trainer)
        record = (context.batch.indices, context.batch.count, self.transformer.saw, self.transformer.gain.grad)
        torch.save(record, context.folder / f"record-{self.global_rank}.pt")


class Three(LightningDataModule):
    def __init__(self, batch_size: int):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(range(3), self.batch_size, collate_fn=collate)


def collate(indices):
    return {
        "latents": LATENTS[indices],
        "valid": torch.arange(4) < torch.tensor(LENGTHS)[indices, None],
        "shot": torch.zeros(len(indices), 4, dtype=torch.long),
        "captions": [[""]] * len(indices),
        "embeddings": {},
    }


@pytest.mark.parametrize(("batch_size", "split"), [(2, False), (4, True)], ids=["whole", "split"])
def test_the_gradient_and_the_logged_loss_are_those_of_the_real_frames_of_the_real_samples(tmp_path, batch_size, split):
    model = {
        "transformer": tiny.TRANSFORMER,
        "vae": tiny.FRAME_VAE,
        "block_frames": 2,
        "flow": {"weighting": "uniform"},
    }
    folder = harness.run(
        {
            "output_dir": str(tmp_path / "run"),
            "plugins": {"shard_padding": {"split": split}},
            "model": {"_target_": f"{__name__}.Recorded", **model},
            "data": {"_target_": f"{__name__}.Three", "batch_size": batch_size},
            "trainer": {
                "accelerator": "cpu",
                "devices": 2,
                "max_steps": 1,
                "log_every_n_steps": 1,
                "limit_val_batches": 0,
            },
        }
    )
    records = [torch.load(folder / "fit" / f"record-{rank}.pt") for rank in range(2)]
    assert [(len(indices), count) for indices, count, *_ in records] == [(2, 2), (2, 1)]

    losses, slopes = [], []
    for indices, count, (inputs, timesteps), _ in records:
        for row, index in enumerate(indices[:count]):
            frames = LENGTHS[index]
            x, z, s = LATENTS[index, :, :frames], inputs[row, :, :frames], timesteps[row].flatten()[:frames] / 1000
            miss = GAIN * z - (z - x) / s[:, None, None]  # z = x + s v
            losses.append(miss.square().mean())
            slopes.append((2 * miss * z).mean())
    assert [gradient.item() for *_, gradient in records] == pytest.approx([sum(slopes).item() / 3] * 2, abs=1e-5)
    (logged,) = [line["loss"] for line in read_metrics(folder / "fit") if "loss" in line]
    assert logged == pytest.approx(sum(losses).item() / 3, abs=1e-5)
