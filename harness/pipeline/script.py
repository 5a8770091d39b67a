"""The `pipeline` argument of `harness.Trainer`, and the stages that a script's calls amount to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.errors import PipelineError
from harness.pipeline.arguments.target import Target
from harness.pipeline.loader import load
from harness.pipeline.settings import settings_of
from harness.pipeline.stages import Action, Pipeline, Stage

SCRIPT_KEYS = ("name", "output_dir", "resolvers", "seed", "plugins", "checkpoint", "guard")


@dataclass(frozen=True)
class Built(Target):
    """A module or a data module that the script has built itself. Its hyperparameters stand for its arguments."""

    instance: Any = field(default=None, compare=False)

    @classmethod
    def of(cls, instance: Any) -> "Built":
        arguments = {str(name): value for name, value in instance.hparams.items() if not str(name).startswith("_")}
        return cls(type(instance), arguments, instance=instance)

    def build(self) -> Any:
        return self.instance


@dataclass(frozen=True)
class ScriptSettings:
    """What a script's `pipeline` says."""

    pipeline: Pipeline
    """With one stage, whose model is a placeholder."""
    output_dir: Path | None
    seed: int | None

    @classmethod
    def read(
        cls, source: str | Path | Mapping[str, Any] | None, find_plugin: Callable[[str], type]
    ) -> "ScriptSettings":
        if not isinstance(source, str | Path | Mapping | None) or source == "":
            raise PipelineError(f"expected the path of a YAML file or a mapping, not {source!r}", key="pipeline")
        instances: dict[str, object] = {}
        if isinstance(source, Mapping) and isinstance(plugins := source.get("plugins"), Mapping):
            instances = {name: each for name, each in plugins.items() if _is_plugin(each)}
            source = {**source, "plugins": {name: {} if name in instances else each for name, each in plugins.items()}}
        pipeline = load(source or {}, find_plugin=find_plugin, instances=instances, only=SCRIPT_KEYS)
        (stage,) = pipeline.stages
        if "checkpoint.save_frozen" not in pipeline.origins:  # nothing says that the script builds the same ones again
            stage = replace(stage, checkpoint=replace(stage.checkpoint, save_frozen=True))
        output_dir = pipeline.output_dir if "output_dir" in pipeline.given else None
        if output_dir is None and "checkpoint" in pipeline.given:
            error = PipelineError("has no effect without a folder for the checkpoints; add `output_dir`", "checkpoint")
            raise pipeline.locate(error)
        return cls(replace(pipeline, stages=(stage,)), output_dir, stage.seed if "seed" in pipeline.given else None)

    def stage(
        self,
        name: str,
        action: Action,
        seed: int,
        model: Any,
        data: Any,
        trainer: Mapping[str, Any],
        ckpt_path: Path | None,
    ) -> Stage:
        (template,) = self.pipeline.stages
        built: dict[str, Any] = {"model": Built.of(model), "data": Built.of(data) if data else None}
        stage = replace(template, name=name, action=action, seed=seed, trainer=trainer, ckpt_path=ckpt_path, **built)
        if self.output_dir is None:  # nothing is recorded, and hyperparameters can be large
            return stage
        of_the_pipeline = ("plugins.", "checkpoint.")  # as they were read, with secrets hidden
        settings = {key: value for key, value in settings_of(stage, ()).items() if not key.startswith(of_the_pipeline)}
        settings |= {key: value for key, value in template.settings.items() if key.startswith(of_the_pipeline)}
        return replace(stage, settings=settings)


def _is_plugin(value: object) -> bool:
    return not isinstance(value, Mapping | list | tuple | str | int | float | None)
