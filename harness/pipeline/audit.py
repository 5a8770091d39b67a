"""Keys that are well-formed but would do nothing, or not what was meant."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import get_args

from harness.errors import Problem, UnknownKey, near_match
from harness.pipeline.document.interpolation import mentioned
from harness.pipeline.document.nodes import Map, Seq
from harness.pipeline.document.overrides import Override
from harness.pipeline.document.reader import Document
from harness.pipeline.document.sections import by_key, descend, unknown_key
from harness.pipeline.plugins import DEFAULT_PLUGINS
from harness.pipeline.stages import Action
from harness.pipeline.staging import SHARED_KEYS, TOP_KEYS, is_dropped


def refuse_defaults_list(root: Map) -> None:
    """Refuse a file of Hydra's at once. It is only a part of a config, so other complaints would mislead."""
    defaults = root.entries.get("defaults")
    if isinstance(defaults, Seq) and "defaults" not in mentioned(root):
        raise defaults.error(
            "this is a Hydra config, which only Hydra can compose. Keep your Hydra script, and give it "
            "`trainer._target_=harness.Trainer`; or list the files under `extends`",
            "defaults",
        )


def keys_of_the_script(root: Map, given: Collection[str], allowed: Collection[str]) -> Iterator[Problem]:
    """Report the sections of a script's `pipeline` that would do nothing, such as `model` and `trainer`."""
    for key in TOP_KEYS:
        if key in given and key not in allowed:
            instead = {
                "weights_from": "loads the weights into its module before `fit`",
                "optimizer": "returns it from `configure_optimizers`",
                "lr_scheduler": "returns it from `configure_optimizers`",
                "stages": "calls the Trainer's methods in turn",
            }.get(key, "passes it to `harness.Trainer` or to its methods")
            yield Problem(f"is for `harness run`; a script {instead}, so remove it", key, root.entries[key].where)


def stray_keys(
    root: Map, documents: Sequence[Document], overrides: Sequence[Override], looked_up: Collection[str]
) -> Iterator[Problem]:
    """Report the top-level keys of the user's own that no reference, resolver or alias uses."""
    layers = [*(document.root for document in documents), *(override.value for override in overrides)]
    used = {*looked_up, *(name for layer in layers for name in mentioned(layer))}
    used |= {key for document in documents for key in document.anchored if not near_match(key, TOP_KEYS, 0.8)}
    known = dict.fromkeys(("extends", *TOP_KEYS, *(key for key in root.entries if key in used)))
    return (unknown_key(key, node, known, "") for key, node in root.entries.items() if key not in known)


def stray_stages(root: Map, documents: Sequence[Document]) -> Iterator[Problem]:
    """Report misspelt names of stages, which would add a stage, or drop none, instead of changing one."""
    stages = root.entries.get("stages")
    if not isinstance(stages, Map):
        return
    defined: dict[str, Collection[str]] = {}  # for each stage, those of the files before its own
    for section in (document.root.entries.get("stages") for document in documents):
        if isinstance(section, Map):
            defined = dict.fromkeys((k for k, v in section.entries.items() if not is_dropped(v)), defined) | defined
    for name, node in stages.entries.items():
        if is_dropped(node):
            if name not in defined:
                match = near_match(name, defined)
                remedy = f"did you mean `{match}`?" if match else "to define one, write `{action: fit}`"
                yield Problem(f"there is no such stage to drop; {remedy}", f"stages.{name}", node.where)
        elif isinstance(node, Map) and "action" not in node.entries and name not in get_args(Action):
            match = near_match(name, defined.get(name, defined), 0.75)
            if match or name not in defined:
                remedy = f"did you mean `{match}`? If not," if match else "if that is meant,"
                beside = f" beside {', '.join(f'`{each}`' for each in defined)}" if defined and not match else ""
                yield Problem(f"adds a new stage{beside}; {remedy} give it an `action`", f"stages.{name}", node.where)


def idle_overrides(
    overrides: Sequence[Override], referenced: Collection[str], root: Map, trees: Mapping[str, Map]
) -> Iterator[Problem]:
    """Find the overrides that change nothing. `referenced` holds the places whose values a reference took."""
    in_use = {node for tree in trees.values() for node in tree.walk()} if overrides else set()
    for override in overrides:
        path, where = override.path_in(root), override.value.where
        section = descend(root, path)
        if override.deletes:
            stays = bool(trees) and all(descend(tree, path) for tree in trees.values())
            if stays and path[0] in SHARED_KEYS and not section:
                remedy = f"remove it in a stage, as in `~stages.{next(iter(trees))}.{override.key}`"
                yield Problem(f"has no effect, since every stage sets its own; {remedy}", override.key, where)
            continue
        if where in referenced or not section:
            continue
        for key, node in by_key(section, ".".join(path)):
            if node.where != where or isinstance(node, Map) or node in in_use:
                continue
            if path[0] in SHARED_KEYS:
                remedy = f"override it in a stage, as in `stages.{next(iter(trees))}.{key}=...`"
                yield Problem(f"has no effect, since every stage sets its own; {remedy}", key, where)
            elif path[0] not in TOP_KEYS:
                yield Problem("has no effect, since no ${...} refers to it; override the key that uses it", key, where)
            break


def with_home(problem: Problem, sections: Mapping[str, str]) -> Problem:
    """`problem`, saying where its key belongs if it is misplaced. `sections` holds a section for each argument."""
    if not isinstance(problem, UnknownKey):
        return problem
    homes = {name: f"under `{section}`" for name, section in sections.items()}
    homes |= dict.fromkeys(DEFAULT_PLUGINS, "under `plugins`")
    homes |= dict.fromkeys(("extends", *TOP_KEYS), "at the top level") | {"action": "under `stages.NAME`"}
    message = problem.message
    if home := homes.get(problem.name):
        hint = f"a key of this name belongs {home}"
        message = f"{message} If not, {hint}" if message.endswith("?") else f"unknown key here; {hint}"
    return Problem(message, problem.key, problem.where)
