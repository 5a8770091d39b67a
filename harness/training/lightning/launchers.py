"""Lightning's ways of starting a script's ranks, with the watching of them left to the guard."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.fabric.utilities.distributed import _set_num_threads_if_needed
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher
from torch.multiprocessing import ProcessExitedException

from harness.training import tensors

PARENT_VARIABLE = "HARNESS_PARENT_PID"
"""Names the process that started a rank, which the rank must not outlive."""


@contextmanager
def _as_parent() -> Iterator[None]:
    os.environ[PARENT_VARIABLE] = str(os.getpid())
    try:
        yield
    finally:
        del os.environ[PARENT_VARIABLE]


class ScriptLauncher(_SubprocessScriptLauncher):
    """Starts the script again for each further rank of this node."""

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        """Start no observer. Lightning's would kill all ranks for a dead one, before the guard has its report."""
        self.cluster_environment.validate_settings(num_devices=self.num_processes, num_nodes=self.num_nodes)
        if not self.cluster_environment.creates_processes_externally:
            with _as_parent():
                self._call_children_scripts()
        _set_num_threads_if_needed(num_processes=self.num_processes)
        return function(*args, **kwargs)


class SpawnLauncher(_MultiProcessingLauncher):
    """Spawns or forks all ranks of this node for one call, and takes over rank 0's results."""

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        port = os.environ.get("MASTER_PORT")
        try:
            with _as_parent(), self._forwarding_signals():
                return super().launch(function, *args, trainer=trainer, **kwargs)
        except ProcessExitedException as ended:
            if ended.exit_code > 128:  # the ranks have stopped for a signal
                raise SystemExit(ended.exit_code) from None
            raise
        except KeyboardInterrupt:  # a notebook interrupts this process alone
            self.kill(signal.SIGTERM)
            for process in self.procs:
                process.join()
            raise
        finally:
            if port is None:
                os.environ.pop("MASTER_PORT", None)

    @contextmanager
    def _forwarding_signals(self) -> Iterator[None]:
        parent = os.getpid()

        def forward(number: int, frame: object) -> None:
            if os.getpid() == parent:
                self.kill(number)

        stops = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
        numbers = stops if threading.current_thread() is threading.main_thread() else ()
        self._forwarded = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
        for number in self._forwarded:
            signal.signal(number, forward)
        try:
            yield
        finally:
            self._stop_forwarding()

    def _stop_forwarding(self) -> None:
        for number in self._forwarded:
            signal.signal(number, signal.SIG_DFL)

    def _wrapping_function(self, process_idx: int, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._stop_forwarding()
        try:
            super()._wrapping_function(process_idx, trainer, *args, **kwargs)
        finally:
            trainer.starter.leave()  # a fork runs no exit handlers

    def _collect_rank_zero_results(self, trainer: Any, results: Any) -> Any:
        """Send whole tensors to the parent, whose module is not sharded and would silently skip shards."""

        def plain(module: Any, state: dict[str, Any], *_: Any) -> None:
            whole = tensors.gathered(state, keep=self._strategy.local_rank == 0)
            state.clear()
            state.update(whole)

        with trainer.lightning_module.register_state_dict_post_hook(plain):
            return super()._collect_rank_zero_results(trainer, results)

    def _recover_results_in_main_process(self, worker_output: Any, trainer: Any) -> None:
        def fit_keys(module: Any, state: dict[str, Any], *_: Any) -> None:
            fitted = tensors.fit_keys(state, module).copy()
            state.clear()
            state.update(fitted)

        with trainer.lightning_module.register_load_state_dict_pre_hook(fit_keys):
            super()._recover_results_in_main_process(worker_output, trainer)
        trainer.starter.count_call(trainer)
