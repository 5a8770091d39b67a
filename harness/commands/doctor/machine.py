"""The checks that each node makes alone: versions, devices and limits."""

import platform
import shutil
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import torch
from packaging.requirements import Requirement

from harness.commands.doctor.findings import Finding, size_text
from harness.compat import system, versions
from harness.launch.limits import OPEN_FILES_REMEDY, open_files_needed
from harness.pipeline.imports import DISTRIBUTION

_SHARED_MEMORY = Path("/dev/shm")
_ENOUGH_SHARED_MEMORY = 2**30
_FIRST_GPU = Path("/dev/nvidia0")


def check_machine(world_size: int) -> list[Finding]:
    return [_python(), _torch(), *_packages(), _devices(), _open_files(world_size), *_shared_memory()]


def _python() -> Finding:
    oldest, newest = versions.dotted(versions.OLDEST_PYTHON), versions.dotted(versions.NEWEST_PYTHON)
    text = f"{platform.python_version()} (tested: {oldest} to {newest})"
    if sys.version_info[:2] > versions.NEWEST_PYTHON:
        return Finding("python", "warning", text, f"try `harness run minimal`, and use Python {newest} if that fails")
    return Finding("python", "ok", text)


def _torch() -> Finding:
    oldest, newest = versions.dotted(versions.OLDEST_TORCH), versions.dotted(versions.NEWEST_TORCH)
    text = f"{torch.__version__} (tested: {oldest} to {newest})"
    if versions.torch_version() < versions.OLDEST_TORCH:
        return Finding("torch", "fatal", text, f"install torch {oldest} or later")
    if versions.untested_torch():
        return Finding("torch", "warning", text, f"check your layout with `harness verify`, or install torch {newest}")
    return Finding("torch", "ok", text)


def _packages() -> Iterator[Finding]:
    """Check the other packages against their declared ranges, which any later `pip install` may have broken."""
    problems = []
    for requirement in map(Requirement, metadata.requires(DISTRIBUTION) or ()):
        optional = requirement.marker is not None
        if requirement.name == "torch" or (requirement.marker and not requirement.marker.evaluate({"extra": "video"})):
            continue
        wanted = f"{requirement.name}{requirement.specifier}"
        try:
            installed = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            if not optional:
                problems.append(Finding("packages", "fatal", f"{wanted} is missing", f"pip install '{wanted}'"))
            continue
        if not requirement.specifier.contains(installed, prereleases=True):
            text = f"{requirement.name} {installed} is outside of {requirement.specifier}"
            problems.append(Finding("packages", "warning" if optional else "fatal", text, f"pip install '{wanted}'"))
    lightning = metadata.version("lightning")
    yield from problems or [Finding("packages", "ok", f"Lightning {lightning} and the others are within their ranges")]


def _devices() -> Finding:
    gpus, cores = torch.cuda.device_count(), system.usable_cores()
    if gpus:
        return Finding("devices", "ok", f"{gpus} GPU(s) with CUDA {torch.version.cuda}, {cores} core(s)")
    if _FIRST_GPU.exists():
        remedy = (
            "check CUDA_VISIBLE_DEVICES and `nvidia-smi`" if torch.version.cuda else "install a CUDA build of torch"
        )
        return Finding("devices", "warning", "this machine has a GPU, but torch sees none", remedy)
    return Finding("devices", "ok", f"no GPU, {cores} core(s)")


def _open_files(world_size: int) -> Finding:
    limit, needed = system.raise_open_file_limit(), open_files_needed(world_size)
    text = f"limit {limit}; {world_size} rank(s) need at least {needed}"
    if limit < 2 * needed:  # further groups, NCCL and loaders' workers need their share
        return Finding("open files", "fatal" if limit < needed else "warning", text, OPEN_FILES_REMEDY)
    return Finding("open files", "ok", text)


def _shared_memory() -> Iterator[Finding]:
    if not _SHARED_MEMORY.is_dir():
        return
    free = shutil.disk_usage(_SHARED_MEMORY).free
    text = f"{size_text(free)} free in {_SHARED_MEMORY}"
    if free < _ENOUGH_SHARED_MEMORY:
        remedy = "NCCL and loaders' workers need more: start the container with `--shm-size=16g` or `--ipc=host`"
        yield Finding("shared memory", "warning", text, remedy)
    else:
        yield Finding("shared memory", "ok", text)
