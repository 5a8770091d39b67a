import copy

import pytest
import torch
from lightning.pytorch import LightningModule

from tests.manual import blocks, form
from tests.models import Data, Net
from tests.support import harness_cli, pipeline, target

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize(
    ("devices", "plugins"),
    [(3, {}), (4, {"mesh": {"sp": 2, "fsdp": 2}}), (2, {"shard_padding": {"split": True}})],
    ids=str,
)
def test_an_ordinary_module_agrees_with_one_process(tmp_path, devices, plugins):
    stages = {"first": {}, "second": {"weights_from": "first", "trainer": {"accumulate_grad_batches": 2}}}
    result = harness_cli(
        "verify", pipeline(tmp_path, devices, data=target(Data, size=11), plugins=plugins, stages=stages)
    )
    assert result.status == 0, result.output
    assert "agrees with one process" in result.output
    assert not (tmp_path / "run").exists()
    assert "\n".join(form(blocks("training.md", "text")[0])) in "\n".join(form(result.output))


class Biased(Net):
    def training_step(self, batch, batch_idx):
        return self.errors(batch).mean() + self.global_rank * self.net[3].bias.sum()


@pytest.mark.quick
def test_a_loss_that_depends_on_the_rank_fails_with_its_parameter(tmp_path):
    result = harness_cli("verify", pipeline(tmp_path, model=target(Biased)))
    assert result.status == 1
    assert "at step 0, first in the gradient of net.3.bias" in result.output
    assert "depends on the rank" in result.output


class Matching(Net):
    """Learns from a copy of itself that is `gap` away, so its gradient is a difference of near-equal terms."""

    def __init__(self, gap: float, bias: float = 0.0):
        super().__init__()
        self.bias, self.teacher = bias, copy.deepcopy(self.net).requires_grad_(False)
        self.teacher[3].weight.mul_(1 + gap)

    def training_step(self, batch, batch_idx):
        # Each replica rounds in its own way, as kernels do for batches of another shape.
        rounded = batch["x"] * (1 + 2**-23 * self.global_rank)
        loss = (self.net(rounded) - self.teacher(batch["x"])).square().mean()
        return loss * (1 + self.bias * self.global_rank)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"gap": 1e-3}, "cannot be compared to 1e-05"),
        ({"gap": 1e-3, "bias": 2e-4}, "cannot be compared to 1e-05"),
        ({"gap": 1e-3, "bias": 0.02}, "The layout changes the result"),
        ({"gap": 1.0, "bias": 2e-4}, "The layout changes the result"),
    ],
    ids=["rounding", "a fault that rounding hides", "a fault beside rounding", "a small fault"],
)
def test_rounding_is_named_as_a_cause_but_passes_nothing(tmp_path, model, words):
    result = harness_cli("verify", pipeline(tmp_path, model=target(Matching, **model)), "--steps", 1)
    assert result.status == 1, result.output
    assert words in result.output


class Spectral(Net):
    """Its loss and the real part of its gradient are the same on all ranks, but the imaginary part is not."""

    def __init__(self):
        super().__init__()
        self.filter = torch.nn.Parameter(torch.zeros(2, dtype=torch.complex64))

    def training_step(self, batch, batch_idx):
        return self.net(batch["x"]).square().mean() + (self.filter.real + self.global_rank * self.filter.imag).sum()


def test_a_difference_in_an_imaginary_part_is_found(tmp_path):
    result = harness_cli("verify", pipeline(tmp_path, model=target(Spectral)), "--steps", 1)
    assert result.status == 1, result.output
    assert "The layout changes the result" in result.output
    assert "filter" in result.output


def test_dropout_is_named_as_the_likely_cause(tmp_path):
    result = harness_cli("verify", pipeline(tmp_path, model=target(Net, dropout=0.5)))
    assert result.status == 1
    assert "Likely causes:\n  - the model has Dropout layers" in result.output


class Casting(Net):
    """Computes in the type of its weights, whichever that is."""

    def errors(self, batch):
        return (self.net(batch["x"].to(self.net[0].weight.dtype)).squeeze(1).float() - batch["y"]) ** 2


@pytest.mark.parametrize(("fsdp", "tolerance"), [(2, "0.05"), (1, "1e-05")])
def test_the_tolerance_allows_for_weights_that_are_gathered_in_16_bits(tmp_path, fsdp, tolerance):
    plugins = {"mesh": {"fsdp": fsdp, "param_dtype": "bfloat16"}}
    result = harness_cli("verify", pipeline(tmp_path, model=target(Casting), plugins=plugins), "--steps", "1")
    assert result.status == 0, result.output
    assert f"agrees with one process to {tolerance}." in result.output


class Hasty(Net):
    """Turns TF32 on, as many modules do, and checks that it is off where it computes."""

    def on_fit_start(self):
        torch.set_float32_matmul_precision("medium")
        torch.backends.cudnn.allow_tf32 = True

    def training_step(self, batch, batch_idx):
        assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, False)
        return super().training_step(batch, batch_idx)


@pytest.mark.compat
def test_tf32_is_off_on_both_sides(tmp_path):
    result = harness_cli("verify", pipeline(tmp_path, model=target(Hasty)), "--steps", 1)
    assert result.status == 0, result.output


def test_dropout_can_be_turned_off_on_both_sides(tmp_path):
    result = harness_cli("verify", pipeline(tmp_path, model=target(Net, dropout=0.5)), "--no-dropout")
    assert result.status == 0, result.output


class Adversarial(LightningModule):
    def __init__(self, bias: float = 0.0):
        super().__init__()
        self.automatic_optimization, self.bias = False, bias
        self.generator, self.critic = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)

    def training_step(self, batch):
        for sign, optimizer in zip((1, -1 - self.bias * self.global_rank), self.optimizers(), strict=True):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(
                    sign * (self.critic(self.generator(batch["x"]))[:, 0] - batch["y"]).square().mean()
                )
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(each.parameters(), 0.01) for each in (self.generator, self.critic)]


@pytest.mark.parametrize(("fsdp", "bias"), [(1, 0.0), (2, 0.0), (1, 1.0)], ids=["ddp", "fsdp", "wrong"])
def test_each_optimizer_of_manual_optimization_is_compared(tmp_path, fsdp, bias):
    path = pipeline(tmp_path, model=target(Adversarial, bias=bias), plugins={"mesh": {"fsdp": fsdp}})
    result = harness_cli("verify", path, "--steps", 4)
    assert result.status == bias, result.output
    assert ("at step 1, first in the gradient of critic" if bias else "agrees with one process") in result.output
