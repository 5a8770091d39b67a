"""Tensor parallelism: each layer's weights and work, split over the group `tp` in torch's own styles."""

import difflib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Literal, get_args

import torch
from lightning.pytorch import LightningModule
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

import harness

__all__ = ["TensorParallel"]

Style = Literal["colwise", "rowwise", "colwise_rep", "rowwise_rep", "replicated_with_grad_allreduce"]

_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_rep": partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise_rep": partial(RowwiseParallel, input_layouts=Replicate()),
}
_REPLICATED = "replicated_with_grad_allreduce"
"""transformers' name for a layer that all ranks hold whole, and that each applies to its own heads."""
_IN_TRANSFORMERS = {
    "colwise_gather_output": "colwise_rep",
    "rowwise_split_input": "rowwise_rep",
    "embedding_rowwise": "rowwise_rep",
}
"""The names that newer versions of transformers have for the same styles."""
_KEY = "plugins.tensor_parallel.plan"


class TensorParallel:
    """Splits linear layers and embeddings over the ranks of `mesh.tp`.

    Args:
        plan: For patterns of submodule names, such as `blocks.*.up`, the style to split them in: `colwise`, `rowwise`,
            `colwise_rep` (whole output) or `rowwise_rep` (whole input); or `replicated_with_grad_allreduce` for a
            norm between the two that all heads share. By default, that of each transformers model.
    """

    # Checkpoints hold whole tensors under the same keys however the layers were split, or whether they were at all.
    may_change_on_resume = ("_target_", "plan")

    def __init__(self, plan: Mapping[str, Style] | None = None) -> None:
        self.plan = plan

    @harness.hookimpl
    def harness_plan(self, layout: harness.Layout) -> list[str]:
        size = len(layout["tp"][0])
        return [f"layers are split {size} ways" if size > 1 else "no layer is split, since `mesh.tp` is 1"]

    @harness.hookimpl
    def harness_transform_model(self, module: LightningModule, context: harness.Context) -> None:
        size = context.groups["tp"].size
        if size == 1:
            return
        styles = _own_styles(module, size) if self.plan is None else _match(module, self.plan)
        replicated = [name for name, style in styles.items() if style == _REPLICATED]
        styles = {name: style for name, style in styles.items() if style != _REPLICATED}
        tied = _tied(module)
        for name, style in styles.items():
            _check(name, module.get_submodule(name), style, size, tied)
        mesh = context.mesh("tp")
        for name, style in styles.items():
            _split(module.get_submodule(name), style, partial(parallelize_module, device_mesh=mesh))
        for name in replicated:
            _sum_gradients(module.get_submodule(name), size)


def _sum_gradients(layer: nn.Module, size: int) -> None:
    """Have the gradients of a layer that all heads share add up over the ranks.

    Each rank's heads give one term, but the core averages whatever is not split. So the gradient is scaled up within
    the layer, which makes a sum of that average, and down again before it.
    """
    layer.register_forward_hook(partial(_scale_output_gradient, size))
    layer.register_forward_pre_hook(partial(_scale_input_gradients, 1 / size), with_kwargs=True)
    for parameter in layer.parameters():
        vars(parameter)["differs_by_tp_rank"] = True


def _scale_output_gradient(factor: float, layer: nn.Module, inputs: object, output: object) -> Any:
    return apply_to_collection(output, Tensor, _ScaleGradient.apply, factor)


def _scale_input_gradients(factor: float, layer: nn.Module, args: object, kwargs: object) -> Any:
    return apply_to_collection((args, kwargs), Tensor, _ScaleGradient.apply, factor)


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return tensor.clone()  # autograd would refuse a later change in place to a view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor, None


def _split(layer: nn.Module, style: str, parallelize: Callable[..., object]) -> None:
    before = dict(layer.named_parameters())
    if isinstance(layer, nn.Embedding) and style == "rowwise":  # its input is indices, which all ranks have whole
        style = "rowwise_rep"
    parallelize(layer, parallelize_plan=_STYLES[style]())
    layer.register_forward_hook(_as_plain_tensor)
    # torch makes new parameters, and in some versions trainable ones of those that were frozen.
    for name, parameter in layer.named_parameters():
        vars(parameter.requires_grad_(before[name].requires_grad)).update(vars(before[name]))


