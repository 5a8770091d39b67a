"""Bringing the copy up to date, in an order that leaves a run that can continue wherever it is cut short."""

import json
import logging
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import harness
from harness_plugins.mirror.store import PARTIAL, Store

_RUN, _STAGE, _MANIFEST = "run.json", "stage.json", "manifest.json"
_RECORDS = (_RUN, "versions.json", "pipeline.yaml", "hub-*.json", "logs", "failure-report.txt")
_HIDDEN_RECORDS = (".job.json", ".started-by", ".written.json")
_PROBE = ".probe"
_BEFORE_THE_RUN = {_PROBE, _PROBE + PARTIAL, _RUN + PARTIAL}
"""What a copy may hold that was cut short before its first file, `run.json`, was whole."""
_ID = ".mirror-id"
"""In a stage's folder on both sides. It tells a stage from an earlier one of the same name that was set aside."""
_SENT = ".mirror-sent.json"
"""In a stage's folder here: the size and time of each file as it was last sent, so that a new process can skip it."""
_CHECKPOINT = re.compile(r"[^/]+/checkpoints/step-(\d+)[^/]*(?=/)")

log = logging.getLogger(__name__)


class Copy:
    """The run in `folder`, and its copy at `url`. `also` names more entries of the folder to copy."""

    def __init__(self, folder: Path, url: str, also: Sequence[str]) -> None:
        self._folder, self._url, self._also, self._store = folder, url, also, Store(url)
        if self._store.overlaps(folder):
            message = f"{url} and the run folder {folder} lie in one another; name a folder elsewhere"
            raise harness.PipelineError(message, key="plugins.mirror.url")
        self._sent: dict[str, list[int]] = {}

    def check_writable(self) -> None:
        self._check_owner()
        self._store.write(_PROBE, b"")
        self._store.remove([_PROBE])

    def check(self, stage: Path) -> None:
        """Refuse to train a stage whose copy has got further, on another machine."""
        self._check_owner()
        self._check_progress(stage)

    def _check_progress(self, stage: Path) -> None:
        if stage.is_dir() and self._store.read(f"{stage.name}/{_ID}") != _read(stage / _ID):
            return
        there = [_step(each) for each in _whole(self._store.names(stage.name))]
        # One that was set aside as damaged counts, since the copy may hold that very one.
        here = [int(match[0]) for each in stage.glob("checkpoints/step-*/") if (match := re.search(r"\d+", each.name))]
        if max(there, default=-1) > max(here, default=-1):
            raise harness.PipelineError(
                f"{self._url} has step {max(there)} of the stage {stage.name!r}, which {self._folder} has not reached; "
                "to continue from there, move that folder away. To train the stage again, remove it there too",
                key="plugins.mirror.url",
            )

    def update(self, is_overtaken: Callable[[], bool]) -> None:
        """Send each stage's newest checkpoint and files, and then older checkpoints until a newer one is waiting."""
        if not (self._folder / _RUN).exists():
            return
        self._check_owner()
        stages = [each.parent for each in self._folder.glob(f"*/{_STAGE}") if ".old-" not in each.parent.name]
        # These are read first, so that all which a finished stage has made is there before the copy calls it finished.
        records = {stage: (stage / _STAGE).read_bytes() for stage in stages}
        stages.sort(key=lambda stage: _parse(records[stage]).get("number", 0))
        for stage in stages:  # a folder that was left behind must not write over what another machine has done since
            self._check_progress(stage)
        entries = [
            each for pattern in (*_RECORDS, *_HIDDEN_RECORDS, *self._also) for each in self._folder.glob(pattern)
        ]
        there = self._store.names()
        self._send_files([file for each in entries for file in _files(each)], there, self._sent)
        self._store.remove(there.intersection(_RECORDS) - set(map(self._name, entries)))  # such as an old report
        for stage in stages:
            self._update_stage(stage, records[stage])
        for checkpoint in (each for stage in stages for each in _checkpoints(stage)[1:]):
            if is_overtaken():
                return
            with suppress(FileNotFoundError), self._held(checkpoint) as files:  # it may have been pruned by now
                self._send_checkpoint(self._name(checkpoint), files)

    def _check_owner(self) -> None:
        """Refuse a URL that holds anything but this run, or the run that `--fresh` has set aside."""
        theirs = _started(self._store.read(_RUN))
        if theirs == _started(_read(self._folder / _RUN)) is not None:
            return
        real = self._folder.resolve()
        set_aside = [each for each in (*real.parent.iterdir(), *real.iterdir()) if ".old-" in each.name]
        if theirs and any(_started(_read(each / _RUN)) == theirs for each in set_aside):
            log.info("The old run's mirror is now %s%s.", self._url, self._set_aside())
        elif theirs or self._store.names() - _BEFORE_THE_RUN:
            what = f"another run, which began on {theirs[:10]} at {theirs[11:19]}" if theirs else "files, but no run"
            message = f"{self._url} holds {what}; give each run a URL of its own"
            raise harness.PipelineError(message, key="plugins.mirror.url")

    def _set_aside(self, name: str = "") -> str:
        """Move a stage, or the whole run, to a free name in the store, and return that name's suffix.

        A store cannot rename, so the files are copied and then removed. The records that call them whole go first, and
        those that say whose they are go last, so that a move that is cut short is taken up again.
        """
        suffix, order = self._store.copy_aside(name), {_STAGE: -2, _MANIFEST: -1, _ID: 1, _RUN: 2}
        self._store.remove(sorted(self._store.names(name), key=lambda each: order.get(each.rpartition("/")[2], 0)))
        return suffix

    def _update_stage(self, stage: Path, earlier: bytes) -> None:
        """Send a stage's files and its newest checkpoint, and then its record.

        The copy calls the stage finished only if its record is still the `earlier` one, from before the run's other
        files were sent.
        """
        record = (stage / _STAGE).read_bytes()
        unfinished = json.dumps(_parse(record) | {"finished": False, "checkpoint": None}).encode()
        there = self._claim(stage)
        sent = _parse(_read(stage / _SENT)).get(self._url, {})
        with ExitStack() as held:
            newest = next(iter(_checkpoints(stage)), None)
            files = held.enter_context(self._held(newest)) if newest else {}
            is_behind = newest and not self._has(self._name(newest), files)
            if is_behind:
                self._store.write(f"{stage.name}/{_STAGE}", unfinished)
            others = [file for file in _files(stage) if file.name not in (_STAGE, _ID, _SENT)]
            others = [file for file in others if not _CHECKPOINT.match(self._name(file))]
            self._send_files(others, there, sent)
            if newest and is_behind:
                self._replace_checkpoint(self._name(newest), files, is_the_only=_whole(there) == [self._name(newest)])
        self._store.write(f"{stage.name}/{_STAGE}", record if record == earlier else unfinished)
        gone = [name for name in sent if not (self._folder / name).exists()]
        self._store.remove(there.intersection(gone))
        (stage / _SENT).write_text(json.dumps({self._url: {name: sent[name] for name in sent if name not in gone}}))
        if newest:
            self._prune(stage, _step(self._name(newest)))

    def _claim(self, stage: Path) -> set[str]:
        """Make the folder of that name in the store this stage's. Returns the names of its files."""
        if not _read(stage / _ID):
            (stage / _ID).write_text(uuid.uuid4().hex)
        ours, there = (stage / _ID).read_bytes(), self._store.names(stage.name)
        if self._store.read(f"{stage.name}/{_ID}") == ours:
            return there
        if there - {f"{stage.name}/{_ID}{PARTIAL}"}:
            self._set_aside(stage.name)
        self._store.write(f"{stage.name}/{_ID}", ours)
        return set()

    def _send_files(self, files: Sequence[Path], there: set[str], sent: dict[str, list[int]]) -> None:
        for file in files:
            try:
                stream = file.open("rb")
            except FileNotFoundError:  # such as the `.ckpt` that a better one has replaced
                continue
            with stream:
                name, status = self._name(file), Path(_path_of(stream)).stat()
                if name not in there or sent.get(name) != [status.st_size, status.st_mtime_ns]:
                    self._store.upload(name, _path_of(stream))
                    sent[name] = [status.st_size, status.st_mtime_ns]

    @contextmanager
    def _held(self, checkpoint: Path) -> Iterator[dict[str, str]]:
        """A path for each of its files that lasts even if training prunes the checkpoint before it has been sent."""
        with ExitStack() as opened:
            manifest = _path_of(opened.enter_context((checkpoint / _MANIFEST).open("rb")))
            names = json.loads(Path(manifest).read_bytes())["files"]
            files = {name: _path_of(opened.enter_context((checkpoint / name).open("rb"))) for name in names}
            if Path(manifest).read_bytes() != _read(checkpoint / _MANIFEST):
                raise FileNotFoundError(f"{checkpoint} was saved again as it was opened")
            yield files | {_MANIFEST: manifest}

    def _has(self, checkpoint: str, files: dict[str, str]) -> bool:
        return self._store.read(f"{checkpoint}/{_MANIFEST}") == Path(files[_MANIFEST]).read_bytes()

    def _replace_checkpoint(self, name: str, files: dict[str, str], *, is_the_only: bool) -> None:
        """Send a checkpoint. If that writes over the store's only one, send a spare copy first.

        A step can be saved twice, as the last one is.
        """
        if is_the_only:
            self._send_checkpoint(f"{name}.spare", files)
        self._send_checkpoint(name, files)

    def _send_checkpoint(self, name: str, files: dict[str, str]) -> None:
        if not self._has(name, files):
            self._remove_checkpoint(name)
            for inside, path in files.items():  # the manifest is the last
                self._store.upload(f"{name}/{inside}", path)

    def _remove_checkpoint(self, name: str) -> None:
        self._store.remove(self._store.names(name) & {f"{name}/{_MANIFEST}"})  # first, so that it is not seen as whole
        self._store.remove_folder(name)

    def _prune(self, stage: Path, newest: int) -> None:
        """Remove the checkpoints that the run folder no longer has, once the `newest` is in the store.

        Milestones stay, since a run that was restored lacks its earlier ones.
        """
        for name in {match[0] for each in self._store.names(stage.name) if (match := _CHECKPOINT.match(each))}:
            if _step(name) <= newest and not (self._folder / name).exists():
                is_milestone = _parse(self._store.read(f"{name}/{_MANIFEST}")).get("milestone")
                if not is_milestone or name.endswith(".spare"):
                    self._remove_checkpoint(name)

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()


