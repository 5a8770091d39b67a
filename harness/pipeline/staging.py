"""The stages of a resolved pipeline: each laid over the top level, then checked."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import Field

from harness.errors import PipelineError, Problem, ProblemList
from harness.pipeline.arguments.conversion import Converter
from harness.pipeline.arguments.target import Target
from harness.pipeline.document.merging import merge_maps
from harness.pipeline.document.nodes import Map, Node, Scalar, Seq, entries_of, is_null, switch_of
from harness.pipeline.document.sections import by_key, descend, unknown_key
from harness.pipeline.plugins import active_plugins
from harness.pipeline.settings import settings_of
from harness.pipeline.stages import Action, CheckpointSettings, Stage
from harness.pipeline.trainer import RUN_KEYS, trainer_arguments
from harness.pipeline.weights import weights

SHARED_KEYS = ("seed", "plugins", "model", "data", "trainer", "checkpoint", "optimizer", "lr_scheduler")
START_KEYS = ("weights_from", "ckpt_path")
TOP_KEYS = ("name", "output_dir", "resolvers", *SHARED_KEYS, "guard", *START_KEYS, "stages")
STAGE_KEYS = ("action", *SHARED_KEYS, *START_KEYS)
MAX_STAGES = 200
MAX_VALUES_IN_STAGES = 200_000

Seed = Annotated[int, Field(ge=0, lt=2**32)]


def is_dropped(stage: Node) -> bool:
    return is_null(stage) or switch_of(stage) is False


def stage_trees(root: Map, report: ProblemList) -> dict[str, Map]:
    """For each stage, the top level with the stage's own keys laid over it."""
    shared = root.only(SHARED_KEYS)
    start = {key: node for key, node in root.entries.items() if key in START_KEYS and not is_null(node)}
    section = root.entries.get("stages")
    if isinstance(section, Seq):
        raise section.error("expected a mapping, not a list; write `train: {action: fit}` for each stage", "stages")
    listed = entries_of(section, "stages")
    if section is None or not listed:
        return {"fit": shared.updated(start)}
    kept = {str(name): node for name, node in listed.items() if not is_dropped(node)}
    if not 0 < len(kept) <= MAX_STAGES:
        raise section.error(f"there are {len(kept)} stages to run; keep from 1 to {MAX_STAGES}", "stages")
    for key, node in start.items():
        report.add(Problem(f"belongs to one stage; set `stages.{next(iter(kept))}.{key}`", key, node.where))
    trees: dict[str, Map] = {}
    for name, node in kept.items():
        report.attempt(_check_name, name, node, trees)
        own = report.attempt(_own_keys, name, node, report) or {}
        trees[name] = replace(merge_maps(shared, Map(own, where=node.where)), where=node.where)
    if sum(tree.extent.values for tree in trees.values()) > MAX_VALUES_IN_STAGES:
        message = f"together they hold more than {MAX_VALUES_IN_STAGES:,} values; keep long lists in files of their own"
        raise section.error(message, "stages")
    return trees


def _check_name(name: str, node: Node, earlier: Mapping[str, Map]) -> None:
    if not re.fullmatch(r"\w[\w-]{0,59}", name):
        remedy = "use up to 60 letters, digits, `_` and `-`"
    elif name.casefold() in {"logs", *map(str.casefold, earlier)}:
        remedy = "that one is taken, so choose another"
    else:
        return
    raise PipelineError([Problem(f"a stage's name is the name of its folder; {remedy}", f"stages.{name}", node.where)])


def _own_keys(name: str, node: Node, report: ProblemList) -> dict[str, Node]:
    key = f"stages.{name}"
    entries = entries_of(node, key)
    report.extend(unknown_key(k, part, STAGE_KEYS, key) for k, part in entries.items() if k not in STAGE_KEYS)
    for argument in RUN_KEYS:
        if found := descend(node, ("trainer", argument)):
            message = f"belongs to the whole run; set `trainer.{argument}` at the top level"
            report.add(Problem(message, f"{key}.trainer.{argument}", found.where))
    return {k: part for k, part in entries.items() if k in STAGE_KEYS}


def origins_of(tree: Map) -> dict[str, str]:
    return {key: node.source or node.where for key, node in by_key(tree)}


