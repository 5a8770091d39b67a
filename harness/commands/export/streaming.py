"""From a checkpoint straight to a safetensors file, without building the model or holding its weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.commands.export import tensor_file
from harness.compat.dcp import SafeReader
from harness.training.checkpoints import folder, reading
from harness.training.checkpoints.weights import Reader
from harness.training.tensors import plain_keys


def stream(reader: Reader, path: Path, pick: str, out: Path) -> Path | None:
    """Write the weights and return the file, or `None` if some are frozen and need the model to be built."""
    if pick == "best":  # That is a `.ckpt`, whose tensors are mapped and not read.
        return tensor_file.write_state(reader.read(path, pick).tensors, out)
    state = reading.read_state(path, reader.allow_pickle, needed=("state_dict", "harness"))
    frozen = _frozen_layout(reader, path, pick, list(state["harness"]["frozen"]))
    if frozen is None:
        return None
    layout = _stored_layout(state, path, pick) | frozen
    return tensor_file.write(layout, lambda keys: reader.read(path, pick, only=set(keys)).tensors, out)


def _stored_layout(state: dict[str, Any], path: Path, pick: str) -> dict[str, Tensor]:
    """The shapes and dtypes of the weights that the checkpoint holds, from its index."""
    index: Any = SafeReader(path / folder.TENSORS).read_metadata().state_dict_metadata
    picked = {} if pick == "last" else plain_keys(state["callbacks"][pick]["weights"])
    layout = {}
    for key, value in {**state["state_dict"], **picked}.items():
        if folder.is_placeholder(value):
            stored = index[value[folder.PLACEHOLDER]]
            layout[key] = torch.empty(stored.size, dtype=stored.properties.dtype, device="meta")
        elif isinstance(value, Tensor):
            layout[key] = value
    return layout


def _frozen_layout(reader: Reader, path: Path, pick: str, keys: Sequence[str]) -> dict[str, Tensor] | None:
    """The shapes and dtypes of the frozen weights that the checkpoint left out, or `None` if some cannot be found.

    Only reading them shows whether the stage's sources still have them.
    """
    layout: dict[str, Tensor] = {}
    for first in range(min(tensor_file.BATCHES, len(keys))):
        loaded = reader.read(path, pick, only=set(keys[first :: tensor_file.BATCHES]))
        if loaded.left_out:
            return None
        layout |= {key: torch.empty_like(each, device="meta") for key, each in loaded.tensors.items()}
        del loaded  # or it would be held while the next batch is read
    return layout
