import logging
import os

os.environ["OMP_NUM_THREADS"] = "1"
if "HARNESS_TEST_HUB" not in os.environ:  # torch's store asks DNS for the name of each peer, even on the loopback
    os.environ["RES_OPTIONS"] = "attempts:0"
os.environ["WANDB_MODE"] = "offline"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or `datasets` reports each load to a server, even of local files
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # as the command line does, so that CPU ranks can still be forked
for name in list(os.environ):  # within a cluster's job, the tests' runs would join it, or requeue it
    if name.startswith(("SLURM_", "TORCHELASTIC_", "MASTER_")) or name.endswith(("RANK", "WORLD_SIZE")):
        del os.environ[name]

import pytest
import torch

from harness.launch.processes import Processes
from harness.training.lightning.launchers import ScriptLauncher, SpawnLauncher


def pytest_addoption(parser):
    parser.addoption("--spawn", action="store_true", help="spawn all ranks, as on GPUs, which takes far longer")
    parser.addoption("--rehearse", action="store_true", help="run the `gpu` tests that take `device` on the CPU")


def pytest_collection_modifyitems(config, items):
    # These depend on torch's flight recorder and autograd's threads, which forks inherit once this process trains.
    items.sort(key=lambda item: item.path.name != "test_guard.py")
    for item in items:
        if item.get_closest_marker("gpu"):  # most of these start ranks, and none is quick
            item.add_marker(pytest.mark.ranks)
        if item.get_closest_marker("gpu") and not torch.cuda.device_count():
            given = getattr(item, "callspec", None) and "device" in item.callspec.params
            if given or not (config.getoption("--rehearse") and "device" in item.fixturenames):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """`make quick` goes by the marker `ranks`, so a test without it cannot start any."""

    def refuse(*_, **__):
        raise AssertionError(f"{item.name} starts ranks; mark it with @pytest.mark.ranks")

    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("ranks"):
            patch.setattr(Processes, "__init__", refuse)
            patch.setattr(ScriptLauncher, "launch", refuse)
            patch.setattr(SpawnLauncher, "launch", refuse)
        return (yield)


@pytest.fixture
def device(request):
    return "cpu" if request.config.getoption("--rehearse") else "cuda"


@pytest.fixture
def spawned(monkeypatch):
    """From here on, ranks start as they do on GPUs."""
    monkeypatch.setattr("harness.compat.cuda.driver_is_started", lambda: True)


@pytest.fixture(autouse=True)
def start_method(request):
    if request.config.getoption("--spawn") or request.node.get_closest_marker("spawn"):
        request.getfixturevalue("spawned")


@pytest.fixture
def said():
    """The warnings that the core logs in this process, as they come."""
    lines, handler, logger = [], logging.Handler(logging.WARNING), logging.getLogger("harness")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)
