"""What lets a job grow: no traffic with the store in a steady step, and enough open files."""

import json
import multiprocessing
import resource
import threading
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

import harness
from harness.launch import limits
from harness.pipeline import PipelineError
from harness.testing import run_ranks
from tests.models import Data, Net
from tests.support import pipeline, run_ok, target

pytestmark = pytest.mark.ranks


class Talkative(Net):
    """Makes other calls in the last batch of a step than in the rest."""

    def training_step(self, batch, batch_idx):
        world = harness.context(self.trainer).groups["world"]
        world.send(torch.ones(2), dst=1) if world.rank == 0 else world.recv(torch.ones(2), src=0)
        return super().training_step(batch, batch_idx)

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", self.net[0].weight.grad.norm(), sync_dist=True)


class CountsRequests(Callback):
    """Stands between the main thread and the store, and notes the step of each request."""

    def on_train_start(self, trainer, module):
        self.trainer, self.steps = trainer, []
        board = trainer.world.guard.board
        board.store = Spy(board.store, lambda: self.steps.append(trainer.global_step))

    def on_train_epoch_end(self, trainer, module):
        Path(trainer.default_root_dir, f"requests-{trainer.global_rank}").write_text(json.dumps(self.steps))


class Spy:
    def __init__(self, store, note):
        self.store, self.note = store, note

    def __getattr__(self, name):
        if threading.current_thread() is threading.main_thread():
            self.note()
        return getattr(self.store, name)


@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_steady_step_makes_no_request_to_the_store(tmp_path, accumulation):
    trainer = {"max_epochs": 1, "accumulate_grad_batches": accumulation, "limit_val_batches": 0}
    trainer["callbacks"] = [target(CountsRequests)]
    run_ok(pipeline(tmp_path, model=target(Talkative), data=target(Data, size=32 * accumulation), trainer=trainer))
    for rank in range(2):
        steps = set(json.loads((tmp_path / f"run/fit/requests-{rank}").read_text()))
        assert 0 in steps
        assert steps <= {0, 1, 8}  # the first step, and the end of the epoch


def test_changing_shapes_leave_no_keys_behind():
    def work(context):
        group, keys = context.groups["world"], []
        for size in range(1, 41):
            group.all_reduce(torch.ones(size))
            keys.append(group._checker._board.store.num_keys())
        return keys

    keys, _, _ = run_ranks(work, 3)
    assert keys[-1] <= keys[10] + 3


def limit_after_launch(soft, hard, world_size):
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    limits.allow_open_files(world_size)
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def test_the_limit_on_open_files_is_raised_where_allowed_and_named_where_too_low():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(limit_after_launch, (512, 1024, 128)) == 1024
        with pytest.raises(PipelineError, match=r"256 ranks need at least 1325 .* limit here is 1024; .*ulimit -Hn"):
            pool.apply(limit_after_launch, (1024, 1024, 256))


def test_ranks_inherit_the_raised_limit():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, hard - 1), hard))
    assert run_ranks(lambda _: resource.getrlimit(resource.RLIMIT_NOFILE)[0], 1) == [hard]
