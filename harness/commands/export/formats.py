"""The formats of other libraries: a Lightning checkpoint, and whatever a submodule's `save_pretrained` writes."""

import logging
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from harness.commands.export import tensor_file
from harness.compat import hyperparameters
from harness.errors import PipelineError
from harness.training.empty import on_meta
from harness.training.tensors import COMPILED, plain_keys

CKPT = ".ckpt"

_OF_THE_TRAINER = ("loops", "callbacks", "lr_schedulers")
_PREPROCESSORS = ("tokenizer", "processor", "image_processor", "feature_extractor")

log = logging.getLogger(__name__)


def write_ckpt(weights: Mapping[str, Any], rest: Mapping[str, Any], model: LightningModule | None, out: Path) -> Path:
    """Write a Lightning checkpoint. `rest` has its other entries, such as those of `on_save_checkpoint`.

    Our checkpoints hold no hyperparameters, so those come from `model`, which has just been built.
    """
    content = {key: value for key, value in rest.items() if key not in _OF_THE_TRAINER} | {"state_dict": dict(weights)}
    if model is None:
        log.warning("A script's run keeps no hyperparameters; pass the module's arguments to `load_from_checkpoint`.")
    else:
        content |= hyperparameters.checkpoint_entries(model)
    try:
        with tensor_file.creating(out) as file:
            torch.save(content, file)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise PipelineError(
            f"a hyperparameter cannot be pickled ({error}); leave it out with `save_hyperparameters(ignore=...)`"
        ) from None
    return out


def warn_if_on_meta(model: LightningModule) -> None:
    if on_meta(model):
        log.warning(
            "`load_from_checkpoint` cannot fill a module that builds itself on `meta`. Have it build on the CPU there, "
            "by an argument of its constructor, say."
        )


def find_submodule(model: nn.Module, name: str) -> nn.Module:
    """The submodule by the name that it has in stored keys. The model loses the wrappers of `torch.compile`."""
    _unwrap(model)
    try:
        return model.get_submodule(name)
    except AttributeError:
        savable = [path for path, each in model.named_modules() if path and hasattr(each, "save_pretrained")]
        choices = dict.fromkeys([*(child for child, _ in model.named_children()), *savable])
        raise PipelineError(f"the model has no submodule {name!r}; use one of {', '.join(choices)}") from None


def write_submodule(model: nn.Module, submodule: nn.Module, out: Path) -> Path:
    """Write `submodule` with its `save_pretrained`, as transformers, peft and diffusers have it, if it can."""
    save = getattr(submodule, "save_pretrained", None)
    if save is None or out.suffix == tensor_file.SUFFIX:
        return tensor_file.write_state(plain_keys(submodule.state_dict()), out)
    tensor_file.refuse_other_format(out)
    save(str(out))
    for name in _PREPROCESSORS:
        preprocessor: Any = getattr(model, name, None)
        if hasattr(preprocessor, "save_pretrained") and not isinstance(preprocessor, nn.Module):
            preprocessor.save_pretrained(str(out))
    return out


def _unwrap(module: nn.Module) -> None:
    for name, child in list(module.named_children()):
        inner = dict(child.named_children()).get(COMPILED, child)
        module.register_module(name, inner)
        _unwrap(inner)
