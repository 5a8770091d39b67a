"""The Trainer that users import."""

import inspect
from pathlib import Path
from typing import Any

import lightning.pytorch
from lightning.pytorch.loggers import TensorBoardLogger

from harness.trainer.script import Script
from harness.training.lightning.trainer import StageTrainer, Starter


class Trainer(StageTrainer):
    """Lightning's Trainer with exact evaluation, exact resume, the guard and plugins."""

    def __init__(self, *, pipeline: str | Path | dict[str, Any] | None = None, **arguments: Any) -> None:
        """Takes all of Lightning's arguments, and one more.

        Args:
            pipeline: A mapping, or the path of a YAML file, with a pipeline's `plugins`, `checkpoint`, `guard`, `seed`
                and `output_dir`. With `output_dir`, `fit` keeps checkpoints there and continues from them.

        """
        if isinstance(pipeline, Starter):  # `harness run` has read the pipeline, and passes a stage of it
            super().__init__(pipeline, **arguments)
            return
        script = Script(pipeline)
        super().__init__(script, **_in_folder(script.settings.output_dir, arguments))


def _in_folder(output_dir: Path | None, arguments: dict[str, Any]) -> dict[str, Any]:
    """Point Lightning's defaults to a folder that stays the same, so that a resumed run keeps its best checkpoints."""
    if output_dir is None:
        return arguments
    defaults: dict[str, Any] = {}
    if arguments.get("default_root_dir") is None:
        defaults["default_root_dir"] = output_dir / "fit"
    if arguments.get("logger") in (None, True) and not arguments.get("barebones"):
        defaults["logger"] = TensorBoardLogger(output_dir / "fit", name="", version="")
    return arguments | defaults


def _declare_lightnings_arguments() -> None:
    """Spell out `**arguments` for `help`, LightningCLI and the `PL_TRAINER_*` variables, which read the signature."""
    ours, stock = Trainer.__init__, lightning.pytorch.Trainer.__init__
    signature = inspect.signature(stock)
    parameters = [*signature.parameters.values(), inspect.signature(ours).parameters["pipeline"]]
    vars(ours)["__signature__"] = signature.replace(parameters=parameters)
    described = (inspect.getdoc(stock) or "").partition("Args:\n")[2]
    ours.__doc__ = f"{inspect.getdoc(ours)}\n\n{described}"


_declare_lightnings_arguments()
