"""Telling whether batches are equal, on other ranks or in another run."""

from typing import Any

import numpy as np
from lightning_utilities import apply_to_collection
from torch import Tensor

from harness.training.fingerprints import fingerprints
from harness.training.plain import mark
from harness.training.seeding import derive


def digest(batch: Any) -> int | None:
    """A checksum of the tensors, arrays, texts and numbers in a batch, or `None` if it holds none of these."""
    found: list[Any] = []

    def note(value: Any) -> Any:
        found.append(value)
        return value  # the batch is built again from these, and its class may check them

    apply_to_collection(batch, (Tensor, np.ndarray, str, bytes, int, float), note, allow_frozen=True)
    sums = fingerprints({str(number): each for number, each in enumerate(found) if isinstance(each, Tensor)})
    others = [repr(mark(each)) for each in found if not isinstance(each, Tensor)]
    return derive(*sums.values(), *others) if found else None
