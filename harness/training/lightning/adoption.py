"""Replacing the strategy that Lightning chose for a script with ours, or refusing it."""

from typing import Any

from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector

from harness.errors import PipelineError
from harness.training.lightning.mesh_strategy import MeshStrategy
from harness.training.lightning.strategy import BFloat16Mixed, SingleStrategy, StageStrategy

_SHARDING = ("fsdp", "deepspeed", "modelparallel", "model_parallel")
_USE_DDP = 'use "auto", "ddp", "ddp_spawn", "ddp_fork", "ddp_notebook" or a plain `DDPStrategy(...)`'


def refuse_sharding_strategy(strategy: object) -> None:
    """Refuse FSDP and DeepSpeed strategies, before Lightning advises to install a package or to find a GPU."""
    names = [strategy] if isinstance(strategy, str) else [cls.__name__ for cls in type(strategy).__mro__]
    if any(word in name.lower() for name in names for word in _SHARDING):
        raise PipelineError(
            f"harness.Trainer cannot run {names[0]}; leave it out, and give the number of ranks that split the "
            'parameters as `pipeline={"plugins": {"mesh": {"fsdp": N}}}`',
            key="strategy",
        )


def adopt(connector: _AcceleratorConnector) -> None:
    """Keep all that Lightning has worked out from the Trainer's arguments, but for the strategy's class."""
    if not isinstance(connector.accelerator, CPUAccelerator | CUDAAccelerator):
        name = type(connector.accelerator).__name__
        raise PipelineError(f'harness.Trainer cannot run on {name}; use "cpu" or "cuda"', key="accelerator")
    precision = connector.precision_plugin
    if type(precision) is MixedPrecision and precision.precision == "bf16-mixed":
        connector.precision_plugin = BFloat16Mixed(precision.device)
    if not isinstance(connector.strategy, StageStrategy):
        connector.strategy = _ours(connector.strategy)
    connector._lazy_init_strategy()


def _ours(stock: Strategy) -> StageStrategy:
    if type(stock) is SingleDeviceStrategy:
        return SingleStrategy(stock.root_device)
    if type(stock) is not DDPStrategy:
        raise PipelineError(
            f"harness.Trainer brings its own strategy, so {type(stock).__name__} would not be used; {_USE_DDP}, "
            "and move what it adds into a callback or a plugin",
            key="strategy",
        )
    if stock.process_group_backend not in (None, "gloo", "nccl"):
        raise PipelineError(
            f'harness.Trainer cannot use the backend {stock.process_group_backend!r}; use "nccl" or "gloo"', "strategy"
        )
    return MeshStrategy(**ddp_arguments(stock))


def ddp_arguments(stock: DDPStrategy) -> dict[str, Any]:
    """The arguments that `stock` was built with, less the parts that the Trainer supplies."""
    return {
        "ddp_comm_state": stock._ddp_comm_state,
        "ddp_comm_hook": stock._ddp_comm_hook,
        "ddp_comm_wrapper": stock._ddp_comm_wrapper,
        "model_averaging_period": stock._model_averaging_period,
        "process_group_backend": stock.process_group_backend,
        "timeout": stock._timeout,
        "start_method": stock._start_method,
        **stock._ddp_kwargs,
    }