@dataclass(frozen=True)
class StageChecker:
    """Turns the tree of each stage into a `Stage`, checking every section against what will be built from it."""

    trees: Mapping[str, Map]
    find_plugin: Callable[[str], type]
    instances: Mapping[str, object]
    converter: Converter

    def stage(self, name: str) -> Stage:
        tree = self.trees[name]
        get, converter = tree.entries.get, self.converter
        earlier = list(self.trees)[: list(self.trees).index(name)]
        lightning, optim = import_module("lightning.pytorch"), import_module("torch.optim")
        report = ProblemList()
        fields: dict[str, Any] = {
            "action": report.attempt(self._action, name, tree),
            "seed": report.attempt(converter.optional, get("seed"), Seed, "seed", 0),
            "plugins": report.attempt(
                active_plugins, get("plugins"), tree.where, self.find_plugin, self.instances, converter
            ),
            "model": report.attempt(self._target, tree, "model", lightning.LightningModule),
            "data": report.attempt(self._target, tree, "data", lightning.LightningDataModule),
            "trainer": report.attempt(trainer_arguments, get("trainer"), converter),
            "checkpoint": report.attempt(
                settings_group, converter, get("checkpoint"), CheckpointSettings, "checkpoint"
            ),
            "weights_from": report.attempt(weights, get("weights_from"), earlier, self.trees),
            "ckpt_path": report.attempt(converter.optional, get("ckpt_path"), Path, "ckpt_path", None),
            "optimizer": report.attempt(self._target, tree, "optimizer", optim.Optimizer, supplied=1),
            "lr_scheduler": report.attempt(self._scheduler, tree),
        }
        report.extend(_conflicts(tree))
        report.raise_any()
        stage = Stage(name, **fields, origins=origins_of(tree))
        secret = [key for key, node in by_key(tree) if isinstance(node, Scalar) and node.pieces]
        return replace(stage, settings=settings_of(stage, secret))

    def _action(self, name: str, tree: Map) -> Any:
        if node := tree.entries.get("action"):
            return self.converter.value(node, Action, "action")
        if name in get_args(Action):
            return name
        scrambled = any(sorted(name.lower()) == sorted(action) for action in get_args(Action))
        if scrambled or name.lower().startswith(("val", "eval", "test", "pred", "infer")):
            raise tree.error(
                f"the stage {name!r} would train; give it an `action`: fit, validate, test or predict", "action"
            )
        return "fit"

    def _target(self, tree: Map, key: str, base: type, supplied: int | None = None) -> Target | None:
        node = tree.entries.get(key)
        return None if node is None or is_null(node) else self.converter.target(node, base, key, supplied=supplied)

    def _scheduler(self, tree: Map) -> Target | None:
        if is_null(tree.entries.get("lr_scheduler")):
            return None
        import_module("lightning.pytorch.cli")  # defines the `ReduceLROnPlateau` that takes a `monitor`
        schedulers = import_module("torch.optim.lr_scheduler")
        target = self._target(tree, "lr_scheduler", schedulers.LRScheduler, supplied=1)
        if target and target.cls is schedulers.ReduceLROnPlateau:
            message = "needs a metric to watch; name `lightning.pytorch.cli.ReduceLROnPlateau` and give it a `monitor`"
            raise tree.entries["lr_scheduler"].error(message, "lr_scheduler")
        return target


def settings_group(converter: Converter, node: Node | None, cls: type, key: str) -> Any:
    return cls() if node is None or is_null(node) else converter.value(node, cls, key)


def _conflicts(tree: Map) -> list[Problem]:
    given = {key: node for key, node in tree.entries.items() if not is_null(node)}
    problems = []
    if "model" not in given:
        problems.append(Problem("is required; add `model: {_target_: my_module.Net}`", "model", tree.where))
    if "lr_scheduler" in given and "optimizer" not in given:
        problems.append(Problem("needs an `optimizer` beside it; add one", "lr_scheduler", given["lr_scheduler"].where))
    if "ckpt_path" in given and "weights_from" in given:
        message = "brings its own weights, and so does `weights_from`; remove one of them"
        problems.append(Problem(message, "ckpt_path", given["ckpt_path"].where))
    return problems
