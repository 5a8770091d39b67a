"""An exponential moving average of the trainable weights."""

from fnmatch import fnmatchcase
from typing import Annotated, Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

import harness

__all__ = ["EMA"]


class EMA:
    """Averages the trainable weights in fp32; `weights_from: STAGE:ema` and `export --weights ema` read the average.

    Args:
        decay: The share of the average that each optimizer step keeps.
        start_step: Up to this step the average simply follows the weights.
        evaluate: Validate with the average instead of the weights.
    """

    def __init__(
        self, decay: Annotated[float, Field(ge=0, lt=1)] = 0.999, start_step: NonNegativeInt = 0, evaluate: bool = False
    ) -> None:
        self.decay, self.start_step, self.evaluate = decay, start_step, evaluate

    @harness.hookimpl
    def harness_callbacks(self) -> list[Callback]:
        return [_Average(self)]


class _Average(Callback):
    """The callback that `EMA` gives the Trainer: it updates the average after each optimizer step, and saves it.

    Each average is sharded like its parameter, so updating it needs no communication.
    """

    def __init__(self, settings: EMA) -> None:
        self._settings = settings
        self._averages: dict[str, Tensor] = {}
        self._parameters: dict[str, nn.Parameter] = {}
        self._frozen: dict[str, nn.Parameter] = {}
        self._set_aside: dict[str, Tensor] = {}
        self._step = 0

    @property
    def state_key(self) -> str:
        return "ema"

    def state_dict(self) -> dict[str, Any]:
        return {"weights": dict(self._averages)} if self._averages else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._averages = {_stored_name(name): average for name, average in state_dict["weights"].items()}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state = {_stored_name(name): each for name, each in pl_module.state_dict(keep_vars=True).items()}
        ignored = getattr(pl_module, "ema_ignores", ())
        state = {name: each for name, each in state.items() if not any(fnmatchcase(name, glob) for glob in ignored)}
        self._frozen = {name: each for name, each in state.items() if isinstance(each, nn.Parameter)}
        self._parameters, earlier, self._averages = {}, self._averages, {}
        for name, each in list(self._frozen.items()):
            if each.requires_grad or name in earlier:
                self._follow(name, earlier.get(name, each))

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        # A parameter that has just been unfrozen was constant so far, so its average is still its value.
        for name in [name for name, each in self._frozen.items() if each.grad is not None]:
            self._follow(name, self._frozen[name])

    def _follow(self, name: str, average: Tensor) -> None:
        self._parameters[name] = parameter = self._frozen.pop(name)
        self._averages[name] = average.detach().to(parameter.device, _precise(parameter), copy=True)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # With gradient accumulation, most batches end without an optimizer step.
        if trainer.global_step == self._step:
            return
        self._step = trainer.global_step
        weight = 1 - self._settings.decay if self._step > self._settings.start_step else 1.0
        for name, average in self._averages.items():
            _local(average).lerp_(_local(self._parameters[name]).to(average.dtype), weight)

    @torch.no_grad()
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._settings.evaluate:
            return
        for name, parameter in self._parameters.items():
            self._set_aside[name] = _local(parameter).clone()
            _local(parameter).copy_(_local(self._averages[name]))

    @torch.no_grad()
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        while self._set_aside:
            name, weights = self._set_aside.popitem()
            _local(self._parameters[name]).copy_(weights)


def _stored_name(name: str) -> str:
    """Checkpoints name a parameter as if no submodule had been wrapped by `torch.compile`."""
    return name.replace("_orig_mod.", "")


def _precise(parameter: Tensor) -> torch.dtype:
    """The average's dtype: at least fp32, because in 16 bits an update of a thousandth would be rounded away."""
    return torch.promote_types(parameter.dtype, torch.float32)


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
