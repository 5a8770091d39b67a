"""Running operators without their values.

A step mixes two sorts of tensors. Weights, inputs and all that is computed from them are large, and their values decide
nothing. Masks, indices, counters and random draws are small, and Python reads them. A step on fake tensors alone would
stop at the first such read. So here the small ones are computed, and the others are *hollow*: ordinary CPU tensors
whose memory is never touched. Fake tensors supply their shapes. DDP, FSDP2 and optimizers cannot tell the difference.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harness.commands.estimate.memory import Kind, Ledger
from harness.commands.estimate.shapes import Outcome, Shapes, signature
from harness.commands.estimate.traffic import Traffic, is_collective
from harness.commands.estimate.values import Readers, refuse
from harness.compat import fake
from harness.hookspecs import DryRun

_MOST_COMPUTED, _MOST_LOADED = 2**20, 2**30
"""The bytes up to which a result is computed from known values: in the model, and in the data."""
_PLAIN = frozenset({Tensor, nn.Parameter})
_TORCHS_OWN = ("aten::", "prims::", "fsdp::", "_c10d_functional::", "_dtensor::")
_WRITE_BACK = "aten::_foreach_copy_"
"""FSDP2's units copy gathered weights back to their shards with this, whether or not a step has changed them."""


class Hollow(fake.DispatchMode):
    """Stands between a stage and torch's kernels, and counts what the kernels would have done."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ledger = Ledger()
        self.readers = Readers(self.ledger)
        self.traffic = Traffic(self.ledger)
        self.dry_run: DryRun | None = None
        self.flops, self.sent = Counter[str](), Counter[str]()
        self.foreign: dict[str, None] = {}
        """Operators of other libraries, for whose work there is no formula."""
        self._shapes = Shapes()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if fake.is_faking() or fake.FakeTensor in types:
            return func(*args, **kwargs)
        operator, is_wrapped = fake.describe(func), not _PLAIN.issuperset(types)
        if operator.is_batched and (is_wrapped or operator.results) and len(args[0]) > 1:
            return self._one_by_one(func, args, kwargs)
        if is_wrapped:
            return NotImplemented  # a `DTensor` turns the call into calls on its shard, which come here again
        if torch.is_inference_mode_enabled():  # autograd is skipped, which otherwise splits `linear` into its parts
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if operator.is_view:
            result = func(*args, **kwargs)
            if operator.name == "aten::resize_":
                self.ledger.note(result)
            return result
        if is_collective(operator):
            return self._communicate(func, operator, args, kwargs)
        return self._compute(func, operator, args, kwargs)

    def _one_by_one(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a `foreach` operator on one member of its lists at a time.

        Working out shapes and shardings takes seconds for a list of all parameters, whereas those of single members are
        mostly cached.
        """
        results: list[Tensor] = []
        with self:
            for number in range(len(args[0])):
                members = [each[number : number + 1] if isinstance(each, list | tuple) else each for each in args]
                results += function(*members, **kwargs) or ()
        return results or None

    def _compute(
        self, function: Any, operator: fake.Operator, args: Any, kwargs: dict[str, Any], *, alone: bool = True
    ) -> Any:
        """Run an operator if its inputs are known and its result is small, and otherwise give a hollow result.

        Unless this rank works `alone`, the result depends on its peers' values, and so is never known.
        """
        inputs: list[Tensor] = []
        try:
            key = signature(args, inputs), tuple(kwargs), signature(list(kwargs.values()), inputs)
            known = alone and all(map(self.ledger.is_known, inputs))
        except (RuntimeError, NotImplementedError):
            refuse("uses a sparse or nested tensor, whose size depends on its values")
        device = kwargs.get("device") or (inputs[0].device if inputs else None)
        if (device is not None and device.type != "cpu") or operator.name.startswith("profiler::"):
            return function(*args, **kwargs)
        written: list[Tensor] = []
        if operator.written:
            named = operator.named(args, kwargs)
            signature([named.get(name) for name in operator.written], written)
        elif not any("Tensor" in each for each in operator.results) and not operator.reads_values:
            return function(*args, **kwargs) if known or operator.results else None  # a question, or an assertion

        outcome = None if operator.in_place else self._shapes.outcome(key, function, args, kwargs)
        if outcome is None and not operator.in_place and not known:
            return self._needing_values(function, operator, args, kwargs)
        size = (outcome.new_bytes if outcome else 0) + sum(each.nbytes for each in written)
        known = known and size <= (_MOST_LOADED if self.ledger.kind is Kind.DATA else _MOST_COMPUTED)
        results: list[Tensor] = []
        if known:
            result = function(*args, **kwargs)
            signature([result], results)
        elif outcome is None:
            result = args[0] if operator.results else None
        else:
            result, results = outcome.build(inputs)
        self._record(operator, outcome, results, written, known)
        return result

    def _record(
        self,
        operator: fake.Operator,
        outcome: Outcome | None,
        results: list[Tensor],
        written: list[Tensor],
        known: bool,
    ) -> None:
        for tensor in results:
            self.ledger.note(tensor).known = known
        for tensor in written:
            allocation = self.ledger.note(tensor)
            allocation.known = known
            allocation.written |= operator.name != _WRITE_BACK
        if outcome is not None and outcome.work[1]:
            self._add(self.flops, *outcome.work)
        elif not operator.name.startswith(_TORCHS_OWN):
            self.foreign[operator.name] = None

    def _needing_values(self, function: Any, operator: fake.Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator that needs values on zeros, if `Readers` allows its caller that."""
        if operator.name == "aten::index" and (indices := self._as_positions(args[1])) is not None:
            return self._compute(function, operator, (args[0], indices), kwargs)
        if operator.reads_values:
            self.readers.ask("reads a tensor's value")
        else:
            self.readers.ask(f"calls {operator.name}, the shape of whose result depends on values")
        leaves, structure = fake.flatten((args, kwargs))
        for number, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and not self.ledger.is_known(leaf):
                leaves[number] = torch.zeros((), dtype=leaf.dtype).expand(leaf.shape)
        args, kwargs = fake.unflatten(leaves, structure)
        result, results = function(*args, **kwargs), list[Tensor]()
        signature([result], results)
        self._record(operator, None, results, [], known=False)
        return result

    def _as_positions(self, indices: Sequence[Tensor | None]) -> list[Tensor | None] | None:
        """`indices` with positions in place of masks, if the values of the masks are known."""
        positions: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype not in (torch.bool, torch.uint8):
                positions.append(index)
            elif self.ledger.is_known(index):
                positions += index.nonzero().unbind(1)
            else:
                return None
        return positions

    def _communicate(self, function: Any, operator: fake.Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.name.endswith("::wait_tensor"):
            return args[0]
        named = operator.named(args, kwargs)
        self._add(self.sent, *self.traffic.sent(operator, named))
        if "process_group" in named:
            return self.traffic.answer(operator, named)
        return self._compute(function, operator, args, kwargs, alone=False)

    def _add(self, counts: Counter[str], kind: str, amount: float) -> None:
        if amount:
            counts[kind] += round(amount * (self.dry_run.repeats if self.dry_run else 1))
