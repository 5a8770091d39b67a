"""What the strategies for one process and for several ranks have in common, and the one for one process."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy

from harness.training import tensors
from harness.training.context import Context
from harness.training.runtime import Runtime


class BFloat16Mixed(MixedPrecision):
    def __init__(self, device: str) -> None:
        super().__init__("bf16-mixed", device)

    def clip_gradients(self, *args: Any, **kwargs: Any) -> None:
        """Lightning refuses to clip for a fused optimizer, since that unscales by itself; but bf16 is not scaled."""
        Precision.clip_gradients(self, *args, **kwargs)


class StageStrategy(Strategy):
    """Holds the running stage, and offers the steps of `prepare_model`."""

    context: Context | None = None
    """Of the stage that runs, or else of the last one. `harness.context` reads it."""
    running = False
    sharded = False
    _preparation: Iterator[None] | None = None

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime.idle(self.root_device)

    def begin_stage(self, runtime: Runtime) -> None:
        self.runtime, self.context, self.running = runtime, runtime.context, True

    def end_stage(self) -> None:
        del self.runtime
        self.running, self._preparation = False, None

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self._preparation = self.runtime.prepare(trainer)
        next(self._preparation, None)

    def finish_setup(self) -> None:
        next(self._preparation or iter(()), None)

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def convert_module(self) -> None:
        """Apply the precision, if it is one that changes the parameters' type."""
        self.precision_plugin.convert_module(self._module)

    def note_sharding(self, *, by_us: bool) -> None:
        """Learn whether the module is sharded."""

    def replicate(self) -> None:
        """Make the ranks' copies of the module one model."""

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        weights = tensors.fit_keys(checkpoint["state_dict"], self._module)
        super().load_model_state_dict({**checkpoint, "state_dict": weights}, strict)

    def __getstate__(self) -> dict[str, Any]:
        """A stage holds process groups and hooks, which do not pickle."""
        of_the_stage = ("runtime", "context", "running", "_preparation")
        return {name: value for name, value in super().__getstate__().items() if name not in of_the_stage}


class SingleStrategy(StageStrategy, SingleDeviceStrategy):
    """A script's one device, in the script's own process and without a process group."""
