"""What is left to do for a stage, given what its folder holds."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from harness.discovery import hooks_of
from harness.errors import PipelineError
from harness.pipeline import Stage, Target
from harness.pipeline.settings import same_setting
from harness.training.checkpoints import folder, weights
from harness.training.files import write_json

FORMAT = 1
_DEFINING = ("action", "seed", "model", "data", "optimizer", "lr_scheduler", "weights_from", "ckpt_path")
_LOADER_SETTINGS = ("batch_size", "num_workers", "pin_memory", "prefetch_factor", "persistent_workers")
_REMEDY = "Change it back to continue, give output_dir=NEW_FOLDER, or add --fresh to set the old run aside."

Verdict = Literal["skip", "run", "replace"]
"""`run` goes on in the stage's folder; `replace` first sets that aside."""


@dataclass(frozen=True)
class StageRecord:
    """A stage's `stage.json`."""

    format: int
    number: int
    """The stage's place in its pipeline."""
    settings: dict[str, Any]
    data: list[str]
    """The fingerprints that plugins gave its files."""
    weights: list[str | None]
    """A stamp for each source of its weights."""
    finished: bool = False
    transforms: dict[str, list[str]] = field(default_factory=dict)
    """The plugins that change the model, each with those of its settings that may change on a resume."""

    @classmethod
    def of(cls, stage: Stage, number: int, data: list[str], run_folder: Path) -> "StageRecord":
        sources = [each.source for each in stage.weights_from] + ([stage.ckpt_path] if stage.ckpt_path else [])
        settings = json.loads(json.dumps(dict(stage.settings)))
        stamps = [_stamp(source, run_folder) for source in sources]
        return cls(FORMAT, number, settings, data, stamps, transforms=_transforms(stage))

    @classmethod
    def read(cls, stage_folder: Path) -> "StageRecord | None":
        path = stage_folder / weights.STAGE_RECORD
        if not path.exists():
            return None
        try:
            return cls(**json.loads(path.read_text()))
        except (ValueError, TypeError) as error:
            raise PipelineError(
                f"{path} is damaged or from a later version ({error}); upgrade lightning-harness, or use --fresh"
            ) from None

    @property
    def model(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if key.partition(".")[0] == "model"}

    def write(self, stage_folder: Path, *, finished: bool) -> None:
        write_json(stage_folder / weights.STAGE_RECORD, asdict(replace(self, finished=finished)))


def _transforms(stage: Stage) -> dict[str, list[str]]:
    classes = {name: each.cls if isinstance(each, Target) else type(each) for name, each in stage.plugins.items()}
    return {
        name: list(getattr(cls, "may_change_on_resume", ()))
        for name, cls in classes.items()
        if isinstance(cls, type) and "harness_transform_model" in hooks_of(cls)
    }


def _stamp(source: str | Path, run_folder: Path) -> str | None:
    try:
        path = weights.locate(source, run_folder)
        return f"{path.stat().st_size}-{path.stat().st_mtime_ns}" if path.is_file() else folder.Manifest.read(path).id
    except (OSError, ValueError):  # said when the weights are needed, which they may not be
        return None


def judge(stage: Stage, now: StageRecord, stage_folder: Path, remedy: str = _REMEDY) -> Verdict:
    """Raises `PipelineError` if the stage's checkpoints do not fit what it has become."""
    before = StageRecord.read(stage_folder)
    if before is None:
        return "run"
    changed = [key for key in before.settings | now.settings if _has_changed(key, before, now)]
    has_checkpoints = bool(folder.listed(stage_folder))
    if has_checkpoints:
        _refuse_changes(stage, before, now, changed, stage_folder, remedy)
    sources = zip(stage.weights_from or [None], before.weights, now.weights, strict=False)
    moved = [source for source, old, new in sources if new is not None and old != new]
    if has_checkpoints and not before.finished:  # its own checkpoint wins over a file, but not over a stage
        moved = [source for source in moved if source and isinstance(source.source, str)]
    if moved or (changed and before.finished and not has_checkpoints):
        return "replace"
    return "skip" if before.finished and not changed and not _other_data(before, now) else "run"


def _has_changed(key: str, before: StageRecord, now: StageRecord) -> bool:
    in_both = key in before.settings and key in now.settings
    return not (in_both and same_setting(before.settings[key], now.settings[key]))


def _other_data(before: StageRecord, now: StageRecord) -> bool:
    return bool(before.data and now.data) and before.data != now.data


def _refuse_changes(
    stage: Stage, before: StageRecord, now: StageRecord, changed: list[str], stage_folder: Path, remedy: str
) -> None:
    defining = [key for key in changed if _defines(stage, key) or _transforms_model(key, before, now)]
    lines = [f"  {key}: {_shown(before, key)} -> {_shown(now, key)}" for key in defining]
    if not lines and _other_data(before, now):
        lines = ["  the data's files"]
    if lines:
        raise PipelineError(
            "\n".join([f"the stage {stage.name!r} has checkpoints in {stage_folder}, and this changed since:", *lines])
            + f"\n{remedy}",
            key=defining[0] if defining else "data",
        )


def _defines(stage: Stage, key: str) -> bool:
    section, _, rest = key.partition(".")
    target = {"model": stage.model, "data": stage.data}.get(section)
    exempt = getattr(target.cls, "may_change_on_resume", ()) if target else ()
    return section in _DEFINING and not key.endswith(_LOADER_SETTINGS) and rest.partition(".")[0] not in exempt


def _transforms_model(key: str, before: StageRecord, now: StageRecord) -> bool:
    """Whether `key` is the class or a setting of a plugin that changes the model, in either run."""
    for name, exempt in (before.transforms | now.transforms).items():
        if key.startswith(f"plugins.{name}."):
            return key.removeprefix(f"plugins.{name}.").partition(".")[0] not in exempt
    return False


def _shown(record: StageRecord, key: str) -> str:
    if key not in record.settings:
        return "the default"
    return json.dumps(record.settings[key], ensure_ascii=False, sort_keys=True)
