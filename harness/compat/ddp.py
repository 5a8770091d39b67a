"""DDP that adds gradients in the same order at every step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from harness.compat.system import silenced


def exempt_from_ddp(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def replicated_state(module: nn.Module) -> list[Tensor]:
    """The parameters and buffers that DDP would take from rank 0."""
    exempt = exempt_from_ddp(module)
    return [each.detach() for name, each in (*module.named_parameters(), *module.named_buffers()) if name not in exempt]


class _Tie(torch.autograd.Function):
    """Makes a loss lead to a parameter, without giving that a gradient."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, parameter: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class SteadyDDP(DistributedDataParallel):
    """DDP with `find_unused_parameters` on, unless the user's `options` say otherwise.

    Without that option DDP rebuilds its buckets after a first step, so a resumed run would add in another order.
    """

    def __init__(self, module: nn.Module, device_ids: list[int] | None, **options: Any) -> None:
        options.setdefault("find_unused_parameters", not options.get("static_graph"))
        super().__init__(module, device_ids, **options)
        self._advised = False
        exempt = exempt_from_ddp(module)
        self._averaged = [each for name, each in module.named_parameters() if each.requires_grad and name not in exempt]

    @contextmanager
    def without_advice(self) -> Iterator[None]:
        """Silence the advice to turn off `find_unused_parameters`, which DDP's C++ prints at its first search."""
        if self._advised or not torch.is_grad_enabled() or not self.require_backward_grad_sync:
            yield
            return
        self._advised = True
        with silenced(2):
            yield

    def detach_from_module(self) -> None:
        """Stop averaging the module's gradients, so that another DDP can take it over."""
        self._remove_autograd_hooks()  # type: ignore[no-untyped-call]

    def tied(self, loss: Any) -> Any:
        """DDP communicates only once a backward pass reaches a parameter, and a fresh zero as a loss reaches none."""
        if not (isinstance(loss, Tensor) and loss.requires_grad and self.find_unused_parameters):
            return loss
        anchor = next((each for each in self._averaged if each.requires_grad), None)
        return loss if anchor is None else _Tie.apply(loss, anchor)  # type: ignore[no-untyped-call]

    def _post_forward(self, output: Any) -> Any:
        if self.require_backward_grad_sync and isinstance(output, dict) and "loss" in output:
            output = {**output, "loss": self.tied(output["loss"])}
        elif self.require_backward_grad_sync:
            output = self.tied(output)
        with self.without_advice():
            return super()._post_forward(output)  # type: ignore[no-untyped-call]
