"""The Lightning strategy: DDP or FSDP2 over ranks that are already running."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from harness.compat.collectives import average_gradients_on_gloo, broadcast_coalesced
from harness.compat.ddp import SteadyDDP, exempt_from_ddp, replicated_state
from harness.distributed.world import World
from harness.errors import PipelineError
from harness.layout import Layout
from harness.training import tensors
from harness.training.context import Context
from harness.training.data.stage_data import StageData

T = TypeVar("T")


def _saved_buffers(module: nn.Module) -> list[str]:
    saved = module.state_dict().keys() - exempt_from_ddp(module)
    return [name for name, _ in module.named_buffers() if name in saved]


class _Environment(LightningEnvironment):
    """Tells Lightning which rank this is. The launcher has decided that, and the next stage runs on the same ranks."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self._world, self._place = world, world.places[world.rank]

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return self._world.size

    def global_rank(self) -> int:
        return self._world.rank

    def local_rank(self) -> int:
        return self._place.local_rank

    def node_rank(self) -> int:
        return self._place.node

    def teardown(self) -> None:
        """Keep `WORLD_SIZE` in the environment, which Lightning would remove."""


class BFloat16Mixed(MixedPrecision):
    def __init__(self, device: str) -> None:
        super().__init__("bf16-mixed", device)

    def clip_gradients(self, *args: Any, **kwargs: Any) -> None:
        """Lightning refuses to clip for a fused optimizer, since that unscales by itself; but bf16 is not scaled."""
        Precision.clip_gradients(self, *args, **kwargs)


