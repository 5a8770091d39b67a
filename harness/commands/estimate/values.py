"""What happens when Python asks for the values of a tensor that has none."""

import io
import linecache
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from harness.commands.estimate.memory import Ledger

_PLUMBING = ("torch.", "numpy.", "harness.compat.", "harness.commands.estimate.")
"""These read values on behalf of their callers."""
_BOOKKEEPERS = ("harness.training.", "harness.distributed.", "lightning.", "lightning_utilities.", "torchmetrics.")
"""These read values to log or to check them, which changes neither shapes nor work."""


class NeedsValues(BaseException):
    """The step cannot go on without values. It is no `Exception`, so that the step's own handlers let it pass."""


class Readers:
    """Decides who gets zeros in place of values, and who is refused."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.strict = False
        """Whether a step is running. Outside of one, code that initialises or reports gets zeros."""
        self.given_zeros: dict[str, None] = {}
        """The lines outside of the steps that have read values."""

    def ask(self, what: str) -> None:
        """Return if the caller may be given zeros."""
        frame = _caller()
        if frame.f_globals.get("__name__", "").startswith(_BOOKKEEPERS):
            return
        file, line = frame.f_code.co_filename, frame.f_lineno
        if not self.strict:
            self.given_zeros[f"{Path(file).name}:{line}"] = None
            return
        source = linecache.getline(file, line).strip()
        raise NeedsValues(f"{file}:{line} ({source}) {what}")

    def intercept(self) -> None:
        """Cover the ways to a tensor's values that bypass the operators. This lasts until the process ends."""
        for name in ("tolist", "numpy"):
            self._replace(name, self._of_zeros(getattr(Tensor, name)))
        item = self._of_zeros(Tensor.item)
        self._replace("item", lambda tensor: _Number(self) if tensor.is_floating_point() else item(tensor))
        self._replace("__repr__", lambda tensor, **_: f"tensor(..., size={tuple(tensor.shape)})")
        save = torch.save

        def save_in_memory(content: Any, file: Any, *args: Any, **kwargs: Any) -> None:
            """A hook that saves tensors would overwrite a real run's file with meaningless values."""
            if isinstance(file, io.BytesIO):
                save(content, file, *args, **kwargs)

        torch.save = save_in_memory  # type: ignore[assignment]

    def _of_zeros(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            self.ask("reads a tensor's values")
            return method(torch.zeros((), dtype=tensor.dtype).expand(tensor.shape), *args, **kwargs)

        return read

    def _replace(self, name: str, without_values: Callable[..., Any]) -> None:
        with_values = getattr(Tensor, name)

        def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            lacks = type(tensor) in (Tensor, nn.Parameter) and not self._ledger.is_known(tensor)
            return (without_values if lacks else with_values)(tensor, *args, **kwargs)

        setattr(Tensor, name, method)


class _Number(float):
    """What `item` gives for a tensor without values. It can be logged and added up, but it cannot decide anything."""

    def __new__(cls, readers: Readers) -> "_Number":
        return super().__new__(cls, 0.0)

    def __init__(self, readers: Readers) -> None:
        self._readers = readers

    def __reduce__(self) -> tuple[Any, ...]:
        return float, ()


def _deciding(name: str) -> Callable[..., Any]:
    def method(number: _Number, *others: Any) -> Any:
        number._readers.ask("decides by a tensor's value")
        return getattr(float, name)(number, *others)

    return method


for _name in ("lt", "le", "gt", "ge", "eq", "ne", "bool", "int", "trunc", "floor", "ceil"):
    setattr(_Number, f"__{_name}__", _deciding(f"__{_name}__"))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(_Number, f"__{_name}__", lambda number, other: other * number.real if isinstance(other, Tensor) else number)
    setattr(_Number, f"__r{_name}__", lambda number, other: number)
for _name in ("neg", "pos", "abs", "round"):
    setattr(_Number, f"__{_name}__", lambda number, *digits: number)


def refuse(what: str) -> NoReturn:
    frame = _caller()
    raise NeedsValues(f"{frame.f_code.co_filename}:{frame.f_lineno} {what}")


def _caller() -> FrameType:
    """The innermost frame that wants the values for itself. An optimizer does, as in a line search."""
    frame = sys._getframe()
    while frame.f_back is not None:
        module = f"{frame.f_globals.get('__name__', '')}."
        if not module.startswith(_PLUMBING) or module.startswith("torch.optim.lbfgs"):
            break
        frame = frame.f_back
    return frame
