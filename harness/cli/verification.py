"""What `harness verify` prints."""

import math
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import typer

from harness.commands import planning, verify
from harness.launch.supervisor import Outcome

_SPREAD = 4
"""One run is a single draw of the rounding errors, so another may differ by this many times as much."""


def show(
    source: str, overrides: list[str], name: str | None, steps: int, tolerance: float | None, dropout: bool
) -> tuple[int, str]:
    """Run the comparison and print its table. Returns the exit status and the closing words."""
    scratch = Path(tempfile.mkdtemp(prefix="harness-verify-"))
    result: list[verify.Step] | Outcome = []
    rounding: list[verify.Step] | Outcome = []
    try:
        pipeline = planning.read(source, [*overrides, f"output_dir={scratch}"])
        stage = verify.choose(pipeline, name)
        if tolerance is None:
            tolerance = verify.default_tolerance(stage)
        typer.echo(f"Training {steps} steps of stage {stage.name} on the pipeline's layout, then on one process.")
        result = verify.compare(pipeline, stage, steps, dropout=dropout)
        if isinstance(result, Outcome):
            return result.status, result.report
        suspects = verify.suspects(stage, scratch)
        if not all(step.difference <= tolerance for step in result):
            typer.echo("They differ. Training on one process again, to see how much rounding alone changes.")
            rounding = verify.rounding(pipeline, stage, steps, dropout=dropout)
            if isinstance(rounding, Outcome):
                return rounding.status, rounding.report
    finally:
        failed = any(isinstance(each, Outcome) and each.status == 1 for each in (result, rounding))
        if not failed:  # The report of a failure points to the logs.
            shutil.rmtree(scratch)
    if not result:
        return 1, "No optimizer step was made, so there is nothing to compare; check that the loader has batches."
    assert isinstance(rounding, list)
    noise = [step.difference for step in rounding]
    _print_table(result, noise)
    return _verdict(result, noise, tolerance, suspects)


def _print_table(result: Sequence[verify.Step], noise: Sequence[float]) -> None:
    header = f"{'step':>4}  {'loss':>12}  {'one process':>12}  {'loss diff':>9}  {'gradient diff':>13}"
    typer.echo(f"\n{header}  {'rounding':>8}" if noise else f"\n{header}")
    for number, step in enumerate(result):
        differences = f"{step.loss_difference:9.1e}  {step.gradient_difference:13.1e}"
        if number < len(noise):
            differences += f"  {noise[number]:8.1e}"
        typer.echo(f"{number:>4}  {step.loss:12.7g}  {step.reference_loss:12.7g}  {differences}")


def _verdict(
    result: Sequence[verify.Step], noise: Sequence[float], tolerance: float, suspects: Sequence[str]
) -> tuple[int, str]:
    """`noise` is what rounding alone does to each step. It excuses no failure, since a fault may hide in it."""
    beyond = {number: step for number, step in enumerate(result) if not step.difference <= tolerance}
    if not beyond:
        typer.echo(f"\nThe layout agrees with one process to {tolerance:g}.")
        return 0, ""
    for number, step in beyond.items():
        is_rounding = number < len(noise) and step.difference <= _SPREAD * noise[number] < math.inf
        if not is_rounding:
            causes = [f"  - {each}" for each in suspects]
            return 1, "\n".join([_failure(number, step, tolerance), "Likely causes:", *causes])
    most, own = max(step.difference for step in beyond.values()), max(noise[number] for number in beyond)
    return 1, (
        f"The layout cannot be compared to {tolerance:g}. It differs by up to {most:.1e}, but one process differs from "
        f"itself by up to {own:.1e} when its weights change in their last bit.\n"
        "So rounding may explain it, or hide a fault. Compare with trainer.precision=64-true, or raise --tolerance."
    )


def _failure(number: int, step: verify.Step, tolerance: float) -> str:
    # The whole is beyond the tolerance only if some part is beyond this.
    share = tolerance / max(len(step.gradients), 1) ** 0.5
    first = next((name for name, difference in step.gradients.items() if not difference <= share), None)
    what = f"first in the gradient of {first}" if first else "in the loss alone"
    return f"The layout changes the result by more than {tolerance:g}: at step {number}, {what}."
