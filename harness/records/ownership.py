"""Which entries of a run folder the run wrote, so that `--fresh` moves those and leaves the user's."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pydantic

from harness.distributed.guard.watchdog import RECORDER_FOLDER
from harness.errors import PipelineError
from harness.pipeline import Pipeline
from harness.pipeline.settings import settings_of
from harness.pipeline.weights import DOWNLOADS
from harness.records.job_record import JOB_RECORD, REPORT
from harness.records.stamps import DIGESTS
from harness.training import files
from harness.training.checkpoints.folder import CHECKPOINTS, is_checkpoint, listed
from harness.training.checkpoints.sources import STAGE_RECORD
from harness.training.moves import map_paths

RUN_RECORD = "run.json"
VERSIONS = "versions.json"
PIPELINE = "pipeline.yaml"
LOGS = "logs"
LOCK = ".lock"
STARTERS = ".started-by"

_INPUTS = ("weights_from", "ckpt_path")
_LEDGER = ".written.json"
_RECORDS = (RUN_RECORD, VERSIONS, PIPELINE, DIGESTS, JOB_RECORD, REPORT)
_STAYING = (LOCK, STARTERS, _LEDGER)
"""These describe the folder and not the run in it."""


@dataclass
class _Ledger:
    """The `.written.json` of a run folder: which entries are the run's, and which the user's.

    Names cannot tell, since the files that plugins and the user's code write can have any.
    """

    written: set[str] = field(default_factory=set)
    """Entries of the run folder that jobs have made."""
    users: set[str] = field(default_factory=set)
    """What was in a folder before a stage or the logs took its name, as `test/conftest.py`."""
    before: set[str] | None = None
    """The entries as the last job began, until it has been noted what that job added."""
    expected: set[str] | None = None
    """If the folder holds files of the user's, to which they may add at any time: the only entries that count."""
    moving_to: str | None = None
    """Where the run is being set aside, so that a job that is killed meanwhile does not leave it in two halves."""

    @classmethod
    def read(cls, folder: Path) -> "_Ledger | None":
        try:
            return pydantic.TypeAdapter(cls).validate_python(files.read_json(folder / _LEDGER))
        except pydantic.ValidationError:
            return None

    def write(self, folder: Path) -> None:
        content = {key: sorted(value) if isinstance(value, set) else value for key, value in asdict(self).items()}
        files.write_json(folder / _LEDGER, content)

    def note_additions(self, folder: Path) -> None:
        if self.before is not None:
            added = _entries(folder) - self.before
            self.written |= added if self.expected is None else added & self.expected
        self.written &= _entries(folder)
        self.before = self.expected = None


@contextmanager
def watching(folder: Path, pipeline: Pipeline | None) -> Iterator[None]:
    """Note what a job adds to `folder`. If it is killed, the next one does so."""
    ledger = _ledger(folder, pipeline)
    if ledger.moving_to:
        _finish_moving(folder, ledger)
        ledger = _Ledger()
    ours, ledger.before = _ours(folder, ledger), _entries(folder)
    for stage in pipeline.stages if pipeline else ():
        if stage.name not in ours:
            ledger.users |= {f"{stage.name}/{each}" for each in _entries(folder / stage.name) - {CHECKPOINTS}}
    if ledger.before - ours:
        ledger.expected = _named(folder, pipeline)
    ledger.write(folder)
    try:
        yield
    finally:
        with suppress(OSError):  # as on a full disk, whose report matters more; the next job catches up
            ledger.note_additions(folder)
            ledger.write(folder)


def set_run_aside(folder: Path, pipeline: Pipeline | None) -> tuple[Path, list[str]]:
    """Move what the run wrote to a new folder. Returns that, and the user's entries, which have stayed."""
    ledger = _ledger(folder, pipeline)
    if not ledger.moving_to:
        # The folder itself stays, for it may be a link to a larger disk, a mount point, or the user's project.
        real = folder.resolve()
        is_confined = _holds_project(folder, pipeline) or real.is_mount() or not os.access(real.parent, os.W_OK)
        ledger.moving_to = os.path.relpath(files.free_name(real / "run" if is_confined else real), real)
        ledger.write(folder)
    aside = _finish_moving(folder, ledger)
    return aside, sorted(name for name in _entries(folder) - {LOGS} if ".old-" not in name)


def set_stage_aside(stage_folder: Path) -> Path:
    """Move what a stage wrote to a folder like `train.old-1`."""
    ledger = _Ledger.read(stage_folder.parent) or _Ledger()
    aside = files.free_name(stage_folder)
    _move(stage_folder, aside, ledger.users)
    return aside


