"""The settings with which a stage would fit. Each that is named has been tried in a dry run of its own."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from harness.commands.planning import Plan
from harness.pipeline import Stage, Target

Change = tuple[str, ...]
"""Overrides that belong together."""
Attempt = Callable[[Change], int | None]
"""Gives the peak device memory with some overrides, or `None` if the stage does not run with them."""

_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")
_MORE_NODES = (2, 4, 8, 16)
_WORTHWHILE = 0.98


@dataclass(frozen=True)
class Remedy:
    overrides: Change
    device_bytes: int


def find_remedies(plan: Plan, needed: int, room: float, attempt: Attempt) -> list[Remedy]:
    """Each setting that is enough by itself, at its mildest. If there is none, one combination."""
    tried = cache(attempt)
    ladders = [ladder for ladder in _ladders(plan) if ladder]
    alone = [remedy for ladder in ladders if (remedy := _mildest((), ladder, room, tried))]
    if alone:
        return alone
    chosen: Change = ()
    for ladder in [*ladders, _more_nodes(plan)]:
        if remedy := _mildest(chosen, ladder, room, tried):
            return [remedy]
        change, size = _strongest(chosen, ladder, tried)
        if size is not None and size < _WORTHWHILE * needed:
            chosen, needed = change, size
    return []


def _strongest(chosen: Change, ladder: Sequence[Change], tried: Attempt) -> tuple[Change, int | None]:
    """The last rung of `ladder` that runs together with `chosen`, and its peak memory."""
    changes = (_joined(chosen, rung) for rung in reversed(ladder))
    return next(((change, size) for change in changes if (size := tried(change)) is not None), (chosen, None))


def _mildest(chosen: Change, ladder: Sequence[Change], room: float, tried: Attempt) -> Remedy | None:
    """The first rung of `ladder` that, together with `chosen`, fits into `room` bytes."""
    strongest, size = _strongest(chosen, ladder, tried)
    if size is None or size > room:
        return None

    def fits(change: Change) -> bool:
        found = tried(change)
        return found is not None and found <= room

    changes = [_joined(chosen, rung) for rung in ladder]
    change = changes[bisect_left(changes, True, hi=changes.index(strongest), key=fits)]
    return Remedy(change, tried(change) or 0)


def _joined(chosen: Change, rung: Change) -> Change:
    return tuple({each.partition("=")[0]: each for each in (*chosen, *rung)}.values())


def _ladders(plan: Plan) -> Iterator[list[Change]]:
    """A ladder for each setting: its values, from the mildest to the strongest.

    The settings that leave the result as it is come first.
    """
    stage, world = plan.stage, plan.layout.world_size
    fits, mesh = stage.action == "fit", stage.plugins.get("mesh")

    def larger(name: str) -> list[Change]:
        sizes = [size for size in range(len(plan.layout[name][0]) + 1, world + 1) if world % size == 0]
        return [(f"plugins.mesh.{name}={size}",) for size in sizes]

    yield larger("fsdp")
    yield [(f"model.{name}=true",) for name in _CHECKPOINTING if fits and stage.model.get(name) is False]
    yield _smaller_batches(stage)
    if isinstance(mesh, Target) and mesh.get("reshard") is False:
        yield [("plugins.mesh.reshard=true",)]
    if len(plan.layout["sp"][0]) > 1:  # otherwise nothing says that the module splits its sequences
        yield larger("sp")
    if "16" not in str(stage.trainer.get("precision")):
        yield [("trainer.precision=bf16-mixed",)]
    if world > 1:
        yield [("plugins.mesh.param_dtype=bfloat16",)]
        yield [("plugins.mesh.offload=true",)]


def _smaller_batches(stage: Stage) -> list[Change]:
    """Overrides for ever smaller batches. In training, accumulation keeps the global batch as it is."""
    for section, target in (("data", stage.data), ("model", stage.model)):
        size = target.get("batch_size") if target else None
        if type(size) is not int:
            continue
        ladder: list[Change] = []
        for parts in (parts for parts in range(2, size + 1) if size % parts == 0):
            accumulated = parts * (stage.trainer.get("accumulate_grad_batches") or 1)
            change = [f"{section}.batch_size={size // parts}"]
            change += [f"trainer.accumulate_grad_batches={accumulated}"] * (stage.action == "fit")
            ladder.append(tuple(change))
        return ladder
    return []


def _more_nodes(plan: Plan) -> list[Change]:
    nodes, world = len(plan.layout["node"]), plan.layout.world_size
    return [(f"trainer.num_nodes={nodes * factor}", f"plugins.mesh.fsdp={world * factor}") for factor in _MORE_NODES]
