"""The paths that modules had in the first release. Pipelines, run folders and programs still name classes by them."""

import sys
from importlib import import_module

MOVED = {
    "attention": "wan.attention",
    "autoencoder": "demo.autoencoder",
    "cache_encoder": "cache.encoder",
    "cache_files": "cache.files",
    "chance": "recipes.chance",
    "clips": "wan.clips",
    "codec": "wan.codec",
    "encoders": "wan.encoders",
    "film": "rollout.film",
    "flow": "wan.flow",
    "geometry": "wan.geometry",
    "hub": "wan.hub",
    "longlive": "wan.longlive",
    "objective": "recipes.objective",
    "optimizer": "recipes.optimizer",
    "orbits": "demo.orbits",
    "prompts": "rollout.prompts",
    "recycling": "recipes.recycling",
    "rotary": "wan.rotary",
    "sampler": "rollout.sampler",
    "sheet": "rollout.sheet",
    "sources": "wan.sources",
    "study": "demo.study",
    "text": "wan.text",
    "transformer": "wan.transformer",
}


def keep_old_paths(package: str) -> None:
    for old, new in MOVED.items():
        module = import_module(f"{package}.{new}")
        sys.modules[f"{package}.{old}"] = module
        setattr(sys.modules[package], old, module)
