"""A trained model in the formats of stock diffusers, of Wan's own code and of ComfyUI."""

import copy
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from diffusers.loaders.lora_pipeline import WanLoraLoaderMixin
from diffusers.models.transformers.transformer_wan import WanTransformer3DModel
from safetensors.torch import save_file
from torch import Tensor

import harness
from harness_plugins.video.recipes.base import Recipe
from harness_plugins.video.wan import names
from harness_plugins.video.wan.start_from import BASE, ORIGINAL_FOLDERS, base_checksum
from harness_plugins.video.wan.transformer import WanNetwork
from harness_plugins.video.wan.variant import HIGH, Variant
from harness_plugins.video.wan.weight_files import AVERAGED

RECIPE = "recipe.json"
"""The `model` section of a pipeline that samples from the export, less the export's own path."""

_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".onnx", ".gguf")
Dtype = Literal["float32", "bfloat16"]
Naming = Literal["diffusers", "wan"]


def export(
    module: Recipe, folder: Path, merge_lora: bool, dtype: Dtype = "float32", naming: Naming = "diffusers"
) -> None:
    """Write each trained transformer or its adapter, a VAE that the run brought along, and what made them."""
    if folder.suffix.lower() in _FILE_SUFFIXES and not folder.is_dir():
        message = f"a video model is exported as a folder, with its configs; name one without `{folder.suffix}`"
        raise harness.PipelineError(message)
    writer = _Writer(module.variant, getattr(torch, dtype), naming)
    as_adapter = module.lora is not None and not merge_lora
    for part in module.trained:
        place = folder
        if len(module.variant.transformers) > 1:
            place = folder / (ORIGINAL_FOLDERS[part] if naming == "wan" else part)
        place.mkdir(parents=True, exist_ok=True)
        (writer.adapter if as_adapter else writer.whole)(getattr(module, part), place)
    if module.sources.vae is not None:
        module.vae.save_pretrained(folder / "vae")
    _write_json(folder / RECIPE, _recipe(module, as_adapter))


def model_section(folder: Path) -> dict[str, Any] | None:
    """The `model` section of a pipeline that samples from the export in `folder`, or `None` if that is none."""
    if not (folder / RECIPE).is_file():
        return None
    try:
        section: dict[str, Any] = json.loads((folder / RECIPE).read_bytes())
        return section | {"start_from": [*section["start_from"], str(folder.absolute())]}
    except (ValueError, KeyError, TypeError) as error:
        raise harness.PipelineError(f"{folder / RECIPE} is damaged ({error}); export the run again") from None


@dataclass(frozen=True)
class _Writer:
    variant: Variant
    dtype: torch.dtype
    naming: Naming

    def whole(self, transformer: WanNetwork, folder: Path) -> None:
        adapted = hasattr(transformer, "peft_config")
        changes = adapted or self.dtype != transformer.dtype
        stock: Any = copy.deepcopy(transformer) if changes else copy.copy(transformer)
        stock.__class__ = WanTransformer3DModel
        if adapted:
            stock.fuse_lora()
            stock.unload_lora()
        torch.nn.Module.to(stock, self.dtype)  # diffusers' own `to` warns that some layers would be better in float32.
        if self.naming == "diffusers":
            stock.save_pretrained(folder)
            return
        weights = {names.original(name): each for name, each in stock.state_dict().items()}
        _write_tensors(folder / "diffusion_pytorch_model.safetensors", weights)
        kind = {"text": "t2v", "channels": "i2v", "frames": "ti2v"}[self.variant.conditioning]
        _write_json(folder / "config.json", names.original_config(stock.config, kind))

    def adapter(self, transformer: WanNetwork, folder: Path) -> None:
        from peft import get_peft_model_state_dict

        config = transformer.peft_config["default"]
        factors = {name: each.to(self.dtype) for name, each in get_peft_model_state_dict(transformer).items()}
        if self.naming == "diffusers":
            # Without the metadata, diffusers would take alpha to equal the rank.
            WanLoraLoaderMixin.save_lora_weights(folder, factors, transformer_lora_adapter_metadata=config.to_dict())
        else:
            _write_tensors(folder / "lora.safetensors", _for_comfyui(factors, config.lora_alpha))
        base = {name.replace(".base_layer.", "."): each for name, each in transformer.state_dict().items()}
        (folder / BASE).write_text(base_checksum(base), encoding="utf-8")


def _for_comfyui(factors: Mapping[str, Tensor], alpha: float) -> dict[str, Tensor]:
    """ComfyUI reads no metadata, so each layer has its alpha as a tensor."""
    tensors = {}
    for layer in (name.removesuffix(".lora_A.weight") for name in factors if name.endswith(".lora_A.weight")):
        prefix = f"diffusion_model.{names.original(layer)}"
        tensors[f"{prefix}.lora_down.weight"] = factors[f"{layer}.lora_A.weight"]
        tensors[f"{prefix}.lora_up.weight"] = factors[f"{layer}.lora_B.weight"]
        tensors[f"{prefix}.alpha"] = torch.tensor(alpha, dtype=torch.float32)
    return tensors


def _recipe(module: Recipe, as_adapter: bool) -> dict[str, Any]:
    sources, cls = module.sources, type(module)
    home = "harness_plugins.video" if cls.__module__.startswith("harness_plugins.video.") else cls.__module__
    pretrained = sources.pretrained
    if pretrained is not None and Path(pretrained).expanduser().is_dir():
        pretrained = str(Path(pretrained).expanduser().absolute())
    return {
        "_target_": f"{home}.{cls.__qualname__}",
        "pretrained": pretrained,
        "transformer": sources.transformer,
        "vae": sources.vae,
        "start_from": _files_beneath(module, as_adapter),
        **module.sampling_settings(),
        "flow": asdict(module.flow),
        "rollout": asdict(module.rollout),
    }


def _files_beneath(module: Recipe, as_adapter: bool) -> list[dict[str, Any]]:
    """The files of `start_from` that the export does not contain: an adapter's base, and an untrained expert's."""
    files, parts = [], module.variant.transformers
    for part in parts:
        if part in module.trained and not as_adapter:
            continue
        for each in module.origin(part, module.lora if part in module.trained else None).base:
            source = replace(each.source, path=each.place.absolute(), ema=each.contents.entry == AVERAGED)
            if len(parts) > 1:
                source = replace(source, expert="high" if part == HIGH else "low")
            files.append(asdict(source))
    return files


def _write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    save_file({name: each.contiguous() for name, each in tensors.items()}, path, {"format": "pt"})


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False, default=str) + "\n", encoding="utf-8")
