"""The generator's weights in a LongLive `model.pt`, which has the original Wan names."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from diffusers.models.transformers.transformer_wan import WanTransformer3DModel

import harness

KEY = "model.longlive"


def load_longlive(path: Path, config: Mapping[str, Any]) -> WanTransformer3DModel:
    """The transformer of `config` with the file's `generator_ema` or, if it has none, its `generator`.

    Its RoPE tables stay on the meta device: `CausalWanTransformer` has no use for them.
    """
    try:
        saved = torch.load(path.expanduser(), map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, pickle.UnpicklingError) as error:
        reason = str(error).splitlines()[0]
        raise harness.PipelineError(f"cannot read {path} ({reason}); name LongLive's model.pt", key=KEY) from error
    entries = saved if isinstance(saved, dict) else {}
    generator = entries.get("generator_ema") or entries.get("generator")
    if not generator:
        message = f"{path} holds neither `generator` nor `generator_ema`; name LongLive's model.pt"
        raise harness.PipelineError(message, key=KEY)
    weights = convert_wan_transformer_to_diffusers(
        {_without_wrappers(name): weight.float() for name, weight in generator.items()}
    )
    with torch.device("meta"):
        model: WanTransformer3DModel = WanTransformer3DModel.from_config(dict(config))
    wanted = {name: weight.shape for name, weight in model.state_dict().items()}
    found = {name: weight.shape for name, weight in weights.items()}
    odd = sorted(name for name in wanted.keys() | found.keys() if wanted.get(name) != found.get(name))
    if odd:
        raise harness.PipelineError(
            f"{len(odd)} weights are missing from {path}, left over or of another shape, first {odd[0]}; "
            "set `model.pretrained` to the Wan model that it was trained from",
            key=KEY,
        )
    model.load_state_dict(weights, assign=True)
    return model


def _without_wrappers(name: str) -> str:
    wrappers = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
    return ".".join(part for part in name.split(".") if part not in wrappers).removeprefix("model.")
