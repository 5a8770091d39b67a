"""Estimating the stages of a pipeline, and judging them against a GPU's memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from harness.commands import planning
from harness.commands.estimate.figures import Figures, Request
from harness.commands.estimate.process import run_apart
from harness.commands.estimate.remedies import Change, Remedy, find_remedies
from harness.errors import PipelineError
from harness.pipeline import Pipeline

USABLE_SHARE = 0.9
"""How much of a GPU's memory tensors may take. The rest is for the CUDA context, NCCL, workspaces and fragmentation."""


@dataclass
class StageEstimate:
    action: str
    figures: Figures
    fits: bool | None = None
    """`None` if nobody asked, or the figures cannot tell."""
    remedies: list[Remedy] = field(default_factory=list)


@dataclass(frozen=True)
class Estimate:
    name: str
    world_size: int
    on_gpu: bool
    gpu_memory: int | None
    stages: dict[str, StageEstimate]

    @property
    def ok(self) -> bool:
        """Whether no stage has crashed and, if that was the question, all are known to fit."""
        stages = self.stages.values()
        return all(each.figures.crash is None and (self.gpu_memory is None or each.fits) for each in stages)


def estimate(
    source: planning.Source,
    overrides: Sequence[str] = (),
    *,
    only: str | None = None,
    steps: int = 2,
    gpu_memory: int | None = None,
) -> Estimate:
    pipeline = planning.read(source, overrides)
    plans = {plan.stage.name: plan for plan in planning.plan(pipeline)}
    if only is not None and only not in plans:
        raise PipelineError(f"--stage {only} names no stage; use one of {', '.join(plans)}")

    def as_overrides(name: str, change: Change) -> Change:
        """The overrides as a user would type them: for the stage `name` alone, but for the nodes, which all share."""
        prefix = f"stages.{name}." if "stages" in pipeline.given else ""
        return tuple(each if each.startswith("trainer.num_nodes=") else prefix + each for each in change)

    def attempt(name: str, change: Change) -> int | None:
        try:
            changed = planning.read(source, [*overrides, *as_overrides(name, change)])
            (plan,) = (each for each in planning.plan(changed) if each.stage.name == name)
            figures = run_apart(_request(changed, plan, steps))
        except PipelineError:  # these settings do not go together
            return None
        return sum(figures.device.values()) if figures.device and figures.problem is None else None

    stages = {}
    for name in [only] if only else plans:
        with pipeline.locating(plans[name].stage):
            figures = _figures(_request(pipeline, plans[name], steps))
        stages[name] = stage = StageEstimate(plans[name].stage.action, figures)
        if gpu_memory is None:
            continue
        needed, room = sum((figures.device or figures.state or {}).values()), gpu_memory * USABLE_SHARE
        if figures.problem is not None:  # what is known is a lower bound
            stage.fits = False if needed > room else None
            continue
        stage.fits = needed <= room
        if not stage.fits:
            found = find_remedies(plans[name], needed, room, partial(attempt, name))
            stage.remedies = [replace(each, overrides=as_overrides(name, each.overrides)) for each in found]
    world_size = next(iter(plans.values())).layout.world_size
    return Estimate(pipeline.name, world_size, _on_gpu(pipeline), gpu_memory, stages)


def _on_gpu(pipeline: Pipeline) -> bool:
    """Whether to estimate for a GPU. `auto` counts as one, since the machine that asks may have none."""
    return pipeline.accelerator != "cpu"


def _request(pipeline: Pipeline, plan: planning.Plan, steps: int) -> Request:
    return Request(plan.stage, plan.layout, pipeline.guard, _on_gpu(pipeline), steps)


def _figures(request: Request) -> Figures:
    figures = run_apart(request)
    if figures.parameters is None:  # the step did not run, so work out what needs none
        at_rest = run_apart(replace(request, steps=0))
        figures = replace(at_rest, problem=figures.problem, crash=figures.crash)
        figures.notes.append("the figures leave out whatever a step allocates, and what plugins come to hold in one")
    if request.stage.weights_from or request.stage.ckpt_path:
        figures.notes.append("host memory leaves out the loading of `weights_from` or `ckpt_path`")
    return figures