def _as_plain_tensor(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    """Unwrap a collective's result, whose tensor subclass would end up in predictions and checkpoints."""
    return output if type(output) is Tensor else output.clone()


def _matching(module: nn.Module, pattern: str) -> list[str]:
    """The names of the submodules that match `pattern`. As in torch, a `*` stands for one part of a name."""
    parts = pattern.split(".")
    names = (name for name, _ in module.named_modules() if name.count(".") == len(parts) - 1)
    return [name for name in names if all(map(fnmatchcase, name.split("."), parts))]


def _match(module: nn.Module, plan: Mapping[str, str]) -> dict[str, str]:
    styles: dict[str, str] = {}
    for pattern, style in plan.items():
        found = _matching(module, pattern)
        if not found:
            layers = [name for name, each in module.named_modules() if isinstance(each, nn.Linear | nn.Embedding)]
            near = ", ".join(difflib.get_close_matches(pattern, layers, cutoff=0))
            raise harness.PipelineError(f"no submodule is named {pattern!r}; the nearest layers are {near}", key=_KEY)
        for name in found:
            if styles.setdefault(name, style) != style:
                raise harness.PipelineError(f"{name} is to be both {styles[name]} and {style}; keep one", key=_KEY)
    return styles


def _own_styles(module: nn.Module, size: int) -> dict[str, str]:
    """The style of each layer, by the plans that the transformers models within `module` bring along."""
    styles: dict[str, str] = {}
    for prefix, model, plan in _transformers_models(module):
        for heads in ("num_attention_heads", "num_key_value_heads"):
            count = getattr(model.config, heads, None)
            if count and count % size:
                raise harness.PipelineError(
                    f"{prefix} has {heads}={count}, which {size} ranks cannot share; change `mesh.tp`, or give a "
                    "`plan` that splits only the feed-forward layers",
                    key=_KEY,
                )
        for pattern, style in plan.items():
            styles |= {f"{prefix}.{name}": _IN_TRANSFORMERS.get(style, style) for name in _matching(model, pattern)}
    if not styles:
        example = "{blocks.*.up: colwise, blocks.*.down: rowwise}"
        raise harness.PipelineError(f"the model has no plan of its own; give one, such as {example}", key=_KEY)
    if name := next((name for name in styles if styles[name] not in get_args(Style)), None):
        raise harness.PipelineError(
            f"the model's own plan splits {name} as {styles[name]!r}, which is no style of this plugin; give a `plan`",
            key=_KEY,
        )
    # An embedding that is also the output layer stays whole, which these styles allow, as they take and give all.
    tied = _tied(module)
    shared = [name for name in styles if not tied.isdisjoint(module.get_submodule(name).parameters())]
    return {name: style for name, style in styles.items() if name not in shared or not style.endswith("_rep")}


def _transformers_models(module: nn.Module) -> Iterator[tuple[str, Any, Any]]:
    for name, each in module.named_modules():
        if name and hasattr(type(each), "_tp_plan") and each._tp_plan:  # a wrapper only passes the name on
            yield name, each, each._tp_plan


def _tied(module: nn.Module) -> set[nn.Parameter]:
    uses = Counter(parameter for each in module.modules() for parameter in each.parameters(recurse=False))
    return {parameter for parameter, count in uses.items() if count > 1}


def _leaves_none_empty(features: int, size: int) -> bool:
    """Whether every rank gets a feature. torch gives each the same number, rounded up, until none is left."""
    return math.ceil(features / size) * (size - 1) < features


def _check(name: str, layer: nn.Module, style: str, size: int, tied: set[nn.Parameter]) -> None:
    """Refuse what torch would split without a word and get wrong."""
    plain = isinstance(layer, nn.Linear | nn.Embedding) and set(dict(layer.named_parameters())) <= {"weight", "bias"}
    if hasattr(layer, "base_layer"):  # peft's, which calls its class `Linear` too
        problem = "has an adapter, and only plain Linear and Embedding layers can be split"
    elif not plain:
        problem = f"is a {type(layer).__name__}, and only plain Linear and Embedding layers can be split"
    elif not tied.isdisjoint(layer.parameters()):
        problem = "shares its weights with another layer, and splitting it would untie them"
    elif isinstance(layer, nn.Embedding) and (layer.padding_idx is not None or layer.max_norm or layer.sparse):
        problem = "has `padding_idx`, `max_norm` or `sparse`, which a split embedding does not keep to"
    else:
        shape = layer.get_parameter("weight").shape
        inputs, outputs = shape if isinstance(layer, nn.Embedding) else shape[::-1]
        features = outputs if style.startswith("colwise") else inputs
        if features % size == 0 or (style == "colwise_rep" and _leaves_none_empty(features, size)):
            return
        problem = f"has {features} features to split {style}, which {size} ranks cannot share equally"
    raise harness.PipelineError(f"{name} {problem}; give a `plan` that leaves it out", key=_KEY)
