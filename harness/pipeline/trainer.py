"""The `trainer` section: Lightning's arguments, less those that describe the ranks."""

import re
from dataclasses import replace
from importlib import import_module
from types import NoneType
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from harness.pipeline.annotations import alternatives
from harness.pipeline.classes import named_class
from harness.pipeline.conversion import Converter
from harness.pipeline.nodes import (
    Map,
    Node,
    Seq,
    describe,
    entries_of,
    from_python,
    is_null,
    is_unset,
    require_value,
    text_of,
)
from harness.pipeline.problems import Problem, Report
from harness.pipeline.scalars import as_int
from harness.pipeline.sections import flattened
from harness.pipeline.signatures import Parameter, Signature, signature

RUN_KEYS = ("accelerator", "devices", "num_nodes")
STRATEGIES = ("auto", "ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false")

Accelerator = Literal["auto", "cpu", "gpu", "cuda"]
_Batches = NonNegativeInt | Annotated[float, Field(ge=0, le=1)]

# Lightning checks these only once the job has started.
_NARROWER = (
    ("accumulate_grad_batches", PositiveInt),
    ("gradient_clip_algorithm", Literal["norm", "value"] | None),
    ("max_steps", Annotated[int, Field(ge=-1)]),
    ("max_epochs", Annotated[int, Field(ge=-1)] | None),
    ("overfit_batches", _Batches),
    *((f"limit_{loop}_batches", _Batches | None) for loop in ("train", "val", "test", "predict")),
)
_DDP_DEFAULTS = (("timeout", "0:30:00"), ("start_method", "popen"))


def trainer_signature() -> Signature:
    parameters = dict(signature(import_module("lightning.pytorch").Trainer).parameters)
    for name, annotation in _NARROWER:
        parameters[name] = replace(parameters[name], annotation=annotation)
    return Signature(parameters)


def trainer_arguments(node: Node | None, converter: Converter) -> dict[str, Any]:
    declared = trainer_signature()
    report = Report()
    entries = {}
    for name, value in entries_of(node, "trainer").items():
        if name in RUN_KEYS or (name in declared.parameters and _is_default(value, declared.parameters[name])):
            continue
        if name == "strategy":
            report.attempt(_check_strategy, value)
        else:
            entries[name] = value
    arguments = report.attempt(converter.arguments, Map(entries, where=""), declared, "trainer") or {}
    report.raise_any()
    if not isinstance(arguments.get("callbacks", []), list):
        arguments["callbacks"] = [arguments["callbacks"]]
    return arguments


def _is_default(node: Node, parameter: Parameter) -> bool:
    """Null asks for the default, unless it has a meaning of its own, as in `check_val_every_n_epoch`."""
    if parameter.default is None:
        return is_null(node)
    return is_unset(node) and NoneType not in alternatives(parameter.annotation)


def devices(node: Node | None, converter: Converter) -> int | tuple[int, ...] | Literal["auto"]:
    key = "trainer.devices"
    if node is None or is_unset(node):
        return 1
    require_value(node, key)
    text = text_of(node) or ""
    if text in ("auto", "-1"):
        return "auto"
    if "," in text:
        node = from_python(re.split(r"\s*,\s*", text.strip(", ")), node.source or node.where)
    if isinstance(node, Seq):
        indices: tuple[int, ...] = converter.value(node, tuple[NonNegativeInt, ...], key)
        if not indices or 1 < len(set(indices)) < len(indices):
            raise node.error("name at least one GPU, and each only once; or only one, for all ranks to share", key)
        return indices
    if (count := as_int(text)) is None or count < 1:
        raise node.error(f"expected a count from 1, a list of GPU indices or `auto`, not {describe(node)}", key)
    return count


def _check_strategy(node: Node) -> None:
    key = "trainer.strategy"
    require_value(node, key)
    entries = flattened(node) if isinstance(node, Map) else {"_target_": node}
    named = entries.pop("_target_", node)
    name = text_of(named) or getattr(getattr(named, "value", None), "__name__", describe(named))
    if name in STRATEGIES and not entries:
        return
    if name.rpartition(".")[2] != "DDPStrategy" or not _is_stock(named):
        raise named.error(f"{name} is not supported, since the harness brings its own; {_instead_of(name)}", key)
    report = Report()
    for argument, value in entries.items():
        if argument == "find_unused_parameters" or is_null(value) or (argument, text_of(value)) in _DDP_DEFAULTS:
            continue
        remedy = "set `guard.timeout` instead" if argument == "timeout" else "remove it; `plugins.mesh` sets the layout"
        report.add(Problem(f"cannot be honoured; {remedy}", f"{key}.{argument}", value.where))
    report.raise_any()


def _is_stock(named: Node) -> bool:
    strategies = import_module("lightning.pytorch.strategies")
    return named_class(named, [strategies.Strategy], "trainer.strategy") is strategies.DDPStrategy


def _instead_of(strategy: str) -> str:
    if any(word in strategy.lower() for word in ("fsdp", "deepspeed", "modelparallel")):
        return "remove it, and set `plugins.mesh.fsdp` to the number of ranks that split the parameters"
    return "remove it: the default, `plugins.mesh: {sp: 1, fsdp: 1}`, is DDP on `trainer.devices` ranks"
