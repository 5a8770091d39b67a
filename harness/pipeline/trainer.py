"""The `trainer` section: Lightning's arguments, less those that describe the ranks."""

import re
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from types import NoneType
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from harness.errors import PipelineError, Problem, ProblemList
from harness.pipeline.arguments.annotations import alternatives
from harness.pipeline.arguments.classes import check_class, named_class
from harness.pipeline.arguments.conversion import Converter
from harness.pipeline.arguments.signatures import Parameter, Signature, signature
from harness.pipeline.document.nodes import (
    Map,
    Node,
    Seq,
    describe,
    entries_of,
    from_python,
    is_null,
    is_unset,
    require_value,
    switch_of,
    text_of,
)
from harness.pipeline.document.scalars import as_int
from harness.pipeline.document.sections import flattened, names_class

MAX_DEVICES = 2**12
MAX_RANKS = 2**17
RUN_KEYS = ("accelerator", "devices", "num_nodes")
STRATEGIES: dict[str, dict[str, bool]] = {
    "auto": {},
    "ddp": {},
    "ddp_find_unused_parameters_true": {},
    "ddp_find_unused_parameters_false": {"find_unused_parameters": False},
}
"""Each with its arguments for `DDPStrategy`."""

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
_DDP_OPTIONS = {
    **dict.fromkeys(("find_unused_parameters", "static_graph", "gradient_as_bucket_view", "broadcast_buffers"), bool),
    **dict.fromkeys(("ddp_comm_hook", "ddp_comm_wrapper"), Callable[..., Any]),
    "bucket_cap_mb": PositiveInt,
    "ddp_comm_state": Any,
}


def trainer_signature() -> Signature:
    parameters = dict(signature(import_module("lightning.pytorch").Trainer).parameters)
    for name, annotation in _NARROWER:
        parameters[name] = replace(parameters[name], annotation=annotation)
    return Signature(parameters)


def trainer_arguments(node: Node | None, converter: Converter) -> dict[str, Any]:
    declared = trainer_signature()
    report = ProblemList()
    entries: dict[str, Node] = {}
    named: dict[str, Any] = {}
    for name, value in entries_of(node, "trainer").items():
        if name in (*RUN_KEYS, "_convert_") or (
            name in declared.parameters and _is_default(value, declared.parameters[name])
        ):
            continue
        if name == "strategy":
            options = report.attempt(_ddp_options, value, converter)
            named |= {"strategy": options} if options else {}
        elif name == "_target_":
            report.attempt(_check_class, value)
        elif name == "pipeline":
            report.attempt(_check_no_pipeline, value)
        elif name in ("callbacks", "logger") and isinstance(value, Map) and _is_named_mapping(value):
            named[str(name)] = _named_targets(value, name, converter, report)
        else:
            entries[name] = value
    arguments = report.attempt(converter.arguments, Map(entries, where=""), declared, "trainer") or {}
    report.raise_any()
    arguments |= named
    if not isinstance(arguments.get("callbacks", []), list):
        arguments["callbacks"] = [arguments["callbacks"]]
    return arguments


def _check_class(node: Node) -> None:
    """Accept a `trainer._target_`, as Hydra's users write one, only if it is Lightning's Trainer or ours."""
    key, lightning = "trainer._target_", import_module("lightning.pytorch")
    cls = named_class(node, [lightning.Trainer], key)
    check_class(cls, [lightning.Trainer], node, key)
    if cls not in (lightning.Trainer, import_module("harness").Trainer):
        message = f"stages run on the harness's own Trainer, so {cls.__name__} would not be used; remove this key"
        raise node.error(f"{message}, and move what it adds into a callback or a plugin", key)


def _check_no_pipeline(node: Node) -> None:
    """LightningCLI prints this argument of `harness.Trainer` too, as null unless it was given."""
    if not is_null(node):
        remedy = "move its keys to the top level, or name its file in `extends`"
        raise node.error(f"only a script's `harness.Trainer` takes this; {remedy}", "trainer.pipeline")


