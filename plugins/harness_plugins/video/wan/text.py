"""Captions to the embeddings that Wan attends to."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

TOKENS = 512
"""Wan was trained on this many, padded with zeros that it does attend to."""


@torch.no_grad()
def embed(tokenizer: Any, encoder: Any, captions: Iterable[str], device: torch.device) -> dict[str, Tensor]:
    """Each caption's embedding [its tokens, text_dim], from exactly one call of `encoder`, which may be sharded."""
    from diffusers.pipelines.wan.pipeline_wan import prompt_clean

    distinct = sorted(set(captions))
    cleaned = [prompt_clean(caption) for caption in distinct]
    # Padded to one length, so that the rounding does not depend on a caption's neighbours in the batch.
    tokens = tokenizer(cleaned, padding="max_length", max_length=TOKENS, truncation=True, return_tensors="pt")
    with torch.autocast(device.type, enabled=False):
        hidden = encoder(tokens.input_ids.to(device), tokens.attention_mask.to(device)).last_hidden_state
    lengths = tokens.attention_mask.sum(dim=1).tolist()
    return {caption: each[:length] for caption, each, length in zip(distinct, hidden, lengths, strict=True)}


class Texts:
    """Looks captions up in `embeddings`. A model without a text encoder has none, and gets one blank token."""

    def __init__(self, embeddings: Mapping[str, Tensor], text_dim: int, device: torch.device) -> None:
        self._embeddings = embeddings
        self._blank = torch.zeros(1, 1, text_dim, device=device)

    def __call__(self, captions: Sequence[str]) -> Tensor:
        """[len(captions), tokens, text_dim]"""
        if not self._embeddings:
            return self._blank.expand(len(captions), -1, -1)
        found = (self._embeddings[caption] for caption in captions)
        return torch.stack([torch.nn.functional.pad(each, (0, 0, 0, TOKENS - len(each))) for each in found])
