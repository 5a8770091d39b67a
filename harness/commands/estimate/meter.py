"""Following a dry run from step to step, and turning what was counted into figures."""

from collections import Counter
from collections.abc import Callable
from itertools import chain
from typing import Any, NoReturn

import torch
from lightning.pytorch import Callback, LightningModule
from lightning_utilities import apply_to_collection
from torch import Tensor

from harness.commands.estimate import gpu
from harness.commands.estimate.figures import Figures, Request
from harness.commands.estimate.hollow import Hollow
from harness.commands.estimate.memory import ON_HOST, Allocation, Kind
from harness.commands.estimate.sizes import checkpoint_sizes, tensors_in, total_bytes
from harness.compat.fake import offloaded_parameters
from harness.hookspecs import DryRun
from harness.training import tensors
from harness.training.checkpoints import frozen

_STATE = (Kind.WEIGHTS, Kind.GRADIENTS, Kind.OPTIMIZER, Kind.OTHER)
_SHOWN_LINES = 3


class Meter(Callback):
    """The first callback of a dry run. It calls `finish` once it has seen enough.

    So the hooks at the end of a stage never run, which is where results are exported and published.
    """

    def __init__(
        self, request: Request, hollow: Hollow, dry_run: DryRun, finish: Callable[[Figures], NoReturn]
    ) -> None:
        self._request, self._hollow, self._dry_run, self._finish = request, hollow, dry_run, finish
        self._ledger = hollow.ledger
        self.prefetched = 0
        """How many batches the workers of a loader would hold ready."""
        self.so_far: Figures | None = None
        """The figures of training alone, while a validation runs."""
        self._steps: list[tuple[Counter[str], Counter[str]]] = []
        self._step_began: int | None = None
        self._built = self._began = self._batch_bytes = 0
        self._frozen: dict[str, Allocation] = {}
        self._offloaded: set[Tensor] = set()

    def before_preparing(self) -> None:
        """The module is built. What is allocated from now on is on the device."""
        self._built = sum(self._ledger.peak(0, lambda kind: kind is Kind.BUILT).values())
        self._ledger.kind = Kind.OTHER

    def to_device(self, batch: Any) -> Any:
        """A copy of the batch, as a GPU would get. Labels and masks keep their values, and measurements lose them."""

        def copied(tensor: Tensor) -> Tensor:
            copy = tensor.clone()
            self._ledger.claim(copy, Kind.BATCH).known &= not tensor.is_floating_point()
            found.append(copy)
            return copy

        found: list[Tensor] = []
        batch = apply_to_collection(batch, Tensor, copied, allow_frozen=True)
        self._batch_bytes = max(self._batch_bytes, total_bytes(found))
        return batch

    def on_train_start(self, trainer: Any, module: LightningModule) -> None:
        self._start(trainer, module)
        if self._request.on_gpu and not self._offloaded:
            gpu.imitate_optimizers(trainer.optimizers)
        if not self._request.steps:
            self._step_without_a_batch(trainer, module)
            self._finish(self._figures(trainer))

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._end_step(trainer)
        if self._step_began is None:
            self._begin_step(trainer)

    def on_after_backward(self, trainer: Any, module: LightningModule) -> None:
        for parameter in module.parameters():
            if parameter.grad is not None:
                self._claim(parameter.grad, Kind.GRADIENTS, beside=parameter)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if len(self._steps) + self._has_stepped(trainer) >= self._request.steps:
            trainer.should_stop = True  # Lightning validates once more before it stops

    def on_train_epoch_end(self, trainer: Any, module: LightningModule) -> None:
        self._end_step(trainer)
        if (
            trainer.should_stop
            or trainer.global_step == trainer.max_steps
            or trainer.current_epoch + 1 == trainer.max_epochs
        ):
            self._finish(self._figures(trainer))

    def on_validation_start(self, trainer: Any, module: LightningModule) -> None:
        if self._request.stage.action != "fit":
            return self.on_test_start(trainer, module)
        self._end_step(trainer)
        self.so_far = self._figures(trainer) if self._steps else None
        return None

    def on_validation_end(self, trainer: Any, module: LightningModule) -> None:
        self.so_far = None

    def on_validation_epoch_end(self, trainer: Any, module: LightningModule) -> None:
        if self._request.stage.action != "fit":
            self.on_test_epoch_end(trainer, module)

    def on_test_start(self, trainer: Any, module: LightningModule) -> None:
        self._start(trainer, module)
        if not self._request.steps:
            self._finish(self._figures(trainer))
        self._begin_step(trainer)

    def on_test_epoch_end(self, trainer: Any, module: LightningModule) -> None:
        self._steps.append((self._hollow.flops.copy(), self._hollow.sent.copy()))
        self._finish(self._figures(trainer))

    def on_predict_start(self, trainer: Any, module: LightningModule) -> None:
        self.on_test_start(trainer, module)

    def on_predict_epoch_end(self, trainer: Any, module: LightningModule) -> None:
        self.on_test_epoch_end(trainer, module)

    def _start(self, trainer: Any, module: LightningModule) -> None:
        self._offloaded, self._began = set(offloaded_parameters(module)), self._ledger.now
        for parameter in module.parameters():
            allocation = self._claim(parameter, Kind.WEIGHTS, beside=parameter)
            allocation.known = allocation.written = False  # even a small weight would have other values in a real run
        self._claim_state(trainer)
        named = tensors.parameters(module)
        if not self._request.stage.checkpoint.save_frozen:
            self._frozen = {name: self._allocation(named[name]) for name in frozen.names(module)}

    def _begin_step(self, trainer: Any) -> None:
        self._step_began = trainer.global_step
        self._hollow.flops.clear()
        self._hollow.sent.clear()

    def _has_stepped(self, trainer: Any) -> bool:
        return self._step_began is not None and (trainer.global_step != self._step_began or not trainer.optimizers)

    def _end_step(self, trainer: Any) -> None:
        if self._has_stepped(trainer):
            self._steps.append((self._hollow.flops.copy(), self._hollow.sent.copy()))
            self._step_began = None

    def _step_without_a_batch(self, trainer: Any, module: LightningModule) -> None:
        """Step the optimizers on zero gradients, since they make their state in their first step."""
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)
        self.on_after_backward(trainer, module)
        for optimizer in trainer.optimizers:
            optimizer.step(lambda: torch.zeros(()))

    def _allocation(self, tensor: Tensor) -> Allocation:
        return self._ledger.note(tensors.local(tensor.detach()))

    def _claim(self, tensor: Tensor, kind: Kind, *, beside: Tensor | None = None) -> Allocation:
        """Count `tensor` as `kind`, or as offloaded if the parameter that it is `beside` is."""
        return self._ledger.claim(tensor, Kind.OFFLOADED if beside in self._offloaded else kind)

    def _claim_state(self, trainer: Any) -> None:
        module = trainer.lightning_module
        for tensor in chain(module.parameters(), module.buffers()):
            self._claim(tensor, Kind.WEIGHTS, beside=tensor)
        for optimizer in trainer.optimizers:
            for parameter, state in optimizer.state.items():
                for tensor in tensors_in(state):
                    self._claim(tensor, Kind.OPTIMIZER, beside=parameter)
        named = tensors.parameters(module)

        def claim(path: tensors.KeyPath, tensor: Tensor) -> None:
            if (name := tensors.owner(path, tensor, named)) is not None and named[name] in self._offloaded:
                self._claim(tensor, Kind.OFFLOADED)

        tensors.replace([each.state_dict() for each in trainer.callbacks], claim)

    def _figures(self, trainer: Any) -> Figures:
        self._claim_state(trainer)
        fits, parameters = self._request.stage.action == "fit", list(trainer.lightning_module.parameters())
        figures = Figures(
            parameters=sum(each.numel() for each in parameters),
            trainable=sum(each.numel() for each in parameters if each.requires_grad and fits),
            state=self._ledger.peak(self._began, lambda kind: kind in _STATE),
            checkpoint={},
            notes=self._notes(),
        )
        if self._steps:
            figures.device = self._ledger.peak(self._began, lambda kind: kind not in ON_HOST)
            flops, sent = max(reversed(self._steps), key=lambda step: step[0].total())
            figures.flops, figures.sent = dict(flops), dict(sent)
        host = self._ledger.peak(self._began, lambda kind: kind in ON_HOST)
        host |= {"prefetched batches": self.prefetched * self._batch_bytes, "plugins": self._dry_run.host_bytes}
        if fits:
            sizes, host["copy of a checkpoint"] = checkpoint_sizes(trainer, self._unchanged(trainer.lightning_module))
            figures.checkpoint = _without_zeros(sizes | {"plugins": self._dry_run.checkpoint_bytes})
        # The model as it was built has left the host by the time that the stage runs.
        figures.host = _without_zeros(host) if sum(host.values()) > self._built else {Kind.BUILT.value: self._built}
        return figures

    def _unchanged(self, module: LightningModule) -> set[str]:
        """The frozen parameters that no step has written to, and that a checkpoint therefore leaves out."""
        named = tensors.parameters(module)
        same = {
            name: each for name, each in self._frozen.items() if name in named and self._allocation(named[name]) is each
        }
        return {name for name, allocation in same.items() if not allocation.written}

    def _notes(self) -> list[str]:
        notes = list(self._dry_run.notes)
        totals = [flops.total() for flops, _ in self._steps]
        if totals and min(totals) < 0.98 * max(totals):
            notes.append(f"the {len(totals)} steps differ, and the costliest is shown; `--steps` runs more of them")
        if self._hollow.foreign:
            notes.append(f"the FLOPs leave out {', '.join(self._hollow.foreign)}, for which torch has no formula")
        if lines := list(self._hollow.readers.given_zeros):
            more = " and others" * (len(lines) > _SHOWN_LINES)
            notes.append(
                f"outside of the steps, zeros stood in for the values read at {', '.join(lines[:_SHOWN_LINES])}{more}"
            )
        return notes


def _without_zeros(sizes: dict[str, int]) -> dict[str, int]:
    return {kind: size for kind, size in sizes.items() if size}
