"""Seeds that are derived from where the run stands, so that none has to be carried or saved."""

import hashlib
import operator
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def derive(*key: object) -> int:
    """A 63-bit seed that depends on `key` alone. NumPy and torch integers count as the numbers that they hold."""
    text = repr([part if type(part) in (int, str) else _plain(part) for part in key])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def _plain(part: object) -> object:
    try:
        return operator.index(part)  # type: ignore[arg-type]
    except TypeError:
        return part


def reseed(seed: int, device: torch.device | None = None) -> None:
    """Seed the global generators of Python, NumPy, torch and `device`, far faster than `seed_everything` does."""
    random.seed(seed)
    np.random.seed(seed & 0xFFFF_FFFF)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def has_drawn_since(seed: int) -> bool:
    """Whether a global generator on the CPU has moved since `reseed(seed)`, which this repeats."""

    def probe() -> object:  # A draw is far quicker than a copy of Python's or NumPy's state.
        found = random.random(), np.random.random(), torch.get_rng_state().numpy().tobytes()
        reseed(seed)
        return found

    return probe() != probe()


def next_seed() -> int:
    """What torch's global generator would draw next. The generator stays as it is."""
    copy = torch.Generator().set_state(torch.get_rng_state())
    return int(torch.randint(2**32, (), generator=copy, device="cpu"))


def advance() -> None:
    """Make a draw, so that `next_seed` gives another."""
    torch.randint(2**32, (), device="cpu")


@contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    """Put back the global generators that `reseed` overwrites, so that ranks that drew alike before do so after."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
