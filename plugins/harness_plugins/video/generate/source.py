"""What a run folder, an export or a pretrained pipeline says about how to build its model."""

import json
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

import harness
from harness_plugins.video.export import model_section
from harness_plugins.video.recipes.base import Recipe
from harness_plugins.video.wan.sources import Sources

WAN_5B_STRIDE = 16
"""Tells Wan 2.2 TI2V, which was trained at another size and frame rate, from the other models."""
_PATHS = ("pretrained", "start_from", "longlive")
"""The arguments of a recipe that may name files."""
_CLASS_KEYS = ("_target_", "class_path")
_DISTILLATION = "harness_plugins.video.VideoDistillation"


@dataclass(frozen=True)
class Source:
    """Parts of a pipeline, ready to be put into one."""

    model: dict[str, Any]
    precision: str | int = field(default_factory=lambda: "bf16-mixed" if torch.cuda.is_available() else "32-true")
    size: dict[str, int] = field(default_factory=dict)
    """The `height` and `width` that it was trained on, if they are known."""
    has_other_ratios: bool = False
    """Whether it was also trained on other shapes of that area."""
    weights: dict[str, Any] = field(default_factory=dict)
    """A stage's `weights_from`, if it needs one."""
    plugins: dict[str, Any] = field(default_factory=dict)
    hub_records: tuple[Path, ...] = ()
    """The files in which a run has pinned the revisions of its pretrained models."""

    @property
    def rollout(self) -> dict[str, Any]:
        return dict(self.model.get("rollout") or {})

    def check_start_from(self, module: Recipe) -> None:
        """Refuse an override of `model.start_from` by which some weights would be dropped without a word.

        Files are known by their names, so that an override can say where they have moved.
        """
        own = self.model.get("start_from") or self.model.get("longlive") or []
        entries = own if isinstance(own, list) else [own]
        paths = [str(each["path"] if isinstance(each, Mapping) else each) for each in entries]
        if self.weights:
            names = {Path(path).name for path in (*paths, self.model.get("longlive") or "")}
            for each in module.start_from:
                with each.blamed():
                    is_trained = any(each.place(part, module.variant.transformers) for part in module.trained)
                if is_trained and as_text(Path(each.path).name) not in names:
                    raise harness.PipelineError(
                        f"the run's trained weights would replace {each.path}; to combine the two, export the run, "
                        f"and name the export as the source and in model.start_from=[EXPORT, {each.path}]",
                        key="model.start_from",
                    )
        elif paths and Path(paths[-1]).name not in {as_text(Path(each.path).name) for each in module.start_from}:
            wanted = ", ".join([*paths, *(str(each.path) for each in module.start_from)])
            message = f"this takes the place of the export's own weights; to add to them, set it to [{wanted}]"
            raise harness.PipelineError(message, key="model.start_from")


def find_source(name: str, stage: str | None, weights: str | None) -> Source:
    folder = Path(name).expanduser().absolute()
    if (folder / "run.json").exists() or any(folder.glob("*/stage.json")):
        return _of_run(folder, stage, weights or "last")
    if (folder / "stage.json").exists() and stage is None:
        return _of_run(folder.parent, folder.name, weights or "last")
    if stage is not None or weights is not None:
        raise harness.PipelineError(f"--stage and --weights choose within a run folder, and {name} is none; drop them")
    if folder.is_dir() and (section := model_section(folder)):
        return Source(as_text(section))
    if (folder / "model_index.json").exists() or (not folder.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)):
        pretrained = str(folder) if folder.exists() else name
        rollout = {"fps": 24} if Sources(pretrained).geometry().stride == WAN_5B_STRIDE else {}
        recipe = "harness_plugins.video.VideoFinetune"
        return Source({"_target_": recipe, "pretrained": as_text(pretrained), "rollout": rollout})
    raise harness.PipelineError(
        f"{name} is no run folder, no export with a recipe.json, and no Wan pipeline in diffusers' layout; name one "
        f"of these. For other weights, name the pipeline that they fit and add model.start_from={name}"
    )


