"""A group of ranks and its collectives."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, TypeVar, overload

import torch
import torch.distributed as dist
from torch import Tensor

from harness.distributed import wire
from harness.distributed.guard.calls import Call, CallChecker, compare
from harness.layout import format_ranks

__group_call__ = True  # tells the guard to watch any thread that passes through this module

T = TypeVar("T")
Op = Literal["sum", "mean", "max", "min", "product"] | dist.ReduceOp | dist.ReduceOp.RedOpType


class Handle(Generic[T]):
    """A collective that was started with `async_op=True`."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] = finish

    def wait(self) -> T:
        """Return what the blocking call returns. On CUDA this orders the current stream, and the host goes on."""
        result = self._finish()
        self._finish = lambda: result
        return result


class Group:
    """Ranks in their declared order, with collectives that mirror `torch.distributed`.

    A root or peer is given as a global rank (`src`, `dst`) or as a rank in the group (`group_src`, `group_dst`).
    `Group([0], 0)` is a group of one, which needs no process group.
    """

    def __init__(
        self,
        ranks: Sequence[int],
        global_rank: int,
        process_group: dist.ProcessGroup | None = None,
        checker: CallChecker | None = None,
    ) -> None:
        self.ranks = tuple(ranks)
        self.size = len(self.ranks)
        self.rank = self.ranks.index(global_rank) if global_rank in self.ranks else None
        """This rank's place in the group, or `None` if the group leaves it out."""
        self.process_group = process_group
        """For raw calls; `None` in a group of one and on a rank that is left out."""
        self._checker = checker
        if self.rank is not None and self.size > 1 and process_group is None:
            raise ValueError("a group of several ranks needs a process group; take it from `context.groups`")

    def __repr__(self) -> str:
        return f"Group([{format_ranks(self.ranks)}], rank={self.rank})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self  # a copied module still runs on these ranks

    def to_global(self, group_rank: int) -> int:
        if type(group_rank) is not int or not 0 <= group_rank < self.size:
            raise ValueError(f"group rank {group_rank!r} is not in 0 to {self.size - 1}; {self._members()}")
        return self.ranks[group_rank]

    def to_group(self, global_rank: int) -> int:
        if global_rank not in self.ranks:
            raise ValueError(f"rank {global_rank!r} is not in this group; {self._members()}")
        return self.ranks.index(global_rank)

    def broadcast(
        self, tensor: Tensor, src: int | None = None, *, group_src: int | None = None, async_op: bool = False
    ) -> Handle[None] | None:
        """Overwrite `tensor` with the source's."""
        root = self._peer("src", src, group_src)
        if not self._enter("broadcast", tensor, f"src={self.ranks[root]}"):
            return _result(None, async_op)
        return _finish(wire.broadcast(self.process_group, tensor, root, async_op), async_op)

    def reduce(
        self,
        tensor: Tensor,
        dst: int | None = None,
        op: Op = "sum",
        *,
        group_dst: int | None = None,
        async_op: bool = False,
    ) -> Handle[None] | None:
        """Overwrite the destination's `tensor` with the members' reduced. The others keep theirs."""
        root, how = self._peer("dst", dst, group_dst), wire.op_name(op, tensor)
        if not self._enter("reduce", tensor, f"{how}, dst={self.ranks[root]}"):
            return _result(None, async_op)
        return _finish(wire.reduce(self.process_group, tensor, how, root, async_op), async_op)

    def all_reduce(
        self, tensor: Tensor, op: Op = "sum", *, label: str = "", async_op: bool = False
    ) -> Handle[None] | None:
        """Overwrite `tensor` with the members' reduced. The guard checks that all give the same `label`."""
        how = wire.op_name(op, tensor)
        if not self._enter("all_reduce", tensor, f"{how}, {label}" if label else how):
            return _result(None, async_op)
        return _finish(wire.reduce(self.process_group, tensor, how, None, async_op), async_op)

    @overload
    def all_gather(self, tensor: Tensor, *, uneven: bool = ..., async_op: Literal[False] = ...) -> list[Tensor]: ...
    @overload
    def all_gather(self, tensor: Tensor, *, uneven: bool = ..., async_op: Literal[True]) -> Handle[list[Tensor]]: ...
    def all_gather(self, tensor: Tensor, *, uneven: bool = False, async_op: bool = False) -> Any:
        """Return the members' tensors in group order. With `uneven`, their first dimensions may differ."""
        if not self._enter("all_gather", tensor, uneven=uneven):
            return _result([] if self.rank is None else [tensor.detach().clone()], async_op)
        return _finish(wire.gather(self.process_group, tensor, None, None, uneven, async_op), async_op)

    @overload
    def gather(
        self,
        tensor: Tensor,
        gather_list: list[Tensor] | None = ...,
        dst: int | None = ...,
        *,
        group_dst: int | None = ...,
        uneven: bool = ...,
        async_op: Literal[False] = ...,
    ) -> list[Tensor] | None: ...
    @overload
    def gather(
        self,
        tensor: Tensor,
        gather_list: list[Tensor] | None = ...,
        dst: int | None = ...,
        *,
        group_dst: int | None = ...,
        uneven: bool = ...,
        async_op: Literal[True],
    ) -> Handle[list[Tensor] | None]: ...
    def gather(
        self,
        tensor: Tensor,
        gather_list: list[Tensor] | None = None,
        dst: int | None = None,
        *,
        group_dst: int | None = None,
        uneven: bool = False,
        async_op: bool = False,
    ) -> Any:
        """Return the members' tensors on the destination, in `gather_list` if given, and `None` elsewhere."""
        root = self._peer("dst", dst, group_dst)
        if gather_list is not None and self.rank != root:
            warnings.warn(f"gather_list is left alone: only rank {self.ranks[root]} receives", stacklevel=2)
            gather_list = None
        if gather_list is not None:
            self._check_list("gather_list", gather_list, tensor, uneven)
        if self._enter("gather", tensor, f"dst={self.ranks[root]}", uneven=uneven):
            return _finish(wire.gather(self.process_group, tensor, root, gather_list, uneven, async_op), async_op)
        return _result(None if self.rank is None else wire.copy_into(gather_list, [tensor.detach().clone()]), async_op)

    def scatter(
        self,
        tensor: Tensor,
        scatter_list: Sequence[Tensor] | None = None,
        src: int | None = None,
        *,
        group_src: int | None = None,
        async_op: bool = False,
    ) -> Handle[None] | None:
        """Overwrite each member's `tensor` with its entry of the source's `scatter_list`."""
        root = self._peer("src", src, group_src)
        parts = list(scatter_list or ()) if self.rank == root else None
        if parts is not None:
            self._check_list("scatter_list", parts, tensor, uneven=False)
        if self._enter("scatter", tensor, f"src={self.ranks[root]}"):
            return _finish(wire.scatter(self.process_group, tensor, parts, root, async_op), async_op)
        if parts:
            tensor.detach().copy_(parts[0].detach())
        return _result(None, async_op)

    @overload
    def all_to_all(
        self, tensor: Tensor, *, split_dim: int = ..., concat_dim: int = ..., async_op: Literal[False] = ...
    ) -> Tensor: ...
    @overload
    def all_to_all(
        self, tensor: Tensor, *, split_dim: int = ..., concat_dim: int = ..., async_op: Literal[True]
    ) -> Handle[Tensor]: ...
    def all_to_all(self, tensor: Tensor, *, split_dim: int = 0, concat_dim: int = 0, async_op: bool = False) -> Any:
        """Send the i-th equal part along `split_dim` to member i, and join what arrives along `concat_dim`.

        Gradients flow back the opposite way.
        """
        if self.rank is not None and tensor.shape[split_dim] % self.size:
            raise ValueError(
                f"dimension {split_dim} of shape {list(tensor.shape)} does not split into {self.size} equal parts; "
                "pad it to a multiple"
            )
        split_dim, concat_dim = range(tensor.ndim)[split_dim], range(tensor.ndim)[concat_dim]
        if not self._enter("all_to_all", tensor, f"split_dim={split_dim}, concat_dim={concat_dim}"):
            return _result(tensor, async_op)
        arrive = wire.all_to_all(self.process_group, tensor, split_dim, concat_dim, async_op)

        def send_back(gradient: Tensor) -> Tensor:
            return self.all_to_all(gradient, split_dim=concat_dim, concat_dim=split_dim)

        return _finish(lambda: _Exchanged.apply(tensor, arrive, send_back), async_op)  # type: ignore[no-untyped-call]

    def send(
        self, tensor: Tensor, dst: int | None = None, *, group_dst: int | None = None, async_op: bool = False
    ) -> Handle[None] | None:
        peer = self._other("dst", dst, group_dst)
        if self._left_out("send", stacklevel=3):
            return _result(None, async_op)
        if self._checker:
            wire.send_header(self.process_group, self._checker.header(_call("send/recv", tensor)), peer)
        return _finish(wire.send(self.process_group, tensor, peer), async_op)

    def recv(
        self, tensor: Tensor, src: int | None = None, *, group_src: int | None = None, async_op: bool = False
    ) -> Handle[None] | None:
        """Overwrite `tensor` with what the source sends."""
        peer = self._other("src", src, group_src)
        if self._left_out("recv", stacklevel=3):
            return _result(None, async_op)
        check = self._expect(tensor, peer)
        if not async_op:
            check()
            return wire.recv(self.process_group, tensor, peer)()
        arrive = wire.recv(self.process_group, tensor, peer)  # the peer may send only once this rank has gone on

        def finish() -> None:
            check()
            arrive()

        return Handle(finish)

    def barrier(self, *, async_op: bool = False) -> Handle[None] | None:
        """Wait until all members have called this. It does not wait for their GPUs."""
        if not self._enter("barrier"):
            return _result(None, async_op)
        return _finish(wire.reduce(self.process_group, torch.zeros(1, device="cpu"), "sum", None, async_op), async_op)

    def broadcast_object(self, value: T, src: int | None = None, *, group_src: int | None = None) -> T:
        """Return the source's `value`. The object variants pickle."""
        root, values = self._peer("src", src, group_src), [value]
        if self._enter("broadcast_object", detail=f"src={self.ranks[root]}"):
            dist.broadcast_object_list(values, group=self.process_group, group_src=root)
        return values[0]

    def gather_object(self, value: T, dst: int | None = None, *, group_dst: int | None = None) -> list[T] | None:
        """Return the members' values on the destination, and `None` elsewhere."""
        root = self._peer("dst", dst, group_dst)
        values = [value] * self.size if self.rank == root else None
        if self._enter("gather_object", detail=f"dst={self.ranks[root]}"):
            dist.gather_object(value, values, group=self.process_group, group_dst=root)
        return values

    def all_gather_object(self, value: T, *, label: str = "") -> list[T]:
        """Return the members' values in group order. The guard checks that all give the same `label`."""
        values = [] if self.rank is None else [value] * self.size
        if self._enter("all_gather_object", detail=label):
            dist.all_gather_object(values, value, group=self.process_group)
        return values

    def _enter(self, name: str, tensor: Tensor | None = None, detail: str = "", *, uneven: bool = False) -> bool:
        """Have the guard check a call, and return whether it needs communication."""
        if uneven and tensor is not None and tensor.ndim == 0:
            raise ValueError("uneven=True needs a first dimension; pass tensor[None]")
        if self._left_out(name, stacklevel=4) or self.size == 1:
            return False
        if self._checker:
            self._checker.check(_call(name, tensor, detail, uneven))
        return True

    def _expect(self, tensor: Tensor, peer: int) -> Callable[[], None]:
        """A function that waits for the header of the peer's next message, and checks that `tensor` fits it."""
        if not self._checker:
            return lambda: None
        mine, theirs = self._checker.header(_call("send/recv", tensor)), wire.recv_header(self.process_group, peer)
        return lambda: compare([mine, theirs()])

    def _left_out(self, name: str, stacklevel: int) -> bool:
        if self.rank is None:
            warnings.warn(f"{name} does nothing on a rank that the group leaves out", stacklevel=stacklevel)
        return self.rank is None

    def _peer(self, role: str, global_rank: int | None, group_rank: int | None) -> int:
        if global_rank is not None and group_rank is None:
            return self.to_group(global_rank)
        if global_rank is None and group_rank is not None:
            return self.to_group(self.to_global(group_rank))
        raise ValueError(f"give either {role} (a global rank) or group_{role} (a rank in the group); {self._members()}")

    def _other(self, role: str, global_rank: int | None, group_rank: int | None) -> int:
        if (peer := self._peer(role, global_rank, group_rank)) == self.rank:
            raise ValueError(f"{role} is this rank itself; name another member; {self._members()}")
        return peer

    def _check_list(self, name: str, tensors: Sequence[Tensor], like: Tensor, uneven: bool) -> None:
        if len(tensors) != self.size:
            raise ValueError(f"{name} has {len(tensors)} tensors; pass {self.size}, one a member; {self._members()}")
        for each in tensors:
            if each.dtype != like.dtype or each.shape[uneven:] != like.shape[uneven:]:
                raise ValueError(
                    f"{name} holds a tensor of {list(each.shape)}, {each.dtype}; "
                    f"make each like the one passed: {list(like.shape)}, {like.dtype}"
                )

    def _members(self) -> str:
        return f"its members are the global ranks {list(self.ranks) if self.size <= 16 else format_ranks(self.ranks)}"


class _Exchanged(torch.autograd.Function):
    """Ties the result of an exchange that is already under way to its input."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, arrive: Callable[[], Tensor], send_back: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.send_back = send_back
        return arrive()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.send_back(gradient), None, None


def _call(name: str, tensor: Tensor | None, detail: str = "", uneven: bool = False) -> Call:
    if tensor is None:
        return Call(name, detail=detail)
    shape = (None, *tensor.shape[1:]) if uneven else tuple(tensor.shape)
    return Call(name, shape, tensor.dtype, tensor.device.type, detail)


def _finish(finish: Callable[[], T], async_op: bool) -> T | Handle[T]:
    return Handle(finish) if async_op else finish()


def _result(value: T, async_op: bool) -> T | Handle[T]:
    return _finish(lambda: value, async_op)
