"""Opening a file of weights, whoever wrote it: safetensors, or a checkpoint of LongLive's or Self Forcing's."""

import json
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from harness_plugins.video.wan import mapped, names

RAW, AVERAGED, PLAIN, ADAPTER = "generator", "generator_ema", "model", "generator_lora"
"""The entries in which LongLive and Self Forcing keep weights."""


class Unusable(Exception):
    """Why a file gives no weights, and the remedy, as the rest of a sentence that begins with its name."""


@dataclass(frozen=True)
class Contents:
    """What is taken from a file. The tensors are mapped, so only what is used of them is ever read."""

    tensors: dict[str, Tensor]
    """By their names in the file, without prefixes."""
    entry: str | None = None
    """Where a checkpoint had them."""
    passed_over: Sequence[str] = ()
    """The checkpoint's other entries of weights."""
    lora_config: Mapping[str, Any] = field(default_factory=dict)
    """peft's settings, where diffusers or peft stored them with an adapter."""


def read(path: Path, entries: Sequence[str]) -> Contents:
    """The weights in a file, or in a model's folder. Of a checkpoint, they are the first of `entries` that it has."""
    if not path.exists():
        raise Unusable("does not exist; name a file or a folder of weights")
    try:
        if path.is_dir() or path.suffix.lower() in (".safetensors", ".sft"):
            contents = _read_safetensors(_files_in(path) if path.is_dir() else [path])
        else:
            contents = _pick(torch.load(path, map_location="cpu", weights_only=True, mmap=True), entries)
    except (OSError, RuntimeError, ValueError, pickle.UnpicklingError, SafetensorError) as error:
        reason = str(error).partition("\n")[0]
        raise Unusable(f"holds what torch and safetensors cannot read as weights ({reason}); fetch it again") from error
    if contents.entry is None and PLAIN not in entries:
        raise Unusable("holds one set of weights; leave out `ema`")
    return contents


def _files_in(folder: Path) -> list[Path]:
    if files := mapped.files_in(folder):
        return files
    if (folder / "run.json").is_file() or (folder / "stage.json").is_file():
        raise Unusable("is the folder of a run or a stage; name it in `weights_from`, or export it and name the export")
    found = sorted(file for file in folder.glob("*.safetensors") if not file.name.startswith("."))
    if len(found) != 1:
        raise Unusable(f"holds {len(found)} safetensors files and no index of them; name one file")
    return found


def _read_safetensors(files: Sequence[Path]) -> Contents:
    tensors = {names.bare(name): tensor for file in files for name, tensor in load_file(file).items()}
    with safe_open(files[0], "pt") as file:
        in_header = json.loads((file.metadata() or {}).get("lora_adapter_metadata", "{}"))
    config = {name.removeprefix("transformer."): value for name, value in in_header.items()}
    beside = files[0].with_name("adapter_config.json")
    if files[0].stem == "adapter_model" and beside.is_file():
        config = json.loads(beside.read_bytes())
    return Contents(tensors, lora_config=config)


def _pick(saved: object, entries: Sequence[str]) -> Contents:
    if _is_state_dict(saved):
        return Contents(_without_prefixes(saved))
    checkpoint = saved if isinstance(saved, Mapping) else {}
    held = [entry for entry in (RAW, AVERAGED, PLAIN, ADAPTER) if _is_state_dict(checkpoint.get(entry))]
    if not held:
        raise Unusable(
            f"holds neither `{RAW}` nor `{AVERAGED}`, nor a plain state dict; name a checkpoint of LongLive or Self "
            "Forcing. For a run or a .ckpt of harness, use `weights_from`"
        )
    for entry in entries:
        if entry in held:
            return Contents(_without_prefixes(checkpoint[entry]), entry, [each for each in held if each != entry])
    raise Unusable(f"has no `{entries[0]}`, only `{'` and `'.join(held)}`; change `ema`, or leave it out")


def _is_state_dict(value: object) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(isinstance(each, Tensor) for each in value.values())


def _without_prefixes(state: Any) -> dict[str, Tensor]:
    return {names.bare(str(name)): tensor for name, tensor in state.items()}
