"""A clip of the latent cache as one safetensors file."""

import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from torch.utils.data import Dataset


@dataclass(frozen=True)
class CachedClips(Dataset[dict[str, Any]]):
    """The dataset from which `LatentCache` serves training and validation: one encoded clip for each file."""

    paths: Sequence[Path]
    later_windows: Sequence[Sequence[Path]] = ()
    """For each of `paths`, the files that may be drawn in its place."""

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        path = self.paths[index]
        if self.later_windows and self.later_windows[index]:
            # A run seeds the global generator for each sample and epoch, so this is the same on every layout.
            windows = [path, *self.later_windows[index]]
            path = windows[int(torch.randint(len(windows), ()))]
        try:
            with safe_open(path, "pt") as file:
                clip: dict[str, Any] = json.loads(file.metadata()["clip"])
                clip["embeddings"] = {text: file.get_tensor(f"text.{n}") for n, text in enumerate(clip.pop("texts"))}
                conditions = clip.pop("conditions", ())
                clip["conditions"] = {name: file.get_tensor(f"condition.{name}") for name in conditions}
                return clip | {name: file.get_tensor(name) for name in ("latents", "valid", "shot")}
        except SafetensorError as error:
            raise OSError(f"{path} is damaged ({error}); delete it, and fill the cache again") from None


def write_clip(
    clip: Mapping[str, Any],
    latents: Tensor,
    embeddings: Mapping[str, Tensor],
    conditions: Mapping[str, Tensor] | None = None,
) -> None:
    """Write a clip's file atomically. `conditions` are what an I2V model needs beside the latents."""
    conditions = conditions or {}
    texts = [text for text in embeddings if text in (*clip["captions"], *clip["prompts"])]
    tensors = {"latents": latents, "valid": clip["valid"], "shot": clip["shot"]}
    tensors |= {f"text.{number}": embeddings[text] for number, text in enumerate(texts)}
    tensors |= {f"condition.{name}": each for name, each in conditions.items()}
    described = json.dumps(
        {"name": clip["name"], "captions": clip["captions"], "texts": texts, "conditions": [*conditions]}
    )
    path = Path(clip["path"])
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    # safetensors' own `save_file` makes a file that only its owner can read, whatever the umask is.
    partial.write_bytes(save({name: each.cpu().contiguous() for name, each in tensors.items()}, {"clip": described}))
    partial.replace(path)


def stack_clips(clips: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A `VideoBatch` with `latents`, `embeddings` and `conditions` in place of `video`."""
    return {
        **{name: torch.stack([clip[name] for clip in clips]) for name in ("latents", "valid", "shot")},
        **{name: [clip[name] for clip in clips] for name in ("captions", "name")},
        "embeddings": {text: embedding for clip in clips for text, embedding in clip["embeddings"].items()},
        "conditions": {
            name: torch.stack([clip["conditions"][name] for clip in clips]) for name in clips[0]["conditions"]
        },
    }
