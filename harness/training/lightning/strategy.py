"""What the strategies for one process and for several ranks have in common, and the one for one process."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import unserializable_hook

from harness.training import tensors
from harness.training.context import Context
from harness.training.empty import on_meta
from harness.training.runtime import Runtime


class BFloat16Mixed(MixedPrecision):
    def __init__(self, device: str) -> None:
        super().__init__("bf16-mixed", device)

    def clip_gradients(self, *args: Any, **kwargs: Any) -> None:
        """Clip for a fused optimizer too. Lightning refuses since that unscales by itself, but bf16 is not scaled."""
        Precision.clip_gradients(self, *args, **kwargs)


class StageStrategy(Strategy):
    """Holds the running stage, and offers the steps of `prepare_model`."""

    context: Context | None = None
    """Of the stage that runs, or else of the last one. `harness.context` reads it."""
    running = False
    sharded = False
    waiting_optimizers: Sequence[Optimizer] = ()
    """With manual optimization, those that have not stepped since the last backward pass."""
    withheld_checkpoint = False
    """Whether the user's last checkpoint was not written, because the weights were not finite."""
    _preparation: Iterator[None] | None = None

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime.idle(self.root_device)

    def begin_stage(self, runtime: Runtime) -> None:
        self.runtime, self.context, self.running = runtime, runtime.context, True

    def end_stage(self) -> None:
        del self.runtime
        self.running, self._preparation, self.waiting_optimizers = False, None, ()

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

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self.runtime.non_finite.before_forward(self._module)
        with self._around_step(training=True):
            return super().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._around_step(training=False):
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._around_step(training=False):
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._around_step(training=False):
            return super().predict_step(*args, **kwargs)

    def _around_step(self, *, training: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def _around_backward(self) -> AbstractContextManager[None]:
        return nullcontext()

    def after_batch(self) -> None:
        """A training batch and its hooks are over, perhaps by an exception."""

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        """Lightning's sequence, in which the gradients are complete by the time that `on_after_backward` is called."""
        module, precision, data = self._module, self.precision_plugin, self.runtime.data
        self.waiting_optimizers = [] if module.automatic_optimization else list(self.optimizers)
        self.runtime.non_finite.note_loss(closure_loss, data.samples)
        closure_loss = closure_loss * 0 if data.dummy else closure_loss
        self.pre_backward(closure_loss)
        closure_loss = precision.pre_backward(closure_loss, module)
        with data.watch.among_ranks, self._around_backward():
            precision.backward(closure_loss, module, optimizer, *args, **kwargs)
        closure_loss = precision.post_backward(closure_loss, module)
        self.post_backward(closure_loss)
        return closure_loss

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        def step(closure: Callable[[], Any]) -> Any:
            return super(StageStrategy, self).optimizer_step(optimizer, closure, *args, **kwargs)

        result = self.runtime.non_finite.optimizer_step(step, closure, optimizer, self._module.global_step)
        self.waiting_optimizers = [each for each in self.waiting_optimizers if each is not optimizer]
        return result

    def watch_gradient(self) -> AbstractContextManager[Any]:
        """Show `non_finite` this rank's own gradient of the first parameter, which a NaN anywhere later reaches."""
        whole = (each for each in self._module.parameters() if each.requires_grad and type(each) is nn.Parameter)
        if (first := next(whole, None)) is None:
            return nullcontext()
        watch = self.runtime.non_finite
        return first.register_hook(unserializable_hook(lambda gradient: watch.note_gradient(gradient)))  # type: ignore[no-any-return]

    def remove_checkpoint(self, filepath: Any) -> None:
        """Keep the file if its successor was withheld. A `ModelCheckpoint` would remove it in any case."""
        if not self.withheld_checkpoint:
            super().remove_checkpoint(filepath)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        weights = tensors.fit_keys(checkpoint["state_dict"], self._module)
        super().load_model_state_dict({**checkpoint, "state_dict": weights}, strict)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what belongs to the stage, whose process groups and hooks do not pickle."""
        of_the_stage = ("runtime", "context", "running", "_preparation", "_steps")
        return {name: value for name, value in super().__getstate__().items() if name not in of_the_stage}

    def teardown(self) -> None:
        """Leave a module on `meta` where it is. Trying to move it to the CPU would hide why its stage has failed."""
        if self.lightning_module is not None and on_meta(self.lightning_module):
            self.precision_plugin.teardown()
            self.checkpoint_io.teardown()
        else:
            super().teardown()


class SingleStrategy(StageStrategy, SingleDeviceStrategy):
    """A script's one device, in the script's own process and without a process group."""
