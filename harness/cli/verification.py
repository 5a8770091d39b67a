"""What `harness verify` prints."""

import shutil
import tempfile
from pathlib import Path

import typer

from harness.commands import planning, verify
from harness.launch.supervisor import Outcome


def show(
    source: str, overrides: list[str], name: str | None, steps: int, tolerance: float | None, dropout: bool
) -> tuple[int, str]:
    """Returns the exit status and the closing words."""
    scratch = Path(tempfile.mkdtemp(prefix="harness-verify-"))
    result: list[verify.Step] | Outcome = []
    try:
        pipeline = planning.read(source, [*overrides, f"output_dir={scratch}"])
        stage = verify.choose(pipeline, name)
        typer.echo(f"Training {steps} steps of stage {stage.name} on the pipeline's layout, then on one process.")
        result = verify.compare(pipeline, stage, steps, dropout=dropout)
        if isinstance(result, Outcome):
            return result.status, result.report
        suspects = verify.suspects(stage, scratch)
    finally:
        if not (isinstance(result, Outcome) and result.status == 1):  # its report points to the logs
            shutil.rmtree(scratch)
    if not result:
        return 1, "No optimizer step was made, so there is nothing to compare; check that the loader has batches."
    typer.echo(f"\n{'step':>4}  {'loss':>12}  {'one process':>12}  {'loss diff':>9}  {'gradient diff':>13}")
    for number, step in enumerate(result):
        differences = f"{step.loss_difference:9.1e}  {step.gradient_difference:13.1e}"
        typer.echo(f"{number:>4}  {step.loss:12.7g}  {step.reference_loss:12.7g}  {differences}")
    if tolerance is None:
        tolerance = verify.default_tolerance(stage)
    for number, step in enumerate(result):
        if not (step.loss_difference <= tolerance and step.gradient_difference <= tolerance):
            causes = [f"  - {each}" for each in suspects]
            return 1, "\n".join([_failure(number, step, tolerance), "Likely causes:", *causes])
    typer.echo(f"\nThe layout agrees with one process to {tolerance:g}.")
    return 0, ""


def _failure(number: int, step: verify.Step, tolerance: float) -> str:
    # The whole is beyond the tolerance only if some part is beyond this.
    share = tolerance / max(len(step.gradients), 1) ** 0.5
    first = next((name for name, difference in step.gradients.items() if not difference <= share), None)
    what = f"first in the gradient of {first}" if first else "in the loss alone"
    return f"The layout changes the result by more than {tolerance:g}: at step {number}, {what}."
