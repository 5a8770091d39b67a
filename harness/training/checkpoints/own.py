"""The entries of Lightning's checkpoint in which a rank differs from rank 0, whose are those in `state.pt`."""

import hashlib
from collections.abc import Hashable, Iterator
from typing import Any

from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from harness.compat.ddp import exempt_from_ddp
from harness.distributed.group import Group
from harness.training import tensors
from harness.training.fingerprints import fingerprints
from harness.training.state import Entries

OPTIMIZERS = "optimizer_states"
_SHARED = ("loops", "harness")


def differing(state: dict[str, Any], module: nn.Module, ranks: Group) -> tuple[Entries, bool]:
    """This rank's own entries, and whether the ranks keep different parameters or optimizer state. Collective.

    An entry of another form than rank 0's is not its own: the user's code has gathered that on rank 0.
    """
    if ranks.size == 1:
        return [], False
    entries, named = dict(_entries(state, module)), tensors.parameters(module)
    exempt = bool(exempt_from_ddp(module) & named.keys())
    mine = {path: _describe(path, value, named, exempt=exempt) for path, value in entries.items()}
    first = ranks.broadcast_object(mine, src=0)
    paths = [path for path, (form, digest) in mine.items() if path in first and first[path] != (form, digest)]
    split = any(ranks.all_gather_object(any(path[0] == OPTIMIZERS or path[-1] in named for path in paths)))
    own = [(path, entries[path]) for path in paths if first[path][0] == mine[path][0]]
    return [(path, move_data_to_device(value, "cpu")) for path, value in own], split


def put_back(state: dict[str, Any], entries: Entries) -> None:
    for (*outer, last), value in entries:
        (state[outer[0]] if outer else state)[last] = value


def _entries(state: dict[str, Any], module: nn.Module) -> Iterator[tuple[tensors.KeyPath, Any]]:
    averaged = tensors.parameters(module).keys() - exempt_from_ddp(module)
    for key, value in state.items():
        if key == OPTIMIZERS:
            yield from (((key, number), each) for number, each in enumerate(value))
        elif key in ("state_dict", "callbacks"):
            yield from (((key, name), each) for name, each in value.items() if name not in averaged)
        elif key not in _SHARED:
            yield (key,), value


def _describe(path: tensors.KeyPath, value: Any, named: dict[str, Any], *, exempt: bool) -> tuple[Hashable, bytes]:
    """The form of an entry, and a digest of its content."""
    found: dict[str, Tensor] = {}
    sharded = False

    def note(inner: tensors.KeyPath, tensor: Tensor) -> str:
        nonlocal sharded
        sharded |= isinstance(tensor, DTensor)
        # What belongs to a parameter follows from averaged gradients, and reading it all would double a save's wait.
        belongs = path[0] == OPTIMIZERS or (path[0] == "callbacks" and tensors.owner(inner, tensor, named))
        if exempt or not belongs:
            found[repr(inner)] = tensor
        return f"a tensor of {tuple(tensor.shape)}"

    skeleton = tensors.replace(value, note)
    if sharded:
        return None, b""
    digest = hashlib.blake2b(repr((skeleton, fingerprints(found))).encode(), digest_size=8).digest()
    return (bool(value) if path[0] == OPTIMIZERS else _form(value)), digest


def _form(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((repr(key), _form(each)) for key, each in value.items())
    if isinstance(value, list | tuple):
        return any(each is None for each in value)  # as `gather_object` leaves its list on the other ranks
    return value is None