class MeshStrategy(DDPStrategy):
    """Lightning's view of the running ranks. It offers the steps of `prepare_model`, and routes Lightning's own
    collectives through groups that the guard checks."""

    prepare: Callable[[Any], Iterator[None]]
    """`prepare_model`, given the Trainer. Whoever builds the strategy sets it."""

    def __init__(self, context: Context, world: World, layout: Layout, stage_data: StageData) -> None:
        super().__init__(
            parallel_devices=[world.device] * context.groups["node"].size, cluster_environment=_Environment(world)
        )
        self.context, self.world, self.layout, self.stage_data = context, world, layout, stage_data
        self.sharded = False
        self._shared_buffers: list[str] = []
        self._unsynced: dict[str, nn.Parameter] = {}
        self._preparation: Iterator[None] = iter(())

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.context.groups["dp"].size, "rank": self.context.groups["dp"].rank}

    @property
    def launcher(self) -> None:
        """Start no processes: the launcher has already started every rank."""

    def set_world_ranks(self) -> None:
        """Keep the ranks as they are. Lightning would derive them from the nodes, whose ranks need not be in a row."""

    def setup_distributed(self) -> None:
        module = self.lightning_module
        if module is not None and is_overridden("configure_model", module):
            module._device_mesh = self.world.device_mesh(self._by_replica(), ("data_parallel", "tensor_parallel"))

    def _by_replica(self) -> list[tuple[int, ...]]:
        return list(zip(*self.layout["dp"], strict=True))

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Models are made on the CPU: alike on any layout, and never whole on a GPU if they are to be sharded."""
        with self.precision_plugin.tensor_init_context():
            yield

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self._preparation = self.prepare(trainer)
        next(self._preparation)

    def finish_setup(self) -> None:
        next(self._preparation, None)

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def convert_module(self) -> None:
        """Apply `sync_batchnorm`, and the precision if it is one that changes the parameters' type."""
        if self._layer_sync and self._module.trainer.state.fn == TrainerFn.FITTING:
            self._layer_sync.apply(self._module)
        self.precision_plugin.convert_module(self._module)

    def note_sharding(self, *, by_us: bool) -> None:
        """Learn whether the module is sharded. One that has sharded itself also looks after its own buffers."""
        module = self._module
        self.sharded = by_us or any(isinstance(parameter, DTensor) for parameter in module.parameters())
        if by_us:
            self._shared_buffers = _saved_buffers(module)
        if not self.world.uses_nccl:
            average_gradients_on_gloo(module)

    def replicate(self) -> None:
        """Unless the module is sharded, give all ranks the weights of rank 0, and for training wrap it in DDP."""
        module = self._module
        if self.world.size == 1:
            return
        if not self.sharded and module.trainer.state.fn == TrainerFn.FITTING:
            self.model = self._wrap_in_ddp(module)
            if not module.automatic_optimization:  # Lightning then turns off the flag that has DDP share them
                self._shared_buffers = _saved_buffers(module)
        elif not self.sharded:
            broadcast_coalesced(self.world.replication, replicated_state(module))
        self._note_unsynced(module)

    def _share_buffers(self) -> None:
        """Give all ranks the buffers of rank 0, which are those that are saved, where DDP does not do so."""
        if self._shared_buffers and self.lightning_module is not None:
            buffers = [self.lightning_module.get_buffer(name).data for name in self._shared_buffers]
            broadcast_coalesced(self.world.replication, buffers)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._share_buffers()
        if any(parameter.requires_grad for parameter in self._unsynced.values()):
            self._sync_thawed()

    def _sync_thawed(self) -> None:
        """DDP averages the gradients only of what was trainable when it was set up, so set it up again."""
        module = self._module
        if not isinstance(self.model, SteadyDDP):
            name = next(name for name, parameter in self._unsynced.items() if parameter.requires_grad)
            raise PipelineError(
                f"{name} became trainable, but was left unsharded for being frozen; list its module's class here",
                key="plugins.mesh.wrap",
            )
        self.model.detach_from_module()
        resting = [p for name, p in module.named_parameters() if not p.requires_grad and name not in self._unsynced]
        for parameter in resting:
            parameter.requires_grad_(True)
        self.model = self._wrap_in_ddp(module)
        self._note_unsynced(module)
        for parameter in resting:
            parameter.requires_grad_(False)

    def _note_unsynced(self, module: nn.Module) -> None:
        whole = {name: each for name, each in module.named_parameters() if not isinstance(each, DTensor)}
        self._unsynced = {name: each for name, each in whole.items() if not each.requires_grad}

    def on_validation_start(self) -> None:
        self._share_buffers()

    def _wrap_in_ddp(self, model: nn.Module) -> DistributedDataParallel:
        if self.root_device.type != "cuda":
            return SteadyDDP(model, None, self.world.replication)
        torch.cuda.synchronize()  # in the middle of training, an optimizer step may still be queued
        with torch.cuda.stream(torch.cuda.Stream()):
            wrapped = SteadyDDP(model, self.determine_ddp_device_ids(), self.world.replication)
        torch.cuda.synchronize()
        return wrapped

    def pre_backward(self, closure_loss: Tensor) -> None:
        with self.model.without_advice() if isinstance(self.model, SteadyDDP) else nullcontext():
            super().pre_backward(closure_loss)

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().backward(closure_loss * 0 if self.stage_data.dummy else closure_loss, *args, **kwargs)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self.world.control.barrier()

    def broadcast(self, obj: T, src: int = 0) -> T:
        return self.world.control.broadcast_object(obj, src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor) or group not in (None, dist.group.WORLD):
            return super().reduce(tensor, group, reduce_op)
        if not tensor.is_floating_point() and str(reduce_op).lower() in ("mean", "avg"):
            tensor = tensor.to(torch.get_default_dtype())
        self.context.groups["world"].all_reduce(tensor, reduce_op or "sum")
        return tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        flag = torch.tensor(int(decision), device="cpu")
        self.world.control.all_reduce(flag, "min" if all else "max", label="a decision")
        return bool(flag)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if sync_grads or group not in (None, dist.group.WORLD):
            return super().all_gather(tensor, group, sync_grads)
        evaluates = self.lightning_module is not None and not self.lightning_module.trainer.training
        parts = self.context.groups["world"].all_gather(tensor, uneven=evaluates and tensor.ndim > 0)
        if len({part.shape for part in parts}) > 1:
            rank_zero_warn(
                "Ranks evaluate different numbers of samples, so `self.all_gather` repeats some to fill its result. "
                "`harness.context(trainer).groups['dp'].all_gather(tensor, uneven=True)` repeats none."
            )
            longest = max(parts, key=len)
            parts = [torch.cat([part, longest[len(part) :]]) for part in parts]
        return torch.stack(parts)

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """A user's checkpoint is an ordinary one: whole tensors in one file."""

        def whole(_: tensors.KeyPath, tensor: Tensor) -> Tensor | None:
            if not isinstance(tensor, DTensor):
                return tensor
            gathered = tensor.full_tensor()
            return gathered.cpu() if self.is_global_zero else None

        super().save_checkpoint(tensors.replace(checkpoint, whole) if self.sharded else checkpoint, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        for optimizer in self.optimizers:
            for parameter, state in optimizer.state.items():
                state.update({key: tensors.sharded_like(parameter, value) for key, value in state.items()})

    def on_exception(self, exception: BaseException) -> None:
        """Add no advice. Lightning's is to turn on `find_unused_parameters`, which is always on here."""

    def teardown(self) -> None:
        """Leaves the model where it is: it is not used again, and may not fit the host."""
        self.model = self.lightning_module
        self.precision_plugin.teardown()
        self.checkpoint_io.teardown()
