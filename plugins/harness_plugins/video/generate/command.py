"""The command itself: its arguments, the pipeline that they stand for, and the file that comes of it."""

import logging
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import harness
from harness_plugins.video.generate.request import NAME, Generation
from harness_plugins.video.generate.source import Source, as_text, find_source

STAGE = "generate"
_OVERRIDE = re.compile(r"(seed|(model|data|trainer|plugins)(\.\w+)+)=")


def generate(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A run folder, an export, or a Wan pipeline.")],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What the video shows; ' | ' separates shots.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The mp4 file to write.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[key=value ...]", help="Such as seed=1 or model.rollout.frames=161.")
    ] = None,
    image: Annotated[Path | None, typer.Option(help="Start from this image.")] = None,
    clip: Annotated[Path | None, typer.Option(help="Continue this video from its end.")] = None,
    stage: Annotated[str | None, typer.Option(help="The stage of a run folder; by default the last trained.")] = None,
    weights: Annotated[str | None, typer.Option(help="Of a run folder: last (the default), best or ema.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace FILE if it exists.")] = False,
) -> None:
    """Make a video from a prompt, an image or a clip."""
    if _OVERRIDE.match(prompt):
        raise harness.PipelineError(f"{prompt} is a setting, and no prompt; put a prompt before it, or '' for none")
    output = output.expanduser().absolute()
    _check_files(output, overwrite, image, clip)
    found = find_source(source, stage, weights)
    pipeline = _pipeline(found, prompt, image, clip)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        # Beside the output, so that a folder that cannot be written shows now, and the video arrives in one rename.
        scratch = tempfile.TemporaryDirectory(prefix=".generate-", dir=output.parent)
    except OSError as error:
        raise harness.PipelineError(f"cannot write in {output.parent} ({error.strerror}); name another file") from None
    with scratch as folder:
        for record in found.hub_records:
            shutil.copy(record, folder)
        _run({**pipeline, "output_dir": as_text(folder)}, overrides or [], found).replace(output)
    typer.echo(f"Wrote {output}")


def _check_files(output: Path, overwrite: bool, image: Path | None, clip: Path | None) -> None:
    if output.suffix.lower() != ".mp4" or output.is_dir():
        raise harness.PipelineError(f"the video is an mp4 file, and {output} is none; name one such as video.mp4")
    if output.exists() and not overwrite:
        raise harness.PipelineError(f"{output} exists; name another file, or add --overwrite")
    if image is not None and clip is not None:
        raise harness.PipelineError("a video has one start; give --image or --clip, not both")
    for path in filter(None, (image, clip)):
        if not path.expanduser().is_file():
            raise harness.PipelineError(f"there is no file {path}; name one that exists")


def _pipeline(source: Source, prompt: str, image: Path | None, clip: Path | None) -> dict[str, Any]:
    data: dict[str, Any] = {"_target_": "harness_plugins.video.generate.request.Request", "prompt": prompt}
    keeps_shape = source.has_other_ratios and (image or clip) and len(source.size) == 2
    data |= {"usual_size": [source.size["height"], source.size["width"]]} if keeps_shape else source.size
    data |= {name: str(path.expanduser()) for name, path in (("image", image), ("clip", clip)) if path is not None}
    rollout = source.rollout | {"given": int(bool(image or clip)), "compare": False}
    return {
        "name": STAGE,
        "plugins": {"video": {}, **source.plugins},
        "model": source.model | {"rollout": rollout},
        "data": as_text(data),
        "trainer": {"devices": 1, "precision": source.precision, "logger": False, "enable_progress_bar": False},
        "stages": {STAGE: {"action": "predict", **source.weights}},
    }


def _run(pipeline: dict[str, Any], overrides: list[str], source: Source) -> Path:
    """Run the pipeline, and return the video's path.

    The launcher's own messages would name a folder that is about to go, so they are held back.
    """
    if any(each.partition("=")[0] == "output_dir" for each in overrides):
        raise harness.PipelineError("this command keeps no run folder; name the video with -o", key="output_dir")
    logging.disable(logging.INFO)
    try:
        return harness.run(pipeline, overrides, plugins={STAGE: Generation(source, overrides)}) / STAGE / f"{NAME}.mp4"
    except harness.PipelineError as error:
        # The user has never seen this pipeline or its plugin, so their names would explain nothing.
        raise harness.PipelineError(
            replace(
                each,
                where=each.where if str(each.where).startswith("override") else None,
                key=None if each.key == f"plugins.{STAGE}" else each.key,
            )
            for each in error.problems
        ) from None
    except RuntimeError as failure:  # It holds the report of the rank that failed.
        typer.echo(failure, err=True)
        raise typer.Exit(1) from None
    finally:
        logging.disable(logging.NOTSET)
