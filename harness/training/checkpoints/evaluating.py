"""Loading a checkpoint to evaluate it: its weights, and the state that Lightning's `ckpt_path` would restore too."""

from dataclasses import replace
from pathlib import Path

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.model_helpers import is_overridden

from harness.training import empty, tensors
from harness.training.checkpoints import weights
from harness.training.lightning.trainer import StageTrainer
from harness.training.state import Samples


def load(trainer: StageTrainer, reader: weights.Reader, path: Path, pick: str, samples: Samples) -> None:
    """Load the weights, and call the loading hooks of the module, the data module and the user's callbacks.

    A threshold or a scaler that the module keeps in `on_save_checkpoint` is as much the model as its weights.
    """
    module, datamodule = trainer.lightning_module, trainer.datamodule
    callbacks = [each for each in trainer.callbacks if _restores(trainer, each)]
    # The rest is read only for someone who asks for it, since it may be large or hold pickled objects.
    takes_all = any(is_overridden("on_load_checkpoint", each) for each in (module, *callbacks))
    keys = {"callbacks"} if callbacks else set()
    if datamodule is not None and is_overridden("load_state_dict", datamodule):
        keys.add(type(datamodule).__qualname__)
    loaded, state = reader.read(path, pick, into=empty.targets(module)), None
    if takes_all or keys:
        state = reader.read_rest(path, pick, None if takes_all else keys, [each.state_key for each in callbacks])
    if state is None:
        weights.load_into(module, loaded, path, samples)
        return

    built = {key: value for key, value in tensors.plain_keys(module.state_dict()).items() if key in loaded.left_out}
    state["state_dict"] = built | loaded.tensors
    state = tensors.shard_by_name(state, module)
    state["state_dict"] = tensors.fit_keys(state["state_dict"], module)
    with trainer.checkpoint_connector.restoring_around_weights(state, callbacks):
        given = tensors.plain_keys(state["state_dict"])
        changed = {key: value for key, value in given.items() if value is not built.get(key)}
        weights.load_into(module, replace(loaded, tensors=changed), path, samples)


def _restores(trainer: StageTrainer, callback: Callback) -> bool:
    """Whether `callback` gets its state back. Plugins' callbacks and `ModelCheckpoint`s need it only to train."""
    if callback in trainer.starter.callbacks or isinstance(callback, Checkpoint):
        return False
    return any(is_overridden(hook, callback) for hook in ("load_state_dict", "on_load_checkpoint"))
