"""The two Wan pipelines at full size, from their configs alone."""

import pytest

from tests.cli.measured import estimated
from tests.plugins.video.full_size import save_configs

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize(("name", "nodes", "billions"), [("wan-1.3b-lora", 1, 1.4), ("wan-5b", 4, 5.0)])
def test_every_stage_fits_80_gb(tmp_path, name, nodes, billions):
    overrides = (f"model.pretrained={save_configs(tmp_path, name)}", f"trainer.num_nodes={nodes}")
    stages = estimated(name, *overrides, "--gpu-memory", "80GB")
    assert {(stage["fits"], stage["problem"]) for stage in stages.values()} == {(True, None)}
    assert stages["train"]["parameters"] > billions * 0.99e9
    assert stages["train"]["by_kind"]["step_flops"]["attention"] > 1e14
