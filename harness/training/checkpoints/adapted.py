"""Weights without adapters, for a model that has peft's. peft moves each layer that it adapts to `base_layer`."""

from collections.abc import Collection
from typing import Any

_BASE = ".base_layer."


def with_plain_keys(keys: Collection[str]) -> set[str]:
    """`keys`, and what they would be without adapters."""
    return {*keys, *(key.replace(_BASE, ".") for key in keys)}


def renamed(weights: dict[str, Any], like: Collection[str]) -> dict[str, Any]:
    """`weights`, with those of layers that the keys `like` have adapted under their keys there."""
    moved = {key.replace(_BASE, "."): key for key in like if _BASE in key and key not in weights}
    if moved.keys().isdisjoint(weights):
        return weights
    return {moved.get(key, key): value for key, value in weights.items()}


def new_adapters(own: Collection[str], theirs: Collection[str]) -> set[str]:
    """The adapters among the keys `own`, if `theirs` has none of them. They keep their start, which changes nothing."""
    layers = {key.partition(_BASE)[0] for key in own if _BASE in key}
    adapters = {key for key in own if ".lora_" in key and key.rpartition(".lora_")[0] in layers}
    return adapters if adapters.isdisjoint(theirs) else set()
