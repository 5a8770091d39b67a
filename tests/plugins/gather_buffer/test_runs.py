"""Whole runs of the example in the manual."""

import os
import re
import signal
import threading
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.callbacks import LambdaCallback
from safetensors.torch import load_file

import harness
from harness.testing import run_ranks
from harness_plugins.gather_buffer import Entries
from tests.support import Command, harness_cli, read_metrics, wait_until

pytestmark = pytest.mark.ranks

MANUAL = (Path(__file__).parents[3] / "docs" / "gather-buffer.md").read_text()
MODULE, PLUGIN, WRAPPER = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
(PIPELINE,) = re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)
WATCHED = """
import pathlib
import time

from safetensors.torch import save_file


class Watched(Denoiser):
    def on_train_start(self):
        (self.context.folder / "first_step").write_text(str(self.global_step))

    def on_train_batch_start(self, *_):
        if self.global_step == 13 and pathlib.Path("pause").exists():
            pathlib.Path("paused").touch()
            time.sleep(100)

    def on_train_end(self):
        if self.global_rank == 0:
            save_file(self.state_dict(), self.context.folder / "weights.safetensors")
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "denoiser.py").write_text(MODULE + PLUGIN + WATCHED)
    (tmp_path / "denoise.yaml").write_text(PIPELINE)
    return tmp_path


def command(name, *overrides):
    return "run", "denoise.yaml", f"output_dir={name}", "model._target_=denoiser.Watched", *overrides


def run(folder, name, *overrides):
    result = harness_cli(*command(name, *overrides), cwd=folder)
    assert result.status == 0, result.output
    return folder / name / "fit"


def weights(stage):
    return load_file(stage / "weights.safetensors")


def entries(stage):
    rows = (row for row in read_metrics(stage) if "gather_buffer/entries" in row)
    return [row["gather_buffer/entries"] for row in rows]


def test_the_example_is_planned_runs_and_logs(folder):
    assert (
        "memory within 40 steps: 15.4 kB a rank, 30.7 kB a node"
        in harness_cli("plan", "denoise.yaml", cwd=folder).output
    )
    # 8 entries a step in warm-up, then this rank's 4; the epoch's last batch has 2 real samples.
    stage = run(folder, "out", "plugins.gather_buffer.capacity=500")
    assert entries(stage) == [80, 160, 200, 238]
    assert {"fill", "bytes", "error_rms"} < {name.split("/")[-1] for name in read_metrics(stage)[-1]}


def test_a_run_over_the_limit_is_refused_before_it_starts(folder):
    result = harness_cli(*command("out", "plugins.gather_buffer.memory_limit=20kB"), cwd=folder)
    assert result.status == 2
    assert "fits with `storage: int8`, or `capacity: 14`" in result.output


def test_the_example_plugin_goes_on_gathering(folder):
    (folder / "denoise.yaml").write_text(PIPELINE.replace("plugins:", "plugins:\n  denoiser.WithinNode: {}"))
    assert entries(run(folder, "out", "plugins.gather_buffer.warmup_steps=0", "trainer.max_steps=10")) == [80]


class Listener:
    """Wraps the exchange inside the example, and so sees what travels."""

    @harness.hookimpl(wrapper=True)
    def harness_gather_buffer(self):
        self.heard = yield
        return self.heard


def made_by(rank):
    return torch.randn(rank + 1, 3, generator=torch.Generator().manual_seed(rank))


def exchange(context):
    blocks = made_by(context.groups["world"].rank)
    labels = torch.arange(len(blocks))
    entries = Entries({"errors": blocks}, labels.double(), labels, labels, by_position=False)
    stored = context.hook.harness_gather_buffer(entries=entries, step=0, groups=context.groups)
    return stored.blocks["errors"], context.plugins["listener"].heard.blocks["errors"].dtype, entries.blocks["errors"]


@pytest.mark.quick
def test_the_example_wrapper_compresses_what_the_stock_exchange_sends():
    exec(WRAPPER, names := {"harness": harness})
    plugins = {"gather_buffer": {"warmup_steps": 1}, "compressed": names["Compressed"](), "listener": Listener()}
    rounded = torch.cat([made_by(0), made_by(1)]).bfloat16().float()
    for rank, (stored, sent_as, own) in enumerate(run_ranks(exchange, 2, plugins=plugins)):
        torch.testing.assert_close(stored, rounded, rtol=0, atol=0)
        assert sent_as == torch.bfloat16
        assert torch.equal(own, made_by(rank))


def test_in_warm_up_two_ranks_train_like_one_that_accumulates(folder):
    common = ("trainer.max_steps=20", "plugins.gather_buffer.capacity=4")
    two = run(folder, "two", *common, "plugins.gather_buffer.share=node")
    one = run(folder, "one", *common, "trainer.devices=1", "trainer.accumulate_grad_batches=2")
    torch.testing.assert_close(weights(two), weights(one))


@pytest.mark.compat
@pytest.mark.parametrize("share", ["rank", "node"])
def test_a_killed_run_continues_to_the_same_weights(folder, share):
    settings = [f"plugins.gather_buffer.{each}" for each in (f"share={share}", "capacity=4", "warmup_steps=3")]
    settings += ["trainer.devices=3", "trainer.accumulate_grad_batches=2", "trainer.max_steps=20"]
    settings += ["checkpoint.every_n_steps=4"]
    whole = run(folder, "whole", *settings)
    (folder / "pause").touch()
    killed = Command(*command("killed", *settings), cwd=folder)
    wait_until((folder / "paused").exists)
    os.kill(killed.pid, signal.SIGKILL)
    killed.wait()
    (folder / "pause").unlink()
    resumed = run(folder, "killed", *settings)
    assert (resumed / "first_step").read_text() in ("4", "8", "12")
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)


class SlowDisk:
    """Holds back the buffer's writing for three steps, and kills the ranks while that of step 16 is half done."""

    def __init__(self):
        self.steps = threading.Semaphore(0)

    @harness.hookimpl
    def harness_callbacks(self):
        return [LambdaCallback(on_train_batch_start=lambda *_: self.steps.release())]

    @harness.hookimpl(tryfirst=True)
    def harness_defer_state(self, folder):
        self.steps = threading.Semaphore(0)
        return lambda _: self.hold_up(folder)

    def hold_up(self, folder):
        for _ in range(4):
            self.steps.acquire(timeout=10)
        if folder.parents[1].name == "step-00000016.partial":
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_run_killed_while_its_buffer_is_written_continues_from_one_that_was_written_late(folder):
    def job(name, **plugins):
        buffer = {"share": "node", "buckets": 4, "capacity": 4, "warmup_steps": 3}
        sections = {"checkpoint": {"every_n_steps": 8}, "plugins": {"gather_buffer": buffer, **plugins}}
        (folder / "denoise.yaml").write_text(yaml.safe_dump(yaml.safe_load(PIPELINE) | sections))
        return harness_cli(*command(name, "trainer.max_steps=22"), cwd=folder)

    assert job("whole").status == 0
    assert job("killed", **{f"{__name__}.SlowDisk": {}}).status != 0
    assert "Resuming from step 8." in job("killed").output
    torch.testing.assert_close(weights(folder / "killed/fit"), weights(folder / "whole/fit"), rtol=0, atol=0)


def test_another_layout_goes_on_with_all_ranks_entries(folder):
    settings = ("plugins.gather_buffer.warmup_steps=5", "plugins.gather_buffer.capacity=500")
    assert entries(run(folder, "out", *settings, "trainer.max_steps=10")) == [60]
    assert entries(run(folder, "out", *settings, "trainer.max_steps=20", "trainer.devices=1")) == [60, 80 + 40]
