"""Running the steps of a module that has sharded parameters, so that it gets the gradients that DDP would give it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from harness.compat import dtensor
from harness.compat import fsdp as internals
from harness.compat.ddp import exempt_from_ddp
from harness.compat.fsdp import Unit
from harness.distributed.group import Group
from harness.distributed.world import World
from harness.errors import PipelineError
from harness.training import fsdp, tensors
from harness.training.context import Context, topology
from harness.training.partial_gradients import refuse_partial_gradients

_BUCKET = 2**22
"""Gradients up to this many elements are averaged together, in one flat copy."""
_DENSE, _SPARSE = 1, 2
_COMPARISONS = 3
"""How many backward passes tensor peers compare. Behind a layer that starts at zero, the first gives only zeros."""


class ShardedSteps:
    """Serves the strategy for one stage, whether we have sharded the module, or it has sharded itself or a part.

    Every trainable parameter is averaged by one of two means: FSDP2 reduces those of its units, and this class the
    others. A parameter that only some ranks have used gets zeros from the rest, and one that none has used gets no
    gradient, so that momentum and weight decay leave it alone.
    """

    def __init__(self, module: LightningModule, world: World, context: Context) -> None:
        self._world, self._manual = world, not module.automatic_optimization
        self._held: list[Unit] = []
        self._blocks: list[Unit] = []
        for name, each in module.named_modules():
            if isinstance(each, FSDPModule):
                (self._held if fsdp.is_held(module, each) else self._blocks).extend(Unit.adopt(each, name))
        for unit in self._units:
            unit.announce = world.expect
        dtensor.correct(shard for unit in self._units for shard in unit.shards)
        internals.initialise(module)

        reduced, exempt = {shard for unit in self._units for shard in unit.shards}, exempt_from_ddp(module)
        others = {name: each for name, each in module.named_parameters() if each not in reduced and name not in exempt}
        self._others = {each: _averaging_group(name, each, context) for name, each in others.items()}
        # Tensor peers compute the same gradient for a weight that they do not split, but only if every kernel is
        # deterministic. Averaging it keeps their copies equal in any case.
        peers = topology(context).tensor_peers
        copied = [each for each in reduced if peers.size > 1 and not _ranks_of(each) >= set(peers.ranks)]
        self._averaged = self._others | dict.fromkeys(copied, peers)
        unsplit = {each for each in self._others if not isinstance(each, DTensor)}.union(copied)
        self._peers = peers
        self._unsplit = {name: each for name, each in module.named_parameters() if each in unsplit}
        self._comparisons_left = _COMPARISONS if peers.size > 1 else 0
        self._reduces_each_batch = self._manual or fsdp.saves_memory(module) or (not reduced and peers.size == 1)
        self._accumulates = self._unreduced = False
        self._mixing = ExitStack()

    @property
    def _units(self) -> list[Unit]:
        return [*self._held, *self._blocks]

    @contextmanager
    def step(self, inspect: Callable[[], None], *, training: bool) -> Iterator[None]:
        """Around a `training_step`, a `validation_step` and so on.

        `inspect` is called while the held parameters are whole, before each rank keeps just its rows of its changes.
        """
        self._mixing.close()
        for unit in self._held:
            if training:
                unit.defer()
            if not (training and self._manual):
                unit.pin(gather=True)
        try:
            yield
            if training and self._held and not self._manual:
                inspect()
        finally:
            # The hooks that come before the backward pass see shards, as all others do.
            for unit in self._held:
                unit.unpin(keep_changes=True)
                if training and self._manual:
                    unit.release()

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Around a batch that more follow before the optimizer steps."""
        self._accumulates = True
        try:
            yield
        finally:
            self._accumulates = False

    @contextmanager
    def backward(self, note_gradient: Callable[[Tensor], None]) -> Iterator[None]:
        """Around a backward pass. `note_gradient` is shown one of this rank's own gradients."""
        self._mixing.close()
        without_gradient = {shard for unit in self._blocks for shard in unit.shards if shard.grad is None}
        reduces = self._reduces_each_batch or not self._accumulates
        for unit in self._units:
            if not self._unreduced:
                unit.used.clear()
            if not self._reduces_each_batch:
                unit.reduce_grads = reduces
            unit.reduces_at_once = False
            unit.wait_for_changes()
        for unit in () if self._manual else self._held:
            unit.pin(gather=False)
        yield
        if own := next(filter(None, (unit.gradients() for unit in self._held)), None):
            note_gradient(next(iter(own.values())))

        self._unreduced = not reduces
        if not reduces:
            for unit in self._held:
                unit.keep_gradients()
            return
        used = self._used_anywhere()
        for unit in self._held:
            unit.finish([shard in used for shard in unit.shards])
            unit.reduces_at_once = True
            if self._manual:
                unit.defer()
        for shard in without_gradient.difference(used):
            shard.grad = None
        if self._comparisons_left:
            self._comparisons_left -= 1
            compared = {name: each for name, each in self._unsplit.items() if used.get(each) == _DENSE}
            refuse_partial_gradients(compared, self._peers, self._world.device)
        self._average({each: kind for each, kind in used.items() if self._averaged.get(each)})
        if any(not isinstance(each, DTensor) and each.grad is not None for each in self._others):
            internals.mixing_whole_and_sharded(self._mixing)

    def after_batch(self) -> None:
        self._mixing.close()
        for unit in self._held:
            unit.release()

    def close(self) -> None:
        self.after_batch()
        for unit in self._units:
            unit.announce = None

    def _used_anywhere(self) -> dict[nn.Parameter, int]:
        """The parameters that have a gradient on some rank. The hosts agree on this, so no device is waited for."""
        mine: dict[nn.Parameter, int] = {}
        for unit in self._units:
            numbers = unit.used | unit.gradients().keys()
            mine |= {shard: _DENSE * (number in numbers) for number, shard in enumerate(unit.shards)}
        for each in self._others:
            mine[each] = 0 if each.grad is None else _SPARSE if each.grad.is_sparse else _DENSE
        kinds = torch.tensor(list(mine.values()), dtype=torch.uint8, device="cpu")
        self._world.control.all_reduce(kinds, "max", label="the end of the backward pass")
        return {each: kind for each, kind in zip(mine, kinds.tolist(), strict=True) if kind}

    @torch.no_grad()
    def _average(self, used: Mapping[nn.Parameter, int]) -> None:
        buckets: dict[tuple[Group, torch.dtype, int], list[Tensor]] = {}
        for number, each in enumerate(used):
            each.grad = torch.zeros_like(each) if each.grad is None else each.grad
            if each.grad.is_sparse:
                each.grad = each.grad.to_dense()
            if isinstance(each, DTensor) and isinstance(each.grad, DTensor):
                each.grad = each.grad.redistribute(placements=each.placements)
            gradient, group = tensors.local(each.grad), self._averaged[each]
            assert group is not None
            key = (group, gradient.dtype, number if gradient.numel() > _BUCKET else -1)
            buckets.setdefault(key, []).append(gradient)
        for (group, *_), gradients in buckets.items():
            flat = torch.cat([gradient.flatten() for gradient in gradients]).div_(group.size)
            group.all_reduce(flat, "sum", label="the gradients that FSDP2 does not reduce")
            for gradient, mean in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
                gradient.copy_(mean.view(gradient.shape))
        for each, kind in used.items():
            if kind == _SPARSE and each.grad is not None:
                each.grad = each.grad.to_sparse(1)


def _ranks_of(parameter: Tensor) -> set[int]:
    assert isinstance(parameter, DTensor)
    return set(parameter.device_mesh.mesh.flatten().tolist())


def is_split_by_tensor_peers(parameter: Tensor, context: Context) -> bool:
    if not isinstance(parameter, DTensor):
        return False
    peers = topology(context).tensor_peers
    return peers.size > 1 and _ranks_of(parameter) == set(peers.ranks)


def _averaging_group(name: str, parameter: nn.Parameter, context: Context) -> Group | None:
    """The ranks that hold the same part of a parameter as this one, but work on other data."""
    groups = context.groups
    if not isinstance(parameter, DTensor):
        return groups["world"]
    if is_split_by_tensor_peers(parameter, context):
        return topology(context).same_part
    mesh = _ranks_of(parameter)
    if mesh >= set(groups["dp"].ranks):  # whoever has spread it over the replicas also communicates for it
        return None
    if mesh <= set(topology(context).batch_peers.ranks):
        return groups["dp"]
    if not parameter.requires_grad:
        return None
    raise PipelineError(
        f"{name} is sharded over some of the replicas, so nothing would average its gradient over the others; "
        "shard it over a dimension of `self.device_mesh`, or apply `fully_shard` to it"
    )
