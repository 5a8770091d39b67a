"""`self.log`, exact over ranks that saw different numbers of samples.

Lightning syncs a value's sum and count as two means, pairs values by the order of calls, and needs every rank to log
every name. Here values of an epoch are tallied on each rank and merged by name as the epoch ends, and a value that is
synced at once carries its name for the guard to check.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import Tensor
from torch.distributed.tensor import DTensor
from torchmetrics import Metric

from harness.distributed.group import Group
from harness.training.context import Context
from harness.training.data.loader import count_samples
from harness.training.data.stage_data import StageData
from harness.training.lightning.strategy import StageStrategy

_NEUTRAL = {"mean": 0.0, "sum": 0.0, "max": -torch.inf, "min": torch.inf}
_METRIC_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute")
_TOTAL: dict[str, Any] = {"mean": sum, "sum": sum, "max": max, "min": min}
_COMBINE: dict[str, Any] = {"mean": torch.add, "sum": torch.add, "max": torch.maximum, "min": torch.minimum}


@dataclass
class _Tally:
    options: dict[str, Any]
    """The arguments that log the merged value."""
    shared: bool
    value: Tensor
    weight: float


class Results(_ResultCollection):
    """Stands in for Lightning's collection of logged values, in each loop of a `StageTrainer`."""

    def __init__(self, training: bool, strategy: StageStrategy) -> None:
        super().__init__(training)
        self._strategy = strategy
        self._tallies: dict[tuple[str, str, int | None], _Tally] = {}
        self._first_calls: dict[str, dict[str, Any]] = {}
        self._untallied: dict[str, tuple[str, str, dict[str, Any]]] = {}
        self._restored_metrics: set[str] = set()
        self._devices: dict[str, torch.device] = {}

    @property
    def _context(self) -> Context:
        return self._strategy.runtime.context

    @property
    def _control(self) -> Group:
        return self._strategy.runtime.world.control

    @property
    def _stage_data(self) -> StageData:
        return self._strategy.runtime.data

    def forget(self) -> None:
        """The stage is over, perhaps in the middle of an epoch, and Lightning moves its entries to the CPU."""
        self._tallies, self._devices = {}, {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, fx: str, name: str, value: Any, *, batch_size: int | None = None, **options: Any) -> None:
        op = getattr(options["reduce_fx"], "__name__", options["reduce_fx"]).lower().replace("avg", "mean")
        if not isinstance(value, Tensor) or op not in _NEUTRAL or options["sync_dist_group"] is not None:
            if isinstance(value, Metric):
                self._note_metric(fx, name, options)
            return super().log(fx, name, value, batch_size=batch_size, **options)  # type: ignore[no-any-return]
        if isinstance(value, DTensor):  # a norm of sharded weights, say, of which each rank has only a part
            value = value.full_tensor()
        syncs = options["sync_dist"] and not options["rank_zero_only"]
        # Told that syncing is done by a function that does nothing, Lightning neither syncs nor advises to.
        del options["sync_dist_fn"]
        self._refuse_other_arguments(fx, name, options | {"reduce_fx": op})
        options |= {"sync_dist": True, "reduce_fx": op}
        tallied = self._stage_data.in_batch and options["on_epoch"]
        at_once = syncs and (options["on_step"] or not tallied) and self._control.size > 1
        weight = self._weight(batch_size, infer=op == "mean" and (tallied or at_once))
        if tallied:
            shared = (syncs or not self.training) and not options["rank_zero_only"]
            self._tally(dict(options, fx=fx, name=name), shared, value, weight)
        elif options["on_epoch"]:
            self._untallied[self._key(fx, name, options)] = (fx, name, options)
        if at_once:
            value = self._sync(name, value, op, weight)
        if options["on_step"] or not tallied:
            self._log_step(fx, name, value, options)
        return None

    def merge(self) -> None:
        """End the epoch of one loader: log each tallied value as one process would have seen it. Collective."""
        mine = [
            (key, tally.options, tally.shared, tally.value.item(), tally.weight) for key, tally in self._tallies.items()
        ]
        self._tallies = {}
        merged: dict[tuple[str, str, int | None], tuple[dict[str, Any], list[tuple[float, float]]]] = {}
        replicas = self._context.groups["dp"].ranks
        for rank, rows in enumerate(self._control.all_gather_object(mine, label="the epoch's logged values")):
            for key, options, shared, value, weight in rows:
                # Sequence peers hold the same samples, which a sum must count once.
                of_a_peer = options["reduce_fx"] == "sum" and rank not in replicas
                # What is not synced is the first rank's on all, or a scheduler would take the replicas apart.
                counts = not of_a_peer if shared else key not in merged
                if counts and weight:
                    merged.setdefault(key, (options, []))[1].append((value, weight))
        loader = self.dataloader_idx
        dtype = torch.float64 if self._strategy.precision_plugin.precision == "64-true" else None
        for (fx, name, self.dataloader_idx), (options, parts) in merged.items():
            values, weights = zip(*parts, strict=True)
            op = options["reduce_fx"]
            total = _TOTAL[op](values)
            if (logged_steps := self.get(self._key(fx, name, options))) is not None:
                logged_steps.reset()
            number = total / sum(weights) if op == "mean" else total
            result = torch.tensor(number, dtype=dtype, device=self._stage_data.device)
            super().log(value=result, batch_size=1, **options)
        self.dataloader_idx = loader

    def agree(self) -> None:
        """Give all ranks rank 0's values of what the epoch's hooks have logged, for callbacks to decide by."""
        entries = {key: entry for key, entry in self.valid_items() if key in self._untallied and entry.is_tensor}
        mine = move_data_to_device({key: entry._computed for key, entry in entries.items()}, "cpu")
        for key, value in self._control.broadcast_object(mine, src=0).items():
            if key in entries and value is not None:
                entries[key]._computed = value.to(entries[key].value.device)

    def tallies(self) -> list[Any]:
        """This rank's tallies as plain data, for a checkpoint in the middle of an epoch."""
        return [(key, each.options, each.shared, each.value.cpu(), each.weight) for key, each in self._tallies.items()]

    def restore(self, tallies: list[Any]) -> None:
        self._tallies = {key: _Tally(*rest) for key, *rest in tallies}

    def entries(self) -> list[Any]:
        """The calls, as plain data, that would log again what Lightning itself holds for the end of the epoch."""
        calls = []
        for key, entry in self.valid_items():
            if key in self._untallied:
                fx, name, options = self._untallied[key]
                is_mean = entry.is_tensor and entry.meta.is_mean_reduction
                count = int(entry.cumulated_batch_size) if is_mean else 1
                calls.append((fx, name, options, entry.value / count if entry.is_tensor else None, count))
        return calls

    def restore_entries(self, calls: list[Any], metrics: Mapping[str, Metric]) -> None:
        """A resumed epoch may have no batch left that would log a metric, which would then not even be reset."""
        for fx, name, options, value, count in calls:
            key = self._key(fx, name, options)
            if value is None:
                value = metrics.get(options["metric_attribute"])
                self._restored_metrics.add(key)
            else:
                value = value.to(self._stage_data.device)
            if value is not None:
                self._untallied[key] = (fx, name, options)
                super().log(fx, name, value, batch_size=count, **options)

    def _note_metric(self, fx: str, name: str, options: dict[str, Any]) -> None:
        key = self._key(fx, name, options)
        if key in self._restored_metrics:  # that entry lacks some arguments, so Lightning would refuse this call
            self._restored_metrics.remove(key)
            self.pop(key, None)
        if options["on_epoch"]:
            self._untallied[key] = (fx, name, {option: options[option] for option in _METRIC_OPTIONS})

    def _key(self, fx: str, name: str, options: dict[str, Any]) -> str:
        numbered = options["add_dataloader_idx"] and self.dataloader_idx is not None
        return f"{fx}.{name}.{self.dataloader_idx}" if numbered else f"{fx}.{name}"

    def _refuse_other_arguments(self, fx: str, name: str, options: dict[str, Any]) -> None:
        """Repeat Lightning's check that a name is always logged with the same arguments.

        Calls that are tallied here, or that take the quick way in `_log_step`, never reach that check.
        """
        call = options | {"dataloader_idx": self.dataloader_idx}
        first = self._first_calls.setdefault(self._key(fx, name, options), call)
        if call != first:
            differing = ", ".join(f"`{key}`" for key in call if call[key] != first[key])
            raise MisconfigurationException(
                f"You called `self.log({name}, ...)` twice in `{fx}`, with another {differing}; "
                "use the same arguments, or another name"
            )

    def _log_step(self, fx: str, name: str, value: Tensor, options: dict[str, Any]) -> None:
        """Log a step's value, and update a known entry directly.

        Lightning searches an entry for tensors to move at every call, which takes most of the call's time.
        """
        key = self._key(fx, name, options)
        if self._devices.get(key) == value.device and not value.requires_grad:
            self.update_metrics(key, value, 1)
        else:
            super().log(fx, name, value, batch_size=1, **options)
            self._devices[key] = value.device

    def _weight(self, batch_size: int | None, infer: bool) -> float:
        if self._stage_data.dummy:
            return 0
        if batch_size is not None or not infer or not self._stage_data.in_batch or self.batch is None:
            return 1 if batch_size is None else float(batch_size)
        if self.batch_size is None:
            self.batch_size = count_samples(self.batch, self._stage_data.batch_size)
        return self.batch_size

    def _tally(self, options: dict[str, Any], shared: bool, value: Tensor, weight: float) -> None:
        op, key = options["reduce_fx"], (options["fx"], options["name"], self.dataloader_idx)
        if not weight:
            return
        value = value.detach().double() * (weight if op == "mean" else 1)
        if (tally := self._tallies.get(key)) is None:
            self._tallies[key] = _Tally(options, shared, value, weight)
        else:
            tally.value = _COMBINE[op](tally.value.to(value.device), value)
            tally.weight += weight

    def _sync(self, name: str, value: Tensor, op: str, weight: float) -> Tensor:
        pair = torch.full((2,), weight, dtype=torch.float64, device=self._stage_data.device)
        weighted = value.detach() * (weight if op == "mean" else 1)
        pair[0] = weighted if weight else _NEUTRAL[op]
        group = self._context.groups["dp" if op == "sum" else "world"]
        with self._stage_data.watch.among_ranks:
            group.all_reduce(pair, "sum" if op == "mean" else op, label=f"self.log({name!r})")  # type: ignore[arg-type]
        return (pair[0] / pair[1] if op == "mean" else pair[0]).to(torch.promote_types(value.dtype, torch.float32))
