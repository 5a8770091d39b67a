"""Weights in safetensors: one file, or several and their index, as transformers and diffusers save large models."""

from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from harness.errors import PipelineError
from harness.training.files import read_json

_INDEX = ".safetensors.index.json"
_KEY = "weights_from"


def is_safetensors(path: Path) -> bool:
    return path.name.endswith((".safetensors", _INDEX))


def in_folder(folder: Path) -> Path | None:
    """The index or the only file of a model's folder."""
    found = sorted(folder.glob(f"*{_INDEX}")) or sorted(folder.glob("*.safetensors"))
    if len(found) > 1:
        raise PipelineError(f"{folder} holds {found[0].name} and {found[1].name}; name one file, or an index", _KEY)
    return found[0] if found else None


def files(path: Path) -> list[Path]:
    """The files that `path` stands for: those that it lists if it is an index, or else itself."""
    if not path.name.endswith(_INDEX):
        return [path]
    names = (read_json(path) or {}).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise PipelineError(f"{path} is no index of safetensors files, with a `weight_map`; fetch it again", _KEY)
    listed = [path.parent / str(name) for name in dict.fromkeys(names.values())]
    if missing := [file.name for file in listed if not file.is_file()]:
        raise PipelineError(f"{path} lists {missing[0]}, which is not beside it; fetch all of its files", _KEY)
    return listed


def load(path: Path) -> dict[str, Tensor]:
    """The tensors of a file or an index. They are mapped, so only what is used of them is read."""
    weights: dict[str, Tensor] = {}
    for file in files(path):
        try:
            weights |= safetensors.torch.load_file(file)
        except SafetensorError as error:
            raise PipelineError(f"{file} is not a whole safetensors file ({error}); fetch it again", _KEY) from None
    return weights
