"""A stage's `code.json`: which code ran it, and whether that has changed since."""

import hashlib
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pydantic

from harness.errors import first_few, one_line
from harness.pipeline import Stage
from harness.records import git, modules
from harness.records.modules import Module
from harness.records.repeating import repeating
from harness.training.checkpoints.folder import listed, step_of
from harness.training.files import read_json, write_json

CODE_RECORD = "code.json"
FORMAT = 1

_LOOK_EVERY = 0.5
"""Seconds between two looks for modules that the stage has imported on its way, as in `setup`."""
_SHOWN_FILES = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Version:
    """The code that ran a stage from one step on. The keys are stored, so none may be renamed."""

    from_step: int
    git: git.Checkout | None
    modules: dict[str, Module]

    @property
    def hash(self) -> str:
        """A digest of the modules, which does not depend on where the project lies."""
        lines = sorted(f"{name} {module.sha256}\n" for name, module in self.modules.items())
        return hashlib.sha256("".join(lines).encode(errors="backslashreplace")).hexdigest()


class Code:
    """The user's code as this process runs it. Make it early, since files and commits change while a run goes on."""

    def __init__(self, stages: Sequence[Stage], folders: Sequence[Path]) -> None:
        """`folders` are where the repository is looked for if the models' classes lie in none."""
        targets = [target for stage in stages for target in (stage.model, stage.data) if target]
        homes = [str(getattr(target.cls, "__module__", "")) for target in targets]
        self._packages = {home.partition(".")[0] for home in homes}
        found = modules.imported(self._packages)
        own = [found[name].file for name in (*homes, "__main__") if name in found]
        places = [*(Path(file).parent for file in own if "-packages/" not in file), *folders]
        self._git = git.checkout(dict.fromkeys(places), [module.file for module in found.values()])

    def changes(self, stage_folder: Path) -> str | None:
        """The files that differ from those which last ran the stage, as words for a message."""
        versions = _effective(_read(stage_folder), stage_folder)
        if not versions:
            return None
        last, now = versions[-1], modules.imported(self._packages)
        # A module that is new or gone needs no mention: the file that imports it has changed too, or a setting has.
        pairs = [(old, now.get(name) or modules.on_disk(name, old.file)) for name, old in last.modules.items()]
        files = sorted({_shown(new.file) for old, new in pairs if new and new.sha256 != old.sha256})
        if not files:
            return None
        commit = f" (it ran at commit {last.git.commit[:10]})" if last.git else ""
        return f"{first_few(files, _SHOWN_FILES)}{commit}"

    @contextmanager
    def recording(self, stage_folder: Path) -> Iterator[None]:
        """Keep `code.json` up to date while rank 0 runs the stage. Warns if other code has trained its first steps."""
        step = _last_step(stage_folder)
        earlier = _effective(_read(stage_folder), stage_folder) if step else []
        current = Version(step, self._git, {})
        if earlier and (changes := self.changes(stage_folder)):
            message = "The code has changed since stage %s trained its first %d steps, which stay as they are: %s."
            log.warning(message, stage_folder.name, step, changes)
        elif earlier:
            current = earlier.pop()
        known_modules = 0

        def update() -> None:
            nonlocal current, known_modules
            count = len(sys.modules)
            if count != known_modules:
                current = replace(current, modules=current.modules | modules.imported(self._packages))
                _write(stage_folder, [*earlier, current])
                known_modules = count

        update()
        try:
            with repeating(update, _LOOK_EVERY):
                yield
        finally:
            with suppress(OSError):  # as on a full disk, whose report matters more
                update()
                _write(stage_folder, _effective([*earlier, current], stage_folder))


def _effective(versions: list[Version], stage_folder: Path) -> list[Version]:
    """`versions` without those that were started on the stage but trained no step that a checkpoint holds."""
    step = _last_step(stage_folder)
    return [version for version in versions if version.from_step < step or version.from_step == 0]


def _last_step(stage_folder: Path) -> int:
    return max(map(step_of, listed(stage_folder)), default=0)


def _read(stage_folder: Path) -> list[Version]:
    content = read_json(stage_folder / CODE_RECORD) or {}
    try:
        return pydantic.TypeAdapter(list[Version]).validate_python(content.get("versions"))
    except pydantic.ValidationError:
        if (stage_folder / CODE_RECORD).exists():
            log.warning("%s is damaged, so it is not known whether the code has changed.", stage_folder / CODE_RECORD)
        return []


def _write(stage_folder: Path, versions: Sequence[Version]) -> None:
    rows = [{"hash": version.hash, **asdict(version)} for version in versions]
    content = {"format": FORMAT, "versions": rows}
    if read_json(stage_folder / CODE_RECORD) != content:
        write_json(stage_folder / CODE_RECORD, content)


def _shown(file: str) -> str:
    return one_line(file.removeprefix(f"{Path.cwd()}/"))
