"""Reading checkpoints without running what is pickled in them."""

import io
import pathlib
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.tensor import DTensor

from harness.compat.dcp import SafeReader
from harness.errors import PipelineError
from harness.training import tensors
from harness.training.checkpoints.folder import PLACEHOLDER, STATE, TENSORS, is_placeholder

_HARMLESS: tuple[Any, ...] = (
    *(range, slice, frozenset, pathlib.PosixPath, pathlib.PurePosixPath, np.ndarray, np.dtype),
    np.zeros(0).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *(type(np.dtype(code)) for code in "?bBhHiIlLefdFDU"),
)


class _Inert:
    """Stands in for an object that is not needed, so that its class is neither imported nor called."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def load_file(
    file: Path | io.BytesIO, allow_pickle: bool, *, needed: tuple[str, ...] | None = None, mmap: bool = False
) -> Any:
    """`torch.load`, for plain data and NumPy arrays. With `needed`, objects under other top-level keys are skipped.

    Use `mmap` only for tensors that are copied and dropped: NFS cannot delete a file for as long as it is mapped.
    """
    if allow_pickle:
        return torch.load(file, map_location="cpu", weights_only=False)
    foreign: list[str] = []
    try:
        with torch.serialization.safe_globals(list(_HARMLESS)):
            foreign = torch.serialization.get_unsafe_globals_in_checkpoint(file)
            if isinstance(file, io.BytesIO):
                file.seek(0)
            stand_ins = [(type("Inert", (_Inert,), {}), name) for name in foreign] if needed else []
            with torch.serialization.safe_globals(list(stand_ins)):
                content = torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
        if needed and foreign and isinstance(content, dict):
            kept = {key: value for key, value in content.items() if key in needed} or content
            tensors.replace(kept, _refuse, lambda value: isinstance(value, _Inert))
    except pickle.UnpicklingError:
        raise PipelineError(
            f"{file if isinstance(file, Path) else 'the checkpoint'} holds pickled objects "
            f"({', '.join(foreign) or 'of a kind that torch cannot check'}), and loading those can run code; "
            "set `checkpoint.allow_pickle: true` if you trust it"
        ) from None
    except (RuntimeError, ValueError) as error:
        raise PipelineError(f"{file} is not a checkpoint that torch can open ({error}); check the path") from None
    return content


def _refuse(*_: Any) -> None:
    raise pickle.UnpicklingError


def read_state(checkpoint: Path, allow_pickle: bool, *, needed: tuple[str, ...] | None = None) -> dict[str, Any]:
    """Lightning's checkpoint, with placeholders for its large tensors."""
    state: dict[str, Any] = load_file(checkpoint / STATE, allow_pickle, needed=needed)
    # The first release stored the names that `torch.compile` gives.
    state["state_dict"] = tensors.plain_keys(state["state_dict"])
    for key in ("frozen", "thawed_or_frozen"):
        state["harness"][key] = tensors.plain_keys(state["harness"][key])
    return state


def fill(
    checkpoint: Path, state: dict[str, Any], named: Mapping[str, Tensor], into: Mapping[str, Tensor] | None = None
) -> dict[str, Any]:
    """`state` with its tensors loaded: sharded like their owners in `named`, else whole. Does not communicate.

    Weights whose names are in `into` are read straight into those tensors.
    """
    reader = SafeReader(checkpoint / TENSORS)
    stored: Mapping[str, Any] = reader.read_metadata().state_dict_metadata
    template: dict[str, Tensor] = {}

    def allocate(path: tensors.KeyPath, placeholder: dict[str, str]) -> Tensor:
        key, like = placeholder[PLACEHOLDER], named.get(tensors.plain_key(placeholder["like"] or ""))
        shape, dtype = stored[key].size, stored[key].properties.dtype
        target = into.get(path[-1]) if into and path[:-1] == ("state_dict",) else None
        if target is not None and (target.shape, target.dtype) == (shape, dtype):
            template[key] = target.detach()
        elif isinstance(like, DTensor) and like.shape == shape:
            template[key] = torch.empty_like(like, dtype=dtype)
        else:
            template[key] = torch.empty(shape, dtype=dtype)
        return template[key]

    filled: dict[str, Any] = tensors.replace(state, allocate, is_placeholder)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(template, storage_reader=reader, no_dist=True)
    except CheckpointException as error:  # not an Exception
        raise OSError(f"{checkpoint} cannot be read: {next(iter(error.failures.values()))[0]}") from error
    return filled
