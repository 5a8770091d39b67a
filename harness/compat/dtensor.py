"""Sharded tensors, made to give ordinary code the results that whole ones would.

Hooks see shards, and torch silently does something else for some of what they do to a weight. Each correction may
communicate, so all ranks must make the same calls.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor

_READING = ("item", "tolist", "__float__", "__int__", "__bool__")
_DRAWING = ("uniform_", "normal_", "bernoulli_", "exponential_", "log_normal_", "cauchy_", "random_")
_SLICING = ("__getitem__", "narrow", "select", "chunk", "split", "unbind")

_meshes: set[DeviceMesh] = set()
"""Those that weights are sharded over. Other `DTensor`s are the user's own, and slice and draw as torch has it."""


def correct(shards: Iterable[Tensor]) -> None:
    """Patch `DTensor` for the rest of the process, and note the meshes of `shards` as those of weights."""
    _meshes.update(each.device_mesh for each in shards if isinstance(each, DTensor))
    DTensor.data = property(Tensor.data.__get__, _assign)  # type: ignore[assignment, attr-defined]
    for name in _READING:
        setattr(DTensor, name, _of_the_whole(name))
    for name in (*_DRAWING, "__setitem__"):
        setattr(DTensor, name, _changing_the_whole(getattr(Tensor, name)))
    for name in _SLICING:
        setattr(DTensor, name, _slicing_the_whole(getattr(Tensor, name)))


def _own_part(tensor: DTensor, whole: Tensor) -> Tensor:
    if not isinstance(whole, DTensor):
        whole = distribute_tensor(whole.detach(), tensor.device_mesh, tensor.placements, src_data_rank=None)
    return whole.detach().redistribute(tensor.device_mesh, tensor.placements).to_local()  # type: ignore[attr-defined, no-any-return]


def _assign(self: DTensor, value: Any) -> None:
    """Set `.data`. torch ignores `parameter.data = value`, which is how many teachers follow their students."""
    if value.shape != self.shape or value.dtype != self.dtype:
        raise RuntimeError("the `.data` of a sharded parameter cannot change its shape or dtype; use `fsdp: 1`")
    self._local_tensor = _own_part(self, value)


def _of_the_whole(method: str) -> Callable[[Any], Any]:
    """A `method` that reads the whole tensor. torch's `gradient.norm().item()` is the norm of one shard."""
    return lambda tensor: getattr(_whole(tensor), method)()


def _whole(value: Any) -> Any:
    return value.detach().full_tensor() if isinstance(value, DTensor) else value  # type: ignore[attr-defined]


def _may_be_written(tensor: DTensor) -> bool:
    in_a_graph = tensor.requires_grad and torch.is_grad_enabled()
    return not in_a_graph and tensor.device_mesh in _meshes and any(each.is_shard() for each in tensor.placements)


def _changing_the_whole(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `method` so that it changes the whole tensor, of which each rank then keeps its part.

    torch would assign rows to a gathered copy, and draw the same values for every shard.
    """

    @wraps(method)
    def call(self: DTensor, *args: Any, **kwargs: Any) -> Any:
        if not _may_be_written(self):
            return method(self, *args, **kwargs)
        whole = _whole(self)
        result = method(whole, *map(_whole, args), **kwargs)
        self._local_tensor.detach().copy_(_own_part(self, whole))
        return None if result is None else self

    return call


def _slicing_the_whole(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `method` so that its slices write through to the shards.

    torch would give a gathered copy, so that `weight.data[0].zero_()` changed nothing.
    """

    @wraps(method)
    def call(self: DTensor, *args: Any, **kwargs: Any) -> Any:
        if not _may_be_written(self):
            return method(self, *args, **kwargs)
        whole = _whole(self)
        return _Window.onto(self, whole, method(whole, *map(_whole, args), **kwargs))

    return call


class _Window(Tensor):
    """A view of a gathered tensor. What is changed through it in place goes on to the shard."""

    source: tuple[DTensor, Tensor]

    @classmethod
    def onto(cls, sharded: DTensor, whole: Tensor, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(cls.onto(sharded, whole, each) for each in value)
        if type(value) is not Tensor or not torch._C._is_alias_of(value, whole):  # type: ignore[attr-defined]
            return value
        window = value.as_subclass(cls)
        window.source = sharded, whole
        return window

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else kwargs.get("tensor")  # as the functions of `nn.init` pass it on
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if not isinstance(first, cls):
                return result
            sharded, whole = first.source
            if result is first or getattr(func, "__name__", "") == "__setitem__":
                sharded._local_tensor.detach().copy_(_own_part(sharded, whole))
            return cls.onto(sharded, whole, result)