def _of_run(run: Path, name: str | None, pick: str) -> Source:
    """The model of a trained stage. Nothing else of the run comes along: not its data, its loggers or its mirror."""
    if pick not in ("last", "best", "ema"):
        raise harness.PipelineError(f"--weights is last, best or ema, not {pick!r}")
    stage, record = _trained_stage(run, name)
    pipeline = _read(stage / "pipeline.yaml" if (stage / "pipeline.yaml").exists() else run / "pipeline.yaml")
    own = (pipeline.get("stages") or {}).get(stage.name) or {}
    model, plugins = (_merged(pipeline.get(key), own.get(key)) for key in ("model", "plugins"))
    if not model:
        raise harness.PipelineError(f"only its script can build the model of {run}; export it there, and name that")
    if "class_path" in model:  # LightningCLI's spelling
        model = {"_target_": model["class_path"], **model.get("init_args", {})}

    surroundings = _read(run / "run.json") if (run / "run.json").exists() else {}
    sys.path.extend(path for path in surroundings.get("import_paths", ()) if path not in sys.path)
    started_in = Path(surroundings.get("working_directory", "."))
    model |= {key: _map_text(model[key], lambda text: _found_in(started_in, text)) for key in _PATHS if key in model}
    if isinstance(teacher := model.get("teacher"), Mapping) and "start_from" in teacher:
        files = _map_text(teacher["start_from"], lambda text: _found_in(started_in, text))
        model["teacher"] = {**teacher, "start_from": files}

    settings = record["settings"]
    # A plugin that changed the model in training must do so again, unless it says that it may come and go.
    needed = [plugin for plugin, exempt in record.get("transforms", {}).items() if "_target_" not in exempt]
    size = {side: settings.get(f"data.{side}") or settings.get(f"data.videos.{side}") for side in ("height", "width")}
    return Source(
        model,
        precision=_merged(pipeline.get("trainer"), own.get("trainer")).get("precision", "32-true"),
        size={side: value for side, value in size.items() if isinstance(value, int)},
        has_other_ratios=_has_other_ratios(settings),
        weights={"weights_from": _needed_parts(model, as_text(f"{stage}:{pick}"))},
        plugins={plugin: plugins.get(plugin) for plugin in needed},
        hub_records=tuple(run.glob("hub-*.json")),
    )


def _needed_parts(model: Mapping[str, Any], source: str) -> str | dict[str, str]:
    """Sampling needs neither a distilled run's teacher nor its critic, each of which is as large as the student."""
    if model.get("_target_") != _DISTILLATION:  # A subclass may have trained parts of its own.
        return source
    return dict.fromkeys(["transformer", "vae"] if model.get("vae") else ["transformer"], source)


def _has_other_ratios(settings: Mapping[str, Any]) -> bool:
    """`settings` are those of a stage's record, by their dotted keys."""
    own = {key.removeprefix("data.").removeprefix("videos."): value for key, value in settings.items()}
    has_buckets = any(key.partition(".")[0] == "buckets" and value is not None for key, value in own.items())
    return has_buckets and own.get("buckets.ratios") != []


def _trained_stage(run: Path, name: str | None) -> tuple[Path, dict[str, Any]]:
    """The stage's folder, and its record."""
    folders = {each.parents[1] for each in run.glob("*/checkpoints/step-*") if ".old-" not in each.parents[1].name}
    if not folders:
        raise harness.PipelineError(f"no stage of {run} has a checkpoint; run it first")
    if name is not None and run / name not in folders:
        trained = ", ".join(sorted(folder.name for folder in folders))
        raise harness.PipelineError(f"the stage {name!r} has no checkpoint; use --stage with one of {trained}")
    records = {folder: _read(folder / "stage.json") for folder in ([run / name] if name else folders)}
    return max(records.items(), key=lambda each: (each[1]["number"], each[1].get("opened") or 0))


def _read(file: Path) -> Any:
    try:
        if file.suffix == ".json":
            content = json.loads(file.read_text(encoding="utf-8"))
        else:  # References to the environment stay as they are, for the new pipeline to resolve.
            content = OmegaConf.to_container(OmegaConf.load(file))
    except Exception:  # noqa: BLE001 - each of the two parsers has errors of its own
        content = None
    if not content or not isinstance(content, dict):
        raise harness.PipelineError(f"{file} is missing or damaged; restore it, or run the run's pipeline again")
    return content


def _merged(shared: Any, own: Any) -> Any:
    """A stage's section over the pipeline's: key by key, unless it names another class."""
    if not isinstance(own, Mapping):
        return dict(shared or {}) if own is None else own
    if not isinstance(shared, Mapping) or any(own.get(key, shared.get(key)) != shared.get(key) for key in _CLASS_KEYS):
        return dict(own)
    return {**shared} | {key: each if each is None else _merged(shared.get(key), each) for key, each in own.items()}


def _found_in(folder: Path, text: str) -> str:
    """`text` as an absolute path if it names something in `folder`, where the run's relative paths started."""
    return as_text(str(folder / text)) if text and (folder / text).exists() else text


def as_text(value: Any) -> Any:
    """`value` with each `${` escaped, so that a pipeline does not take a prompt or a path for a reference."""
    return _map_text(value, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_text(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(each, change) for each in value]
    return change(value) if isinstance(value, str) else value
