"""Which part of a stage is running, from the calls that Lightning reports to a profiler."""

from lightning.pytorch.profilers import Profiler

from harness.commands.estimate.hollow import Hollow
from harness.commands.estimate.memory import Kind

_STEPS = ("training_step", "validation_step", "test_step", "predict_step", "backward")
_BATCH_HOOKS = ("batch_to_device", "transfer_batch_to_device", "on_after_batch_transfer")


class Phases(Profiler):
    """Tells the ledger what new tensors are for, and the readers whether a step is running."""

    def __init__(self, hollow: Hollow) -> None:
        super().__init__()
        self._ledger, self._readers = hollow.ledger, hollow.readers
        self._outer: list[tuple[Kind, bool]] = []

    def start(self, action_name: str) -> None:
        kind, strict = self._ledger.kind, self._readers.strict
        self._outer.append((kind, strict))
        hook = action_name.rpartition(".")[2]
        if hook in _BATCH_HOOKS:
            kind, strict = Kind.BATCH, True
        elif hook in _STEPS:
            kind, strict = Kind.ACTIVATIONS, True
        elif hook == "optimizer_step":
            kind, strict = Kind.OPTIMIZER, True
        elif hook.endswith(("_dataloader", "_next")) or action_name.startswith("[LightningDataModule]"):
            kind = Kind.DATA
        elif hook.startswith("on_") and "_batch_" in hook:
            strict = True
        self._ledger.kind, self._readers.strict = kind, strict

    def stop(self, action_name: str) -> None:
        if self._outer:
            self._ledger.kind, self._readers.strict = self._outer.pop()
