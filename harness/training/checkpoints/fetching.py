"""Reading some of a checkpoint's tensors whole, for all ranks at once. Each is read and checked by one rank."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.compat.dcp import Piece, SafeReader, pieces
from harness.distributed.group import Group
from harness.training import tensors
from harness.training.checkpoints import folder


class Damaged(Exception):
    """What is wrong with a file of the checkpoint."""


def fetch(checkpoint: Path, state: dict[str, Any], readers: Group) -> dict[str, Any]:
    """`state` with tensors in place of its placeholders. All of `readers` call this together. Raises `Damaged`."""
    metadata = SafeReader(checkpoint / folder.TENSORS).read_metadata()
    stored: Any = metadata.state_dict_metadata
    whole: dict[str, Tensor] = {}

    def allocate(_: tensors.KeyPath, placeholder: dict[str, str]) -> Tensor:
        key = placeholder[folder.PLACEHOLDER]
        whole[key] = torch.empty(stored[key].size, dtype=stored[key].properties.dtype, device="cpu")
        return whole[key]

    filled: dict[str, Any] = tensors.replace(state, allocate, folder.is_placeholder)
    reader_of = tensors.balance(whole, readers.size)
    intact: set[str] = set()
    for piece in pieces(metadata):
        if piece.key in whole and reader_of[piece.key] == readers.rank:
            part = _read(checkpoint, piece, intact)
            region = tuple(slice(start, start + size) for start, size in zip(piece.offsets, part.shape, strict=True))
            whole[piece.key][region] = part
    # Every tensor has a shape of its own, which the guard would confirm through the store each time.
    unchecked = Group(readers.ranks, readers.to_global(readers.rank or 0), readers.process_group)
    for key, tensor in whole.items():
        unchecked.broadcast(tensor, group_src=reader_of[key])
    return filled


def _read(checkpoint: Path, piece: Piece, intact: set[str]) -> Tensor:
    """`intact` holds the files that have been found to match the manifest.

    The manifest's checksum is of a whole file, most of which is optimizer state. But each piece is a zip archive with
    checksums of its own, so the file needs reading only if those fail, or were turned off in torch.
    """
    name = f"{folder.TENSORS}/{piece.file}"
    try:
        with (checkpoint / name).open("rb") as file:
            file.seek(piece.start)
            content = io.BytesIO(file.read(piece.length))
    except FileNotFoundError:
        raise Damaged(f"{name} is missing") from None
    if name not in intact and not _passes_own_checksums(content):
        if problem := folder.damage(checkpoint, only=[name]):
            raise Damaged(problem)
        intact.add(name)
    content.seek(0)
    part: Tensor = torch.load(content, map_location="cpu", weights_only=True)
    return part


def _passes_own_checksums(content: io.BytesIO) -> bool:
    try:
        return zipfile.ZipFile(content).testzip() is None
    except (zipfile.BadZipFile, EOFError, RuntimeError, ValueError):
        return False
