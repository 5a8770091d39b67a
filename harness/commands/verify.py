"""Training a few steps on a layout and on one process, and comparing them."""

import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from harness.commands import planning
from harness.commands.run.job import launch
from harness.compat.cuda import disable_tf32
from harness.errors import PipelineError
from harness.hookspecs import hookimpl
from harness.launch.cluster import detect
from harness.launch.supervisor import Outcome
from harness.pipeline import CheckpointSettings, Pipeline, Stage, Target
from harness.training import tensors
from harness.training.context import context
from harness.training.fingerprints import has_values

_LOSS = "__loss__"
_MANUAL = ".manual"
_BESIDE_THE_POINT = (
    "min_epochs",
    "min_steps",
    "max_time",
    "callbacks",
    "val_check_interval",
    "fast_dev_run",
    "enable_checkpointing",
)


@dataclass(frozen=True)
class Step:
    loss: float
    reference_loss: float
    gradients: Mapping[str, float]
    """For each parameter, the norm of the difference over the norm of the reference's whole gradient."""

    @property
    def loss_difference(self) -> float:
        return abs(self.loss - self.reference_loss) / max(abs(self.reference_loss), 1e-12)

    @property
    def gradient_difference(self) -> float:
        return math.hypot(*self.gradients.values())

    @property
    def difference(self) -> float:
        """The larger of the two. One that is not a number counts as infinite."""
        both = self.loss_difference, self.gradient_difference
        return math.inf if any(map(math.isnan, both)) else max(both)


def choose(pipeline: Pipeline, name: str | None) -> Stage:
    fits = {stage.name: stage for stage in pipeline.stages if stage.action == "fit"}
    if not fits or (name is not None and name not in fits):
        raise PipelineError(f"verify needs a fit stage; this pipeline has {', '.join(fits) or 'none'}")
    return fits[name or list(fits)[-1]]


def compare(pipeline: Pipeline, stage: Stage, steps: int, *, dropout: bool = True) -> list[Step] | Outcome:
    """`pipeline.output_dir` is scratch space. Returns the outcome of a run that fails."""
    if detect(pipeline).kind != "local":
        raise PipelineError("verify runs on one node; give trainer.num_nodes=1, and start it without torchrun or srun")
    scratch, position = pipeline.output_dir, pipeline.stages.index(stage)
    stages = [replace(each, scratch=True) for each in pipeline.stages]
    earlier = [_shorten(each, 2) if each.action == "fit" else each for each in stages[:position]]
    on_layout = _recorded(_shorten(stages[position], steps), _Recorder(scratch / ".layout", dropout))
    outcome = launch(replace(pipeline, stages=(*earlier, on_layout)), quiet=True)
    if not outcome.status:
        outcome = _on_one_process(pipeline, stage, steps, _Recorder(scratch / ".reference", dropout))
    return outcome if outcome.status else _differences(scratch / ".layout")


def rounding(pipeline: Pipeline, stage: Stage, steps: int, *, dropout: bool = True) -> list[Step] | Outcome:
    """After `compare`: how much one process differs from itself once its weights change in their last bit.

    Another layout adds in another order, which is a change of that size. It shows as a far larger one where a gradient
    is a small difference of large terms, as in distillation.
    """
    folder = pipeline.output_dir / ".nudged"
    outcome = _on_one_process(pipeline, stage, steps, _Recorder(folder, dropout, nudges=True))
    return outcome if outcome.status else _differences(folder)