def _ledger(folder: Path, pipeline: Pipeline | None) -> _Ledger:
    ledger = _Ledger.read(folder)
    if ledger is None:
        # The first release kept none. What the pipeline places in a folder that is only a run's is taken as its work.
        is_a_runs = (folder / RUN_RECORD).exists() and not _holds_project(folder, pipeline)
        named = _named(folder, pipeline) if is_a_runs else set()
        ledger = _Ledger(written={name for name in named if not (folder / name).is_symlink()})
    ledger.note_additions(folder)
    if _holds_project(folder, pipeline) or not (folder / RUN_RECORD).exists():  # Slurm's output often goes there too
        others = [name for name in _entries(folder / LOGS) if name != RECORDER_FOLDER and not name.startswith("rank-")]
        ledger.users |= {f"{LOGS}/{name}" for name in others}
    return ledger


def _finish_moving(folder: Path, ledger: _Ledger) -> Path:
    aside = (folder.resolve() / str(ledger.moving_to)).resolve()
    try:
        aside.mkdir(exist_ok=True)
        for name in sorted(_ours(folder, ledger)):
            _move(folder / name, aside / name, ledger.users)
    except OSError as error:
        raise PipelineError(
            f"cannot move the old run to {aside} ({error}); move the rest of it yourself, or give output_dir=NEW_FOLDER"
        ) from None
    _Ledger(written=_entries(aside)).write(aside)
    _Ledger().write(folder)
    return aside


def _move(path: Path, destination: Path, users: Collection[str]) -> None:
    """Move an entry of the run folder. Of a folder, the user's files stay."""
    if path.is_symlink() and path.is_dir():
        _move_link(path, destination)
        return
    kept = {name for name in _entries(path) if f"{path.name}/{name}" in users}
    holds_link = ".old-" not in path.name and (path / CHECKPOINTS).is_symlink()
    is_half_moved = path.is_dir() and destination.is_dir()
    if kept or holds_link or is_half_moved:
        destination.mkdir(exist_ok=True)
        # A stage's record goes last, since the folder counts as a stage's for as long as it has one.
        for name in sorted(_entries(path) - kept, key=lambda name: name == STAGE_RECORD):
            _move(path / name, destination / name, ())
    else:
        path.rename(destination)


def _move_link(link: Path, destination: Path) -> None:
    """Set a link to a folder aside.

    One that puts a stage, its checkpoints or the logs on another disk stays, and then leads to an empty folder. Any
    other goes with the old run, and what it leads to is not touched, since that may be a stage of another run.
    """
    if destination.is_symlink():  # an earlier job got this far
        return
    real = link.resolve()
    is_borrowed = any((real.parent / name).exists() for name in (RUN_RECORD, STAGE_RECORD))
    is_in_use = link.name in (LOGS, CHECKPOINTS) or (_is_stage(link) and ".old-" not in link.name)
    if is_in_use and not is_borrowed:
        destination.symlink_to(files.set_aside(real))
        real.mkdir()
    else:
        destination.symlink_to(real)
        link.unlink()


def _entries(folder: Path) -> set[str]:
    return {each.name for each in folder.iterdir()} - {*_STAYING} if folder.is_dir() else set()


def _is_stage(path: Path) -> bool:
    # Other people's folders, such as `lost+found`, may be closed to us.
    return os.access(path, os.X_OK) and ((path / STAGE_RECORD).exists() or any(map(is_checkpoint, listed(path))))


def _ours(folder: Path, ledger: _Ledger) -> set[str]:
    def is_ours(name: str) -> bool:
        is_hub_record = name.startswith("hub-") and name.endswith(".json")
        return (
            name in (*_RECORDS, LOGS, DOWNLOADS) or name in ledger.written or is_hub_record or _is_stage(folder / name)
        )

    return set(filter(is_ours, _entries(folder)))


def _named(folder: Path, pipeline: Pipeline | None) -> set[str]:
    """The entries of `folder` that the pipeline's settings name, as `${output_dir}/latents` does."""
    found: set[str] = set()

    def note(path: Path) -> None:
        if path.is_relative_to(folder):
            found.update(path.relative_to(folder).parts[:1])

    for stage in pipeline.stages if pipeline else ():
        map_paths([value for key, value in settings_of(stage, ()).items() if not key.startswith(_INPUTS)], note)
    return found


def _holds_project(folder: Path, pipeline: Pipeline | None) -> bool:
    homes = [Path.cwd(), *(pipeline.import_paths if pipeline else ())]
    return any(home.resolve().is_relative_to(folder.resolve()) for home in homes)