def _checkpoints(stage: Path) -> list[Path]:
    """The stage's whole checkpoints, newest first."""
    found = [each for each in stage.glob("checkpoints/step-*") if each.name.removeprefix("step-").isdecimal()]
    return sorted(found, key=lambda each: int(each.name.removeprefix("step-")), reverse=True)


def _whole(names: set[str]) -> list[str]:
    """The checkpoints that have their manifest among the `names` of a store."""
    return [match[0] for name in names if (match := _CHECKPOINT.match(name)) and name == f"{match[0]}/{_MANIFEST}"]


def _step(checkpoint: str) -> int:
    return int(checkpoint.rpartition("step-")[2].partition(".")[0])


def _files(entry: Path) -> list[Path]:
    found = [each for each in (entry, *entry.rglob("*")) if each.is_file()]
    return [each for each in found if each.suffix != PARTIAL]


def _path_of(stream: Any) -> str:
    return f"/dev/fd/{stream.fileno()}"


def _read(file: Path) -> bytes | None:
    return file.read_bytes() if file.is_file() else None


def _parse(content: bytes | None) -> dict[str, Any]:
    try:
        return dict(json.loads(content or b"{}"))
    except (TypeError, ValueError):
        return {}


def _started(run_record: bytes | None) -> str | None:
    """The time of its first start, by which a run is known."""
    return _parse(run_record).get("started")
