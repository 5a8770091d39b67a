"""Captions to the embeddings that Wan attends to."""

import html
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import ftfy
import torch
from torch import Tensor

logger = logging.getLogger(__name__)

TOKENS = 512
"""Wan was trained on this many, padded with zeros that it does attend to."""

_cut: set[str] = set()
"""The captions of whose length this process has warned."""


def clean(caption: str) -> str:
    """The caption as Wan's text encoder saw its like in training.

    diffusers has the same steps, but leaves out ftfy where that happens not to be installed.
    """
    return " ".join(html.unescape(html.unescape(ftfy.fix_text(caption))).split())


def depends_on_ftfy(caption: str) -> bool:
    """Whether the first release, which ran without ftfy, embedded another text for this caption."""
    is_plain = caption.isascii() and caption.isprintable() and "&" not in caption  # which spares most ftfy's time
    return not is_plain and clean(caption) != " ".join(html.unescape(html.unescape(caption)).split())


@torch.no_grad()
def embed(tokenizer: Any, encoder: Any, captions: Iterable[str], device: torch.device) -> dict[str, Tensor]:
    """Each caption's embedding [its tokens, text_dim], from exactly one call of `encoder`, which may be sharded."""
    distinct = sorted(set(captions))
    cleaned = [clean(caption) for caption in distinct]
    # Padded to one length, so that the rounding does not depend on a caption's neighbours in the batch.
    tokens = tokenizer(cleaned, padding="max_length", max_length=TOKENS, truncation=True, return_tensors="pt")
    with torch.autocast(device.type, enabled=False):
        hidden = encoder(tokens.input_ids.to(device), tokens.attention_mask.to(device)).last_hidden_state
    lengths = tokens.attention_mask.sum(dim=1).tolist()
    for caption, length in zip(cleaned, lengths, strict=True):
        if length == TOKENS:
            _warn_if_cut(tokenizer, caption)
    return {caption: each[:length] for caption, each, length in zip(distinct, hidden, lengths, strict=True)}


def _warn_if_cut(tokenizer: Any, caption: str) -> None:
    """Name the first three such captions. Those of folders and prompt files were all counted before the run began."""
    if len(_cut) >= 3 or caption in _cut:
        return
    length = len(tokenizer([caption], verbose=False).input_ids[0])
    if length > TOKENS:
        _cut.add(caption)
        logger.warning("A caption of %d tokens is cut to the %d that Wan reads: %r...", length, TOKENS, caption[:60])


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
