"""Ordinary modules, each against stock Lightning, across layouts, and stopped against unbroken."""

import multiprocessing
import os
import signal

import lightning.pytorch as lightning
import pytest
import torch

import harness
from harness.training.tensors import gathered, plain_keys
from tests.support import free_port
from tests.zoo import habits, memories, models  # noqa: F401 - they fill the zoo
from tests.zoo.base import ZOO

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
STOPS = (2, 4, 7, 9)
"""Batches after which a run is stopped: in the middle of each epoch, and before the first one's validation."""
DEEP_IN_FSDP2 = {
    *("TiedLanguageModel", "AngularMargin", "MixtureOfExpertsInBlocks", "MomentumContrast", "ForcedWeightNorm"),
    *("Variational", "MixedTypes", "ShardsItsTeacher", "GradientPenalty", "EditsRows", "EarlyList", "MaskedGradients"),
    "SharedMatrices",
}
"""Those that rely most on torch's private names, and so run on the oldest torch too."""


class Stop(lightning.Callback):
    def __init__(self, batch):
        self.batch = batch

    def on_train_batch_end(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx + 1 == self.batch:
            signal.raise_signal(signal.SIGTERM)


def train(style, cls=harness.Trainer, *, devices=1, stop=None, **pipeline):
    """Returns the weights and the last logged values, or nothing if the run was stopped."""
    lightning.seed_everything(0, verbose=False)
    module = style()
    arguments = {"max_epochs": 3, "num_sanity_val_steps": 0, "accelerator": "cpu", **QUIET, **(style.arguments or {})}
    trainer = cls(devices=devices, callbacks=[Stop(stop)], **arguments, **({"pipeline": pipeline} if pipeline else {}))
    try:
        trainer.fit(module)
    except SystemExit:
        return None
    if "output_dir" in pipeline:
        trainer.save_checkpoint(pipeline["output_dir"] / "ordinary.ckpt")
    return gathered(plain_keys(module.state_dict()), keep=True), dict(trainer.callback_metrics)


def train_in_parts(style, stops, **arguments):
    for stop in stops:
        assert train(style, stop=stop, **arguments) is None
    return train(style, **arguments)


def assert_close(first, second, tolerance, what):
    torch.testing.assert_close(first, second, rtol=tolerance, atol=tolerance, msg=lambda text: f"{what}: {text}")


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # `seed_everything` sets these, and they are removed again
        monkeypatch.setenv(name, "0")


@pytest.mark.parametrize("style", ZOO.values(), ids=ZOO)
def test_one_process(style, tmp_path, said):
    unbroken = train(style)
    if not style.draws:
        assert_close(unbroken, train(style, lightning.Trainer), 1e-6, "against Lightning")
    assert_close(train_in_parts(style, STOPS, output_dir=tmp_path), unbroken, 0, "resumed")
    assert not said
    assert_close(
        plain_keys(torch.load(tmp_path / "ordinary.ckpt", weights_only=False)["state_dict"]), unbroken[0], 0, ""
    )


def on_a_rank(style, folder, rank, port):
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    layouts = {"ddp": {}, "fsdp": {"fsdp": 2, "wrap": style.wrap}} if style.shards else {"ddp": {}}
    results = {}
    for name, mesh in layouts.items():
        settings = {"devices": 2, "plugins": {"mesh": mesh}, "guard": {"timeout": 30}}
        results[name] = train(style, **settings)
        results[f"{name}, resumed"] = train_in_parts(style, STOPS[2:3], output_dir=folder / name, **settings)
    torch.save(results, folder / f"results-{rank}")
    harness.launch.script.Membership.current.leave()  # a fork runs no exit handlers


@pytest.mark.ranks
@pytest.mark.parametrize(
    "style", [pytest.param(ZOO[name], id=name, marks=[pytest.mark.compat] * (name in DEEP_IN_FSDP2)) for name in ZOO]
)
def test_two_ranks(style, tmp_path):
    alone = train(style)  # which also does the imports, once for both ranks
    port, fork = free_port(), multiprocessing.get_context("fork")
    ranks = [fork.Process(target=on_a_rank, args=(style, tmp_path, rank, port)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0]
    results = torch.load(tmp_path / "results-0")

    if style.per_sample:
        assert_close(results["ddp"][0], alone[0], 1e-5, "DDP against one process")
        validated = alone[1].keys() & {"val", "token"}
        assert_close(*({name: each[1][name] for name in validated} for each in (results["ddp"], alone)), 1e-5, "values")
    if style.shards:
        assert_close(results["fsdp"], results["ddp"], 1e-5, "FSDP2 against DDP")
    for layout in results.keys() & {"ddp", "fsdp"}:
        assert_close(results[f"{layout}, resumed"], results[layout], 0, f"resumed under {layout}")