def _on_one_process(pipeline: Pipeline, stage: Stage, steps: int, recorder: "_Recorder") -> Outcome:
    scratch, position = pipeline.output_dir, pipeline.stages.index(stage)
    pipeline = replace(pipeline, stages=tuple(replace(each, scratch=True) for each in pipeline.stages))
    layout = planning.plan(pipeline)[position].layout
    replicas = len(layout["dp"][0])
    shutil.rmtree(scratch / stage.name)
    alone = _recorded(_shorten(pipeline.stages[position], steps), recorder)
    scaled = {"accumulate_grad_batches": replicas * (stage.trainer.get("accumulate_grad_batches") or 1)}
    if type(limit := stage.trainer.get("limit_train_batches")) is int:
        scaled["limit_train_batches"] = replicas * limit
    if not (scratch / _MANUAL).exists():  # such a module gets the replicas' batches joined into one instead
        alone = replace(alone, trainer={**alone.trainer, **scaled})
    one = pipeline.devices[:1] if isinstance(pipeline.devices, tuple) else 1
    return launch(replace(pipeline, stages=(alone,), devices=one), stands_for=layout, quiet=True)


def default_tolerance(stage: Stage) -> float:
    """The relative difference that rounding alone may cause."""
    return 5e-2 if _computes_in_16_bits(stage) or _gathers_in_16_bits(stage) else 1e-5


def _computes_in_16_bits(stage: Stage) -> bool:
    return "16" in str(stage.trainer.get("precision"))


def _gathers_in_16_bits(stage: Stage) -> bool:
    """Whether FSDP2 rounds the weights on the layout. The one process that it is compared with never does."""
    mesh = stage.plugins.get("mesh")
    return isinstance(mesh, Target) and "16" in str(mesh.get("param_dtype")) and mesh.get("fsdp") > 1


def suspects(stage: Stage, scratch: Path) -> Sequence[str]:
    """Why a layout can change the result, what was seen in this model first."""
    seen = (scratch / ".suspects").read_text().splitlines() if (scratch / ".suspects").exists() else []
    rounding = "`param_dtype: bfloat16` rounds the weights only under FSDP2; try plugins.mesh.param_dtype=null"
    precision = f"precision {stage.trainer.get('precision')} rounds far more than fp32; try trainer.precision=32"
    splitting = (
        "the plan of `tensor_parallel`: what lies between a colwise layer and its rowwise one sees only a part of the "
        "features, which breaks a fused projection such as qkv, and a softmax or a norm over them"
    )
    return [
        *seen,
        *([rounding] if _gathers_in_16_bits(stage) else []),
        *([splitting] if "tensor_parallel" in stage.plugins else []),
        *([precision] if _computes_in_16_bits(stage) else []),
        "a loss or a random draw that depends on the rank; key draws by `context.generator` and `context.batch.places`",
        "a loss that is no mean over samples, or a mask that is not scaled by `context.batch.scale`",
        "draws from the global generator (try --no-dropout), batch statistics, or buffers after their warm-up",
    ]


def _shorten(stage: Stage, steps: int) -> Stage:
    trainer = {name: value for name, value in stage.trainer.items() if name not in _BESIDE_THE_POINT}
    trainer |= {"max_steps": steps, "max_epochs": -1, "limit_val_batches": 0, "logger": False}
    checkpoint = CheckpointSettings(None, 1, allow_pickle=stage.checkpoint.allow_pickle)
    return replace(stage, trainer=trainer, checkpoint=checkpoint, ckpt_path=None)


def _recorded(stage: Stage, recorder: "_Recorder") -> Stage:
    return replace(stage, plugins={**stage.plugins, "verify": recorder})


def _differences(folder: Path) -> list[Step]:
    return [_difference(path, folder.parent / ".reference" / path.name) for path in sorted(folder.iterdir())]


def _difference(ours: Path, reference: Path) -> Step:
    got, expected = safetensors.torch.load_file(ours), safetensors.torch.load_file(reference)
    losses = got.pop(_LOSS).item(), expected.pop(_LOSS).item()
    whole = max(math.hypot(*(_widened(each).norm().item() for each in expected.values())), 1e-12)
    zero = torch.zeros(())
    names = sorted(expected | got, key=lambda name: int(name.partition(" ")[0]))
    gaps = {name: (_widened(got.get(name, zero)) - expected.get(name, zero)).norm().item() for name in names}
    return Step(*losses, {name.partition(" ")[2]: gap / whole for name, gap in gaps.items()})


