"""What `harness plan` says about a video stage."""

import math
from collections.abc import Mapping

import harness
from harness_plugins.gather_buffer import GatherBuffer
from harness_plugins.shard_padding import ShardPadding
from harness_plugins.video.checks import builds, check_sizes, videos_section
from harness_plugins.video.data import VideoData
from harness_plugins.video.distill import checks as distillation
from harness_plugins.video.distill.module import VideoDistillation
from harness_plugins.video.finetune import VideoFinetune
from harness_plugins.video.recipes.base import Recipe
from harness_plugins.video.recipes.recycling import error_blocks
from harness_plugins.video.wan.geometry import Geometry
from harness_plugins.video.wan.variant import HIGH, LOW, Variant


def plan(stage: harness.Stage, layout: harness.Layout, plugins: Mapping[str, object]) -> list[str]:
    if not builds(stage.model, Recipe):
        return []
    module: Recipe = stage.model.build()
    try:
        geometry, variant = module.sources.geometry(download=False), module.sources.variant(download=False)
    except LookupError as name:
        return [f"there is no folder or downloaded model {name} here, so sizes are checked when the run starts"]
    sp, (videos, _) = len(layout["sp"][0]), videos_section(stage)
    module.check_model(variant, geometry)
    check_sizes(stage, module, geometry, sp)
    if isinstance(module, VideoDistillation):
        return distillation.describe(module, geometry) if stage.action == "fit" else []
    lines = _experts(stage, module, variant)
    if stage.action != "fit" or not builds(videos, VideoData):
        return lines
    data: VideoData = videos.build()
    blocks, block_frames = module.error_layout(geometry.latent_frames(data.frames))
    shape = geometry.block_shape(block_frames, data.height, data.width)
    lines.append(_clip(module, geometry, shape, blocks, sp))
    buffer = next((plugin for plugin in plugins.values() if isinstance(plugin, GatherBuffer)), None)
    if buffer is None:
        return [*lines, "errors are not recycled, since the gather_buffer plugin is off"]
    splits_batches = any(isinstance(plugin, ShardPadding) and plugin.split for plugin in plugins.values())
    replicas = 1 if splits_batches else len(layout["dp"][0])
    samples = data.batch_size * replicas * stage.trainer.get("accumulate_grad_batches", 1)
    return lines + buffer.plan(
        stage, layout, plugins, error_blocks(shape, blocks, samples, stage.trainer.get("precision"))
    )


def _clip(module: Recipe, geometry: Geometry, shape: tuple[int, ...], blocks: int, sp: int) -> str:
    tokens = blocks * math.prod(shape[1:]) // math.prod(geometry.patch)
    latents, heads = f"{' x '.join(map(str, shape))} latents", f"{geometry.heads // sp} of {geometry.heads} heads"
    if isinstance(module, VideoFinetune):
        return (
            f"a clip is {latents}, and {tokens:,} tokens; "
            f"a rank takes {math.ceil(tokens / sp):,} of the tokens, and attends with {heads}"
        )
    return (
        f"a clip is {blocks} blocks of {latents}, and {2 * tokens:,} tokens with its context; "
        f"a rank takes {blocks // sp} of the blocks, and attends with {heads}"
    )


def _experts(stage: harness.Stage, module: Recipe, variant: Variant) -> list[str]:
    if variant.boundary is None or not isinstance(module, VideoFinetune):
        return []
    lines = [f"the expert `{HIGH}` works at noise levels from {variant.boundary:g} up, and `{LOW}` below"]
    if stage.action == "fit":
        timesteps = module.timesteps(variant)
        total = sum(map(len, timesteps.values()))
        lines += [f"{len(own) / total:.0%} of the steps train `{part}`" for part, own in timesteps.items()]
    named = {each.submodule for each in stage.weights_from}
    if "" not in named and len(left := {HIGH, LOW} - named) == 1:
        lines.append(f"`weights_from` has nothing for `{left.pop()}`")
    return lines
