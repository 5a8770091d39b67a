"""Checking each stage against its layout, before any rank starts."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from harness.commands import foresight
from harness.discovery import find_plugin
from harness.errors import PipelineError, Problem
from harness.launch.cluster import count_devices
from harness.layout import Layout
from harness.manager import plan_stage
from harness.pipeline import Pipeline, Stage, load
from harness.pipeline.document.quoting import escaped
from harness.trainer.checks import check_sharding
from harness.training.lightning.quiet import quietly

Source = str | Path | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]

_PARSED_BY_LIGHTNING = ("max_time", "profiler", "val_check_interval")


@dataclass(frozen=True)
class Plan:
    """A stage with its finished layout, and what `harness plan` says about the two."""

    stage: Stage
    layout: Layout
    lines: list[str]
    warnings: list[str]


def read(
    source: Source,
    overrides: Overrides = (),
    instances: Mapping[str, object] | None = None,
    *,
    import_paths: Sequence[Path] = (),
    now: datetime | None = None,
) -> Pipeline:
    """`load`, with the installed plugins, and with a `fast_dev_run` moved to a folder of its own."""
    loader = partial(load, find_plugin=find_plugin, instances=instances or {}, import_paths=import_paths, now=now)
    pipeline = loader(source, overrides)
    if not is_trial(pipeline):
        return pipeline
    apart = escaped(f"{pipeline.output_dir}.fast_dev_run")
    if isinstance(overrides, Mapping):
        pipeline = loader(source, {**overrides, "output_dir": apart})
    else:
        pipeline = loader(source, [*overrides, f"output_dir={apart}"])
    return replace(pipeline, stages=tuple(replace(stage, scratch=True) for stage in pipeline.stages))


def is_trial(pipeline: Pipeline) -> bool:
    """Whether it is a `fast_dev_run`, which gets a folder of its own so that no real run continues from it."""
    return any(stage.trainer.get("fast_dev_run") for stage in pipeline.stages)


def plan(pipeline: Pipeline, new_layout: Callable[[], Layout] | None = None) -> list[Plan]:
    """Lay out and check each stage, and raise the mistakes of all of them at once.

    Without `new_layout`, hosts are placeholders.
    """
    plans, problems = [], list[Problem]()
    for stage in pipeline.stages:
        problems += pipeline.locate(PipelineError(foresight.problems(pipeline, stage)), stage).problems
        layout = new_layout() if new_layout else Layout.uniform(count_devices(pipeline), pipeline.num_nodes)
        try:
            lines = plan_stage(stage, layout)
            _check_trainer(stage, layout)
            plans.append(Plan(stage, layout, lines, _crossings(layout) + foresight.doubts(pipeline, stage)))
        except PipelineError as error:
            problems += pipeline.locate(error, stage).problems
    if problems:
        raise PipelineError(dict.fromkeys(problems))
    return plans


def _check_trainer(stage: Stage, layout: Layout) -> None:
    if stage.trainer.get("barebones"):
        message = "would turn off metrics.jsonl; use `logger: false` and `enable_progress_bar: false`"
        raise PipelineError(message, key="trainer.barebones")
    for name in _PARSED_BY_LIGHTNING:
        if isinstance(value := stage.trainer.get(name), str | float | dict):
            _try_out(name, value)
    check_sharding(layout, stage.trainer.get("precision"), stage.trainer.get("callbacks") or ())


def _try_out(name: str, value: Any) -> None:
    try:
        with quietly(), warnings.catch_warnings(action="ignore"):
            Trainer(accelerator="cpu", logger=False, plugins=[LightningEnvironment()], **{name: value})
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise PipelineError(f"Lightning refuses {value!r}: {error}", key=f"trainer.{name}") from None


def _crossings(layout: Layout) -> list[str]:
    return [
        f"{name} groups span nodes, so their many small exchanges cross the network; use a size that divides `devices`"
        for name in ("sp", "tp", "vae")
        if any(len({layout.places[rank].node for rank in group}) > 1 for group in layout[name])
    ]