def _widened(gradient: Tensor) -> Tensor:
    """In double precision. A complex gradient stays complex."""
    return gradient.to(torch.promote_types(gradient.dtype, torch.float64))


class _Recorder(Callback):
    """Writes each step's loss, as a mean over the ranks, and its whole gradients."""

    def __init__(self, folder: Path, dropout: bool, *, nudges: bool = False) -> None:
        self._folder, self._dropout, self._nudges = folder, dropout, nudges
        self._loss = torch.zeros((), dtype=torch.float64)
        self._steps = 0

    @hookimpl
    def harness_callbacks(self) -> list[Callback]:
        return [self]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._dropout:
            _turn_dropout_off(pl_module)
        kinds = {type(each).__name__ for each in pl_module.modules() if _is_suspect(each)}
        if trainer.is_global_zero:
            self._folder.mkdir(exist_ok=True)
            if not pl_module.automatic_optimization:
                (self._folder.parent / _MANUAL).touch()
            lines = [f"the model has {kind} layers, whose result depends on how batches are split\n" for kind in kinds]
            (self._folder.parent / ".suspects").write_text("".join(sorted(lines)))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        disable_tf32()  # here, since a module may turn it on in any earlier hook
        if self._nudges:  # Only now, since a module may copy weights in its own `on_train_start`.
            _nudge(pl_module)
            self._nudges = False

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self._loss += loss.detach().double().cpu().reshape(())

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        context(trainer).groups["world"].all_reduce(self._loss, "mean")
        record: dict[str, Any] = {_LOSS: self._loss}
        stepped = {each for group in optimizer.param_groups for each in group["params"]}
        for number, (name, parameter) in enumerate(tensors.parameters(pl_module).items()):
            gradient = parameter.grad
            if gradient is not None and parameter in stepped:
                whole = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient.to_dense()
                if trainer.is_global_zero:
                    record[f"{number} {name}"] = whole.to("cpu", memory_format=torch.contiguous_format, copy=True)
        if trainer.is_global_zero:
            safetensors.torch.save_file(record, self._folder / f"{self._steps:06d}.safetensors")
        self._steps += 1
        self._loss = torch.zeros((), dtype=torch.float64)


@torch.no_grad()
def _nudge(module: nn.Module) -> None:
    """Move each weight up or down by about its last bit. The global generator is left as it is."""
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        if has_values(parameter) and parameter.is_floating_point() and parameter.element_size() > 1:
            values = tensors.local(parameter)
            signs = torch.randint(2, values.shape, generator=generator, dtype=torch.int8, device="cpu") * 2 - 1
            values.add_(values * signs.to(values.device), alpha=torch.finfo(values.dtype).eps)


def _turn_dropout_off(module: nn.Module) -> None:
    """Turn off dropout layers, and replace torch's dropout functions, which many models call directly.

    This is never undone, since the rank serves `verify` alone.
    """
    for each in module.modules():
        if "Dropout" in type(each).__name__ and hasattr(each, "p"):
            each.p = 0.0  # type: ignore[assignment]
        elif isinstance(each, nn.RNNBase | nn.MultiheadAttention):
            each.dropout = 0.0
    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"):
        setattr(nn.functional, name, lambda input, *_, **__: input)
    attend = nn.functional.scaled_dot_product_attention

    def without_dropout(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0, *args: Any, **kwargs: Any
    ) -> Tensor:
        return attend(query, key, value, attn_mask, 0.0, *args, **kwargs)

    nn.functional.scaled_dot_product_attention = without_dropout


def _is_suspect(module: nn.Module) -> bool:
    name = type(module).__name__
    return module.training and ("BatchNorm" in name or ("Dropout" in name and getattr(module, "p", 0) > 0))
