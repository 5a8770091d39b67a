"""The strategy for several ranks: DDP or FSDP2, over groups that the guard watches."""

import logging
from collections.abc import Generator, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from subprocess import Popen
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import LightningModule
from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from harness.compat.collectives import average_gradients_on_gloo, broadcast_coalesced
from harness.compat.ddp import SteadyDDP, exempt_from_ddp, replicated_state
from harness.compat.modules import move_all_but_shards
from harness.distributed.world import World
from harness.errors import PipelineError
from harness.layout import replicas
from harness.training import clipping, fsdp, replaced, tensors
from harness.training.context import topology
from harness.training.gradients import ShardedSteps
from harness.training.lightning.launchers import ScriptLauncher, SpawnLauncher
from harness.training.lightning.strategy import StageStrategy

_REENTRANT = (
    "Reentrant activation checkpointing does this while DDP searches for unused parameters. Give the checkpoint "
    "`use_reentrant=False`, or set `strategy: ddp_find_unused_parameters_false`."
)
_SIGNS_OF_MIXING = ("Tensor and DTensor", "is not allocated yet", "not have been used in the graph")
_MIXED = (
    "A parameter was used while it was sharded. Those of a class in `mesh.wrap` are whole only within its `forward`; "
    "in hooks and with manual optimization, others are whole only within a call of a submodule. Call that submodule, "
    "use `full_tensor()` of the parameter or its gradient on all ranks, or set `fsdp: 1`."
)
_LOW_PRECISION = (
    "With `mesh.param_dtype`, weights are gathered in that type and inputs are never cast. "
    "Set `trainer.precision: bf16-mixed`, or cast them in the module."
)
_CLIPPING = {
    "clip_grad_by_norm": lambda optimizer, clip_val: clipping.by_norm(optimizer, clip_val),
    "clip_grad_by_value": lambda optimizer, clip_val: clipping.by_value(optimizer, clip_val),
}

T = TypeVar("T")

log = logging.getLogger(__name__)


def _saved_buffers(module: nn.Module) -> list[str]:
    saved = module.state_dict().keys() - exempt_from_ddp(module)
    return [name for name, _ in module.named_buffers() if name in saved]


def _unshard_hyperparameters(checkpoint: dict[str, Any], module: LightningModule) -> None:
    """Replace submodules among the hyperparameters by their copies from the constructor: shards do not pickle."""
    if isinstance(saved := checkpoint.get(module.CHECKPOINT_HYPER_PARAMS_KEY), dict):
        initial = module.hparams_initial
        for name in saved.keys() & initial.keys():
            modules: list[nn.Module] = []
            apply_to_collection(saved[name], nn.Module, modules.append)
            if modules:
                saved[name] = initial[name]


