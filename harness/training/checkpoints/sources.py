"""Which file or checkpoint a source in `weights_from` stands for."""

from pathlib import Path

from harness.errors import PipelineError
from harness.training.checkpoints import folder, shards
from harness.training.files import read_json

KEY = "weights_from"
STAGE_RECORD = "stage.json"


def stages_with_checkpoints(run_folder: Path) -> list[Path]:
    """The folders of those stages, by name, and without the ones that were set aside."""
    stages = sorted(each.parent for each in run_folder.glob(f"*/{folder.CHECKPOINTS}"))
    return [stage for stage in stages if ".old-" not in stage.name and folder.listed(stage)]


def trained_stages(run_folder: Path) -> list[Path]:
    """`stages_with_checkpoints` in the order of their records. A renamed stage follows its old self."""
    stages = stages_with_checkpoints(run_folder)
    return sorted(stages, key=_position) if len(stages) > 1 else stages


def _position(stage: Path) -> tuple[int, int]:
    path = stage / STAGE_RECORD
    record = read_json(path) or {}
    if not isinstance(record.get("number"), int):
        raise PipelineError(
            f"{path} is missing or damaged, so it is not known which stage of the run came last; name one stage", KEY
        )
    # The first release stored no time. The file's own serves as long as the run is not copied.
    return record["number"], record.get("opened") or path.stat().st_mtime_ns


def locate(source: str | Path, run_folder: Path) -> Path:
    """The file or checkpoint that a stage's name or a path stands for."""
    path = run_folder / source
    if path.is_file() or folder.is_checkpoint(path):
        return path
    if not path.exists():
        raise PipelineError(f"{path} does not exist; name an earlier stage, a run folder, or a file of weights", KEY)
    stage = (trained_stages(path) or [path])[-1]
    if lost := lost_checkpoint(stage):
        raise PipelineError(
            f"{lost}, with which its stage finished, is gone; restore it, name an earlier checkpoint, "
            "or run that stage's pipeline again",
            KEY,
        )
    if found := folder.listed(stage):
        return found[-1]
    if not (stage / STAGE_RECORD).exists() and (file := shards.in_folder(path)):
        return file
    remedy = "name a stage or run that has trained, or a file"
    if (stage / STAGE_RECORD).exists():
        remedy += "; to train this stage again, move its folder away"
    raise PipelineError(f"{path} holds no checkpoint; {remedy}", KEY)


def lost_checkpoint(stage: Path) -> Path | None:
    """The checkpoint that a stage finished with, if it is gone and an earlier one would pass for it."""
    name = (read_json(stage / STAGE_RECORD) or {}).get("checkpoint")
    if not isinstance(name, str) or not folder.listed(stage):
        return None
    path = stage / folder.CHECKPOINTS / name
    return None if path.exists() else path


def versions(source: str | Path, run_folder: Path) -> list[Path]:
    """All that a source may have stood for when a stage read it, newest first. Its run may have gone on since."""
    path = run_folder / source
    if path.is_file() or folder.is_checkpoint(path):
        return [path]
    found = [each for stage in (path, *stages_with_checkpoints(path)) for each in folder.listed(stage)][::-1]
    return found or list(filter(None, [shards.in_folder(path)]))


def last_named(stage: Path, submodule: str) -> list[Path]:
    """The path that the stage's last command gave as the source of `submodule`, which may be a copy of the first."""
    settings = (read_json(stage / STAGE_RECORD) or {}).get("settings") or {}
    text = str(settings.get(f"{KEY}.{submodule}".rstrip(".")))
    return [Path(text.rpartition(":")[0])] if text.startswith("/") else []
