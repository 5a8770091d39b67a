"""`harness.run`, and plugins from outside that use nothing but the public names."""

import gc
import json
import os
import signal

import psutil
import pytest
import torch
from lightning.pytorch import Callback

import harness
from harness_plugins.gather_buffer import Blocks
from tests.models import Data, Interrupt, Net, Trace, read_trace
from tests.support import assert_same_weights, pipeline, target

pytestmark = pytest.mark.ranks


def job(folder, devices=2, *, callbacks=(), **sections):
    trainer = {"max_steps": 2, "limit_val_batches": 0, "enable_progress_bar": False, "callbacks": list(callbacks)}
    return json.loads(pipeline(folder, devices, trainer=trainer, **sections).read_text())


def noted(run_folder):
    return [json.loads(path.read_text()) for path in sorted(run_folder.glob("fit/note-*"))]


def note(trainer, **values):
    (harness.context(trainer).folder / f"note-{trainer.global_rank}").write_text(json.dumps(values))


class Outsider(Callback):
    """Does all four jobs in its own way."""

    @harness.hookimpl
    def harness_setup_groups(self, layout):
        layout.add("dp", [[1, 0], [3, 2]])

    @harness.hookimpl
    def harness_batch_sampler(self, batches, rank, size):
        return [harness.Share([batch[rank]], 1, rank, size) for batch in reversed(list(batches))]

    @harness.hookimpl
    def harness_vae_groups(self):
        return [[3, 0], [2, 1]]

    @harness.hookimpl
    def harness_gather_buffer(self, entries, groups):
        self.gathered = entries.all_gather(groups["vae"])
        return self.gathered

    @harness.hookimpl
    def harness_callbacks(self):
        return [self]

    def on_fit_start(self, trainer, module):
        context = harness.context(trainer)
        self.store = context.plugins["gather_buffer"].open(
            context, Blocks(names=("error",), shape=(1,), dtype=torch.float32)
        )

    def on_train_batch_start(self, trainer, *_):
        self.store.add({"error": torch.full((1, 1), float(trainer.global_rank))}, timesteps=0, places=0)

    def on_train_end(self, trainer, module):
        groups = harness.context(trainer).groups
        note(trainer, sp=groups["sp"].ranks, senders=self.gathered.blocks["error"].flatten().tolist())


def test_groups_sampling_gathering_and_vae_groups_are_replaced_from_outside(tmp_path):
    listed = {"mesh": False, "distvae": {}, "gather_buffer": {"by_position": False}}
    source = job(tmp_path, 4, plugins=listed, data=target(Data, shuffle=False), callbacks=[target(Trace)])
    folder = harness.run(source, plugins={"outsider": Outsider()})
    notes = noted(folder)
    assert [each["sp"] for each in notes] == [[0, 2], [1, 3], [0, 2], [1, 3]]
    assert [each["senders"] for each in notes] == [[3, 0], [2, 1], [2, 1], [3, 0]]
    batches = [[row["indices"] for row in read_trace(folder / "fit", rank)] for rank in range(4)]
    assert batches == [[[23], [21]], [[22], [20]]] * 2


class Counts(Callback):
    """Keeps a count that all ranks share, and one that differs by rank."""

    def __init__(self):
        self.shared = self.own = 0

    @harness.hookimpl
    def harness_callbacks(self):
        return [self]

    @harness.hookimpl
    def harness_save_state(self, folder, groups):
        (folder / str(groups["world"].rank)).write_text(str(self.own))

    @harness.hookimpl
    def harness_load_state(self, folder, groups):
        self.own = int((folder / str(groups["world"].rank)).read_text())

    def state_dict(self):
        return {"shared": self.shared}

    def load_state_dict(self, state):
        self.shared = state["shared"]

    def on_train_start(self, trainer, module):
        note(trainer, shared=self.shared, own=self.own)

    def on_train_batch_start(self, trainer, *_):
        self.shared += 1
        self.own += 10 * (trainer.global_rank + 1)


def test_a_stopped_run_continues_with_a_plugins_shared_and_own_state(tmp_path):
    source = job(tmp_path, callbacks=[target(Interrupt, step=2, name="SIGTERM", target=1)])
    counts = Counts()
    with pytest.raises(SystemExit) as stopped:
        harness.run(source, {"trainer.max_steps": 5}, plugins={"counts": counts})
    assert stopped.value.code == 128 + signal.SIGTERM
    folder = harness.run(source, ["trainer.max_steps=5"], plugins={"counts": counts})
    assert noted(folder) == [{"shared": 3, "own": 30}, {"shared": 3, "own": 60}]
    assert counts.shared == 0


def test_a_mapping_and_its_file_train_the_same_weights(tmp_path):
    from_mapping = harness.run(job(tmp_path, 1))
    from_file = harness.run(tmp_path / "job.yaml", [f"output_dir={tmp_path / 'other'}"])
    assert (from_mapping, from_file) == (tmp_path / "run", tmp_path / "other")
    assert_same_weights(from_mapping, from_file)


class Crash:
    @harness.hookimpl
    def harness_callbacks(self):
        raise LookupError("no callbacks today")


def test_a_failure_raises_the_report_which_names_the_plugin(tmp_path):
    with pytest.raises(RuntimeError, match="no callbacks today\nraised by the plugin 'crash' in harness_callbacks"):
        harness.run(job(tmp_path, 1), plugins={"crash": Crash()})


class Garbage:
    def __init__(self, folder):
        self.folder, self.cycle = folder, self

    def __del__(self):
        (self.folder / f"finalised-by-{os.getpid()}").touch()


class Collects(Crash):
    @harness.hookimpl
    def harness_callbacks(self):
        gc.collect()
        super().harness_callbacks()


def test_ranks_leave_their_callers_garbage_alone_and_a_failure_keeps_no_port(tmp_path):
    def ports():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}

    before = ports()
    gc.disable()
    try:
        Garbage(tmp_path)
        with pytest.raises(RuntimeError, match="no callbacks today"):
            harness.run(job(tmp_path, 1), plugins={"collects": Collects()})
        assert ports() == before
        assert not list(tmp_path.glob("finalised-*"))
    finally:
        gc.enable()


class NeedsEMA(Net):
    def on_fit_start(self):
        harness.context(self.trainer).plugins["ema"]


def test_mistakes_raise_pipeline_errors_before_and_after_the_ranks_start(tmp_path):
    with pytest.raises(harness.PipelineError, match="did you mean `lr`"):
        harness.run(job(tmp_path, 1), {"model.lrr": 1})
    with pytest.raises(harness.PipelineError, match="the plugin 'ema' is needed but not on; add `ema:`"):
        harness.run(job(tmp_path, 1, model=target(NeedsEMA)))
