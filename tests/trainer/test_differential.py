"""Random arguments and module styles under Lightning's Trainer and ours: the same hooks, values and weights."""

import random

import lightning.pytorch
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, StochasticWeightAveraging

import harness
from tests.trainer.styles import STYLES, Fetching, Manual, Plain, Rows, Several, Streaming, recording

pytestmark = pytest.mark.filterwarnings("ignore")


def draw_arguments(pick, style):
    arguments = {
        **pick([{"max_epochs": 3}, {"max_steps": 7}, {"max_steps": 12, "max_epochs": 2},
                {"max_epochs": 4, "min_epochs": 3}]),
        **pick([{}, {}, {"check_val_every_n_epoch": 2}, {"val_check_interval": 2}, {"limit_val_batches": 0},
                {"val_check_interval": 3, "check_val_every_n_epoch": None},
                *[{"val_check_interval": 0.5}] * (style is not Streaming)]),
        **pick([{}, {}, {"limit_train_batches": 4}, {"limit_test_batches": 2, "limit_predict_batches": 1}]),
        "num_sanity_val_steps": pick([0, 2, -1]),
        "log_every_n_steps": pick([1, 2, 3]),
        "reload_dataloaders_every_n_epochs": pick([0, 0, 1, 2]),
        "precision": pick([32, 32, "bf16-mixed", 64]),
        "inference_mode": pick([True, False]),
    }  # fmt: skip
    if style is not Manual:
        arguments |= {"accumulate_grad_batches": pick([1, 1, 2, 3]), "gradient_clip_val": pick([None, 0.1])}
    return arguments


def observe(cls, seed, folder):
    pick, events, logger = random.Random(seed).choice, [], Rows()
    style = STYLES[seed % len(STYLES)]
    torch.manual_seed(seed)
    model = recording(style, events)(*pick([(20, 4), (23, 4), (17, 3)]))
    monitor = "val/dataloader_idx_0" if style is Several else "val"
    callbacks = [
        recording(Callback, events)(),
        ModelCheckpoint(folder, save_top_k=-1, every_n_train_steps=pick([None, 2])),
        *pick([[], [EarlyStopping(monitor, min_delta=0.3, patience=1, strict=False)], [LearningRateMonitor()]]),
        *pick([[], [], [StochasticWeightAveraging(0.01, 1, 1)] * (style is Plain)]),
    ]
    arguments = draw_arguments(pick, style)
    calls = ["fit", *pick([["test", "predict"], ["validate", "fit"], ["predict", "validate", "test"]])]
    # Lightning itself fails on these: a metric keeps the tensors of inference mode, and no batch is cast for the step.
    arguments["inference_mode"] &= calls[-1] != "fit"
    arguments["precision"] = 32 if style is Fetching else arguments["precision"]
    trainer = cls(accelerator="cpu", logger=logger, callbacks=callbacks, enable_progress_bar=False, **arguments)
    results = []
    for call in calls:
        if call == "fit" and results:
            trainer.fit_loop.max_epochs += 1
            trainer.fit_loop.epoch_loop.max_steps += 3 * (trainer.max_steps > 0)
        results.append([getattr(trainer, call)(model) or [], dict(trainer.callback_metrics)])
    values = {"results": results, "logged": logger.rows}
    return events, sorted(path.name for path in folder.glob("*")), values, model.state_dict()


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.compat] * (n < 14)) for n in range(70)])
def test_both_trainers_do_the_same(tmp_path, seed):
    stock_hooks, stock_files, stock_values, stock_weights = observe(lightning.pytorch.Trainer, seed, tmp_path / "stock")
    hooks, files, values, weights = observe(harness.Trainer, seed, tmp_path / "ours")
    assert len(hooks) > 100
    assert hooks == stock_hooks
    assert files == stock_files
    torch.testing.assert_close(values, stock_values, rtol=1e-5, atol=1e-6)  # our sums are in double precision
    torch.testing.assert_close(weights, stock_weights, rtol=0, atol=0)
