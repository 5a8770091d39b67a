"""A stream within a worker of torchdata's `StatefulDataLoader`.

That loader carries each worker's state along with its batches, and starts the workers in their turn again. Left to
itself it would still resume wrongly. It forgets which workers had run dry, and their random generators. It misses a
list that was changed in place. And it asks for the state before the first sample, when a generator function has not
yet taken up the state that was loaded.
"""

import copy
import random
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypedDict

import numpy as np
import torch
from torch.utils.data import IterableDataset

from harness.compat.loaders import show_in_worker
from harness.training import tensors
from harness.training.data.stateful import forget_loaded_state, has_state

Generators = list[Any]
"""The states of the global generators of Python, NumPy and torch."""


class _Place(TypedDict):
    """Where a worker stands in its pass. Checkpoints store these keys."""

    samples_of_worker: int
    ended: bool
    iterator: Any
    """The state of the dataset's iterator, if that has one."""
    generators_at_start: Generators
    generators: Generators


class WorkerStream(IterableDataset[Any]):
    """Stands in for the user's dataset. Its own state is the dataset's, and its iterator's is a `_Place`."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.loaded: Any = None
        """A state that the next pass hands to the dataset."""
        self.may_stand_at_its_end = False

    def __iter__(self) -> "_Pass":
        return _Pass(self)

    def state_dict(self) -> Any:
        if self.loaded is None and has_state(self.dataset):
            return copy.deepcopy(self.dataset.state_dict())
        return self.loaded

    def load_state_dict(self, state: Any) -> None:
        self.loaded = state


@dataclass(frozen=True)
class ShowDataset:
    """A `worker_init_fn` after which `get_worker_info().dataset` is the user's, whose own function may set it up."""

    then: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        stream: Any = torch.utils.data.get_worker_info().dataset  # type: ignore[union-attr]
        show_in_worker(stream.dataset)
        if self.then is not None:
            self.then(worker)


class _Pass(Iterator[Any]):
    def __init__(self, stream: WorkerStream) -> None:
        self._stream, self._samples = stream, self._read()
        self._iterator: Any = None
        self._loaded: Any = None
        self._count, self._ended, self._at_start = 0, False, _generators()

    def __next__(self) -> Any:
        try:
            sample = next(self._samples)
        except StopIteration:
            self._ended = True
            raise
        self._count += 1
        return sample

    def state_dict(self) -> Any:
        return self._loaded or _Place(
            samples_of_worker=self._count,
            ended=self._ended,
            iterator=copy.deepcopy(self._iterator.state_dict()) if has_state(self._iterator) else None,
            generators_at_start=self._at_start,
            generators=_generators(),
        )

    def load_state_dict(self, state: Any) -> None:
        self._loaded = state

    def _read(self) -> Iterator[Any]:
        stream = self._stream
        state, place, stream.loaded, self._loaded = stream.loaded, self._loaded, None, None
        if state is not None:
            stream.dataset.load_state_dict(copy.deepcopy(state))
            stream.may_stand_at_its_end = True
        if _is_place(place):
            yield from self._resume(place)
        elif state is None and place is None:
            yield from self._from_the_start()
        else:  # the state is one that torchdata alone has made
            self._open(place)
            yield from self._iterator

    def _resume(self, place: _Place) -> Iterator[Any]:
        self._count, self._at_start = place["samples_of_worker"], place["generators_at_start"]
        _set_generators(place["generators"] if place["ended"] else self._at_start)
        if place["ended"]:
            return
        if not self._count:
            yield from self._from_the_start()
            return
        self._open(place["iterator"])
        if not has_state(self._stream.dataset) and not has_state(self._iterator):
            deque(islice(self._iterator, self._count), maxlen=0)
        _set_generators(place["generators"])
        yield from self._iterator

    def _from_the_start(self) -> Iterator[Any]:
        """Read from the first sample. A dataset that was left on its last one needs a second attempt for that."""
        stream = self._stream
        attempts, stream.may_stand_at_its_end = 1 + stream.may_stand_at_its_end, has_state(stream.dataset)
        for _ in range(attempts):
            forget_loaded_state(stream.dataset)
            self._open(None)
            yield from self._iterator
            if self._count:
                break
        stream.may_stand_at_its_end = False

    def _open(self, state: Any) -> None:
        self._iterator = iter(self._stream.dataset)
        if state is not None and has_state(self._iterator):
            self._iterator.load_state_dict(state)


def _is_place(value: Any) -> bool:
    return isinstance(value, dict) and "samples_of_worker" in value


def for_stock_loader(state: Any) -> Any:
    """A loader's state as torchdata alone would have made it, so that plain Lightning can take it up."""
    return tensors.replace(state, lambda _, place: place["iterator"], _is_place)


def have_drawn(state: Any) -> bool:
    """Whether the workers in a loader's state have drawn from the global generators in their pass."""
    places: list[_Place] = []
    tensors.replace(state, lambda _, place: places.append(place), _is_place)
    return any(place["generators"] != place["generators_at_start"] for place in places)


def _generators() -> Generators:
    """The global generators' states, as bytes: each batch brings them along, and a tensor needs shared memory."""
    version, words, gauss = random.getstate()
    numpy: Any = np.random.get_state()
    return [
        [version, array("I", words).tobytes(), gauss],
        [numpy[0], numpy[1].tobytes(), *numpy[2:]],
        torch.get_rng_state().numpy().tobytes(),
    ]


def _set_generators(states: Generators) -> None:
    (version, words, gauss), (kind, keys, *rest), of_torch = states
    random.setstate((version, tuple(array("I", words)), gauss))
    np.random.set_state((kind, np.frombuffer(keys, np.uint32), *rest))  # type: ignore[arg-type]
    torch.set_rng_state(torch.frombuffer(bytearray(of_torch), dtype=torch.uint8))
