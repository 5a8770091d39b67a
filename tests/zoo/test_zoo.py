"""Ordinary modules, each against stock Lightning, across layouts, and stopped against unbroken."""

import multiprocessing
import os
from functools import partial

import pytest
import torch

import harness
from tests.support import free_port
from tests.zoo.base import ZOO
from tests.zoo.comparisons import check_one_process, check_two_ranks, train, train_on_two_ranks

pytestmark = pytest.mark.filterwarnings("ignore")
ONE_CPU, TWO_CPUS = (partial(dict, accelerator="cpu", devices=count) for count in (1, 2))
DEEP_IN_FSDP2 = {
    *("TiedLanguageModel", "AngularMargin", "MixtureOfExpertsInBlocks", "MomentumContrast", "ForcedWeightNorm"),
    *("Variational", "MixedTypes", "ShardsItsTeacher", "GradientPenalty", "EditsRows", "EarlyList", "MaskedGradients"),
    "SharedMatrices",
}
"""Those that rely most on torch's private names, and so run on the oldest torch too."""


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # `seed_everything` sets these, and they are removed again
        monkeypatch.setenv(name, "0")


@pytest.mark.parametrize("style", ZOO.values(), ids=ZOO)
def test_one_process(style, tmp_path, said):
    check_one_process(style, ONE_CPU, tmp_path)
    assert not said


def on_a_rank(style, folder, rank, port):
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.save(train_on_two_ranks(style, TWO_CPUS, folder), folder / f"results-{rank}")
    harness.launch.script.Membership.current.leave()  # a fork runs no exit handlers


@pytest.mark.ranks
@pytest.mark.parametrize(
    "style", [pytest.param(ZOO[name], id=name, marks=[pytest.mark.compat] * (name in DEEP_IN_FSDP2)) for name in ZOO]
)
def test_two_ranks(style, tmp_path):
    alone = train(style, ONE_CPU)  # which also does the imports, once for both ranks
    port, fork = free_port(), multiprocessing.get_context("fork")
    ranks = [fork.Process(target=on_a_rank, args=(style, tmp_path, rank, port)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0]
    check_two_ranks(style, torch.load(tmp_path / "results-0"), alone)
