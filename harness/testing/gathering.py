"""The contract of `harness_gather_buffer`, as a check."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from harness.testing.ranks import run_ranks
from harness.training.context import Context

_SHAPE = (2, 3)
_MOST = 3
"""Entries that a rank makes in a step."""


def check_gather(
    plugin: object,
    entries: Callable[..., Any],
    *,
    devices: int = 2,
    num_nodes: int = 1,
    plugins: Mapping[str, Any] | None = None,
    steps: int = 5,
    atol: float = 0.0,
    timeout: float = 60,
) -> None:
    """Run a plugin's `harness_gather_buffer` on real ranks, and raise if it breaks the contract.

    `entries` is the class `harness_plugins.gather_buffer.Entries`, and `plugins` are others to turn on, as in
    `run_ranks`. The ranks make differing numbers of entries, none included. The hook must leave those as they are, keep
    the ranks in step, and return entries that were made, each at most once and with its own labels and its own block,
    to within `atol` on values from 0 to 1. Ranks that fall out of step raise a `RuntimeError`, after `timeout` seconds
    at the latest; all else an `AssertionError`.
    """
    listed = {**(plugins or {}), type(plugin).__name__: plugin}
    run_ranks(_check_rank, devices, num_nodes=num_nodes, plugins=listed, args=(entries, steps, atol), timeout=timeout)


def _check_rank(context: Context, entries: Callable[..., Any], steps: int, atol: float) -> None:
    world, answered = context.groups["world"], False
    made: set[int] = set()
    for step in range(steps):
        numbers = [_numbers(step, rank, world.size) for rank in range(world.size)]
        made.update(number for each in numbers for number in each)
        own = numbers[world.rank or 0]
        given = entries(**_fields(own))
        stored = context.hook.harness_gather_buffer(entries=given, step=step, groups=context.groups)
        world.barrier()
        _compare(given, own, 0.0, f"in step {step}, the hook changed the entries that it was given")
        if stored is not None:
            answered = True
            if not isinstance(stored, type(given)):
                raise AssertionError(f"the hook returned a {type(stored).__name__}; return {type(given).__name__}")
            places = stored.places.tolist()
            if not set(places) <= made or len(set(places)) < len(places):
                raise AssertionError(f"in step {step}, the entries with the places {places} repeat or were never made")
            _compare(stored, places, atol, f"in step {step}, entries came back with another's block or labels")
    if not answered:
        raise AssertionError("the hook never answered; have harness_gather_buffer return the entries to store")


def _numbers(step: int, rank: int, size: int) -> list[int]:
    """The numbers of the entries that `rank` makes in `step`, from which their fields follow. Step 1 has none."""
    first = (step * size + rank) * _MOST
    return list(range(first, first + (0 if step == 1 else (step + rank) % (_MOST + 1))))


def _fields(numbers: list[int]) -> dict[str, Any]:
    places, blocks = torch.tensor(numbers, dtype=torch.int64), torch.empty(len(numbers), 2, *_SHAPE)
    for block, number in zip(blocks, numbers, strict=True):
        block.uniform_(generator=torch.Generator().manual_seed(number))
    return {
        "blocks": {"latent": blocks[:, 0].clone(), "noise": blocks[:, 1].clone()},
        "timesteps": (places * 37 % 1000).double(),
        "places": places,
        "positions": places % 4,
        "by_position": True,
    }


def _compare(found: Any, numbers: list[int], atol: float, complaint: str) -> None:
    for name, expected in _fields(numbers).items():
        try:
            torch.testing.assert_close(getattr(found, name), expected, rtol=0, atol=atol * (name == "blocks"))
        except AssertionError as error:
            raise AssertionError(f"{complaint}; `{name}`: {error}") from None
