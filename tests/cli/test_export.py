import pytest
import safetensors.torch
import torch

from harness.testing import load_weights
from tests.models import Net
from tests.support import harness_cli, pipeline, run_ok

pytestmark = pytest.mark.ranks


def test_any_module_exports_as_safetensors(tmp_path):
    run_ok(pipeline(tmp_path, plugins={"mesh": {"fsdp": 2}, "ema": {}}, trainer={"max_steps": 3}))
    for pick in ("last", "ema"):
        out = tmp_path / f"{pick}.safetensors"
        assert harness_cli("export", tmp_path / "run", out, "--weights", pick).status == 0
        model = Net()
        model.load_state_dict(safetensors.torch.load_file(out))
        torch.testing.assert_close(dict(model.state_dict()), load_weights(tmp_path / "run", pick), rtol=0, atol=0)

    for arguments, words in [
        ((tmp_path / "run", out), "exists; remove it"),
        ((tmp_path, tmp_path / "new"), "is no run folder"),
        ((tmp_path / "run", tmp_path / "new", "--stage", "train"), "one of fit"),
        ((tmp_path / "run", tmp_path / "new", "--weights", "swa"), "use last, best, ema"),
    ]:
        result = harness_cli("export", *arguments)
        assert (result.status, words in result.output) == (2, True), result.output


def test_a_later_command_that_only_tests_is_warned_of_untrained_weights_and_leaves_the_export(tmp_path):
    run_ok(pipeline(tmp_path, 1, trainer={"max_steps": 3}))
    check = pipeline(tmp_path, 1, stages={"validate": {}})
    assert "set `weights_from: run/fit`" in run_ok(check, cwd=tmp_path)
    assert "weights_from" not in run_ok(check, "weights_from=run/fit", cwd=tmp_path)
    assert harness_cli("export", tmp_path / "run", tmp_path / "out").status == 0
    exported = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(exported, load_weights(tmp_path / "run"), rtol=0, atol=0)


def test_a_stage_that_left_the_pipeline_is_not_the_default(tmp_path):
    run_ok(pipeline(tmp_path, 1, trainer={"max_steps": 1}, stages={"first": {}, "stale": {}}))
    run_ok(pipeline(tmp_path, 1, trainer={"max_steps": 2}, stages={"train": {}}))
    for stage, flags in (("train", []), ("stale", ["--stage", "stale"])):
        assert harness_cli("export", tmp_path / "run", tmp_path / stage, *flags).status == 0
        exported = safetensors.torch.load_file(tmp_path / stage / "model.safetensors")
        torch.testing.assert_close(exported, load_weights(tmp_path / "run" / stage), rtol=0, atol=0)
