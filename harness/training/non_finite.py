"""The check behind `guard.non_finite`: losses, gradients and weights that are NaN or infinite.

A step's values are reduced to a few numbers on the device and copied to the host in the background. They are looked at
once they have arrived, which on a GPU is a step or two later. So that nothing is lost by the delay, whatever saves
weights first waits for them, and then checks the weights themselves.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.compat.gradients import norm
from harness.distributed.world import World
from harness.errors import RunError, first_few
from harness.layout import name_ranks
from harness.training.fingerprints import dense, has_values, read

MOST_SKIPPED = 10
"""Optimizer steps in a row that may be dropped."""
_SHOWN_SAMPLES, _SHOWN_RANKS, _REMEMBERED_STEPS = 16, 4, 64
_REMEDY = (
    "Look at those samples and at the learning rate. To drop such steps, set `guard.non_finite: skip`; "
    "if your own code deals with them, `ignore`."
)

log = logging.getLogger(__name__)


class BadWeights(RunError):
    """Training has gone wrong, and all ranks raise this together."""


class _Skipped(Exception):
    """Leaves an optimizer's `step` from within its closure, before it has changed anything."""


@dataclass
class _Step:
    """What this rank saw in one optimizer step."""

    number: int = 0
    turn: tuple[int, int] = (0, 0)
    """Which optimizer made it, and how many steps that one had made before."""
    batches: list[Sequence[Any] | str] = field(default_factory=list)
    """For each backward pass, its samples."""
    losses: list[Tensor] = field(default_factory=list)
    own_gradients: dict[int, Tensor] = field(default_factory=dict)
    """For a backward pass by its number: the sum of one gradient, from before the ranks averaged it."""
    values: Tensor | None = None
    """The losses, those sums and the norm of the final gradient, on their way to the host."""
    arrived: torch.cuda.Event | None = None


@dataclass(frozen=True)
class _Finding:
    """What was not finite in a `_Step`, with the samples at fault."""

    step: int
    turn: tuple[int, int]
    dropped: bool
    """Whether the optimizer was left with no gradient, or with zeros."""
    loss: str | None
    own_gradient: str | None
    gradient: str | None


