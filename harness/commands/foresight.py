"""Mistakes in a stage that its classes and settings show, and that would otherwise surface only when its turn comes.

Nothing of the user's is built here, so whatever their code could still put right is given the benefit of the doubt.
"""

import inspect
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.callbacks import (
    Checkpoint,
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    ProgressBar,
    Timer,
)
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from harness.discovery import hooks_of
from harness.errors import Problem
from harness.manager import Hooks, build_plugins
from harness.pipeline import Pipeline, Stage, Target, Weights
from harness.pipeline.arguments.target import class_of, holds_target
from harness.trainer.checks import plugins_callbacks
from harness.training.checkpoints.folder import CHECKPOINTS
from harness.training.lightning.quiet import quietly

_LOOPS = {
    "fit": ("training_step", "train"),
    "validate": ("validation_step", "val"),
    "test": ("test_step", "test"),
    "predict": ("predict_step", "predict"),
}
_CHEAP_CALLBACKS = (ModelCheckpoint, EarlyStopping, Timer, GradientAccumulationScheduler)
"""Lightning's own, whose constructors check their arguments and do nothing else."""


def problems(pipeline: Pipeline, stage: Stage) -> Iterator[Problem]:
    if stage is not pipeline.stages[0]:
        yield from _missing_methods(stage)
    yield from _refused_arguments(stage)
    for each in stage.weights_from:
        if message := _missing_weights(pipeline, stage, each):
            yield Problem(message, each.key)
    own = pipeline.output_dir / stage.name / CHECKPOINTS
    if stage.ckpt_path and stage.action == "fit" and stage.ckpt_path.is_dir():
        start = stage.ckpt_path.resolve()
        if start.is_relative_to(own.resolve()) or start in (own.parent.resolve(), pipeline.output_dir.resolve()):
            remedy = "to go back to it, give the new run output_dir=NEW_FOLDER; to continue, leave `ckpt_path` out"
            yield Problem(f"names this stage's own checkpoint; {remedy}", "ckpt_path")


def doubts(pipeline: Pipeline, stage: Stage) -> list[str]:
    """Warnings for the first stage, in which a missing method is no error.

    It wastes no training there, and a mere stub of a model serves to plan a layout.
    """
    return [each.message for each in _missing_methods(stage)] if stage is pipeline.stages[0] else []


def _missing_methods(stage: Stage) -> Iterator[Problem]:
    step, loop = _LOOPS[stage.action]
    classes = map(class_of, stage.plugins.values())
    if any(not isinstance(cls, type) or "harness_transform_model" in hooks_of(cls) for cls in classes):
        return
    needs = f"the stage {stage.name!r} needs to {stage.action}"
    wanted = [step, *(["configure_optimizers"] if stage.action == "fit" and not stage.optimizer else [])]
    for name in wanted:
        falls_back = name == "predict_step" and not _lacks(stage.model, "forward", LightningModule)
        if _lacks(stage.model, name, LightningModule) and not falls_back:
            yield Problem(f"{stage.model.cls.__name__} has no `{name}`, which {needs}; add one", "model")
    # As in Lightning, the module's loaders do not count once there is a data module.
    owner, key = (stage.data, "data") if stage.data else (stage.model, "model")
    name, base = f"{loop}_dataloader", LightningDataModule if stage.data else LightningModule
    if stage.trainer.get(f"limit_{loop}_batches") != 0 and _lacks(owner, name, base):
        remedy = "add one" if stage.data else "add one, or give the stage a `data`"
        yield Problem(f"{owner.cls.__name__} has no `{name}`, which {needs}; {remedy}", key)


def _lacks(target: Target, name: str, base: type) -> bool:
    """Whether it is certain that what `target` builds has only Lightning's placeholder for the method `name`."""
    cls = target.cls
    if not isinstance(cls, type) or getattr(cls, name, None) is not getattr(base, name):
        return False
    # A method can also be given to the instance, as in `self.test_step = self.validation_step`.
    assigns = re.compile(rf"\.{name}\b|\bsetattr\b|\b__new__\b|\b__class__\b|\b__dict__\b")
    try:
        return not any(assigns.search(inspect.getsource(each)) for each in cls.__mro__ if each not in base.__mro__)
    except (OSError, TypeError):  # there is no source, as in a notebook
        return False


