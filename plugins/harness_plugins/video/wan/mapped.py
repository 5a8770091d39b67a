"""Networks that are built without their weights, which the core then fills from the files, each rank its own part."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

Values = dict[tuple[nn.Module, str], Tensor]
"""By the layer and the name in it, since adding adapters moves a layer, and splitting it replaces its parameters."""


def values_for(network: nn.Module, folder: Path) -> Values:
    """The weights in a model's folder, mapped and not yet read. Raises `OSError` unless they are all there."""
    stored: dict[str, Tensor] = {}
    for file in files_in(folder):
        try:
            stored |= safetensors.torch.load_file(file)
        except SafetensorError as error:
            raise OSError(f"{file.name} is damaged ({error})") from error
    return by_layer(network, stored)


def by_layer(network: nn.Module, stored: Mapping[str, Tensor]) -> Values:
    """The values for `network` in a state dict. Raises `OSError` unless they are all there."""
    named = dict(network.named_parameters(remove_duplicate=False))
    found = {named[name]: value for name, value in stored.items() if name in named}  # tied ones are stored once
    if missing := [name for name, each in named.items() if each not in found]:
        raise OSError(f"its weights lack {missing[0]}")
    return {
        (layer, name): found[each]
        for layer in network.modules()
        for name, each in layer.named_parameters(recurse=False)
    }


def has_safetensors(folder: Path) -> bool:
    return bool(files_in(folder))


def files_in(folder: Path) -> list[Path]:
    for stem in ("diffusion_pytorch_model", "model"):
        index, single = folder / f"{stem}.safetensors.index.json", folder / f"{stem}.safetensors"
        if index.is_file():
            return [folder / name for name in dict.fromkeys(json.loads(index.read_bytes())["weight_map"].values())]
        if single.is_file():
            return [single]
    return []


def by_name(module: nn.Module, values: Values) -> dict[str, Tensor]:
    """`values` under the names that their parameters have in `module` now."""
    found = {layer.get_parameter(name): value for (layer, name), value in values.items()}
    return {name: found[each] for name, each in module.named_parameters() if each.is_meta and each in found}


@contextmanager
def seeming_real(network: nn.Module) -> Iterator[None]:
    """Make the linear layers on `meta` seem to be on the CPU for a while.

    peft moves an adapter to its layer's device, and on `meta` it would lose the values that it was drawn with.
    """
    weights = {each: each.weight for each in network.modules() if isinstance(each, nn.Linear) and each.weight.is_meta}
    for layer, weight in weights.items():
        layer.weight = nn.Parameter(torch.zeros((), dtype=weight.dtype, device="cpu").expand(weight.shape))
    yield
    for layer, weight in weights.items():
        layer.weight = weight.requires_grad_(layer.weight.requires_grad)
