"""torch's dispatcher, fake tensors and fake process group, as `harness estimate` needs them."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.distributed import distributed_c10d
from torch.distributed.fsdp import FSDPModule
from torch.utils import _python_dispatch, _pytree

from harness.compat.fsdp import Unit
from harness.compat.system import LINUX

_PR_SET_THP_DISABLE = 41
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4

NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
"""What a fake tensor raises for an operator whose result, or the shape of it, depends on values."""
FakeTensor = fake_tensor.FakeTensor
flatten, unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
_reductions: list[Any] = []
"""That of the collective which Python is calling. In torch 2.8, an operator's own argument does not tell."""


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """Sees every operator that this thread runs, after autograd and autocast have done their part."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled under this mode, so spare each operator the wrapper that hides it from the compiler."""
        return False


@dataclass(frozen=True)
class Operator:
    """What the schema of an operator says about it."""

    name: str
    """Without the overload: `aten::add`."""
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    """The arguments that it writes to."""
    results: tuple[str, ...]
    """The types of its results."""
    is_view: bool
    """Whether it only gives a storage another shape, and so touches no values."""
    in_place: bool
    """Whether all it does is write to tensors that keep their shapes."""
    is_batched: bool
    """Whether it does the same to each member of its lists, as the operators of optimizers do."""
    reads_values: bool
    """Whether it turns values into a Python number."""

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.arguments, args, strict=False)) | kwargs


@cache
def describe(function: Any) -> Operator:
    schema, tags = function._schema, function.tags
    written = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    aliases = [each.alias_info for each in schema.returns]
    return Operator(
        schema.name,
        tuple(each.name for each in schema.arguments),
        tuple(each.name for each in written),
        tuple(str(each.type) for each in schema.returns),
        is_view=torch.Tag.inplace_view in tags or (not written and any(aliases)) or schema.name == "aten::set_",
        in_place=bool(written) and all(aliases) and not any(each.kwarg_only for each in written),
        is_batched=schema.name.startswith(("aten::_foreach_", "aten::_fused_adam"))
        and not any(each.name == "scalars" and str(each.type) == "Tensor" for each in schema.arguments),
        reads_values=torch.Tag.data_dependent_output in tags,
    )


def new_fake_mode() -> Any:
    """A fake tensor mode without a fallback, which would run an operator's real kernel on tensors of the full size."""
    mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=False)
    mode.cache_enabled = False  # a cached result does not share the storage that the real one shares
    return mode


def is_faking() -> bool:
    """Whether torch is working out a shape for itself, as `DTensor` does for each new operator."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def start_fake_group(size: int) -> None:
    """Make this process rank 0 of `size`, in a default process group that communicates nothing."""
    import_module("torch.testing._internal.distributed.fake_pg")  # registers the backend
    dist.init_process_group("fake", rank=0, world_size=size, store=dist.HashStore())
    for name in ("allreduce", "reduce"):
        setattr(dist.ProcessGroup, name, _noting_reduction(getattr(dist.ProcessGroup, name)))


def group_of(arguments: dict[str, Any]) -> Any:
    """The process group among the arguments of a collective operator."""
    group = arguments.get("process_group", arguments.get("group_name"))
    if isinstance(group, torch.ScriptObject):
        return dist.ProcessGroup.unbox(group)
    return distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[arg-type]


def _noting_reduction(method: Callable[..., Any]) -> Callable[..., Any]:
    def noted(group: Any, tensors: Any, *options: Any) -> Any:
        _reductions.append(getattr(options[0], "reduceOp", options[0]) if options else dist.ReduceOp.SUM)
        try:
            return method(group, tensors, *options)
        finally:
            _reductions.pop()

    return noted


def is_summing() -> bool:
    """Whether the reduction that is under way is a sum, as those are that torch starts outside of Python."""
    return not _reductions or bool(_reductions[-1] == dist.ReduceOp.SUM)


def finished_work(tensors: list[Tensor]) -> Any:
    """What a collective operator returns to be waited for. DDP takes its averaged buckets from the future."""
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(tensors)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def autocast_as_on_cuda(names: Iterable[str], kernel: Callable[[Any], Callable[..., Any]]) -> torch.library.Library:
    """Have the CPU's autocast call `kernel(operator)` for those of `names` that only CUDA's treats specially.

    This lasts for as long as the result is kept.
    """
    library, has_kernel = torch.library.Library("aten", "IMPL"), torch._C._dispatch_has_kernel_for_dispatch_key
    for name in names:
        if has_kernel(f"aten::{name}", "AutocastCUDA") and not has_kernel(f"aten::{name}", "AutocastCPU"):
            packet, _, overload = name.partition(".")
            library.impl(name, kernel(getattr(getattr(torch.ops.aten, packet), overload or "default")), "AutocastCPU")
    return library


def offloaded_parameters(module: nn.Module) -> list[nn.Parameter]:
    """The shards that FSDP2 keeps on the host."""
    sharded = [(name, each) for name, each in module.named_modules() if isinstance(each, FSDPModule)]
    units = [unit for name, each in sharded for unit in Unit.adopt(each, name)]
    return [each.sharded_param for unit in units for each in unit.fsdp_params if each.offload_to_cpu]


def cheapen_unused_memory() -> None:
    """Make it cheap to allocate large tensors that nothing writes to.

    The allocator writes a header before each, which with huge pages would make 2 MB resident. And by default glibc
    asks the kernel for each large block and gives it back, which takes longer than all else in a hollow operator.
    """
    if not LINUX:
        return
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
