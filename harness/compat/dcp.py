"""The index of a distributed checkpoint. It is a pickle, so only the classes that torch puts there may load."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from harness.errors import PipelineError

_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "TensorStorageMetadata", "TensorProperties", "ChunkStorageMetadata", "MetadataIndex"),
        *("StorageMeta", "_MEM_FORMAT_ENCODING"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise PipelineError(f"the checkpoint's index asks for {module}.{name}, so harness did not write it")
        return super().find_class(module, name)


class SafeReader(dcp.FileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        with (Path(self.path) / ".metadata").open("rb") as file:
            metadata: Metadata = _MetadataUnpickler(file).load()
        if not all(isinstance(each, TensorStorageMetadata) for each in metadata.state_dict_metadata.values()):
            raise PipelineError(f"{self.path} holds more than tensors, so harness did not write it")
        return metadata


class Piece(NamedTuple):
    """A part of a tensor as one rank saved it: the output of `torch.save`, somewhere in that rank's file."""

    key: str
    offsets: tuple[int, ...]
    """Where in the whole tensor the part begins."""
    file: str
    start: int
    length: int


def pieces(metadata: Metadata) -> Iterator[Piece]:
    for index, place in metadata.storage_data.items():
        yield Piece(index.fqn, tuple(index.offset or ()), place.relative_path, place.offset, place.length)
