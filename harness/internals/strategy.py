"""The Lightning strategy: DDP or FSDP2 over ranks that are already running."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.overrides.distributed import _sync_module_states
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from harness.compat.collectives import average_gradients_on_gloo
from harness.distributed.world import World
from harness.internals.ddp import SteadyDDP
from harness.layout import Layout
from harness.pipeline import PipelineError
from harness.training import sharding, tensors
from harness.training.context import Context
from harness.training.feeding.feeds import Feeds

T = TypeVar("T")
_BUCKET_BYTES = 2**28


class _Environment(LightningEnvironment):
    def __init__(self, world: World) -> None:
        super().__init__()
        self._place, self._global_rank, self._world_size = world.places[world.rank], world.rank, world.size

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._place.local_rank

    def node_rank(self) -> int:
        return self._place.node

    def teardown(self) -> None:
        """The next stage runs on the same ranks."""


class BFloat16Mixed(MixedPrecision):
    def __init__(self, device: str) -> None:
        super().__init__("bf16-mixed", device)

    def clip_gradients(self, *args: Any, **kwargs: Any) -> None:
        """Lightning refuses to clip for a fused optimizer, since that unscales by itself; but bf16 is not scaled."""
        Precision.clip_gradients(self, *args, **kwargs)


class MeshStrategy(DDPStrategy):
    def __init__(self, context: Context, world: World, layout: Layout, feeds: Feeds) -> None:
        super().__init__(
            parallel_devices=[world.device] * context.groups["node"].size, cluster_environment=_Environment(world)
        )
        self.context, self.world, self.layout, self.feeds = context, world, layout, feeds
        self.sharded = False
        self._shared_buffers: list[str] = []
        self._unsynced: dict[str, nn.Parameter] = {}
        self.on_device: Callable[[], None] = lambda: None
        """Called once the model is on its device, before any hook of the user's has seen it there."""

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.context.groups["dp"].size, "rank": self.context.groups["dp"].rank}

    def _configure_launcher(self) -> None:
        """The ranks are running."""

    def set_world_ranks(self) -> None:
        """They are given, and need not be in the order of their nodes."""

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

    def shard(self) -> None:
        """Convert the model to its precision and, if the layout or the model itself says so, shard it."""
        module = self.lightning_module
        assert module is not None
        if self._layer_sync and module.trainer.state.fn == TrainerFn.FITTING:
            self._layer_sync.apply(module)
        self.precision_plugin.convert_module(module)
        by_itself = any(isinstance(parameter, DTensor) for parameter in module.parameters())
        self.sharded = by_itself or self.context.groups["fsdp"].size > 1
        if self.sharded and not by_itself:
            sharding.shard(module, self.context, self.world, self.layout)
            saved = module.state_dict()
            self._shared_buffers = [name for name, _ in module.named_buffers() if name in saved]
        if not self.world.uses_nccl:
            average_gradients_on_gloo(module)

    def _share_buffers(self) -> None:
        """Give all ranks the buffers of rank 0, which are those that are saved. DDP does so by itself."""
        if self._shared_buffers and self.lightning_module is not None:
            buffers = [self.lightning_module.get_buffer(name).data for name in self._shared_buffers]
            dist._broadcast_coalesced(self.world.replication, buffers, _BUCKET_BYTES, 0)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._share_buffers()
        if any(parameter.requires_grad for parameter in self._unsynced.values()):
            self._sync_thawed()

    def _sync_thawed(self) -> None:
        """DDP averages the gradients only of what was trainable when it was set up, so set it up again."""
        module = self.lightning_module
        assert module is not None
        if not isinstance(self.model, SteadyDDP):
            name = next(name for name, parameter in self._unsynced.items() if parameter.requires_grad)
            raise PipelineError(
                f"{name} became trainable, but was left unsharded for being frozen; list its module's class here",
                key="plugins.mesh.wrap",
            )
        self.model._remove_autograd_hooks()  # type: ignore[no-untyped-call]
        resting = [p for name, p in module.named_parameters() if not p.requires_grad and name not in self._unsynced]
        for parameter in resting:
            parameter.requires_grad_(True)
        self.model = self._setup_model(module)
        self._note_unsynced(module)
        for parameter in resting:
            parameter.requires_grad_(False)

    def _note_unsynced(self, module: nn.Module) -> None:
        whole = {name: each for name, each in module.named_parameters() if not isinstance(each, DTensor)}
        self._unsynced = {name: each for name, each in whole.items() if not each.requires_grad}

    def on_validation_start(self) -> None:
        self._share_buffers()

    def setup(self, trainer: Trainer) -> None:
        module = self.lightning_module
        assert module is not None
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self.model_to_device()
        fitting = trainer.state.fn == TrainerFn.FITTING
        if self.world.size > 1 and not self.sharded:
            if fitting:
                self.model = self._setup_model(module)
            else:
                _sync_module_states(module)
        if self.world.size > 1:
            self._note_unsynced(module)
        self.on_device()
        if fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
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
        return super().backward(closure_loss * 0 if self.feeds.filler else closure_loss, *args, **kwargs)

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
        """Lightning's advice here is about a flag that is always on."""

    def teardown(self) -> None:
        """Leaves the model where it is: it is not used again, and may not fit the host."""
        self.model = self.lightning_module
        self.precision_plugin.teardown()
        self.checkpoint_io.teardown()
