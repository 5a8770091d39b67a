"""Refusing a model on `meta` that its initialising methods would give other values than its constructor has.

All that is left of a constructor's work on `meta` is how often it wrote to each tensor. A rehearsal counts the same for
the methods, and the two counts are compared here.
"""

from collections import Counter
from collections.abc import Mapping

from torch import Tensor, nn

from harness.compat.modules import Structure, is_a_copy
from harness.errors import PipelineError
from harness.training import empty
from harness.training.initialisers import Initialiser, Kind

REMEDY = "give the model a `reset_parameters` method that sets it, or load it with `weights_from`"

Writers = list[tuple[Initialiser, int]]
"""The methods that write to one tensor, and how often each does."""


def refuse_other_values(module: nn.Module, writers: Mapping[str, Writers], constructed: Mapping[str, int]) -> None:
    """Raise if the `writers` would not repeat a constructor, whose writes to each tensor `constructed` counts."""
    named = empty.named_tensors(module)
    applied, passed_over = list[str](), list[str]()
    for name in (name for name in writers if name in constructed):
        if problem := _problem(module, name, named[name], writers[name], constructed[name]):
            raise _lost(name, problem)
        defaults = [count for each, count in writers[name] if each.kind is Kind.DEFAULT]
        if defaults and _by_kind(writers[name])[Kind.APPLIED]:
            # Of tied layers, only one has made the tensor.
            by_default = min(defaults) if _holders(named[name], writers[name]) > 1 else sum(defaults)
            (applied if constructed[name] > by_default else passed_over).append(name)
    # A constructor that applies it to nothing leaves that for later, as is usual on `meta`.
    if applied and passed_over:
        raise _lost(
            passed_over[0],
            f"the constructor did not apply `_init_weights` to it, as it did to {applied[0]}; give the model a "
            "`reset_parameters` method that applies `_init_weights` where it belongs",
        )


def _problem(module: nn.Module, name: str, tensor: Tensor, writers: Writers, constructed: int) -> str | None:
    counts = _by_kind(writers)
    # transformers starts the tensors of its own classes over, whatever their constructors wrote. But what was written
    # to one of torch's layers, beyond its default, is the user's work on the finished model.
    repeated = counts.total() - (counts[Kind.TRANSFORMERS] if counts[Kind.DEFAULT] else 0)
    if constructed > repeated:
        return f"what the constructor wrote to it is lost, and no `reset_parameters` repeats all of that; {REMEDY}"
    # The layers of a stack are often copies of one, and may as well start from draws of their own.
    if is_a_copy(tensor) and not (tensor.requires_grad and _is_in_a_stack(module, name)):
        return (
            "a copy gets none of its original's values; build it with its own constructor, and copy the values in "
            "`on_train_start` if `global_step` is 0, or load it with `weights_from`"
        )
    if counts.keys() != {Kind.DEFAULT} or not isinstance(tensor, nn.Parameter):
        return None
    if not constructed:  # torch's layers write to each parameter that they make
        return f"it has replaced its layer's own parameter, and the values that it was made with are lost; {REMEDY}"
    layers = sorted({type(each.module).__name__ for each, _ in writers})
    if len(layers) > 1 and _holders(tensor, writers) > 1:
        return f"nothing shows whose values it has, of the tied {' and '.join(layers)}; {REMEDY}"
    return None


def _by_kind(writers: Writers) -> Counter[Kind]:
    counts = Counter[Kind]()
    for initialiser, count in writers:
        counts[initialiser.kind] += count
    return counts


def _holders(tensor: Tensor, writers: Writers) -> int:
    """How many of the writing layers have `tensor` as a parameter of their own."""
    layers = {each.module for each, _ in writers}
    return sum(any(each is tensor for each in layer.parameters(recurse=False)) for layer in layers)


def _is_in_a_stack(module: nn.Module, name: str) -> bool:
    """Whether the tensor `name` lies within a `ModuleList` or a `Sequential` of layers that are all of one class."""
    parts = name.split(".")
    around = [module.get_submodule(".".join(parts[:end])) for end in range(1, len(parts))]
    lists = [each for each in around if isinstance(each, nn.ModuleList | nn.Sequential)]
    return any(len(set(map(type, each))) == 1 for each in lists)


def refuse_attributes_on_meta(module: nn.Module) -> None:
    """Refuse a plain attribute that is still on `meta`.

    Some of torch's kernels take a tensor on `meta` beside real ones, and return whatever their memory held.
    """
    for path, owner in module.named_modules():
        for name, value in vars(owner).items():
            # A hook may compute the attribute before each call, as that of `weight_norm` does.
            if isinstance(value, Tensor) and value.is_meta and not Structure.of(owner).hooks:
                problem = 'nothing can fill it, since it is no parameter or buffer; build it with `device="cpu"`'
                raise _lost(f"{path}.{name}".lstrip("."), problem)


def _lost(name: str, problem: str) -> PipelineError:
    return PipelineError(f"{name} was built on `meta`, where {problem}", key="model")