def _refused_arguments(stage: Stage) -> Iterator[Problem]:
    callbacks = stage.trainer.get("callbacks") or ()
    for each in callbacks:
        if isinstance(each, Target) and each.cls in _CHEAP_CALLBACKS and not each.partial:
            yield from _try_out(each, "trainer.callbacks")
    if stage.optimizer and stage.optimizer.cls.__module__.startswith("torch.optim."):
        yield from _try_out(stage.optimizer, "optimizer", [torch.zeros(2, 2, requires_grad=True)])
    for switch, base in (("enable_checkpointing", Checkpoint), ("enable_progress_bar", ProgressBar)):
        found = [cls for cls in map(class_of, callbacks) if isinstance(cls, type) and issubclass(cls, base)]
        if found and stage.trainer.get(switch) is False:
            yield Problem(f"is false, but the callbacks hold a {found[0].__name__}; remove one", f"trainer.{switch}")


def _try_out(target: Target, key: str, *supplied: Any) -> Iterator[Problem]:
    if holds_target([dict(target.arguments), target.args]):
        return
    try:
        with quietly(), warnings.catch_warnings(action="ignore"):
            target.cls(*target.args, *supplied, **target.arguments)
    except (MisconfigurationException, RuntimeError, TypeError, ValueError) as error:
        yield Problem(f"{target.cls.__name__} refuses its arguments: {error}", key)


def _missing_weights(pipeline: Pipeline, stage: Stage, weights: Weights) -> str | None:
    pick, path = weights.pick, pipeline.output_dir / weights.source
    if isinstance(weights.source, Path) and path.suffix == ".safetensors" and pick != "last":
        return f"{path} holds one set of weights; leave out `:{pick}`"
    source = next((each for each in pipeline.stages if path == pipeline.output_dir / each.name), None)
    if source is None:
        return None
    names = [each.name for each in pipeline.stages]
    if names.index(source.name) >= names.index(stage.name):
        return f"the stage {source.name!r} has not run by then; name an earlier stage, or reorder them"
    if source.action != "fit":
        return f"the stage {source.name!r} does not train, so it saves no weights; name one whose action is `fit`"
    callbacks = None if pick == "last" else _callbacks(source)
    if callbacks is None or any(_may_offer(each, pick) for each in callbacks):
        return None
    remedy = {
        "best": "give it a ModelCheckpoint that has a `monitor`",
        "ema": "add `ema:` to its `plugins`",
    }.get(pick, "use `best`, `ema`, or the `state_key` of a callback that keeps weights")
    return f"the stage {source.name!r} keeps no {pick!r} weights; {remedy}, or leave out `:{pick}`"


def _callbacks(stage: Stage) -> list[Any] | None:
    """The callbacks that the stage will have, as targets or instances. `None` if only running it can tell."""
    is_ours = all(isinstance(each, Target) for each in stage.plugins.values())  # an instance must stay untouched
    if not is_ours or not _lacks(stage.model, "configure_callbacks", LightningModule):
        return None
    try:
        offered = plugins_callbacks(Hooks(build_plugins(stage.plugins)))
    except Exception:  # noqa: BLE001 - the hook may count on a rank's surroundings, and a rank reports a real fault
        return None
    return [*offered, *(stage.trainer.get("callbacks") or ())]


def _may_offer(callback: Any, pick: str) -> bool:
    cls = class_of(callback)
    if not isinstance(cls, type):  # a function may build any callback
        return True
    if pick == "best":
        if cls is ModelCheckpoint and isinstance(callback, Target):
            return callback.get("monitor") is not None and callback.get("save_top_k") != 0
        return issubclass(cls, Checkpoint)
    if isinstance(callback, Callback):
        return callback.state_key == pick
    has_own_key = inspect.getattr_static(cls, "state_key") is not inspect.getattr_static(Callback, "state_key")
    return cls.__qualname__ == pick or (has_own_key and not cls.__module__.startswith("lightning."))
