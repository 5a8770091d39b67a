"""A module's hyperparameters as Lightning stores them, for a checkpoint that is written without a Trainer."""

from typing import Any

from lightning.pytorch import LightningModule


def checkpoint_entries(module: LightningModule) -> dict[str, Any]:
    """The entries from which `load_from_checkpoint` builds `module` again."""
    if not module.hparams:
        return {}
    # A constructor that takes all of them as one argument gets them back under that argument's name.
    entries: dict[str, Any] = {module.CHECKPOINT_HYPER_PARAMS_NAME: getattr(module, "_hparams_name", None)}
    if isinstance(module.hparams, dict):
        return entries | {module.CHECKPOINT_HYPER_PARAMS_KEY: dict(module.hparams)}
    # An OmegaConf container is kept as it is, along with its class.
    entries[module.CHECKPOINT_HYPER_PARAMS_TYPE] = type(module.hparams)
    return entries | {module.CHECKPOINT_HYPER_PARAMS_KEY: module.hparams}
