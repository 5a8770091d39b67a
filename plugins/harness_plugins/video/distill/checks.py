"""What `VideoDistillation` refuses to train with, and what `harness plan` says about the rest."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

import harness
from harness_plugins.video.export import model_section
from harness_plugins.video.rollout.sampler import Rollout
from harness_plugins.video.wan.geometry import Geometry

if TYPE_CHECKING:
    from harness_plugins.video.distill.module import VideoDistillation

logger = logging.getLogger(__name__)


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


def warn_of_unfit_teacher(module: "VideoDistillation", stage: harness.Stage) -> None:
    """These are no errors, since the weights themselves do not say how they were trained."""
    filled_by = {"", "transformer" if module.shares_weights else "teacher"}
    if any(each.submodule in filled_by for each in stage.weights_from):
        return
    if module.teachers_files:
        _warn_of_another_recipe(Path(module.teachers_files[-1].path).expanduser(), module.teaching.attention)
    elif module.sources.transformer is not None:
        logger.warning("The teacher's weights are random. Give it some, by `model.start_from` or `weights_from`.")
    elif module.teaching.attention == "causal":
        logger.warning(
            "The teacher has the pretrained weights and attends block by block, which stock Wan models have not "
            "learnt. For one of those, set `model.teacher.attention: bidirectional`."
        )


def _warn_of_another_recipe(path: Path, attention: str) -> None:
    """An export names the recipe that trained it."""
    recipe = (model_section(path) or {}).get("_target_", "").removeprefix("harness_plugins.video.")
    trained_with = {"VideoDiffusion": "causal", "VideoFinetune": "bidirectional"}.get(recipe, attention)
    if recipe == "VideoDistillation":
        logger.warning(
            "The teacher has the weights of %s, which is itself distilled, and so cannot score videos. "
            "List the files of the model that taught it in `model.teacher.start_from`.",
            path,
        )
    elif trained_with != attention:
        logger.warning(
            "The teacher's attention is %s, but %s comes from %s. Set `model.teacher.attention: %s`.",
            *(attention, path, recipe, trained_with),
        )


def check_trainer(stage: harness.Stage) -> None:
    """Lightning refuses these under manual optimization too, but only on the ranks, and knows of no remedy."""
    if (stage.trainer.get("accumulate_grad_batches") or 1) > 1:
        message = (
            "each update of a step needs the whole batch; leave this out, raise `data.batch_size` by that factor, "
            "and set `model.micro_batch_size` to what fits a device"
        )
        raise harness.PipelineError(message, key="trainer.accumulate_grad_batches")
    if stage.trainer.get("gradient_clip_val"):
        message = "distillation clips each update by itself; set this to null, and use `model.max_grad_norm`"
        raise harness.PipelineError(message, key="trainer.gradient_clip_val")


def check_given(given: int, shortest: int, key: str) -> None:
    """A clip that lacks some of the given frames would start its rollout from padding, or from fewer."""
    if given > shortest:
        message = f"a clip may have only {shortest} frames; lower this, or raise `{key}`"
        raise harness.PipelineError(message, key="model.rollout.given")


def check_cached_prefix(rollout: Rollout, data_prefix: str) -> None:
    """A stage on the latent cache has no text encoder, and the cache holds captions with the data's prefix alone."""
    if rollout.cut_prefix not in ("", data_prefix):
        message = "the latent cache holds no captions with this prefix; set `data.videos.cut_prefix` to the same, in "
        message += "the stage that encodes too"
        raise harness.PipelineError(message, key="model.rollout.cut_prefix")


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
    updates = "1 update" if module.critic_updates == 1 else f"{module.critic_updates} updates"
    return [
        f"a step is {updates} of the critic and 1 of the student, each on a rollout of its own",
        f"a rollout has {blocks} a {module.teaching.attention} teacher scores",
        roles,
    ]
