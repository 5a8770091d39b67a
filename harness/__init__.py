"""A plugin-based training harness on PyTorch Lightning.

The names in `__all__`, the hooks and `harness.testing` are the public API. They load on first use, so that importing
this package imports no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.commands.run.job import run
    from harness.distributed.group import Group
    from harness.errors import PipelineError
    from harness.hookspecs import DryRun, Share, hookimpl, hookspec
    from harness.layout import Layout
    from harness.pipeline import Stage, Target
    from harness.records.downloads import download_run
    from harness.trainer.trainer import Trainer
    from harness.training.context import Batch, Context, context
    from harness.training.data.buckets import BucketSampler

__all__ = [
    "Batch",
    "BucketSampler",
    "Context",
    "DryRun",
    "Group",
    "Layout",
    "PipelineError",
    "Share",
    "Stage",
    "Target",
    "Trainer",
    "context",
    "download_run",
    "hookimpl",
    "hookspec",
    "run",
]

_HOMES = {
    "Batch": "training.context",
    "BucketSampler": "training.data.buckets",
    "Context": "training.context",
    "DryRun": "hookspecs",
    "Group": "distributed.group",
    "Layout": "layout",
    "PipelineError": "errors",
    "Share": "hookspecs",
    "Stage": "pipeline",
    "Target": "pipeline",
    "Trainer": "trainer.trainer",
    "context": "training.context",
    "download_run": "records.downloads",
    "hookimpl": "hookspecs",
    "hookspec": "hookspecs",
    "run": "commands.run.job",
}

if not TYPE_CHECKING:  # hidden from type checkers, which would otherwise accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'harness' has no attribute {name!r}")
        return getattr(import_module(f"harness.{_HOMES[name]}"), name)