def _is_named_mapping(section: Map) -> bool:
    """Whether `section` is like `{stopper: {_target_: ...}, saver: null}`, and not itself one callback or logger."""
    return not names_class(section) and all(isinstance(each, Map) or _is_off(each) for each in section.entries.values())


def _is_off(node: Node) -> bool:
    return is_null(node) or switch_of(node) is False


def _named_targets(section: Map, name: str, converter: Converter, report: ProblemList) -> list[Any]:
    base = import_module("lightning.pytorch").Callback
    if name == "logger":
        base = import_module("lightning.pytorch.loggers").Logger
    kept = {key: node for key, node in section.entries.items() if not _is_off(node)}
    return [report.attempt(converter.target, node, base, f"trainer.{name}.{key}") for key, node in kept.items()]


def _is_default(node: Node, parameter: Parameter) -> bool:
    """Whether `node` asks for the default. Null does, unless it has a meaning, as in `check_val_every_n_epoch`."""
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


def refuse_absurd_size(devices: object, num_nodes: object) -> None:
    """Refuse a slip such as `num_nodes: 1e9`, before making something for each rank takes all memory."""
    count = len(devices) if isinstance(devices, tuple | list) else as_int(str(devices))
    on_a_node = max(count or 1, 1)
    nodes = num_nodes if isinstance(num_nodes, int) else 1
    if on_a_node > MAX_DEVICES:
        message = f"{on_a_node:,} ranks on a node are more than the {MAX_DEVICES:,} that one can have; use fewer"
        raise PipelineError(message, key="trainer.devices")
    if on_a_node * nodes > MAX_RANKS:
        size = f"{nodes:,} nodes of {on_a_node:,} rank(s)"
        raise PipelineError(f"{size} are more than the {MAX_RANKS:,} ranks of a job; use fewer", "trainer.num_nodes")


def _ddp_options(node: Node, converter: Converter) -> dict[str, Any]:
    """The arguments for `DDPStrategy` that `trainer.strategy` asks for."""
    key = "trainer.strategy"
    require_value(node, key)
    entries = flattened(node) if isinstance(node, Map) else {"_target_": node}
    named = entries.pop("_target_", node)
    name = text_of(named) or getattr(getattr(named, "value", None), "__name__", describe(named))
    if name in STRATEGIES and not entries:
        return STRATEGIES[name]
    if name.rpartition(".")[2] != "DDPStrategy" or not _is_stock(named):
        raise named.error(f"{name} is not supported, since the harness brings its own; {_instead_of(name)}", key)
    report, options = ProblemList(), {}
    for argument, value in entries.items():
        if is_null(value) or (argument, text_of(value)) in _DDP_DEFAULTS:
            continue
        if annotation := _DDP_OPTIONS.get(argument):
            options[argument] = report.attempt(converter.value, value, annotation, f"{key}.{argument}")
            continue
        remedy = "set `guard.timeout` instead" if argument == "timeout" else "remove it; `plugins.mesh` sets the layout"
        report.add(Problem(f"cannot be honoured; {remedy}", f"{key}.{argument}", value.where))
    report.raise_any()
    return {} if options == {"find_unused_parameters": True} else options


def _is_stock(named: Node) -> bool:
    strategies = import_module("lightning.pytorch.strategies")
    return named_class(named, [strategies.Strategy], "trainer.strategy") is strategies.DDPStrategy


def _instead_of(strategy: str) -> str:
    if any(word in strategy.lower() for word in ("fsdp", "deepspeed", "modelparallel")):
        return "remove it, and set `plugins.mesh.fsdp` to the number of ranks that split the parameters"
    return "remove it: the default, `plugins.mesh: {sp: 1, fsdp: 1}`, is DDP on `trainer.devices` ranks"
