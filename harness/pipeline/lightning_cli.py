"""The top-level keys of a LightningCLI config, in our terms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import get_args

from harness.errors import suggest
from harness.pipeline.document.merging import merge_maps
from harness.pipeline.document.nodes import Map, Node, Scalar, describe, is_null, switch_of, text_of
from harness.pipeline.document.overrides import Override
from harness.pipeline.document.scalars import Plain, as_number
from harness.pipeline.stages import Action
from harness.pipeline.staging import START_KEYS

_ACTIONS = get_args(Action)


def with_subcommand(roots: Sequence[Map], overrides: Sequence[Override]) -> tuple[list[Map], list[Override]]:
    """Move `subcommand=...` from the overrides into the files that take one, since it decides how they are read."""
    if not any(map(_takes_subcommand, roots)):
        return list(roots), list(overrides)
    chosen = {override.key: override.value for override in overrides if override.key == "subcommand"}
    others = [override for override in overrides if override.key not in chosen]
    return [root.updated(chosen) if _takes_subcommand(root) else root for root in roots], others


def _takes_subcommand(root: Map) -> bool:
    """Whether `root` is LightningCLI's, which leaves it to the command line what to do."""
    return "stages" not in root.entries and ("seed_everything" in root.entries or bool(_sections(root)))


def translated(root: Map) -> Map:
    if _takes_subcommand(root):
        root = _for_subcommand(root)
    entries = dict(root.entries)
    if seed := entries.pop("seed_everything", None):
        if "seed" in entries:
            raise seed.error("means the same as `seed`; remove one of them", "seed_everything")
        entries["seed"] = _seed(seed)
    weights_only = entries.pop("weights_only", None)
    dotted = [Override(key, entries.pop(key)) for key in list(entries) if "." in key.strip(".")]
    if weights_only and not is_null(weights_only):
        if (safe := switch_of(weights_only)) is None:
            raise weights_only.error("expected true, false or null", "weights_only")
        dotted.append(Override("checkpoint.allow_pickle", Scalar(Plain(not safe), where=weights_only.where)))
    root = replace(root, entries=entries)
    for override in dotted:
        root = override.apply(root)
    return root


def translated_override(override: Override) -> Override:
    return replace(override, key="seed", value=_seed(override.value)) if override.key == "seed_everything" else override


def _seed(node: Node) -> Node:
    """Translate `seed_everything`. Runs are always repeatable here, so `true` and `false` both mean the default."""
    drawn = switch_of(node) is not None and as_number(text_of(node) or "") is None
    return Scalar(None, where=node.where) if drawn else node


def _sections(root: Map) -> dict[str, Map]:
    """The keys under `fit:` and the like, as `cli --config FILE fit` takes them."""
    found = ((action, root.entries.get(action)) for action in _ACTIONS)
    return {action: node for action, node in found if isinstance(node, Map) and "model" in node.entries}


def _for_subcommand(root: Map) -> Map:
    sections = _sections(root)
    action = _subcommand(root, sections)
    own = sections.get(action, root)
    own = own.only(own.entries.keys() - {"subcommand", "verbose", "return_predictions"})
    root = merge_maps(root.only(root.entries.keys() - {"subcommand", *sections}), own) if sections else own
    entries = dict(root.entries)
    if action != "fit":
        stage: dict[str, Node] = {"action": Scalar(action, where=own.where)}
        stage |= {key: entries.pop(key) for key in START_KEYS if key in entries}
        entries["stages"] = Map({action: Map(stage, where=own.where)}, where=own.where)
    return replace(root, entries=entries)


def _subcommand(root: Map, sections: Mapping[str, Map]) -> str:
    if (chosen := root.entries.get("subcommand")) and not is_null(chosen):
        if (action := text_of(chosen) or "") not in (offered := list(sections or _ACTIONS)):
            raise chosen.error(f"this config has no {describe(chosen)}; {suggest(action, offered)}", "subcommand")
        return action
    if len(sections) > 1:
        remedy = f"add `subcommand={next(iter(sections))}` to the command to choose one, or make them `stages`"
        raise [*sections.values()][1].error(f"LightningCLI runs only one of {' and '.join(sections)}; {remedy}", None)
    if sections:
        return next(iter(sections))
    if verbose := root.entries.get("verbose"):
        remedy = "add `subcommand=validate` or `subcommand=test` to the command"
        raise verbose.error(f"LightningCLI prints this same config for `validate` and for `test`; {remedy}", "verbose")
    return "predict" if "return_predictions" in root.entries else "fit"
