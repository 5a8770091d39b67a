"""`model.longlive`: the generator's weights in a LongLive `model.pt`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers.models.transformers.transformer_wan import WanTransformer3DModel

from harness_plugins.video.wan.start_from import Origin, StartFrom
from harness_plugins.video.wan.variant import HIGH
from harness_plugins.video.wan.weight_files import AVERAGED, PLAIN, RAW


class LongLiveFile(StartFrom):
    """The file that `model.longlive` names. Unlike an entry of `start_from`, it prefers the averaged weights."""

    key = "model.longlive"

    @property
    def entries(self) -> tuple[str, ...]:
        return AVERAGED, RAW, PLAIN


def load_longlive(path: Path, config: Mapping[str, Any]) -> WanTransformer3DModel:
    """The transformer of `config` with the file's `generator_ema` or, if it has none, its `generator`.

    Its RoPE tables stay on the meta device: `CausalWanTransformer` has no use for them.
    """
    with torch.device("meta"):
        model: WanTransformer3DModel = WanTransformer3DModel.from_config(dict(config))
    shapes = {name: each.shape for name, each in model.named_parameters()}
    weights = Origin.open([LongLiveFile(path)], HIGH, [HIGH], shapes, None).weights(dict)
    model.load_state_dict({name: each.float() for name, each in weights.items()}, assign=True)
    return model
