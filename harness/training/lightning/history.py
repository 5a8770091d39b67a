"""What a resumed run must do again, or put back, for the user's objects to stand as they would in an unbroken one."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback

from harness.training.attributes import Attributes, Changes
from harness.training.data.sharded import ShardedLoader
from harness.training.runtime import Saves
from harness.training.state import History

if TYPE_CHECKING:
    from harness.training.lightning.trainer import StageTrainer

_LOADERS = "loader"

log = logging.getLogger(__name__)


def without_own_generators(history: History) -> History:
    """For another layout. Ranks that all got one rank's generators would draw alike; only samplers are meant to."""

    def shared(values: dict[str, Any]) -> dict[str, Any]:
        return {path: each for path, each in values.items() if each[0] != "generator" or "sampler." in path}

    now = Changes(values=shared(history["now"]["values"]), lost=history["now"]["lost"])
    return History(
        built_in=history["built_in"], built=shared(history["built"]), ordered=shared(history["ordered"]), now=now
    )


class HistoryKeeper:
    """Follows the user's attributes through one `fit`, and notes them at the three moments that a resume goes through.

    The loaders were built at one moment, the epoch's order was drawn at a later one, and the checkpoint is of a third.
    """

    def __init__(self, trainer: "StageTrainer") -> None:
        self._trainer = trainer
        self.attributes = Attributes(self._roots)
        self.saved: History | None = None
        """Of the checkpoint, until its epoch has begun."""
        self._started = False
        self._built: tuple[int, dict[str, tuple[str, object]]] = (0, {})
        self._ordered: dict[str, tuple[str, object]] = {}

    def state(self) -> History:
        now = self.attributes.changes() if self._started else Changes(values={}, lost=[])
        return History(built_in=self._built[0], built=self._built[1], ordered=self._ordered, now=now)

    def before_rebuilding_loaders(self, saved: History) -> None:
        self._built = saved["built_in"], saved["built"]
        self.attributes.restore(saved["built"], self._trainer.world.device)

    @contextmanager
    def building_loaders(self) -> Iterator[None]:
        trainer = self._trainer
        if not trainer.reload_dataloaders_every_n_epochs or type(trainer.strategy.runtime.saves) is Saves:
            yield
            return
        if self._started:
            self._built = trainer.current_epoch, self.attributes.changes()["values"]
        else:
            self.attributes.start()
        with self.attributes.building_loaders():
            yield
        self.attributes.note_changes()  # a resume skips the first build if there was a later one, so its changes count

    def start(self) -> None:
        """Called after `on_train_start`, which a resumed run calls too."""
        self.attributes.start()
        self._started = True

    def restore(self) -> None:
        if self.saved is not None:
            self.attributes.restore(self.saved["now"]["values"], self._trainer.world.device)

    def warn_of_losses(self) -> None:
        lost = self.saved["now"]["lost"] if self.saved else []
        if lost := [path for path in lost if not self.attributes.is_left_to_the_user(path)]:
            log.warning(
                "This resume may not be exact: %s changed in training, and no checkpoint holds %s. Keep such state as "
                "plain data, or save it in `on_save_checkpoint`.",
                ", ".join(lost[:3]) + (f" and {len(lost) - 3} more" if lost[3:] else ""),
                "them" if lost[1:] else "it",
            )

    @contextmanager
    def ordering(self, *, again: bool) -> Iterator[None]:
        """Around the drawing of an epoch's order, which is done `again` for an epoch that is resumed in the middle."""
        if again and self.saved is not None:
            self.attributes.restore(self.saved["ordered"], self._trainer.world.device)
        if self._started:
            self._ordered = self.attributes.changes(under=_LOADERS)["values"]
        yield
        if again:
            self.restore()
        self.saved = None

    def _roots(self) -> dict[str, object]:
        trainer = self._trainer
        roots: dict[str, object] = {}
        for number, loader in enumerate(trainer.fit_loop.loaders):
            if isinstance(loader, ShardedLoader):
                roots |= {f"{_LOADERS}{number or ''}{name}": each for name, each in loader.parts().items()}
        roots |= {"module": trainer.lightning_module, "trainer": trainer}
        roots |= {} if trainer.datamodule is None else {"datamodule": trainer.datamodule}
        roots |= {f"optimizer{number or ''}": each for number, each in enumerate(trainer.optimizers)}
        for callback in filter(self._is_users, trainer.callbacks):
            name = type(callback).__name__
            roots[name + "'" * sum(key.rstrip("'") == name for key in roots)] = callback
        return roots

    def _is_users(self, callback: Callback) -> bool:
        """Lightning's callbacks and the plugins' save their state themselves, and so do subclasses of Lightning's."""
        bases = [cls for cls in type(callback).__mro__ if cls is not Callback]
        known = any(cls.__module__.startswith(("lightning.", "harness.")) for cls in bases)
        return not known and callback not in self._trainer.starter.callbacks
