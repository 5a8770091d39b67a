"""What a checkpoint holds beside Lightning's own state. These keys are stored, so none may be renamed."""

from typing import Any, NotRequired, TypedDict

Samples = dict[str, Any]
"""What `frozen.sample` gives for each parameter, by which a reader tells whether it holds the same one."""


Entries = list[tuple[tuple[Any, ...], Any]]
"""Parts of Lightning's checkpoint, each with its one or two keys."""


class History(TypedDict):
    """The attributes that training has changed, in the form of `attributes.Changes`, at three moments."""

    built_in: int
    """The epoch in which the training loaders were built."""
    built: dict[str, Any]
    ordered: dict[str, Any]
    """Those of the loaders, as the epoch's order was about to be drawn."""
    now: Any
    opening: Any
    """The numbers and tensors that the hooks at the start of the first run had set, as an `Opening`."""


class Schedule(TypedDict):
    """A scheduler as it was built."""

    kind: str
    optimizer: int
    interval: str
    settings: dict[str, str]


class Horizon(TypedDict):
    """What a run was sized for when it first started."""

    limits: dict[str, int | None]
    schedulers: dict[str, str]
    """The numbers in the schedulers' state, as they were built."""
    optimizers: NotRequired[list[dict[str, str]]]
    """Each one's class and settings, as it was built."""
    groups: NotRequired[list[list[str]]]
    """For each optimizer, a digest of the names in each of its groups, as it was built."""
    schedules: NotRequired[list[Schedule]]
    readers: list[str]
    """The user's lines that have read a limit."""


class OptimizerShape(TypedDict):
    kind: str
    groups: list[list[str | None]]
    """The names of each group's parameters."""


class Ending(TypedDict):
    """The state from before the hooks that ended training, which a run with a higher limit goes on from."""

    callbacks: dict[str, Any]
    changed: str | None
    """A weight that those hooks changed."""


class DataPosition(TypedDict, total=False):
    """How far the epoch's data has been consumed, and the settings under which that holds."""

    consumed: list[tuple[int, int]]
    """For each layout that the epoch has run on: its number of replicas, and the batches that each of them took."""
    replicas: int
    batch_sizes: list[int | None]
    lengths: list[int | None]
    """Of the datasets."""
    global_batch: int | None
    dealers: list[Any]
    """The names of the plugins that shard the batches, and their settings."""


class Bookmark(TypedDict):
    """Where one rank stands in a training loader without indices."""

    epoch: int
    passes: int
    """How often the loader has gone round in that epoch, beside a longer one."""
    batches: int
    """Of this pass, before the place that `state` is of."""
    state: Any
    """From the loader's `state_dict`, or `None` if it has none."""
    generator: Any
    """The state of a `DataLoader`'s own generator, as the pass began and now."""
    ended: bool
    """Whether the pass has no batch left."""
    over: bool
    """Whether the epoch takes no more batches from it. One that has not `ended` then stands before its last batch."""
    digest: int | None
    """Of the batch that follows, by which a resume tells whether it is exact."""
    steered: bool
    """Whether a hook has changed the loader's state since that batch was fetched."""
    shape: dict[str, int | None]
    """The loader's settings under which all this holds."""


class RankState(TypedDict, total=False):
    """What differs by rank. It is stored as `rank-N.pt`, the first three only in the middle of an epoch."""

    tallies: list[Any]
    """The running sums behind `self.log(..., on_epoch=True)`."""
    entries: list[Any]
    """The other values that wait for the end of the epoch: metric objects, and those logged outside of a batch."""
    metrics: dict[str, dict[str, Any]]
    """The states of the torchmetrics objects."""
    history: History
    streams: list[Bookmark | None]
    """For each training loader; `None` for one with indices."""
    differing: Entries
    """Where this rank's own checkpoint differs from rank 0's."""


class LoopState(TypedDict, total=False):
    """Where training stands. A checkpoint of stock Lightning has only `loop`."""

    loop: dict[str, Any]
    """Lightning's progress counters."""
    position: DataPosition
    logged: dict[str, Any]
    """`trainer.callback_metrics`, which callbacks and schedulers monitor."""
    validates: bool
    """Whether the last step's validation is still to be run."""
    own: RankState


class SavedState(TypedDict):
    """The entry `harness` of `state.pt`."""

    position: DataPosition
    logged: dict[str, Any]
    validates: NotRequired[bool]
    open_row: NotRequired[dict[str, Any] | None]
    """The last line of `metrics.jsonl`, if that validation will add to it."""
    frozen: Samples
    """The frozen parameters that the checkpoint leaves out."""
    weights_from: list[tuple[str, str, str]]
    """The submodule, source and pick of each entry, which say where to get those parameters."""
    replicas: list[list[int]]
    """The `dp` groups. Only on the same ones does a rank take up its `RankState`."""
    stopped_by: dict[str, Any] | None
    """If training was stopped early: the settings under which it stays stopped."""
    thawed_or_frozen: dict[str, bool]
    """`requires_grad` of the parameters where training has changed it."""
    horizon: NotRequired[Horizon]
    ending: NotRequired[Ending | None]
    split_optimizers: NotRequired[bool]
    """Whether each rank keeps the optimizer's state for other parameters."""
