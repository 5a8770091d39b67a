"""A store in a checkpoint.

Each rank writes its part of its store as two files. `rank-N.blocks` holds slots as they are in memory, one after the
other. `rank-N.safetensors` says what they are: a column for each field of a record, and a header.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from harness import PipelineError
from harness_plugins.gather_buffer.blocks import Blocks
from harness_plugins.gather_buffer.cells import LABELS, RECORD, Records, by_age
from harness_plugins.gather_buffer.contents import Contents
from harness_plugins.gather_buffer.settings import Storage
from harness_plugins.gather_buffer.slab import slab_type
from harness_plugins.gather_buffer.snapshot import Snapshot

_FORMAT = 1
_LABEL_FIELDS = list(LABELS.names or ())
_SAVED = np.dtype([*LABELS.descr, ("cell", "i8"), ("rank", "i8"), ("row", "i8")])
"""A block in the checkpoint: the cell that it now belongs to, the rank that saved it, and its row in that file."""
_START_OVER = "or start over with `--fresh`"


@dataclass(frozen=True)
class Header:
    """What a rank's saved blocks are, and the layout that saved them. A resume checks it before it reads any block."""

    format: int
    names: list[str]
    shape: list[int]
    dtype: str
    timesteps: float
    storage: Storage
    world: int
    arrangement: str
    """A digest of which ranks hold which positions together."""
    step: int
    non_finite: int


@dataclass(frozen=True)
class Selection:
    """What a store is going to load."""

    header: Header
    records: Records


def save(contents: Contents, folder: Path, *, rank: int, world: int, arrangement: str, step: int) -> Snapshot:
    """Write the index of this rank's part, and return its blocks to be written. A collective over the sharers."""
    contents.commit()
    blocks = contents.blocks
    held = np.concatenate([contents.cells.slots(buffer) for buffer in range(len(blocks.names))])
    slots = held[contents.rank :: contents.size]
    folder.mkdir(parents=True, exist_ok=True)
    header = Header(
        format=_FORMAT,
        names=list(blocks.names),
        shape=list(blocks.shape),
        dtype=str(blocks.dtype).removeprefix("torch."),
        timesteps=blocks.timesteps,
        storage=contents.settings.storage,
        world=world,
        arrangement=arrangement,
        step=step,
        non_finite=contents.non_finite,
    )
    columns = {name: contents.records[name][slots] for name in _LABEL_FIELDS}
    save_file(columns, folder / f"rank-{rank}.safetensors", metadata={"header": json.dumps(asdict(header))})
    return Snapshot(contents.slab, slots, folder / f"rank-{rank}.blocks")


def select(contents: Contents, folder: Path, *, sharers: Sequence[int], arrangement: str) -> Selection:
    """The store's own records if the arrangement is as it was, else those of all ranks; of each cell, the newest."""
    header = _read_header(folder, 0)
    _check(header, contents.blocks)
    if header.arrangement == arrangement:
        own = np.concatenate([_read_records(contents, folder, rank) for rank in sharers])
        return Selection(_read_header(folder, sharers[0]), _newest(own, contents.cells.capacity))
    records = np.zeros(0, _SAVED)
    for rank in range(header.world):
        merged = np.concatenate([records, _read_records(contents, folder, rank)])
        records = _newest(_distinct(merged), contents.cells.capacity)
    return Selection(header, records)


def load(contents: Contents, folder: Path, selection: Selection) -> None:
    """Fill an empty store. A collective over its sharers, each of which reads a part."""
    header, blocks = selection.header, contents.blocks
    saved = Blocks(names=blocks.names, shape=blocks.shape, dtype=getattr(torch, header.dtype))
    as_saved = (saved.dtype, header.storage) == (blocks.dtype, contents.settings.storage)
    decoder = slab_type(header.storage)(saved, 1, None)
    own = selection.records[contents.rank :: contents.size]
    records = np.zeros(len(own), RECORD)
    records[[*_LABEL_FIELDS, "cell"]] = own[[*_LABEL_FIELDS, "cell"]]
    records["slot"] = contents.take(len(own))
    for rank in np.unique(own["rank"]).tolist():
        path, there = folder / f"rank-{rank}.blocks", own["rank"] == rank
        with _reading(path), path.open("rb") as file:
            for row, slot in sorted(zip(own["row"][there].tolist(), records["slot"][there].tolist(), strict=True)):
                file.seek(row * decoder.slot_bytes)
                targets = contents.slab.raw(slot) if as_saved else decoder.raw(0)
                if sum(map(file.readinto, targets)) < decoder.slot_bytes:
                    raise EOFError("it is cut short")
                if not as_saved:
                    # What a narrower dtype cannot hold becomes its largest value, not an infinity.
                    contents.slab.write([slot], decoder.read([0]).to(blocks.dtype).nan_to_num_())
    contents.queue(records)
    contents.non_finite = header.non_finite
    contents.commit()


def _read_header(folder: Path, rank: int) -> Header:
    with _index(folder, rank) as file:
        header = json.loads(file.metadata()["header"])
    if header["format"] != _FORMAT:
        raise PipelineError(f"{folder} was written by a newer version of harness; upgrade, {_START_OVER}")
    return Header(**header)


def _read_records(contents: Contents, folder: Path, rank: int) -> Records:
    """What `rank` saved of the positions that `contents` holds."""
    with _index(folder, rank) as file:
        columns = {name: file.get_tensor(name) for name in _LABEL_FIELDS}
    records = np.zeros(len(columns["step"]), _SAVED)
    for name, column in columns.items():
        records[name] = column
    records["cell"] = contents.cells.numbers(columns["buffer"], columns["position"], columns["timestep"])
    records["rank"], records["row"] = rank, np.arange(len(records))
    return records[np.isin(records["position"], list(contents.held))] if contents.settings.by_position else records


def _distinct(records: Records) -> Records:
    """Warm-up leaves copies of one entry in many stores. Equal labels within one store are entries of their own."""
    records = records[by_age(records)]
    repeated = np.zeros(len(records), bool)
    repeated[1:] = records[_LABEL_FIELDS][1:] == records[_LABEL_FIELDS][:-1]
    first_holder = records["rank"][~repeated][np.cumsum(~repeated) - 1]
    return records[np.flatnonzero(records["rank"] == first_holder)]


def _newest(records: Records, capacity: int) -> Records:
    records = records[by_age(records)]
    records = records[np.argsort(records["cell"], kind="stable")]
    ends = np.searchsorted(records["cell"], records["cell"], side="right")
    return records[ends - np.arange(len(records)) <= capacity]


@contextmanager
def _index(folder: Path, rank: int) -> Iterator[Any]:
    path = folder / f"rank-{rank}.safetensors"
    with _reading(path), safe_open(path, "np") as file:
        yield file


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, SafetensorError) as error:
        remedy = f"remove its checkpoint to use the one before, {_START_OVER}"
        raise PipelineError(f"{path} cannot be read ({error}); {remedy}") from error


def _check(header: Header, blocks: Blocks) -> None:
    saved = {"names": tuple(header.names), "shape": tuple(header.shape), "timesteps": header.timesteps}
    for field, value in saved.items():
        if value != getattr(blocks, field):
            raise PipelineError(
                f"the checkpoint's gather buffer has the {field} {value}, but this run's has {getattr(blocks, field)}; "
                f"undo that change, {_START_OVER}",
                key="plugins.gather_buffer",
            )
