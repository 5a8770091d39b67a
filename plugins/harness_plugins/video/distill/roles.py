"""The teacher and the critic: which network and which adapter each is, and how it looks at a noised rollout."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import harness
from harness_plugins.video.distill.matching import Noised
from harness_plugins.video.wan import mapped
from harness_plugins.video.wan.adapters import LoRA
from harness_plugins.video.wan.attention import TeacherForcing, WholeClip
from harness_plugins.video.wan.flow import TIMESTEPS
from harness_plugins.video.wan.transformer import CausalWanTransformer, WanNetwork

STUDENT, CRITIC = "default", "critic"
"""The names of their adapters. The student's is the one that exports write."""


@dataclass(frozen=True)
class Role:
    """A score network for `Matching`. With LoRA several roles are one network, and differ in the adapter that is on."""

    network: CausalWanTransformer
    adapter: str | None
    causal: bool
    block_frames: int
    peers: harness.Group | None = None
    """Each holds an equal run of the blocks."""

    @contextmanager
    def acting(self) -> Iterator[None]:
        """A backward pass needs this too, since activation checkpointing runs the layers again."""
        _switch(self.network, self.adapter)
        try:
            yield
        finally:
            _switch(self.network, STUDENT)

    def __call__(self, sample: Noised, text: Tensor) -> Tensor:
        """The velocity of `sample.noisy`. A causal network sees the clean blocks before each, as in its training."""
        timesteps, size = sample.levels * TIMESTEPS, self.block_frames
        with self.acting():
            if not self.causal:
                velocity: Tensor = self.network(sample.noisy, timesteps, text, WholeClip(self.peers))
                return velocity
            frames = _by_turns(sample.clean, sample.noisy, size, dim=2)
            timesteps = _by_turns(torch.zeros_like(timesteps), timesteps, size, dim=1)
            velocity = self.network(frames, timesteps, text, TeacherForcing(size, self.peers))
        return torch.cat(velocity.split(size, dim=2)[1::2], dim=2)


def add_critic(network: WanNetwork, lora: LoRA) -> None:
    """Give `network` the critic's adapters, beside the student's if it has those."""
    with mapped.seeming_real(network), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")
        network.add_lora(lora.rank, lora.alpha, lora.targets, name=CRITIC)
    _switch(network, STUDENT)


def _switch(network: WanNetwork, adapter: str | None) -> None:
    layer: Any
    for layer in network.modules():
        if hasattr(layer, "lora_A"):
            layer.set_adapter([adapter] if adapter else [])
            # peft freezes the adapters that are off, but DDP, FSDP2 and checkpoints go by what is trainable.
            layer.lora_A.requires_grad_(True)
            layer.lora_B.requires_grad_(True)


def _by_turns(first: Tensor, second: Tensor, size: int, dim: int) -> Tensor:
    pairs = zip(first.split(size, dim), second.split(size, dim), strict=True)
    return torch.cat([block for pair in pairs for block in pair], dim)