class NonFinite:
    """Watches the optimizer steps of one stage on this rank. The strategy and the training loops call it."""

    def __init__(self, world: World) -> None:
        self._world, self._mode = world, world.guard.settings.non_finite
        self._active = self._failed = False
        self._current = _Step()
        self._pending: deque[_Step] = deque()
        self._findings: deque[_Finding] = deque(maxlen=_REMEMBERED_STEPS)
        self._turns: dict[int, int] = {}
        self._streaks: dict[int, tuple[int, int]] = {}
        self._scaled = False
        self._from_the_start: set[str] = set()
        self._buffers: list[tuple[Tensor, Tensor]] = []

    @contextmanager
    def watching(self, module: nn.Module, *, active: bool, scaled: bool) -> Iterator[None]:
        """For a run of the training loops. A search for the learning rate is not `active`, since it must diverge."""
        outer, self._active, self._scaled = self._active, active, scaled
        if active:  # masks, say, are infinite by design
            self._from_the_start = set(_non_finite_weights(module))
        try:
            yield
        finally:
            self._active, self._current = outer, _Step()

    @property
    def _watches(self) -> bool:
        return self._active and self._mode != "ignore"

    def before_forward(self, module: nn.Module) -> None:
        """Where a step may be dropped, remember the buffers: its batch would stay in the running statistics."""
        if self._watches and self._mode == "skip" and not self._current.losses:
            saved = module.state_dict(keep_vars=True).keys()
            kept = [each for name, each in module.named_buffers() if name in saved and each.is_floating_point()]
            self._buffers = [(each, each.clone()) for each in kept]

    def note_loss(self, loss: Tensor, samples: Sequence[Any] | str) -> None:
        if self._watches:
            self._current.batches.append(samples)
            self._current.losses.append(_total(loss))

    def note_gradient(self, gradient: Tensor | None) -> None:
        """Note this rank's gradient before it is averaged, which tells later whose the NaN was."""
        if self._watches and gradient is not None and self._current.losses:
            self._current.own_gradients[len(self._current.losses) - 1] = _total(gradient)

    def optimizer_step(
        self, step: Callable[[Callable[[], Any]], Any], closure: Callable[[], Any], optimizer: Optimizer, number: int
    ) -> Any:
        """Run `step(closure)`, which is Lightning's call of the optimizer with its hooks and its clipping."""
        if not self._watches:
            return step(closure)
        if self._mode == "stop" or self._scaled:
            result = step(closure)
            # Looking only now lets the user's hooks repair the gradients. Under fp16, those are the scaler's business.
            self._submit(number, optimizer, [] if self._scaled else _gradients(optimizer))
            return result

        def checked() -> Any:
            result = closure()
            self._submit(number, optimizer, _gradients(optimizer))
            if any(self._world.control.all_gather_object(self.suspects(wait=True), label="whether to skip")):
                raise _Skipped
            return result

        try:
            return step(checked)
        except _Skipped:
            optimizer.zero_grad()
            for buffer, before in self._buffers:
                buffer.data.copy_(before)
            self.judge()
            return None

    def suspects(self, *, wait: bool = False) -> bool:
        """Whether this rank has seen a value that is not finite. If any has, all ranks must call `judge`."""
        while self._pending:
            step = self._pending[0]
            if step.arrived is not None and wait:
                step.arrived.synchronize()
            elif step.arrived is not None and not step.arrived.query():
                break
            if finding := _examine(self._pending.popleft()):
                self._findings.append(finding)
        return bool(self._findings)

    def judge(self) -> None:
        """Raise for the first step in which any rank found something, unless it may pass. Collective."""
        self.suspects(wait=True)
        everyones = self._world.control.all_gather_object(list(self._findings), label="values that are not finite")
        self._findings.clear()
        for step in sorted({each.step for findings in everyones for each in findings}):
            by_rank = {rank: each for rank, found in enumerate(everyones) for each in found if each.step == step}
            self._judge_step(step, by_rank)

    def allows_saving(self, module: nn.Module, step: int) -> bool:
        """Whether the weights are finite on all ranks. If not, this raises or, under `ignore`, warns. Collective."""
        if not self._active or self._failed:
            return not self._failed
        self.judge()
        mine = [name for name in _non_finite_weights(module) if name not in self._from_the_start]
        everyones = self._world.control.all_gather_object(mine[:1], label="weights that are not finite")
        if not any(everyones):
            return True
        name = next(chain.from_iterable(everyones))
        ranks = [rank for rank, names in enumerate(everyones) if name in names]
        problem = f"After {step} steps, {name} is not finite on {name_ranks(ranks)}, so these weights are not saved."
        if self._mode != "ignore":
            self._failed = True
            raise BadWeights(f"{problem} Look at what writes to it: the optimizer and its settings, or a hook.")
        log.warning("%s Earlier checkpoints stay.", problem)
        return False

    def _submit(self, number: int, optimizer: Optimizer, gradients: list[Tensor]) -> None:
        step, self._current = self._current, _Step()
        device = self._world.device
        values = [*step.losses, *step.own_gradients.values(), norm(gradients)]
        made = self._turns.setdefault(id(optimizer), 0)
        self._turns[id(optimizer)] += 1
        step.number, step.turn, step.losses = number, (list(self._turns).index(id(optimizer)), made), []
        step.values = torch.stack([each.to(device, torch.float32, non_blocking=True) for each in values])
        if device.type == "cuda":
            step.values, step.arrived = step.values.to("cpu", non_blocking=True), torch.cuda.Event()
            step.arrived.record()
        self._pending.append(step)

    def _judge_step(self, step: int, by_rank: dict[int, _Finding]) -> None:
        losses = {rank: each.loss for rank, each in by_rank.items() if each.loss}
        own = {rank: each.own_gradient for rank, each in by_rank.items() if each.own_gradient}
        final = {rank: each.gradient for rank, each in by_rank.items() if each.gradient}
        if self._scaled and not losses:
            return
        dealt_with = not final and (own or all(each.dropped for each in by_rank.values()))  # by the user's hooks
        if dealt_with and self._mode == "stop" and not self._scaled:
            return
        culprits = losses or own or final
        sources = [f" on rank {rank} for {samples}" for rank, samples in list(culprits.items())[:_SHOWN_RANKS]]
        more = f"; and on {name_ranks(list(culprits)[_SHOWN_RANKS:])}" if len(culprits) > _SHOWN_RANKS else ""
        problem = f"The {'loss' if losses else 'gradient'} of step {step} is not finite{';'.join(sources)}{more}."
        if self._mode == "stop" and not self._scaled:
            self._failed = True
            raise BadWeights(f"{problem} No checkpoint holds its result. {_REMEDY}")

        optimizer, turn = next(iter(by_rank.values())).turn
        last_bad, in_a_row = self._streaks.get(optimizer, (turn, 0))
        in_a_row = in_a_row + 1 if turn <= last_bad + 1 else 1
        self._streaks[optimizer] = turn, in_a_row
        if in_a_row > MOST_SKIPPED:
            self._failed = True
            raise BadWeights(f"{problem} The {MOST_SKIPPED} steps before it were skipped too, so the run stops.")
        log.warning("%s It is skipped%s.", problem, " by the gradient scaler" * self._scaled)


