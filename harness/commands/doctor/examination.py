"""Running the checks on every launcher of an allocation, through the rendezvous and the supervisor that a run uses."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed import DistError

from harness.commands import planning
from harness.commands.doctor import machine, network, storage
from harness.commands.doctor.findings import Finding
from harness.errors import PipelineError, RunError
from harness.launch import cluster as clusters
from harness.launch.output import to_terminal
from harness.launch.rank import Job
from harness.launch.rendezvous import Rendezvous
from harness.launch.supervisor import Supervisor
from harness.pipeline import GuardSettings, Pipeline
from harness.records.packages import versions

_ARRIVAL_TIMEOUT = 30
_GUARD = GuardSettings(timeout=15, setup_timeout=180)
"""A spawned rank imports torch anew, which takes minutes from a slow shared file system and is no fault."""


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    echo: bool = False
    """Whether another launcher shows these findings."""

    @property
    def ok(self) -> bool:
        return all(finding.state != "fatal" for finding in self.findings)


def examine(source: str | None, overrides: Sequence[str]) -> Diagnosis:
    """Check what the pipeline at `source` would run on or, without one, whatever this process was started on."""
    pipeline = planning.read(source or _stand_in(), overrides)
    planning.plan(pipeline)
    findings = machine.check_machine(clusters.count_devices(pipeline) * pipeline.num_nodes)
    with to_terminal(quiet=True), ExitStack() as held:
        try:
            cluster = clusters.detect(pipeline)
            facts = {f"version of {name}": each for name, each in versions(pipeline).items()}
            facts |= {"output_dir": str(pipeline.output_dir), "ranks": str(cluster.world_size)}
            rendezvous = held.enter_context(Rendezvous(cluster, _ARRIVAL_TIMEOUT, facts))
            findings = _check_nodes(findings, pipeline.output_dir, rendezvous, held)
        except (PipelineError, RunError, DistError) as error:
            if all(finding.state != "fatal" or finding.check != "open files" for finding in findings):
                findings.append(_failed_start(error))
            return Diagnosis(findings)
        return Diagnosis(findings + _check_ranks(pipeline, rendezvous), echo=not cluster.leads)


def _stand_in() -> dict[str, Any]:
    """A pipeline for all that was allocated. Alone on a CPU it takes two ranks, so that there is traffic to check."""
    nodes = clusters.allocated_nodes()
    devices = "auto" if nodes or torch.cuda.device_count() else 2
    model, data = {"_target_": "harness.minimal.Classifier"}, {"_target_": "harness.minimal.Spirals"}
    return {"name": "doctor", "model": model, "data": data, "trainer": {"devices": devices, "num_nodes": nodes or 1}}


def _failed_start(error: Exception) -> Finding:
    """Turn a start-up error into a finding, by splitting a message of the form `cause; remedy`."""
    message = str(error).replace("within guard.setup_timeout of", "within")
    if "\n" in message or "; " not in message:
        return Finding("start-up", "fatal", message, "start the same command, with the same packages, on every node")
    cause, _, remedy = message.partition("; ")
    return Finding("start-up", "fatal", cause, remedy)


def _check_nodes(own: list[Finding], run_folder: Path, rendezvous: Rendezvous, held: ExitStack) -> list[Finding]:
    """Add the checks of the file system to this launcher's findings, and merge those of all nodes."""
    cluster, places = rendezvous.cluster, rendezvous.places
    scratch = storage.scratch_folder(run_folder, rendezvous.address.prefix)
    of_first_node = _decode(rendezvous.decide(lambda: list(map(asdict, storage.check_first(scratch, held)))))
    firsts = [rank for rank in range(0, cluster.world_size, len(cluster.ranks)) if places[rank].local_rank == 0]
    if cluster.ranks.start in firsts:  # one launcher speaks for each node
        if not cluster.leads and of_first_node[0].state == "ok":
            own = own + storage.check_other(scratch)
        rendezvous.board.store.set(f"doctor/{cluster.ranks.start}", json.dumps(list(map(asdict, own))))

    def merge() -> list[dict[str, Any]]:
        nodes: dict[Finding, list[str]] = {}
        for rank, text in zip(firsts, rendezvous.board.read_all([f"doctor/{rank}" for rank in firsts]), strict=True):
            for finding in _decode(json.loads(text)):
                nodes.setdefault(finding, []).append(f"{places[rank].node} ({places[rank].host})")
        merged = [replace(each, nodes=tuple(on) if len(on) < len(firsts) else ()) for each, on in nodes.items()]
        return list(map(asdict, merged))

    return _decode(rendezvous.decide(merge)) + of_first_node


def _check_ranks(pipeline: Pipeline, rendezvous: Rendezvous) -> list[Finding]:
    cluster, logs = rendezvous.cluster, Path(tempfile.mkdtemp(prefix="harness-doctor-"))
    gpus = clusters.gpus(pipeline, cluster)
    address, places = rendezvous.address, rendezvous.places
    job = Job(network.check_network, address, places, _GUARD, logs, cluster.on_loopback, gpus, quiet=True)
    outcome = Supervisor(job, rendezvous).run()
    if outcome.status:  # the logs stay, since the report points to them
        remedy = (
            "set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to an interface that joins the nodes, and open its ports"
        )
        if cluster.on_loopback:
            remedy = "see the logs, and run this again with NCCL_DEBUG=INFO if the ranks use GPUs"
        return [Finding("all-reduce", "fatal", outcome.report, remedy)]
    shutil.rmtree(logs)
    return _decode(json.loads(rendezvous.board.store.get(network.RESULT_KEY))) if cluster.leads else []


def _decode(rows: list[dict[str, Any]]) -> list[Finding]:
    return [replace(Finding(**row), nodes=tuple(row["nodes"])) for row in rows]
