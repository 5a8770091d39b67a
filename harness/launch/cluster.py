"""Who started this process, and which ranks it is to run."""

import logging
import os
import socket
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from harness.errors import PipelineError
from harness.launch.limits import refuse_crowding
from harness.pipeline import Pipeline

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cluster:
    """One launcher's part of a job. Under torchrun and Slurm a launcher runs one rank, otherwise a node's."""

    kind: Literal["local", "nodes", "torchrun", "slurm", "script"]
    devices: int
    num_nodes: int = 1
    ranks: range = range(0)
    node: int | None = 0
    """As the environment says; `None` where it does not."""
    address: str = "127.0.0.1"
    port: int = 0
    hosts_store: bool = True

    @classmethod
    def local(cls, devices: int, num_nodes: int = 1) -> "Cluster":
        """All ranks on this machine, even those of several nodes."""
        return cls("local", devices, num_nodes, range(devices * num_nodes))

    @property
    def world_size(self) -> int:
        return self.devices * self.num_nodes

    @property
    def launchers(self) -> int:
        return self.world_size // len(self.ranks)

    @property
    def leads(self) -> bool:
        return self.ranks.start == 0

    @property
    def on_loopback(self) -> bool:
        return self.num_nodes == 1 or self.address == "localhost" or self.address.startswith("127.")

    @property
    def host(self) -> str:
        return socket.gethostname()

    @property
    def agent(self) -> str | None:
        """An id of the torchrun that started this process, which is the same for every worker that it ever starts.

        That is the name of its log folder, which it draws at random once: `NAME/attempt_0/0/error.json`.
        """
        folders = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents
        return folders[2].name if len(folders) > 3 else None


def uses_gpus(pipeline: Pipeline) -> bool:
    return pipeline.accelerator != "cpu" and (pipeline.accelerator != "auto" or torch.cuda.device_count() > 0)


def gpus(pipeline: Pipeline, cluster: Cluster) -> Sequence[int] | None:
    """The device index for each local rank, or `None` on the CPU."""
    if not uses_gpus(pipeline):
        return None
    return pipeline.devices if isinstance(pipeline.devices, tuple) else range(cluster.devices)


def allocated_nodes() -> int | None:
    """The nodes on which torchrun or srun has started this command, or `None` if neither has."""
    external = _external()
    if external is None:
        return None
    return int(os.environ.get("SLURM_STEP_NUM_NODES" if isinstance(external, _Slurm) else "GROUP_WORLD_SIZE", 1))


