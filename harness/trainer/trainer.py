"""The Trainer that users import."""

import inspect
import os
import sys
from pathlib import Path
from typing import Any

import lightning.pytorch
from lightning.pytorch.callbacks import ModelCheckpoint

from harness.pipeline.trainer import refuse_absurd_size
from harness.trainer.script import Script
from harness.training.lightning.trainer import StageTrainer, Starter


class Trainer(StageTrainer):
    """Lightning's Trainer with exact evaluation, exact resume, the guard and plugins."""

    def __init__(self, *, pipeline: dict[str, Any] | str | Path | None = None, **arguments: Any) -> None:
        """Takes all of Lightning's arguments, and one more.

        Args:
            pipeline: A mapping, or the path of a YAML file, with a pipeline's `plugins`, `checkpoint`, `guard`, `seed`
                and `output_dir`. With `output_dir`, `fit` keeps checkpoints there and continues from them.

        """
        if isinstance(pipeline, Starter):  # `harness run` has read the pipeline, and passes a stage of it
            super().__init__(pipeline, **arguments)
            return
        refuse_absurd_size(arguments.get("devices"), arguments.get("num_nodes"))
        script = Script(pipeline)
        output_dir = script.settings.output_dir
        if arguments.get("default_root_dir") is None and output_dir:
            arguments["default_root_dir"] = output_dir
        super().__init__(script, **arguments)
        script.check_layout(self.num_devices, self.num_nodes)
        # By default these go beside the logs, whose folder is new at each start; a resumed run would forget its best.
        for callback in self.checkpoint_callbacks if output_dir else ():
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
                callback.dirpath = os.path.realpath(f"{output_dir}/fit/checkpoints")
        # LightningCLI refuses to write its config where one is, which would end every start but the first.
        cli = sys.modules.get("lightning.pytorch.cli")
        for each in self.callbacks if output_dir else ():
            if cli and isinstance(each, cli.SaveConfigCallback):
                each.overwrite = True


def _declare_lightnings_arguments() -> None:
    """Spell out `**arguments` for `help`, LightningCLI and the `PL_TRAINER_*` variables, which read the signature."""
    ours, stock = Trainer.__init__, lightning.pytorch.Trainer.__init__
    signature = inspect.signature(stock)
    parameters = [*signature.parameters.values(), inspect.signature(ours).parameters["pipeline"]]
    vars(ours)["__signature__"] = signature.replace(parameters=parameters)
    described = (inspect.getdoc(stock) or "").partition("Args:\n")[2]
    ours.__doc__ = f"{inspect.getdoc(ours)}\n\n{described}"


_declare_lightnings_arguments()
