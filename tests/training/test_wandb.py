"""Weights & Biases, offline. What it would upload is read from its own log of each run."""

import json
import struct

import pytest
from lightning.pytorch.loggers import WandbLogger
from wandb.proto.wandb_internal_pb2 import Record

from tests.models import Interrupt, Net
from tests.support import harness_cli, pipeline, read_metrics, target

pytestmark = pytest.mark.ranks


def run(folder, *overrides, logger=None, trainer=None, **sections):
    trainer = {"max_steps": 2, "logger": target(WandbLogger, save_dir=str(folder), offline=True, **logger or {})} | (
        trainer or {}
    )
    env = dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), folder)
    path = pipeline(folder, 1, trainer=trainer, **sections)
    return harness_cli("run", path, *overrides, env=env | {"WANDB_ERROR_REPORTING": "false"}).status


def records_in(log):
    """The format is LevelDB's: after 7 bytes of header, fragments that never cross a block of 32 KiB."""
    position, message = 7, b""
    while position < len(log):
        if (left := -position % 2**15) < 7:
            position += left
        _, length, kind = struct.unpack_from("<IHB", log, position)
        message += log[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or the last fragment of one
            yield Record.FromString(message)
            message = b""


def uploads(folder):
    """For each time that a run was opened: its id, the steps of its losses, and how it was closed."""
    found = []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        records = list(records_in(file.read_bytes()))
        rows = [
            {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item}
            for each in records
        ]
        steps = [row["trainer/global_step"] for row in rows if "loss_step" in row]
        (code,) = (each.exit.exit_code for each in records if each.HasField("exit"))
        closed = "preempted" if any(each.HasField("preempting") for each in records) else code
        found.append((file.stem.removeprefix("run-"), steps, closed))
    return found


def test_a_stopped_run_is_marked_as_preempted_and_continues_under_its_id(tmp_path):
    trainer = {"max_steps": 4, "callbacks": [target(Interrupt, step=1, name="SIGTERM", target=0)]}
    assert [run(tmp_path, trainer=trainer) for _ in range(2)] == [143, 0]
    (name, *first), second = uploads(tmp_path)
    assert (first, second) == ([[0, 1], "preempted"], (name, [2, 3], 0))
    assert [row["step"] for row in read_metrics(tmp_path / "run/fit")] == [0, 1, 2, 3]


class FailsLate(Net):
    def __init__(self, fails: bool = False):
        super().__init__()
        self.fails = fails

    def on_train_end(self):
        assert not self.fails


@pytest.mark.parametrize("logger", [{}, {"id": "mine"}], ids=["ids of wandb", "one id for all"])
def test_each_stage_has_a_run_of_its_own_and_a_failure_is_seen_as_one(tmp_path, logger):
    stages = {"first": {}, "second": {"model": {"fails": True}}}
    assert run(tmp_path, logger=logger, model=target(FailsLate), stages=stages) == 1
    first, second = uploads(tmp_path)
    assert (first[1:], second[1:]) == (([0, 1], 0), ([0, 1], 1))
    assert first[0] != second[0]
    assert not logger or (first[0], second[0]) == ("mine", "mine-second")
