"""What the optimizers have that their `state_dict` leaves out."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from harness.errors import PipelineError
from harness.training import tensors
from harness.training.state import OptimizerShape

KEY = "harness_optimizers"
"""An entry of `state.pt` beside Lightning's, so that its tensors are sharded and its ranks compared like theirs."""


def save(module: nn.Module, optimizers: Sequence[Optimizer], pending: Sequence[Optimizer]) -> dict[str, Any]:
    """What a checkpoint holds beside Lightning's optimizer states: groups, inner optimizers and gradients.

    `pending` are those whose gradients wait for a later step, as with accumulation by hand.
    """
    names: dict[torch.Tensor, str] = {parameter: name for name, parameter in tensors.parameters(module).items()}
    shapes = [
        OptimizerShape(kind=type(each).__name__, groups=[list(map(names.get, g["params"])) for g in each.param_groups])
        for each in optimizers
    ]
    inner = {
        key: {names[parameter]: dict(state) for parameter, state in each.state.items() if parameter in names}
        for key, each in _inner(optimizers)
    }
    waiting = [p for each in pending for group in each.param_groups for p in group["params"] if p.grad is not None]
    return {
        "shapes": shapes,
        "inner": inner,
        "gradients": {names[each]: each.grad for each in waiting if each in names},
    }


def have_kinds(optimizers: Sequence[Optimizer], saved: dict[str, Any]) -> bool:
    return [type(each).__name__ for each in optimizers] == [shape["kind"] for shape in saved["shapes"]]


def regroup(module: nn.Module, optimizers: Sequence[Optimizer], saved: dict[str, Any]) -> None:
    """Give the optimizers the parameter groups that they had, to which a hook may have added."""
    if not have_kinds(optimizers, saved):
        was, now = [shape["kind"] for shape in saved["shapes"]], [type(each).__name__ for each in optimizers]
        raise PipelineError(
            f"the checkpoint has the state of {', '.join(was)}, but `configure_optimizers` gives {', '.join(now)}; "
            "have it return the optimizer of the current epoch, or start a new run from these weights"
        )
    named = tensors.parameters(module)
    for optimizer, shape in zip(optimizers, saved["shapes"], strict=True):
        if not all(name in named for group in shape["groups"] for name in group):
            continue  # it trains tensors outside of the module, which only their order can match up
        groups = [[named[name] for name in group] for group in shape["groups"]]
        for group, parameters in zip(optimizer.param_groups, groups, strict=False):
            group["params"] = parameters
        for parameters in groups[len(optimizer.param_groups) :]:
            optimizer.add_param_group({"params": parameters})


def restore_inner(module: nn.Module, optimizers: Sequence[Optimizer], saved: dict[str, Any]) -> None:
    named = tensors.parameters(module)
    for key, optimizer in _inner(optimizers):
        for name, state in saved["inner"].get(key, {}).items():
            optimizer.state[named[name]] = {field: _beside(named[name], value) for field, value in state.items()}


def restore_gradients(module: nn.Module, saved: dict[str, Any]) -> None:
    named = tensors.parameters(module)
    for name, gradient in saved["gradients"].items():
        named[name].grad = _beside(named[name], gradient)


def _inner(optimizers: Sequence[Optimizer]) -> Iterator[tuple[str, Optimizer]]:
    """The optimizers that others wrap without saving them, as SAM does."""
    for number, outer in enumerate(optimizers):
        for name, value in vars(outer).items() if type(outer).state_dict is Optimizer.state_dict else ():
            if isinstance(value, Optimizer) and value.state is not outer.state:
                yield f"{number}.{name}", value


def _beside(parameter: nn.Parameter, value: Any) -> Any:
    """Place a state tensor as its parameter is placed, if it has that shape. Step counters stay on the host."""
    shaped_alike = isinstance(value, torch.Tensor) and value.shape == parameter.shape
    return tensors.sharded_like(parameter, value.to(parameter.device)) if shaped_alike else value
