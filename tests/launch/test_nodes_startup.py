"""What is refused before the first step of a job with several launchers."""

import os
import socket
from importlib import metadata

import pytest
import torch

from harness.commands import planning
from harness.launch import cluster
from harness.pipeline import PipelineError
from harness.records.packages import versions
from tests.launch.nodes import ending, finished, job, lightning, outputs, rendezvous, srun, started
from tests.support import Command, harness_cli

pytestmark = pytest.mark.ranks

ONE_RANK = {"RANK": 0, "LOCAL_RANK": 0}


def differing(first, second):
    """Starts node 0 and node 1 with their own arguments. Both must give the same reason."""
    nodes = [Command("run", *own, env=each) for own, each in zip((first, second), lightning(), strict=True)]
    with ending(nodes):
        mine, theirs = outputs(nodes, 1)
    assert mine.endswith(theirs[theirs.index("the ranks differ") :])
    return mine


@pytest.mark.parametrize(
    ("override", "difference"),
    [
        ("model.lr=0.5", "fit: model.lr: not set on ranks 0, 1; 0.5 on ranks 2, 3"),
        ("trainer.devices=1", "trainer.devices: 2 on ranks 0, 1; 1 on rank 1"),
    ],
)
def test_nodes_with_other_pipelines_are_refused(tmp_path, override, difference):
    path = job(tmp_path)
    assert difference in differing([path], [path, override])
    assert not (tmp_path / "run").exists()


def test_a_difference_is_reported_without_waiting_for_nodes_that_only_one_side_expects(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.launch.rendezvous._GRACE", 1)
    path = job(tmp_path, guard={"setup_timeout": 3600})
    assert "num_nodes: 3 on ranks 0, 1; 2 on ranks 2, 3" in differing([path, "trainer.num_nodes=3"], [path])


def test_nodes_with_another_plugin_order_are_refused(tmp_path):
    orders = {"ema": {}, "gather_buffer": {}}, {"gather_buffer": {}, "ema": {}}
    paths = [job(tmp_path / str(n), output_dir=str(tmp_path / "run"), plugins=each) for n, each in enumerate(orders)]
    report = differing(paths[:1], paths[1:])
    assert '"ema", "gather_buffer"] on ranks 0, 1' in report
    assert '"gather_buffer", "ema"] on ranks 2, 3' in report


@pytest.mark.parametrize("package", ["torch", "pydantic"])
def test_nodes_with_other_versions_are_refused(tmp_path, monkeypatch, package):
    record = tmp_path / f"site/{package}-0.0.1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 0.0.1\n")
    path, (first, second), version = job(tmp_path), lightning(), metadata.version(package)
    with started(path, [first]) as leader:
        monkeypatch.syspath_prepend(record.parent)
        with started(path, [second]) as other:
            for report in outputs([*leader, *other], 1):
                assert f'version of {package}: "{version}" on ranks 0, 1; "0.0.1" on ranks 2, 3' in report


def test_versions_hold_the_extras_that_are_in_use():
    diffusers = pytest.importorskip("diffusers")
    found = versions(planning.read("minimal"))
    assert found["diffusers"] == diffusers.__version__
    assert "pytest" not in found


@pytest.mark.parametrize(
    ("present", "named"), [(0, "node 1 (ranks 2, 3) did not arrive"), (1, "node 0 did not answer at 127.0.0.1")]
)
def test_a_node_that_never_arrives_is_named(tmp_path, present, named):
    (report,) = finished(job(tmp_path), [lightning()[present]], "guard.setup_timeout=1", status=1)
    assert named in report


def test_two_nodes_with_one_number_are_refused(tmp_path):
    first, second, _ = lightning(3)
    for report in finished(job(tmp_path, num_nodes=3), [first, second, second], status=2):
        assert "two launchers claim the same ranks, and none node 2" in report


