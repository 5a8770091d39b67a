"""Whether buckets, cuts, shots and captions fit the model. `checks` asks this before any weights load."""

import logging
from collections.abc import Iterable

import harness
from harness_plugins.gather_buffer import GatherBuffer
from harness_plugins.video.data import VideoData, VideoItem
from harness_plugins.video.data.names import first_few, printable
from harness_plugins.video.distill.module import VideoDistillation
from harness_plugins.video.module import VideoDiffusion
from harness_plugins.video.recipes.base import Recipe
from harness_plugins.video.wan.geometry import Geometry
from harness_plugins.video.wan.sources import Sources
from harness_plugins.video.wan.text import TOKENS, clean

logger = logging.getLogger(__name__)


def check_buckets(stage: harness.Stage, module: Recipe, geometry: Geometry, sp: int, data: VideoData, key: str) -> None:
    """Refuse buckets and cuts that the model cannot take. `key` is that of `data` in the pipeline."""
    steps = [geometry.stride * patch for patch in geometry.patch]
    for height, width in data.sizes[1:]:
        if height % steps[0] or width % steps[1]:
            message = f"a bucket of {height} x {width} does not divide into patches; set this to {max(steps)}"
            raise harness.PipelineError(message, key=f"{key}.buckets.multiple")
    if stage.action == "predict":
        return
    for length in data.lengths[:-1]:
        if length == 1 and isinstance(module, VideoDiffusion) and module.block_frames * sp > 1:
            message = "a still fills no block; leave 1 out, and set `min_frames: 1` to pad stills to the shortest clip"
            raise harness.PipelineError(message, key=f"{key}.buckets.frames")
        module.check_length(geometry, length, sp, f"{key}.buckets.frames")
    if not isinstance(module, VideoDiffusion):
        return
    block = module.block_frames * geometry.time_stride
    if data.align_cuts and data.align_cuts % block:
        message = f"a block of {module.block_frames} latent frames has {block} video frames; set this to {block}"
        raise harness.PipelineError(message, key=f"{key}.align_cuts")
    if stage.action == "fit" and sp > 1 and len(data.lengths) > 1:
        for name, plugin in stage.plugins.items():
            if _keys_by_position(plugin):
                raise harness.PipelineError(
                    f"each of the sp={sp} ranks keeps the errors of its own blocks, but those differ between clips of "
                    f"different lengths; turn this off, or leave out `{key}.buckets.frames`",
                    key=f"plugins.{name}.by_position",
                )


def _keys_by_position(plugin: object) -> bool:
    if isinstance(plugin, harness.Target) and isinstance(plugin.cls, type) and issubclass(plugin.cls, GatherBuffer):
        plugin = plugin.build()
    return isinstance(plugin, GatherBuffer) and plugin.settings.by_position


def warn_of_lost_shots(prompts: Iterable[VideoItem], module: Recipe, *, in_training: bool = False) -> None:
    """Name the shots that begin after the rollout's end or, block by block, lie in the middle of no block."""
    geometry, frames, key = module.geometry, module.rollout.frames, "model.rollout.frames"
    if in_training and isinstance(module, VideoDistillation):
        frames, key = module.longest_rollout, "model.longest_rollout"
    seen = range(frames)
    if isinstance(module, VideoDiffusion):
        size, stride = module.block_frames, geometry.time_stride
        blocks = -(-geometry.latent_frames(frames) // size)
        seen = range(size // 2 * stride, blocks * size * stride, size * stride)
    lost = []
    for prompt in prompts:
        name, captions, shots = prompt["name"], prompt["captions"], prompt["shot"]
        shown = {*shots[seen.start : seen.stop : seen.step].tolist(), int(shots[min(seen[-1], len(shots) - 1)])}
        lost += [f"shot {number + 1} of {name}" for number in range(len(captions)) if number not in shown]
    if lost:
        remedy = f"Raise `{key}`, or change the shots' lengths: each needs a block or more"
        logger.warning("Rollouts of %d frames leave out %s. %s", frames, printable(first_few(lost)), remedy)


def warn_of_cut_captions(sources: Sources, captions: Iterable[tuple[str, str]]) -> None:
    """Warn of captions that are too long for Wan. `captions` are pairs of a sample's name and a caption."""
    # A token takes a byte or more, so most folders need no tokenizer. Cleaning can lengthen a caption a little.
    long = [(name, caption) for name, caption in captions if len(caption.encode()) > TOKENS // 2]
    if not long or sources.pretrained is None:
        return
    # One caption at a time, since a batch would start threads in a process that is about to fork.
    tokenizer = sources.load_tokenizer().backend_tokenizer
    tokenizer.no_truncation()
    tokenizer.no_padding()
    lengths = ((name, len(tokenizer.encode(clean(caption)))) for name, caption in long)
    if cut := [f"{name} ({length:,} tokens)" for name, length in lengths if length > TOKENS]:
        message = "Wan reads only the first %d tokens of a caption; shorten those of %s"
        logger.warning(message, TOKENS, printable(first_few(cut)))