def _examine(step: _Step) -> _Finding | None:
    assert step.values is not None
    *values, total = step.values.tolist()
    if math.isfinite(total) and all(map(math.isfinite, values)):
        return None
    passes = range(len(step.batches))

    def at_fault(numbers: Iterable[int], values: Sequence[float]) -> str | None:
        bad = [number for number, value in zip(numbers, values, strict=True) if not math.isfinite(value)]
        return _name_samples([step.batches[number] for number in bad]) if bad else None

    loss, own = at_fault(passes, values[: len(passes)]), at_fault(step.own_gradients, values[len(passes) :])
    final = None if math.isfinite(total) else _name_samples(step.batches)
    return _Finding(step.number, step.turn, total == 0, loss, own, final)


def _name_samples(batches: Sequence[Sequence[Any] | str]) -> str:
    if not batches or isinstance(batches[0], str):
        return " and ".join(dict.fromkeys(map(str, batches))) or "an earlier batch"
    indices = list(dict.fromkeys(map(repr, chain.from_iterable(batches))))
    return f"the sample{'s' * (len(indices) > 1)} {first_few(indices, _SHOWN_SAMPLES)}"


def _total(tensor: Tensor) -> Tensor:
    values = dense(tensor)
    values = values.abs() if values.is_complex() else values
    return values.sum(dtype=torch.float32) if values.ndim else values


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    found = (each.grad for group in optimizer.param_groups for each in group["params"])
    return [each if type(each) is Tensor and not each.is_sparse else dense(each) for each in found if each is not None]


def _non_finite_weights(module: nn.Module) -> list[str]:
    """The names of the broken parameters and saved buffers. A sum finds suspects quickly, but may overflow."""
    saved = module.state_dict(keep_vars=True).items()
    named = {name: each for name, each in saved if isinstance(each, Tensor) and has_values(each)}
    sums = {name: _total(each) for name, each in named.items() if each.is_floating_point() and each.element_size() > 1}
    suspects = [name for name, total in read(sums).items() if not math.isfinite(total)]
    return [name for name in suspects if _is_broken(name, named[name])]


def _is_broken(name: str, tensor: Tensor) -> bool:
    """Whether `tensor` holds a NaN, or an infinity that is not by design, as in a mask or a best score."""
    may_be_infinite = not isinstance(tensor, nn.Parameter) and "running_" not in name
    return bool(dense(tensor).isnan().any() if may_be_infinite else not dense(tensor).isfinite().all())