class MeshStrategy(StageStrategy, DDPStrategy):
    """Takes `DDPStrategy`'s arguments. While a stage runs, Lightning's own collectives go through checked groups.

    Outside of a stage they are Lightning's, on the default process group, which is the script's to use or to destroy.
    """

    _steps: ShardedSteps | None = None

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._shared_buffers: list[str] = []
        self._unsynced: dict[str, nn.Parameter] = {}

    @property
    def world(self) -> World:
        return self.runtime.world

    @property
    def timeout(self) -> timedelta | None:
        return self._timeout

    @property
    def spawns(self) -> bool:
        """Whether each call starts its own ranks, and this process only waits for them."""
        return isinstance(self.launcher, SpawnLauncher)

    def children(self) -> dict[int, Popen[bytes]]:
        """The ranks that this one has started."""
        started = self.launcher.procs if isinstance(self.launcher, ScriptLauncher) else []
        return dict(enumerate(started, self.global_rank + 1))

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        if self.context is None:
            return super().distributed_sampler_kwargs
        return {"num_replicas": self.context.groups["dp"].size, "rank": self.context.groups["dp"].rank}

    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        if self.num_processes * self.num_nodes == 1:
            self._launcher = None
        elif self._start_method == "popen":
            self._launcher = ScriptLauncher(self.cluster_environment, self.num_processes, self.num_nodes)
        else:
            self._launcher = SpawnLauncher(self, self._start_method)

    def setup_distributed(self) -> None:
        """The ranks have met already. Like Lightning, go back to the script's seed, so that `setup` draws alike."""
        reset_seed()
        self._offer_device_mesh()

    def _offer_device_mesh(self) -> None:
        if is_overridden("configure_model", self._module):
            by_replica = replicas(self.runtime.layout)
            self._module._device_mesh = self.world.device_mesh(by_replica, ("data_parallel", "tensor_parallel"))

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """A model that is to be sharded is made on the CPU, so that it is never whole on a GPU."""
        on_cpu = self._builds_on_cpu()
        with self.precision_plugin.tensor_init_context() if on_cpu else super().tensor_init_context(empty_init):
            yield

    def _builds_on_cpu(self) -> bool:
        context = self.runtime.context
        return context.groups["fsdp"].size > 1 or topology(context).tensor_peers.size > 1

    def convert_module(self) -> None:
        """Apply `sync_batchnorm` too."""
        if self._layer_sync and self._module.trainer.state.fn == TrainerFn.FITTING:
            self._layer_sync.apply(self._module)
        super().convert_module()

    def note_sharding(self, *, by_us: bool) -> None:
        """Learn whether the module is sharded. One that has sharded all of itself also looks after its own buffers."""
        module = self._module
        self.sharded = by_us or any(isinstance(parameter, DTensor) for parameter in module.parameters())
        partly = any(each.requires_grad and not isinstance(each, DTensor) for each in module.parameters())
        self._shared_buffers, self._unsynced = _saved_buffers(module) if by_us or (self.sharded and partly) else [], {}
        if self.sharded and self._ddp_comm_hook is not None:
            raise PipelineError("a communication hook needs DDP, and this model is sharded; remove it", "strategy")
        if not self.world.uses_nccl:
            average_gradients_on_gloo(module)

    def model_to_device(self) -> None:
        """Move the module, and give sharded parameters, which become new tensors, the user's attributes again."""
        marks = {name: dict(vars(each)) for name, each in self._module.named_parameters()} if self.sharded else {}
        if fsdp.offloads(self._module):
            move_all_but_shards(self._module, self.root_device)
            _update_properties(self._module, self.root_device)
        else:
            super().model_to_device()
        for name, attributes in marks.items():
            vars(self._module.get_parameter(name)).update(attributes)

    def replicate(self) -> None:
        """Unless the module is sharded, give all ranks the weights of rank 0, and for training wrap it in DDP."""
        module = self._module
        if self.world.size == 1:
            return
        if self.sharded:
            self._steps = ShardedSteps(module, self.world, self.runtime.context)
            if topology(self.runtime.context).tensor_peers.size > 1:
                vars(self.precision_plugin).update(_CLIPPING)
        elif module.trainer.state.fn == TrainerFn.FITTING:
            self._warn_if_resume_is_inexact()
            self.model = self._wrap_in_ddp(module)
            # Lightning then turns off the flag that has DDP share them.
            if not module.automatic_optimization and self._ddp_kwargs.get("broadcast_buffers", True):
                self._shared_buffers = _saved_buffers(module)
            self._note_unsynced(module)
        else:
            broadcast_coalesced(self.world.replication, replicated_state(module))

    def _warn_if_resume_is_inexact(self) -> None:
        rebuilds = "lets DDP rebuild its buckets after a first step, which changes the order of additions"
        causes = {
            f"static_graph=True {rebuilds}": self._ddp_kwargs.get("static_graph"),
            f"find_unused_parameters=False {rebuilds}": self._ddp_kwargs.get("find_unused_parameters") is False,
            "the communication hook has a state, which is not saved": not isinstance(
                self._ddp_comm_state, dist.ProcessGroup | None
            ),
        }
        cause = next((text for text, holds in causes.items() if holds), None)
        if cause and self.runtime.has_folder:
            log.warning("A resumed run will not be bit for bit the unbroken one: %s.", cause)

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        replaced.update(self.optimizers)
        if self._model_averaging_period is not None:
            self._enable_model_averaging()
            self.runtime.replicas.checks = False  # they are meant to differ between two averagings

    def _share_buffers(self) -> None:
        """Give all ranks the buffers of rank 0, which are those that are saved, where DDP does not do so."""
        if self._shared_buffers and self.lightning_module is not None:
            buffers = [self.lightning_module.get_buffer(name).data for name in self._shared_buffers]
            with self.runtime.data.watch.among_ranks:
                broadcast_coalesced(self.world.replication, buffers)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._share_buffers()
        if any(parameter.requires_grad for parameter in self._unsynced.values()):
            self._sync_thawed()

    def _sync_thawed(self) -> None:
        """DDP averages the gradients only of what was trainable when it was set up, so set it up again."""
        module = self._module
        assert isinstance(self.model, SteadyDDP)
        self.model.detach_from_module()
        resting = [p for name, p in module.named_parameters() if not p.requires_grad and name not in self._unsynced]
        if not self.model.find_unused_parameters:  # DDP would wait for their gradients
            resting = []
        for parameter in resting:
            parameter.requires_grad_(True)
        self.model = self._wrap_in_ddp(module)
        self._note_unsynced(module)
        for parameter in resting:
            parameter.requires_grad_(False)

    def _note_unsynced(self, module: nn.Module) -> None:
        self._unsynced = {name: each for name, each in module.named_parameters() if not each.requires_grad}

    def on_validation_start(self) -> None:
        self._share_buffers()

    def _wrap_in_ddp(self, model: nn.Module) -> SteadyDDP:
        options = {"process_group": self.world.replication, **self._ddp_kwargs}
        if self.root_device.type != "cuda":
            wrapped = SteadyDDP(model, None, **options)
        else:
            torch.cuda.synchronize()  # in the middle of training, an optimizer step may still be queued
            with torch.cuda.stream(torch.cuda.Stream()):
                wrapped = SteadyDDP(model, self.determine_ddp_device_ids(), **options)
            torch.cuda.synchronize()
        _register_ddp_comm_hook(wrapped, self._ddp_comm_state, self._ddp_comm_hook, self._ddp_comm_wrapper)
        self._pl_static_graph_delay_done = False
        return wrapped

    def pre_backward(self, closure_loss: Tensor) -> None:
        with self.model.without_advice() if isinstance(self.model, SteadyDDP) else nullcontext():
            super().pre_backward(closure_loss)

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(self.model, SteadyDDP) and not self._module.automatic_optimization:
            closure_loss = self.model.tied(closure_loss)
        return super().backward(closure_loss, *args, **kwargs)

    @contextmanager
    def block_backward_sync(self) -> Generator[None, None, None]:
        """Lightning puts this around each batch after which the optimizer does not step."""
        with self._steps.accumulating() if self._steps else super().block_backward_sync():
            yield

    def _around_step(self, *, training: bool) -> AbstractContextManager[None]:
        if self._steps is not None:
            return self._sharded_step(self._steps, training=training)
        has_peers = self.runtime.context.groups["dp"].size < self.world.size
        return self.runtime.data.watch.among_ranks if has_peers else nullcontext()

    @contextmanager
    def _sharded_step(self, steps: ShardedSteps, *, training: bool) -> Iterator[None]:
        compare = partial(self.runtime.replicas.within_step, self._module, self._module.global_step)
        with self.runtime.data.watch.among_ranks, steps.step(compare, training=training):
            yield

    def _around_backward(self) -> AbstractContextManager[None]:
        return self._steps.backward(self.runtime.non_finite.note_gradient) if self._steps else nullcontext()

    def after_batch(self) -> None:
        if self._steps:
            self._steps.after_batch()

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self.running:
            self.world.control.barrier()
        else:
            super().barrier(*args, **kwargs)

    def broadcast(self, obj: T, src: int = 0) -> T:
        return self.world.control.broadcast_object(obj, src) if self.running else super().broadcast(obj, src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not self.running or not isinstance(tensor, Tensor) or group not in (None, dist.group.WORLD):
            return super().reduce(tensor, group, reduce_op)
        if not tensor.is_floating_point() and str(reduce_op).lower() in ("mean", "avg"):
            tensor = tensor.to(torch.get_default_dtype())
        self.runtime.context.groups["world"].all_reduce(tensor, reduce_op or "sum")
        return tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if not self.running:
            return super().reduce_boolean_decision(decision, all)
        flag = torch.tensor(int(decision), device="cpu")
        self.world.control.all_reduce(flag, "min" if all else "max", label="a decision")
        return bool(flag)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        differentiable = sync_grads and torch.is_grad_enabled()
        if not self.running or differentiable or group not in (None, dist.group.WORLD):
            return super().all_gather(tensor, group, sync_grads)
        evaluates = self.lightning_module is not None and not self.lightning_module.trainer.training
        parts = self.runtime.context.groups["world"].all_gather(tensor, uneven=evaluates and tensor.ndim > 0)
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
        if self.sharded:
            checkpoint = tensors.gathered(checkpoint, keep=self.is_global_zero)
            _unshard_hyperparameters(checkpoint, self._module)
        super().save_checkpoint(checkpoint, *args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(*args, **kwargs)
        if not self.sharded:
            return checkpoint
        checkpoint["state_dict"] = tensors.fit_keys(checkpoint["state_dict"], self._module)
        sharded: dict[str, Any] = tensors.shard_by_name(checkpoint, self._module)
        return sharded

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        for optimizer in self.optimizers if self.sharded else ():
            for parameter, state in optimizer.state.items():
                state.update({key: tensors.sharded_like(parameter, value) for key, value in state.items()})

    def on_exception(self, exception: BaseException) -> None:
        """Lightning's advice is to turn on `find_unused_parameters`, which is on unless the user has turned it off."""
        if self._ddp_kwargs.get("find_unused_parameters") is False:
            super().on_exception(exception)
        elif isinstance(self.model, SteadyDDP) and "ready only once" in str(exception):
            exception.add_note(_REENTRANT)
        if self.sharded and any(words in str(exception) for words in _SIGNS_OF_MIXING):
            exception.add_note(_MIXED)
        if self.sharded and "BFloat16" in str(exception) and self.precision_plugin.precision == "32-true":
            exception.add_note(_LOW_PRECISION)

    def teardown(self) -> None:
        if isinstance(self.model, SteadyDDP):
            self.model.detach_from_module()
        if self._steps:
            self._steps.close()
            for name in _CLIPPING:
                vars(self.precision_plugin).pop(name, None)
        self._shared_buffers, self._unsynced, self._steps = [], {}, None
        if self._moves_model_back():
            super().teardown()
        else:
            self.model = self.lightning_module
            self.precision_plugin.teardown()
            self.checkpoint_io.teardown()

    def _moves_model_back(self) -> bool:
        """Lightning leaves a model on the CPU, but FSDP2's shards must stay on their device."""
        return not self.sharded


class SupervisedStrategy(MeshStrategy):
    """For a rank of `harness run`, whose launcher has started all ranks and decided where each runs."""

    def __init__(self, world: World, **arguments: Any) -> None:
        neighbours = sum(place.node == world.places[world.rank].node for place in world.places)
        devices = [world.device] * neighbours
        super().__init__(parallel_devices=devices, cluster_environment=_Environment(world), **arguments)

    def _configure_launcher(self) -> None:
        """Start no processes: the launcher has already started every rank."""

    def set_world_ranks(self) -> None:
        """Keep the ranks as they are. Lightning would derive them from the nodes, whose ranks need not be in a row."""

    def setup_distributed(self) -> None:
        self._offer_device_mesh()

    def _builds_on_cpu(self) -> bool:
        """Always build on the CPU, so that a model comes out alike on any layout and kind of device."""
        return True

    def _moves_model_back(self) -> bool:
        """Leave the model on its device: it is not used again, and may not fit the host."""
        return False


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
