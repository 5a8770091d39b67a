"""Copying a run, or weights, from a URL to this machine."""

import logging
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec

from harness.errors import PipelineError
from harness.pipeline import Pipeline
from harness.records.ownership import LOCK, RUN_RECORD
from harness.training.checkpoints import folder as checkpoints
from harness.training.checkpoints.sources import STAGE_RECORD, locate
from harness.training.files import set_aside

_MANIFEST = re.compile(rf"(?P<name>.*?step-\d+)(\.spare)?/{checkpoints.MANIFEST}")
"""A mirror keeps a spare copy of its only checkpoint while it writes that one anew."""
_FOR_WEIGHTS = (".json", ".ckpt", ".safetensors")

log = logging.getLogger(__name__)


def download_run(url: str, folder: str | Path) -> bool:
    """Copy the run at an fsspec `url` into `folder`, with the newest whole checkpoint of each stage.

    Returns whether there is a run at `url`. Raises `PipelineError` if the store cannot be read, or if `folder` has
    other files of the same names.
    """
    folder = Path(folder)
    staging = folder / ".download.partial"
    with _reading(url) as (store, root):
        try:
            store.cat_file(f"{root}/{RUN_RECORD}")
        except FileNotFoundError:
            return False
        _download(store, root, staging, lambda name: name != LOCK)
    files = [each.relative_to(staging) for each in staging.rglob("*") if each.is_file()]
    if taken := next((each for each in files if (folder / each).exists()), None):
        shutil.rmtree(staging)
        raise PipelineError(f"the run at {url} has a {taken}, and so has {folder}; download it to an empty folder")
    # The records come last, since it is by them that a folder counts as a run's.
    for each in sorted(files, key=lambda each: each.name in (STAGE_RECORD, RUN_RECORD)):
        (folder / each).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(staging / each, folder / each)
    shutil.rmtree(staging)
    return True


def download_weights(pipeline: Pipeline) -> None:
    """Fetch what `weights_from` names by URL into the run folder, unless an earlier start has done so."""
    for stage in pipeline.stages:
        for each in stage.weights_from:
            target = pipeline.output_dir / each.source
            if each.url is None or target.exists():
                continue
            staging = target.with_name(f"{target.name}.partial")
            staging.parent.mkdir(exist_ok=True)
            try:
                _download_source(each.url, staging)
            except PipelineError as error:
                raise pipeline.locate(PipelineError(str(error), key=each.key), stage) from None
            staging.rename(target)


def _download_source(url: str, target: Path) -> None:
    with _reading(url) as (store, root):
        log.info("Downloading %s.", url)
        if store.info(root)["type"] == "file":
            store.get_file(root, str(target))
        else:
            is_checkpoint = store.exists(f"{root}/{checkpoints.MANIFEST}")
            _download(store, root, target, lambda name: is_checkpoint or name.endswith(_FOR_WEIGHTS))
            try:
                locate(target.name, target.parent)
            except PipelineError:  # it must not be kept, since the source may have some by the next command
                shutil.rmtree(target)
                raise PipelineError(
                    f"{url} holds no whole checkpoint and no safetensors; name a run that has saved one, or a file"
                ) from None


@contextmanager
def _reading(url: str) -> Iterator[tuple[Any, str]]:
    try:
        yield fsspec.url_to_fs(url.rstrip("/"), skip_instance_cache=True)
    except PipelineError:
        raise
    except FileNotFoundError as error:
        raise PipelineError(f"there is nothing at {url} ({error}); check the URL") from error
    except Exception as error:  # each store's library has exceptions of its own
        raise PipelineError(
            f"cannot download {url} ({type(error).__name__}: {error}); check the URL, the store and the credentials"
        ) from error


def _download(store: Any, root: str, target: Path, wanted: Callable[[str], bool]) -> None:
    """Copy each stage's newest whole checkpoint under `root`, and the `wanted` ones of the other files."""
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    names = [name.removeprefix(f"{root}/") for name in store.find(root) if name.startswith(f"{root}/")]
    # An object store takes any text for a name, even one that as a path would lead out of `target`.
    names = [name for name in names if not name.startswith("/") and ".." not in name.split("/")]
    names = [name for name in names if ".old-" not in name.partition("/")[0]]

    def get(sources: list[str], places: list[str]) -> None:
        for name in places:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
        if sources:
            store.get([f"{root}/{name}" for name in sources], [str(target / name) for name in places])

    others = [name for name in names if not re.search(rf"(^|/){checkpoints.CHECKPOINTS}/step-\d+(\.[^/]*)?/", name)]
    plain_files = list(filter(wanted, others))
    get(plain_files, plain_files)
    damaged: dict[Path, str] = {}
    for match in sorted(filter(None, map(_MANIFEST.fullmatch, set(names) - set(others))), key=_step, reverse=True):
        place, source = target / match["name"], str(PurePosixPath(match[0]).parent)
        if checkpoints.listed(place.parent.parent):
            continue
        inside = [name.removeprefix(source) for name in names if name.startswith(f"{source}/")]
        get([source + name for name in inside], [match["name"] + name for name in inside])
        if problem := checkpoints.damage(place):
            log.warning("%s/%s is damaged (%s), so the one before it is taken.", root, source, problem)
            damaged[place.parent.parent] = problem
            set_aside(place, "damaged")  # it shows that this folder is not simply behind the copy
    if lost := next((stage for stage in damaged if not checkpoints.listed(stage)), None):
        where = PurePosixPath(root, lost.relative_to(target))
        raise PipelineError(f"every checkpoint of {where} is damaged ({damaged[lost]}); restore one, or remove them")


def _step(manifest: re.Match[str]) -> int:
    return checkpoints.step_of(Path(manifest["name"]))
