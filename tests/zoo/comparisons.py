"""A style against stock Lightning, across layouts, and stopped against unbroken."""

import signal

import lightning.pytorch as lightning
import torch

import harness
from harness.training.tensors import gathered, plain_keys
from tests.zoo import habits, memories, models  # noqa: F401 - they fill the zoo

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
STOPS = (2, 4, 7, 9)
"""Batches after which a run is stopped: in the middle of each epoch, and before the first one's validation."""


class Stop(lightning.Callback):
    def __init__(self, batch):
        self.batch = batch

    def on_train_batch_end(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx + 1 == self.batch:
            signal.raise_signal(signal.SIGTERM)


def train(style, hardware, cls=harness.Trainer, *, stop=None, **pipeline):
    """Returns the weights and the last logged values, or nothing if the run was stopped.

    `hardware` makes the Trainer's arguments that say where it runs.
    """
    lightning.seed_everything(0, verbose=False)
    module = style()
    arguments = {"max_epochs": 3, "num_sanity_val_steps": 0, **QUIET, **hardware(), **(style.arguments or {})}
    trainer = cls(callbacks=[Stop(stop)], **arguments, **({"pipeline": pipeline} if pipeline else {}))
    try:
        trainer.fit(module)
    except SystemExit:
        return None
    if "output_dir" in pipeline:
        trainer.save_checkpoint(pipeline["output_dir"] / "ordinary.ckpt")
    return gathered(plain_keys(module.state_dict()), keep=True), dict(trainer.callback_metrics)


def train_in_parts(style, hardware, stops, **pipeline):
    for stop in stops:
        assert train(style, hardware, stop=stop, **pipeline) is None
    return train(style, hardware, **pipeline)


def assert_close(first, second, tolerance, what):
    options = {"rtol": tolerance, "atol": tolerance, "check_device": False}
    torch.testing.assert_close(first, second, **options, msg=lambda text: f"{what}: {text}")


def check_one_process(style, hardware, folder):
    """Returns the result of the unbroken run."""
    unbroken = train(style, hardware)
    if not style.draws:
        assert_close(unbroken, train(style, hardware, lightning.Trainer), 1e-6, "against Lightning")
    assert_close(train_in_parts(style, hardware, STOPS, output_dir=folder), unbroken, 0, "resumed")
    saved = torch.load(folder / "ordinary.ckpt", weights_only=False)["state_dict"]
    assert_close(plain_keys(saved), unbroken[0], 0, "the ordinary checkpoint")
    return unbroken


def train_on_two_ranks(style, hardware, folder):
    layouts = {"ddp": {}, "fsdp": {"fsdp": 2, "wrap": style.wrap}} if style.shards else {"ddp": {}}
    results = {}
    for name, mesh in layouts.items():
        settings = {"plugins": {"mesh": mesh}, "guard": {"timeout": 30}}
        results[name] = train(style, hardware, **settings)
        results[f"{name}, resumed"] = train_in_parts(style, hardware, STOPS[2:3], output_dir=folder / name, **settings)
    return results


def check_two_ranks(style, results, alone):
    if style.per_sample:
        assert_close(results["ddp"][0], alone[0], 1e-5, "DDP against one process")
        validated = alone[1].keys() & {"val", "token"}
        assert_close(*({name: each[1][name] for name in validated} for each in (results["ddp"], alone)), 1e-5, "values")
    if style.shards:
        assert_close(results["fsdp"], results["ddp"], 1e-5, "FSDP2 against DDP")
    for layout in results.keys() & {"ddp", "fsdp"}:
        assert_close(results[f"{layout}, resumed"], results[layout], 0, f"resumed under {layout}")
