"""From a file and its overrides to a `Pipeline`."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import reduce
from pathlib import Path
from types import MappingProxyType
from typing import Any

from pydantic import PositiveInt

from harness.errors import PipelineError, Problem, ProblemList
from harness.pipeline import audit, lightning_cli, trainer
from harness.pipeline.arguments.conversion import Converter
from harness.pipeline.document.interpolation import Interpolator
from harness.pipeline.document.merging import merge_files
from harness.pipeline.document.nodes import Map, Node, Scalar, describe, entries_of, from_python, is_unset
from harness.pipeline.document.overrides import Override, parse_overrides
from harness.pipeline.document.quoting import escaped
from harness.pipeline.document.resolvers import NATIVE
from harness.pipeline.document.sections import descend
from harness.pipeline.document.sources import Documents
from harness.pipeline.imports import import_object
from harness.pipeline.projects import enter_project
from harness.pipeline.stages import GuardSettings, Pipeline, located
from harness.pipeline.staging import (
    START_KEYS,
    TOP_KEYS,
    StageChecker,
    is_dropped,
    origins_of,
    settings_group,
    stage_trees,
)
from harness.pipeline.weights import anchored, with_anchored_start
from harness.pipeline.writer import write

MAX_TIMEOUT = 10**9


def load(
    source: str | Path | Mapping[str, Any],
    overrides: Sequence[str] | Mapping[str, Any] = (),
    *,
    find_plugin: Callable[[str], type],
    instances: Mapping[str, object] = MappingProxyType({}),
    import_paths: Sequence[Path] = (),
    now: datetime | None = None,
    only: Collection[str] | None = None,
) -> Pipeline:
    """Read, merge, resolve and check a pipeline; raise one `PipelineError` with all that is wrong with it.

    `source` is a file, the name of a bundled pipeline or a mapping. Its folder and `import_paths` are put on `sys.path`
    and the classes that it names are imported, but none is built. `instances` are ready plugins, by name. `now` is the
    time for `${now:...}`, by default the present. With `only`, the pipeline is that of a script, which may have just
    those keys and gets a placeholder for its model.
    """
    report, converter = ProblemList(), Converter()
    try:
        changes = [lightning_cli.translated_override(override) for override in parse_overrides(overrides, report)]
        sources = Documents(source, report)
        if only is None or not isinstance(source, Mapping):  # a script has its own folder on the path already
            enter_project([*sources.folders, *import_paths])
        roots, changes = lightning_cli.with_subcommand([document.root for document in sources.documents], changes)
        defaults = _defaults(sources.name, roots[-1].where)
        base = reduce(merge_files, map(lightning_cli.translated, roots), defaults)
        merged, changes = _overridden(base, changes, defaults, report)
        audit.refuse_defaults_list(merged)
        given = {
            key for key, node in merged.entries.items() if not is_unset(node) and node is not defaults.entries.get(key)
        }
        if only is not None:
            report.extend(audit.keys_of_the_script(merged, given, only))
            placeholder = from_python({"_target_": "lightning.pytorch.LightningModule"}, merged.where)
            merged = merged.only(merged.entries.keys() - ({*TOP_KEYS} - {*only})).updated({"model": placeholder})

        broken = ProblemList()
        resolvers = _resolvers(merged.entries.get("resolvers"), broken)
        interpolator = Interpolator(merged, broken, resolvers, now or datetime.now().astimezone())
        try:
            root = _resolved(interpolator)
        except PipelineError as error:
            raise PipelineError([*broken.problems, *error.problems]) from None
        report.extend(audit.stray_keys(merged, sources.documents, changes, interpolator.used_keys))
        report.extend(audit.stray_stages(merged, sources.documents))
        report.extend(broken.problems)
        run = _run_settings(root, converter, report)
        trees = stage_trees(root, report)
        complained = {problem.where for problem in report.problems if problem.where}
        report.extend(audit.idle_overrides(changes, interpolator.used | complained, root, trees))

        checker = StageChecker(trees, find_plugin, instances, converter)
        stages = [report.attempt(checker.stage, name) for name in trees]
        report.raise_any()
    except PipelineError as error:
        problems = dict.fromkeys((*report.problems, *error.problems))
        raise PipelineError(audit.with_home(problem, converter.homes) for problem in problems) from None
    return Pipeline(
        **run,
        import_paths=tuple(sources.folders),
        stages=tuple(filter(None, stages)),
        text=write(_for_the_record(root if only is None else root.only(only), instances), converter.taken_as_text),
        origins=origins_of(root),
        uses_now=interpolator.uses_now is not None,
        given=frozenset(given),
    )


def _defaults(name: str, where: str) -> Map:
    fallbacks = {"name": escaped(name), "output_dir": "runs/${name}", "seed": 0}
    return Map({key: from_python(value, where) for key, value in fallbacks.items()}, where=where)


def _overridden(
    root: Map, overrides: Sequence[Override], defaults: Map, report: ProblemList
) -> tuple[Map, list[Override]]:
    """`root` with the overrides applied and the defaults filled in, and the overrides as they were applied."""
    applied = []
    for override in sorted(overrides, key=_is_start):
        applied.append(_aimed(override, root) if _is_start(override) else override)
        root = report.attempt(applied[-1].apply, root) or root
    return root.updated(
        {key: node for key, node in defaults.entries.items() if is_unset(root.entries.get(key))}
    ), applied


def _is_start(override: Override) -> bool:
    return override.key.partition(".")[0] in START_KEYS


def _aimed(override: Override, root: Map) -> Override:
    """Point `weights_from=` or `ckpt_path=` at the pipeline's stage, if it has only one."""
    stages = root.entries.get("stages")
    kept = [name for name, node in stages.entries.items() if not is_dropped(node)] if isinstance(stages, Map) else []
    return replace(override, key=f"stages.{kept[0]}.{override.key}") if len(kept) == 1 else override


