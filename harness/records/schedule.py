"""What is left to do for a stage, given what its folder holds."""

import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from harness.errors import PipelineError
from harness.pipeline import Pipeline, Stage, Target
from harness.pipeline.settings import same_setting
from harness.records import stamps
from harness.records.stage_record import DamagedRecord, StageRecord
from harness.training.checkpoints import folder, sources

__all__ = ["Decision", "StageRecord", "judge", "reopen_if_damaged", "reopen_left_behind"]

_DEFINING = ("action", "seed", "model", "data", "optimizer", "lr_scheduler", "weights_from", "ckpt_path")
_LOADER_SETTINGS = ("batch_size", "num_workers", "pin_memory", "prefetch_factor", "persistent_workers")
_REMEDY = "Change it back to continue, give output_dir=NEW_FOLDER, or add --fresh to set the old run aside."
_OUTDATED = (
    "Stage {stage} is finished and keeps its weights, though the data's files have changed since. "
    "To train on them, give output_dir=NEW_FOLDER, or add --fresh."
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decision:
    """What becomes of a stage at this start."""

    verdict: Literal["skip", "run", "replace"]
    """`run` goes on in the stage's folder; `replace` first sets that aside."""
    record: StageRecord
    """What its `stage.json` is to hold."""
    warning: str | None = None


def judge(
    stage: Stage, now: StageRecord, stage_folder: Path, remedy: str = _REMEDY, *, is_last: bool = True
) -> Decision:
    """Decide whether a stage is skipped, goes on or starts anew. Raises if it no longer fits its checkpoints.

    A finished stage whose data has changed is refused only if it `is_last`, since it would block those after it.
    """
    has_checkpoints = bool(folder.listed(stage_folder))
    try:
        before = StageRecord.read(stage_folder)
    except DamagedRecord:
        if has_checkpoints:
            raise
        return Decision("replace", now, f"The record of stage {stage.name} is damaged, so the stage runs again.")
    if before is None:
        unchecked = f"Stage {stage.name} has no record, so its settings cannot be compared with its checkpoints'."
        return Decision("run", now, unchecked if has_checkpoints else None)
    before = before.updated(stage, now, stage_folder)
    changed = [key for key in before.settings | now.settings if _has_changed(key, before, now)]
    old, new = before.stamps(), now.stamps()
    other = [key for key in new if old.get(key) and new[key] and old[key] != new[key]]
    if has_checkpoints:
        has_no_work = before.finished and not other and all(_may_change(stage, key) for key in changed)
        if has_no_work and not is_last and _other_data(before, now):
            # Its record keeps the old fingerprint, so that training on from these checkpoints is still refused.
            return Decision("skip", replace(before, folder=now.folder), _OUTDATED.format(stage=stage.name))
        _refuse_changes(stage, before, now, changed, stage_folder, remedy)
    # A stage's own checkpoint wins over a file or another run, but not over a stage of its own run.
    outlived = has_checkpoints and not before.finished and not any(_is_a_stage(stage, key, now) for key in other)
    if (other and not outlived) or (changed and before.finished and not has_checkpoints):
        return Decision("replace", now)
    if has_checkpoints or before.finished:  # the record goes on naming the weights that the stage started from
        first = {key: each for key, each in old.items() if stamps.is_by_content(each) or not new.get(key)}
        now = replace(now, weights=[first.get(key, each) for key, each in new.items()])
    if before.finished and not changed and not _other_data(before, now):
        kept = replace(before, weights=now.weights, picks=now.picks, folder=now.folder)
        return Decision("skip", kept)
    if not changed and not other:
        now = replace(now, result=before.result)
    warning = f"What `{', '.join(other)}` names has changed since stage {stage.name} began, which goes on without it."
    return Decision("run", now, warning if other else None)


def reopen_if_damaged(stage_folder: Path, record: StageRecord) -> bool:
    """Have a finished stage train its last steps again if its last checkpoint is lost. This reads all of that one."""
    checkpoints = folder.listed(stage_folder)
    if not checkpoints:
        return False
    if lost := sources.lost_checkpoint(stage_folder):
        log.warning("%s is gone, so its stage continues from the checkpoint before it.", lost)
    elif problem := folder.damage(checkpoints[-1]):
        if len(checkpoints) == 1:
            raise PipelineError(
                f"{checkpoints[0]} is damaged ({problem}), and its stage has no other; restore it, move {stage_folder} "
                "away to run that stage again, or start anew with --fresh"
            )
    else:
        return False
    record.write(stage_folder, finished=False)
    return True


def reopen_left_behind(pipeline: Pipeline, finished: Mapping[str, StageRecord]) -> None:
    """In a run that has come from another machine, have a `predict` stage fill a cache again that stayed there.

    That is a path in its `data` which does not exist, and which the `data` of a stage with work left names too.
    """
    needed = {path for stage in pipeline.stages if stage.name not in finished for path in _paths(stage.data)}
    for stage in pipeline.stages:
        is_filled = stage.action == "predict" and stage.name in finished
        if is_filled and (gone := sorted(path for path in _paths(stage.data) & needed if not path.exists())):
            log.info("%s has not come along with the run, so stage %s runs again.", gone[0], stage.name)
            finished[stage.name].write(pipeline.output_dir / stage.name, finished=False)


def _paths(value: object) -> set[Path]:
    if isinstance(value, Target):
        return {path for each in value.arguments.values() for path in _paths(each)}
    return {value.expanduser()} if isinstance(value, Path) else set()


def _is_a_stage(stage: Stage, key: str, record: StageRecord) -> bool:
    """Whether the source at `key` is a stage of the same run, by its name or by its path."""
    weights = StageRecord.sources(stage)[key]
    source = weights.source
    if weights.url:
        return False
    return isinstance(source, str) or (str(source.parent) == record.folder and source.is_dir())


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
    return key.partition(".")[0] in _DEFINING and not key.endswith(_LOADER_SETTINGS) and not _may_change(stage, key)


def _may_change(stage: Stage, key: str) -> bool:
    """Whether the class of the model or of the data lists `key` in its `may_change_on_resume`."""
    section, _, rest = key.partition(".")
    target = {"model": stage.model, "data": stage.data}.get(section)
    return target is not None and _is_listed(rest, getattr(target.cls, "may_change_on_resume", ()))


def _is_listed(key: str, names: Iterable[str]) -> bool:
    """A name, which may be dotted, stands for all that lies under it."""
    return any(f"{key}.".startswith(f"{name}.") for name in names)


def _transforms_model(key: str, before: StageRecord, now: StageRecord) -> bool:
    """Whether `key` is the class or a setting of a plugin that changes the model, in either run."""
    for name, exempt in (before.transforms | now.transforms).items():
        if key.startswith(f"plugins.{name}."):
            return not _is_listed(key.removeprefix(f"plugins.{name}."), exempt)
    return False


def _shown(record: StageRecord, key: str) -> str:
    if key not in record.settings:
        return "the default"
    return json.dumps(record.settings[key], ensure_ascii=False, sort_keys=True)
