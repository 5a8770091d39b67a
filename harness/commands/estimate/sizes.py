"""The sizes that follow from a stage's state: its checkpoint, and what the host holds for it."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from harness.training import tensors
from harness.training.lightning.trainer import StageTrainer


def tensors_in(state: Any) -> list[Tensor]:
    found: list[Tensor] = []
    tensors.replace(state, lambda _, tensor: found.append(tensor))
    return found


def total_bytes(found: Iterable[Tensor]) -> int:
    """The bytes of these tensors, each sharded one counted whole."""
    return sum(each.numel() * each.element_size() for each in found)


def checkpoint_sizes(trainer: StageTrainer, left_out: Collection[str]) -> tuple[dict[str, int], int]:
    """The bytes of a checkpoint's tensors by kind, and those that this rank copies to the host to write them."""
    sizes, copied = Counter[str](), 0.0
    for kind, state in _saved(trainer, left_out):
        for tensor in tensors_in(state):
            sizes[kind] += total_bytes([tensor])
            if isinstance(tensor, DTensor):
                copied += total_bytes([tensor.to_local()])
            else:  # the ranks share the work of writing weights and moments, and rank 0 writes the rest
                copied += total_bytes([tensor]) / (1 if kind == "callbacks" else trainer.world.size)
    return dict(sizes), round(copied)


def _saved(trainer: StageTrainer, left_out: Collection[str]) -> Iterator[tuple[str, Any]]:
    weights = tensors.plain_keys(trainer.lightning_module.state_dict())
    yield "weights", [each for name, each in weights.items() if name not in left_out]
    yield "optimizer", [list(each.state.values()) for each in trainer.optimizers]
    yield "callbacks", [each.state_dict() for each in trainer.callbacks]