def test_a_folder_that_is_not_shared_is_refused(tmp_path):
    """The same path leads to another folder on each node, as one on a local disk would."""
    path, nodes = job(tmp_path, output_dir="/proc/self/cwd/run", guard={"setup_timeout": 6}), []
    for number, environment in enumerate(lightning()):
        (tmp_path / f"disk-{number}").mkdir()
        nodes.append(Command("run", path, env=environment, cwd=tmp_path / f"disk-{number}"))
    with ending(nodes):
        for report in outputs(nodes, 2):
            assert f"output_dir: node 1 ({socket.gethostname()}) does not see what node 0 wrote" in report
    assert not list(tmp_path.glob("disk-*/run/fit"))


def test_ranks_on_fewer_hosts_than_nodes_are_refused(tmp_path):
    shared = rendezvous() | {"WORLD_SIZE": 2, "LOCAL_RANK": 0}
    for report in finished(job(tmp_path, devices=1), [shared | {"RANK": rank} for rank in range(2)], status=2):
        assert "put [2] ranks on 1 nodes, but the pipeline asks for devices=1 on each of num_nodes=2" in report


@pytest.mark.parametrize(
    ("environment", "num_nodes", "complaint"),
    [
        (srun(2, 3)[0], 2, "Slurm started 6 task(s) on 2 node(s), but the pipeline asks for 4 (devices=2 x num_nodes"),
        (
            srun(4, 1)[0],
            2,
            "on 4 node(s), but the pipeline asks for 4 (devices=2 x num_nodes=2); launch with --nodes=2",
        ),
        (rendezvous() | ONE_RANK | {"WORLD_SIZE": 3}, 2, "torchrun started 3 task(s), but the pipeline asks for 4"),
        (rendezvous() | ONE_RANK | {"WORLD_SIZE": 4, "GROUP_WORLD_SIZE": 1}, 2, "--nnodes=2 --nproc-per-node=2"),
        ({"NODE_RANK": 0}, 2, "(missing: MASTER_ADDR, MASTER_PORT)"),
        ({"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_NTASKS": 4}, 2, "use torchrun or srun"),
        (lightning(3)[2], 2, "NODE_RANK=2 does not fit 2 nodes"),
        (lightning()[1], 1, "NODE_RANK=1, but the pipeline has num_nodes=1"),
        (lightning()[0] | {"WORLD_SIZE": 4}, 1, "WORLD_SIZE=4, but the pipeline has num_nodes=1"),
        (lightning()[0] | {"MASTER_PORT": 70000}, 2, "MASTER_PORT=70000 is no port"),
    ],
)
def test_a_launcher_that_does_not_fit_the_pipeline_is_refused(tmp_path, monkeypatch, environment, num_nodes, complaint):
    monkeypatch.setattr(os, "environ", os.environ | {name: str(value) for name, value in environment.items()})
    with pytest.raises(PipelineError) as caught:
        cluster.detect(planning.read(job(tmp_path, num_nodes=num_nodes)))
    assert complaint in str(caught.value)


def test_a_port_in_use_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        environment = lightning()[0] | {"MASTER_PORT": taken.getsockname()[1]}
        assert "set MASTER_PORT to a free one" in finished(job(tmp_path), [environment], status=2)[0]


def test_more_ranks_than_gpus_are_refused(tmp_path):
    visible = torch.cuda.device_count()
    result = harness_cli("run", job(tmp_path, visible + 1, num_nodes=1), "trainer.accelerator=cuda")
    assert result.status == 2
    assert f"needs {visible + 1} GPUs on each node, and {visible} are visible" in result.output


@pytest.mark.gpu
def test_two_ranks_that_share_a_gpu_are_refused(tmp_path):
    device = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    nodes = [each | {"CUDA_VISIBLE_DEVICES": device} for each in lightning()]
    for report in finished(job(tmp_path, devices=1), nodes, "trainer.accelerator=cuda", status=2):
        assert "the ranks [0, 1] share the GPU" in report
