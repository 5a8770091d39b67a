import errno
import fcntl
import json
import socket
from pathlib import Path

import pytest
import torch

from tests.launch.nodes import ending, job, lightning, outputs, srun
from tests.support import Command, harness_cli


def findings(output):
    return {each["check"]: each for each in json.loads(output[output.index('{"ok"') :])["findings"]}


@pytest.mark.ranks
@pytest.mark.compat
def test_a_healthy_machine_passes_and_is_left_as_it_was(tmp_path):
    result = harness_cli("doctor", "trainer.accelerator=cpu", "trainer.devices=2", cwd=tmp_path)
    assert result.status == 0, result.output
    for words in (torch.__version__, "open files", "a file can be locked", "right on 2 rank(s) over gloo; ", "GB/s"):
        assert words in result.output
    assert not list(tmp_path.iterdir())


@pytest.mark.ranks
def test_under_srun_it_checks_the_whole_allocation_and_prints_once(tmp_path):
    tasks = [Command("doctor", "trainer.accelerator=cpu", "--json", cwd=tmp_path, env=each) for each in srun()]
    with ending(tasks):
        first, *others = outputs(tasks, 0)
    assert not any('"ok"' in each for each in others)
    assert "4 rank(s)" in findings(first)["all-reduce"]["text"]
    assert findings(first)["shared folder"]["state"] == "ok"


@pytest.mark.ranks
def test_a_folder_that_one_node_does_not_see_is_fatal_on_all(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.commands.doctor.storage._SHARING_PATIENCE", 1)
    path, nodes = job(tmp_path, devices=1, output_dir="/proc/self/cwd/run"), []
    for number, environment in enumerate(lightning()):
        (tmp_path / f"disk-{number}").mkdir()
        nodes.append(Command("doctor", path, "--json", env=environment, cwd=tmp_path / f"disk-{number}"))
    with ending(nodes):
        found = findings(outputs(nodes, 1)[0])["shared folder"]
    assert (found["state"], found["nodes"]) == ("fatal", [f"1 ({socket.gethostname()})"])
    assert "all nodes share" in found["remedy"]


def test_a_node_that_does_not_arrive_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.commands.doctor.examination._ARRIVAL_TIMEOUT", 1)
    result = harness_cli("doctor", job(tmp_path), "--json", env=lightning()[0])
    assert result.status == 1
    assert "node 1 (ranks 2, 3) did not arrive" in findings(result.output)["start-up"]["text"]


def refusing(number):
    def refuse(*_, **__):
        raise OSError(number, errno.errorcode[number])

    return refuse


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("owner", "name", "replacement", "check", "state"),
    [
        (fcntl, "lockf", refusing(errno.ENOLCK), "locks", "warning"),
        (Path, "rename", refusing(errno.ENOSYS), "renames", "fatal"),
        (Path, "write_bytes", refusing(errno.EDQUOT), "run folder", "fatal"),
        (torch.distributed, "all_reduce", lambda *_, **__: None, "all-reduce", "fatal"),
        (torch, "__version__", "2.7.1", "torch", "fatal"),
    ],
)
def test_each_problem_has_a_remedy_and_a_fatal_one_gives_status_1(
    tmp_path, monkeypatch, owner, name, replacement, check, state
):
    path = job(tmp_path, num_nodes=1)
    monkeypatch.setattr(owner, name, replacement)
    result = harness_cli("doctor", path, "--json", env={"TMPDIR": tmp_path})
    assert result.status == (state == "fatal")
    assert findings(result.output)[check]["state"] == state
    assert findings(result.output)[check]["remedy"]


def test_too_few_gpus_for_the_pipeline_are_fatal(tmp_path):
    wanted = torch.cuda.device_count() + 1
    result = harness_cli("doctor", job(tmp_path, wanted, num_nodes=1), "trainer.accelerator=cuda")
    assert result.status == 1
    assert f"needs {wanted} GPUs" in result.output
    assert "remedy: lower `trainer.devices`" in result.output
