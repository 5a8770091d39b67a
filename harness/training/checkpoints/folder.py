"""Checkpoints on disk: their names, their manifests, and whether they are whole."""

import json
import zlib
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import pydantic

from harness.errors import PipelineError
from harness.training.files import read_json, write_json

FORMAT = 1
CHECKPOINTS = "checkpoints"
MANIFEST = "manifest.json"
STATE = "state.pt"
TENSORS = "tensors"
INDEX = f"{TENSORS}/.metadata"
PLUGINS = "plugins"
PLACEHOLDER = "__tensor__"
"""The key that marks, in `state.pt`, where a tensor of `tensors/` belongs."""


@dataclass(frozen=True)
class Manifest:
    """A checkpoint's `manifest.json`, which is written last."""

    format: int
    id: str
    step: int
    world_size: int
    logged_step: int
    metrics_bytes: int
    """How much of `metrics.jsonl` was written before this checkpoint."""
    files: dict[str, list[int]]
    """The size and CRC-32 of each file."""
    stage_folder: list[str] = field(default_factory=list)
    """Where the stage was, as given and with links resolved. Paths in the state are followed from there."""
    milestone: bool = False
    """Whether it is exempt from pruning."""

    @classmethod
    def read(cls, checkpoint: Path) -> "Manifest":
        """Raises `ValueError` or `OSError` for a damaged one."""
        content = json.loads((checkpoint / MANIFEST).read_text())
        if isinstance(content, dict) and isinstance(content.get("format"), int) and content["format"] > FORMAT:
            raise PipelineError(
                f"{checkpoint} has checkpoint format {content['format']}, and this version reads up to {FORMAT}; "
                "upgrade lightning-harness"
            )
        try:
            manifest = pydantic.TypeAdapter(cls).validate_python(content)
        except pydantic.ValidationError:
            raise ValueError("it is not a manifest") from None
        if STATE not in manifest.files:
            raise ValueError(f"it does not list {STATE}")
        return manifest

    def write(self, checkpoint: Path) -> None:
        stage = checkpoint.absolute().parent.parent
        names = dict.fromkeys([str(stage), str(stage.parent.resolve() / stage.name)])
        write_json(checkpoint / MANIFEST, asdict(replace(self, stage_folder=list(names))))


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is a checkpoint's folder, be it whole or not."""
    return (path / MANIFEST).is_file() or (path / INDEX).is_file()


def is_placeholder(value: object) -> bool:
    return type(value) is dict and PLACEHOLDER in value


def path_for(stage_folder: Path, step: int) -> Path:
    return stage_folder / CHECKPOINTS / f"step-{step:08d}"


def own_state(checkpoint: Path, rank: int) -> Path:
    return checkpoint / f"rank-{rank}.pt"


def listed(stage_folder: Path) -> list[Path]:
    """A stage's checkpoints, oldest first. Those that are being written or were set aside have a suffix."""
    found = [path for path in (stage_folder / CHECKPOINTS).glob("step-*") if path.name[5:].isdecimal()]
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def is_milestone(checkpoint: Path) -> bool:
    return bool((read_json(checkpoint / MANIFEST) or {}).get("milestone"))


def measure(file: Path) -> list[int]:
    size = checksum = 0
    with file.open("rb") as stream:
        while chunk := stream.read(2**22):
            size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
    return [size, checksum]


def damage(checkpoint: Path, part: int = 0, parts: int = 1, *, only: Collection[str] | None = None) -> str | None:
    """What is wrong with a checkpoint, or with `only` those files. Ranks share the reading by taking one of `parts`."""
    try:
        files = Manifest.read(checkpoint).files
    except PipelineError:
        raise
    except (OSError, ValueError) as error:
        return f"{MANIFEST} cannot be read ({error})"
    for name in sorted(files if only is None else only)[part::parts]:
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if measure(checkpoint / name) != files.get(name):
            return f"{name} does not match its checksum"
    return None
