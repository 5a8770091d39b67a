"""Attributes that training has changed and that no `state_dict` holds, such as an annealed temperature.

Hooks set a layer's mode or its dropout, move a dataset's curriculum on, and collect outputs. A resume calls none of the
hooks that are past, so it would lose all that. The attributes of the user's objects are therefore marked as training
starts, and a checkpoint holds the plain values of those whose mark has changed.

`holders.py` finds the attributes, and `plain.py` marks and stores their values.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypedDict

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from harness.training.holders import STATE, STRUCTURE, Slot, Walk
from harness.training.plain import Same, Stored, decode, encode, is_measured, is_timestamp, mark
from harness.training.seeding import GENERATORS, derive

STREAM = ".stream"
"""Ends the name of a root that is a loader's stream."""
_MISSING = object()


class Changes(TypedDict):
    """What a checkpoint stores. Keys are paths such as `module.net.1.p`."""

    values: dict[str, Stored]
    lost: list[str]
    """Attributes that have changed too, but are no plain data."""


Opening = dict[str, tuple[int, Stored | None]]
"""What the hooks at the start of training have measured, each with a digest of its mark."""


class Attributes:
    """Follows the objects that `roots` returns by name, the submodules of those, and the user's own objects in them."""

    def __init__(self, roots: Callable[[], Mapping[str, object]]) -> None:
        self._roots = roots
        self._holders: dict[str, object] = {}
        self._marks: dict[str, Hashable] = {}
        self._objects: dict[str, object] = {}
        self._changed: set[str] = set()
        self._loaded: set[str] = set()

    def start(self) -> None:
        """Mark the attributes as they are now. A resumed run sets these again, so only later changes count."""
        slots = self._slots()
        self._marks = {path: mark(slot.value) for path, slot in slots.items()}
        self._objects = {path: slot.value for path, slot in slots.items()}
        self._note_holders()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Note what the user's own loading hooks set within this block. Those attributes are left to them."""
        self.start()
        yield
        self._loaded = {path for path, slot in self._slots().items() if self._differs(path, slot)}

    @contextmanager
    def building_loaders(self) -> Iterator[None]:
        """Do not count the objects that are made within this block as changes: a resume makes them again."""
        before = {path: Same(slot.value) for path, slot in self._slots().items()}
        yield
        slots = self._slots()
        for path, slot in slots.items():
            is_new = self._holders.get(_parent(path)) is not slot.holder
            if is_new or (before.get(path) != Same(slot.value) and encode(slot.value) is None):
                self._marks[path], self._objects[path] = mark(slot.value), slot.value
                self._changed.discard(path)
        self._note_holders()

    def note_changes(self, under: str = "") -> dict[str, Slot]:
        """Note the attributes that have changed, which are saved from then on. Returns all that were looked at."""
        slots = {path: slot for path, slot in self._slots(under).items() if path not in self._loaded}
        # These are saved even if they have not moved, since another process would start with others.
        self._changed |= {path for path, slot in slots.items() if isinstance(slot.value, GENERATORS)}
        self._changed |= {path for path, slot in slots.items() if is_timestamp(slot.value)}
        self._changed |= {path for path, slot in slots.items() if self._differs(path, slot)}
        return slots

    def changes(self, under: str = "") -> Changes:
        """The changed attributes of the roots whose names start with `under`, as a checkpoint stores them."""
        slots = self.note_changes(under)
        encoded = {path: self._encode(path, slot) for path, slot in slots.items() if path in self._changed}
        lost = [path for path, value in encoded.items() if value is None]
        values = {path: value for path, value in encoded.items() if value is not None}

        # An attribute may only say that another has been set up, and must not come back without it.
        incomplete, rebuilt = set(map(_parent, lost)), any(path.endswith(STRUCTURE) for path in lost)
        withheld = {
            path
            for path, (_, value) in values.items()
            if slots[path].name != "training" and (_parent(path) in incomplete or (rebuilt and type(value) is bool))
        }
        matters = [path for path in lost if self._matters(path, slots[path]) or _parent(path) in map(_parent, withheld)]
        return Changes(values={path: value for path, value in values.items() if path not in withheld}, lost=matters)

    def measured(self, earlier: "Attributes") -> Opening:
        """The floats and tensors that have been set since `earlier` was started."""
        slots = {path: slot for path, slot in self._slots().items() if path not in self._loaded and slot.name != STATE}
        changed = {path: slot for path, slot in slots.items() if earlier._differs(path, slot)}
        return {
            path: (derive(repr(mark(slot.value))), earlier._encode(path, slot))
            for path, slot in changed.items()
            if is_measured(slot.value) and not is_timestamp(slot.value)
        }

    def restore(self, values: Mapping[str, Stored], device: torch.device, *, keep_saving: bool = True) -> None:
        roots = self._roots()
        # Checkpoints that have no root for a stream know it by its path from the data module.
        without_streams = {name: root for name, root in roots.items() if not name.endswith(STREAM)}
        walks = [Walk(roots)] if len(without_streams) == len(roots) else [Walk(without_streams), Walk(roots)]
        holders = {path: (holder, own) for walk in walks for path, holder, own in walk.holders("")}
        for path, stored in values.items():
            parent, _, name = path.rpartition(".")
            if parent in holders and path not in self._loaded:
                holder, own = holders[parent]
                Slot(holder, name, None).put(decode(stored, own.get(name), device))
                self._changed |= {path} if keep_saving else set()

    def is_left_to_the_user(self, path: str) -> bool:
        return path in self._loaded

    def _note_holders(self) -> None:
        """Remember each object, even one without attributes, which may have started from the defaults of its class."""
        self._holders = {path: holder for path, holder, _ in Walk(self._roots()).holders("")}

    def _encode(self, path: str, slot: Slot) -> Stored | None:
        return encode(slot.value, in_place=self._objects.get(path, _MISSING) is slot.value)

    def _differs(self, path: str, slot: Slot) -> bool:
        if self._holders.get(_parent(path), slot.holder) is not slot.holder and slot.name != STRUCTURE:
            return False  # the attribute that holds this object has changed, and counts for it
        return _parent(path) in self._holders and self._marks.get(path, _MISSING) != mark(slot.value)

    def _matters(self, path: str, slot: Slot) -> bool:
        """Whether the loss of an attribute in a resume deserves a warning.

        What was made on first use, like an open file or a dataset's cache, is made again. But a network would start
        anew.
        """
        made_on_first_use = self._marks.get(path, mark(None)) == mark(None)
        if made_on_first_use and isinstance(slot.value, torch.nn.Module):
            return any(True for _ in slot.value.parameters())
        return not made_on_first_use and not isinstance(slot.holder, Dataset | Sampler | DataLoader)

    def _slots(self, under: str = "") -> dict[str, Slot]:
        return {
            f"{path}.{name}": Slot(holder, name, value)
            for path, holder, own in Walk(self._roots()).holders(under)
            for name, value in own.items()
        }


def _parent(path: str) -> str:
    return path.rpartition(".")[0]