def count_devices(pipeline: Pipeline) -> int:
    """The ranks on each node."""
    if isinstance(pipeline.devices, int):
        return pipeline.devices
    if isinstance(pipeline.devices, tuple):
        return len(pipeline.devices)
    if external := _external():
        return max(external.world_size() // pipeline.num_nodes, 1)
    return max(torch.cuda.device_count(), 1) if uses_gpus(pipeline) else 1


def detect(pipeline: Pipeline) -> Cluster:
    devices, num_nodes = count_devices(pipeline), pipeline.num_nodes
    external = _external()
    _check_gpus(pipeline, devices, one_rank=external is not None)
    if external is None:
        refuse_crowding(devices)
    if external is None and num_nodes == 1:
        return _alone(devices)
    if not (port := os.environ.get("MASTER_PORT", "1")).isdecimal() or not 0 < int(port) < 2**16:
        raise PipelineError(f"MASTER_PORT={port} is no port; use a number from 1024 to 65535")
    if external is None:
        return _nodes(devices, num_nodes)
    slurm = isinstance(external, SLURMEnvironment)
    size, rank = external.world_size(), external.global_rank()
    nodes = os.environ.get("SLURM_STEP_NUM_NODES" if slurm else "GROUP_WORLD_SIZE")
    # A torchrun for each rank calls each a node of its own; the rendezvous then goes by hosts.
    if size != devices * num_nodes or int(nodes or num_nodes) not in (num_nodes, num_nodes if slurm else size):
        flags = ("--nodes", "--ntasks-per-node") if slurm else ("--nnodes", "--nproc-per-node")
        started = f"{size} task(s) on {nodes} node(s)" if nodes else f"{size} task(s)"
        raise PipelineError(
            f"{'Slurm' if slurm else 'torchrun'} started {started}, but the "
            f"pipeline asks for {devices * num_nodes} (devices={devices} x num_nodes={num_nodes}); "
            f"launch with {flags[0]}={num_nodes} {flags[1]}={devices}, or change the pipeline",
            key="trainer.devices",
        )
    agent_has_store = not slurm and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return Cluster(
        "slurm" if slurm else "torchrun",
        devices,
        num_nodes,
        range(rank, rank + 1),
        node=external.node_rank() if slurm or "GROUP_RANK" in os.environ else None,
        address="127.0.0.1" if num_nodes == 1 and not agent_has_store else external.main_address,
        port=external.main_port,
        hosts_store=rank == 0 and not agent_has_store,
    )


def of_script(environment: ClusterEnvironment, devices: int, num_nodes: int) -> Cluster:
    """A script's process, which runs one rank, as the environment that Lightning has chosen describes it."""
    rank, size = environment.global_rank(), environment.world_size()
    if size != devices * num_nodes:
        raise PipelineError(
            f"{size} processes were started, but the Trainer asks for {devices * num_nodes} "
            f"(devices={devices} x num_nodes={num_nodes}); make them agree",
            key="devices",
        )
    # torchrun's agent may have a store at the job's address, and so has a script that made the default process group.
    has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or torch.distributed.is_initialized()
    address = "127.0.0.1" if num_nodes == 1 and not has_store else environment.main_address
    node, port, ranks = environment.node_rank(), environment.main_port, range(rank, rank + 1)
    return Cluster("script", devices, num_nodes, ranks, node, address, port, hosts_store=rank == 0 and not has_store)


def _external() -> ClusterEnvironment | None:
    if TorchElasticEnvironment.detect() or {"RANK", "WORLD_SIZE", "MASTER_PORT"} <= os.environ.keys():
        # Kubeflow's operator sets these for each node and names no local rank; that is Lightning's convention.
        return TorchElasticEnvironment() if "LOCAL_RANK" in os.environ else None
    # A batch script has no step, and a step of one task is free to start its own ranks.
    if "SLURM_STEP_ID" in os.environ and os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return _Slurm()
    return None


def requeue() -> None:
    """Have Slurm start this job again."""
    array = [os.environ.get(name) for name in ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")]
    job = "_".join(filter(None, array)) or os.environ["SLURM_JOB_ID"]
    try:
        log.info("Requeueing job %s.", job)
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning("Could not requeue job %s (%s); submit it again to continue.", job, error)


class _Slurm(SLURMEnvironment):
    def __init__(self) -> None:
        """Skips Lightning's refusal of `--ntasks`: the numbers are checked against the pipeline instead."""

    @property
    def main_address(self) -> str:
        """The first node of the step, which need not be the first of the job."""
        nodes = os.environ.get("SLURM_STEP_NODELIST")
        return (
            self.resolve_root_node_address(nodes) if nodes and "MASTER_ADDR" not in os.environ else super().main_address
        )


def _alone(devices: int) -> Cluster:
    alone = {"NODE_RANK": ("0",), "RANK": ("0",), "WORLD_SIZE": ("1", str(devices))}
    others = [
        f"{name}={os.environ[name]}" for name, values in alone.items() if os.environ.get(name, values[0]) not in values
    ]
    if others and "MASTER_ADDR" in os.environ:
        raise PipelineError(
            f"{', '.join(others)}, but the pipeline has num_nodes=1 and devices={devices}; "
            "set trainer.num_nodes, or unset MASTER_ADDR",
            key="trainer.num_nodes",
        )
    return Cluster.local(devices)


def _nodes(devices: int, num_nodes: int) -> Cluster:
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if name not in os.environ]:
        raise PipelineError(
            f"{num_nodes} nodes need a launcher: use torchrun or srun, or run this command on each node with "
            f"MASTER_ADDR, MASTER_PORT and NODE_RANK set (missing: {', '.join(missing)})",
            key="trainer.num_nodes",
        )
    if os.environ["NODE_RANK"] not in map(str, range(num_nodes)):
        raise PipelineError(
            f"NODE_RANK={os.environ['NODE_RANK']} does not fit {num_nodes} nodes; use 0 to {num_nodes - 1}",
            key="trainer.num_nodes",
        )
    environment = LightningEnvironment()
    node = environment.node_rank()
    ranks = range(node * devices, (node + 1) * devices)
    return Cluster("nodes", devices, num_nodes, ranks, node, environment.main_address, environment.main_port, node == 0)


def _check_gpus(pipeline: Pipeline, devices: int, one_rank: bool) -> None:
    if not uses_gpus(pipeline):
        return
    visible = torch.cuda.device_count()
    needed = max(pipeline.devices) + 1 if isinstance(pipeline.devices, tuple) else devices
    if visible < needed and not (one_rank and visible == 1):
        raise PipelineError(
            f"the pipeline needs {needed} GPUs on each node, and {visible} are visible here; "
            "lower `trainer.devices`, or set `trainer.accelerator=cpu`",
            key="trainer.devices",
        )
