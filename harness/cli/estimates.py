"""What `harness estimate` prints."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from harness.commands.estimate import USABLE_SHARE, Estimate, StageEstimate
from harness.errors import PipelineError, one_line

_LEFT_OUT = (
    "Device memory counts tensors: not the CUDA context, NCCL's buffers, kernels' workspaces or fragmentation. "
    "Host memory leaves out Python and its libraries. Sizes are those of the first batches."
)


def parse_size(text: str) -> int:
    try:
        size = int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        size = 0
    if size <= 0 or not text.rstrip().endswith(("B", "b")):
        raise PipelineError(f"--gpu-memory {text} is no size; give a number and a unit, such as 80GB or 24GiB")
    return size


def as_json(estimate: Estimate) -> str:
    stages = {name: _fields(stage) for name, stage in estimate.stages.items()}
    return json.dumps({"name": estimate.name, "world_size": estimate.world_size, "stages": stages}, ensure_ascii=False)


def problems(estimate: Estimate, *, all_of_them: bool) -> str:
    """The text for the standard error: the problems of stages that crashed or, with `all_of_them`, of any stage."""
    return "\n".join(
        f"{stage.figures.crash or ''}\nstage {name}: {stage.figures.problem}".lstrip()
        for name, stage in estimate.stages.items()
        if stage.figures.crash or (all_of_them and stage.figures.problem)
    )


def as_text(estimate: Estimate) -> str:
    lines = [
        f"{one_line(estimate.name)}: rank 0 of {estimate.world_size}, on {'a GPU' if estimate.on_gpu else 'the CPU'}"
    ]
    for name, stage in estimate.stages.items():
        lines += ["", f"stage {name} ({stage.action})", *(f"  {line}" for line in _lines(stage, estimate.gpu_memory))]
    return "\n".join([*lines, "", _LEFT_OUT])


def _fields(stage: StageEstimate) -> dict[str, Any]:
    figures = stage.figures
    parts = {
        "device_bytes": figures.device,
        "host_bytes": figures.host,
        "step_flops": figures.flops,
        "sent_bytes": figures.sent,
        "checkpoint_bytes": figures.checkpoint,
    }
    return {
        "parameters": figures.parameters,
        "trainable_parameters": figures.trainable,
        **{name: None if kinds is None else sum(kinds.values()) for name, kinds in parts.items()},
        "by_kind": parts | {"state_bytes": figures.state},
        "fits": stage.fits,
        "fits_with": [{"overrides": each.overrides, "device_bytes": each.device_bytes} for each in stage.remedies],
        "problem": figures.problem,
        "notes": figures.notes,
    }


def _lines(stage: StageEstimate, gpu_memory: int | None) -> Iterator[str]:
    figures = stage.figures
    if figures.parameters is not None:
        yield f"{'parameters':<26}{figures.parameters:,}, of which {figures.trainable:,} train"
    yield from _table("device memory, at its peak", figures.device)
    if figures.device is None:
        yield from _table("device memory, at least", figures.state)
    yield from _table("host memory", figures.host)
    yield from _table("compute a step", figures.flops, "FLOP")
    yield from _table("sent a step", figures.sent)
    if stage.action == "fit":
        yield from _table("checkpoint, of all ranks", figures.checkpoint)
    yield from (f"note: {note}" for note in figures.notes)
    if figures.problem:
        yield f"incomplete: {figures.problem}"
    if gpu_memory is not None:
        yield from _verdict(stage, gpu_memory)


def _verdict(stage: StageEstimate, gpu_memory: int) -> Iterator[str]:
    room = f"{_amount(gpu_memory)}, of which tensors may take {USABLE_SHARE:.0%}"
    if stage.fits is None:
        yield f"whether it fits {_amount(gpu_memory)} is not known"
    elif stage.fits:
        yield f"fits {room}"
    else:
        yield f"does not fit {room}"
        for remedy in stage.remedies:
            yield f"  it would take {_amount(remedy.device_bytes)} with {' '.join(remedy.overrides)}"
        if not stage.remedies and stage.figures.problem is None:
            yield "  no setting that was tried makes it fit; use smaller samples, a smaller model or adapters"


def _table(title: str, kinds: Mapping[str, int] | None, unit: str = "B") -> Iterator[str]:
    if kinds is not None:
        yield f"{title:<26}{_amount(sum(kinds.values()), unit):>12}"
        for kind, size in sorted(kinds.items(), key=lambda item: -item[1]):
            yield f"  {kind:<24}{_amount(size, unit):>12}"


def _amount(count: float, unit: str = "B") -> str:
    for power, prefix in reversed(list(enumerate("kMGTP", 1))):
        if count >= 1000**power:
            return f"{count / 1000**power:.2f} {prefix}{unit}"
    return f"{count:.0f} {unit}"
