"""Writing a checkpoint: a copy while training waits, and the rest in the background."""

import errno
import io
import logging
import shutil
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from harness.distributed.guard.waits import BACKGROUND
from harness.distributed.world import World
from harness.errors import PipelineError, RunError
from harness.training import tensors
from harness.training.checkpoints import folder, reading
from harness.training.context import Context
from harness.training.files import flush
from harness.training.stopping import Stopped, StopRequest

_SMALL = 64
"""Tensors up to this many elements, such as step counters, stay in `state.pt`."""
_RESERVE_POLL = 0.1

log = logging.getLogger(__name__)


class Writer:
    """Writes a stage's checkpoints, one at a time, each in a thread that has a process group of its own."""

    def __init__(self, context: Context, world: World, stop: StopRequest) -> None:
        self._context, self._world, self._stop = context, world, stop
        self._folder, self._settings = context.folder, context.stage.checkpoint
        self._group = world.process_group(BACKGROUND, world.everyone) if world.size > 1 else None
        if self._group is None:  # it comes from the writing thread, so `catch_warnings` cannot hide it
            warnings.filterwarnings("ignore", "torch.distributed is disabled.* intent is to save")
        self._thread: threading.Thread | None = None
        self._saving: Future[None] | None = None
        self._released = threading.Event()
        self._copies: dict[str, Tensor] = {}
        self._deferred: list[Callable[[bool], None]] = []
        self._checked = self._settings.allow_pickle

    def save(
        self,
        manifest: folder.Manifest,
        state: dict[str, Any],
        own: Any,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        only_if: Callable[[], bool] | None = None,
    ) -> None:
        """Start saving `state`, and this rank's `own`. All ranks call this together.

        With `only_if`, the copy is held in reserve until the next `wait`. Should `only_if` come true on any rank
        before that, the copy is written and the job stops, whatever the main thread is doing.
        """
        self.wait()
        final = folder.path_for(self._folder, manifest.step)
        partial = final.with_suffix(".partial")
        with self._explaining(partial):
            if self._world.rank == 0:
                if partial.exists():  # out of the way first, since NFS may refuse to remove it
                    partial.rename(final.with_suffix(f".{manifest.id}.old.partial"))
                for leftover in final.parent.glob("step-*.partial"):
                    _remove(leftover)
                partial.mkdir(parents=True)
            self._world.control.barrier()
            self._save_plugins(partial / folder.PLUGINS)
        files = {folder.own_state(partial, self._world.rank): _serialize(own)}
        skeleton = self._copy(state, tensors.parameters(module), optimizers)
        if self._world.rank == 0:
            files[partial / folder.STATE] = _serialize(skeleton)
            self._warn_if_unloadable(files.values())
        self._saving = Future()
        self._released.clear()
        arguments = (self._saving, manifest, partial, files, only_if)
        self._thread = threading.Thread(target=self._run, args=arguments, name="harness-checkpoint", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raise what a finished save raised."""
        if self._saving is not None and self._saving.done():
            self.wait()

    def wait(self) -> None:
        """Wait for the save that is under way, or drop one in reserve. Raises `Stopped` if that was needed."""
        saving, self._saving = self._saving, None
        if saving is not None:
            self._released.set()
            saving.result()

    def close(self) -> None:
        """Let the save that is under way finish, since the process may be about to exit."""
        self._released.set()
        if self._thread is not None:
            self._thread.join()

    def _save_plugins(self, parent: Path) -> None:
        deferring = self._context.hook.each("harness_defer_state")
        self._deferred = [finish for name, defer in deferring.items() for finish in defer(folder=parent / name)]
        for name, save in self._context.hook.each("harness_save_state").items():
            (parent / name).mkdir(parents=True, exist_ok=True)
            save(folder=parent / name, groups=self._context.groups)

    def _finish_plugins(self, *, wanted: bool) -> None:
        for finish in self._deferred:
            finish(wanted)

    def _copy(self, state: dict[str, Any], named: Mapping[str, Tensor], optimizers: Sequence[Optimizer]) -> Any:
        """Copy this rank's tensors to the host, and return `state` with placeholders in their place."""
        names = {id(parameter): name for name, parameter in named.items()}
        optimized = [[names.get(id(p)) for group in each.param_groups for p in group["params"]] for each in optimizers]
        # Parameters and their optimizer state are the same on all ranks, so the ranks share the work.
        writers = {} if state["harness"]["split_optimizers"] else tensors.balance(named, self._world.size)
        reusable, self._copies = self._copies, {}

        def place(path: tensors.KeyPath, tensor: Tensor) -> Any:
            keys = path
            if path[0] == "optimizer_states" and path[2] == "state" and isinstance(path[3], int):
                keys = tuple(optimized[path[1]][path[3] : path[3] + 1])
            like = tensors.owner(keys, tensor, named)
            dense = isinstance(tensor, DTensor) or (type(tensor) is Tensor and tensor.layout == torch.strided)
            if not dense or (like is None and tensor.numel() <= _SMALL and not isinstance(tensor, DTensor)):
                return tensor.detach().to("cpu", copy=True) if dense else tensor
            key = "/".join(map(str, path))
            writer = writers.get(like or "", 0) if path[0] in ("state_dict", "optimizer_states") else 0
            if isinstance(tensor, DTensor) or writer == self._world.rank:
                self._copies[key] = _to_host(tensor.detach(), reusable.get(key))
            return {folder.PLACEHOLDER: key, "like": like}

        with torch.no_grad():
            return tensors.replace(state, place)

    def _run(
        self,
        saving: Future[None],
        manifest: folder.Manifest,
        partial: Path,
        files: dict[Path, bytes],
        only_if: Callable[[], bool] | None,
    ) -> None:
        try:
            if only_if is None:
                self._write(manifest, partial, files)
            elif self._is_needed(only_if):
                self._write(manifest, partial, files)
                self._stop_job(manifest.step)
            else:
                self._finish_plugins(wanted=False)
                if self._world.rank == 0:
                    _remove(partial)
        except BaseException as error:  # noqa: BLE001 - raised by `wait`; its peers may be waiting for this thread
            if not isinstance(error, Stopped):
                self._world.guard.report(error)
            saving.set_exception(error)
        else:
            saving.set_result(None)

    def _is_needed(self, condition: Callable[[], bool]) -> bool:
        """Wait for `condition` or for the release, and agree with the other ranks on which it was."""
        while not condition() and not self._released.wait(_RESERVE_POLL):
            pass
        needed = torch.tensor(int(condition()), device="cpu")
        if self._group is not None:
            dist.all_reduce(needed, dist.ReduceOp.MAX, self._group)
        return bool(needed)

    def _stop_job(self, step: int) -> NoReturn:
        if self._world.rank == 0:  # the one that has made the checkpoint whole
            log.info("Saved step %d. The validation that was under way runs again when the run continues.", step)
            self._stop.at_once()
        raise Stopped

    def _write(self, manifest: folder.Manifest, partial: Path, files: dict[Path, bytes]) -> None:
        with self._explaining(partial):
            # This comes before the collectives below, so that rank 0 finds every rank's files complete.
            self._finish_plugins(wanted=True)
            for path, content in files.items():
                path.write_bytes(content)
            # Copying ahead is for tensors on a GPU, and would start CUDA on device 0 in this thread.
            storage = dcp.FileSystemWriter(partial / folder.TENSORS, per_thread_copy_ahead=0)
            group, planner = self._group, _SharingPlanner()
            dcp.save(self._copies, storage_writer=storage, planner=planner, process_group=group, no_dist=group is None)
            self._commit(manifest, partial)
        if self._world.rank == 0 and not self._context.stage.scratch:
            self._context.hook.harness_checkpoint_saved(folder=partial.with_suffix(""))

    def _commit(self, manifest: folder.Manifest, partial: Path) -> None:
        rank, size = self._world.rank, self._world.size
        listing = [sorted(path for path in partial.rglob("*") if path.is_file()) if rank == 0 else []]
        if self._group is not None:
            dist.broadcast_object_list(listing, group=self._group, group_src=0)
        mine = listing[0][rank::size]
        flush(mine)
        measured = [{str(path.relative_to(partial)): folder.measure(path) for path in mine}] * size
        if self._group is not None:
            dist.all_gather_object(measured, measured[0], self._group)
        if rank == 0:
            final, files = partial.with_suffix(""), {name: each for part in measured for name, each in part.items()}
            replace(manifest, files=files, milestone=manifest.milestone or folder.is_milestone(final)).write(partial)
            # The step may not have advanced: its validation was left, or the module has no optimizer.
            replaced = [final.rename(final.with_suffix(f".{manifest.id}.partial"))] if final.exists() else []
            partial.rename(final)
            flush([final, final.parent])
            outdated = folder.listed(self._folder)[: -self._settings.keep]
            for old in replaced + [each for each in outdated if not folder.is_milestone(each)]:
                _remove(old)

    @contextmanager
    def _explaining(self, partial: Path) -> Iterator[None]:
        try:
            yield
        except (Exception, CheckpointException) as error:
            causes = (
                [each for each, _ in error.failures.values()] if isinstance(error, CheckpointException) else [error]
            )
            if (cause := _disk_error(causes)) is None:
                raise
            shutil.rmtree(partial, ignore_errors=True)
            earlier = folder.listed(self._folder)
            raise RunError(
                f"cannot write the checkpoint {partial.with_suffix('')}: {cause}. "
                f"{f'{earlier[-1].name} is intact' if earlier else 'There is no earlier one'}; "
                "free some space or lower `checkpoint.keep`, and run the same command again"
            ) from error

    def _warn_if_unloadable(self, contents: Iterable[bytes]) -> None:
        if not self._checked:
            self._checked = True
            try:
                for content in contents:
                    reading.load_file(io.BytesIO(content), allow_pickle=False)
            except PipelineError as error:
                log.warning("Resuming will be refused: %s, or keep only tensors and plain data in it.", error)


class _SharingPlanner(dcp.DefaultSavePlanner):
    """Gives tensors of one shape and dtype one description, which pickle then handles once.

    With thousands of tensors, pickling the plans between the ranks and into the index takes longer than writing.
    """

    def create_local_plan(self) -> dcp.SavePlan:
        plan = super().create_local_plan()
        descriptions: dict[Hashable, Any] = {}
        items = []
        for item in plan.items:
            data = item.tensor_data
            assert data is not None
            kind = (data.properties.dtype, data.size, data.chunk.offsets, data.chunk.sizes)
            items.append(replace(item, tensor_data=descriptions.setdefault(kind, data)))
        return replace(plan, items=items)


def _disk_error(errors: Sequence[BaseException]) -> str | None:
    for first in errors:
        error: BaseException | None = first
        while error is not None:  # torch's and safetensors' writers raise errors of their own over the system's
            if isinstance(error, OSError) and error.errno is not None:
                return error.strerror
            if f"os error {errno.ENOSPC}" in str(error) or "unexpected pos" in str(error):
                return "the disk or the quota is full"
            error = error.__cause__ or error.__context__
    return None


def _remove(checkpoint: Path) -> None:
    """Remove a checkpoint that is not needed any more. A failure costs only disk space, so it does not end the run."""
    try:
        if checkpoint.suffix != ".partial":  # so that what a failure leaves is never taken for a checkpoint
            checkpoint = checkpoint.rename(checkpoint.with_suffix(".partial"))
        shutil.rmtree(checkpoint)
    except OSError as error:
        log.warning("Could not remove %s (%s); the next checkpoint tries again.", checkpoint, error.strerror or error)


def _to_host(tensor: Tensor, reusable: Tensor | None) -> Tensor:
    """Copy `tensor` to the host, into the last save's memory if it fits: page faults cost more than the copy."""
    if reusable is None or (reusable.shape, reusable.dtype) != (tensor.shape, tensor.dtype):
        return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
    tensors.local(reusable).copy_(tensors.local(tensor))
    return reusable


def _serialize(content: Any) -> bytes:
    torch.save(content, buffer := io.BytesIO())
    return buffer.getvalue()
