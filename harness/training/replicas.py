"""Weights that should be equal on several ranks: making them so at the start, and checking that they stay so."""

import hashlib
import logging
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from harness.compat.ddp import exempt_from_ddp
from harness.distributed.world import World
from harness.layout import name_ranks
from harness.training.fingerprints import dense, fingerprints, has_values
from harness.training.non_finite import BadWeights

_EARLY_STEPS, _INTERVAL = (1, 3), 1000
_SAMPLED = 256
_CAUSES = (
    "Likely causes: a learning rate, or a decision to step, that follows a value of each rank's own; a hook that "
    "changes weights or gradients on some ranks only, or from this rank's batch, or with random draws; "
    "`loss.backward()` in place of `self.manual_backward`, or a step on gradients that were not synced. "
    "If the difference is meant, set `guard.replicas` to warn or ignore."
)

Key = TypeVar("Key")
log = logging.getLogger(__name__)


class Replicas:
    """The check behind `guard.replicas`, for one stage. All ranks call its methods together."""

    def __init__(self, world: World) -> None:
        self._world, self._steps = world, 0
        self.checks = world.size > 1 and world.guard.settings.replicas != "ignore"

    def after_step(self, module: nn.Module, step: int) -> None:
        """Check after the first steps and then seldom, since most causes show at once. Checkpoints `check` as well."""
        self._steps += 1
        if self._steps in _EARLY_STEPS or self._steps % _INTERVAL == 0:
            self.check(module, step)

    def within_step(self, module: nn.Module, step: int) -> None:
        """Check in the first step, while sharded weights are whole: a layer may initialise itself from its batch."""
        if not self._steps:
            self.check(module, step)

    def check(self, module: nn.Module, step: int) -> None:
        if not self.checks:
            return
        exempt = exempt_from_ddp(module)
        named = {name: each for name, each in module.named_parameters() if name not in exempt}
        with self._world.guard.patiently("comparing the replicas"):
            difference = _first_difference(self._world, named)
        if difference is None:
            return
        message = f"The replicas' weights differ after {step} step{'s' * (step != 1)}: {difference}. {_CAUSES}"
        if self._world.guard.settings.replicas == "stop":
            raise BadWeights(message)
        log.warning("%s", message)
        self.checks = False


def _first_difference(world: World, named: Mapping[str, Tensor]) -> str | None:
    mine = {(name, _part(named[name])): value for name, value in fingerprints(named).items()}
    # One digest for each part of the model keeps the usual exchange small, however many ranks and tensors there are.
    parts: dict[Hashable, list[tuple[str, int]]] = {}
    for (name, part), value in mine.items():
        parts.setdefault(part, []).append((name, value))
    digests = {part: hashlib.blake2b(repr(values).encode(), digest_size=8).digest() for part, values in parts.items()}
    if not _differing(world.control.all_gather_object(digests, label="the weights' fingerprints")):
        return None
    everyones = world.control.all_gather_object(mine, label="the weights' fingerprints")
    differing = _differing(everyones)
    if not differing:
        names = {frozenset(name for name, _ in each) for each in everyones}
        return "they have other parameters" if len(names) > 1 else None
    order = {name: number for number, name in enumerate(named)}
    key = min(differing, key=lambda key: order.get(key[0], len(order)))
    values = {rank: each[key] for rank, each in enumerate(everyones) if key in each}
    ((usual, _),) = Counter(values.values()).most_common(1)
    odd, rest = ([rank for rank in values if (values[rank] == usual) is is_usual] for is_usual in (False, True))
    more = len({name for name, _ in differing}) - 1
    others = f" (and {more} more parameter{'s' * (more > 1)})" if more else ""
    return f"{key[0]} on {name_ranks(odd)} is not what it is on {name_ranks(rest)}{others}"


def _differing(everyones: Sequence[Mapping[Key, object]]) -> list[Key]:
    first: dict[Key, object] = {}
    pairs = chain.from_iterable(each.items() for each in everyones)
    return list(dict.fromkeys(key for key, value in pairs if first.setdefault(key, value) != value))


def _part(parameter: Tensor) -> tuple[tuple[Hashable, int], ...]:
    """Which shard of a parameter this rank holds. Ranks with the same answer should hold the same values."""
    if not isinstance(parameter, DTensor):
        return ()
    mesh = parameter.device_mesh
    dimensions = zip(
        mesh.mesh_dim_names or range(mesh.ndim), mesh.get_coordinate() or (), parameter.placements, strict=False
    )
    return tuple((name, at) for name, at, how in dimensions if not how.is_replicate())


@torch.no_grad()
def take_first_ranks(module: nn.Module, world: World) -> None:
    """Give all ranks the whole parameters and buffers of rank 0, as DDP would, before any is sharded or averaged.

    The model is still on the host, where sending it would take long. Ranks that were seeded alike have built the same,
    so only those tensors are sent in which a sample of the values differs.
    """
    exempt = exempt_from_ddp(module)
    named = {
        name: each for name, each in chain(module.named_parameters(), module.named_buffers()) if name not in exempt
    }
    whole = {name: each for name, each in named.items() if not isinstance(each, DTensor) and has_values(each)}
    whole = {name: each for name, each in whole.items() if each.layout == torch.strided}
    mine = fingerprints({name: _sample(each) for name, each in whole.items()})
    first = world.control.broadcast_object(mine, src=0)
    differing = world.control.all_gather_object([name for name in mine if mine[name] != first.get(name, mine[name])])
    for name in sorted(set(chain.from_iterable(differing))):
        value = whole[name].cpu().contiguous()
        world.control.broadcast(value, src=0)
        whole[name].copy_(value)


def _sample(tensor: Tensor) -> Tensor:
    flat = dense(tensor).flatten()
    return flat[:: len(flat) // _SAMPLED | 1]
