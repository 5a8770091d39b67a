"""Other versions of torch, and machines that have GPUs."""

import ctypes
import multiprocessing
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import torch

import harness
from harness.compat import cuda, versions
from harness.testing import run_ranks
from tests.support import pipeline, run_ok

ROOT = Path(__file__).parent.parent
DRIVER = """
static int started;
int cuInit(unsigned flags) { started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return started ? 0 : 3; /* CUDA_ERROR_NOT_INITIALIZED */ }
"""


@pytest.mark.ranks
def test_an_untested_torch_gets_one_line_of_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "NEWEST_TORCH", (2, 7))
    output = run_ok(pipeline(tmp_path, trainer={"max_steps": 1}))
    assert output.count(f"warning: torch {torch.__version__} is newer than the newest tested version, 2.7") == 1


@pytest.mark.parametrize(("version", "untested"), [("2.8.0a0+5228986c39.nv25.06", 0), ("2.16.1", 0), ("3.0.0.dev1", 1)])
def test_versions_are_compared_as_numbers(monkeypatch, version, untested):
    monkeypatch.setattr(torch, "__version__", version)
    assert bool(versions.untested_torch()) == untested


def test_the_declared_floors_are_the_tested_ones():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"torch>={versions.dotted(versions.OLDEST_TORCH)}" in project["dependencies"]
    assert project["requires-python"] == f">={versions.dotted(versions.OLDEST_PYTHON)}"


def states_of(library):
    states = [cuda.driver_is_started()]
    driver = ctypes.CDLL(library)
    states.append(cuda.driver_is_started())
    driver.cuInit(0)
    return [*states, cuda.driver_is_started()]


@pytest.mark.skipif(not shutil.which("cc") or torch.version.cuda is not None, reason="builds a stand-in for the driver")
def test_a_started_driver_is_told_from_one_that_is_only_loaded(tmp_path):
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "driver.so", "-x", "c", "-"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(states_of, [str(tmp_path / "driver.so")]) == [False, False, True]


@pytest.mark.ranks
@pytest.mark.compat
def test_beside_a_started_driver_cpu_ranks_are_spawned_and_still_take_local_functions(spawned, monkeypatch):
    monkeypatch.setattr(harness, "only_in_a_fork", True, raising=False)
    offset = 10

    def work(context):
        import harness

        context.groups["world"].all_reduce(total := torch.ones(()))
        return offset + total.item(), hasattr(harness, "only_in_a_fork")

    assert run_ranks(work, 2) == [(12, False)] * 2


@pytest.mark.ranks
def test_what_cannot_be_handed_to_a_spawned_rank_is_refused(spawned):
    with pytest.raises(harness.PipelineError, match="does not pickle"):
        run_ranks(print, 1, args=[(each for each in "a generator")])
