"""What `VideoDistillation` refuses to train with, and what `harness plan` says about the rest."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import harness
from harness_plugins.video.rollout.sampler import Rollout
from harness_plugins.video.wan.geometry import Geometry
from harness_plugins.video.wan.text import Texts

if TYPE_CHECKING:
    from harness_plugins.video.distill.module import VideoDistillation


def check_sampler(rollout: Rollout) -> None:
    if rollout.scheduler != "renoise":
        message = "the student trains on the re-noising sampler; leave this out, or set it in a `predict` stage alone"
        raise harness.PipelineError(message, key="model.rollout.scheduler")
    if rollout.guidance != 1:
        message = "the student learns to do without guidance; leave this out, and set `model.teacher.guidance`"
        raise harness.PipelineError(message, key="model.rollout.guidance")


def check_lengths(module: "VideoDistillation", geometry: Geometry, sp: int) -> None:
    scored, longest, size = module.scored_frames, module.longest_rollout, module.block_frames
    geometry.check_clip(scored, size, sp, "model.scored_frames")
    geometry.check_clip(longest, size, 1, "model.longest_rollout")
    if longest < scored:
        message = f"the teacher scores {scored} frames of each rollout; raise this, or lower `model.scored_frames`"
        raise harness.PipelineError(message, key="model.longest_rollout")
    if longest > scored and geometry.latent_frames(scored) == size:
        message = "in long tuning the first scored block is only context, and there is no other; score two or more"
        raise harness.PipelineError(message, key="model.scored_frames")
    if module.rollout.given >= scored:
        message = f"this leaves none of the {scored} scored frames to make; lower it, or raise `model.scored_frames`"
        raise harness.PipelineError(message, key="model.rollout.given")


def check_teacher(module: "VideoDistillation", stage: harness.Stage) -> None:
    """`weights_from` fills just the submodules that it names, and a teacher that it misses would teach nonsense."""
    loaded = {each.submodule: each for each in stage.weights_from}
    if module.shares_weights:
        if "teacher" in loaded:
            message = "with LoRA the teacher shares the student's weights; leave this out, or give the teacher a "
            message += "network of its own with `model.teacher.start_from: []`"
            raise harness.PipelineError(message, key="weights_from.teacher")
    elif "transformer" in loaded and loaded.keys().isdisjoint(("", "teacher")):
        own_files = module.teaching.start_from
        if own_files is None or (not own_files and module.sources.transformer is not None):
            message = "this gives the student its weights, but not the teacher; add `teacher:` with its source"
            raise harness.PipelineError(message, key="weights_from")


def check_embedded(embedded: Texts, texts: Iterable[str]) -> None:
    """A stage on the latent cache has no text encoder to make up for what the cache lacks."""
    for text in texts:
        if not embedded.has(text):
            message = f"the latent cache has no embedding of {text!r}; list it here, in the stage that encodes too"
            raise harness.PipelineError(message, key="data.prompts")


def describe(module: "VideoDistillation", geometry: Geometry) -> list[str]:
    scored, longest = (geometry.latent_frames(each) for each in (module.scored_frames, module.longest_rollout))
    scored, longest = scored // module.block_frames, longest // module.block_frames
    blocks = (
        f"{scored} to {longest} blocks, of which the last {scored}" if longest > scored else f"{scored} blocks, which"
    )
    roles = "the student, the teacher and the critic are three transformers"
    if module.shares_weights:
        roles = "the student and the critic are adapters on one transformer, which without them is the teacher"
    elif module.lora is not None:
        roles = "the student is one transformer with adapters, and the critic is adapters on the teacher"
    return [
        f"a step is {module.critic_updates} updates of the critic and 1 of the student, each on a rollout of its own",
        f"a rollout has {blocks} a {module.teaching.attention} teacher scores",
        roles,
    ]
