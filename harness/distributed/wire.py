"""Tensors of any dtype and stride over backends that take neither.

Whatever is only moved travels as contiguous bytes. Each function starts a collective and returns the function that
completes it. Roots and peers are ranks in the group.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from harness.compat.collectives import all_gather_single
from harness.compat.views import as_bytes

__collective__ = True  # tells the guard that a thread which stands in this module waits for peers

_HEADER_BYTES = 8192
_HEADER_TAG = 0x4841
"""Keeps headers apart from the messages of users, whose tag is 0 by default."""
_header_sender = ThreadPoolExecutor(1, "harness-headers")

_OPS = ("sum", "mean", "max", "min", "product")
_REDUCIBLE = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.uint8, torch.int8, torch.int32, torch.int64),
)


def op_name(op: Any, tensor: Tensor) -> str:
    """The name of a reduction, given as a string or a `ReduceOp`. Refuses one that `tensor` cannot take."""
    name = op if isinstance(op, str) else getattr(op, "op", op).name
    name = name.lower().replace("avg", "mean")
    if name not in _OPS:
        raise ValueError(f"cannot reduce by {op!r}; use one of {', '.join(_OPS)}")
    if name == "mean" and not (tensor.is_floating_point() or tensor.is_complex()):
        raise ValueError(f"the mean of {tensor.dtype} does not fit that type; convert the tensor, or use 'sum'")
    return name


def _wait(work: dist.Work | None) -> None:
    if work is not None:
        work.wait()


def _into(tensor: Tensor, data: Tensor, work: dist.Work | None) -> Callable[[], None]:
    def finish() -> None:
        _wait(work)
        if data.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(data.view(tensor.dtype).view(tensor.shape))

    return finish


def broadcast(group: ProcessGroup | None, tensor: Tensor, root: int, async_op: bool) -> Callable[[], None]:
    data = as_bytes(tensor)
    work = dist.broadcast(data, group=group, group_src=root, async_op=async_op)
    return (lambda: _wait(work)) if dist.get_rank(group) == root else _into(tensor, data, work)


def reduce(group: ProcessGroup | None, tensor: Tensor, op: str, root: int | None, async_op: bool) -> Callable[[], None]:
    """Reduce to `root`, or to all members without one."""
    receives = root is None or dist.get_rank(group) == root
    wide = torch.float32 if tensor.is_floating_point() else torch.int64
    # gloo uses every member's tensor as scratch space, so those that do not receive send a copy.
    data = tensor.detach().to(tensor.dtype if tensor.dtype in _REDUCIBLE else wide, copy=not receives).contiguous()
    reduction = getattr(dist.ReduceOp, "SUM" if op == "mean" else op.upper())
    if root is None:
        work = dist.all_reduce(data, reduction, group, async_op=async_op)
    else:
        work = dist.reduce(data, op=reduction, group=group, group_dst=root, async_op=async_op)

    def finish() -> None:
        _wait(work)
        if op == "mean":
            data.div_(dist.get_world_size(group))
        if receives and data.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(data)

    return finish


def gather(
    group: ProcessGroup | None,
    tensor: Tensor,
    root: int | None,
    targets: list[Tensor] | None,
    uneven: bool,
    async_op: bool,
) -> Callable[[], list[Tensor] | None]:
    """Gather on `root`, or on all members without one."""
    size = dist.get_world_size(group)
    lengths = None
    if uneven:  # the lengths go from host to host, so no device is waited for
        counts = torch.empty(size, dtype=torch.int64, device="cpu")
        all_gather_single(counts, torch.tensor([len(tensor)], device="cpu"), group)
        lengths = counts.tolist()
        if len(tensor) < max(lengths):
            padded = tensor.new_zeros(max(lengths), *tensor.shape[1:])
            padded[: len(tensor)] = tensor.detach()
            tensor = padded
    parts = None
    if root is None:
        whole = tensor.new_empty(size, *tensor.shape)
        parts = list(whole)
        work = all_gather_single(as_bytes(whole), as_bytes(tensor), group, async_op=async_op)
    else:
        if dist.get_rank(group) == root:
            direct = targets and not uneven and all(t.is_contiguous() and t.device == tensor.device for t in targets)
            parts = targets if direct else list(tensor.new_empty(size, *tensor.shape))
        buffers = parts and [as_bytes(part) for part in parts]
        work = dist.gather(as_bytes(tensor), buffers, group=group, group_dst=root, async_op=async_op)

    def finish() -> list[Tensor] | None:
        _wait(work)
        if parts is None or parts is targets:
            return parts
        return copy_into(targets, [part[:n] for part, n in zip(parts, lengths, strict=True)] if lengths else parts)

    return finish


def copy_into(targets: list[Tensor] | None, parts: list[Tensor]) -> list[Tensor]:
    """`targets` holding `parts`, or `parts` themselves without targets."""
    if targets is None:
        return parts
    if (have := [list(t.shape) for t in targets]) != (need := [list(part.shape) for part in parts]):
        raise ValueError(f"gather_list has the shapes {have}, but {need} arrived; pass those, or no list")
    for target, part in zip(targets, parts, strict=True):
        target.detach().copy_(part)
    return targets


def scatter(
    group: ProcessGroup | None, tensor: Tensor, parts: list[Tensor] | None, root: int, async_op: bool
) -> Callable[[], None]:
    data = as_bytes(tensor)
    buffers = parts and [as_bytes(part) for part in parts]
    return _into(tensor, data, dist.scatter(data, buffers, group=group, group_src=root, async_op=async_op))


def all_to_all(
    group: ProcessGroup | None, tensor: Tensor, split_dim: int, concat_dim: int, async_op: bool
) -> Callable[[], Tensor]:
    size = dist.get_world_size(group)
    parts = tensor.detach().unflatten(split_dim, (size, tensor.shape[split_dim] // size)).movedim(split_dim, 0)
    arrived = parts.new_empty(parts.shape)
    work = dist.all_to_all_single(as_bytes(arrived), as_bytes(parts), group=group, async_op=async_op)

    def finish() -> Tensor:
        _wait(work)
        return torch.flatten(arrived.movedim(0, concat_dim), concat_dim, concat_dim + 1).detach()

    return finish


def send(group: ProcessGroup | None, tensor: Tensor, peer: int) -> Callable[[], None]:
    work = dist.isend(as_bytes(tensor), group=group, group_dst=peer)
    return lambda: _wait(work)


def recv(group: ProcessGroup | None, tensor: Tensor, peer: int) -> Callable[[], None]:
    data = as_bytes(tensor)
    return _into(tensor, data, dist.irecv(data, group=group, group_src=peer))


def send_header(group: ProcessGroup | None, text: str, peer: int) -> None:
    """Send a line of text from host to host. A thread waits for its delivery, since the peer may be sending too."""
    data = torch.frombuffer(bytearray(text.encode().ljust(_HEADER_BYTES)), dtype=torch.uint8)
    if work := dist.isend(data, group=group, tag=_HEADER_TAG, group_dst=peer):
        _header_sender.submit(work.wait)


def recv_header(group: ProcessGroup | None, peer: int) -> Callable[[], str]:
    data = torch.empty(_HEADER_BYTES, dtype=torch.uint8, device="cpu")
    work = dist.irecv(data, group=group, tag=_HEADER_TAG, group_src=peer)

    def finish() -> str:
        _wait(work)
        return data.numpy().tobytes().decode().rstrip()

    return finish
