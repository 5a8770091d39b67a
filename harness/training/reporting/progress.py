"""One progress bar for a whole stage: live on a terminal, and a plain line now and then in a log."""

import math
import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich import progress
from rich.console import Console

from harness.errors import one_line

_LIVE_INTERVAL = 0.1
_PLAIN_INTERVAL = 10.0


class StageProgress(ProgressBar):
    """The progress bar of a stage whose pipeline names none of its own."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name, self._enabled = name, True
        self._bar: progress.Progress | None = None
        self._done, self._total, self._shown = 0, math.inf, 0.0
        self._values, self._printed = "", -1

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The estimate takes one step a batch, which manual optimization need not make.
        total = trainer.estimated_stepping_batches if pl_module.automatic_optimization else trainer.max_steps
        self._start(trainer.global_step, total if total > 0 else math.inf)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # Within a step, a batch may have been all padding, and have logged a mean over nothing.
        if trainer.accumulate_grad_batches == 1 or trainer.global_step != self._done:
            self._update(trainer.global_step)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._start(0, sum(trainer.num_val_batches))

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.state.fn != "fit":
            self._update(self._done + 1)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._stop()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(0, sum(trainer.num_test_batches))

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(0, sum(trainer.num_predict_batches))

    def on_test_batch_end(self, *_: Any, **__: Any) -> None:
        self._update(self._done + 1)

    def on_test_end(self, *_: Any, **__: Any) -> None:
        self._stop()

    on_predict_batch_end = on_test_batch_end
    on_train_end = on_predict_end = on_exception = on_test_end

    def _start(self, done: int, total: float) -> None:
        self._done, self._total, self._shown = done, total, time.monotonic()
        console = Console()
        if self._enabled and console.is_terminal:
            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(bar_width=24),
                progress.MofNCompleteColumn(),
                progress.TimeElapsedColumn(),
                progress.TimeRemainingColumn(),
                progress.TextColumn("{task.fields[values]}", markup=False),
                console=console,
                auto_refresh=False,
                transient=True,
            )
            self._bar.add_task(self._name, total=None if total == math.inf else total, completed=done, values="")
            self._bar.start()
            console.show_cursor(True)  # a killed rank could not bring it back

    def _update(self, done: int) -> None:
        self._done = done
        if self._enabled and time.monotonic() - self._shown > (_LIVE_INTERVAL if self._bar else _PLAIN_INTERVAL):
            self._show()

    def _show(self) -> None:
        self._shown = time.monotonic()
        if not self.trainer.predicting:
            values = self.get_metrics(self.trainer, self.trainer.lightning_module)
            values.pop("v_num", None)
            shown = (
                f"{name} {each:.4g}" if isinstance(each, float) else f"{name} {each}" for name, each in values.items()
            )
            self._values = one_line("  ".join(shown))
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=self._done, values=self._values, refresh=True)
        else:
            self._print_line()

    def _print_line(self) -> None:
        self._printed = self._done
        total = "" if self._total == math.inf else f"/{self._total:.0f}"
        self.print(f"{self._name} {self._done}{total}  {self._values}".rstrip(), flush=True)

    def _stop(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
        if self._enabled and self._shown and self._printed != self._done:
            self._values = ""
            self._print_line()
