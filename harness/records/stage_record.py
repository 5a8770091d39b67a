"""A stage's `stage.json`: what the stage was given, and whether it finished."""

import json
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import pydantic

from harness.discovery import hooks_of
from harness.errors import PipelineError
from harness.pipeline import Stage, Weights
from harness.pipeline.arguments.target import class_of
from harness.pipeline.settings import hashed, same_setting, settings_of
from harness.records import stamps
from harness.records.ownership import PIPELINE
from harness.records.run_folder import recorded_folder
from harness.training.checkpoints.folder import Manifest, listed
from harness.training.checkpoints.sources import STAGE_RECORD
from harness.training.files import read_json, write_json
from harness.training.moves import Move, map_paths

FORMAT = 1


class DamagedRecord(PipelineError):
    """A `stage.json` is there, and cannot be read."""


@dataclass(frozen=True)
class StageRecord:
    """The keys are stored, so none may be renamed, and a new one needs a default."""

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
    picks: list[str] = field(default_factory=list)
    """Which weights it took of each source: `last`, `best` and so on."""
    folder: str | None = None
    """Where the run was. Paths in `settings` that lie in it count as relative to it."""
    opened: int | None = None
    """When the stage last began, in nanoseconds."""
    checkpoint: str | None = None
    """The name of the checkpoint that it finished with."""
    result: list[str] | None = None
    """That checkpoint's id, and a digest of its tensors. It is kept while a lost checkpoint is made again."""
    follows: str | None = None
    """For a script's later `fit`, the id of the checkpoint that the one before it ended with."""

    @classmethod
    def of(cls, stage: Stage, number: int, data: list[str], run_folder: Path) -> "StageRecord":
        sources = cls.sources(stage).values()
        return cls(
            FORMAT,
            number,
            settings=json.loads(json.dumps(dict(stage.settings))),
            data=data,
            weights=[stamps.stamp(each.source, run_folder) for each in sources],
            transforms=_transforms(stage),
            picks=[each.pick for each in sources],
            folder=str(run_folder),
            opened=time.time_ns(),
        )

    @classmethod
    def read(cls, stage_folder: Path) -> "StageRecord | None":
        path = stage_folder / STAGE_RECORD
        if not path.exists():
            return None
        try:
            record = pydantic.TypeAdapter(cls).validate_python(read_json(path))
        except pydantic.ValidationError:
            raise DamagedRecord(
                f"{path} is damaged, so the stage's settings cannot be compared with those that it trained with; "
                "if they are the same, delete that file to go on from its checkpoints, or else use --fresh"
            ) from None
        if record.format > FORMAT:
            raise PipelineError(f"{path} is from a later version; upgrade lightning-harness, or use --fresh")
        return record

    @staticmethod
    def sources(stage: Stage) -> dict[str, Weights]:
        """The sources of a stage's weights, by their keys in its settings."""
        named = {each.key: each for each in stage.weights_from}
        return named | ({"ckpt_path": Weights("", stage.ckpt_path)} if stage.ckpt_path else {})

    @property
    def model(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if key.partition(".")[0] == "model"}

    def stamps(self) -> dict[str, str | None]:
        """The stamp of each source, by its key."""
        keys = [key for key in self.settings if key.partition(".")[0] in ("weights_from", "ckpt_path")]
        return dict(zip(keys, self.weights, strict=False))

    def updated(self, stage: Stage, now: "StageRecord", stage_folder: Path) -> "StageRecord":
        """This earlier record as it would be written today, so that it differs from `now` only where the stage does.

        The run may have been moved, a source may have been copied, and the first release had other stamps.
        """
        run_folder, settings, known = stage_folder.parent, dict(self.settings), self.stamps()
        old_folder = self.folder or _first_release_folder(stage_folder)
        if old_folder and old_folder != now.folder:
            # Today's values are taken back to the old place, since a stored one may be a hash.
            back = Move.of(run_folder, Path(old_folder))
            for key, value in settings_of(stage, ()).items():
                there = map_paths(value, back.within)
                if there != value and (same_setting(settings.get(key), there) or settings.get(key) == hashed(there)):
                    settings[key] = now.settings[key]
        picks, current = dict(zip(known, self.picks, strict=False)), now.stamps()
        for key, each in self.sources(stage).items():
            if known.get(key) and known[key] == stamps.first_release_stamp(each.source, run_folder):
                known[key] = current.get(key)
            pick = picks.get(key) or ("last" if key == "ckpt_path" else str(settings.get(key)).rpartition(":")[2])
            if known.get(key) and known[key] == current.get(key) and pick == each.pick:
                settings[key] = now.settings[key]
        opened = self.opened or (stage_folder / STAGE_RECORD).stat().st_mtime_ns
        return replace(self, settings=settings, weights=list(known.values()), opened=opened)

    def write(self, stage_folder: Path, *, finished: bool) -> None:
        record = replace(self, finished=finished, checkpoint=None)
        if finished and listed(stage_folder):
            last = listed(stage_folder)[-1]
            record = replace(record, checkpoint=last.name, result=self._settle(last))
        record.refresh(stage_folder)

    def _settle(self, checkpoint: Path) -> list[str]:
        """The id and the digest of the stage's last checkpoint.

        One that came out the same as a lost one takes that one's id, so that later stages need not run again.
        """
        manifest = Manifest.read(checkpoint)
        digest = hashed([manifest.step, {name: each for name, each in manifest.files.items() if ".distcp" in name}])
        if self.result and self.result[1] == digest and self.result[0] != manifest.id:
            manifest = replace(manifest, id=self.result[0])
            manifest.write(checkpoint)
        return [manifest.id, digest]

    def refresh(self, stage_folder: Path) -> None:
        """Write the record as it is, unless the file says the same."""
        if read_json(stage_folder / STAGE_RECORD) != asdict(self):
            write_json(stage_folder / STAGE_RECORD, asdict(self))


def complete_first_release(run_folder: Path) -> None:
    """Note in its records where the run was, before the `pipeline.yaml` that tells is written over."""
    for path in run_folder.glob(f"*/{STAGE_RECORD}"):
        content = read_json(path)
        if content and "folder" not in content and (old := _first_release_folder(path.parent)):
            write_json(path, content | {"folder": old, "opened": path.stat().st_mtime_ns})


def _first_release_folder(stage_folder: Path) -> str | None:
    found = map(recorded_folder, (stage_folder / PIPELINE, stage_folder.parent / PIPELINE))
    return next((each for each in found if each and each.startswith("/")), None)


def _transforms(stage: Stage) -> dict[str, list[str]]:
    classes = {name: class_of(each) for name, each in stage.plugins.items()}
    return {
        name: list(getattr(cls, "may_change_on_resume", ()))
        for name, cls in classes.items()
        if isinstance(cls, type) and "harness_transform_model" in hooks_of(cls)
    }
