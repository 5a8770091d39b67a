"""FSDP2 from the inside, made to put up with what ordinary modules do under DDP."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.tensor import DTensor, Shard


class Unit(FSDPParamGroup):
    """The parameters that FSDP2 gathers together. It takes the place of torch's object, and differs from it in this:

    - It announces its collectives, so that ranks that call different submodules do not exchange their weights.
    - It reduces the gradients of the same parameters on all ranks, whichever of them each rank has used.
    - What a forward pass changes in place reaches the shards, and a hook on a shard sees the whole gradient.
    - It can be kept for the length of a step, with `defer` and `pin`.
    """

    name: str
    announce: Callable[[str], None] | None = None
    used: set[int]
    """The numbers of the parameters that got a gradient on this rank, until whoever reads this clears it."""
    reduces_at_once = True
    """Whether a backward pass that nobody will `finish` has to end the deferral by itself."""
    _fsdp_state: FSDPState
    _deferred = _pinned = False
    _entered_by: nn.Module | None = None
    _seen_shards: list[Tensor | None]
    _aliases: dict[int, Tensor]

    @classmethod
    def adopt(cls, module: FSDPModule, name: str) -> list["Unit"]:
        """The units of a module that `fully_shard` was applied to."""
        state: Any = module._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        for group in groups:
            if type(group) is FSDPParamGroup:
                cls._take_over(group, state, name)
        return [group for group in groups if isinstance(group, cls)]

    @classmethod
    def _take_over(cls, group: Any, state: FSDPState, name: str) -> None:
        group.__class__ = cls
        group.name, group.used, group._fsdp_state = name, set(), state
        group._aliases, group._seen_shards = {}, [None] * len(group.fsdp_params)

    @property
    def shards(self) -> list[nn.Parameter]:
        return [each.sharded_param for each in self.fsdp_params]

    def gradients(self) -> dict[int, Tensor]:
        """This rank's own gradients that are not yet reduced, by the parameter's number."""
        found = {}
        for number, each in enumerate(self.fsdp_params):
            newest = getattr(getattr(each, "_unsharded_param", None), "grad", None)
            found[number] = each.unsharded_accumulated_grad if newest is None else newest
        return {number: gradient for number, gradient in found.items() if gradient is not None}

    def gather_for(self, submodule: nn.Module) -> None:
        """Have a direct call of `submodule` count as a call of this unit, as `vae.encode` needs for `vae.encoder`."""
        submodule.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True)
        submodule.register_forward_hook(self._leave)

    def defer(self) -> None:
        """Until `finish`, reduce no gradient and free no memory. The graph of a gradient penalty needs that memory."""
        self._deferred = True
        for each in self.fsdp_params:
            each.free_unsharded_param = _keep  # type: ignore[method-assign]

    def pin(self, *, gather: bool) -> None:
        """Put the whole parameters on their modules until `unpin`. Without `gather`, they are the last ones."""
        if gather:
            self.unshard()
            self.wait_for_unshard()
        else:
            self._to_unsharded()
        self._pinned = True

    def unpin(self, *, keep_changes: bool) -> None:
        if self._pinned and keep_changes:
            self._write_back()
        self._pinned = False
        self._to_sharded()

    def wait_for_changes(self) -> None:
        """Make later gathers, which have CUDA streams of their own, wait for what was written to the shards."""
        event = self.device_handle.Event()
        event.record()
        self._wait_all_gather_streams_on_event(event)

    def finish(self, used_anywhere: Sequence[bool]) -> None:
        """End the deferral, and reduce the gradients of the parameters that any rank has used."""
        self._fill_gradients(used_anywhere)
        self.release()
        if any(used_anywhere):
            self._training_state = TrainingState.IDLE
            self._fsdp_state._root_post_backward_final_callback()

    def keep_gradients(self) -> None:
        """End the deferral, and leave the gradients for a later `finish`."""
        self.release()
        self._training_state = TrainingState.IDLE
        self._fsdp_state._root_post_backward_final_callback()

    def release(self) -> None:
        self.unpin(keep_changes=False)
        if self._deferred:
            self._deferred = False
            for each in self.fsdp_params:
                del each.free_unsharded_param
                each.free_unsharded_param()

    def unshard(self, async_op: bool = False) -> None:
        if not self.is_unsharded and self._all_gather_result is None:
            self._announce("gathering")
            self._follow_assignments()
        super().unshard(async_op)

    def post_forward(self, module: nn.Module, input: Any, output: Any) -> Any:
        if self._pinned:  # it stays out of the order that FSDP2 prefetches by, since ranks may call it differently
            self._training_state = TrainingState.IDLE
            return output
        self._write_back()
        return super().post_forward(module, input, output)

    def post_backward(self, *unused: Any) -> None:
        if self._deferred:
            self._training_state = TrainingState.POST_BACKWARD
            self._to_sharded()
            return
        gradients = self.gradients()
        self.used.update(gradients)
        if self._training_state == TrainingState.PRE_BACKWARD:
            self._fill_gradients([shard.requires_grad for shard in self.shards])
        if self.gradients() and self._orig_dtype is None:  # it was all frozen when FSDP2 looked for its types
            self._init_mp_dtypes()
        if self.gradients() and self.reduce_grads:
            self._announce("reducing the gradients of")
        super().post_backward(*unused)

    def finalize_backward(self) -> None:
        if self._deferred and self.reduces_at_once and self.gradients():  # the user has called `loss.backward()`
            self._deferred, self._training_state = False, TrainingState.PRE_BACKWARD
            self.post_backward()
            self._deferred, self._training_state = True, TrainingState.IDLE
        super().finalize_backward()  # type: ignore[no-untyped-call]

    def _to_sharded(self) -> None:
        if not self._pinned:
            super()._to_sharded()  # type: ignore[no-untyped-call]

    def _to_unsharded(self) -> None:
        super()._to_unsharded()  # type: ignore[no-untyped-call]
        for each in self.fsdp_params:
            shard, whole = each.sharded_param, each.unsharded_param
            if shard._backward_hooks is not None and whole._backward_hooks is None and whole.requires_grad:
                whole._backward_hooks = shard._backward_hooks
            if shard._post_accumulate_grad_hooks:
                raise RuntimeError(
                    f"a sharded parameter of {self.name or 'the module'} got a post-accumulate-grad hook, which FSDP2 "
                    "never calls; register it by `configure_model`, which leaves that parameter whole"
                )
        if not self._aliases:
            self._aliases = {i: _local(each.unsharded_param).data for i, each in enumerate(self.fsdp_params)}

    def _announce(self, action: str) -> None:
        if self.announce:
            self.announce(f"FSDP2 is {action} {self.name or 'the module'}, which all ranks must call alike")

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.is_unsharded:
            return None
        self._entered_by = module
        return self._fsdp_state._pre_forward(module, args, kwargs)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self._entered_by is not module:
            return None
        self._entered_by = None
        return self._fsdp_state._post_forward(module, args, output)

    def _fill_gradients(self, wanted: Sequence[bool]) -> None:
        for each, is_wanted in zip(self.fsdp_params, wanted, strict=True):
            if is_wanted and each.unsharded_param.grad is None and each.unsharded_accumulated_grad is None:
                each.unsharded_param.grad = torch.zeros_like(each.unsharded_param)

    def _follow_assignments(self) -> None:
        """Gather from the tensor that a parameter has now, if its `.data` was assigned to."""
        for number, each in enumerate(self.fsdp_params):
            shard: Any = each.sharded_param
            if self.is_sharded and shard._local_tensor is not self._seen_shards[number]:
                each.reset_sharded_param()
                self._seen_shards[number] = shard._local_tensor

    @torch.no_grad()
    def _write_back(self) -> None:
        """Copy this rank's rows of the whole parameters to its shards, which a momentum update, say, never saw."""
        shards, rows = [], []
        for number, each in enumerate(self.fsdp_params):
            whole, shard = each.unsharded_param, each.sharded_param._local_tensor  # type: ignore[attr-defined]
            each.sharded_param.requires_grad_(whole.requires_grad)
            if each.fsdp_placement != Shard(0):
                continue
            gathered = self._aliases[number]
            # Its `.data` may have been assigned to, which the next gather would miss.
            if _local(whole).data_ptr() != gathered.data_ptr():
                gathered.copy_(_local(whole))
                if isinstance(whole, DTensor):
                    whole._local_tensor = gathered
                else:
                    whole.data = gathered
            if not shard.numel():
                continue
            start = each.mesh_info.shard_mesh_rank * each.padded_sharded_param_size[0]
            own = gathered[start : start + len(shard)]
            if own.dtype != shard.dtype:  # values that have not changed keep the digits that the gather left out
                own = own.to(shard.device)
                own = torch.where(own == shard.to(own.dtype), shard, own)
            shards.append(shard)
            rows.append(own)
        if shards:
            torch._foreach_copy_(shards, rows)


def _local(tensor: Tensor) -> Tensor:
    """A gathered parameter is still a `DTensor` if tensor parallelism has split it."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _keep() -> None:
    """Stands in for freeing a gathered parameter."""


def initialise(module: nn.Module) -> None:
    """Set FSDP2 up from the outside in. It would take whichever unit is called first for the outermost."""
    for each in module.modules():
        if isinstance(each, FSDPModule):
            each._get_fsdp_state()._lazy_init()


def has_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def mixing_whole_and_sharded(scope: ExitStack) -> None:
    """Let an optimizer and gradient clipping take whole tensors along with sharded ones, until `scope` closes."""
    from torch.distributed.tensor.experimental import implicit_replication

    scope.enter_context(implicit_replication())
