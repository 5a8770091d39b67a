"""What `harness plan` prints."""

import json
from collections.abc import Sequence

from harness.commands.planning import Plan
from harness.commands.run.summary import shorten
from harness.errors import one_line
from harness.layout import Ranks, format_ranks
from harness.pipeline import Pipeline, Target


def as_text(pipeline: Pipeline, plans: Sequence[Plan]) -> str:
    name, size, nodes = one_line(pipeline.name), plans[0].layout.world_size, pipeline.num_nodes
    lines = [
        f"{name}: {_counted(size, 'rank')} on {_counted(nodes, 'node')}, accelerator {pipeline.accelerator}",
        f"run folder: {shorten(pipeline.output_dir)}",
    ]
    for plan in plans:
        stage = plan.stage
        rows = {"model": _name(stage.model), "data": _name(stage.data), "plugins": ", ".join(stage.plugins)}
        rows["weights"] = ", ".join(
            f"{each.submodule or 'all'} from {each.source}{'' if each.pick == 'last' else f':{each.pick}'}"
            for each in stage.weights_from
        )
        groups = [(name, _groups(each)) for name, each in plan.layout.items() if name != "world"]
        lines += ["", f"stage {stage.name} ({stage.action})"]
        lines += [f"  {name:<8} {one_line(text)}" for name, text in (*rows.items(), *groups) if text]
        lines += [f"  {line}" for line in plan.lines] + [f"  warning: {warning}" for warning in plan.warnings]
    return "\n".join(lines)


def as_json(pipeline: Pipeline, plans: Sequence[Plan]) -> str:
    stages = [
        {
            "name": plan.stage.name,
            "action": plan.stage.action,
            "model": _name(plan.stage.model),
            "data": _name(plan.stage.data),
            "plugins": list(plan.stage.plugins),
            "groups": dict(plan.layout),
            "notes": plan.lines,
            "warnings": plan.warnings,
        }
        for plan in plans
    ]
    whole = {"name": pipeline.name, "output_dir": str(pipeline.output_dir), "num_nodes": pipeline.num_nodes}
    return json.dumps(whole | {"world_size": plans[0].layout.world_size, "stages": stages}, ensure_ascii=False)


def _name(target: Target | None) -> str | None:
    return f"{target.cls.__module__}.{target.cls.__qualname__}" if target else None


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _groups(groups: Sequence[Ranks]) -> str:
    sizes = "/".join(map(str, sorted({len(group) for group in groups})))
    shown = [f"[{format_ranks(group)}]" for group in (groups if len(groups) <= 4 else (*groups[:2], groups[-1]))]
    if len(groups) > 4:
        shown.insert(2, "...")
    return f"{_counted(len(groups), 'group')} of {sizes}: {' '.join(shown)}"
