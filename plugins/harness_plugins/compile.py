"""Regional compilation: `torch.compile` on each of a model's repeated blocks."""

import difflib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import nn

import harness

__all__ = ["Compile"]

log = logging.getLogger(__name__)


class Compile:
    """Compiles a model's repeated blocks in place. Blocks that are alike share their graphs, so depth costs no time.

    Nothing is wrapped, so the keys of the state dict stay as they are, and FSDP2's hooks stay outside of the graphs.

    Args:
        blocks: Names of the classes to compile; by default those that repeat in a trainable list of layers.
        backend: A back end of `torch.compile`.
        mode: Inductor's mode. Those with CUDA graphs are left out, since a block would overwrite the last one's output.
        dynamic: `false` compiles a graph for each shape, `true` one for all, and `null` leaves the choice to torch.
    """

    may_change_on_resume = ("_target_", "blocks", "backend", "mode", "dynamic")

    def __init__(
        self,
        blocks: Sequence[str] | None = None,
        backend: str = "inductor",
        mode: Literal["default", "max-autotune-no-cudagraphs"] = "default",
        dynamic: bool | None = False,
    ) -> None:
        self.blocks, self.backend, self.mode, self.dynamic = blocks, backend, mode, dynamic

    @harness.hookimpl
    def harness_plan(self) -> list[str]:
        known = torch.compiler.list_backends(exclude_tags=())
        if self.backend not in known:
            near = ", ".join(difflib.get_close_matches(self.backend, known, cutoff=0))
            message = f"torch has no back end {self.backend!r}; the nearest are {near}"
            raise harness.PipelineError(message, key="plugins.compile.backend")
        if self.mode != "default" and self.backend != "inductor":
            message = f"only inductor has modes; leave this out, or use it in place of {self.backend!r}"
            raise harness.PipelineError(message, key="plugins.compile.mode")
        what = "repeated blocks" if self.blocks is None else ", ".join(self.blocks)
        return [f"compiles {what} with {self.backend}"]

    # It comes last, so that it finds the blocks as other plugins have left them.
    @harness.hookimpl(trylast=True)
    def harness_transform_model(self, module: LightningModule) -> None:
        blocks = list(_repeated(module) if self.blocks is None else _named(module, self.blocks))
        if not blocks:
            log.warning("compile: nothing is compiled in this stage; name the classes in `plugins.compile.blocks`")
            return
        if self.dynamic is not False:
            log.warning(
                "compile: kernels for dynamic shapes depend on the shapes that came first, "
                "so a resumed run may differ from an unbroken one in its last bits"
            )
        for block in blocks:
            # Dynamo starts no graph in torch's own code, so it would pass over an `nn.TransformerEncoderLayer`.
            if type(block).forward.__module__.startswith("torch.") and "forward" not in vars(block):
                block.forward = partial(_forward, block)
            block.compile(backend=self.backend, mode=self.mode, dynamic=self.dynamic)
        counts = Counter(type(block).__name__ for block in blocks)
        log.info("Compiling %s.", ", ".join(f"{count} x {name}" for name, count in counts.items()))


def _forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Bound by `partial`, unlike in a closure, `block` follows along when the model is copied or pickled."""
    return type(block).forward(block, *args, **kwargs)


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of a list that have layers of their own, and share their class with another member.

    A list that is wholly frozen is left out. It is mostly of an encoder, whose shapes change from layer to layer.
    """
    children = list(module.children())
    is_a_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    counts = Counter(map(type, filter(_has_layers, children))) if is_a_list and _trains(module) else Counter()
    for child in children:
        if counts[type(child)] > 1 and _has_layers(child):
            yield child
        else:
            yield from _repeated(child)


def _has_layers(module: nn.Module) -> bool:
    is_callable = type(module).forward is not nn.Module.forward
    return is_callable and any(True for child in module.children() for _ in child.parameters())


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _named(module: LightningModule, names: Sequence[str]) -> list[nn.Module]:
    submodules = [each for each in module.modules() if each is not module]
    present = {type(each).__name__ for each in submodules}
    for name in [name for name in names if name not in present]:
        near = ", ".join(difflib.get_close_matches(name, present, cutoff=0))
        message = f"no submodule is a {name!r}; the nearest classes are {near}"
        if present.isdisjoint(names):
            raise harness.PipelineError(message, key="plugins.compile.blocks")
        log.warning("compile.blocks: %s", message)
    return [each for each in submodules if type(each).__name__ in names]
