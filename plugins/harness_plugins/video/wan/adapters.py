"""LoRA: its settings, and an adapter from a file in the form of diffusers, peft, ComfyUI or kohya's trainers."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

import harness
from harness_plugins.video.wan import names
from harness_plugins.video.wan.weight_files import Contents, Unusable

_NAME = re.compile(r"(.+)\.(?:lora_(A|B|down|up)(?:\.default)?\.weight|(alpha|diff|diff_b))")
_ROLES = {"A": "down", "B": "up"}
_CHANGES = {"diff": "weight", "diff_b": "bias"}
"""Adapters that were extracted from a distilled model also hold plain differences, of norms and biases."""


@dataclass(frozen=True)
class LoRA:
    """The settings under `model.lora`: which layers get adapters, and how large those are."""

    rank: PositiveInt = 32
    alpha: PositiveInt = 32
    targets: tuple[str, ...] = ("to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2")
    """The ends of the names of the layers to adapt."""
    base_dtype: Literal["float32", "bfloat16"] = "float32"
    """The type in which the blocks' frozen linear layers are held. Autocast rounds them to bfloat16 in any case."""

    def adapts(self, layer: str) -> bool:
        return any(f".{layer}".endswith(f".{end}") for end in self.targets)


def check_targets(targets: Sequence[str], layers: Sequence[str]) -> None:
    """Refuse a target that is none of the linear `layers`, which peft would pass over."""
    if unknown := [end for end in targets if not any(f".{name}".endswith(f".{end}") for name in layers)]:
        known = ", ".join(name.removeprefix("blocks.0.") for name in layers if name.startswith("blocks.0."))
        message = f"no linear layer's name ends in {unknown[0]!r}; a block has {known}"
        raise harness.PipelineError(message, key="model.lora.targets")


class Factors(NamedTuple):
    """One layer's adapter, which adds `scale * up @ down` to its weight."""

    down: Tensor
    up: Tensor
    scale: float


@dataclass(frozen=True)
class Adapter:
    """The LoRA in a file, under diffusers' names. It is either merged into the weights, or trained on."""

    layers: dict[str, Factors]
    differences: dict[str, Tensor]
    """What it adds to other parameters, by their names."""

    @staticmethod
    def is_in(contents: Contents) -> bool:
        return any("lora_" in name for name in contents.tensors)

    @classmethod
    def of(cls, contents: Contents, shapes: Mapping[str, torch.Size], alpha: float | None) -> "Adapter":
        """The adapter in `contents`, each of whose tensors must fit a parameter of `shapes`.

        Leaving one out would silently give another model.
        """
        known = names.spellings(name.rpartition(".")[0] for name in shapes)
        found: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in contents.tensors.items():
            parts = _NAME.fullmatch(name)
            if parts is None:
                raise Unusable(f"holds {name}, which is no part of a plain LoRA; merge it with the tool that made it")
            if parts[1] not in known:
                raise _misfit(parts[1])
            role = parts[2] or parts[3]
            found[known[parts[1]]][_ROLES.get(role, role)] = tensor
        layers, differences = dict[str, Factors](), dict[str, Tensor]()
        for layer, own in found.items():
            differences |= {f"{layer}.{kind}": own[role] for role, kind in _CHANGES.items() if role in own}
            if own.keys() <= _CHANGES.keys():
                continue
            if not {"down", "up"} <= own.keys():
                raise Unusable(f"lacks one of the two factors of {layer}; fetch it again")
            down, up = own["down"], own["up"]
            if (*up.shape[:1], *down.shape[1:]) != shapes[f"{layer}.weight"] or up.shape[1:] != down.shape[:1]:
                raise _misfit(layer)
            stated = own.get("alpha") if alpha is None else alpha
            layers[layer] = Factors(down, up, _scale(layer, len(down), stated, contents.lora_config))
        for name, difference in differences.items():
            if difference.shape != shapes.get(name):
                raise _misfit(name)
        return cls(layers, differences)

    def describe(self) -> str:
        ranks = " and ".join(map(str, sorted({len(each.down) for each in self.layers.values()})))
        scales = " and ".join(f"{scale:g}" for scale in sorted({each.scale for each in self.layers.values()}))
        return f"a LoRA of rank {ranks} and scale {scales} on {len(self.layers)} layers"

    def merged_into(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        merged = dict(weights)
        for layer, (down, up, scale) in self.layers.items():
            name = f"{layer}.weight"
            merged[name] = torch.addmm(merged[name].float(), up.float(), down.float(), alpha=scale)
        return merged | {name: merged[name].float() + each.float() for name, each in self.differences.items()}

    def check_continued_by(self, lora: LoRA) -> None:
        merge = "or give it `merge: true` to train a new adapter on top of it"
        if self.differences:
            name = next(iter(self.differences))
            raise Unusable(f"also changes {name}, which an adapter cannot; give it `merge: true`")
        if (rank := max(len(each.down) for each in self.layers.values())) > lora.rank:
            raise Unusable(f"has rank {rank}; raise `model.lora.rank` to that, {merge}")
        if outside := [layer for layer in self.layers if not lora.adapts(layer)]:
            ends = ", ".join(dict.fromkeys(re.sub(r"^blocks\.\d+\.", "", layer) for layer in outside))
            raise Unusable(f"also adapts {ends}; add these to `model.lora.targets`, {merge}")

    @torch.no_grad()
    def copy_to(self, network: nn.Module) -> None:
        """Make the new adapters of `network` compute what this one does. Spare ranks keep their start, which adds 0."""
        for name, (down, up, scale) in self.layers.items():
            layer: Any = network.get_submodule(name)
            layer.lora_A["default"].weight[: len(down)] = down
            layer.lora_B["default"].weight[:, : len(down)] = up.float() * (scale / layer.scaling["default"])


def _scale(layer: str, rank: int, alpha: Tensor | float | None, config: Mapping[str, Any]) -> float:
    """The factor on a layer's adapter. Without an alpha in the file it is 1, as diffusers and ComfyUI assume."""
    if alpha is None:
        patterns = config.get("alpha_pattern") or {}
        own = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        alpha = next(own, config.get("lora_alpha", rank))
    return float(alpha) / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _misfit(name: str) -> Unusable:
    return Unusable(
        f"adapts {name}, which this model lacks or has in another shape; "
        "set `model.pretrained` to the Wan model that it was trained on"
    )
