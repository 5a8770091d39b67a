"""Runs that move between machines, of which each is a folder, against an unbroken run."""

import os
import signal

import pytest
from lightning.pytorch import Callback

from tests.models import Data, Net
from tests.plugins.mirror.conftest import KEY, SECRET
from tests.support import (
    Command,
    assert_same_weights,
    free_port,
    harness_cli,
    pipeline,
    read_metrics,
    run_ok,
    target,
    wait_until,
)

pytestmark = pytest.mark.ranks


class Pausing(Callback):
    """Holds each step up for as long as there is a file named after it."""

    def on_train_batch_start(self, trainer, *_):
        wait_until(lambda: not os.path.exists(f"{trainer.default_root_dir}/../../hold-{trainer.global_step}"))  # noqa: PTH110


def job(folder, mirror=None, devices=2):
    return pipeline(
        folder,
        devices,
        model=target(Net, dropout=0.2),
        data=target(Data, augment=True),
        plugins={"ema": {"decay": 0.5}, "mirror": mirror or False},
        trainer={"max_steps": 11, "callbacks": [target(Pausing)]},
        checkpoint={"every_n_steps": 2, "keep": 1, "keep_every": 8},
        stages={"fit": {}, "predict": {"weights_from": "fit:ema"}},
    )


def test_a_run_that_is_killed_during_an_upload_continues_on_another_machine(tmp_path, bucket):
    run_ok(job(tmp_path / "unbroken"))
    first = job(tmp_path / "first", {"url": bucket.url})
    for step in (3, 7):
        (tmp_path / f"first/hold-{step}").touch()
    bucket.gate.stalls_at = b"step-00000004/tensors"
    command = Command("run", first)
    wait_until(lambda: bucket.steps() == [2])
    (tmp_path / "first/hold-3").unlink()
    wait_until(bucket.gate.stalled.is_set)
    wait_until((tmp_path / "first/run/fit/checkpoints/step-00000006").exists)  # training has not waited for the store
    os.kill(command.pid, signal.SIGKILL)
    command.wait()
    assert bucket.steps() == [2]
    assert [name for name in bucket.names() if "step-00000004" in name]

    bucket.gate.stalls_at = None
    assert "Resuming from step 2" in run_ok(job(tmp_path / "second", {"url": bucket.url}))
    for pick in ("last", "ema"):
        assert_same_weights(tmp_path / "second/run/fit", tmp_path / "unbroken/run/fit", pick)
    assert read_metrics(tmp_path / "second/run/fit") == read_metrics(tmp_path / "unbroken/run/fit")
    assert {name.split("/")[2] for name in bucket.names() if "/step-" in name} == {"step-00000008", "step-00000011"}

    assert "nothing is left to do" in run_ok(job(tmp_path / "third", {"url": bucket.url}))
    assert (tmp_path / "third/run/predict/predictions.pt").exists()
    assert bucket.steps() == [8, 11]
    stale = harness_cli("run", first)
    assert (stale.status, "has step 11 of the stage 'fit'" in stale.output) == (2, True)
    written = b"".join(each.read_bytes() for each in tmp_path.rglob("*") if each.is_file())
    assert KEY.encode() not in written
    assert SECRET.encode() not in written

    stages = {"again": {"action": "validate", "weights_from": f"{bucket.url}/fit"}}
    run_ok(pipeline(tmp_path / "user", stages=stages))
    run_ok(
        pipeline(
            tmp_path / "local", stages={"again": {"action": "validate", "weights_from": f"{tmp_path}/unbroken/run/fit"}}
        )
    )
    assert read_metrics(tmp_path / "user/run/again") == read_metrics(tmp_path / "local/run/again")


def test_a_store_that_is_down_stops_only_a_run_that_it_may_hold(tmp_path, bucket):
    path, down = job(tmp_path, {"url": bucket.url}, 1), {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}
    result = harness_cli("run", path, env=down)
    assert (result.status, "check the URL, the store and the credentials" in result.output) == (2, True)
    run_ok(path, "trainer.max_steps=3")
    assert "is NOT up to date" in run_ok(path, env=down)
    assert bucket.steps() == [3]
    assert "nothing is left to do" in run_ok(path)
    assert bucket.steps() == [8, 11]

    run_ok(path, "--fresh", "trainer.max_steps=1")
    assert (bucket.steps(), bucket.steps("a.old-1")) == ([1], [8, 11])
    result = harness_cli("run", job(tmp_path / "typo", {"url": "s3://no-such-bucket/a"}, 1))
    assert (result.status, "bucket does not exist" in result.output) == (2, True)
