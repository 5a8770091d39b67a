"""Datasets and loaders that can say where they stand, by `state_dict` and `load_state_dict`."""

import sys
from typing import Any

_DEEPEST = 3


def has_state(source: object) -> bool:
    return all(callable(getattr(source, name, None)) for name in ("state_dict", "load_state_dict"))


def forget_loaded_state(source: Any, depth: int = _DEEPEST) -> None:
    """Have the Hugging Face streams in `source` begin their next pass at their first sample.

    Once it has loaded a state, such a stream starts there in every pass, until `set_epoch` gives it another epoch.
    """
    stream = getattr(sys.modules.get("datasets"), "IterableDataset", None)  # a project may have its own `datasets`
    if not isinstance(stream, type) or not has_state(stream):
        return
    if isinstance(source, stream):
        source.load_state_dict({})  # type: ignore[attr-defined]
    elif depth:
        parts = source if isinstance(source, list | tuple) else getattr(source, "__dict__", {}).values()
        for part in parts:
            if has_state(part) or (isinstance(part, list | tuple) and part and has_state(part[0])):
                forget_loaded_state(part, depth - 1)
