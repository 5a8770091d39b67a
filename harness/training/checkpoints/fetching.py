"""Reading some of a checkpoint's tensors whole, for all ranks at once. Each is read and checked by one rank."""

import io
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.compat.dcp import Piece, SafeReader, pieces
from harness.distributed.group import Group
from harness.training import empty, tensors
from harness.training.checkpoints import folder


class Damaged(Exception):
    """What is wrong with a file of the checkpoint."""


def fetch(checkpoint: Path, state: dict[str, Any], readers: Group, into: Mapping[str, Tensor]) -> dict[str, Any]:
    """`state` with tensors in place of its placeholders. All of `readers` call this together. Raises `Damaged`.

    A value whose key is in `into` is written there as it arrives, so that only a few are whole at a time.
    """
    metadata = SafeReader(checkpoint / folder.TENSORS).read_metadata()
    stored: Any = metadata.state_dict_metadata
    wanted: dict[tensors.KeyPath, str] = {}
    tensors.replace(state, lambda path, each: wanted.update({path: each[folder.PLACEHOLDER]}), folder.is_placeholder)
    pieces_of: dict[str, list[Piece]] = {}
    for piece in pieces(metadata):
        pieces_of.setdefault(piece.key, []).append(piece)

    # Every tensor has a shape of its own, which the guard would confirm through the store each time.
    unchecked = Group(readers.ranks, readers.to_global(readers.rank or 0), readers.process_group)
    intact: set[str] = set()
    fetched: dict[tensors.KeyPath, Any] = {}
    # In each round, every rank reads one tensor, and those of a round are of about one size.
    paths = sorted(wanted, key=lambda path: -stored[wanted[path]].size.numel())
    for first in range(0, len(paths), readers.size):
        keys = {path: wanted[path] for path in paths[first : first + readers.size]}
        own = list(keys.values())[readers.rank or 0 :][:1]
        mine = {key: _assemble(checkpoint, stored[key], pieces_of.get(key, ()), intact) for key in own}
        for reader, (path, key) in enumerate(keys.items()):
            whole = mine.pop(key) if reader == readers.rank else _allocate(stored[key])
            unchecked.broadcast(whole, group_src=reader)
            fetched[path] = empty.fill_by_name(into, path[0], whole) if len(path) == 1 else whole
    filled: dict[str, Any] = tensors.replace(state, lambda path, _: fetched[path], folder.is_placeholder)
    return filled


def _allocate(stored: Any) -> Tensor:
    return torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")


def _assemble(checkpoint: Path, stored: Any, parts: Iterable[Piece], intact: set[str]) -> Tensor:
    whole = _allocate(stored)
    for piece in parts:
        part = _read(checkpoint, piece, intact)
        whole[tuple(slice(start, start + size) for start, size in zip(piece.offsets, part.shape, strict=True))] = part
    return whole


def _read(checkpoint: Path, piece: Piece, intact: set[str]) -> Tensor:
    """Read one piece and check it. `intact` holds the files that have been found to match the manifest.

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
