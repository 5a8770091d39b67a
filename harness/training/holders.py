"""Which of the user's objects hold state that a resume must restore, and which attributes of each."""

import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler
from torchmetrics import Metric

from harness.compat import modules
from harness.training.plain import SCALARS

STRUCTURE = "(its layers or hooks)"
STATE = "(its state dict)"
"""Of a network or an optimizer that Lightning does not know of, such as an average that a callback keeps."""

_MOST_PARTS, _DEEPEST, _MOST_IN_A_GRAPH = 64, 4, 1024
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_LIBRARIES = ("harness", "harness_plugins", "lightning", "torch", "torchmetrics", "builtins")
_OF_THE_TRAINER = (
    *("accumulate_grad_batches", "gradient_clip_val", "check_val_every_n_epoch", "val_check_interval"),
    *("limit_train_batches", "limit_val_batches", "log_every_n_steps"),
)
_OF_LIGHTNING = {*vars(LightningModule()), *vars(LightningDataModule()), "forward", "log", "log_dict"} - {"training"}


class Slot(NamedTuple):
    """One attribute."""

    holder: Any
    name: str
    value: Any

    def put(self, value: Any) -> None:
        if self.name == STATE and isinstance(self.holder, nn.Module):
            self.holder.load_state_dict(value, strict=False)
        elif self.name == STATE:
            self.holder.load_state_dict(value)
        elif isinstance(self.holder, nn.Module):
            setattr(self.holder, self.name, value)  # it may be a buffer
        else:
            (self.holder if isinstance(self.holder, dict) else vars(self.holder))[self.name] = value


class Walk:
    """One pass over the `roots`, their submodules and the objects within them. Each is met once, by a dotted path."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots, self._seen = roots, set(map(id, roots.values()))
        module, trainer = roots["module"], roots["trainer"]
        assert isinstance(module, LightningModule)
        assert isinstance(trainer, Trainer)
        self._seen |= {id(each.scheduler) for each in trainer.lr_scheduler_configs}
        self._saved = set(map(id, (*module.modules(), *module.parameters(), *module.buffers(), *trainer.optimizers)))
        self._own_packages = {_package(each) for each in (module, roots.get("datamodule"))}

    def holders(self, under: str) -> Iterator[tuple[str, object, dict[str, Any]]]:
        """Yield each object with its path and its attributes, for the roots whose names start with `under`."""
        for name, root in self._roots.items():
            if name.startswith(under):
                yield from self._from(name, root, _DEEPEST, within=None)

    def _from(self, path: str, holder: Any, depth: int, within: object) -> Iterator[tuple[str, object, dict[str, Any]]]:
        own = _attributes(holder)
        is_a_part = isinstance(within, nn.Module) and holder in within.children()
        if isinstance(holder, nn.Module | Optimizer) and id(holder) not in self._saved and not is_a_part:
            own[STATE] = self._state_of(holder)
        yield path, holder, own
        children = holder.named_children() if isinstance(holder, nn.Module) else ()
        inner: dict[str, tuple[object, int]] = {name: (child, depth) for name, child in children}
        if isinstance(holder, LightningModule | LightningDataModule):
            inner["hparams"] = (holder.hparams, 0)
        for name, value in own.items() if depth else ():
            inner |= {key: (each, depth - 1) for key, each in _with_parts(name, value) if self._is_followed(each)}
        for name, (each, deeper) in inner.items():
            if id(each) not in self._seen and not isinstance(each, Metric):
                self._seen.add(id(each))
                yield from self._from(f"{path}.{name}", each, deeper, holder)

    def _state_of(self, holder: nn.Module | Optimizer) -> dict[str, Any]:
        if isinstance(holder, Optimizer):
            return holder.state_dict()
        state = holder.state_dict(keep_vars=True).items()
        return {key: each.detach() for key, each in state if isinstance(each, Tensor) and id(each) not in self._saved}

    def _is_followed(self, value: object) -> bool:
        """Whether to look into `value`: the user's own helpers and a few of torch's, but no other library's objects."""
        if isinstance(value, nn.Module):  # the module's own are met as its children
            return id(value) not in self._saved
        if isinstance(value, Optimizer):
            return type(value).state_dict is Optimizer.state_dict and not isinstance(value, LightningOptimizer)
        if isinstance(value, Dataset | LRScheduler | Namespace | SimpleNamespace):
            return True
        others = (type, FunctionType, MethodType, ModuleType, Callback, Sampler, DataLoader, Trainer, Tensor)
        if isinstance(value, others) or not hasattr(value, "__dict__") or _package(value) in _LIBRARIES:
            return False
        return is_local(value) or _package(value) in self._own_packages


def is_local(value: object) -> bool:
    """Whether its class is from the user's project rather than from an installed library."""
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    return _package(value) == "__main__" or (file is not None and not file.startswith(_INSTALLED))


def _package(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _with_parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    yield name, value
    if isinstance(value, list | tuple | dict) and name != STATE and len(value) <= _MOST_PARTS:
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, int | str):
                yield f"{name}[{key}]", part


def _attributes(holder: Any) -> dict[str, Any]:
    """The attributes of one object, less those that torch and Lightning look after."""
    if isinstance(holder, Trainer):
        return {name: getattr(holder, name) for name in _OF_THE_TRAINER}
    found = dict(holder) if isinstance(holder, dict) else dict(getattr(holder, "__dict__", {}))
    if isinstance(holder, nn.Module):
        found = modules.plain_attributes(holder) | {STRUCTURE: modules.Structure.of(holder)}
    if isinstance(holder, Optimizer):  # private ones are torch's, and the others are in its state
        found = {name: value for name, value in found.items() if name[0] != "_" and isinstance(value, SCALARS)}
    if isinstance(holder, IterableDataset) and hasattr(holder, "load_state_dict") and not is_local(holder):
        # A library's stream restores itself, but leaves its epoch to a hook that calls `set_epoch`.
        found = {name: value for name, value in found.items() if "epoch" in name}
    managed = _OF_LIGHTNING if isinstance(holder, LightningModule | LightningDataModule | Callback) else set()
    if isinstance(holder, Callback):
        managed = managed | _used_by_lightning(holder)
    return {
        name: value
        for name, value in found.items()
        if isinstance(name, str) and "." not in name and name not in managed
        # An activation, or a weight that is derived from others, is made again by the next forward pass.
        if not (isinstance(value, Tensor) and value.grad_fn is not None and value.numel() > _MOST_IN_A_GRAPH)
    }


def _used_by_lightning(callback: Callback) -> set[str]:
    """The attributes that a callback's base classes from Lightning use. They save those themselves."""
    bases = [
        each for each in type(callback).__mro__ if each.__module__.startswith("lightning.") and each is not Callback
    ]
    methods = [each for base in bases for each in vars(base).values() if isinstance(each, FunctionType)]
    return {name for method in methods for name in method.__code__.co_names}
