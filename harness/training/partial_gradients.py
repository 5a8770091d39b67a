"""Noticing a weight that tensor parallelism leaves whole, but that each rank applies to its own part of the features.

Tensor peers compute the same gradient for any other whole weight. For this one each has a term of the true gradient, so
their average would train it wrongly without a word. A norm that all attention heads share is the usual case.
"""

from collections.abc import Mapping

import torch
from torch import nn

from harness.distributed.group import Group
from harness.errors import PipelineError
from harness.training import tensors

_SAMPLED = 32
"""The number of a gradient's elements that are compared."""
# Kernels that are not deterministic leave a far smaller gap than this share of a gradient, unless that gradient is
# nothing but rounding, as for the bias of attention's keys. So the gap must also matter beside the median gradient.
_OF_ITS_OWN, _OF_THE_MEDIAN = 0.25, 0.05


@torch.no_grad()
def refuse_partial_gradients(unsplit: Mapping[str, nn.Parameter], peers: Group, device: torch.device) -> None:
    """Raise if tensor peers differ in an `unsplit` parameter's gradient. Call it before averaging. Collective.

    A plugin whose ranks are meant to have different gradients for a parameter sets `differs_by_tp_rank` on it.
    """
    unsplit = {name: each for name, each in unsplit.items() if not getattr(each, "differs_by_tp_rank", False)}
    if not unsplit:
        return
    samples = torch.zeros(len(unsplit), _SAMPLED, dtype=torch.float32, device=device)
    for row, parameter in zip(samples, unsplit.values(), strict=True):
        if parameter.grad is not None:
            flat = tensors.local(parameter.grad).flatten()
            chosen = flat[:: len(flat) // _SAMPLED + 1].real
            row[: len(chosen)] = chosen
    by_rank = torch.stack(peers.all_gather(samples))
    sizes, gaps = by_rank.norm(dim=2).amax(0), (by_rank - by_rank[0]).norm(dim=2).amax(0)
    differing = (gaps > _OF_ITS_OWN * sizes) & (gaps > _OF_THE_MEDIAN * sizes.median())
    if names := [name for name, differs in zip(unsplit, differing.tolist(), strict=True) if differs]:
        raise PipelineError(
            f"{names[-1]} is not split, and yet the ranks of `mesh.tp` have different gradients for it, so it sees "
            "only a part of the features. If all heads share it, give its layer the style "
            "`replicated_with_grad_allreduce`; otherwise make the colwise layer before it `colwise_rep`",
            key="plugins.tensor_parallel.plan",
        )
