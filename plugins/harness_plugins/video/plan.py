"""What `harness plan` says about a video stage."""

from collections.abc import Mapping

import harness
from harness_plugins.gather_buffer import GatherBuffer
from harness_plugins.shard_padding import ShardPadding
from harness_plugins.video.checks import builds, check_sizes, videos_section
from harness_plugins.video.data import VideoData
from harness_plugins.video.module import VideoDiffusion
from harness_plugins.video.recipes.recycling import error_blocks


def plan(stage: harness.Stage, layout: harness.Layout, plugins: Mapping[str, object]) -> list[str]:
    if not builds(stage.model, VideoDiffusion):
        return []
    module: VideoDiffusion = stage.model.build()
    try:
        geometry = module.sources.geometry(download=False)
    except LookupError as name:
        return [f"there is no folder or downloaded model {name} here, so sizes are checked when the run starts"]
    sp, (videos, _) = len(layout["sp"][0]), videos_section(stage)
    check_sizes(stage, module, geometry, sp)
    if stage.action != "fit" or not builds(videos, VideoData):
        return []
    data: VideoData = videos.build()
    shape = geometry.block_shape(module.block_frames, data.height, data.width)
    blocks = geometry.latent_frames(data.frames) // module.block_frames
    tokens = 2 * blocks * shape[1] * shape[2] * shape[3] // (geometry.patch[0] * geometry.patch[1])
    lines = [
        f"a clip is {blocks} blocks of {' x '.join(map(str, shape))} latents, and {tokens:,} tokens with its context; "
        f"a rank takes {blocks // sp} of the blocks, and attends with {geometry.heads // sp} of {geometry.heads} heads"
    ]
    buffer = next((plugin for plugin in plugins.values() if isinstance(plugin, GatherBuffer)), None)
    if buffer is None:
        return [*lines, "errors are not recycled, since the gather_buffer plugin is off"]
    splits_batches = any(isinstance(plugin, ShardPadding) and plugin.split for plugin in plugins.values())
    replicas = 1 if splits_batches else len(layout["dp"][0])
    samples = data.batch_size * replicas * stage.trainer.get("accumulate_grad_batches", 1)
    return lines + buffer.plan(
        stage, layout, plugins, error_blocks(shape, blocks, samples, stage.trainer.get("precision"))
    )
