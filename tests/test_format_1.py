"""What the first release wrote, and the paths that it documented or stored, must keep working."""

import json
import os
import shutil
from pathlib import Path
from pkgutil import resolve_name

import pytest

from harness.testing import load_weights
from tests.support import harness_cli, read_metrics, run_ok

FIXTURE = Path(__file__).parent / "fixtures" / "format-1-video"
# Where the first release defined each class that a pipeline can name, which is the path that `stage.json` holds.
STORED_PATHS = (Path(__file__).parent / "fixtures" / "format-1-class-paths.txt").read_text().splitlines()


@pytest.mark.ranks
@pytest.mark.compat
def test_a_stopped_video_run_continues_as_the_first_release_continued_it(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    for clip in (tmp_path / "clips").iterdir():
        os.utime(clip, (10**9, 10**9))
    output = run_ok("job.yaml", cwd=tmp_path, env={"XDG_CACHE_HOME": tmp_path / "cache"})
    for words in ("Stage vae is finished", "Stage encode is finished", "Resuming from step 3"):
        assert words in output
    assert "starts again" not in output

    rows, train = read_metrics(tmp_path / "run/train"), tmp_path / "run/train"
    found = {
        "losses": [row["loss"] for row in rows],
        "buffer's rms": [row["gather_buffer/latent_rms"] for row in rows],
        "bias": load_weights(train)["transformer.proj_out.bias"][:4].tolist(),
        "average": load_weights(train, "ema")["transformer.proj_out.bias"][:4].tolist(),
    }
    for name, expected in json.loads((tmp_path / "expected.json").read_text()).items():
        assert found[name] == pytest.approx(expected, abs=1e-4), name


def test_its_folder_exports_as_it_is(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    assert harness_cli("export", "run", "out", cwd=tmp_path).status == 0
    assert json.loads((tmp_path / "out/config.json").read_text())["attention_head_dim"] == 6


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("line", STORED_PATHS)
def test_a_stored_path_still_leads_to_its_public_name(line):
    public, stored = line.split()
    assert resolve_name(stored) is resolve_name(public)


@pytest.mark.ranks
def test_a_fork_reads_frozen_weights_from_their_source_though_the_built_ones_are_nearly_alike(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    for clip in (tmp_path / "clips").iterdir():
        os.utime(clip, (10**9, 10**9))
    changes = ["output_dir=fork", "stages.vae=null", "stages.encode.weights_from.vae=run/vae"]
    changes += ["trainer.devices=1", "trainer.max_steps=4"]
    changes += ["stages.train.weights_from=null", "stages.train.ckpt_path=run", "stages.train.trainer.callbacks=[]"]
    run_ok("job.yaml", *changes, cwd=tmp_path, env={"XDG_CACHE_HOME": tmp_path / "cache"})
    source, fork = load_weights(tmp_path / "run/vae"), load_weights(tmp_path / "fork/train")
    assert source
    assert all(fork[key].equal(each) for key, each in source.items())
