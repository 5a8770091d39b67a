"""Parameters that sharding has replaced, and that the user's code still refers to."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from harness.training import tensors


class Replaced(nn.Parameter):
    """What an old parameter becomes. Anything that is done to it is done to the one that stands in its place now.

    A list that the constructor has made for a penalty, say, would otherwise hold weights that nothing trains.
    """

    place: tuple[nn.Module, str]

    @classmethod
    def turn(cls, old: nn.Parameter, owner: nn.Module, name: str) -> None:
        if isinstance(old, DTensor):  # tensor parallelism made it a moment ago, so the user has no reference to it
            return
        if type(old) is nn.Parameter:
            old.data = old.new_empty(0)
        old.__class__ = cls
        vars(old)["place"] = owner, name

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Any:
        args, kwargs = tensors.replace((args, dict(kwargs or {})), lambda _, each: current(each))
        # Sharded tensors have methods and properties of their own, so these are looked up anew.
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__") and hasattr(func.__self__, "__name__"):
            return (getattr if name == "__get__" else setattr)(args[0], func.__self__.__name__, *args[1:])
        if args and getattr(torch.Tensor, name, None) is func:
            return getattr(args[0], name)(*args[1:], **kwargs)
        return func(*args, **kwargs)


@contextmanager
def noted(module: nn.Module) -> Iterator[None]:
    """Turn the parameters that this block replaces with split ones, as tensor parallelism does, into `Replaced`."""
    before = dict(module.named_parameters())
    yield
    for name, each in module.named_parameters():
        if isinstance(each, DTensor) and before.get(name, each) is not each:
            Replaced.turn(before[name], module, name)


def current(parameter: Any) -> Any:
    if not isinstance(parameter, Replaced):
        return parameter
    owner, name = parameter.place
    return owner.get_parameter(name)


def update(optimizers: Sequence[Optimizer]) -> None:
    """Give the optimizers the real parameters in place of `Replaced` ones, since they key their state by them."""
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["params"] = [current(each) for each in group["params"]]
