"""The commands, their arguments and their exit status."""

import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from harness.cli import extensions
from harness.errors import PipelineError, one_line, printable
from harness.launch import streams

app = typer.Typer(
    help="Run YAML pipelines on PyTorch Lightning, from one CPU to many multi-GPU nodes.",
    epilog="Exit status: 0 done, 1 the run failed, 2 bad pipeline or usage, 128 + signal when stopped.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

PipelineArgument = Annotated[str, typer.Argument(metavar="PIPELINE", help="A YAML file, or a bundled pipeline's name.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as trainer.devices=4.")]
StageOption = Annotated[str | None, typer.Option(help="The stage; by default the last that trains.")]
Restarts = Annotated[
    int, typer.Option(min=0, metavar="N", help="Continue up to N times after a rank is killed, stalls or raises.")
]


@app.command()
def run(
    pipeline: PipelineArgument,
    overrides: Overrides = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Set the old run folder aside and start anew.")] = False,
    restarts: Restarts = 0,
) -> None:
    """Run a pipeline, or continue it."""
    with _importing():
        from harness.commands import planning
        from harness.commands.run.job import launch
        from harness.launch.fork_server import ForkServer

    read = partial(planning.read, pipeline, overrides or ())
    with ForkServer() as server:
        outcome = launch(read(), fresh=fresh, restarts=restarts, read_again=read, server=server)
    _exit(outcome.status, "" if outcome.echo else outcome.report)


@app.command()
def sweep(
    pipeline: PipelineArgument,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=A,B...", help="Such as model.lr=1e-3,1e-4 seed=0,1.")
    ] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Set each point's old run aside and start anew.")] = False,
    restarts: Restarts = 0,
) -> None:
    """Run a pipeline for each combination of values, or continue that. For a search, use Hydra's sweepers."""
    from harness.cli import runs
    from harness.commands.sweep import sweep

    result = sweep(pipeline, overrides or (), fresh=fresh, restarts=restarts)
    with streams.outlasting_readers():
        typer.echo(f"\n{runs.as_text(result.runs)}")
    _exit(result.status, result.report)


@app.command()
def status(
    folder: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FOLDER]...", help="Run folders, or folders that hold some; by default runs/."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every metric and report.")] = False,
) -> None:
    """List or compare runs: state, step, time left, last metrics, and the settings in which they differ."""
    from harness.cli import runs
    from harness.commands.status import status

    found = status(folder or ())
    typer.echo(runs.as_json(found) if as_json else runs.as_text(found))


@app.command()
def plan(
    pipeline: PipelineArgument,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every group in full.")] = False,
) -> None:
    """Check a pipeline and show its ranks, groups, plugins and batches. Needs no GPU, data or weights."""
    from harness.cli import plans
    from harness.commands import planning

    checked = planning.read(pipeline, overrides or ())
    planned = planning.plan(checked)
    typer.echo(plans.as_json(checked, planned) if as_json else printable(plans.as_text(checked, planned)))


@app.command()
def estimate(
    pipeline: PipelineArgument,
    overrides: Overrides = None,
    stage: Annotated[str | None, typer.Option(help="Only this stage.")] = None,
    steps: Annotated[int, typer.Option(min=2, help="Optimizer steps to run; more if they differ in kind.")] = 2,
    gpu_memory: Annotated[
        str | None, typer.Option(help="Say whether it fits this, such as 80GB. Status 1 if not.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, in bytes and FLOPs.")] = False,
) -> None:
    """Work out memory, FLOPs, traffic and checkpoint size from one rank's step. Needs no GPU."""
    from harness.cli import estimates
    from harness.commands.estimate import estimate

    limit = None if gpu_memory is None else estimates.parse_size(gpu_memory)
    found = estimate(pipeline, overrides or (), only=stage, steps=steps, gpu_memory=limit)
    typer.echo(estimates.as_json(found) if as_json else printable(estimates.as_text(found)))
    _exit(0 if found.ok else 1, estimates.problems(found, all_of_them=as_json))


@app.command()
def verify(
    pipeline: PipelineArgument,
    overrides: Overrides = None,
    stage: StageOption = None,
    steps: Annotated[int, typer.Option(min=1, help="Optimizer steps to compare.")] = 3,
    tolerance: Annotated[float | None, typer.Option(help="Relative; by default 1e-5, or 5e-2 in 16 bits.")] = None,
    dropout: Annotated[bool, typer.Option(help="Without it, dropout is off on both sides.")] = True,
) -> None:
    """Train a few steps on the pipeline's layout and on one process, and compare losses and gradients."""
    from harness.cli.verification import show

    _exit(*show(pipeline, overrides or [], stage, steps, tolerance, dropout))


@app.command()
def export(
    run_folder: Annotated[Path, typer.Argument(metavar="RUN_FOLDER")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder, or a .safetensors or .ckpt file.")],
    overrides: Overrides = None,
    stage: StageOption = None,
    weights: Annotated[str, typer.Option(help="last, best or ema.")] = "last",
    submodule: Annotated[str | None, typer.Option(help="Write only this submodule, as for from_pretrained.")] = None,
) -> None:
    """Write a run's weights so that they load without this package."""
    from harness.commands.export import export

    typer.echo(one_line(f"Wrote {export(run_folder, out, stage, weights, overrides or (), submodule)}"))


@app.command()
def doctor(
    pipeline: Annotated[
        str | None, typer.Argument(metavar="[PIPELINE]", help="Check its ranks and run folder.")
    ] = None,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with the findings of every node.")] = False,
) -> None:
    """Check that this machine can run a job or, under srun or torchrun, the whole allocation. Status 1 if not."""
    from harness.cli import diagnosis
    from harness.commands.doctor import examine

    if pipeline is not None and "=" in pipeline and not Path(pipeline).exists():
        overrides = [pipeline, *(overrides or ())]  # the first argument is an override too
        pipeline = None
    found = examine(pipeline, overrides or ())
    if not found.echo:
        typer.echo(diagnosis.as_json(found) if as_json else printable(diagnosis.as_text(found)))
    raise SystemExit(0 if found.ok else 1)


@app.command()
def plugins(name: Annotated[str | None, typer.Argument(help="Show this plugin's settings.")] = None) -> None:
    """List the installed plugins and their hooks."""
    from harness.cli import listing

    typer.echo(printable(listing.one(name) if name else listing.everything()))


@app.command()
def new_plugin(
    name: Annotated[str, typer.Argument(help="The name that pipelines will list, as in my-plugin.")],
) -> None:
    """Write an installable plugin package, with a test, to a new folder."""
    from harness.cli.scaffold import write

    folder = write(name, Path())
    typer.echo(f"Wrote {folder}. Next:\n  pip install -e ./{folder}\n  pytest {folder}\n  harness plugins {name}")


@contextmanager
def _importing() -> Iterator[None]:
    """A fifth of the time of importing torch and Lightning would go into searching for garbage among what stays."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _exit(status: int, report: str) -> NoReturn:
    if report:
        with streams.outlasting_readers():  # the status must get out even if the report cannot
            sys.stderr.write(printable(f"\n{report}\n" if status != 2 else f"error: {report}\n"))
    raise SystemExit(status)


def main() -> None:
    streams.open_missing()
    # Lets libraries ask whether CUDA is there without starting it.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    try:
        extensions.with_installed(app)(prog_name="harness")
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except PipelineError as error:
        _exit(2, "\nerror: ".join(map(str, error.problems)))
