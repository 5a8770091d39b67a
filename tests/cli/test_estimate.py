"""`harness estimate`, against measured runs."""

import pytest
import torch

from tests.cli.measured import CASES, Transformer, estimated, job, measured
from tests.models import Net
from tests.support import harness_cli, pipeline, target

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize("case", [pytest.param(name, marks=[pytest.mark.compat] * (name == "FSDP2")) for name in CASES])
def test_the_figures_are_those_of_a_real_run(tmp_path, case):
    devices, mesh, sections = CASES[case]
    (estimate,) = estimated(job(tmp_path / "dry", devices, mesh, **sections)).values()
    for attempt in range(3):  # the profiler can miss a tensor being freed in another thread, and then reads too high
        real = measured(tmp_path / f"real-{attempt}", devices, mesh, **sections)
        if real["device_bytes"] * 0.85 <= estimate["device_bytes"]:
            break
    assert estimate["parameters"] == sum(each.numel() for each in Transformer().parameters())
    for name, tolerance in {"step_flops": 0.02, "sent_bytes": 0.02, "device_bytes": 0.15}.items():
        assert estimate[name] == pytest.approx(real[name], rel=tolerance), name
    assert estimate["checkpoint_bytes"] == pytest.approx(real["checkpoint_bytes"], rel=0.1)  # each piece has a header
    assert not (tmp_path / "dry/run").exists()


def test_settings_that_it_names_do_fit(tmp_path):
    path = job(tmp_path, 2, {})
    size = f"{estimated(path)['fit']['device_bytes']}B"
    stage = estimated(path, "--gpu-memory", size, status=1)["fit"]
    assert stage["fits"] is False
    assert ["model.activation_checkpointing=true"] in [each["overrides"] for each in stage["fits_with"]]
    assert estimated(path, *stage["fits_with"][0]["overrides"], "--gpu-memory", size)["fit"]["fits"]


class Branching(Net):
    def training_step(self, batch, batch_idx):
        loss = self.errors(batch).mean()
        return loss * 2 if loss > 1 else loss


def test_a_step_that_needs_values_is_named_and_the_other_figures_are_given(tmp_path):
    path = pipeline(tmp_path, model=target(Branching))
    stage = estimated(path)["fit"]
    assert "return loss * 2 if loss > 1 else loss" in stage["problem"]
    assert (stage["device_bytes"], stage["step_flops"]) == (None, None)
    assert stage["checkpoint_bytes"] == pytest.approx(3 * 4 * stage["parameters"], rel=0.01)
    result = harness_cli("estimate", path, "--gpu-memory", "80GB")
    assert result.status == 1
    assert "whether it fits 80.00 GB is not known" in result.output


class Huge(Net):
    def __init__(self):
        with torch.device("meta"):
            super().__init__(width=2**17)


def test_a_model_larger_than_the_machine_is_estimated(tmp_path):
    stage = estimated(pipeline(tmp_path, 8, model=target(Huge), plugins={"mesh": {"fsdp": 8, "wrap": ["Block"]}}))[
        "fit"
    ]
    assert stage["problem"] is None
    assert stage["by_kind"]["state_bytes"]["weights"] == pytest.approx(4 * stage["parameters"] / 8, rel=0.01)


def test_a_size_without_a_unit_is_refused(tmp_path):
    result = harness_cli("estimate", pipeline(tmp_path), "--gpu-memory", "80")
    assert (result.status, "such as 80GB" in result.output) == (2, True)
