"""Writing a safetensors file a few tensors at a time. The library's own writer needs all of them at once."""

import json
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor

from harness.compat.views import as_bytes
from harness.errors import PipelineError
from harness.training.tensors import in_batches

SUFFIX = ".safetensors"
BATCHES = 32
"""Each read opens a checkpoint's index again, so tensors are read in about this many batches and not one by one."""

_SMALLEST_BATCH = 2**22
_OTHER_FORMATS = (".pt", ".pth", ".bin", ".pkl", ".npz", ".h5", ".onnx", ".gguf")
_LENGTH = struct.Struct("<Q")

Read = Callable[[Sequence[str]], Mapping[str, Tensor]]
"""Returns the tensors of these keys."""


def write_state(state: Mapping[str, Any], out: Path) -> Path:
    """Write the tensors of a state dict. Tied weights are written under each of their keys."""
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    return write(tensors, lambda _: tensors, out)


def write(layout: Mapping[str, Tensor], read: Read, out: Path) -> Path:
    """Write what `safetensors.torch.save_file` would. `layout` gives the shapes and dtypes, and needs no values."""
    refuse_other_format(out)
    path = out if out.suffix == SUFFIX else out / f"model{SUFFIX}"
    header = _header(layout)
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    with creating(path) as file:
        file.write(_LENGTH.pack(len(text)) + text)
        for keys in in_batches({key: layout[key].nbytes for key in header}, BATCHES, _SMALLEST_BATCH):
            _append(file, keys, read(keys))
    return path


def refuse_other_format(out: Path) -> None:
    """Refuse a name such as `model.pt`, which asks for a file and would become a folder."""
    if out.suffix.lower() in _OTHER_FORMATS and not out.is_dir():
        raise PipelineError(f"export writes no {out.suffix} files; name a .safetensors or .ckpt file, or a folder")


@contextmanager
def creating(path: Path) -> Iterator[BinaryIO]:
    """Open a file that gets its name only once it is whole, so that a failed export can simply be run again."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise PipelineError(f"cannot write {path} ({error}); free some space, or name another place") from None


def give_usual_mode(folder: Path) -> None:
    """Give the safetensors files in `folder` the permissions that any new file gets.

    The safetensors library writes through a temporary file, which leaves them readable by their owner alone.
    """
    for path in list(folder.rglob(f"*{SUFFIX}")):
        # A new file shows what the umask and the folder's default ACL give.
        probe = path.with_name(f"{path.name}.partial")
        probe.touch()
        shutil.copymode(probe, path)
        probe.unlink()


def _append(file: BinaryIO, keys: Sequence[str], tensors: Mapping[str, Tensor]) -> None:
    for key in keys:
        file.write(as_bytes(tensors[key].cpu()).numpy().data)


def _header(layout: Mapping[str, Tensor]) -> dict[str, Any]:
    """Where each tensor lies. They go by dtype, the widest first, so that each is aligned, and then by key."""
    names = _dtype_names({each.dtype for each in layout.values()})
    order = list(names)
    header, offset = {}, 0
    for key in sorted(layout, key=lambda key: (order.index(layout[key].dtype), key)):
        tensor, end = layout[key], offset + layout[key].nbytes
        header[key] = {"dtype": names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [offset, end]}
        offset = end
    return header


def _dtype_names(dtypes: Iterable[torch.dtype]) -> dict[torch.dtype, str]:
    """The format's names for `dtypes`, in its order. A tiny file shows both, for all that the library supports."""
    samples = {str(dtype): torch.empty(1, dtype=dtype) for dtype in dtypes}
    try:
        content = safetensors.torch.save(samples)
    except (KeyError, ValueError, safetensors.SafetensorError) as error:
        raise PipelineError(f"safetensors cannot hold a dtype of the model ({error}); export to a .ckpt") from None
    (length,) = _LENGTH.unpack_from(content)
    header = json.loads(content[_LENGTH.size : _LENGTH.size + length])
    ordered = sorted(samples, key=lambda key: header[key]["data_offsets"])
    return {samples[key].dtype: header[key]["dtype"] for key in ordered}