def _resolvers(section: Node | None, report: ProblemList) -> dict[str, Callable[..., Any]]:
    """The functions that the `resolvers` key names."""

    def imported(name: str, node: Node) -> Callable[..., Any]:
        key = f"resolvers.{name}"
        if name in NATIVE or not re.fullmatch(r"[A-Za-z_][\w-]*(\.[A-Za-z_][\w-]*)*", name, re.ASCII):
            raise node.error("this name is taken, or is not one that ${...} can hold; choose another", key)
        function = node.value if isinstance(node, Scalar) else None
        if isinstance(function, str):
            with node.blamed(key):
                function = import_object(function if "." in function or ":" in function else f"builtins.{function}")
        if not callable(function):
            raise node.error(f"expected the import path of a function, like operator.mul, not {describe(node)}", key)
        return function

    listed = report.attempt(entries_of, section, "resolvers") or {}
    found = {str(name): report.attempt(imported, name, node) for name, node in listed.items()}
    return {name: function for name, function in found.items() if function}


def _resolved(interpolator: Interpolator) -> Map:
    interpolator.settle("output_dir", anchored(interpolator.resolve("output_dir")))
    if interpolator.uses_now:
        message = (
            "depends on ${now:...}, so the same command would never find its run again to continue it; use a fixed "
            "folder, or one named by the job, such as runs/${oc.env:SLURM_JOB_ID}"
        )
        raise PipelineError([Problem(message, "output_dir", interpolator.uses_now)])
    root = interpolator.resolve()
    assert isinstance(root, Map)
    stages = root.entries.get("stages")
    if not isinstance(stages, Map):
        return with_anchored_start(root, ())
    own = {name: with_anchored_start(n, stages.entries) for name, n in stages.entries.items() if isinstance(n, Map)}
    return root.updated({"stages": stages.updated(own)})


def _run_settings(root: Map, converter: Converter, report: ProblemList) -> dict[str, Any]:
    def setting(key: str, annotation: Any, default: Any = None) -> Any:
        return report.attempt(converter.optional, descend(root, tuple(key.split("."))), annotation, key, default)

    run = {
        "name": setting("name", str),
        "output_dir": report.attempt(converter.value, root.entries["output_dir"], Path, "output_dir"),
        "accelerator": setting("trainer.accelerator", trainer.Accelerator, "auto"),
        "devices": report.attempt(trainer.devices, descend(root, ("trainer", "devices")), converter),
        "num_nodes": setting("trainer.num_nodes", PositiveInt, 1),
        "guard": report.attempt(settings_group, converter, root.entries.get("guard"), GuardSettings, "guard"),
    }
    try:
        trainer.refuse_absurd_size(run["devices"], run["num_nodes"])
    except PipelineError as error:
        report.extend(located(problem, origins_of(root)) for problem in error.problems)
    for name in ("timeout", "setup_timeout"):
        if getattr(run["guard"], name, 0) > MAX_TIMEOUT:
            message = f"is more than torch can wait; use at most {MAX_TIMEOUT:,} seconds, which is thirty years"
            report.add(located(Problem(message, f"guard.{name}"), origins_of(root)))
    return run


def _for_the_record(root: Map, instances: Collection[str]) -> Map:
    """`root` without what would not load again: the user's own keys, dropped stages, and plugins passed as objects."""

    def without_instances(section: Node) -> Node:
        if isinstance(section, Map) and isinstance(plugins := section.entries.get("plugins"), Map):
            return section.updated({"plugins": plugins.only(plugins.entries.keys() - instances)})
        return section

    if isinstance(stages := root.entries.get("stages"), Map):
        kept = {name: without_instances(node) for name, node in stages.entries.items() if not is_dropped(node)}
        root = root.updated({"stages": replace(stages, entries=kept)})
    recorded = without_instances(root.only(TOP_KEYS))
    assert isinstance(recorded, Map)
    return recorded
