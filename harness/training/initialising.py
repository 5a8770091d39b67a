"""Running a module's own initialisation for tensors that were built on `meta`, with the same values on any layout.

The initialising methods never see a shard. They run on stand-ins, of which a few at a time are whole tensors on the
host and all others are on `meta`. Every rank draws the same values, and keeps its part.
"""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from harness.compat.modules import substituted, writes
from harness.errors import PipelineError, first_few
from harness.training import empty, initialisers, seeding, tensors
from harness.training.initialisers import Initialiser
from harness.training.lost_values import REMEDY, Writers, refuse_attributes_on_meta, refuse_other_values

_PASSES, _LEAST_BYTES = 32, 2**24

log = logging.getLogger(__name__)


def initialise(module: nn.Module, wanted: Mapping[str, Tensor], constructed: Mapping[str, int], seed: int) -> None:
    """Fill the `wanted` tensors. `constructed` says how often the constructor wrote to each while it was on `meta`."""
    if wanted:
        with seeding.keeping_generators(torch.device("cpu")):
            writers = _rehearse(module, wanted)
            refuse_other_values(module, writers, constructed)
            # Buffers that no checkpoint holds are drawn again on a resume, so what else is wanted must not affect them.
            saved = set(map(id, module.state_dict(keep_vars=True).values()))
            for is_saved in (False, True):
                seeding.reseed(seeding.derive(seed, is_saved))
                chosen = {name: each for name, each in wanted.items() if (id(each) in saved) == is_saved}
                sizes = {name: each.numel() * each.element_size() for name, each in chosen.items()}
                for names in tensors.in_batches(sizes, _PASSES, _LEAST_BYTES):
                    _fill(module, {name: wanted[name] for name in names})
    refuse_attributes_on_meta(module)
    frozen = [name for name, each in wanted.items() if isinstance(each, nn.Parameter) and not each.requires_grad]
    if frozen:
        log.warning(
            "No source holds the frozen %s, so fresh values were drawn. For pretrained ones, use `weights_from`.",
            first_few(frozen, 1),
        )


def _rehearse(module: nn.Module, wanted: Mapping[str, Tensor]) -> dict[str, Writers]:
    """Call the methods with all tensors on `meta`. Tensors that they replace, and so set anew, are left out."""
    found = initialisers.find(module, set(map(id, wanted.values())))
    writers: dict[str, Writers] = {name: [] for name in wanted}
    with _standing_in(module, real=()) as stand_ins:
        names = {stand_ins[tensor]: name for name, tensor in wanted.items()}
        for initialiser in found:
            before = {each: writes(each) for each in empty.named_tensors(initialiser.module).values() if each in names}
            _call(initialiser)
            for tensor in (each for each in before if writes(each) > before[each]):
                writers[names[tensor]].append((initialiser, writes(tensor) - before[tensor]))
    return {name: each for name, each in writers.items() if stand_ins[wanted[name]] in names}


def _fill(module: nn.Module, chosen: Mapping[str, Tensor]) -> None:
    ids = set(map(id, chosen.values()))
    found = initialisers.find(module, ids)
    with _standing_in(module, real=ids) as stand_ins:
        for each in found:
            _call(each)
    for name, tensor in chosen.items():
        whole = stand_ins.pop(tensor)
        if whole.is_meta or not empty.is_filled(whole, 0):
            other = "" if isinstance(tensor, nn.Parameter) else '. A buffer may also be built with `device="cpu"`'
            raise PipelineError(f"{name} was built on `meta`, and nothing fills it; {REMEDY}{other}", key="model")
        empty.fill(tensor, whole)


@contextmanager
def _standing_in(module: nn.Module, real: Collection[int]) -> Iterator[dict[Tensor, Tensor]]:
    """Put stand-ins in place of the module's tensors. Only those whose ids are in `real` get memory."""

    def stand_in(tensor: Tensor) -> Tensor:
        made = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu" if id(tensor) in real else "meta")
        if not made.is_meta:
            empty.mark_unfilled(made.data)
        return nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else made

    with substituted(module, stand_in) as stand_ins, torch.no_grad():
        yield stand_ins


def _call(initialiser: Initialiser) -> None:
    try:
        initialiser.call()
    except RuntimeError as error:
        # torch says the second where real values are assigned to the `.data` of a tensor on `meta`.
        if not any(words in str(error) for words in ("meta tensor", "incompatible tensor type")):
            raise
        raise PipelineError(
            f"initialising a {type(initialiser.module).__name__} reads a tensor's values or assigns to its `.data`, "
            "but a model on `meta` is initialised a few tensors at a time. Write in place, as with `copy_`, and do "
            "what needs another tensor in `on_train_start` if `global_step` is 0",
            key="model",
        ) from error
