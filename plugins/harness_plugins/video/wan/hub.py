"""A name on the Hugging Face hub, resolved once for a run to a revision, and from there to a folder in the cache.

Loaders are given that folder and never the name. With a name, each rank would ask the hub anew, a resume could get
other weights, and diffusers would need the network for sharded weights even when the cache has them all.
"""

import json
import os
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath

from huggingface_hub import hf_hub_download, model_info

import harness

_TIMEOUT = 10
_OTHER_WEIGHTS = (".bin", ".h5", ".msgpack", ".onnx", ".pt", ".pth")


@dataclass(frozen=True)
class Snapshot:
    """One revision of a repository."""

    name: str
    revision: str
    files: list[str] | None
    """All of its files, or `None` if the hub could not be asked for them."""

    def fetch(self, file: str) -> Path:
        """The snapshot's folder, with `file` in it. A file that the cache has needs no network."""
        return _root(hf_hub_download(self.name, file, revision=self.revision), file)

    def fetch_folder(self, subfolder: str) -> None:
        """Download what the cache lacks of `subfolder`. Without a list of files, the cache is taken to be complete."""
        listed = self.files or _list_files(self.name, self.revision) or []
        files = [file for file in listed if PurePosixPath(file).parent == PurePosixPath(subfolder)]
        has_safetensors = any(file.endswith(".safetensors") for file in files)
        for file in files:
            if not (has_safetensors and file.endswith(_OTHER_WEIGHTS)):
                self.fetch(file)


def resolve(name: str, file: str) -> Snapshot:
    """The revision that this run has recorded for `name`. If there is none, the newest is recorded.

    `file` is a small one that the repository has. Where the hub cannot be reached, the newest is the cache's.
    """
    record = _record(name)
    if record is not None and record.exists():
        try:
            return Snapshot(**json.loads(record.read_text(encoding="utf-8")))
        except (TypeError, ValueError):
            raise harness.PipelineError(
                f"{record} is damaged; restore it, or delete it to go on with the newest revision of {name}"
            ) from None
    revision = _root(hf_hub_download(name, file), file).name
    snapshot = Snapshot(name, revision, _list_files(name, revision))
    if record is not None:
        partial = record.with_name(f".{uuid.uuid4().hex}")
        partial.write_text(json.dumps(asdict(snapshot), indent=1) + "\n", encoding="utf-8")
        partial.replace(record)
    return snapshot


def cached(name: str, file: str) -> Path:
    """The folder of the cache's newest snapshot, if it has `file`. This asks no server."""
    return _root(hf_hub_download(name, file, local_files_only=True), file)


def _record(name: str) -> Path | None:
    run_folder = os.environ.get("HARNESS_RUN_FOLDER")
    return Path(run_folder, f"hub-{name.replace('/', '--')}.json") if run_folder else None


def _root(downloaded: str, file: str) -> Path:
    return Path(downloaded).parents[file.count("/")]


def _list_files(name: str, revision: str) -> list[str] | None:
    try:
        return [each.rfilename for each in model_info(name, revision=revision, timeout=_TIMEOUT).siblings or ()]
    except Exception:  # noqa: BLE001 - each version of the hub's client has other classes for a missing network
        return None
