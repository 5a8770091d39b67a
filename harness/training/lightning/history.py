"""What a resumed run must do again, or put back, for the user's objects to stand as they would in an unbroken one."""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ProgressBar

from harness.compat.loaders import iterates_as_usual
from harness.errors import first_few
from harness.training.attributes import STREAM, Attributes, Changes, Opening
from harness.training.data.sharded import ShardedLoader
from harness.training.data.stateful import has_state
from harness.training.data.stream import StreamLoader
from harness.training.data.subclasses import overrides_iteration
from harness.training.plain import Stored, mark
from harness.training.state import History

if TYPE_CHECKING:
    from harness.training.lightning.trainer import StageTrainer

_LOADERS = "loader"

log = logging.getLogger(__name__)


def without_own_generators(history: History) -> History:
    """`history` for another layout, in which ranks that all got one rank's generators would draw alike.

    Only samplers are meant to, so theirs stay.
    """

    def shared(values: dict[str, Any]) -> dict[str, Any]:
        return {path: each for path, each in values.items() if each[0] != "generator" or "sampler." in path}

    now = Changes(values=shared(history["now"]["values"]), lost=history["now"]["lost"])
    changed = {"built": shared(history["built"]), "ordered": shared(history["ordered"]), "now": now}
    return history | changed  # type: ignore[return-value]


def _root(number: int, part: str) -> str:
    return f"{_LOADERS}{number or ''}{part}"


