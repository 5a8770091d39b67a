"""What can be refused about a recipe's files of weights before any rank starts."""

import hashlib
from pathlib import Path

import harness
from harness_plugins.video.checks import builds
from harness_plugins.video.distill.module import VideoDistillation
from harness_plugins.video.finetune import VideoFinetune
from harness_plugins.video.recipes.base import Recipe
from harness_plugins.video.wan.adapters import check_targets
from harness_plugins.video.wan.longlive import LongLiveFile


def check_weights(stage: harness.Stage) -> str | None:
    """Refuse files of weights and LoRA targets that do not fit the model.

    Returns a fingerprint of `start_from`, so that a stage which samples from a replaced file runs again.
    """
    if not builds(stage.model, Recipe):
        return None
    module: Recipe = stage.model.build()
    if module.lora is not None:  # Otherwise a typing error would show only after the latent cache is filled.
        shapes = module.sources.shapes(module.trained[0])
        check_targets(module.lora.targets, [name.rpartition(".")[0] for name in shapes if len(shapes[name]) == 2])
    for part in module.variant.transformers:
        module.origin(part, module.lora if part in module.trained else None)
    if isinstance(module, VideoDistillation) and stage.action != "predict":
        module.teacher_origin()
    if isinstance(module, VideoFinetune) and module.uses_pretrained_scheduler:
        module.sources.load_scheduler()  # Otherwise the first preview would be the first to ask for its file.
    for each in stage.weights_from:
        if each.submodule in module.variant.transformers and each.submodule not in module.trained:
            message = "this expert is not trained here, so no checkpoint would keep its weights; export them, and name "
            raise harness.PipelineError(message + "that in `model.start_from`", key=f"weights_from.{each.submodule}")
    # Runs of the first release have no fingerprint of `longlive`, and a checkpoint checks its own frozen weights.
    paths = [Path(each.path).expanduser() for each in module.start_from if not isinstance(each, LongLiveFile)]
    if not paths or stage.action == "fit":
        return None
    files = [file for path in paths for file in (sorted(path.rglob("*.safetensors")) if path.is_dir() else [path])]
    facts = [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files)]
    return hashlib.sha256(repr(facts).encode()).hexdigest()
