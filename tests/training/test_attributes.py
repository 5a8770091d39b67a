"""Tensors that a module keeps as plain attributes, in the odd forms that ordinary operations give them."""

import pytest
import torch
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

import harness

FORMS = {
    "a column of one row": lambda row: row[None][:, 0],
    "an empty column": lambda row: row[None][:0, 0],
    "an expanded scalar": lambda row: row.sum().expand(1),
    "a conjugate": lambda row: torch.fft.fft(row).conj(),
    "the imaginary part of a conjugate": lambda row: torch.fft.fft(row)[1:2].conj().imag,
}


class Remembering(LightningModule):
    """Each step's loss depends on what the step before it has kept."""

    def __init__(self, form):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(4))
        self.form = form
        self.kept = FORMS[form](torch.arange(4.0))

    def training_step(self, batch):
        loss = ((self.weight * batch).sum() - self.kept.sum().abs()) ** 2
        self.kept = FORMS[self.form](batch[0])
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(module, steps, folder):
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = harness.Trainer(accelerator="cpu", max_steps=steps, pipeline={"output_dir": folder, "seed": 0}, **options)
    trainer.fit(module, DataLoader(torch.rand(6, 4, generator=torch.Generator().manual_seed(0))))
    return module.weight.detach()


@pytest.mark.parametrize("form", FORMS)
def test_a_resume_restores_a_view_of_any_kind(tmp_path, form):
    fit(Remembering(form), 2, tmp_path / "resumed")
    assert torch.equal(fit(Remembering(form), 4, tmp_path / "resumed"), fit(Remembering(form), 4, tmp_path / "whole"))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_does_not_stop_training(tmp_path):
    plain, module = Remembering("a conjugate"), Remembering("a conjugate")
    module.ragged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    assert torch.equal(fit(module, 2, tmp_path / "nested"), fit(plain, 2, tmp_path / "plain"))