def _stream_of(path: str) -> str | None:
    """The root of the stream that an attribute lies in."""
    found = re.match(rf"{_LOADERS}\d*{re.escape(STREAM)}\b", path)
    return found[0] if found else None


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
        self._built: tuple[int, dict[str, Stored]] = (0, {})
        self._ordered: dict[str, Stored] = {}
        self._before_hooks: Attributes | None = None
        self._opening: tuple[list[object], Opening] = ([], {})
        self._inexact: list[str] = []

    def state(self) -> History:
        now = self.attributes.changes() if self._started else Changes(values={}, lost=[])
        return History(
            built_in=self._built[0], built=self._built[1], ordered=self._ordered, now=now, opening=self._opening
        )

    def before_rebuilding_loaders(self, saved: History) -> None:
        self._built = saved["built_in"], saved["built"]
        self.attributes.restore(saved["built"], self._trainer.world.device)

    @contextmanager
    def building_loaders(self) -> Iterator[None]:
        trainer = self._trainer
        if not trainer.reload_dataloaders_every_n_epochs or not trainer.strategy.runtime.has_folder:
            yield
            return
        if self._started:
            self._built = trainer.current_epoch, self.attributes.changes()["values"]
        else:
            self.attributes.start()
        with self.attributes.building_loaders():
            yield
        self.attributes.note_changes()  # a resume skips the first build if there was a later one, so its changes count

    def before_opening_hooks(self) -> None:
        self._before_hooks = Attributes(self._roots)
        self._before_hooks.start()

    def _take_up_opening(self, before_hooks: Attributes) -> None:
        """Put back what the hooks at the start of training measured at first, such as an anchor for the weights.

        A resume calls those hooks again, and they then measure a later state.
        """
        trainer = self._trainer
        measured = self.attributes.measured(before_hooks)
        measured = {path: each for path, each in measured.items() if not path.startswith(("optimizer", "trainer"))}
        sizes: list[object] = [trainer.world.size, trainer.max_steps, trainer.max_epochs, trainer.num_training_batches]
        self._opening = self.saved["opening"] if self.saved else (sizes, measured)
        first_sizes, first = self._opening
        other = {path: first[path][1] for path in first.keys() & measured.keys() if first[path][0] != measured[path][0]}
        # Under other sizes or limits, the new value may be the right one.
        same = {path: each for path, each in other.items() if each and sizes == first_sizes}
        self.attributes.restore(same, trainer.world.device, keep_saving=False)
        self._inexact = sorted(other.keys() - same.keys())

    def start(self) -> None:
        """Called after `on_train_start`, which a resumed run calls too."""
        if self._before_hooks is not None:
            self._take_up_opening(self._before_hooks)
            self._before_hooks = None
        self.attributes.start()
        self._started = True

    def restore(self, *, streams: Collection[str] | None = None) -> None:
        """Put back the saved attributes. Of the streams', only those under the roots in `streams` if that is given."""
        if self.saved is not None:
            values = self.saved["now"]["values"]
            wanted = {
                path: each for path, each in values.items() if streams is None or _stream_of(path) in (None, *streams)
            }
            self.attributes.restore(wanted, self._trainer.world.device)

    def streams(self, *, with_state: bool) -> list[str]:
        """The roots of the streams that restore their place themselves, or of the others."""
        loaders = enumerate(self._trainer.fit_loop.loaders)
        found = {number: each for number, each in loaders if isinstance(each, StreamLoader)}
        return [_root(number, STREAM) for number, each in found.items() if has_state(each.stream()) == with_state]

    def warn_of_losses(self) -> None:
        if self._inexact:
            log.warning(
                "This resume may not be exact: the hooks at the start of training gave %s another value than at first.",
                ", ".join(self._inexact[:3]),
            )
        lost = self.saved["now"]["lost"] if self.saved else []
        lost = [path for path in lost if not _stream_of(path)]  # a stream is checked by the batch that it gives
        if lost := [path for path in lost if not self.attributes.is_left_to_the_user(path)]:
            log.warning(
                "This resume may not be exact: %s changed in training, and no checkpoint holds %s. Keep such state as "
                "plain data, or save it in `on_save_checkpoint`.",
                first_few(lost, 3),
                "them" if lost[1:] else "it",
            )

    @contextmanager
    def ordering(self, *, again: bool) -> Iterator[None]:
        """Surround the drawing of an epoch's order, which is done `again` for an epoch resumed in the middle.

        Streams are left as the epoch found them, since it may have to start again.
        """
        if again and self.saved is not None:
            self.attributes.restore(self.saved["ordered"], self._trainer.world.device)
            self._warn_of_own_iteration(self.saved)
        if self._started:
            self._ordered = self.attributes.changes(under=_LOADERS)["values"]
        yield
        if again:
            self.restore(streams=())

    @contextmanager
    def taking_up_streams(self) -> Iterator[None]:
        """Restore the streams' attributes around the block in which they go to their places.

        A stream's own state has the last word. One that has none is read again, and then gets what hooks had set.
        """
        self.restore(streams=self.streams(with_state=True))
        yield
        self.restore(streams=self.streams(with_state=False))

    def _warn_of_own_iteration(self, saved: History) -> None:
        originals = [each.original for each in self._trainer.fit_loop.loaders]
        if not any(overrides_iteration(each) and not iterates_as_usual(each) for each in originals):
            return
        values = saved["now"]["values"]
        now = {path: each for path, each in values.items() if path.startswith(_LOADERS) and not _stream_of(path)}
        if moved := next((path for path in now if mark(now[path]) != mark(saved["ordered"].get(path))), None):
            log.warning(
                "This resume may not be exact: %s changed within the epoch, and the loader's own `__iter__` now runs a "
                "second time for that epoch. Make such changes in `on_train_epoch_start`.",
                moved,
            )

    def _roots(self) -> dict[str, object]:
        trainer = self._trainer
        roots: dict[str, object] = {}
        for number, loader in enumerate(trainer.fit_loop.loaders):
            if isinstance(loader, ShardedLoader):
                roots |= {_root(number, name): each for name, each in loader.parts().items()}
            elif isinstance(loader, StreamLoader) and loader.stream() is not None:
                roots[_root(number, STREAM)] = loader.stream()
        roots |= {"module": trainer.lightning_module, "trainer": trainer}
        roots |= {} if trainer.datamodule is None else {"datamodule": trainer.datamodule}
        roots |= {f"optimizer{number or ''}": each for number, each in enumerate(trainer.optimizers)}
        for callback in filter(self._is_users, trainer.callbacks):
            name = type(callback).__name__
            roots[name + "'" * sum(key.rstrip("'") == name for key in roots)] = callback
        return roots

    def _is_users(self, callback: Callback) -> bool:
        """Whether to follow `callback`. Lightning's and the plugins' save their own state, and bars need none."""
        known = type(callback).__module__.startswith(("lightning.", "harness.")) or isinstance(callback, ProgressBar)
        return not known and callback not in self._trainer.starter.callbacks
